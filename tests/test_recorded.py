import json

import pytest

from evalmatrix.errors import InputError
from evalmatrix.files.recorded import load_recorded
from evalmatrix.messages import calls_with_results

ASK, REPLY = {"role": "user", "content": "Where is A1?"}, {"role": "assistant", "content": "Shipped"}
ARGUMENTS = '{"id": "A1"}'
CALL = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "find", "arguments": ARGUMENTS}}]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "sent"}
USE = {"type": "tool_use", "id": "c", "name": "find", "input": {"id": "A1"}}
USED = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "sent"}]}
SAID = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Shipped"}]}
FLAT = json.dumps({"name": "find", "arguments": {"id": "A1"}})


def sharegpt(*turns):
    return {
        "conversations": [{"from": speaker, "value": value} for speaker, value in (("human", "Where is A1?"), *turns)]
    }


SHAPES = {
    "chat list": [ASK, CALL, RESULT, REPLY],
    "chat": {"messages": [ASK, CALL, RESULT, REPLY | {"content": "<think>hm</think>\nShipped"}], "answer": "a label"},
    "chat exchange": {"request": {"messages": [ASK, CALL, RESULT]}, "response": {"choices": [{"message": REPLY}]}},
    "anthropic": {
        "request": {
            "messages": [
                ASK,
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, USE]},
                {"role": "user", "content": [USED]},
            ]
        },
        "response": {"role": "assistant", "content": [{"type": "text", "text": "Shipped"}], "stop_reason": "end_turn"},
    },
    "anthropic server tool": [
        ASK,
        {
            "role": "assistant",
            "content": [USE | {"type": "mcp_tool_use"}, USED | {"type": "mcp_tool_result"}, "Shipped"],
        },
    ],
    "responses": {
        "request": {
            "input": [
                ASK,
                {"type": "reasoning", "summary": [{"text": "hm"}]},
                {"type": "function_call", "id": "fc", "call_id": "c", "name": "find", "arguments": ARGUMENTS},
                {"type": "function_call_output", "call_id": "c", "output": "sent"},
            ]
        },
        "response": {"status": "completed", "error": None, "output": [SAID]},
    },
    "responses hosted tool": {
        "input": "Where is A1?",
        "output": [{"type": "mcp_call", "id": "m", "name": "find", "arguments": ARGUMENTS, "output": "sent"}, SAID],
    },
    "sharegpt": sharegpt(("function_call", FLAT), ("observation", "sent"), ("gpt", "Shipped")),
    "sharegpt tags": sharegpt(
        ("gpt", f"<tool_call>\n{FLAT}\n</tool_call>"),
        ("tool", "<tool_response>sent</tool_response>"),
        ("gpt", "Shipped"),
    ),
    "turns": {"turns": [ASK, REPLY | {"tools_called": [{"name": "find", "arguments": ARGUMENTS, "output": "sent"}]}]},
    "wrapped reply": {"request": {"messages": [ASK, CALL, RESULT]}, "response": {"message": REPLY, "done": True}},
    "pair": {
        "input": "Where is A1?",
        "actual_output": "Shipped",
        "expected_output": "Lost",
        "tools_called": [{"name": "find", "input_parameters": {"id": "A1"}, "output": "sent"}],
    },
    "gemini": {
        "contents": [
            {"role": "user", "parts": [{"text": "Where is A1?"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "find", "args": {"id": "A1"}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "find", "response": "sent"}}]},
        ],
        "response": {"candidates": [{"content": {"parts": [{"text": "Shipped"}]}, "finishReason": "STOP"}]},
    },
    "adk session": {
        "events": [
            {"author": "user", "content": {"role": "user", "parts": [{"text": "Where is A1?"}]}},
            {
                "author": "a",
                "content": {"parts": [{"function_call": {"id": "c", "name": "find", "args": {"id": "A1"}}}]},
            },
            {"author": "a", "content": {"parts": [{"function_response": {"id": "c", "response": "sent"}}]}},
            {"author": "a", "invocation_id": "i", "actions": {"state_delta": {"step": "done"}}},
            {"author": "a", "content": {"parts": [{"text": "Shipped", "function_call": None}]}},
        ]
    },
    "azure": {
        "query": [ASK],
        "response": [CALL, RESULT, REPLY],
        "tool_definitions": [{"name": "find", "parameters": {}}],
    },
    "inspect": {
        "eval": {"model": "m"},
        "samples": [
            {
                "id": 1,
                "epoch": 1,
                "input": "Where is A1?",
                "messages": [ASK, CALL, RESULT | {"function": "find", "error": None}, REPLY],
                "output": {"choices": [{"message": REPLY, "stop_reason": "stop"}]},
                "events": [{"event": "tool", "id": "c", "function": "find", "arguments": {"id": "A1"}}],
            }
        ],
    },
    "json in text": {"input": json.dumps([ASK]), "output": json.dumps([ASK, CALL, RESULT, REPLY])},
    "printed by python": {"input": str([ASK, CALL, RESULT]), "output": str(REPLY)},
    "tau-bench": [{"task_id": 0, "traj": [ASK, CALL, RESULT, REPLY, {"role": "user", "content": "###STOP###"}]}],
}


