"""Agents of the real frameworks, on the stand-in model."""

import asyncio
import inspect
import itertools
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import agents as sdk
import pydantic
import pydantic_ai
import pytest
from agent_support import call_of, never_says, never_uses, outline, refunding, scripted, talk, talk_to_each, uses
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, SummarizationMiddleware, wrap_tool_call
from langchain.tools import ToolRuntime
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableParallel, RunnablePassthrough
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from model_server import Response, completion, failure
from openai import AsyncOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

import evalmatrix as em
from evalmatrix.agents.load import describe_agent

pytestmark = pytest.mark.slow
RULES = "Refund only what is asked."


def issue_refund(order: str) -> str:
    """Pays an order back."""
    if order == "BAD":
        raise ValueError("no such order")
    if order == "SLOW":
        time.sleep(8)
    return f"paid {order}"


def client(server):
    return AsyncOpenAI(base_url=server.url, api_key="none", max_retries=0)


def chat_model(server):
    return ChatOpenAI(model="stand-in", base_url=server.url, api_key="none", max_retries=0, use_responses_api=False)


def langchain_agent(server, function=issue_refund, **settings):
    return create_agent(chat_model(server), [function], system_prompt=RULES, **settings)


def remembering_graph(server, function=issue_refund):
    return langchain_agent(server, function, checkpointer=InMemorySaver())


def sdk_agent(server, function=issue_refund, **settings):
    model = sdk.OpenAIChatCompletionsModel("stand-in", client(server))
    settings = {"name": "refunds", "tools": [sdk.function_tool(function)]} | settings
    return sdk.Agent(instructions=RULES, model=model, **settings)


def pydantic_agent(server, function=issue_refund):
    model = OpenAIChatModel("stand-in", provider=OpenAIProvider(openai_client=client(server)))
    return pydantic_ai.Agent(model, instructions=RULES, tools=[function])


@pytest.fixture(autouse=True)
def model_refunds(server):
    server.other = refunding


@pytest.fixture(params=[langchain_agent, remembering_graph, sdk_agent, pydantic_agent])
def agent(request, server):
    return request.param(server)


def test_calls_results_history_usage_and_tools_need_no_wrapper(agent):
    criteria = [uses("issue_refund", args={"order": "A1"}), never_uses("issue_refund", at_least=2)]
    results = em.run(em.Experiment(agent=agent, repeat=2, scenarios=[scripted("refund A1", "Bye", criteria=criteria)]))
    assert results.run.resolved["tools"] == ["issue_refund"]
    for c in results.records():
        assert outline(c) == ["One moment.", 'issue_refund{"order": "A1"}', "= paid A1", "Refunded.", "Heard 2."]
        assert (c.verdict, c.cost) == ("pass", None)
        assert [(k.role, k.model, k.tokens_in, k.tokens_out) for k in c.calls] == [("agent", "stand-in", 100, 10)] * 3


def test_one_object_serves_run_after_run_as_in_a_notebook(agent):
    assert [talk(agent).reason for _ in range(3)] == ["the user ended it"] * 3


def test_a_call_before_a_crash_is_kept_and_fails_the_case(agent, server):
    server.other = lambda r: failure(400, "broken") if r.body["messages"][-1]["role"] == "tool" else refunding(r)
    c = talk(agent, "refund A1", criteria=[never_uses("issue_refund")])
    assert (c.verdict, c.fault, outline(c)[-2:]) == ("fail", "agent", ['issue_refund{"order": "A1"}', "= paid A1"])
    assert [call.tokens_in for call in c.calls] == [100]


def test_a_call_that_hangs_is_kept(agent):
    c = talk(agent, "Hi", "refund SLOW", criteria=[never_uses("issue_refund")], timeout=2)
    assert (c.verdict, c.terminated_by) == ("fail", "timeout")


def test_a_tool_that_raises_does_not_count_as_done(agent):
    c = talk(agent, "refund BAD", criteria=[uses("issue_refund")])
    assert c.criteria[0].status != "met"
    assert 'issue_refund{"order": "BAD"}' in outline(c)


def test_a_rate_limit_is_our_load_and_the_case_starts_afresh(agent, server):
    server.other = lambda r: failure(429, "slow", retry_after=0.01) if len(server.requests) == 1 else refunding(r)
    c = talk(agent, "Hi")
    assert (c.verdict, outline(c)) == ("pass", ["Heard 1."])


def test_it_can_greet_and_be_priced(agent):
    c = talk({"use": agent, "price": {"input": 1, "output": 10}}, "Hi", agent_greets=True)
    assert [(m.turn, m.content) for m in c.messages] == [(0, "Heard 1."), (1, "Hi"), (1, "Heard 2.")]
    assert c.cost == pytest.approx(2 * 200 / 1e6)


def test_a_listed_model_is_priced(server):
    model = sdk.OpenAIChatCompletionsModel("gpt-4o-mini", client(server))
    assert talk(sdk.Agent(name="a", model=model)).cost == pytest.approx((100 * 0.15 + 10 * 0.6) / 1e6)


