"""The ids of an execution's trace and spans, and the header by which an HTTP agent's own spans join them.

They are derived from the execution's id, so a worker can send the header long before the driver makes the spans.
"""

import hashlib
from contextvars import ContextVar

from evalmatrix.text import short_digest

traced_execution: ContextVar[str | None] = ContextVar("traced_execution", default=None)  # None unless traces are on


def trace_id(execution_id: str) -> str:
    return hashlib.sha256(execution_id.encode()).hexdigest()[:32]


def span_id(execution_id: str, turn: int | None = None) -> str:
    """Of a turn, or else of the whole case."""
    return short_digest(f"{execution_id} {turn}")


def trace_headers(turn: int | None) -> dict[str, str]:
    if (execution_id := traced_execution.get()) is None:
        return {}
    return {"traceparent": f"00-{trace_id(execution_id)}-{span_id(execution_id, turn)}-01"}
