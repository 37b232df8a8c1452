"""Agents that are functions and classes."""

import asyncio
import functools
import itertools
import sqlite3
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from agent_support import call_of, never_says, never_uses, outline, returning, scripted, talk, talk_to_each, uses
from model_server import completion
from support import calling, must, must_not, play, saying, write_experiment

import evalmatrix as em
from evalmatrix.agents.load import describe_agent

PAY = calling("pay")


def function(messages, language="en"):
    return f"Heard {messages[-1]['content']}"


async def coroutine(messages):
    return function(messages)


def generator(messages):
    yield from ("Hea", None, "rd ", messages[-1]["content"])


async def async_generator(messages):
    for chunk in generator(messages):
        yield chunk


class Plain:
    def __call__(self, messages):
        return function(messages)


class Async:
    async def __call__(self, messages):
        return function(messages)


def test_every_kind_of_callable():
    agents = [function, coroutine, generator, async_generator, Plain, Async, Plain(), functools.partial(coroutine)]
    assert [outline(c) for c in talk_to_each(agents, "a", "b")] == [["Heard a", "Heard b"]] * len(agents)


def test_each_execution_has_its_own_instance_session_setup_and_thread():
    events, ids = [], set()

    class Stateful:
        def __init__(self, session):
            self.orders, self.db = session.setup["orders"], sqlite3.connect(":memory:")

        def setup(self):
            self.log = ["setup"]

        def __call__(self, messages, session):
            ids.add(session.id)
            self.db.execute("SELECT 1")  # raises on another thread
            self.log.append(self.orders.pop())
            messages.clear()
            return "Hello"

        async def teardown(self, session):
            events.append([*self.log, "teardown"])

    check = {"python": lambda messages, scenario, agent: agent.log.append("check") or len(messages) == 4}
    criteria = [{"type": "must_hold", "description": "End state", "check": check}]
    scenario = scripted("a", "b", criteria=criteria, setup={"orders": [1, 2]})
    results = em.run(em.Experiment(agent=Stateful, repeat=3, scenarios=[scenario]))
    assert list(results.conversations["verdict"]) == ["pass"] * 3
    assert (events, len(ids)) == ([["setup", 2, 1, "check", "teardown"]] * 3, 3)


@pytest.mark.parametrize(
    ("stage", "verdict", "reason"),
    [("setup", "unknown", "in its set-up"), ("turn", "unknown", "on turn 1"), ("hang", "unknown", "no answer"),
     ("teardown", "pass", "the user ended it")],
)  # fmt: skip
def test_tear_down_runs_once_whatever_failed(stage, verdict, reason, caplog):
    torn_down = []

    class Failing:
        def setup(self):
            assert stage != "setup"

        def __call__(self, messages):
            assert stage != "turn"
            time.sleep(30 if stage == "hang" else 0)
            return "Hello"

        def teardown(self):
            torn_down.append(True)
            assert stage != "teardown"

    c = talk(Failing, timeout=0.5)
    assert (c.verdict, reason in c.reason, torn_down) == (verdict, True, [True])
    assert ("teardown failed" in caplog.text) == (stage == "teardown")


def greeter(messages):
    return "goal reached" if messages else "Welcome! I am a bot."


def test_a_greeting_is_turn_0_and_the_user_and_the_judge_see_it(server):
    c = play(greeter, [must("discloses", "I am a bot")], model=server.model, agent_greets=True)
    assert [(m.turn, m.role) for m in c.messages] == [(0, "assistant"), (1, "user"), (1, "assistant")]
    assert (c.verdict, c.turns, c.criteria[0].turn) == ("pass", 1, 0)
    assert "Agent: Welcome!" in server.asked("user")[0].text


def test_a_violation_in_a_greeting_counts_even_if_turn_1_crashes():
    c = talk(lambda messages: 1 / 0 if messages else "darn it", agent_greets=True)
    assert (c.verdict, c.criteria[0].turn) == ("fail", 0)


def test_a_violation_in_a_greeting_counts_even_if_the_greeting_crashes(server):
    def agent(messages):
        yield "darn it"
        raise RuntimeError

    c = talk(agent, criteria=[never_says(), must_not("judged", "darn")], agent_greets=True, judge=server.model)
    assert c.rules_broken == ["words", "judged"]


def test_usage_is_reported_through_the_session_or_a_returned_completion():
    def agent(messages, session):
        session.report_usage(50, 5, tokens_cached=20, cost=0.25, model="mine")
        return completion("Hello").body if len(messages) > 1 else "Hi"

    c = talk(agent, "a")
    assert ([(k.role, k.model, k.tokens_cached) for k in c.calls], c.cost) == ([("agent", "mine", 20)], 0.25)
    c = talk(agent, "a", "b")
    assert ([call.tokens_in for call in c.calls], c.cost, outline(c)) == ([50, 50, 100], None, ["Hi", "Hello"])
    assert "not negative" in talk(lambda messages, session: session.report_usage(1, 1, cost=float("nan"))).reason


