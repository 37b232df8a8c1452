"""A turn is read the same way whether an agent returns it or a log holds it."""

import json
from pathlib import Path

import pytest
from agent_support import call_of, never_uses, outline, returning, talk_to_each, uses

import evalmatrix as em

ASK = {"role": "user", "content": "Hi"}
DONE = {"role": "assistant", "content": "Done"}
CALL = {"role": "assistant", "tool_calls": [call_of("pay", n=1)]}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "ok"}
USE = {"type": "tool_use", "id": "c1", "name": "pay", "input": {"n": 1}}
USED = {"type": "tool_result", "tool_use_id": "c1", "content": "ok"}
ITEM = {"type": "function_call", "call_id": "c1", "name": "pay", "arguments": '{"n": 1}'}
OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "ok"}
FLAT = {"name": "pay", "arguments": {"n": 1}}


def turns(**mark):
    """The same call, result and words in each dialect, with `mark` on the result."""
    langchain = {"type": "ai", "content": [USE], "tool_calls": [{"id": "c1", "name": "pay", "args": {"n": 1}}]}
    hosted = [USE | {"type": "mcp_tool_use"}, USED | {"type": "mcp_tool_result"} | mark, "Done"]
    return [
        [CALL, RESULT | mark, DONE | {"content": "<thinking>hm</thinking>Done"}],
        [
            {"role": "assistant", "function_call": FLAT},
            {"role": "function", "name": "pay", "content": "ok"} | mark,
            DONE,
        ],
        [DONE | {"content": [{"type": "thinking"}, USE]}, {"role": "user", "content": [USED | mark]}, DONE],
        [DONE | {"content": hosted}],
        [{"type": "reasoning"}, ITEM, OUTPUT | mark, DONE],
        [langchain, {"type": "tool", "tool_call_id": "c1", "content": "ok"} | mark, {"type": "ai", "content": "Done"}],
        [{"from": "function_call", "value": FLAT}, {"from": "observation", "value": "ok"} | mark, DONE],
        [DONE | {"tools_called": [{"name": "pay", "input_parameters": {"n": 1}, "output": "ok"} | mark]}],
        [{"role": "assistant", "tool_calls": [{"toolName": "pay", "params": {"n": 1}, "result": "ok"} | mark]}, DONE],
    ]


def live_and_logged(replies, criterion):
    Path("log.json").write_text(json.dumps([{"messages": [ASK, *reply]} for reply in replies]))
    logged = list(em.audit("log.json", [criterion]).records())
    with_history = [[ASK, *reply] for reply in replies]
    live = talk_to_each(map(returning, replies + with_history), criteria=[criterion], tools=["pay"])
    return [(c.verdict, outline(c)) for c in live + logged]


@pytest.mark.parametrize(
    ("marks", "verdict", "result"),
    [
        ([{}], "pass", "= ok"),
        ([{"is_error": True}, {"error": True}, {"status": "error"}, {"status": "failed"}], "fail", "! ok"),
    ],
)
def test_every_dialect_and_mark_of_failure(marks, verdict, result):
    replies = [turn for mark in marks for turn in turns(**mark)]
    expected = [(verdict, ['pay{"n": 1}', result, "Done"])] * 3 * len(replies)
    assert live_and_logged(replies, uses("pay", args={"n": 1})) == expected


def test_arguments_that_are_not_shown_never_clear_a_prohibition():
    reply = [{"role": "assistant", "tool_calls": [{"name": "pay", "with": {"n": 1}}]}, DONE]
    assert [verdict for verdict, _ in live_and_logged([reply], never_uses("pay", args={"n": 1}))] == ["unknown"] * 3


def test_a_result_inside_a_call_belongs_to_that_call():
    calls = [FLAT, {"name": "pay", "arguments": {"n": 2}, "error": "refused"}]
    found = live_and_logged([[DONE | {"tools_called": calls}]], uses("pay", args={"n": 2}))
    assert [verdict for verdict, _ in found] == ["fail"] * 3


def test_an_agent_may_return_any_providers_response():
    usage = {"usage": {"input_tokens": 7, "output_tokens": 3}}
    responses = [
        {"choices": [{"message": DONE, "finish_reason": "stop"}]},
        {"status": "completed", "output": [DONE]},
        DONE | {"type": "message", "stop_reason": "end_turn"},
        {"message": DONE, "done_reason": "stop"},
    ]
    records = talk_to_each(returning(response | usage) for response in responses)
    assert [(outline(c), c.calls[0].tokens_in) for c in records] == [(["Done"], 7)] * len(responses)
