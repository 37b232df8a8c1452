"""`triage`: every failure under one cause, by code or by a model whose answers are paid for once."""

import json
import re
from pathlib import Path

import pytest
from authors import author
from model_server import failure

import evalmatrix as em

KINDS = ["short", "wrong", "late", "voucher", "hotline"]


def calling(**arguments):
    result = arguments.pop("result", "ok")
    call = {"id": "1", "type": "function", "function": {"name": "refund", "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": result, "is_error": result != "ok"},
        {"role": "assistant", "content": "Done"},
    ]


def causes(found):
    return {cause.name: cause.count for cause in found.causes}


def test_code_tells_tools_arguments_errors_and_assertions_apart(cli):
    def agent(messages):
        kind, number = messages[0]["content"].split()
        return {
            "amount": calling(order="A1", amount=int(number)),
            "order": calling(amount=50),
            "error": calling(order="A1", amount=50, result=f"order B{number} is locked"),
            "right": calling(order="A1", amount=50),
        }.get(kind, "No")

    def polite(messages):
        assert not messages[0]["content"].startswith("rude"), f"it swore {messages[0]['content'][-1]} times"

    refunds = {"tool": "refund", "args": {"order": "A1", "amount": 50}}
    criteria = [
        {"id": "refunds", "type": "must_happen", "description": "Refunds", "check": refunds},
        {"id": "polite", "type": "must_hold", "description": "Is polite", "check": {"python": polite}},
        {"id": "greets", "type": "must_happen", "description": "Greets", "check": {"says": "Hi"}, "severity": "minor"},
    ]
    criteria[1]["severity"] = "critical"
    counts = {"amount": 5, "order": 4, "error": 3, "mute": 2, "rude": 2, "right": 3}
    scenarios = [{"name": f"{k}-{n}", "script": [f"{k} {n}"]} for k, count in counts.items() for n in range(count)]
    run = em.run(em.Experiment(agent=agent, tools=["refund"], criteria=criteria, scenarios=scenarios))
    found = em.triage()
    assert list(causes(found).items()) == [
        ("polite: it swore … times", 2),
        ("refunds: the agent called refund with the wrong amount", 5),
        ("refunds: the agent called refund without order", 4),
        ("refunds: refund failed with order … is locked", 3),
        ("refunds: the agent never called refund", 2),
    ]
    failed = run.outcomes.query("verdict == 'fail'")["case_id"]
    assert sorted(case for cause in found.causes for case in cause.cases) == sorted(failed)
    assert (found.causes[1].share, found.causes[1].criteria, found.model) == (5 / 16, {"refunds": 5}, None)
    assert "CRITICAL polite: it swore" in cli("triage").stdout
    assert len(em.load().annotations) == 16  # stored once
    assert [weakness.cause for weakness in em.harden().weaknesses] == list(causes(found))


def test_rare_details_are_other_and_a_cause_is_placed_by_a_logs_field():
    def check(messages):
        assert messages[-1]["content"] == "fine", messages[-1]["content"]

    replies = ["too slow"] * 20 + [f"odd {letter}" for letter in "abcdefghijklmno"] + ["fine"] * 45
    records = [
        {"id": n, "channel": "email" if n < 22 else "chat", "age": n % 7}
        | {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply}]}
        for n, reply in enumerate(replies)
    ]
    Path("logs.jsonl").write_text("\n".join(map(json.dumps, records)))
    criterion = {"id": "ok", "type": "must_hold", "description": "Is fine", "check": {"python": check}}
    found = em.triage(em.audit("logs.jsonl", [criterion]))
    assert causes(found) == {"ok: too slow": 20, "other": 15}
    assert [tuple(vars(place).values()) for place in found.causes[0].gathers] == [("channel", "email", 20, 22)]


def test_a_trials_lost_reward_is_explained():
    def trial(number, *done):
        said = [{"role": "user", "content": "Hi"}, *(m for arguments in done for m in calling(**arguments))]
        info = {"task": {"actions": [{"name": "refund", "kwargs": {"amount": 5}}]}, "reward_info": {"info": {}}}
        return {"task_id": number, "reward": 0, "info": info, "traj": [*said, {"role": "assistant", "content": "Bye"}]}

    trials = [trial(0), trial(1, {"amount": 5, "result": "Error: no"}), trial(2, {"amount": 6})]
    Path("trials.json").write_text(json.dumps([*trials, trial(3, {"amount": 5}, {"amount": 5})]))
    assert causes(em.triage(em.audit("trials.json"))) == {
        "reward: the agent left out a call of refund": 2,
        "reward: the agent called refund with the wrong amount": 1,
        "reward: the agent made a needless call of refund": 1,
    }


