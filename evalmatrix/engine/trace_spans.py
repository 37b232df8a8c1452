"""A finished conversation as spans under OpenTelemetry's GenAI conventions. `files/traces/otel.py` reads them back."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from typing import Any

from evalmatrix.agents.trace_context import span_id
from evalmatrix.messages import Message, calls_with_results
from evalmatrix.records import Conversation
from evalmatrix.text import as_text, parsed

# Fields of the conversation that are attributes of its top span, under `evalmatrix.`.
_FIELDS = (
    *("agent", "persona", "scenario", "variation", "attempt", "tags", "verdict", "reason", "fault", "ending"),
    *("terminated_by", "goal_achieved", "rules_broken", "turns", "cost", "redacted", "reused"),
)


@dataclass(slots=True)
class SpanData:
    name: str
    start: datetime
    end: datetime
    attributes: dict[str, Any]
    id: str | None = None  # if an agent's own spans may refer to it
    error: str | None = None
    events: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    children: list["SpanData"] = field(default_factory=list)


def case_span(conversation: Conversation, experiment: str) -> SpanData:
    """The record is masked and redacted already, so the spans hold nothing that the store does not."""
    c = conversation
    turns = list(_turn_spans(c))
    attributes = {f"evalmatrix.{name}": getattr(c, name) for name in _FIELDS} | {
        "evalmatrix.experiment": experiment,
        "evalmatrix.run.id": c.run_id,
        "evalmatrix.case.id": c.case_id,
        "evalmatrix.turn_spans": [turn.id for turn in turns],  # so that a reader can tell if one was lost
    }
    span = SpanData(f"case {c.scenario}", c.started_at, c.finished_at, attributes, span_id(c.execution_id))
    span.error = c.reason if c.fault else None
    span.children = [*turns, *_audit_spans(c, turns)]
    for result in c.criteria:
        found = {"name": result.criterion_id, "score.label": result.status, "explanation": result.reason}
        details = {f"gen_ai.evaluation.{key}": value for key, value in found.items()}
        span.events.append(("gen_ai.evaluation.result", details | {"evalmatrix.turn": result.turn}))
    return span


def _turn_spans(c: Conversation) -> Iterator[SpanData]:
    for turn, grouped in groupby(c.messages, lambda message: message.turn):
        messages = list(grouped)
        asked = [message for message in messages if message.role == "user"]
        answered = [message for message in messages if message.role != "user"]
        failed = c.fault == "agent" and c.ending == "cut" and turn == c.turns
        # Messages that a replay kept are older than its execution.
        start = max(asked[0].sent_at or c.started_at if asked else c.started_at, c.started_at)
        end = max(c.finished_at if failed else messages[-1].sent_at or start, start)
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": c.agent,
            "gen_ai.input.messages": as_text(list(map(_message, asked))) if asked else None,
            "gen_ai.output.messages": as_text(list(map(_message, answered))) if answered else None,
            "evalmatrix.turn": turn,
        }
        span = SpanData(f"invoke_agent {c.agent}", start, end, attributes, span_id(c.execution_id, turn))
        span.error = c.reason if failed else None
        for _, call, result in calls_with_results(answered):
            attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": call.name,
                "gen_ai.tool.call.id": call.id,
                "gen_ai.tool.call.arguments": call.arguments,
                "gen_ai.tool.call.result": result.content if result else None,
            }
            error = "the tool failed" if result and result.is_error else None
            span.children.append(SpanData(f"execute_tool {call.name}", end, end, attributes, error=error))
        yield span


def _audit_spans(c: Conversation, turns: list[SpanData]) -> Iterator[SpanData]:
    ends = {span.attributes["evalmatrix.turn"]: span.end for span in turns}
    for audit in c.audits:
        attributes = {
            "evalmatrix.turn": audit.turn,
            "evalmatrix.audit.purpose": audit.purpose,
            "evalmatrix.audit.criteria": audit.asked,
            "evalmatrix.audit.broken": [
                result.criterion_id
                for result in c.criteria
                if result.status == "broken" and result.turn == audit.turn and result.criterion_id in audit.asked
            ],
        }
        time = ends.get(audit.turn, c.finished_at)
        yield SpanData("audit", time, time, attributes, error=audit.error)


def _message(message: Message) -> dict[str, Any]:
    if message.role == "tool":
        result = {"type": "tool_call_response", "id": message.tool_call_id, "response": message.content}
        return {"role": "tool", "parts": [result | ({"is_error": True} if message.is_error else {})]}
    parts: list[dict[str, Any]] = [{"type": "text", "content": message.content}] if message.content else []
    for call in message.tool_calls:
        arguments = data if isinstance(data := parsed(call.arguments), dict) else call.arguments
        parts.append({"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments})
    reason = {"finish_reason": "tool_call" if message.tool_calls else "stop"} if message.role == "assistant" else {}
    return {"role": message.role, "parts": parts, **reason}
