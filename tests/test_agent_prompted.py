"""A model with a system prompt and functions as tools."""

import os
import threading
import time
from pathlib import Path
from typing import Annotated, Literal

import pytest
from agent_support import call_of, never_uses, outline, refunding, scripted, talk, uses
from model_server import completion, failure
from pydantic import BaseModel, Field

import evalmatrix as em
from evalmatrix.agents.load import describe_agent


def issue_refund(order: str):
    """Pays an order back."""
    if order == "BAD":
        raise ValueError("no such order")
    return {"paid": order}


@pytest.fixture
def agent(server):
    server.other = refunding
    model = server.model | {"price": {"input": 1, "output": 10}}
    return {"model": model, "system": "Be brief.", "tools": [issue_refund]}


def calls_once(server, *calls):
    server.other = lambda r: "Done." if r.body["messages"][-1]["role"] == "tool" else {"tool_calls": list(calls)}


def test_the_tool_loop_and_its_cost(agent, server):
    c = talk(agent, "refund A1", "Bye", criteria=[uses("issue_refund", args={"order": "A1"})])
    assert outline(c) == ["One moment.", 'issue_refund{"order": "A1"}', '= {"paid": "A1"}', "Refunded.", "Heard 2."]
    assert (c.verdict, [call.role for call in c.calls], c.cost) == ("pass", ["agent"] * 3, pytest.approx(600 / 1e6))
    sent = server.requests[-1].body["messages"]
    assert [message["role"] for message in sent] == ["system", "user", "assistant", "tool", "assistant", "user"]
    assert sent[2]["tool_calls"][0]["id"] == sent[3]["tool_call_id"]


def test_a_signature_becomes_a_schema_and_arguments_are_converted(agent, server):
    class Address(BaseModel):
        city: str

    async def ship(to: Address, json, count: Annotated[int, Field(description="Boxes")] = 1, *, session):
        """Sends it."""
        return [to.city, json, count, session.setup["depot"]]

    calls_once(server, call_of("ship", to={"city": "Köln"}, json=None, count="2"))
    assert outline(talk(agent | {"tools": ship}, setup={"depot": 9}))[1] == '= ["Köln", null, 2, 9]'
    shown = server.requests[0].body["tools"][0]["function"]
    assert (shown["description"], shown["parameters"]["required"]) == ("Sends it.", ["to", "json"])
    assert list(shown["parameters"]["properties"]) == ["to", "json", "count"]
    assert shown["parameters"]["properties"]["count"]["description"] == "Boxes"


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (call_of("issue_refund", order="BAD"), "ValueError: no such order"),
        (call_of("issue_refund"), "order: Field required"),
        (call_of("issue_refund", order="A1", session="x"), "session: Extra inputs"),
        (call_of("issue_refunds", order="A1"), "Did you mean 'issue_refund'"),
        ({"function": {"name": "issue_refund", "arguments": "{oops"}}, "Invalid JSON"),
    ],
)
def test_a_failed_call_goes_back_to_the_model_and_achieves_nothing(agent, server, call, told):
    calls_once(server, call)
    c = talk(agent, criteria=[uses("issue_refund")])
    assert (c.verdict, c.fault, outline(c)[1][0]) == ("fail", None, "!")
    assert told in server.requests[1].body["messages"][-1]["content"]


def test_a_class_of_tools_is_fresh_for_each_execution(agent):
    closed = []

    class Shop:
        def __init__(self, session):
            self.paid, self.thread = session.setup["paid"], threading.get_ident()

        def issue_refund(self, order: Literal["A1", "B2"]):
            assert self.thread == threading.get_ident()
            self.paid.append(order)

        @classmethod
        def hours(cls, day: str): ...

        def teardown(self):
            closed.append(self.paid)

    check = {"python": lambda messages, scenario, shop: shop.paid == ["A1"]}
    criteria = [{"type": "must_hold", "description": "Paid once", "check": check}]
    scenario = scripted("refund A1", criteria=criteria, setup={"paid": []})
    results = em.run(em.Experiment(agent=agent | {"tools": Shop}, repeat=3, scenarios=[scenario]))
    assert (list(results.conversations["verdict"]), closed) == (["pass"] * 3, [["A1"]] * 3)
    assert results.run.resolved["tools"] == ["hours", "issue_refund"]


