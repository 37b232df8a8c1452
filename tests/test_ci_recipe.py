"""The shell steps of the GitHub Actions workflow in the docs."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import yaml

DOC = Path(__file__).parents[1] / "docs" / "ci.md"
JOBS = yaml.safe_load(re.findall(r'```yaml title=".*?"\n(.*?)```', DOC.read_text("utf-8"), re.DOTALL)[0])["jobs"]


def step(job, name, **environment):
    (script,) = [step["run"] for step in JOBS[job]["steps"] if step.get("name", "").startswith(name)]
    return subprocess.run(["bash", "-e", "-c", script], env=os.environ | environment, capture_output=True, text=True)


def test_a_regression_in_the_merged_shards_fails_the_gate(cli, warm_path, monkeypatch):
    monkeypatch.setenv("PATH", warm_path)
    cli("init", ".")
    assert cli("run", ".", "--repeat", 3, "--agent", "shop:CarefulRefundAgent").returncode == 0
    assert step("gate", "Keep a passing run").returncode == 0
    os.remove("results.duckdb")
    shutil.rmtree("results.duckdb.journal", ignore_errors=True)

    for shard in JOBS["shard"]["strategy"]["matrix"]["shard"]:
        assert step("shard", "Run a shard", SHARD=str(shard)).returncode == 0
    gate = step("gate", "Merge and gate")
    assert gate.returncode == 1, gate.stderr
    assert gate.stdout.splitlines()[-1].startswith("FAILED: regressed")

    assert step("gate", "Write the job summary", GITHUB_STEP_SUMMARY="summary.md").returncode == 0
    summary = Path("summary.md").read_text("utf-8")
    assert "| 60 of 60 |" in summary
    assert "skips-verification" in summary