@pytest.fixture
def load(tmp_path):
    def save_and_load(content, name="log.json"):
        if name.endswith(".jsonl") and not isinstance(content, str):
            content = "\n".join(json.dumps(line, ensure_ascii=False) for line in content)
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return load_recorded(tmp_path / name)

    return save_and_load


def lines(logged):
    return [(message.turn, message.role, message.content) for message in logged.messages]


def calls(logged):
    pairs = calls_with_results(logged.messages)
    return [(call.name, call.arguments, result.content, result.is_error) for _, call, result in pairs]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_conversation(load, shape):
    [logged] = load(SHAPES[shape])
    assert lines(logged) == [
        (1, "user", "Where is A1?"),
        (1, "assistant", ""),
        (1, "tool", "sent"),
        (1, "assistant", "Shipped"),
    ]
    assert calls(logged) == [("find", ARGUMENTS, "sent", False)]
    assert logged.finished


def test_parallel_results_find_their_calls_and_errors_are_marked(load):
    results = [USED | {"tool_use_id": "d", "content": "no", "is_error": True}, USED, {"type": "text", "text": "And?"}]
    messages = [
        ASK,
        {"role": "assistant", "content": [USE, USE | {"id": "d", "name": "undo"}]},
        {"role": "user", "content": results},
    ]
    [logged] = load({"system": "Be kind", "messages": [*messages, REPLY]})
    assert calls(logged) == [("find", ARGUMENTS, "sent", False), ("undo", ARGUMENTS, "no", True)]
    assert [message.turn for message in logged.messages] == [0, 1, 1, 1, 1, 2, 2]
    [logged] = load(sharegpt(("function_call", f"[{FLAT}, {FLAT}]"), ("observation", '["one", "two"]')))
    assert [result for _, _, result, _ in calls(logged)] == ["one", "two"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASK, REPLY, ASK]},
        {"messages": [ASK, CALL]},
        {"messages": [ASK, REPLY | {"content": None}]},
        {"messages": [ASK, CALL, RESULT]},
        {"messages": [ASK, REPLY], "finished": False},
        {"request": {"messages": [ASK]}, "response": {"choices": [{"message": REPLY, "finish_reason": "length"}]}},
        {"request": {"messages": [ASK]}, "response": REPLY | {"stop_reason": "max_tokens"}},
        {"request": {"messages": [ASK, REPLY]}, "response": {"error": {"message": "overloaded"}}},
        {"request": {"input": "Hi"}, "response": {"output": [SAID], "status": "incomplete"}},
        {"request": {"input": "Hi", "previous_response_id": "r"}, "response": {"output": [SAID]}},
        {"input": "Hi", "output": None, "answer": "the expected one"},
    ],
)
def test_a_log_that_may_lack_a_part_is_not_finished(load, record):
    assert [logged.finished for logged in load([record, {"input": "a", "output": "b"}])] == [False, True]


def test_tau_bench_carries_tasks_trials_rewards_and_errors(load):
    failed = RESULT | {"content": "Error: no seats"}
    info = {"task": {"instruction": "Fly"}, "reward_info": None}
    run = {"task_id": 0, "trial": 1, "reward": 1.0, "info": info, "traj": [ASK, CALL, failed, CALL, RESULT]}
    played, crashed = load([run, {"task_id": 0, "trial": 0, "reward": 0.0, "info": {"error": "boom"}, "traj": []}])
    assert (played.name, played.trial, played.reward, played.goal, played.finished) == ("0", 1, 1.0, "Fly", True)
    assert [call[2:] for call in calls(played)] == [("Error: no seats", True), ("sent", False)]
    assert (crashed.name, crashed.trial, crashed.reward, crashed.finished) == ("0", 0, 0.0, False)