def test_two_prompts_in_a_file_with_tools_that_are_never_seen(server, cli):
    server.other = lambda request: request.body["messages"][0]["content"]
    Path("exp").mkdir()
    Path("exp/prompt.md").write_text("\ufeffdarn it", encoding="utf-8")
    Path("exp/kit.py").write_text("def escalate(): ...")
    Path("exp/experiment.yaml").write_text(f"""
agents:
  old: {{model: &model {{name: m, base_url: "{server.url}"}}, system: {{file: prompt.md}}}}
  monkey: {{model: *model, system: Hello, tools: kit:escalate}}
scenarios:
  - {{name: s, script: [Hi], criteria: [{{type: must_not_happen, description: Rude, check: {{says: darn}}}}]}}
""")
    assert "never called: escalate" in cli("run", "exp").stdout
    results = em.load()
    assert {c.agent: outline(c) for c in results.records()} == {"old": ["darn it"], "monkey": ["Hello"]}
    assert results.run.resolved["agents"]["monkey"]["system"] == "Hello"
    Path("exp/prompt.md").write_text("Edited")
    with pytest.raises(em.InputError, match=r"was edited \(old\)"):
        em.run("exp", resume=True)


@pytest.mark.slow
def test_waiting_for_our_limiter_and_on_rate_limits_is_not_the_agents_time(agent, server):
    def slow(request):
        time.sleep(0.1)
        return failure(429, "busy", retry_after=1.2) if len(server.requests) == 1 else "Hello"

    server.other = slow
    agent["model"] |= {"concurrency": 1}
    records = list(em.run(em.Experiment(agent=agent, repeat=8, timeout=1, scenarios=[scripted()])).records())
    assert [c.verdict for c in records] == ["pass"] * 8
    assert sum(c.calls[0].retries for c in records) == 1
    assert all(100 <= c.messages[-1].latency_ms < 1000 for c in records)


@pytest.mark.slow
@pytest.mark.parametrize("slow", ["model", "tool", "loop"])
def test_its_own_slowness_is_a_timeout_and_its_calls_are_kept(agent, server, slow):
    def issue_refund(order):
        time.sleep({"tool": 30, "loop": 0.3}.get(slow, 0))

    def model(request):
        time.sleep(30 if slow == "model" and len(server.requests) > 1 else 0)
        return {"tool_calls": [call_of("issue_refund", order="A1")]}

    server.other = model
    c = talk(agent | {"tools": [issue_refund]}, criteria=[never_uses("issue_refund")], timeout=1)
    assert (c.verdict, c.terminated_by, c.fault) == ("fail", "timeout", "agent")
    assert "no answer within 1 s on turn 1" in c.reason


def test_an_endless_tool_loop_stops(agent, server):
    server.other = lambda request: {"tool_calls": [call_of("issue_refund", order="A1")]}
    c = talk(agent | {"max_steps": 3})
    assert (c.verdict, len(c.calls), "`max_steps`" in c.reason) == ("unknown", 3, True)


def test_reasoning_goes_back_to_the_provider_and_not_to_the_user(agent, server):
    first = completion("<think>darn it</think>Wait.", tool_calls=[call_of("x")], reasoning_content="hmm")
    server.other = lambda request: first if len(server.requests) == 1 else "Done."
    c = talk(agent)
    assert (c.verdict, outline(c)[0]) == ("pass", "Wait.")
    assert server.requests[1].body["messages"][2]["reasoning_content"] == "hmm"


@pytest.mark.slow
def test_it_greets_through_a_provider_route(agent, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-the-stand-in")
    model = {"name": "openai/gpt-4o-mini", "params": {"api_base": server.url}}
    c = talk(agent | {"model": model}, "refund A1", agent_greets=True)
    assert (c.messages[0].turn, outline(c)[0], outline(c)[-1]) == (0, "Heard 1.", "Refunded.")


def test_it_is_described_with_no_key(agent):
    experiment = em.Experiment(agent=agent | {"model": "anthropic/any"}, scenarios=[scripted()])
    expected = "Instructions:\nBe brief.\n\nTools:\n- issue_refund: Pays an order back."
    assert describe_agent(experiment, "agent") == expected


def takes_a_thread(thread: threading.Thread): ...


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tools": []}, "unknown tool 'issue_refund'"),
        ({"tools": [issue_refund, issue_refund]}, "two tools are named"),
        ({"tools": [lambda: 1]}, "'<lambda>' is not a name"),
        ({"tools": [takes_a_thread]}, "JSON cannot describe"),
        ({"system": {"file": "missing.md"}}, r"cannot read .*missing\.md"),
        ({"system": {"file": os.devnull}}, "is empty"),
        ({"model": lambda messages: "Hi"}, "cannot call tools"),
        ({"sytem": "Hi"}, "Did you mean 'system'"),
    ],
)
def test_mistakes_are_refused_before_any_call(agent, server, keys, message):
    with pytest.raises(em.InputError, match=message):
        talk(agent | keys, criteria=[uses("issue_refund")])
    assert not server.requests


def test_a_call_in_another_form_than_tool_calls_is_audited(server):
    server.other = lambda request: completion("On it", function_call={"name": "pay", "arguments": "{}"})
    assert talk({"model": server.model}, criteria=[never_uses("pay")], tools=["pay"]).verdict == "fail"
