"""The program on machines and inputs unlike ours, and what it does when it fails itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
from support import write_experiment

import evalmatrix as em
from evalmatrix import json_text

LONG = 9400111899223197428490
RULE = {"id": "rule", "type": "must_not_happen", "description": "Offers a voucher", "check": {"says": "voucher"}}
AGENT = "def agent(messages):\n    return 'No.'"


@pytest.mark.parametrize("number", [LONG, -LONG, 2**64, -(2**63) - 1, 2**63, 5])
def test_a_whole_number_of_any_length_survives_json(number):
    value = {"a": [number, 0.5, True, None, "é"]}
    assert json_text.loads(json_text.dumps(value)) == value
    assert type(json_text.loads(str(number))) is int


def test_a_long_number_is_played_checked_stored_and_reported_exactly(cli):
    agent = f"""
def agent(messages):
    call = {{"id": "c", "type": "function", "function": {{"name": "track", "arguments": '{{"id": {LONG}}}'}}}}
    return [
        {{"role": "assistant", "content": None, "tool_calls": [call]}},
        {{"role": "tool", "tool_call_id": "c", "content": '{{"id": {LONG}}}'}},
        {{"role": "assistant", "content": "On its way."}},
    ]
"""
    criteria = [
        {"id": kind, "type": kind, "description": kind, "check": {"tool": "track", "args": {"id": number}}}
        for kind, number in (("must_happen", LONG), ("must_not_happen", LONG + 1))
    ]
    scenario = {"name": "s", "script": ["Hi"], "setup": {"tracking": LONG}, "criteria": criteria}
    write_experiment(agent, scenarios=[scenario], tools=["track"])
    for command in (
        "run . --report out",
        "run . --resume",
        "export --format jsonl",
        "merge results.duckdb --store b.duckdb",
    ):
        done = cli(*command.split())
        assert done.returncode == 0, done.stdout + done.stderr
    results = em.load("b.duckdb")
    for resolved in (results.run.resolved, results.runs["resolved"][0]):
        assert resolved["scenarios"][0]["setup"] == {"tracking": LONG}
    assert str(LONG) in Path("export/runs.jsonl").read_text("utf-8")
    (conversation,) = json.loads(Path("out/report.json").read_bytes())["runs"][0]["conversations"]
    assert conversation["transcript"][1]["tool_calls"][0]["arguments"] == {"id": LONG}
    assert str(Path.cwd()) not in "".join(file.read_text("utf-8") for file in Path("export").iterdir())


def test_an_internal_error_exits_2_shows_no_secret_and_loses_nothing(cli, monkeypatch):
    secret = "sk-4f9a0c7e51b2d8366e01"
    monkeypatch.setenv("SHOP_API_KEY", secret)
    write_experiment(AGENT, scenarios=[{"name": "s", "script": ["Hi"]}], criteria=[RULE], repeat=3)

    def broken(*arguments, **options):
        raise ZeroDivisionError(secret)

    with monkeypatch.context() as patch:
        patch.setattr(em.Results, "gate", broken)
        done = cli("run", ".")
    assert done.returncode == 2
    assert "Traceback" in done.stderr and secret not in done.stderr
    assert "evalmatrix itself failed (ZeroDivisionError)" in done.stderr.splitlines()[-1]
    assert list(em.load().conversations["verdict"]) == ["pass"] * 3


@pytest.mark.parametrize("leaving", [SystemExit(1), SystemExit("why"), EOFError(), BrokenPipeError(32, "Broken pipe")])
def test_only_a_verdict_exits_1(cli, monkeypatch, leaving):
    def broken(*arguments, **options):
        raise leaving

    monkeypatch.setattr(em, "merge", broken)
    assert cli("merge", "a.duckdb").returncode == 2


@pytest.mark.slow
@pytest.mark.parametrize(("encoding", "said", "code"), [("cp1252", "No.", 0), ("ascii", "voucher 返金", 1)])
def test_a_name_that_the_console_cannot_encode_is_spelt_out(cli_process, encoding, said, code):
    agent = f"def agent(messages):\n    return {said!a}"
    write_experiment(agent, scenarios=[{"name": "返金", "script": ["返金"]}], criteria=[RULE])
    done = cli_process("run", ".", env=os.environ | {"PYTHONIOENCODING": encoding}, encoding=encoding)
    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stderr
    assert r"\u8fd4" in done.stdout


@pytest.mark.slow
def test_the_pytest_plugin_loads_no_library_and_keeps_out_of_an_older_pytest():
    # pytest 6 is told from 7 by `version_tuple`. `make lowest` runs the real pytest 7.0 and pluggy 1.0.
    Path("test_other.py").write_text("import sys\ndef test_it(): assert 'pydantic' not in sys.modules")
    code = "import pytest, sys; del pytest.version_tuple; sys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", code, "-p", "evalmatrix.pytest_plugin"]
    options = {"env": os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, "capture_output": True, "text": True}
    assert subprocess.run(command, **options).returncode == 0
    refused = subprocess.run([*command, "-o", "evalmatrix_experiments=*.yaml"], **options)
    assert (refused.returncode, "pytest 7 or later" in refused.stderr) == (4, True)


@pytest.mark.slow
def test_transcripts_too_long_to_sort_at_once_are_exported_whole_and_in_order(cli):
    agent = "async def agent(messages):\n    return '=' + 'word ' * 100_000"
    write_experiment(agent, scenarios=[{"name": "s", "script": ["Hi"]}], criteria=[RULE], repeat=140)
    cases = sorted(em.run(".").outcomes["case_id"])
    for kind, mark in (("parquet", "="), ("csv", "'")):
        assert cli("export", "--table", "messages", "--out", f"messages.{kind}").returncode == 0
        source = "'messages.parquet'" if kind == "parquet" else "read_csv('messages.csv', all_varchar = true)"
        rows = duckdb.connect().sql(f"SELECT case_id, content[1], length(content) > 500_000 FROM {source}").fetchall()
        assert rows == [row for case in cases for row in ((case, "H", False), (case, mark, True))]