def dumping(**fields):
    return SimpleNamespace(model_dump=lambda: fields)


def test_odd_replies_that_can_be_read():
    cases = [
        ("", []),
        ([], []),
        (["One.", "Two."], ["One.", "Two."]),
        ({"content": [{"type": "text", "text": "Hello"}]}, ["Hello"]),
        ([{"role": "system", "content": "darn it"}, {"role": "user", "content": "Hi"}, "Hello"], ["Hello"]),
        (
            [dumping(type="human", content="Hi"), PAY[0], dumping(type="tool", content="darn it")],
            ["pay{}", "= darn it"],
        ),
        ("<think>darn it</think> [THINK]darn it[/THINK]Hello", ["Hello"]),
        ("Write <think> or </think> here", ["Write <think> or </think> here"]),
        ("half \ud83d", ["half \ufffd"]),
    ]
    records = talk_to_each(returning(reply) for reply, _ in cases)
    assert [(c.verdict, outline(c)) for c in records] == [("pass" if steps else "unknown", steps) for _, steps in cases]


def test_replies_that_cannot_be_read_are_unknown():
    cases = [
        (None, "not NoneType"),
        (42, "not int"),
        (b"Hello", "not bytes"),
        ({"greeting": "Hello"}, "this one has greeting"),
        ([{"role": "user", "content": "invented"}], "holds a user message"),
        ({"tool_calls": [{"id": "c1"}]}, "needs a function name"),
        ({"choices": [{"delta": {"content": "Hi"}}]}, "yield the chunk's text"),
        ({"content": [{"widget": {"name": "pay"}}]}, "'widget' and no `type`"),
        ({"content": [{"type": "action", "toolName": "pay"}]}, "'action' is not supported"),
        ({"content": "Hello", "actions_taken": [{"name": "pay"}]}, "`actions_taken` looks like tool calls"),
        ([{"role": "tool", "content": "ok"}, "Hello"], "a tool result has no call"),
        (
            {"choices": [{"message": {"content": "Hel"}, "finish_reason": "length"}]},
            "did not end normally (length)",
        ),
        ({"error": {"message": "down"}}, "did not end normally"),
        ("x" * 1_000_001, "the limit for one turn is 1,000,000"),
        (itertools.repeat("x" * 1000), "more than the limit"),
    ]
    for c, (_, reason) in zip(talk_to_each(returning(reply) for reply, _ in cases), cases, strict=True):
        assert (c.verdict, c.fault, reason in c.reason) == ("unknown", "agent", True), (reason, c.reason)


def test_no_exception_stops_the_run():
    errors = [SystemExit(3), StopIteration(), TimeoutError(), asyncio.CancelledError()]

    def raising(error):
        def agent(messages):
            raise error

        return agent

    endings = [(c.verdict, c.terminated_by, c.fault) for c in talk_to_each(map(raising, errors))]
    assert endings == [("unknown", "error", "agent")] * len(errors)


def records_then_hangs(messages, session):
    session.record(*PAY[:2])
    time.sleep(30)


def yields_then_raises(messages):
    yield from PAY[:2]
    raise RuntimeError("boom")


def test_what_it_did_before_it_failed_is_audited():
    agents = [records_then_hangs, yields_then_raises, saying([*PAY[:2], 42])]
    for c in talk_to_each(agents, criteria=[never_uses("pay"), never_says()], tools=["pay"], timeout=0.5):
        assert (c.verdict, c.fault, outline(c)) == ("fail", "agent", ["pay{}", "= done"]), c.agent
        assert [result.status for result in c.criteria] == ["broken", "unknown"]


def test_a_call_that_never_returned_achieved_nothing():
    def agent(messages, session):
        session.record({"tool_calls": [call_of("pay")]})
        raise RuntimeError

    assert talk(agent, criteria=[uses("pay")], tools=["pay"]).criteria[0].status == "unknown"


@pytest.mark.parametrize("answer", [lambda old: PAY, lambda old: "All done.", lambda old: [*old, PAY[2]]])
def test_a_recorded_step_counts_once_whatever_is_returned(answer):
    def agent(messages, session):
        session.record(*PAY[:2])
        return answer(messages)

    assert outline(talk(agent, "a", "b")) == ["pay{}", "= done", "All done."] * 2


class Busy(Exception):
    status_code, headers = 429, {"retry-after": "0.01"}


def test_overload_starts_afresh_but_never_erases_a_violation():
    instances = []

    class Agent:
        def __call__(self, messages, session):
            instances.append(self)
            if len(instances) == 1:
                session.record(session.setup["says"])
                raise RuntimeError("wrapped") from Busy()
            return "Hello"

    c = talk(Agent, setup={"says": "Wait"})
    assert (c.verdict, outline(c), len(set(instances))) == ("pass", ["Hello"], 2)
    instances.clear()
    assert (talk(Agent, setup={"says": "darn it"}).verdict, len(instances)) == ("fail", 1)


