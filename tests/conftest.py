import gc
import io
import logging
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import warm
from hypothesis import settings
from model_server import ModelServer

from evalmatrix.cli import invoke

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if {"browser", "cli_process", "warm_path"} & set(item.fixturenames):
        item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # every full collection would walk all that the frameworks have imported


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


@pytest.fixture(scope="session")
def warm_path():
    """A PATH on which `evalmatrix` and `warm-python SCRIPT` start at once. See warm.py."""
    scripts = sysconfig.get_path("scripts")
    # Python would miss an edit made in the same second as the file's last import.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1", "MPLBACKEND": "agg"}
    with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for a socket's name
        address = f"{folder}/socket"
        for name, script in {"warm-python": [], "evalmatrix": [f"{scripts}/evalmatrix"]}.items():
            command = shlex.join([sys.executable, "-S", warm.__file__, "run", address, *script])
            Path(folder, name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            Path(folder, name).chmod(0o755)
        serve = [sys.executable, warm.__file__, "serve", address]
        with subprocess.Popen(
            serve, cwd=folder, env=environment, stdout=subprocess.PIPE, start_new_session=True
        ) as process:
            assert process.stdout.readline() == b"ready\n"
            yield os.pathsep.join([folder, scripts, os.environ["PATH"]])
            os.killpg(process.pid, signal.SIGKILL)  # with any fork that hangs


@pytest.fixture
def server():
    running = ModelServer()
    yield running
    running.close()
