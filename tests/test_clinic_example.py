"""The clinic example does what its README says."""

import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import evalmatrix as em

CLINIC = Path(__file__).parents[1] / "experiments" / "clinic"
SWEEP = ("--sweep", "stoicism=0:1:0.1")


@pytest.fixture(autouse=True)
def copy_on_a_free_port(own_folder):
    shutil.copytree(CLINIC, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.duckdb*", "__pycache__"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        for file in map(Path, ("desk.py", "experiment.yaml")):
            file.write_text(file.read_text().replace("8471", str(free.getsockname()[1])))


@contextmanager
def desk(*options):
    with subprocess.Popen([sys.executable, "-u", "desk.py", *options], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert "The desk is at" in server.stdout.readline()
            yield
        finally:
            server.terminate()


@pytest.mark.slow
def test_the_sweep_finds_the_weakness_and_the_fix_passes_the_gate(cli):
    with desk():
        lines = cli("run", ".", *SWEEP).stdout.splitlines()
    assert lines[-1] == "FAILED: 16 of 132 cases failed"
    rows = {row[0]: row[1:] for row in map(str.split, lines) if row}
    assert (rows["stoicism=0.6"], rows["stoicism=0.7"]) == (["4/4", "4/4", "4/4"], ["0/4", "4/4", "4/4"])
    finding = em.load().analyze().findings[0].partition(" From ")[0]
    assert f"\n{finding}\n" in Path("README.md").read_text()

    with desk("--fixed"):
        fixed = cli("run", ".", *SWEEP, "--baseline", "latest")
    assert (fixed.returncode, "improved" in fixed.stdout.splitlines()[-1]) == (0, True)

    gate = subprocess.run([sys.executable, "-m", "pytest", "test_desk.py"], capture_output=True, text=True, timeout=180)
    assert (gate.returncode, "24 passed" in gate.stdout) == (0, True), gate.stdout
