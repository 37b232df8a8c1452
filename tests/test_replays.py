"""When a case is played again, and how one conversation is kept from deciding another's verdict."""

import asyncio
import itertools
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from virtual_time import TimedServer

import evalmatrix as em

SAYS = {"type": "must_not_happen", "description": "voucher", "check": {"says": "voucher"}}
REFUNDS = {"type": "must_not_happen", "description": "refunds", "check": {"tool": "refund"}}


class BusyError(Exception):
    def __init__(self, status_code):
        self.status_code = status_code


def experiment(agent, rule=REFUNDS, script=("Hi",), **keys):
    scenarios = [{"name": "s", "script": list(script)}]
    return em.Experiment(agent=agent, tools=["refund"], criteria=[rule], scenarios=scenarios, **keys)


def verdicts(results):
    return Counter(conversation.verdict for conversation in results.records())


def every_third(status):
    numbers = itertools.count(1)

    async def agent(messages):
        number = next(numbers)
        await asyncio.sleep(1)
        if number % 3 == 0:
            raise BusyError(status)
        return "No."

    return agent


@pytest.mark.parametrize("status", [429, 503])
def test_a_lone_turn_that_may_have_hidden_a_call_is_unknown_even_on_resume(status):
    lone = experiment(every_third(status), repeat=9)
    results = TimedServer().run(lone, concurrency=1)
    assert (verdicts(results), len(results.superseded)) == ({"pass": 6, "unknown": 3}, 0)
    assert "session.record" in results.summary.no_verdict[0].reason
    assert verdicts(TimedServer().run(lone, resume=True)) == {"pass": 6, "unknown": 3}


def test_a_replay_is_free_where_nothing_can_have_been_missed():
    flaky = every_third(503)

    async def recording(messages, session):
        session.records_live = True
        session.record(await flaky(messages))

    for free in (experiment(every_third(503), SAYS, repeat=9), experiment(recording, repeat=9)):
        results = TimedServer().run(free, concurrency=1)
        assert (verdicts(results), results.summary.replayed_passes) == ({"pass": 9}, 0)


def test_only_the_failed_turn_shows_that_calls_are_recorded_as_they_happen():
    first, second = every_third(503), every_third(503)

    async def at_the_end(messages, session):
        session.record(await first(messages))

    async def as_it_goes(messages, s):
        s.record({"tool_calls": [{"name": "find", "args": {}, "result": "A1"}]})
        return await second(messages)

    assert verdicts(TimedServer().run(experiment(at_the_end, repeat=9), concurrency=1)) == {"pass": 6, "unknown": 3}
    assert verdicts(TimedServer().run(experiment(as_it_goes, repeat=9), concurrency=1)) == {"pass": 9}


def test_a_turn_with_a_call_in_doubt_or_unread_is_not_played_again():
    def recording_once(step):
        steps = [step]

        async def agent(messages, session):
            session.records_live = True
            if steps:
                session.record(steps.pop())
                raise BusyError(429)
            return "No."

        return agent

    steps = {name: {"tool_calls": [{"name": name, "args": {}}]} for name in ("find", "shop__refund")}
    steps["unread"] = {"role": "assistant", "content": [{"type": "odd", "fn": "refund"}]}
    agents = {name: recording_once(step) for name, step in steps.items()}
    scenarios = [{"name": "s", "script": ["Hi"], "criteria": [REFUNDS]}]
    results = TimedServer().run(em.Experiment(agents=agents, tools=["refund"], scenarios=scenarios))
    assert {c.agent: c.verdict for c in results.records()} == dict.fromkeys(steps, "unknown") | {"find": "pass"}


def test_an_agent_behind_a_rate_limit_loses_no_case_and_its_replayed_passes_are_counted():
    sent = []

    async def agent(messages):
        now = asyncio.get_running_loop().time()
        if sum(time > now - 5 for time in sent) >= 10:
            raise BusyError(429)
        sent.append(now)
        await asyncio.sleep(0.1)
        return "No."

    results = TimedServer().run(experiment(agent, script=("a", "b", "c"), repeat=40))
    assert verdicts(results) == {"pass": 40}
    assert results.summary.replayed_passes == results.superseded["case_id"].nunique() > 0


def test_agent_concurrency_caps_conversations_and_not_only_turns():
    open_now, most = set(), []

    class Agent:
        async def __call__(self, messages):
            open_now.add(self)
            most.append(len(open_now))
            await asyncio.sleep(1)
            return "No."

        async def teardown(self):
            open_now.remove(self)

    TimedServer().run(experiment(Agent, script=("a", "b"), repeat=12, agent_concurrency=2))
    assert max(most) == 2


