"""`analyze` and `compare`."""

from typing import Annotated

import typer

from evalmatrix.cli.common import STORE, JsonOption, RunArgument, StoreOption, app, print_json

_SIDE = "A run id, a unique prefix of one, 'latest', or another store file"


@app.command()
def analyze(
    run: RunArgument = "latest",
    by: Annotated[
        list[str] | None,
        typer.Option(help="Group rates by agent, persona, base_persona, scenario, tag or a trait. Can be repeated."),
    ] = None,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
) -> None:
    """Rates with intervals, what each swept trait does, and what the run did not test."""
    from evalmatrix.render.analysis import print_analysis
    from evalmatrix.render.console import new_console
    from evalmatrix.render.results import Results

    analysis = Results(store, run).analyze([name.strip() for names in by or [] for name in names.split(",")])
    if as_json:
        print_json(analysis.to_dict())
    else:
        print_analysis(new_console(), analysis)


@app.command()
def compare(
    base: Annotated[str, typer.Argument(metavar="BASE", help=f"{_SIDE}.")] = "latest",
    new: Annotated[str | None, typer.Argument(metavar="[NEW]", help="Likewise. The latest run by default.")] = None,
    agents: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="BASE_AGENT NEW_AGENT", help="Compare two agents, of the one run unless NEW is given."),
    ] = None,
    margin: Annotated[float, typer.Option(help="Equivalent needs the interval within this of zero.")] = 0.05,
    allow_inconclusive: Annotated[
        bool, typer.Option("--allow-inconclusive", help="Exit 0 on too little data, if every case has a verdict.")
    ] = False,
    store: StoreOption = STORE,
    as_json: JsonOption = False,
) -> None:
    """Tell whether NEW regressed from BASE. Exits 1 if it did, and 2 if the data cannot tell."""
    from evalmatrix.render.comparison import print_comparison
    from evalmatrix.render.console import new_console
    from evalmatrix.render.results import load_baseline
    from evalmatrix.render.sections import one_line

    other = None if agents and new is None else load_baseline(new or "latest", store)
    comparison = load_baseline(base, store).compare(other, agents=agents, margin=margin)
    gate = comparison.gate(allow_inconclusive)
    if as_json:
        print_json(comparison.to_dict())
    else:
        print_comparison(console := new_console(), comparison)
        console.print(one_line(gate.reason), soft_wrap=True)
    raise typer.Exit(gate.exit_code)
