import json
import subprocess
import sys
from pathlib import Path

import pytest

import evalmatrix as em
from evalmatrix.errors import InputError
from evalmatrix.files.experiment import load_experiment
from evalmatrix.spec.matrix import cells_of

OPTIONS = {"agent": "m:a", "judge": "openai/judge"}


@pytest.fixture
def load(tmp_path):
    def save_and_load(name, content, **options):
        if name.endswith(".jsonl"):
            content = "\n".join(map(json.dumps, content))
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return load_experiment(tmp_path / name, OPTIONS | options)

    return save_and_load


def pairs(experiment):
    return sorted((cell.persona.name, cell.scenario.name) for cell in cells_of(experiment))


def rules(scenario):
    return [(criterion.type, criterion.description) for criterion in scenario.criteria]


def datapoint(persona, scenario, **changes):
    criteria = [{"description": "Agent apologises", "type": "must_happen", "evaluator": None}]
    return {
        "persona": {"name": persona, "patience": 0.2, "communication_style": "terse", "emotional_arc": None},
        "scenario": {"name": scenario, "goal": "Get help", "context": None, "criteria": criteria} | changes,
        "user_system_prompt": "",
        "first_message": "",
    }


def arksim(*assertions):
    scenario = {"scenario_id": "s", "user_id": "u1", "goal": "Cancel", "agent_context": "A shop", "user_profile": "Ann"}
    scenario |= {"knowledge": [{"content": "The code is 12"}], "assertions": assertions}
    return {"schema_version": "v1", "scenarios": [scenario]}


def test_a_folder_of_vision_agents_toml_files(load, tmp_path, caplog):
    load("book.toml", 'scenario = "Book a table"\ncriteria = ["The agent never guesses"]')
    load("late.toml", 'name = "Late"\nscenario = "Ask"\ncriteria = ["Kind"]\nmax_turns = 3\nvariations = 2')
    experiment = load_experiment(tmp_path, OPTIONS)
    book, late = map(experiment.complete, experiment.scenarios)
    assert (book.name, book.goal, book.max_turns, book.variations) == ("book", "Book a table", 12, 1)
    assert rules(book) == [("must_hold", "The agent never guesses")]
    assert (late.name, late.max_turns, late.variations) == ("Late", 3, 2)
    assert experiment.user_model.name == experiment.judge_model.name == "openai/judge"
    assert load_experiment(tmp_path, OPTIONS | {"user": "openai/user"}).user_model.name == "openai/user"
    assert not caplog.text


def test_vision_agents_yaml_names_what_it_cannot_honour(load, caplog):
    text = "name: trip\ngoal: Pack\nsuccess: [advice_given]\npersona: {chatty: true}\ncontext: {zip: 01067}\n"
    experiment = load("a.yaml", text + "constraints: [Be brief]\nrepeat: 3\nmode: audio\njudge_target: x\nnoise: loud")
    [scenario] = experiment.scenarios
    assert (pairs(experiment), experiment.repeat) == ([("chatty", "trip")], 3)
    assert "zip: 01067" in scenario.context and "Be brief" in scenario.context
    assert rules(scenario) == [("must_hold", "advice_given")]
    assert all(name in caplog.text for name in ("`mode`", "`judge_target`", "'noise'"))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda point: point | {"id": "dp"},
        lambda point: {"inputs": point | {"category": "c"}, "expected_output": None},
        lambda point: {"inputs": point | {key: json.dumps(point[key]) for key in ("persona", "scenario")}},
    ],
)
def test_each_evaluatorq_line_is_one_cell(load, wrap, caplog):
    points = [datapoint("ann", "a"), datapoint("bob", "a"), datapoint("bob", "b"), datapoint("ann", "a", goal="Other")]
    experiment = load("d.jsonl", map(wrap, [*points, points[2]]))
    assert pairs(experiment) == [("ann", "a"), ("ann", "a (2)"), ("bob", "a"), ("bob", "b"), ("bob", "b (2)")]
    assert experiment.personas[0].patience == 0.2
    assert rules(experiment.scenarios[0]) == [("must_happen", "Agent apologises")]
    assert not caplog.text


def test_evaluatorq_fields_keep_their_meaning(load, caplog):
    criteria = [{"description": "Agent does not swear", "type": "must_happen", "evaluator": "toxicity"}]
    point = datapoint("ann", "a", criteria=criteria, is_edge_case=True, input_format="with_url")
    flat = {"inputs": {"persona_name": "bob", "scenario_name": "b", "goal": "Flat"}}
    scenario, older = load("d.jsonl", [point | {"first_message": "Hi"}, flat]).scenarios
    assert rules(scenario) == [("must_happen", "Agent does not swear")]
    assert (scenario.tags, scenario.first_message, "links" in scenario.context) == (["edge_case"], "Hi", True)
    assert (older.goal, older.personas) == ("Flat", ["bob"])
    assert "scenario.criteria.evaluator" in caplog.text
    with pytest.raises(InputError, match=r"d.jsonl, line 2: scenario: `goal` is missing"):
        load("d.jsonl", [point, datapoint("ann", "b", goal=None)])