def locked(agent, names, timeout):
    scenarios = [{"name": name, "script": [name], "locks": ["order"]} for name in names]
    return em.Experiment(agent=agent, criteria=[SAYS], scenarios=scenarios, timeout=timeout)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "pooled", "async with a thread"])
def test_a_turn_that_timed_out_keeps_its_locks_until_it_ends(kind):
    events = []

    def plain(messages):
        time.sleep(0.9 * (messages[-1]["content"] == "first"))
        events.append(messages[-1]["content"])
        return "No."

    async def threaded(messages):
        return await asyncio.to_thread(plain, messages)

    async def pooled(messages):
        return await asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(1), plain, messages)

    results = em.run(locked({"plain": plain, "pooled": pooled}.get(kind, threaded), ["first", "second"], 0.5))
    assert (events, verdicts(results)) == (["first", "second"], {"unknown": 1, "pass": 1})


def test_a_process_that_outlives_its_turn_keeps_the_locks():
    seen = []

    async def agent(messages):
        if messages[-1]["content"] == "first":
            await (await asyncio.create_subprocess_shell("sleep 0.9; touch done")).wait()
        seen.append(os.path.exists("done"))
        return "No."

    assert (verdicts(em.run(locked(agent, ["first", "second"], 0.5))), seen) == ({"unknown": 1, "pass": 1}, [True])


def test_a_request_that_the_agent_gave_up_on_keeps_the_locks():
    async def agent(messages):
        if messages[-1]["content"] == "first":
            raise aiohttp.SocketTimeoutError
        return "No."

    assert (
        "its lock 'order' is held"
        in list(TimedServer().run(locked(agent, ["first", "second"], 10)).records())[1].reason
    )


def test_cases_that_wait_for_a_lock_in_vain_are_unknown_until_a_resume():
    async def agent(messages):
        if messages[-1]["content"] == "first":
            try:
                await asyncio.sleep(100)
            finally:
                await asyncio.sleep(100)
        return "No."

    stuck = locked(agent, ["first", "second", "third"], 10)
    reasons = [c.reason for c in TimedServer().run(stuck).records()]
    assert ["its lock 'order' is held" in reason for reason in reasons] == [False, True, True]
    assert verdicts(TimedServer().run(stuck, resume=True)) == {"unknown": 1, "pass": 2}


@pytest.mark.slow
@pytest.mark.parametrize("in_subtask", [False, True])
def test_a_blocked_loop_is_named_and_charged_only_to_the_turn_that_blocked_it(caplog, in_subtask):
    async def blocking():
        time.sleep(0.3)

    async def agent(messages):
        await asyncio.sleep(0.01)
        await (asyncio.create_task(blocking()) if in_subtask else blocking())
        await asyncio.sleep(0.01)
        return "No."

    results = em.run(experiment(agent, repeat=8, timeout=1.5))
    assert verdicts(results) == {"pass": 8}
    assert 150 < results.messages["latency_ms"].median() < 900
    assert caplog.text.count("blocks the event loop at test_replays.py") == 1


def test_calls_that_a_statement_has_not_judged_are_not_replayed_for_free():
    numbers = itertools.count()

    async def agent(messages, session):
        if next(numbers) % 2:
            session.record({"tool_calls": [{"name": "refund", "arguments": {}}]})
            raise BusyError(429)
        return "No."

    async def only_answers(messages):
        return len(messages) == 2

    statement = {"type": "must_hold", "description": "No refund", "check": {"python": only_answers}}
    assert verdicts(TimedServer().run(experiment(agent, statement, repeat=4), concurrency=1)) == {
        "pass": 2,
        "unknown": 2,
    }


def test_a_teardown_that_timed_out_keeps_its_locks_until_it_ends():
    events = []

    class Slow:
        def __call__(self, messages):
            events.append("turn")
            return "No."

        def teardown(self):
            time.sleep(0.5 * (len(events) == 1))
            events.append("teardown")

    em.run(locked(Slow, ["first", "second"], 0.3))
    assert events == ["turn", "teardown"] * 2


def test_a_turn_that_could_not_be_audited_is_not_played_again():
    replies = iter(["A voucher", BusyError(429), "No.", "No."])

    async def agent(messages, session):
        session.records_live = True
        if isinstance(reply := next(replies), Exception):
            raise reply
        return reply

    async def offers(messages):
        return {"No.": False}[messages[1]["content"]]

    rule = SAYS | {"check": {"python": offers}}
    assert verdicts(TimedServer().run(experiment(agent, rule, ("Hi", "And?")))) == {"unknown": 1}
