import io
import logging
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout

import pytest
from hypothesis import settings
from model_server import ModelServer

from evalmatrix.cli import invoke

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, with none of the developer's keys or endpoints."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "_API_BASE")):
            monkeypatch.delenv(name)


@pytest.fixture
def cli():
    """Runs the real command in this process, which saves a second of imports each time."""

    def run(*arguments, input=""):
        arguments, out, err = list(map(str, arguments)), io.StringIO(), io.StringIO()
        logger = logging.getLogger("evalmatrix")
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
            patch.setattr(sys, "stdin", io.StringIO(input))
            for setting in ("handlers", "propagate"):  # the command sets these for good
                patch.setattr(logger, setting, getattr(logger, setting))
            code = invoke(arguments)
        logger.setLevel(logging.NOTSET)
        return subprocess.CompletedProcess(arguments, code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture
def cli_process():
    """Runs the command in a process of its own, where imports, signals or exit matter."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "evalmatrix", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, **{"timeout": 180, **options})

    return run


@pytest.fixture
def server():
    running = ModelServer()
    yield running
    running.close()
