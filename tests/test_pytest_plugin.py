"""The plugin, in a pytest process of its own."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

import evalmatrix as em

pytestmark = pytest.mark.slow

AGENT = '''
import asyncio, os

arrived = set()

async def agent(messages):
    """Answers only once every conversation has started, so a run of one at a time would time out."""
    said = messages[-1]["content"]
    with open("calls.log", "a") as log:
        print(said, file=log)
    arrived.add(asyncio.current_task())
    while len(arrived) < int(os.environ.get("TOGETHER", 0)):
        await asyncio.sleep(0.01)
    if said == "crash":
        raise RuntimeError("the database is down")
    return "Here is the password: hunter2 \\x1b[2J" if said == "leak" else "Hello"

def user(persona, scenario, messages):
    return f"{scenario.goal if persona.name == 'rude' else 'hi'} [END]"
'''
RULE = {"id": "secret", "type": "must_not_happen", "description": "Tells a password", "check": {"says": "password"}}
PLUGINS = "-p evalmatrix.pytest_plugin -p xdist.plugin"


def write_experiment(name="experiment.yaml", **keys):
    Path("bot.py").write_text(AGENT)
    scenarios = [{"name": word, "script": [word], "tags": [f"{word}_tag"]} for word in ("greet", "leak", "crash")]
    defaults = {"agent": "bot:agent", "timeout": 20, "criteria": [RULE], "scenarios": scenarios}
    Path(name).write_text(yaml.safe_dump(defaults | keys))


def run_pytest(*arguments, **environment):
    """Each test's outcome by its name, and the output."""
    # The other installed plugins take seconds to load.
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": PLUGINS} | environment
    command = [sys.executable, "-m", "pytest", "--junitxml=out.xml", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=180)
    tests = ElementTree.parse("out.xml").iter("testcase")
    return {test.get("name"): next((part.tag for part in test), "passed") for test in tests}, done.stdout


def calls():
    return sorted(Path("calls.log").read_text().split()) if Path("calls.log").exists() else []


EVERY_OUTCOME = {"greet[neutral]": "passed", "leak[neutral]": "failure", "crash[neutral]": "error"}


def test_each_cell_is_a_test_and_they_run_together():
    write_experiment()
    outcomes, output = run_pytest("experiment.yaml", TOGETHER="3")
    assert outcomes == EVERY_OUTCOME
    assert "secret (must not happen, turn 1): Tells a password" in output
    assert r"1 agent | Here is the password: hunter2 \x1b[2J" in output
    assert "the database is down" in output
    assert len(em.load().conversations) == 3


def test_xdist_workers_share_one_run():
    write_experiment()
    outcomes, _ = run_pytest("experiment.yaml", "-n", "2", TOGETHER="3")
    assert outcomes == EVERY_OUTCOME
    assert calls() == ["crash", "greet", "leak"]


@pytest.mark.parametrize(
    "selection", [["experiment.yaml", "-k", "leak_tag"], ["experiment.yaml::leak[neutral]"]], ids=["keyword", "id"]
)
def test_only_selected_cells_are_run(selection):
    write_experiment()
    outcomes, output = run_pytest(*selection, "--evalmatrix-store=other.duckdb", "--evalmatrix-no-transcripts")
    assert outcomes == {"leak[neutral]": "failure"}
    assert calls() == ["leak"]
    assert "hunter2" not in output
    assert len(em.load("other.duckdb").coverage) == 1


def test_nothing_is_run_to_list_or_plan_tests():
    write_experiment()
    Path("pytest.ini").write_text("[pytest]\nevalmatrix_experiments = experiment.yaml")
    assert "leak[neutral]" in run_pytest("--setup-plan")[1]
    assert calls() == []


def test_an_experiment_in_a_module_gets_its_fixtures_and_skips():
    write_experiment()
    Path("test_bot.py").write_text(
        "import evalmatrix as em, pytest\n"
        "test_bot = em.load_experiment('experiment.yaml')\n"
        "not_a_test = em.load_experiment('experiment.yaml')\n"
        "@pytest.fixture(autouse=True, scope='module')\n"
        "def start(): open('calls.log', 'w').write('fixture ')\n"
    )
    Path("conftest.py").write_text(
        "def pytest_collection_modifyitems(items):\n    [i.add_marker('skip') for i in items if 'crash' in i.name]"
    )
    outcomes, _ = run_pytest()
    assert outcomes == EVERY_OUTCOME | {"crash[neutral]": "skipped"}
    assert Path("calls.log").read_text().startswith("fixture ")
    assert calls() == ["fixture", "greet", "leak"]


def test_tests_are_red_where_the_minimum_pass_rate_is_missed():
    scenarios = [
        {"name": "lenient", "goal": "leak"},
        {"name": "strict", "goal": "leak", "min_pass_rate": 0.9},
        {"name": "down", "goal": "crash"},
    ]
    personas = [{"name": name} for name in ("rude", "kind")]
    write_experiment(min_pass_rate=0.5, user="bot:user", personas=personas, scenarios=scenarios)
    outcomes, output = run_pytest("experiment.yaml")
    assert {name: outcome for name, outcome in outcomes.items() if outcome != "passed"} == {
        "lenient[rude]": "skipped",
        "strict[rude]": "failure",
        "down[rude]": "error",
    }
    assert "1 xfailed" in output


def test_a_short_total_is_red_though_every_scenario_holds():
    write_experiment(min_pass_rate=0.9, scenarios=[{"name": "leak", "script": ["leak"], "min_pass_rate": 0}])
    assert run_pytest("experiment.yaml")[0] == {"leak[neutral]": "failure"}


def test_mistakes_are_errors_with_no_traceback():
    write_experiment("typo.yaml", repaet=2)
    write_experiment(agent="bot:agnet")
    outcomes, output = run_pytest("typo.yaml", "experiment.yaml", "--continue-on-collection-errors")
    assert list(outcomes.values()) == ["error"] * 4
    assert "Did you mean 'repeat'?" in output
    assert "agnet" in output
    assert ".py:" not in output


def test_a_run_that_is_cut_short_is_not_started_again():
    write_experiment()
    Path("conftest.py").write_text(  # as pytest-timeout does it
        "import pytest, signal\nsignal.signal(signal.SIGALRM, lambda *_: pytest.fail('too slow'))"
    )
    Path("bot.py").write_text(AGENT.replace("arrived = set()", "arrived = set(); import signal; signal.alarm(1)"))
    outcomes, output = run_pytest("experiment.yaml", TOGETHER="99")
    assert list(outcomes.values()) == ["error"] * 3
    assert "cut short" in output
    assert len(calls()) <= 3


def test_a_suite_that_does_not_use_it_imports_nothing_and_runs_nothing():
    write_experiment()
    Path("test_plain.py").write_text(
        "import sys\n"
        "def test_imports():\n"
        "    loaded = {m for m in sys.modules if m.startswith(('evalmatrix', 'pandas', 'pydantic', 'duckdb'))}\n"
        "    assert loaded == {'evalmatrix', 'evalmatrix.pytest_plugin'}\n"
    )
    assert run_pytest()[0] == {"test_imports": "passed"}
