"""LangSmith's runs: flat or nested, from its SDK, its API or a bulk export."""

from collections.abc import Iterator
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.traces.spans import (
    Kind,
    Span,
    calls_among,
    link_responses,
    list_in,
    mapping_in,
    number,
    pick,
    scalars,
    seconds,
    text_of,
)
from evalmatrix.messages.values import structure_in

_KINDS: dict[str, Kind] = {"llm": "model", "tool": "tool", "retriever": "aside", "embedding": "aside"}
_OWN_METADATA = ("ls_", "langgraph_", "langsmith_", "langchain_", "checkpoint_")


def fits(record: dict[str, Any]) -> bool:
    first = next(iter(list_in(record.get("runs"))), record)
    return isinstance(first, dict) and "run_type" in first and bool(first.keys() & {"inputs", "trace_id", "outputs"})


def spans(run: dict[str, Any], above: Span | None = None) -> Iterator[Span]:
    if "run_type" not in run and "runs" in run:
        for listed in list_in(run["runs"]):
            yield from spans(mapping_in(listed))
        return
    if (run_id := text_of(pick(run, "id", "run_id"))) is None:
        raise InputError(f"a run of LangSmith's needs an `id`. This has {', '.join(list(run)[:10]) or 'no keys'}")
    extra = mapping_in(run.get("extra"))
    metadata = mapping_in(extra.get("metadata") or pick(run, "metadata", "custom_metadata"))
    parent = text_of(run.get("parent_run_id")) or (above.id if above else None)
    trace = text_of(run.get("trace_id")) or (above.trace if above else None)
    kind = _KINDS.get(str(run.get("run_type")).lower(), "other")
    inputs, outputs = structure_in(run.get("inputs")), structure_in(run.get("outputs"))
    if kind == "tool" and isinstance(outputs, dict) and list(outputs) == ["output"]:
        outputs = outputs["output"]
    if kind == "tool" and isinstance(inputs, dict) and list(inputs) == ["input"]:
        inputs = mapping_in(inputs["input"]) or inputs
    feedback = {name: mapping_in(stats).get("avg") for name, stats in mapping_in(run.get("feedback_stats")).items()}
    own = {key: value for key, value in metadata.items() if not key.lower().startswith(_OWN_METADATA)}
    status = run.get("status")
    span = Span(
        trace or ("" if parent else run_id),
        run_id,
        parent,
        name=str(run.get("name") or ""),
        kind=kind,
        start=seconds(run.get("start_time")),
        end=seconds(run.get("end_time")),
        input=inputs,
        output=outputs,
        call_id=text_of(extra.get("tool_call_id")),
        error=text_of(run.get("error")) or ("error" if status == "error" else None),
        stated={"finished": False, "error": f"a run is {status}"} if status in ("pending", "interrupted") else {},
        # A run's own `session_id` is its project.
        session=text_of(pick(metadata, "thread_id", "session_id", "conversation_id") or run.get("thread_id")),
        cost=number(run.get("total_cost")),
        tags=[] if parent else list(map(str, list_in(run.get("tags")))),
        metadata=scalars({"model": metadata.get("ls_model_name")} | ({} if parent else own | feedback)),
        beside=calls_among(metadata),
        has_children=kind == "other" and bool(number(run.get("total_tokens"))),
        expected=list(map(str, list_in(run.get("child_run_ids")))) + ([parent] if parent and kind == "model" else []),
    )
    if kind == "model":
        link_responses(span, outputs, inputs, extra.get("invocation_params"))
    yield span
    for child in list_in(run.get("child_runs")):
        yield from spans(mapping_in(child), span)