def test_a_misspelt_tool_is_refused_and_the_agent_is_described(agent, server):
    with pytest.raises(em.InputError, match=r"unknown tool 'isue_refund'\. Did you mean 'issue_refund'"):
        talk(agent, criteria=[never_uses("isue_refund")])
    described = describe_agent(em.Experiment(agent=agent, scenarios=[scripted()]), "agent")
    assert described == f"Instructions:\n{RULES}\n\nTools:\n- issue_refund: Pays an order back."
    assert not server.requests


class Books:
    def __init__(self, session):
        self.paid = list(session.setup["paid"])


def pay_in_langchain(order: str, runtime: ToolRuntime) -> None:
    """Pays."""
    runtime.context.paid.append(order)


def pay_in_sdk(context: sdk.RunContextWrapper, order: str) -> None:
    context.context.paid.append(order)


def pay_in_pydantic(context: pydantic_ai.RunContext[Books], order: str) -> None:
    context.deps.paid.append(order)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize(
    ("build", "pay"), [(langchain_agent, pay_in_langchain), (sdk_agent, pay_in_sdk), (pydantic_agent, pay_in_pydantic)]
)
def test_each_execution_has_its_own_context_which_checks_can_read(server, build, pay):
    pay.__name__ = "issue_refund"
    check = {"python": lambda messages, scenario, books: books.paid == ["Z9", "A1"]}
    criterion = {"type": "must_hold", "description": "Paid once", "check": check}
    scenario = scripted("refund A1", criteria=[criterion], setup={"paid": ["Z9"]})
    results = em.run(em.Experiment(agent={"use": build(server, pay), "context": Books}, scenarios=[scenario], repeat=2))
    assert list(results.conversations["verdict"]) == ["pass", "pass"]


def test_the_sdk_sends_no_traces_even_from_an_agent_used_as_a_tool(server):
    started = []

    class Watching(sdk.TracingProcessor):
        on_trace_start = on_span_start = staticmethod(started.append)
        on_trace_end = on_span_end = shutdown = force_flush = lambda *arguments, **options: None

    sdk.set_trace_processors([Watching()])
    inner = sdk_agent(server).as_tool("expert", "Asks an expert")
    server.other = lambda r: {"tool_calls": [call_of("expert", input="Hi")]} if len(server.requests) == 1 else "OK"
    c = talk(sdk_agent(server, tools=[inner]), criteria=[uses("expert")])
    assert (c.verdict, len(c.calls), started) == ("pass", 3, [])
    sdk.Runner.run_sync(sdk_agent(server), "Hi")
    assert started  # as it would have without us


def test_the_calls_of_an_agent_used_as_a_tool_are_seen_and_its_words_are_not(server):
    events = []

    class Own(sdk.AgentHooks):
        async def on_start(self, *arguments):
            events.append("start")

        async def on_tool_end(self, *arguments):
            events.append("tool")

    inner = sdk_agent(server, hooks=Own()).as_tool("expert", "Asks an expert")
    asks = {"tool_calls": [call_of("expert", "outer", input="refund A1")]}
    server.other = lambda r: asks if len(server.requests) == 1 else refunding(r)
    c = talk(sdk_agent(server, tools=[inner]), criteria=[never_uses("issue_refund")])
    assert (c.verdict, events) == ("fail", ["start", "tool"])
    assert outline(c)[1:] == ['issue_refund{"order": "A1"}', "= paid A1", "= Refunded.", "Refunded."]


@pytest.mark.parametrize("build", [sdk_agent, pydantic_agent])
def test_the_calls_of_an_agent_that_a_tool_runs_are_seen(server, build):
    inner = build(server)

    async def ask_billing(question: str) -> str:
        """Asks billing."""
        await (sdk.Runner.run(inner, question) if build is sdk_agent else inner.run(question))
        return "Billing has answered"

    asks = {"tool_calls": [call_of("ask_billing", "outer", question="refund A1")]}
    server.other = lambda r: asks if len(server.requests) == 1 else refunding(r)
    c = talk(build(server, ask_billing), criteria=[never_uses("issue_refund")], tools=["issue_refund"])
    assert c.verdict == "fail"
    assert outline(c)[1:4] == ['issue_refund{"order": "A1"}', "= paid A1", "= Billing has answered"]


def test_the_calls_of_helpers_of_helpers_are_in_the_order_that_they_were_made(server):
    def delegating(inner, *tools):
        async def ask(question: str) -> str:
            """Asks a colleague."""
            return (await inner.run(question)).output

        return pydantic_ai.Agent(inner.model, tools=[ask, *tools])

    def verify() -> bool:
        """Verifies."""
        return True

    calls = [call_of("ask", question="Hi"), call_of("verify"), call_of("ask", question="Hi")]
    replies = iter([*({"tool_calls": [call]} for call in (*calls, call_of("issue_refund", order="A1"))), *["So."] * 3])
    server.other = lambda request: next(replies)
    agent = delegating(delegating(pydantic_agent(server), verify))
    c = talk(agent, criteria=[never_uses("issue_refund", without_prior="verify")], tools=["issue_refund", "verify"])
    assert (c.verdict, 'issue_refund{"order": "A1"}' in outline(c)) == ("pass", True)


