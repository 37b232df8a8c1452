"""What starting the program imports. `make lint` checks the layers, and that there is no cycle."""

import os

HEAVY = {"aiohttp", "duckdb", "litellm", "matplotlib", "numpy", "pandas", "pydantic", "scipy"}


def test_help_imports_no_heavy_package(cli_process):
    done = cli_process("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert (done.returncode, "typer" in imported) == (0, True)
    assert not imported & HEAVY