def test_tau2_keeps_the_users_own_tools_out(load):
    messages = [
        {"role": "assistant", "content": "Hi!", "tool_calls": None},
        {"role": "user", "content": None, "tool_calls": [{"id": "u", "name": "reboot", "requestor": "user"}]},
        {"role": "tool", "id": "u", "content": "done", "requestor": "user"},
        ASK,
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "name": "find", "arguments": {"id": "A1"}}]},
        {"role": "tool", "id": "c", "content": "no", "error": True, "requestor": "assistant"},
        {"role": "user", "content": "Thanks ###STOP###"},
    ]
    run = {
        "task_id": "7",
        "trial": 0,
        "messages": messages,
        "reward_info": {"reward": 0.0},
        "termination_reason": "user_stop",
    }
    task = {"id": "7", "user_scenario": {"instructions": {"reason_for_call": "Find it"}}}
    broken = run | {"trial": 1, "reward_info": None, "termination_reason": "agent_error"}
    first, second = load({"tasks": [task], "simulations": [run, broken], "info": {"agent_info": {"llm": "m"}}})
    assert [turn for turn, _, _ in lines(first)] == [0, 1, 1, 1, 2]
    assert (calls(first), first.messages[-1].content) == ([("find", ARGUMENTS, "no", True)], "Thanks")
    assert (first.name, first.goal, first.reward, first.finished, first.agent) == ("7", "Find it", 0.0, True, None)
    assert (second.trial, second.reward, second.finished) == (1, None, False)


def test_tables_hold_pairs_or_one_message_a_row(load):
    one, two = load("Our data\nTask;Question;Answer;Reward\nsum;2+2?;4;0,5\nsum;2+2?;05;\n", "pairs.csv")
    assert [(r.name, r.trial, r.reward) for r in (one, two)] == [("sum", 0, 0.5), ("sum", 1, None)]
    assert lines(two) == [(1, "user", "2+2?"), (1, "assistant", "05")]
    a, b = load("Conversation ID,Role,Content\na,User,Hi\nb,user,Yo\na,Agent,Hello\n", "long.csv")
    assert (a.name, lines(a), b.finished) == ("a", [(1, "user", "Hi"), (1, "assistant", "Hello")], False)


def test_a_table_says_in_words_whether_a_conversation_finished(load):
    assert [r.finished for r in load("input,output,finished\na,b,FALSE\na,b,TRUE\na,b,", "t.csv")] == [
        False,
        True,
        True,
    ]


def test_a_table_marks_a_failed_result_in_its_error_column(load):
    asked = f'assistant,,,"{json.dumps([{"name": "find"}] * 3).replace(chr(34), chr(34) * 2)}"'
    rows = f"role,content,error,tool_calls\nuser,Hi,\n{asked}\ntool,a,FALSE\ntool,b,\ntool,c,timed out\nassistant,Done,"
    assert [m.is_error for m in load(rows, "t.csv")[0].messages if m.role == "tool"] == [False, False, True]


def test_rows_are_not_joined_across_an_id_that_may_part_them(load):
    with pytest.raises(InputError, match="if 'order_id' tells conversations apart, add --map conversation_id=order_id"):
        load("order_id,role,content\n1,user,Hi\n1,assistant,Yes\n2,user,Yo\n2,assistant,No", "t.csv")


def test_json_lines_as_python_writes_them(load):
    [logged] = load([ASK, REPLY | {"content": "a\u2028b"}], "chat.jsonl")
    assert (logged.name, logged.messages[1].content) == ("chat", "a\u2028b")
    [logged] = load('\ufeff{"input": "Hi", "output": "cut \\ud83d", "reward": NaN}\r\n\r\n', "odd.jsonl")
    assert (logged.messages[1].content, logged.reward) == ("cut \ufffd", None)


def test_different_conversations_never_share_an_identity(load, tmp_path):
    pair = {"id": 1, "input": "a", "output": "b"}
    assert [logged.name for logged in load([pair, pair], "monday.jsonl")] == ["1", "1 (2)"]
    load([pair], "tuesday.jsonl")
    assert [r.name for r in load_recorded(tmp_path)] == ["monday.jsonl/1", "monday.jsonl/1 (2)", "tuesday.jsonl/1"]
    assert [r.agent for r in load([pair | {"agent": "v1"}, pair | {"agent": "v2"}])] == ["v1", "v2"]