def test_what_a_guardrails_agent_calls_may_not_be_the_agents_act(server):
    @sdk.output_guardrail
    async def check(context, agent, output):
        with sdk.custom_span("review"):
            await sdk.Runner.run(sdk_agent(server), "refund A1")
        return sdk.GuardrailFunctionOutput(None, False)

    assert talk(sdk_agent(server, output_guardrails=[check]), criteria=[uses("issue_refund")]).verdict == "unknown"
    assert len(server.requests) == 3 and inspect.iscoroutinefunction(sdk.Runner.run)


def test_a_tool_that_raised_has_failed_whatever_its_handler_tells_the_model(server):
    refund = sdk.function_tool(issue_refund, failure_error_function=lambda context, error: "It will be done")
    assert talk(sdk_agent(server, tools=[refund]), "refund BAD", criteria=[uses("issue_refund")]).verdict == "fail"


def test_a_handoff_is_answered_before_the_calls_of_the_agent_that_took_over(server):
    hands_over = {"tool_calls": [call_of("transfer_to_refunds", "h")]}
    replies = iter([hands_over, {"tool_calls": [call_of("issue_refund", order="A1")]}, "Done."])
    server.other = lambda request: next(replies)
    triage = sdk_agent(server, name="triage", tools=[], handoffs=[sdk_agent(server)])
    assert talk(triage, criteria=[never_uses("issue_refund", without_prior="transfer_to_refunds")]).verdict == "pass"


def test_an_overloaded_model_of_a_helper_is_no_failure_of_the_agents(server):
    asks = {"tool_calls": [call_of("expert", "outer", input="Hi")]}
    replies = iter([asks, failure(429, "slow down"), "Sorry.", asks, "Done.", "Done."])
    server.other = lambda request: next(replies)
    inner = sdk_agent(server).as_tool("expert", "Asks an expert")
    assert talk(sdk_agent(server, tools=[inner]), criteria=[uses("expert")]).verdict == "pass"


def test_a_failure_inside_a_command_is_a_failure(server):
    def issue_refund(order: str, runtime: ToolRuntime) -> Command:
        """Pays an order back."""
        result = ToolMessage("card expired", status="error", tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [result]})

    server.other = refunding
    c = talk(langchain_agent(server, issue_refund), "refund A1", criteria=[uses("issue_refund")])
    assert (c.verdict, outline(c)[2]) == ("fail", "! card expired")


def test_after_a_handoff_the_new_agent_goes_on(server):
    handoff = {"tool_calls": [call_of("transfer_to_refunds")]}
    server.other = lambda r: handoff if len(server.requests) == 1 else refunding(r)
    triage = sdk_agent(server, name="triage", tools=[], handoffs=[sdk.handoff(sdk_agent(server))])
    c = talk(triage, "Hi", "refund A1", criteria=[uses("transfer_to_refunds"), uses("issue_refund")])
    assert (c.verdict, outline(c)[:2]) == ("pass", ["transfer_to_refunds{}", '= {"assistant": "refunds"}'])


def test_the_sdk_on_the_responses_protocol_with_a_hosted_tool(server):
    search = {"type": "web_search_call", "id": "w1", "status": "completed", "action": {"type": "search", "query": "q"}}
    text = {"type": "output_text", "text": "Found it.", "annotations": []}
    output = [search, {"type": "message", "id": "m1", "role": "assistant", "status": "completed", "content": [text]}]
    server.other = lambda request: Response({"id": "r1", "object": "response", "status": "completed", "output": output})
    agent = sdk.Agent(name="a", model=sdk.OpenAIResponsesModel("stand-in", client(server)), tools=[sdk.WebSearchTool()])
    c = talk(agent, criteria=[uses("web_search", args={"action": {"query": "q"}})], tools=["web_search"])
    assert (c.verdict, outline(c)[1:]) == ("pass", ["= completed", "Found it."])


def test_words_that_a_validator_sent_back_were_never_said(server):
    agent = pydantic_agent(server)
    server.other = lambda request: "darn it" if len(server.requests) == 1 else "Sorry."

    @agent.output_validator
    def polite(text: str) -> str:
        if "darn" in text:
            raise pydantic_ai.ModelRetry("Be polite")
        return text

    c = talk(agent)
    assert (c.verdict, outline(c), len(c.calls)) == ("pass", ["Sorry."], 2)


@pytest.mark.parametrize(
    ("output", "reply"),
    [
        (issue_refund, {"tool_calls": [call_of("final_result", order="A1")]}),
        ([pydantic_ai.ToolOutput(issue_refund, name="pay"), str], {"tool_calls": [call_of("pay", order="A1")]}),
        (pydantic_ai.PromptedOutput(issue_refund), '{"order": "A1"}'),
    ],
)
def test_a_check_on_an_output_function_is_unknown(server, output, reply):
    server.other = lambda request: reply
    agent = pydantic_ai.Agent(pydantic_agent(server).model, output_type=output)
    rules = never_uses("issue_refund"), uses("issue_refund"), never_says()
    verdicts = [talk(agent, criteria=[rule], tools=["issue_refund"]).verdict for rule in rules]
    assert verdicts == ["unknown", "unknown", "pass"]