def test_deepeval_goldens(load, caplog):
    turns = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Yes?"},
        {"role": "user", "content": "A7"},
    ]
    full = {"scenario": "Return it", "expectedOutcome": "A label is sent", "user_description": "Cross", "turns": turns}
    full |= {"context": ["90 days"], "expectations": {"must": [], "must_not": ["Blame the user"], "model": None}}
    experiment = load("g.json", [full, {"scenario": "Chat", "name": "chat", "turns": None, "comments": "x"}])
    scenario, bare = experiment.scenarios
    assert pairs(experiment) == [("neutral", "chat"), ("user", "g-1")]
    assert (scenario.goal, scenario.first_message, scenario.ground_truth) == ("Return it", "Hi", "90 days")
    assert "A7" in scenario.context and "label" not in scenario.context
    assert [kind for kind, _ in rules(scenario)] == ["must_hold", "must_not_happen"]
    assert bare.needs_goal
    assert len(caplog.records) == 1 and "`turns`" in caplog.text


def test_deepeval_single_turn_goldens_and_csv(load):
    [scenario] = load("g.csv", "input,expected_output,context\n2+2?,4,a|b").scenarios
    assert (scenario.script, scenario.ground_truth) == (["2+2?"], "a\nb")
    assert scenario.criteria[0].description.endswith(": 4")


@pytest.mark.parametrize(
    ("mode", "holds"),
    [
        ("strict", ["ab"]),
        ("unordered", ["ab", "ba"]),
        ("contains", ["ab", "ba", "abc", "aab"]),
        ("within", ["", "a", "ab", "ba", "aab"]),
    ],
)
def test_arksim_match_modes(load, mode, holds):
    experiment = load(
        "s.json", arksim({"type": "tool_calls", "match_mode": mode, "expected": [{"name": "a"}, {"name": "b"}]})
    )
    [scenario] = experiment.scenarios
    assert scenario.control and "The code is 12" in scenario.context
    assert (experiment.tools, experiment.personas[0].background) == (["a", "b"], "Ann")
    for names in ("", "a", "ab", "ba", "abc", "aab", "ac"):
        transcript = [{"role": "assistant", "tool_calls": [{"name": name}]} for name in names]
        assert scenario.criteria[0].check.python(transcript) == (names in holds), names


@pytest.mark.parametrize(("mode", "holds"), [("ignore", [1, 1, 1]), ("partial", [1, 1, 0]), ("exact", [1, 0, 0])])
def test_arksim_argument_modes(load, mode, holds):
    expected = [{"name": "a", "arguments": {"n": [1]}, "arg_match_mode": mode}]
    check = load("s.json", arksim({"type": "tool_calls", "expected": expected})).scenarios[0].criteria[0].check.python
    calls = [{"name": "a", "arguments": arguments} for arguments in ({"n": [1]}, {"n": [1], "m": 2}, {"n": [2]})]
    assert [check([{"role": "assistant", "tool_calls": [call]}]) for call in calls] == holds


@pytest.mark.parametrize(
    ("mode", "holds"), [("strict", False), ("unordered", False), ("contains", False), ("within", True)]
)
def test_an_expected_call_that_failed_is_not_counted(load, mode, holds):
    experiment = load("s.json", arksim({"type": "tool_calls", "match_mode": mode, "expected": [{"name": "a"}]}))
    result = {"role": "tool", "content": "boom", "is_error": True}
    transcript = [{"role": "assistant", "tool_calls": [{"name": "a"}]}, result]
    assert experiment.scenarios[0].criteria[0].check.python(transcript) is holds


def test_an_unknown_assertion_is_refused(load):
    with pytest.raises(InputError, match=r"assertions\[0\].type: 'latency' is not a choice"):
        load("s.json", arksim({"type": "latency", "expected": []}))


def test_imported_scenarios_keep_their_users_inside_an_experiment(load):
    load("s.json", arksim())
    experiment = load("e.yaml", "model: m/1\npersonas: [{name: u1}]\nscenarios: [s.json, {name: s, goal: g}]")
    assert pairs(experiment) == [("u1", "s"), ("u1 (2)", "s (2)")]


def test_our_own_scenario_files_run_alone_too(load, tmp_path):
    assert pairs(load("s.csv", "scenario,goal\na,Get help")) == [("neutral", "a")]
    with pytest.raises(InputError, match="name --agent and --judge"):
        load_experiment(tmp_path / "s.csv")


@pytest.mark.slow
def test_the_command_runs_a_folder_of_files_with_an_agent_from_the_working_folder(load, tmp_path, server):
    (tmp_path / "evals/cases").mkdir(parents=True)
    load("evals/cases/kind.toml", 'scenario = "Ask"\ncriteria = ["Says «Gladly»"]\nmax_turns = 1')
    load("evals/cases/ark.json", arksim({"type": "tool_calls", "expected": [{"name": "cancel"}]}))
    Path("bot.py").write_text("def reply(messages):\n    return 'Gladly'")
    command = [Path(sys.executable).with_name("evalmatrix"), "run", "evals/cases", "--agent", "bot:reply"]
    options = ["--judge", "stand-in", "--base-url", server.url, "--max-turns", "1"]
    done = subprocess.run([*command, *options], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    criteria = em.load("results.duckdb").criteria
    assert dict(zip(criteria.criterion_id, criteria.status, strict=True)) == {"says-gladly": "met", "tools": "broken"}
