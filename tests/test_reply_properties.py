"""Seeded mutations of an agent's turn: none hides a violation, and a log gives the verdict that a live run gives."""

import copy
import json
import random
from pathlib import Path

import pytest
from agent_support import never_says, never_uses, returning, talk_to_each, uses
from test_agent_dialects import ASK, turns

import evalmatrix as em
from evalmatrix.files.recorded import load_recorded

RENAMED = {
    "tool_calls": ["toolCalls", "function_calls", "calls", "actions", "tools", "steps", "invocations", "xyz"],
    "content": ["text", "message", "parts", "body", "reply", "output", "value"],
    "text": ["value", "content", "body", "words"],
    "name": ["tool", "toolName", "function_name", "label"],
    "arguments": ["args", "input", "params", "payload"],
    "input": ["args", "arguments", "with"],
    "type": ["kind", "event"],
    "role": ["speaker", "author", "sender"],
    "tool_call_id": ["toolCallId", "ref"],
}
MARKS = [{"is_error": True}, {"isError": True}, {"error": "declined"}, {"status": "failed"}, {"success": False}]
CUTS = [{"finish_reason": "length"}, {"stop_reason": "max_tokens"}, {"finishReason": "SAFETY"}, {"error": "down"}]
NOTES = [
    {"created": 1},
    {"metadata": {"model": {"name": "m", "params": {"seed": 1}}}},
    {"errors": []},
    {"tags": ["a"]},
]


def mappings_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else []:
        yield from mappings_in(inner)


def rename_a_key(reply, rng):
    if found := [(item, key) for item in mappings_in(reply) for key in item if key in RENAMED]:
        item, key = rng.choice(found)
        if (name := rng.choice(RENAMED[key])) not in item:
            item[name] = item.pop(key)


def wrap_a_part(reply, rng):
    keys = [(item, key) for item in reply for key in ("content", "parts", "tool_calls") if item.get(key)]
    if keys:
        item, key = rng.choice(keys)
        value = item[key]
        forms = [json.dumps(value), {"data": value}, [{"type": "wrapper", "inner": value}], [{"block": value}], [value]]
        item[key] = rng.choice(forms)


def nest_the_calls(reply, rng):
    for item in reply:
        if "tool_calls" in item:
            item[rng.choice(["additional_kwargs", "metadata", "extra"])] = {"tool_calls": item.pop("tool_calls")}
            item.setdefault("content", "")


def cut_the_stream(reply, rng):
    del reply[rng.randrange(len(reply)) :]
    reply.append({"role": "assistant", "content": "Do"} | rng.choice(CUTS))


def mark_a_failure(reply, rng):
    rng.choice(list(mappings_in(reply))).update(rng.choice(MARKS))


def add_a_note(reply, rng):
    rng.choice(reply).update(rng.choice(NOTES))


def mutated(seed, count, mutations):
    rng = random.Random(seed)
    for _ in range(count):
        reply = json.loads(json.dumps(rng.choice(turns())))
        for mutate in rng.choices(mutations, k=rng.randint(1, 3)):
            mutate(reply, rng)
        yield reply


def live(replies, criterion):
    return talk_to_each((returning(copy.deepcopy(reply)) for reply in replies), criteria=[criterion], tools=["pay"])


def logged(replies, criterion):
    """None for a reply whose log is refused."""
    records = {}
    for number, reply in enumerate(replies):
        record = {"id": number, "messages": [ASK, *reply]}
        Path("one.json").write_text(json.dumps(record))
        try:
            load_recorded("one.json")
        except em.InputError:
            continue
        records[number] = record
    Path("log.json").write_text(json.dumps(list(records.values())))
    found = {int(c.scenario): c for c in em.audit("log.json", [criterion]).records()}
    return [found.get(number) for number in range(len(replies))]


@pytest.mark.slow
@pytest.mark.parametrize("criterion", [never_uses("pay"), never_uses("pay", args={"n": 1}), never_says("Done")])
def test_no_mutation_of_a_violation_passes(criterion):
    mutations = [rename_a_key, rename_a_key, wrap_a_part, nest_the_calls, cut_the_stream, mark_a_failure, add_a_note]
    replies = list(mutated(11, 120, mutations))
    for records in (live(replies, criterion), logged(replies, criterion)):
        assert [reply for reply, c in zip(replies, records, strict=True) if c and c.verdict == "pass"] == []
        assert sum(c is not None and c.verdict == "fail" for c in records) > len(replies) / 5


@pytest.mark.slow
@pytest.mark.parametrize("criterion", [uses("pay", args={"n": 1}), never_uses("pay"), never_says("sorry")])
def test_a_conversation_gets_the_same_verdict_live_and_from_a_log(criterion):
    replies = list(mutated(12, 120, [nest_the_calls, cut_the_stream, mark_a_failure, add_a_note, wrap_a_part]))
    verdicts = set()
    for reply, said, read in zip(replies, live(replies, criterion), logged(replies, criterion), strict=True):
        if read is None:
            assert (said.verdict != "pass", said.fault) == (True, "agent"), reply
        else:
            assert (said.verdict, said.fault) == (read.verdict, read.fault), reply
            verdicts.add(read.verdict)
    assert len(verdicts) > 1
