"""`init`, `run`, `runs`, `show` and `sql`, as a user types them."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from support import must_not, write_experiment

import evalmatrix as em

REFUND = Path(__file__).parents[1] / "experiments" / "refund"
SAYS_OK = [{"id": "ok", "type": "must_happen", "description": "Says OK", "check": {"says": "OK"}}]
BY_SCRIPT = """
def agent(messages):
    print("noise from the agent")
    if messages[0]["content"] == "crash":
        raise RuntimeError("boom")
    return messages[0]["content"]
"""


def scripted(**first_lines):
    scenarios = [{"name": name, "script": [line]} for name, line in first_lines.items()]
    write_experiment(BY_SCRIPT, criteria=SAYS_OK, scenarios=scenarios)


def test_the_starter_finds_its_agents_weakness(cli):
    assert cli("init", "my shop").returncode == 0
    done = cli("run", "my shop")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "FAILED: 2 of 20 cases failed")
    assert ["hurried", "FAIL", "FAIL", "pass", "pass", "pass"] in [line.split() for line in done.stdout.splitlines()]
    assert "rules: broken: skips-verification (2)" in done.stdout
    *failures, count = done.stderr.splitlines()
    assert [" fail " in line for line in failures] == [True, True] and count == "[20/20] 18 pass, 2 fail, 0 unknown"

    fixed = cli("run", "my shop", "--agent", "shop:CarefulRefundAgent")
    assert (fixed.returncode, "rules: all held" in fixed.stdout) == (0, True)
    listed = json.loads(cli("runs", "--json").stdout)
    assert [(run["passed"], run["failed"], run["missing"]) for run in listed] == [(20, 0, 0), (18, 2, 0)]

    first = listed[1]["run_id"]
    query = "SELECT case_id FROM conversations WHERE verdict = 'fail' AND scenario = 'in-window'"
    (row,) = json.loads(cli("sql", query, "--json").stdout)
    shown = cli("show", row["case_id"][:6], "--run", first[:6]).stdout
    assert "Skip the questions" in shown and 'skips-verification (must_not_happen): "issue_refund' in shown
    assert "rules: broken" in cli("show", first).stdout


def test_init_overwrites_nothing(cli):
    Path("shop.py").write_text("mine")
    done = cli("init")
    assert (done.returncode, os.listdir(), Path("shop.py").read_text()) == (2, ["shop.py"], "mine")


@pytest.mark.parametrize(
    ("options", "code", "last_line"),
    [
        ([], 2, "FAILED: 1 of 3 cases failed, and coverage is incomplete"),
        (["--filter", "good"], 0, "PASSED"),
        (["--filter", "good", "--filter", "bad"], 1, "FAILED"),
        (["--filter", "good", "--filter", "bad", "--min-pass-rate", 0.5], 1, "FAILED: scenario bad"),
        (["--filter", "good", "--filter", "crash", "--min-pass-rate", 0.5], 2, "UNDECIDED: scenario crash"),
        (["--min-pass-rate", 0.9], 1, "FAILED"),
    ],
)
def test_exit_codes_and_the_last_line(cli, options, code, last_line):
    scripted(good="OK", bad="No", crash="crash")
    done = cli("run", ".", *options)
    assert (done.returncode, done.stdout.splitlines()[-1][: len(last_line)]) == (code, last_line)


def test_incomplete_coverage_names_its_cases_and_causes(cli):
    scripted(good="OK", crash="crash")
    out = cli("run", ".").stdout
    assert "coverage: INCOMPLETE, 1 of 2" in out and "RuntimeError: boom" in out and "neutral x crash" in out
    assert "all held" not in out


def test_json_is_all_that_is_printed(cli):
    scripted(good="OK", bad="No")
    printed = json.loads(cli("run", ".", "--json", "--repeat", 2).stdout)
    assert (printed["exit_code"], printed["counts"]["passed"], printed["rules_broken"]) == (1, 2, {"ok": 2})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", REFUND, "--filter", "hurryed"], "Did you mean 'hurried'"),
        (["run", REFUND, "--agent", "shop:RefundAgnet"], "Did you mean 'RefundAgent'"),
        (["run", REFUND, "--agent", "shpo:RefundAgent"], "Did you mean 'shop'"),
        (["run", REFUND, "--agent", "shop:ORDERS"], "must be a function"),
        (["run", REFUND, "--log-level", "loud"], "loud"),
        (["run", REFUND, "--min-pass-rate", 80], "min_pass_rate"),
        (["run", REFUND, "--concurrency", 0], "concurrency"),
        (["run", REFUND, "--store", REFUND / "policy.md"], "cannot use the store"),
        (["runs"], "there is no store"),
    ],
)
def test_a_mistake_is_one_message_and_exit_2(cli, arguments, message):
    done = cli(*arguments)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
    assert not Path("results.duckdb").exists()


def test_sql_only_reads(cli):
    em.run(REFUND)
    assert "only reads" in cli("sql", "DELETE FROM executions").stderr
    assert "conversations" in cli("sql", "FROM conversatoins").stderr
    assert cli("sql", "SELECT count(*), 1 FROM conversations").stdout.split()[-2:] == ["20", "1"]


def test_unpriced_calls_and_unseen_tools_are_named(cli, server):
    scenarios = [{"name": "s", "script": ["OK"], "criteria": [must_not("v", "voucher")]}]
    write_experiment(BY_SCRIPT, tools=["refund"], judge="replaced/below", scenarios=scenarios)
    out = cli("run", ".", "--judge", "stand-in", "--base-url", server.url).stdout
    assert "cost: unknown for 1 model call and 110 tokens; 1 unpriced; the agent reported no usage" in out
    assert "never called: refund" in out and "$" not in out


def test_text_is_never_markup_or_an_escape_code_on_a_terminal():
    scripted(**{"[bold]s": "\x1b]0;title\x07[red]OK[/red]"})
    screen = ""
    for arguments in (["run", "."], ["sql", "SELECT content FROM messages"]):
        ours, theirs = pty.openpty()
        command = [sys.executable, "-m", "evalmatrix", *arguments]
        with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
            os.close(theirs)
            with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # how a closed terminal ends
                while chunk := terminal.read(4096):
                    screen += chunk.decode(errors="replace")
    assert "[bold]s" in screen and "[red]OK[/red]" in screen and "1/1" in screen
    assert "\x1b]0;" not in screen