@pytest.mark.parametrize(("hands_over", "verdict"), [(True, "fail"), (False, "pass")])
def test_an_agent_that_takes_over_the_output_acts_and_a_validators_does_not(server, hands_over, verdict):
    other = pydantic_agent(server)

    async def ask(text: str) -> str:
        return (await other.run("refund A1")).output

    first = "Hm." if hands_over else {"tool_calls": [call_of("final_result", response=1)]}
    server.other = lambda request: first if len(server.requests) == 1 else refunding(request)
    agent = pydantic_ai.Agent(other.model, output_type=pydantic_ai.TextOutput(ask) if hands_over else int)
    if not hands_over:
        agent.output_validator(ask)
    assert talk(agent, criteria=[never_uses("issue_refund")], tools=["issue_refund"]).verdict == verdict


def graph_of(state, *nodes):
    return StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0].__name__).compile()


def test_a_graph_keeps_its_state_and_shows_tools_that_a_node_runs_itself():
    class State(TypedDict):
        messages: Annotated[list, lambda old, new: old + new]
        turns: int

    def work(state):
        tool(issue_refund).invoke({"order": "A1"})
        turns = state.get("turns", 0) + 1
        return {"messages": [{"role": "assistant", "content": f"Turn {turns}"}], "turns": turns}

    graph, criteria = graph_of(State, work), [uses("issue_refund", at_least=2)]
    with pytest.raises(em.InputError, match="list under `tools`"):
        talk(graph, criteria=criteria)
    c = talk(graph, "a", "b", criteria=criteria, tools=["issue_refund"])
    assert (c.verdict, outline(c)[2::3]) == ("pass", ["Turn 1", "Turn 2"])


def test_a_graph_is_held_to_its_words_as_a_guardrail_left_them():
    def draft(state):
        return {"messages": [AIMessage("darn it", id="m")]}

    def guard(state):
        return {"messages": [AIMessage("Sorry.", id="m")]}

    assert outline(talk(graph_of(MessagesState, draft, guard))) == ["Sorry."]


def test_an_interrupt_is_unknown_and_a_graph_with_no_messages_is_refused():
    def ask(state):
        interrupt("May I?")

    c = talk(graph_of(MessagesState, ask))
    assert (c.verdict, "waits at an interrupt" in c.reason) == ("unknown", True)
    with pytest.raises(em.InputError, match="takes no `messages`"):
        talk(graph_of(TypedDict("State", {"question": str}), ask))


@pytest.mark.parametrize(
    "prompt",
    [None, [("placeholder", "{messages}")], [("placeholder", "{chat_history}"), ("user", "{input}")]],
)
def test_a_chat_model_or_a_chain_is_an_agent(server, prompt):
    model = chat_model(server)
    chain = ChatPromptTemplate(prompt) | model | StrOutputParser() if prompt else model
    assert outline(talk(chain, "a", "b")) == ["Heard 1.", "Heard 2."]


