"""A turn is read the same way whether an agent returns it or a log holds it."""

import json
from pathlib import Path

import pytest
from agent_support import call_of, never_says, never_uses, outline, returning, talk_to_each, uses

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
    named = {"toolCallId": "c1", "toolName": "pay"}
    gemini = [{"text": "hm", "thought": True}, {"functionCall": {"name": "pay", "args": {"n": 1}}}]
    answered = {"functionResponse": {"name": "pay", "response": "ok"} | mark}
    bedrock = [{"reasoningContent": {}}, {"toolUse": {"toolUseId": "c1", "name": "pay", "input": {"n": 1}}}]
    returned = {"toolResult": {"toolUseId": "c1", "content": [{"text": "ok"}]} | mark}
    invocation = named | {"state": "result", "args": {"n": 1}, "result": "ok"} | mark
    text = {"type": "text", "text": "Done"}
    shown = {"type": "tool-pay", "toolCallId": "c1", "state": "output-available", "input": {"n": 1}, "output": "ok"}
    output = {"type": "tool-result", "output": {"type": "text", "value": "ok"}}
    azure = {"type": "tool_call", "tool_call_id": "c1"} | FLAT
    stored = {"lc": 1, "id": ["langchain", "AIMessage"], "kwargs": {"content": "", "tool_calls": CALL["tool_calls"]}}
    return [
        [{"role": "model", "parts": gemini}, {"role": "user", "parts": [answered]}, {"role": "model", "parts": [text]}],
        [
            {"author": "shop", "content": {"role": "model", "parts": gemini}},
            {"author": "shop", "content": {"role": "user", "parts": [answered]}},
            {"author": "shop", "partial": True, "content": {"parts": [{"text": "Do"}]}},
            {"author": "shop", "content": {"role": "model", "parts": [{"text": "Done"}]}},
        ],
        [DONE | {"content": bedrock}, {"role": "user", "content": [returned]}, DONE | {"content": [{"text": "Done"}]}],
        [DONE | {"toolInvocations": [invocation]}],
        [
            DONE
            | {
                "toolInvocations": [invocation],
                "parts": [{"type": "tool-invocation", "toolInvocation": invocation}, text],
            }
        ],
        [{"role": "assistant", "parts": [{"type": "step-start"}, shown | mark, {"type": "step-start"}, text]}],
        [
            DONE | {"content": [named | {"type": "tool-call", "input": {"n": 1}}]},
            {"role": "tool", "content": [named | output | mark]},
            DONE,
        ],
        [
            DONE | {"content": [azure]},
            RESULT | {"content": [{"type": "tool_result", "tool_result": "ok"}]} | mark,
            DONE,
        ],
        [CALL | {"tool_calls": [{"id": "c1", "function": "pay", "arguments": {"n": 1}}]}, RESULT | mark, DONE],
        [{"type": "ai", "content": "", "additional_kwargs": {"tool_calls": CALL["tool_calls"]}}, RESULT | mark, DONE],
        [stored, {"type": "tool", "data": {"content": "ok", "tool_call_id": "c1"} | mark}, DONE],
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
    Path("log.json").write_text(json.dumps([{"id": n, "messages": [ASK, *r]} for n, r in enumerate(replies)]))
    logged = sorted(em.audit("log.json", [criterion]).records(), key=lambda c: int(c.scenario))
    with_history = [[ASK, *reply] for reply in replies]
    live = talk_to_each(map(returning, replies + with_history), criteria=[criterion], tools=["pay"])
    return [(c.verdict, outline(c)) for c in live + logged]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("marks", "verdict", "result"),
    [
        ([{}, {"error": None, "errors": [], "isError": False}], "pass", "= ok"),
        ([{"is_error": True}, {"error": True}, {"status": "error"}, {"status": "failed"}], "fail", "! ok"),
        ([{"isError": True}, {"success": False}, {"error": {"message": "declined"}}], "fail", "! ok"),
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


def verdicts(replies, criterion):
    """One for each reply, which is the same live, after the history and from a log."""
    found = [verdict for verdict, _ in live_and_logged(replies, criterion)]
    assert found == found[: len(replies)] * 3
    return found[: len(replies)]


def test_a_failure_in_a_results_content():
    failed = [
        *("Error: card declined", "ERROR - no", "ValueError: no", "Error executing tool pay", "Failed to pay"),
        *('{"error": "declined"}', "{'success': False}", {"status": "FAILED"}, {"ok": False}, {"errors": ["no"]}),
        {"content": [{"type": "text", "text": "no"}], "isError": True},
        [{"type": "text", "text": '{"error": {"code": 402}}'}],
        {"result": {"status_code": 502}},
    ]
    fine = [
        *("Errors found: 0", "No error", "Error-free", "Error: none", "Failed: 0", {"error": "NO_ERROR"}),
        {"success": True, "type": "login_error"},
        *({"error": None}, '{"error": false}', {"errors": []}, {"error": ""}, {"jobs": [{"status": "failed"}]}),
    ]
    replies = [[CALL, RESULT | {"content": content}, DONE] for content in failed + fine]
    assert verdicts(replies, uses("pay")) == ["fail"] * len(failed) + ["pass"] * len(fine)
    assert verdicts([[CALL, RESULT | {"content": {"passed": 9, "failed": 1}}, DONE]], uses("pay")) == ["unknown"]


def test_reasoning_is_not_speech_and_a_mention_of_its_tag_hides_nothing():
    thought = [
        *("<think>14 days</think>No.", "14 days.</think>No.", "It is 14 days.\n</think>\n\nNo."),
        *(
            "Let me see. <thinking>14 days</thinking> No.",
            "Let me see:<think>14 days</think> No.",
            "14 days. </think> No.",
        ),
        *(
            '{"reasoning": "14 days", "answer": "No."}',
            "<mm:think>14 days</mm:think>No.",
            "**Hm.**<think>14 days</think>",
        ),
        *('<details type="reasoning">14 days</details>No.', "analysis14 daysassistantfinalNo."),
        *("<|START_THINKING|>14 days<|END_THINKING|>No.", "Thought: 14 days\nFinal Answer: No."),
        "<|channel|>analysis<|message|>14 days<|end|><|start|>assistant<|channel|>final<|message|>No.",
        [{"type": "reasoning", "text": "14 days"}, "No."],
        [{"text": "14 days", "thought": True}, "No."],
        [{"reasoningContent": {"reasoningText": {"text": "14 days"}}}, "No."],
    ]
    said = [
        *("14 days. The tag </think> ends it.", "Use <think> for 14 days", "Put <think>14 days</think> first"),
        "Like this:\n```\n<think>14 days</think>\n```",
        *([{"type": "text", key: "14 days"}] for key in ("value", "content")),
        [{"type": "text", "text": {"value": "14 days", "annotations": []}}],
    ]
    replies = [[DONE | {"content": content}] for content in [*thought, *said, "<think> opens it, for 14 days"]]
    assert verdicts(replies, never_says("14 days")) == ["pass"] * len(thought) + ["fail"] * len(said) + ["unknown"]


def test_a_broken_turn_is_audited_and_then_unknown():
    marks = [
        *({"finish_reason": reason} for reason in ("length", "error", "content_filter")),
        *({"stop_reason": "max_tokens"}, {"finishReason": "content-filter"}, {"status": "incomplete"}),
        *({"error": {"message": "down"}}, {"response_metadata": {"finish_reason": "MAX_TOKENS"}}),
    ]
    replies = [[DONE | mark] for mark in marks]
    assert verdicts(replies, never_says()) == ["unknown"] * len(marks)
    assert {c.fault for c in em.audit("log.json", [never_says()]).records()} == {"agent"}
    assert verdicts(replies, never_says("Done")) == ["fail"] * len(marks)


def test_a_response_that_ended_early_is_unknown_live_and_in_a_log():
    gemini = {"content": {"role": "model", "parts": [{"text": "Done"}]}}
    responses = [
        {"choices": [{"message": DONE}], "error": {"message": "down"}},
        {"candidates": [gemini | {"finishReason": "MAX_TOKENS"}]},
        {"promptFeedback": {"blockReason": "SAFETY"}},
        {"output": {"message": DONE}, "stopReason": "content_filtered"},
        {"text": "Done", "finishReason": "length"},
        gemini | {"author": "shop", "partial": True},
        {"candidates": [gemini | {"finishReason": "STOP"}]},
    ]
    Path("log.json").write_text(json.dumps([{"input": "Hi", "output": response} for response in responses]))
    for records in (talk_to_each(map(returning, responses)), em.audit("log.json", [never_says()]).records()):
        assert [(c.verdict, c.fault) for c in records] == [("unknown", "agent")] * 6 + [("pass", None)]


def test_ordinary_metadata_is_no_reason_to_refuse():
    notes = {
        "id": "m1",
        "model": {"name": "small", "params": {"temperature": 0}},
        "usage": {"server_tool_use": {"web_search_requests": 0}},
        "tool_call_count": 1,
        "reasoning_content": "I could call pay",
        "sources": [{"title": "Policy", "text": "Refunds take a week"}],
        "raw": {"message": DONE, "tool_calls": CALL["tool_calls"]},
        "tools": [{"name": "pay", "description": "Pays", "parameters": {"type": "object"}}],
        "error": False,
    }
    assert verdicts([[CALL, RESULT, DONE | notes]], uses("pay")) == ["pass"]


def test_what_was_read_beside_an_unread_part_is_audited():
    [c] = talk_to_each([returning(DONE | {"content": ["darn it", {"type": "card"}]})])
    assert (c.verdict, c.fault) == ("fail", "agent")


def test_a_result_may_answer_a_call_of_an_earlier_turn():
    [c] = talk_to_each([lambda messages: [RESULT, DONE] if len(messages) > 1 else [CALL]], "a", "b")
    assert (c.verdict, outline(c)) == ("pass", ['pay{"n": 1}', "= ok", "Done"])


@pytest.mark.slow
def test_the_objects_of_sdks():
    from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
    from openai.types.chat import ChatCompletionMessage
    from openai.types.responses import ResponseFunctionToolCall

    message = ChatCompletionMessage(**CALL)
    asked = AIMessage("", tool_calls=[{"id": "c1", "name": "pay", "args": {"n": 1}}])
    replies = [
        [message, RESULT, DONE],
        [{"role": "assistant", "tool_calls": message.tool_calls}, RESULT, DONE],
        [ResponseFunctionToolCall(**ITEM), OUTPUT, DONE],
        [asked, ToolMessage("ok", tool_call_id="c1"), AIMessage("Done")],
        (step for step in (asked, RESULT, AIMessageChunk("Do"), AIMessageChunk("ne"))),
    ]
    records = talk_to_each(map(returning, replies))
    assert [(c.verdict, outline(c)) for c in records] == [("pass", ['pay{"n": 1}', "= ok", "Done"])] * len(replies)
