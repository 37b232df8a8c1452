"""How the commands that make a run end: the summary, the reports, and one last line that explains the exit code."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

import evalmatrix as em
from evalmatrix.cli.common import print_json

if TYPE_CHECKING:
    from evalmatrix.engine.estimate import Estimate
    from evalmatrix.render.results import Results
    from evalmatrix.results.gate import Gate


def prints_aside(as_json: bool) -> AbstractContextManager[object]:
    """What an agent prints must not end up in the JSON."""
    return redirect_stdout(sys.stderr if as_json else sys.stdout)


def watched(call: "Callable[..., Results]", store: Path, as_json: bool, *, watch: bool = False) -> "Results":
    """Calls `run`, `audit` or `replay`, showing progress. A run that stops early is summed up like any other."""
    from evalmatrix.llm.errors import FatalError
    from evalmatrix.render.progress import RunProgress

    with prints_aside(as_json), RunProgress(watch=watch) as progress:
        try:
            return call(watcher=progress)
        except (KeyboardInterrupt, FatalError):
            if progress.run is None or progress.run.stopped is None:  # before the run, or a second Ctrl-C
                raise
    return em.load(store, progress.run.run_id)


def finish_dry_run(estimate: "Estimate", *, as_json: bool) -> NoReturn:
    from evalmatrix.engine.estimate_text import print_estimate
    from evalmatrix.render.console import new_console

    if as_json:
        print_json(asdict(estimate))
    else:
        print_estimate(new_console(), estimate)
    raise typer.Exit


MinPassRateOption = Annotated[float | None, typer.Option(help="Pass if each scenario reaches this rate, 0 to 1.")]
ReportOption = Annotated[Path | None, typer.Option(metavar="DIR", help="Write the reports into this folder.")]
TranscriptsOption = Annotated[bool, typer.Option(help="Whether the reports hold conversation text.")]


def finish(
    results: "Results",
    *,
    as_json: bool = False,
    report: Path | None = None,
    baseline: "Results | None" = None,
    transcripts: bool = True,
    allow_inconclusive: bool = False,
    personas: Path | None = None,
) -> NoReturn:
    from evalmatrix.engine.limits import overspending
    from evalmatrix.llm.budget import Spend
    from evalmatrix.render.console import new_console, printable
    from evalmatrix.render.terminal import print_summary
    from evalmatrix.render.wording import gate_line, reuse_sentence

    gate = gate_of(results, baseline, allow_inconclusive)
    comparison = baseline.compare(results) if baseline else None
    console = new_console(stderr=as_json)
    if not as_json:
        print_summary(console, results)
        if results.run.details.reused:
            console.print(reuse_sentence(**_reuse_counts(results)))
    if comparison and not as_json:
        from evalmatrix.render.comparison import print_comparison

        print_comparison(console, comparison)
    if personas:
        console.print(printable(f"breaking personas: {personas}"), soft_wrap=True)
    if report:
        from evalmatrix.render.files import write_reports

        write_reports(results, report, baseline=baseline, transcripts=transcripts, gate=gate)
        console.print(printable(f"report: {report / 'report.html'}"), soft_wrap=True)
    usage = results.summary.usage
    if overspent := overspending(results.run, Spend(usage.tokens, usage.cost or 0)):
        console.print(overspent, style="bold", soft_wrap=True)
    if as_json:
        compared = {"comparison": comparison.to_dict()} if comparison else {}
        print_json(outcome_json(results, gate) | compared | ({"personas": personas} if personas else {}))
    else:
        console.print(printable(gate_line(gate)), style="bold", soft_wrap=True)
    raise typer.Exit(gate.exit_code)


def gate_of(results: "Results", baseline: "Results | None" = None, allow_inconclusive: bool = False) -> "Gate":
    """Where a run is undecided because it stopped, the reason says why, and how to go on."""
    from evalmatrix.results.gate import UNDECIDED, failures_first

    gate, run, summary = (
        results.gate(baseline=baseline, allow_inconclusive=allow_inconclusive),
        results.run,
        results.summary,
    )
    if not run.stopped or gate.exit_code != UNDECIDED:
        return gate
    reason = f"the run stopped: {run.stopped}"
    # A wrong setting stops a run before it has anything to keep, and `--resume` would refuse the corrected one.
    if run.kind != "replay" and (summary.total.decided or summary.usage.calls):
        higher = " and a higher " + " or ".join(f"--max-{name}" for name in run.details.caps)
        reason += ". Go on with --resume" + higher * (run.details.stopped_by == "budget")
    return failures_first(replace(gate, reason=reason), summary.total)


def outcome_json(results: "Results", gate: "Gate") -> dict[str, Any]:
    outcome = {"run_id": results.run_id, "exit_code": gate.exit_code, "reason": gate.reason}
    if results.run.kind == "explore":
        spent = {name: part for name, part in results.summary.to_dict().items() if name in ("gaps", "usage")}
        return outcome | results.exploration.to_dict() | spent
    return (
        outcome | results.summary.to_dict() | ({"reuse": _reuse_counts(results)} if results.run.details.reused else {})
    )


def _reuse_counts(results: "Results") -> dict[str, int]:
    counts = results.outcomes["reused"].fillna("played").value_counts()
    return {name: int(counts.get(name, 0)) for name in ("carried", "rejudged", "played")}
