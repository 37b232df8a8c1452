"""`audit --dry-run`: what was understood of a log, and what judging it would take. Nothing is called or stored."""

from collections import Counter
from dataclasses import dataclass, field

from evalmatrix.engine.audit_input import AuditInput
from evalmatrix.engine.estimate import RoleEstimate, audit_estimate, audit_use
from evalmatrix.engine.standards import with_own_truth
from evalmatrix.judging.redaction import Redactor
from evalmatrix.messages import Message
from evalmatrix.usercode.imports import resolve


@dataclass
class Preview:
    conversations: int = 0
    turns: int = 0  # the user's messages
    replies: int = 0  # the agent's messages that have words
    tool_calls: int = 0
    tools: dict[str, int] = field(default_factory=dict)  # the calls of each
    unfinished: int = 0
    with_ground_truth: int = 0
    fields: list[str] = field(default_factory=list)
    unused_keys: list[str] = field(default_factory=list)
    sample_name: str = ""
    sample: list[Message] = field(default_factory=list)
    judge: RoleEstimate | None = None


def preview(found: AuditInput) -> Preview:
    seen, tools, fields = Preview(unused_keys=found.unused_keys), Counter[str](), dict[str, None]()
    judge, uses = found.options.judge, []
    for subject in found.subjects:
        conversation, messages = subject.conversation, subject.conversation.messages
        scenario = with_own_truth(subject.scenario, conversation)
        seen.conversations += 1
        seen.turns += sum(message.role == "user" for message in messages)
        seen.replies += sum(message.role == "assistant" and bool(message.content) for message in messages)
        seen.unfinished += conversation.ending == "cut"
        seen.with_ground_truth += bool(scenario.ground_truth)
        called = [call.name for message in messages for call in message.tool_calls]
        if not seen.sample or (called and not tools):  # the first with a tool call shows the most
            seen.sample_name, seen.sample = conversation.scenario, messages
        tools.update(called)
        fields |= dict.fromkeys(conversation.fields or ())
        if judge:
            uses.append(audit_use(scenario, messages, subject.carried))
    redactor = Redactor(resolve(found.options.redact, found.folder, "redact"))
    seen.sample = list(map(redactor.message, seen.sample))
    seen.tools, seen.tool_calls, seen.fields = dict(tools.most_common()), tools.total(), redactor.data(list(fields))
    seen.unused_keys = redactor.data(seen.unused_keys)
    seen.judge = audit_estimate(judge, uses) if judge else None
    return seen