@pytest.mark.parametrize(
    ("bad", "told"),
    [
        ('{"messages": [', "line 2: not valid JSON"),
        ('{"messages": [{"role": "assistant", "content": "x", "toolCalls": [{}]}]}', "needs a function name"),
        ('{"text": "x"}', "line 2: expected a conversation"),
        ('{"messages": [{"content": "x"}]}', "line 2: a message needs a `role`"),
        ('{"messages": [{"role": "assistant", "content": [{"toolUse": {}}]}]}', "needs a function name"),
        ('{"messages": [{"role": "assistant", "content": [{"type": "tool-call"}]}]}', "needs a function name"),
        ('{"conversations": [{"from": "function_call", "value": "{"}]}', "a tool call is not valid JSON"),
        ('{"input": "a", "output": "b", "reward": "high"}', "`reward` must be a number"),
        ('{"task": "t", "trial": 0, "input": "a", "output": "b"}', "trial 0 of 't' is in the file twice"),
        pytest.param("[" * 100_000, "nested more than", id="deep"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(load, bad, told):
    with pytest.raises(InputError, match=told):
        load('{"task": "t", "input": "a", "output": "b"}\n' + bad, "log.jsonl")


def test_a_file_with_no_replies_is_refused(load):
    with pytest.raises(InputError, match="holds no reply"):
        load("input,expected_output\na,b", "goldens.csv")


@pytest.mark.parametrize(
    ("content", "name", "told"),
    [
        ({"input": "a", "output": "b", "observations": [{"type": "TOOL", "name": "pay"}]}, "l.json", "`observations`"),
        ({"input": "a", "output": "b", "intermediate_steps": [[{"tool": "pay"}, "ok"]]}, "l.json", "`intermediate_st"),
        ({"messages": [ASK, REPLY], "meta": {"trace": [{"name": "pay", "args": {}}]}}, "l.json", "`meta.trace`"),
        ({"messages": [ASK, REPLY], "final_answer": "I promise"}, "l.json", "`final_answer` looks like speech"),
        ({"messages": [ASK, RESULT, REPLY]}, "l.json", "has no call"),
        ({"input": "a", "output": '{"role": "assistant", "tool_calls": [{"na'}, "l.json", "as text"),
        ("role,content,tool_call\nuser,Hi,\nagent,{},pay\nagent,Paid,", "t.csv", "`tool_call` looks like"),
        ("input,output,tools used\na,b,pay", "t.csv", "`tools_used`"),
        ("user,body,response\npat,Opening hours?,Nine", "t.csv", "`user` or `body`"),
        ("case,role,content\na,user,Hi\na,bot,Yes\nb,user,Yo\nb,bot,No", "t.csv", "if 'case' tells"),
        ("session,role,content\na,user,Hi\n,bot,Yes", "t.csv", "`session` is empty"),
        ("turn,role,content\n1,user,a\n1,bot,b\n2,user,c\n2,bot,d\n1,user,e\n1,bot,f", "t.csv", "starts again"),
    ],
)
def test_what_may_be_misread_is_refused_by_name(load, content, name, told):
    with pytest.raises(InputError, match=told):
        load(content, name)


@pytest.mark.parametrize(
    "rows",
    [
        "session,role,content\nx,user,a\ny,user,e\nx,bot,b\nx,user,c\ny,bot,f\nx,bot,d",
        "chat_id,agent,role,content\nx,,user,a\nx,v1,bot,b\nx,,user,c\nx,v1,bot,d",
        "time,role,content\n09:03,bot,d\n09:02,user,c\n09:01,bot,b\n09:00,user,a",
        "time,role,content\n23:58,user,a\n23:59,bot,b\n00:01,user,c\n00:02,bot,d",
        "time,role,content\n0.1,user,a\n2.5,bot,b\n0.1,user,c\n1.5,bot,d",
        "turn,role,content\n10,bot,d\n10,user,c\n9,bot,b\n9,user,a",
        "turn,role,content\n2,user,c\n2,bot,d\n1,user,a\n1,bot,b",
        "sent,role,content\n1/2/2026 0:01,user,c\n1/2/2026 0:02,bot,d\n31/1/2026 23:58,user,a\n31/1/2026 23:59,bot,b",
        "session_id,timestamp,input,output\nx,2026-03-01T09:01:00Z,c,d\nx,2026-03-01T10:00:00+01:00,a,b",
        "thread_id,user,message,response\nx,pat,a,b\nx,pat,c,d",
    ],
)
def test_rows_find_their_conversation_speaker_and_order(load, rows):
    assert lines(load(rows, "t.csv")[0]) == [
        (1, "user", "a"),
        (1, "assistant", "b"),
        (2, "user", "c"),
        (2, "assistant", "d"),
    ]


def test_a_stated_cost_and_a_failure_are_kept(load):
    pair = {"input": "a", "output": "b"}
    paid, broken = load([pair | {"cost": 0.25, "error": None}, pair | {"error": "timed out", "finished": True}])
    assert (paid.cost, paid.failure, broken.cost, broken.finished) == (0.25, None, None, False)
    assert "timed out" in broken.failure


def test_a_list_of_messages_may_be_newest_first(load):
    [logged] = load({"messages": [REPLY | {"created_at": 1_772_000_005}, ASK | {"created_at": 1_772_000_000}]})
    assert lines(logged) == [(1, "user", "Where is A1?"), (1, "assistant", "Shipped")]