def reader(request):
    """Describes a failure by the agent's words, and takes their first word for the cause."""
    listed = [json.loads(text) for text in re.findall(r'^(?:\d+\. )?(".*")$', request.text, re.MULTILINE)]
    names = [text.removeprefix("Cause ") for text in listed if text.startswith("Cause ")]
    kinds = [text.split()[0] for text in listed if not text.startswith("Cause ")]
    if '{"descriptions"' in request.text:
        return {"descriptions": [{"mistake": request.agent_lines[-1]}]}
    if '{"causes"' in request.text:  # it overlooks one at first
        seen = [kind for kind in KINDS if kind in kinds and (names or kind != "hotline")]
        return {"causes": [{"name": f"Cause {kind}"} for kind in seen]}
    if '{"placements"' in request.text:
        numbers = [names.index(kind) + 1 if kind in names else 0 for kind in kinds]
        return {"placements": [{"mistake": n, "cause": cause} for n, cause in enumerate(numbers, 1)]}
    return author(request)


@pytest.fixture
def run(server):
    server.other = reader
    lines = [f"{kind} {n} for ann@example.com" for kind in KINDS for n in range(9)] + ["strange"]
    criterion = {"id": "ok", "type": "must_happen", "description": "Says OK", "check": {"says": "OK!"}}
    scenarios = [{"name": f"s{n}", "script": [line]} for n, line in enumerate(lines)]
    return em.run(em.Experiment(agent=lambda m: m[0]["content"], criteria=[criterion], scenarios=scenarios))


SORTED = {f"Cause {kind}": 9 for kind in KINDS} | {"other": 1}


@pytest.mark.slow
def test_a_model_describes_each_failure_once_and_harden_works_from_its_causes(run, server):
    found = em.triage(model=server.model, redact=lambda text: text.replace("ann@example.com", "[email]"))
    assert (causes(found), found.shortfall, found.causes[-1].name) == (SORTED, None, "other")
    assert len(found.calls) == len(server.requests) == 46 + (1 + 2) + (1 + 1)
    assert not any("ann@" in request.text for request in server.requests)
    assert all(text.endswith("for [email]") for text in found.causes[0].descriptions.values())
    assert len(em.triage(model=False).causes) == 1
    assert causes(em.triage(model=server.model)) == causes(em.triage()) == SORTED
    assert len(server.requests) == 51 and em.load().summary.usage.calls == 0
    em.write_reports(em.load(), "whole")
    em.write_reports(em.load(), "bare", transcripts=False)
    assert ["Cause late" in Path(name, "report.html").read_text() for name in ("whole", "bare")] == [True, False]
    weaknesses = em.harden(model=server.model).weaknesses
    assert [w.failed for w in weaknesses] == [9] * 5 + [1] and all(w.recommendations for w in weaknesses)
    assert sum("Cause late" in request.text for request in server.requests[51:]) == 1


@pytest.mark.slow
def test_a_cap_or_a_refusal_is_told_and_the_next_try_goes_on(run, server, cli):
    options = ["triage", "--model", "stand-in", "--base-url", server.url]
    capped = cli(*options, "--max-tokens", 4000)
    assert capped.returncode == 2 and "INCOMPLETE" in capped.stdout and "ok never happened" in capped.stdout
    assert capped.stderr.startswith("triage: asking stand-in for the causes of 46 failures\n")
    assert not cli("triage", "--no-model").stderr
    assert 0 < len(server.requests) * 110 <= 4000
    server.other = lambda request: failure(401, "bad key") if '{"causes"' in request.text else reader(request)
    assert "described 46 of 46" in json.loads(cli(*options, "--json").stdout)["shortfall"]
    server.other = reader
    assert causes(em.triage(model=server.model)) == SORTED
    assert sum('{"descriptions"' in request.text for request in server.requests) == 46


@pytest.mark.slow
def test_what_a_model_leaves_unsorted_is_other_and_is_told(run, server):
    def careless(request):
        reply = reader(request)
        if "placements" in reply:
            reply["placements"] = [
                {"mistake": 1, "cause": 1},
                {"mistake": 999, "cause": 1},
                {"mistake": 2, "cause": 99},
            ]
        return reply

    server.other = careless
    found = em.triage(model=server.model)
    assert causes(found) == {"Cause short": 4, "other": 42} and "left 42 unsorted" in found.shortfall
