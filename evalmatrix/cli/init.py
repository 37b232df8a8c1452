"""`init` and `schema`: starting an experiment."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from evalmatrix.cli.common import app, print_json


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write it.")] = Path()) -> None:
    """Write a working experiment to start from. It needs no key."""
    from evalmatrix.files.starter import write_starter

    for file in write_starter(folder):
        print(f"wrote {file}")
    print(f"\nRun it with: evalmatrix run {shlex.quote(str(folder))}")


@app.command()
def schema() -> None:
    """Print the JSON Schema of an experiment file, for editors."""
    from evalmatrix.files.experiment import json_schema

    print_json(json_schema())