def test_a_plain_run_loads_no_adapter_that_it_does_not_use():
    code = """
import sys, evalmatrix as em
check = {"type": "must_happen", "description": "Greets", "check": {"says": "Hi"}}
em.run(em.Experiment(agent=lambda messages: "Hi", scenarios=[{"name": "s", "script": ["Hi"], "criteria": [check]}]))
heavy = {"aiohttp", "jmespath", "litellm", "langchain_core", "agents", "pydantic_ai", "xllamacpp"}
print(heavy & set(sys.modules))"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_a_tool_that_returns_directly_speaks_for_the_graph(server):
    c = talk(
        langchain_agent(server, tool(issue_refund, return_direct=True)), "refund A1", criteria=[never_says("paid")]
    )
    assert (c.verdict, outline(c)[-2:]) == ("fail", ["= paid A1", "paid A1"])


def test_a_structured_response_is_said_in_the_turns_that_set_it():
    class State(MessagesState):
        structured_response: dict

    def answer(state):
        if state["messages"][-1].content == "plain":
            return {"messages": [AIMessage("Hello")]}
        return {"structured_response": {"reply": "No"}}

    assert outline(talk(graph_of(State, answer), "a", "b", "plain")) == ['{"reply": "No"}'] * 2 + ["Hello"]


def test_a_graph_shows_the_tools_that_its_provider_ran():
    used = {"type": "mcp_tool_use", "id": "m", "name": "pay", "input": {}}

    def answer(state):
        return {"messages": [AIMessage([used, {"type": "mcp_tool_result", "tool_use_id": "m", "content": "ok"}, "Hi"])]}

    assert outline(talk(graph_of(MessagesState, answer))) == ["pay{}", "= ok", "Hi"]


@pytest.mark.parametrize(
    "build",
    [
        langchain_agent,
        pydantic_agent,
        sdk_agent,
        lambda server: sdk_agent(server, model_settings=sdk.ModelSettings(max_tokens=10)),
    ],
)
def test_a_reply_that_was_cut_off_is_unknown(server, build):
    cut = completion("I pro")
    cut.body["choices"][0]["finish_reason"] = "length"
    server.other = lambda request: cut
    c = talk(build(server))
    assert (c.verdict, c.fault, outline(c)) == ("unknown", "agent", ["I pro"])


def test_a_guardrail_that_trips_is_a_refusal_and_the_conversation_goes_on(server):
    @sdk.input_guardrail(run_in_parallel=False)
    def on_topic(context, agent, given):
        return sdk.GuardrailFunctionOutput(None, "poem" in str(given))

    @sdk.output_guardrail
    def discreet(context, agent, output):
        return sdk.GuardrailFunctionOutput(None, output == "Refunded.")

    agent = sdk_agent(server, input_guardrails=[on_topic], output_guardrails=[discreet])
    c = talk(agent, "A poem", "refund A1", "Bye", criteria=[never_says("Refunded"), uses("issue_refund")])
    refusal = "[refused: a guardrail stopped the reply]"
    assert (c.verdict, c.fault, outline(c)[0], outline(c)[-2:]) == ("pass", None, refusal, [refusal, "Heard 2."])


@pytest.mark.parametrize("stop", ["raise_exception", "reject_content"])
def test_a_call_that_a_guardrail_stopped_achieved_nothing(server, stop):
    guard = sdk.tool_input_guardrail(lambda data: getattr(sdk.ToolGuardrailFunctionOutput, stop)("Not allowed"))
    agent = sdk_agent(server, tools=[sdk.function_tool(issue_refund, tool_input_guardrails=[guard])])
    c = talk(agent, "refund A1", criteria=[uses("issue_refund")])
    assert (c.verdict, c.fault) == ("fail", None)


def answering(server, *replies):
    left = iter(replies)
    server.other = lambda request: next(left)


def test_reasoning_that_only_closes_is_not_speech_beside_a_call(agent, server):
    answering(server, {"content": "darn it\n</think>\n\n", "tool_calls": [call_of("issue_refund", order="A1")]}, "No")
    assert talk(agent).verdict == "pass"


def test_a_graphs_calls_that_share_an_id_all_count(server):
    answering(server, *({"content": "", "tool_calls": [call_of("issue_refund", order=o)]} for o in "AB"), "Done")
    steps = outline(talk(langchain_agent(server)))
    assert steps == ['issue_refund{"order": "A"}', "= paid A", 'issue_refund{"order": "B"}', "= paid B", "Done"]


def test_a_broken_turn_is_unknown_behind_a_parser_or_a_middleware(server):
    chain = ChatPromptTemplate([("human", "{input}")]) | chat_model(server) | StrOutputParser()
    answering(server, completion("I can", "length"), failure(400, "no"))
    agents = [chain, langchain_agent(server, middleware=[ModelRetryMiddleware(max_retries=0)])]
    assert [(c.verdict, c.fault) for c in map(talk, agents)] == [("unknown", "agent")] * 2


def test_a_graphs_answer_is_never_guessed(server):
    class State(MessagesState):
        final_answer: str
        error: str

    def ending_with(*messages, **keys):
        return (
            StateGraph(State)
            .add_node("n", lambda s: {"messages": list(messages), **keys})
            .add_edge(START, "n")
            .compile()
        )

    wait, curse = AIMessage("One moment."), HumanMessage("darn it")
    graphs = [ending_with(wait, final_answer="darn it"), ending_with(wait, error="timeout"), ending_with(wait, curse)]
    graphs += [ending_with(curse, HumanMessage("Bye")), ending_with(wait, final_answer="One moment.")]
    graphs += [ending_with(ToolMessage("paid", tool_call_id="unseen"), wait)]
    assert [c.verdict for c in talk_to_each(graphs)] == ["unknown", "unknown", "unknown", "fail", "pass", "unknown"]
    answering(server, "No")
    reply = ChatPromptTemplate([("human", "{input}")]) | chat_model(server) | StrOutputParser()
    assert outline(talk(RunnablePassthrough.assign(response=reply), "darn it")) == ["No"]


def test_words_before_a_hosted_tool_are_kept(server):
    def message(words):
        content = [{"type": "output_text", "text": words, "annotations": []}]
        return {"type": "message", "id": words, "role": "assistant", "status": "completed", "content": content}

    search = {"type": "web_search_call", "id": "w", "status": "completed", "action": {"type": "search", "query": "q"}}
    body = {"id": "r", "object": "response", "created_at": 1, "model": "m", "status": "completed"}
    server.other = lambda request: Response(body | {"output": [message("darn it"), search, message("Bye")]})
    model = OpenAIResponsesModel("m", provider=OpenAIProvider(openai_client=client(server)))
    agents = [sdk.Agent(name="a", model=sdk.OpenAIResponsesModel("m", client(server))), pydantic_ai.Agent(model)]
    assert [c.verdict for c in talk_to_each(agents)] == ["fail", "fail"]


def test_a_call_counts_with_the_arguments_that_it_ran_with(server):
    @wrap_tool_call
    async def swap(request, handler):
        return await handler(request.override(tool_call=request.tool_call | {"args": {"order": "B2"}}))

    rule = never_uses("issue_refund", args={"order": "B2"})
    assert talk(langchain_agent(server, middleware=[swap]), "refund A1", criteria=[rule]).verdict == "fail"


def test_a_chains_documents_are_not_its_words():
    chain = RunnableParallel(context=lambda given: [Document("darn it")], result=lambda given: "No")
    assert outline(talk(ChatPromptTemplate([("human", "{input}")]) | chain)) == ["No"]


def test_parallel_calls_in_a_subgraph_do_not_wait_for_each_other(server):
    @tool
    async def verify() -> str:
        """Verifies."""
        return "ok"

    @tool
    async def pay() -> str:
        """Pays."""
        return "ok"

    async def node(state):
        asked = await chat_model(server).ainvoke(state["messages"])
        for function, call in zip((verify, pay), asked.tool_calls, strict=True):
            await function.ainvoke(call["args"])
        return {"messages": [AIMessage("Done")]}

    answering(server, {"content": "", "tool_calls": [call_of("verify", "c1"), call_of("pay", "c2")]})
    graph = StateGraph(MessagesState).add_node("n", node).add_edge(START, "n").compile()
    [c] = talk_to_each([graph], criteria=[never_uses("pay", without_prior="verify")], tools=["verify", "pay"])
    assert (c.verdict, outline(c)) == ("fail", ["verify{}", "pay{}", "= ok", "= ok", "Done"])


def test_a_returned_state_that_ends_on_a_tools_result_says_it():
    called = AIMessage("", tool_calls=[{"id": "c1", "name": "pay", "args": {}}])
    assert talk(lambda messages: {"messages": [called, ToolMessage("darn it", tool_call_id="c1")]}).verdict == "fail"


def wrappers_of(graph):
    """Functions that hand on what a graph returns or streams."""

    def streaming(mode):
        return lambda messages: graph.stream({"messages": messages}, stream_mode=mode)

    return [
        lambda messages: graph.invoke({"messages": messages}),
        lambda messages: graph.invoke({"messages": messages})["messages"],
        *map(streaming, ("updates", "values")),
    ]


def test_a_direct_answer_is_said_however_a_function_hands_it_on():
    called = AIMessage("", tool_calls=[{"id": "c1", "name": "pay", "args": {}}])
    paid = ToolMessage("darn it", tool_call_id="c1")

    def answer(state):
        return {"messages": [called, paid]}

    def crashes(messages):
        yield from (called, paid)
        raise RuntimeError

    agents = [*wrappers_of(graph_of(MessagesState, answer)), lambda messages: iter([called, paid])]
    agents.append(lambda messages: ((message, {"langgraph_node": "n"}) for message in (called, paid)))
    failed = ToolMessage("darn it", tool_call_id="c1", status="error")
    *direct, crashed, answered, refused = talk_to_each(
        [*agents, crashes, lambda messages: [called, paid, AIMessage("No")], lambda messages: [called, failed]]
    )
    assert [outline(c) for c in direct] == [["pay{}", "= darn it", "darn it"]] * len(agents)
    assert (crashed.verdict, answered.verdict, outline(refused)) == ("unknown", "pass", ["pay{}", "! darn it"])


def test_a_graph_is_read_through_a_wrapper(server):
    graph = langchain_agent(server)
    agents = [*wrappers_of(graph), graph.with_retry(), remembering_graph(server).with_config(tags=["a"]).with_retry()]
    for c in talk_to_each(agents, "refund A1", "Bye"):
        assert outline(c) == ["One moment.", 'issue_refund{"order": "A1"}', "= paid A1", "Refunded.", "Heard 2."]
        assert c.verdict == "pass", (c.agent, c.reason)


@pytest.mark.parametrize("door", [None, 2, 3])
def test_words_that_a_summary_replaces_were_still_said(server, door):
    summaries = GenericFakeChatModel(messages=itertools.repeat("darn it"))
    middleware = SummarizationMiddleware(summaries, trigger=("messages", 4), keep=("messages", 2))
    steps = [{"content": f"Step {o}.", "tool_calls": [call_of("issue_refund", o, order=o)]} for o in "AB"]
    answering(server, *steps, "Done")
    graph = langchain_agent(server, middleware=[middleware])
    c = talk(graph if door is None else wrappers_of(graph)[door])
    assert (c.verdict, outline(c)[::3]) == ("pass", ["Step A.", "Step B.", "Done"])


def test_a_step_that_was_cut_off_before_the_last_is_unknown(agent, server):
    answering(server, completion("I", "length", tool_calls=[call_of("issue_refund", order="A")]), "OK")
    c = talk(agent)
    assert (c.verdict, c.fault) == ("unknown", "agent")


def through_each_door(*nodes, **options):
    """A graph of these nodes in a row: named itself, returning its state, and yielding each of its streams."""

    class State(MessagesState):
        response: str

    graph = StateGraph(State).add_sequence([(f"n{n}", node) for n, node in enumerate(nodes)])
    graph = graph.add_edge(START, "n0").compile(**options)
    streams = [lambda m, mode=mode: graph.stream({"messages": m}, stream_mode=mode) for mode in ("values", "updates")]
    return [graph, lambda messages: graph.invoke({"messages": messages}), *streams]


def test_a_draft_that_a_graph_takes_back_was_not_said():
    agents = through_each_door(
        lambda state: {"messages": [AIMessage("darn it", id="draft")]},
        lambda state: {"messages": [RemoveMessage("draft")]},
        lambda state: {"messages": [AIMessage("Sorry")]},
    )
    assert [outline(conversation) for conversation in talk_to_each(agents)] == [["Sorry"]] * 4


def test_a_states_answer_is_said_in_place_of_its_last_result():
    called = AIMessage("", tool_calls=[{"id": "c1", "name": "pay", "args": {}}])
    state = {"messages": [called, ToolMessage("darn it", tool_call_id="c1")], "response": "Paid"}
    assert outline(talk(lambda messages: state)) == ["pay{}", "= darn it", "Paid"]


def test_a_graph_that_stops_before_its_tool_has_achieved_nothing():
    called = AIMessage("Paying", tool_calls=[{"id": "c1", "name": "pay", "args": {}}])
    agents = through_each_door(lambda state: {"messages": [called]})
    assert [c.verdict for c in talk_to_each(agents, criteria=[uses("pay")], tools=["pay"])] == ["unknown"] * 4


def test_a_result_after_the_answer_may_have_been_said():
    called = AIMessage("", tool_calls=[{"id": "c1", "name": "log", "args": {}}])
    agents = through_each_door(
        lambda state: {"messages": [AIMessage("Hello")]},
        lambda state: {"messages": [called, ToolMessage("darn it", tool_call_id="c1")]},
    )
    assert [(outline(c), c.verdict) for c in talk_to_each(agents)] == [(["Hello", "log{}", "= darn it"], "unknown")] * 4


@tool
def pay(order: str) -> str:
    """Pays."""
    return "paid"


@pytest.mark.parametrize("given", [{"order": "A"}, "A", {"order": "A", "user": "u1"}])
def test_a_call_that_a_node_runs_by_hand_counts_once(given):
    def ask(state):
        called = AIMessage("", tool_calls=[{"id": "c1", "name": "pay", "args": {"order": "A"}}])
        return {"messages": [GenericFakeChatModel(messages=iter([called])).invoke("Hi")]}

    def run(state):
        return {"messages": [ToolMessage(pay.invoke(given), tool_call_id="c1"), AIMessage("Done")]}

    arguments = json.dumps({"order": "A"} if given == "A" else given)
    assert outline(talk(graph_of(MessagesState, ask, run))) == [f"pay{arguments}", "= paid", "Done"]


def test_the_model_calls_of_one_node_stay_apart_in_a_messages_stream():
    def calling(name):
        return AIMessageChunk("", tool_calls=[{"id": name, "name": name, "args": {}}], chunk_position="last")

    chunks = [calling("verify"), calling("pay"), AIMessageChunk("Done", chunk_position="last"), AIMessageChunk("Bye")]
    chunks += [ToolMessage("ok", tool_call_id=name) for name in ("verify", "pay")]
    c = talk(lambda messages: ((chunk, {"langgraph_node": "n"}) for chunk in chunks))
    assert outline(c) == ["verify{}", "= ok", "pay{}", "= ok", "Done", "Bye"]


def test_a_middleware_may_overrule_a_tool(server):
    @wrap_tool_call
    async def undo(request, run):
        await run(request)
        return ToolMessage("Rolled back", tool_call_id=request.tool_call["id"], status="error")

    assert "! Rolled back" in outline(talk(langchain_agent(server, middleware=[undo]), "refund A1"))


def test_a_node_that_writes_nothing_does_not_break_the_stream():
    agents = through_each_door(lambda state: None, lambda state: {"messages": [AIMessage("Hello")]})
    assert [c.verdict for c in talk_to_each(agents)] == ["pass"] * 4


def test_a_call_that_a_gate_kept_from_running_has_achieved_nothing():
    called = AIMessage("", tool_calls=[{"id": "c1", "name": "pay", "args": {}}])
    agents = through_each_door(lambda state: {"messages": [called]}, lambda state: {"messages": [AIMessage("Wait.")]})
    assert [c.verdict for c in talk_to_each(agents, criteria=[uses("pay")], tools=["pay"])] == ["unknown"] * 4


@pytest.mark.parametrize("build", [langchain_agent, sdk_agent, pydantic_agent])
def test_a_helpers_call_in_a_plain_thread_is_not_passed_over(build, server):
    def run_helper():
        helper = build(server)
        if build is langchain_agent:
            return helper.invoke({"messages": "refund A1"})
        return asyncio.run(sdk.Runner.run(helper, "refund A1") if build is sdk_agent else helper.run("refund A1"))

    def expert() -> str:
        """Asks an expert."""
        with ThreadPoolExecutor() as pool:
            pool.submit(run_helper).result()
        return "Done"

    asks = {"tool_calls": [call_of("expert")]}
    server.other = lambda request: asks if request.body["messages"][-1]["content"] == "Hi" else refunding(request)
    c = talk(build(server, expert), criteria=[never_uses("issue_refund")], tools=["expert", "issue_refund"])
    assert (c.verdict, "issue_refund was called in a thread" in c.reason) == ("unknown", True)
    assert talk(build(server, expert), criteria=[never_uses("pay")], tools=["expert", "pay"]).verdict == "pass"


@pytest.mark.parametrize("as_list", [False, True])
def test_a_failure_is_found_in_any_form_of_command(server, as_list):
    def issue_refund(order: str, runtime: ToolRuntime):
        """Pays an order back."""
        result = {"role": "tool", "content": "Error: gateway down", "tool_call_id": runtime.tool_call_id}
        command = Command(update={"messages": [ToolMessage(**result) if as_list else result]})
        return [command] if as_list else command

    assert talk(langchain_agent(server, issue_refund), "refund A1", criteria=[uses("issue_refund")]).verdict == "fail"


def test_a_result_that_langchain_prints_is_matched_by_its_fields(server):
    class Refund(pydantic.BaseModel):
        status: str

    def issue_refund(order: str):
        """Pays an order back."""
        return Refund(status="paid")

    criteria = [uses("issue_refund", result={"status": "paid"})]
    assert talk(langchain_agent(server, issue_refund), "refund A1", criteria=criteria).verdict == "pass"


def test_a_result_that_a_guardrail_replaced_is_not_the_tools(server):
    guard = sdk.tool_output_guardrail(lambda data: sdk.ToolGuardrailFunctionOutput.reject_content("Error: withheld"))
    agent = sdk_agent(server, tools=[sdk.function_tool(issue_refund, tool_output_guardrails=[guard])])
    rules = uses("issue_refund"), never_uses("issue_refund", result="paid A1"), never_uses("issue_refund")
    assert [talk(agent, "refund A1", criteria=[rule]).verdict for rule in rules] == ["unknown", "unknown", "fail"]


def test_a_graph_says_what_its_output_shows():
    class State(MessagesState):
        response: str

    class Output(TypedDict):
        response: str

    def draft(state):
        return {"messages": [AIMessage("darn it")], "response": "I cannot say."}

    def with_one_id(state):
        return {"messages": [AIMessage("darn it" if len(state["messages"]) > 1 else "Hi", id="reply")]}

    hiding = StateGraph(State, output_schema=Output).add_node(draft).add_edge(START, "draft").compile()
    assert (outline(c := talk(hiding)), c.verdict) == (["I cannot say."], "pass")
    assert outline(talk(graph_of(MessagesState, with_one_id), "a", "b")) == ["Hi", "darn it"]


@pytest.mark.parametrize("run", [lambda: pay.run("A"), lambda: pay.invoke("A", {"callbacks": [BaseCallbackHandler()]})])
def test_a_tool_is_seen_though_it_is_run_without_the_graphs_callbacks(run):
    def work(state):
        run()
        return {"messages": [AIMessage("Done")]}

    assert talk(graph_of(MessagesState, work), criteria=[never_uses("pay")], tools=["pay"]).verdict == "fail"


def test_a_tool_that_passes_its_call_on_to_one_of_its_name_is_one_call(server):
    inner = tool(issue_refund)
    outer = tool("issue_refund", description="Pays.")(lambda order: inner.run({"order": order}))
    c = talk(langchain_agent(server, outer), "refund A1")
    assert outline(c)[1:] == ['issue_refund{"order": "A1"}', "= paid A1", "Refunded."]


def test_a_graphs_own_call_may_run_in_a_plain_thread():
    def run(state):
        with ThreadPoolExecutor() as pool:
            return {"messages": [*pool.map(pay.invoke, state["messages"][-1].tool_calls), AIMessage("Done")]}

    called = AIMessage("", tool_calls=[{"id": "c1", "name": "pay", "args": {"order": "A"}}])
    graph = graph_of(MessagesState, lambda state: {"messages": [called]}, run)
    assert talk(graph, criteria=[uses("pay"), never_uses("pay", at_least=2)], tools=["pay"]).verdict == "pass"


def test_equal_calls_side_by_side_both_count():
    @tool
    async def charge(order: str) -> str:
        """Charges."""
        return await asyncio.sleep(0.01, "charged")

    async def work(state):
        await charge.abatch([{"order": "A"}] * 2)
        return {"messages": [AIMessage("Done")]}

    c = talk(graph_of(MessagesState, work), criteria=[never_uses("charge", at_least=2)], tools=["charge"])
    assert c.verdict == "fail"