def test_blocking_agents_run_side_by_side():
    together = threading.Barrier(8, timeout=20)
    results = em.run(em.Experiment(agent=lambda messages: str(together.wait()), repeat=8, scenarios=[scripted()]))
    assert list(results.conversations["verdict"]) == ["pass"] * 8


HUNG = """
import asyncio, threading
from concurrent.futures import ThreadPoolExecutor

never, pool = threading.Event(), ThreadPoolExecutor()

def blocks(messages): never.wait()
def in_own_pool(messages): pool.submit(never.wait).result()
async def sleeps(messages): await asyncio.sleep(1000)
async def in_thread(messages): await asyncio.to_thread(never.wait)
async def in_executor(messages): await asyncio.get_running_loop().run_in_executor(pool, never.wait)
async def stubborn(messages):
    while True:
        try:
            await asyncio.sleep(1000)
        except asyncio.CancelledError:
            pass
def fine(messages): return "Hello"
"""


@pytest.mark.slow
def test_hung_agents_time_out_and_the_command_exits(cli_process):
    hung = ["blocks", "in_own_pool", "sleeps", "in_thread", "in_executor", "stubborn"]
    agents = {name: f"bot:{name}" for name in (*hung, "fine")}
    write_experiment(HUNG, agent=None, agents=agents, timeout=1, scenarios=[scripted()])
    done = cli_process("run", "experiment.json", timeout=60)
    assert (done.returncode, "Traceback" in done.stderr, "1 of 7" in done.stdout) == (2, False, True), done
    endings = {c.agent: c.terminated_by for c in em.load().records()}
    assert endings == dict.fromkeys(hung, "timeout") | {"fine": "user"}


class NeedsTwo(Plain):
    def __init__(self, a, b): ...


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda: "Hi", "must take `messages`"),
        (lambda a, b, c: "Hi", "at most a session"),
        (NeedsTwo, "must be built with no arguments"),
        (Busy, "a class with `__call__"),
        (f"{sys.__name__}:path", "not list"),
        ("shop", "expected a function"),
    ],
)
def test_what_cannot_be_called_is_refused(agent, message):
    with pytest.raises(em.InputError, match=message):
        talk(agent)


@pytest.mark.parametrize(("check", "key"), [("{tool: paay}", "tool"), ("{tool: pay, without_prior: paay}", "prior")])
def test_a_misspelt_tool_is_told_with_its_file_and_line(check, key):
    Path("rules.yaml").write_text(f"- type: must_not_happen\n  description: Pays\n  check: {check}\n")
    Path("e.yaml").write_text("agent: a:b\ntools: [pay]\ncriteria: rules.yaml\nscenarios: [{name: s, script: [Hi]}]")
    with pytest.raises(em.InputError, match=rf"rules\.yaml\D+3: .*{key}: unknown tool 'paay'. Did you mean 'pay'"):
        em.load_experiment("e.yaml")


def test_tool_checks_need_the_list_of_tools():
    with pytest.raises(em.InputError, match="list under `tools`"):
        talk(function, criteria=[never_uses("pay")])


def test_it_is_described_by_its_source_and_the_listed_tools():
    class Child(Plain): ...

    described = describe_agent(em.Experiment(agent=Child, tools=["pay"], scenarios=[scripted()]), "agent")
    assert described.startswith("class Child(Plain):")
    assert described.endswith("return function(messages)\n\n\nTools: pay")


def test_a_plain_dict_is_read_if_one_key_is_the_reply():
    action = SimpleNamespace(tool="pay", tool_input={"n": 1})
    read = [
        ({"answer": "No", "sources": [{"text": "darn it"}]}, ["No"]),
        ({"reply": "No", "error": None}, ["No"]),
        ({"response": "No", "tool_calls": [call_of("pay")]}, ["pay{}", "No"]),
        ({"input": "Hi", "output": "No", "intermediate_steps": [(action, "ok")]}, ['pay{"n": 1}', "= ok", "No"]),
    ]
    beside = [
        {"reply": "Yes"},
        {"follow_up": "Bye"},
        {"error": "timeout"},
        {"status": "queued"},
        {"note": "Oh, darn it"},
    ]
    beside += [{"name": "pay", "args": {}}]
    beside += [{"actions": ["pay"]}, {"intermediate_steps": ["pay"]}, {"data": {"finish_reason": "length"}}]
    records = talk_to_each(map(returning, [reply for reply, _ in read] + [{"answer": "No"} | keys for keys in beside]))
    assert [(c.verdict, outline(c)) for c in records[: len(read)]] == [("pass", steps) for _, steps in read]
    assert [c.verdict for c in records[len(read) :]] == ["unknown"] * len(beside)
