"""Sends each result as a trace, with the OpenTelemetry SDK, from a thread of its own.

The SDK's batch processor is not used: it drops spans when its queue is full, and a fast run would fill it.
"""

import asyncio
import contextvars
import logging
import os
import queue
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from importlib import metadata
from typing import Any

from evalmatrix.agents.trace_context import trace_id
from evalmatrix.engine.trace_spans import SpanData, case_span
from evalmatrix.errors import InputError
from evalmatrix.records import Conversation
from evalmatrix.text import counted

try:
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
except ImportError:
    raise InputError("--otel needs the OpenTelemetry SDK: pip install 'evalmatrix[otel]'") from None

log = logging.getLogger(__name__)

_BATCH_CHARACTERS = 500_000  # receivers limit the size of a request
_MOST_FAILURES = 3  # in a row. The exporter has retried each of them


class _GivenIds(RandomIdGenerator):
    trace: str = ""
    span: str | None = None

    def generate_trace_id(self) -> int:
        return int(self.trace, 16)

    def generate_span_id(self) -> int:
        return int(self.span, 16) if self.span else super().generate_span_id()


def trace_export(experiment: str) -> "TraceExport | None":
    """None if the standard variables turn traces off."""
    if _setting("OTEL_SDK_DISABLED") == "true" or _setting("OTEL_TRACES_EXPORTER") == "none":
        return None
    protocol = _setting("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _setting("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        raise InputError(f"--otel sends OTLP as http/protobuf, and the environment asks for {protocol!r}")
    return TraceExport(experiment)


class TraceExport:
    """A trace that cannot be sent is counted in a warning, and never stops the run."""

    def __init__(self, experiment: str) -> None:
        self._experiment, self._exporter = experiment, OTLPSpanExporter()
        self._ids, self._made = _GivenIds(), InMemorySpanExporter()
        resource = Resource.create({"service.name": "evalmatrix"}).merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._made))
        self._tracer = provider.get_tracer("evalmatrix", metadata.version("evalmatrix"))
        self._waiting: queue.SimpleQueue[Conversation | None] = queue.SimpleQueue()
        self._added = self._sent = self._failures = 0
        self._closing = False

    def add(self, conversation: Conversation) -> None:
        if not conversation.discarded:
            self._added += 1
            self._waiting.put(conversation)

    @asynccontextmanager
    async def sending(self) -> AsyncIterator[None]:
        thread = threading.Thread(target=contextvars.copy_context().run, args=(self._send_all,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closing = True
            self._waiting.put(None)
            try:
                while thread.is_alive():
                    await asyncio.sleep(0.01)
            finally:
                self._failures = _MOST_FAILURES  # if the wait was interrupted, nothing more is sent
                if lost := self._added - self._sent:
                    log.warning(
                        "%s of %s could not be sent: check OTEL_EXPORTER_OTLP_ENDPOINT and its headers. "
                        "The results are stored.",
                        *(f"{lost:,}", counted(self._added, "trace")),
                    )

    def _send_all(self) -> None:
        count = size = 0
        while conversation := self._waiting.get():
            if self._failures < (1 if self._closing else _MOST_FAILURES):
                self._ids.trace = trace_id(conversation.execution_id)
                size += self._make(case_span(conversation, self._experiment), Context(), conversation.execution_id)
                count += 1
            if count and (size > _BATCH_CHARACTERS or self._waiting.empty()):
                self._send(count)
                count = size = 0
        self._send(count)
        self._exporter.shutdown()  # type: ignore[no-untyped-call]

    def _send(self, count: int) -> None:
        spans = self._made.get_finished_spans()
        self._made.clear()
        try:
            is_sent = not spans or self._exporter.export(spans) is SpanExportResult.SUCCESS
        except Exception:  # older exporters raise when they cannot connect
            is_sent = False
        self._sent += count if is_sent else 0
        self._failures = 0 if is_sent and self._failures < _MOST_FAILURES else self._failures + 1

    def _make(self, data: SpanData, parent: Context, execution_id: str) -> int:
        """Makes the span and those beneath it, and returns their rough size."""
        shared = {"gen_ai.conversation.id": execution_id, "evalmatrix.execution.id": execution_id}
        attributes = _set(shared | data.attributes | {"error.type": data.error and "_OTHER"})
        self._ids.span = data.id
        span = self._tracer.start_span(data.name, parent, attributes=attributes, start_time=_nanoseconds(data.start))
        if data.error:
            span.set_status(trace.StatusCode.ERROR, data.error)
        for name, details in data.events:
            span.add_event(name, _set(details), _nanoseconds(data.end))
        size = sum(self._make(child, trace.set_span_in_context(span, parent), execution_id) for child in data.children)
        span.end(_nanoseconds(data.end))
        return size + len(str(attributes))


def _set(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value not in (None, "", [])}


def _nanoseconds(time: datetime) -> int:
    return round(time.timestamp() * 1e6) * 1000


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
