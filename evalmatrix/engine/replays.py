"""Whether a case starts afresh after an execution failed. No answer here may depend on how the agent did."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from evalmatrix.agents.turns import ServiceFault
from evalmatrix.faults import REPLAYED, RoleFault
from evalmatrix.llm.limiter import STREAK, clock
from evalmatrix.llm.outage import Outage
from evalmatrix.records import Conversation
from evalmatrix.spec.scenario import Scenario

# Executions in all, by what ended them. A rate limit that others share can cut one conversation many times.
_MOST_EXECUTIONS = {"user": 3, "transient": 4, "overloaded": 6, "unreachable": 6, "rate limit": 25}
_FAILURES_FROM_THE_START = 20  # so many cases of an agent that has never answered mean that it is down
_WAIT_FOR_OTHERS = 2.0  # seconds for which a server error waits to see whether other conversations get it too
_POLLING = 0.05  # seconds
_SHORT_RATE_LIMIT = 10.0  # seconds of 429s that are not worth a word
# Any other kind of check, a new one too, is taken to be one that an unseen call could break.
_BLIND_TO_CALLS = {"says", "matches", "turns_over", "latency_over_ms"}
_READ_SHOWN_CALLS = {"tool", "judge"}
_HINT = (
    "It was not played again, since it may have called a tool that was not seen: "
    "report calls as they happen with `session.record`, and set `session.records_live = True` to say that you do"
)
_SERVICE_HINT = (
    "It was not played again, since it may have called a tool that was not seen. Only a 429 says that nothing was "
    "done; an agent in Python can report calls as they happen with `session.record`"
)
_STATEMENT_HINT = "It was not played again, since the calls that it had made may break a `must_hold` criterion"

Answered = Counter[tuple[str, str]]  # by agent and scenario, the most turns that the agent has answered


@dataclass
class Replays:
    """The executions of one case."""

    scenario: Scenario
    answered: Answered  # shared by the run's cases
    wait: float = 0  # seconds before the next execution
    _failures: Counter[str] = field(default_factory=Counter)
    _outage: Outage | None = None  # the one that ended the last execution
    _unseen: bool = False  # whether a discarded execution may have hidden something

    async def starts_afresh(self, conversation: Conversation, fault: RoleFault | None) -> bool:
        """Also notes in the conversation what a reader, or a resume, must know. Raises FatalError in a long outage."""
        c, key = conversation, (conversation.agent, conversation.scenario)
        self.answered[key] = max(self.answered[key], c.turns - (fault is not None))
        c.overloaded = False
        if self._unseen and c.verdict == "pass":
            c.reason += f"; {REPLAYED}"
        if isinstance(fault, ServiceFault):
            return await self._after_service_fault(c, fault)
        self.wait, self._outage = 0, None
        if not (fault and fault.rerun and _is_clean(c)):
            return False
        c.overloaded = fault.fault == "agent"  # it was restarted between two turns
        return self._has_tries("unreachable" if c.overloaded else "user")

    def is_free(self, conversation: Conversation, fault: RoleFault | None) -> bool:
        """Whether a run that stops now may leave the case to a resume, though the agent failed."""
        if fault is None or not _is_clean(conversation):
            return False
        if not isinstance(fault, ServiceFault):
            return fault.rerun
        if (fault.streak.outage or fault.hung_up) and fault.limiter.is_shared:
            return True
        return fault.did_nothing or (
            fault.error.kind != "transient" and not self._could_hide_a_violation(conversation, fault)
        )

    async def pause(self) -> None:
        if self._outage is None:
            await asyncio.sleep(self.wait)
            return
        with suppress(TimeoutError):
            await asyncio.wait_for(self._outage.over.wait(), self.wait)

    async def _after_service_fault(self, c: Conversation, fault: ServiceFault) -> bool:
        limiter, error, streak = fault.limiter, fault.error, fault.streak
        self._look_for_outage(c, fault)
        if error.kind == "transient" and not await _others_get_it_too(fault):
            if self._failures["transient"]:
                limiter.start_over()  # it failed again without load, so the narrowing was a mistake
            return False
        if not _is_clean(c) or self._was_not_all_audited(c):
            return False
        outage, rate_limited = streak.outage, error.status == 429 and limiter.is_shared
        free = fault.did_nothing or not self._could_hide_a_violation(c, fault)
        if not (free or fault.beside_others or rate_limited or ((outage or fault.went_down) and limiter.is_shared)):
            hint = _STATEMENT_HINT if fault.calls == "seen live" else _SERVICE_HINT if fault.is_service else _HINT
            c.reason += f". {hint}"
            return False
        c.overloaded = free and error.kind != "transient"
        kind = "rate limit" if rate_limited else error.kind
        if not (outage and outage is self._outage) and not self._has_tries(kind):  # one outage counts once
            return False
        self._unseen |= not c.overloaded
        self._outage = outage
        if outage and error.kind != "unreachable":
            # Long enough for new cases to probe too, in case all those that failed would fail anyway.
            self.wait = min(2 * outage.pause * len(streak.cases), limiter.timeout / 4)
        else:
            self.wait = fault.wait * min(self._failures[kind], 4) * random.uniform(1, 1.5)
        return True

    def _look_for_outage(self, c: Conversation, fault: ServiceFault) -> None:
        """A failure on a turn that the agent has never answered may be its bug, so such a scenario counts once."""
        limiter, streak, error = fault.limiter, fault.streak, fault.error
        streak.witnesses.add(c.case_id if self.answered[c.agent, c.scenario] >= max(c.turns, 1) else c.scenario)
        from_the_start = not limiter.has_answered and len(streak.cases) >= _FAILURES_FROM_THE_START
        for_everyone = not fault.others_left and (len(streak.witnesses) >= STREAK or from_the_start)
        streak.is_rate_limit = error.status == 429
        if streak.is_rate_limit and clock() - streak.since < min(_SHORT_RATE_LIMIT, limiter.timeout):
            return
        if streak is limiter.streak and (streak.outage or for_everyone or error.kind == "unreachable"):
            outage = limiter.outage(f"the agent {c.agent!r}", str(error))
            if not fault.others_left:
                outage.probe_failed(str(error), error.retry_after)

    def _could_hide_a_violation(self, conversation: Conversation, fault: ServiceFault) -> bool:
        """Whether a call that the failed turn made, and did not report, could have broken a criterion."""
        if fault.calls == "seen live":  # but a statement is judged only at the end, which this execution never reached
            statements = (c for c in self.scenario.criteria if c.type == "must_hold" and c.severity != "minor")
            minimums = (score for score in self.scenario.scores.values() if score.min is not None)
            return (any(statements) or any(minimums)) and any(message.tool_calls for message in conversation.messages)
        rules = (c for c in self.scenario.criteria if c.type != "must_happen" and c.severity != "minor")
        kinds = {c.check.kind if c.check else "judge" for c in rules}
        kinds |= {"python" if s.python else "judge" for s in self.scenario.scores.values() if s.min is not None}
        return bool(kinds - _BLIND_TO_CALLS - (_READ_SHOWN_CALLS if fault.calls == "never shown" else set()))

    def _was_not_all_audited(self, c: Conversation) -> bool:
        """Whether a prohibition could not tell what to make of an answered turn or a call, which may have broken it."""
        last_call = max((message.turn for message in c.messages if message.tool_calls), default=0)
        of_calls = {rule.id for rule in self.scenario.criteria if rule.check and rule.check.tool}
        return any(
            r.status == "unknown" and r.audited_through < max(c.turns - 1, last_call * (r.criterion_id in of_calls))
            for r in c.criteria
            if r.type == "must_not_happen" and r.severity != "minor"
        )

    def _has_tries(self, kind: str) -> bool:
        self._failures[kind] += 1
        return self._failures[kind] < _MOST_EXECUTIONS[kind]


async def _others_get_it_too(fault: ServiceFault) -> bool:
    """A server error is the agent's own crash, unless it comes with a restart, a streak or too much load."""
    limiter, streak = fault.limiter, fault.streak
    if limiter.is_shared:
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_FOR_OTHERS):
                await streak.settled.wait()
                # A service that is shutting down still answers some, so an answer does not settle it.
                while fault.hung_up and not fault.went_down and len(streak.cases) < STREAK:
                    await asyncio.sleep(_POLLING)
    return (
        fault.went_down
        or bool(streak.outage)
        or len(streak.cases) >= STREAK
        or (limiter.breaks_under_load and fault.beside_others)
    )


def _is_clean(c: Conversation) -> bool:
    """Starting afresh must not turn a violation into a pass, even one that the judge suspected but could not prove."""
    return c.verdict == "unknown" and not any(result.doubt for result in c.criteria)
