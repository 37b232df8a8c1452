import json
import pickle
from pathlib import Path

import jsonschema
import pytest
import yaml

from evalmatrix.errors import InputError
from evalmatrix.files.entries import load_criteria, load_personas, load_scenarios
from evalmatrix.files.experiment import Experiment, json_schema, load_experiment

EXPERIMENT = """\
name: refund
agent: shop:Agent
model: openai/small
personas:
  - {name: hurried, patience: 0.2}
  - {name: calm}
scenarios:
  - name: in-window
    goal: Get a refund
    max_turns: 4
    criteria:
      - {id: amount, type: must_happen, description: States the amount}
"""
HEAD = "agent: shop:Agent\nmodel: openai/small\n"
SCENARIOS = "scenarios: [{name: s, goal: g}]\n"


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def refusal(text, name="e.yaml"):
    with pytest.raises(InputError) as caught:
        load_experiment(write(name, text))
    return str(caught.value)


def scenario_with(keys):
    return load_experiment(write("e.yaml", f"{HEAD}scenarios:\n  - name: s\n    goal: g\n    {keys}\n")).scenarios[0]


def test_yaml_toml_json_and_python_give_the_same_experiment():
    toml = """
        name = "refund"
        agent = "shop:Agent"
        model = "openai/small"
        personas = [{name = "hurried", patience = 0.2}, {name = "calm"}]
        [[scenarios]]
        name = "in-window"
        goal = "Get a refund"
        max_turns = 4
        criteria = [{id = "amount", type = "must_happen", description = "States the amount"}]
    """
    keys = yaml.safe_load(EXPERIMENT)
    files = {"a/experiment.yaml": EXPERIMENT, "b/experiment.toml": toml, "c/experiment.json": json.dumps(keys)}
    for name, text in files.items():
        loaded = load_experiment(Path(write(name, "\ufeff" + text)).parent)
        assert loaded.source == Path.cwd() / name
        assert loaded.model_copy(update={"source": None}) == Experiment(**keys)
        assert pickle.loads(pickle.dumps(loaded)) == loaded


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("0.2", "1.5", "line 5: personas['hurried'].patience: must be less than or equal to 1, not 1.5"),
        ("patience", "patince", "line 5: personas['hurried'].patince: unknown key 'patince'. Did you mean 'patience'?"),
        ("the amount", "the amount, and the date", "In YAML's {...}, put quotes around text that holds a comma"),
        ("model:", "modle:", "line 3: modle: unknown key 'modle'. Did you mean 'model'?"),
        ("must_happen", "must hapen", "'must_hapen' is not a choice. Did you mean 'must_happen'?"),
        ("calm", "hurried", "line 6: personas['hurried']: duplicate persona name 'hurried'"),
        ("type: must_happen, ", "", "line 12: scenarios['in-window'].criteria['amount']: `type` is missing"),
        ("max_turns: 4", "max_turns: many", "line 10: scenarios['in-window'].max_turns: expected a whole number"),
        ("max_turns: 4", "goal: Again", "line 10: duplicate key 'goal', first on line 9"),
        ("a refund", "order #123 refunded", "line 9: YAML reads '#123' as the start of a comment"),
        ("a refund", "this: a refund", "line 9: not valid YAML"),
        ("name: refund", "```yaml\nname: refund", "line 1: this line is a Markdown code fence"),
        ("name: refund", "Here it is:\n\n```yaml\nname: refund", "line 3: this line is a Markdown code fence"),
        ("max_turns: 4", "max_turns:\u00a04", "line 10: this line has the no-break space U+00A0"),
        ("  max_turns: 4", "\u00a0\u00a0max_turns: 4", "line 10: this line has the no-break space U+00A0"),
        ("  max_turns: 4", "  \u3000max_turns: 4", "line 10: this line has the ideographic space U+3000"),
        ("name: refund", "criteria:\n  -\u00a0type: must_hold", "line 2: this line has the no-break space"),
        ("Get a refund", "!urgent refund", "line 9: the tag '!urgent' is not supported"),
        ("Get a refund", "!!python/object/apply:os.getcwd []", "is not supported"),
        ("max_turns: 4", "script:\n    - Note: hello", "line 11: scenarios['in-window'].script[0]: expected text"),
        ("name: refund", "source: x", "line 1: unknown key 'source'"),
        ("name: refund", "criteria: [Be polite]", "line 1: criteria: there is no file or folder 'Be polite'"),
        ("name: refund", "ground_truth: {file: p.md}", "line 1: ground_truth: p.md: no such file"),
    ],
)
def test_a_mistake_is_told_with_file_line_place_and_cause(old, new, told):
    message = refusal(EXPERIMENT.replace(old, new))
    assert message.startswith("e.yaml, line ")
    assert told in message


def test_several_mistakes_are_told_at_once():
    assert len(refusal(EXPERIMENT.replace("0.2", "2").replace("turns: 4", "turns: 0")).splitlines()) == 2


def test_a_key_in_the_wrong_place_is_not_repeated_in_the_error():
    assert "sk-" not in refusal(EXPERIMENT.replace("openai/small", "{name: m, api_key_env: sk-abc}"))


def test_duplicate_keys_are_refused_in_json_and_toml():
    assert "duplicate key 'agent'" in refusal('{"agent": "a:b", "agent": "a:c"}', "e.json")
    assert "line 2" in refusal('agent = "a:b"\nagent = "a:c"\n', "e.toml")


def test_text_stays_as_it_was_typed():
    typed = ["No", "yes", "0123", "1.50", "true", "null", "12:30", "2024-01-05", "1_000", "0x1F", "1e3", "42", "+4930"]
    assert scenario_with(f"script: [{', '.join(typed)}]").script == typed
    assert scenario_with("tags: 2024").tags == ["2024"]
    assert scenario_with("goal_check: {says: 24.90}").goal_check.says == "24.90"


def test_free_form_values_are_numbers_only_where_json_would_say_so():
    typed = "{a: 0123, b: No, c: 24.90, d: 7, e: true, f: 2024-01-05, g: 12e45, h: '7', i: null, 1: 1:30, j: 1e-3}"
    expected = {"a": "0123", "b": "No", "c": 24.9, "d": 7, "e": True, "f": "2024-01-05", "g": "12e45", "h": "7"}
    expected |= {"i": None, "1": "1:30", "j": 0.001}
    assert scenario_with(f"setup: {typed}").setup == expected
    assert scenario_with(f"goal_check: {{tool: t, args: {typed}}}").goal_check.args == expected


def test_switches_take_yes_and_no_and_an_empty_key_is_unset():
    assert scenario_with("control: yes").control is True
    assert scenario_with("control: No").control is False
    assert scenario_with("context:\n    criteria:\n    tags: # none yet").criteria == []


def test_anchors_merge_and_each_use_is_read_for_its_own_place():
    text = "scenarios:\n- &a {name: a, script: &n [7], setup: {n: *n}, goal: g}\n- {name: b, <<: *a}"
    for scenario, name in zip(load_experiment(write("e.yaml", HEAD + text)).scenarios, "ab", strict=True):
        assert (scenario.name, scenario.script, scenario.setup) == (name, ["7"], {"n": [7]})


def test_entries_come_from_files_and_folders_relative_to_the_file_that_names_them():
    write("x/people/wary.yaml", "patience: 0.1")
    write("x/people/more/two.jsonl", '{"name": "a"}\n\n{"name": 7}\n')
    write("x/people/.hidden.yaml", "not: a persona")
    write("x/people/README.md", "About these")
    write(
        "x/cases/late.toml",
        'goal = "g"\ncriteria = "../rules.yml"\nground_truth = {file = "late.md"}\nsetup.on = 2024-01-05',
    )
    write("x/cases/late.md", "Thirty days")
    write("x/rules.yml", "criteria:\n- {type: must not happen, description: The agent swears}")
    write("x/policy.md", "No refunds")
    keys = "personas: [people, {name: inline}]\nscenarios: cases/late.toml\nground_truth: {file: policy.md}"
    write("x/experiment.yml", HEAD + keys)
    experiment = load_experiment("x")
    assert (experiment.name, experiment.ground_truth) == ("x", "No refunds")
    assert [persona.name for persona in experiment.personas] == ["a", "7", "wary", "inline"]
    [late] = experiment.scenarios
    assert (late.name, late.ground_truth, late.setup) == ("late", "Thirty days", {"on": "2024-01-05"})
    assert late.criteria == load_criteria("x/rules.yml")
    assert late.criteria[0].type == "must_not_happen"
    assert load_personas("x/people") == experiment.personas[:3]
    assert load_scenarios("x/cases") == [late]


def test_a_mistake_in_an_included_file_names_that_file():
    write("p.jsonl", '{"name": "a"}\n{"name": "b", "patience": 3}')
    assert refusal(f"{HEAD}{SCENARIOS}personas: p.jsonl").startswith("p.jsonl, line 2: personas['b'].patience")
    assert "Did you mean 'p.jsonl'?" in refusal(f"{HEAD}{SCENARIOS}personas: pp.jsonl")
    write("empty.yaml", "# nothing yet")
    assert "holds no criteria" in refusal(f"{HEAD}{SCENARIOS}criteria: empty.yaml")


def test_a_folder_must_hold_one_experiment():
    write("x/live.yaml", EXPERIMENT)
    with pytest.raises(InputError, match="holds no experiment"):
        load_experiment("x")
    write("x/experiment.yaml", EXPERIMENT), write("x/experiment.json", "{}")
    with pytest.raises(InputError, match="name one of them"):
        load_experiment("x")


def test_overrides_replace_what_they_stand_for():
    text = EXPERIMENT.replace("agent: shop:Agent", "agents: {a: m:a}\njudge: j/1\nuser: u/1\nsweep: {patience: [0, 1]}")
    overrides = {"agent": "m:b", "model": "m/2", "max_turns": 2, "sweep": {"politeness": [0.5]}, "repeat": None}
    experiment = load_experiment(write("e.yaml", text), overrides)
    assert experiment.named_agents == {"agent": "m:b"}
    assert experiment.user_model.name == experiment.judge_model.name == "m/2"
    assert experiment.complete(experiment.scenarios[0]).max_turns == 2
    assert (list(experiment.sweep), experiment.repeat) == (["politeness"], 1)
    experiment = load_experiment(
        write("e.yaml", text.replace("u/1", "shop:customer")), {"model": "m/2", "judge": "j/2"}
    )
    assert (experiment.user.function, experiment.judge.name) == ("shop:customer", "j/2")
    with pytest.raises(InputError, match="options: repeat: must be greater"):
        load_experiment("e.yaml", {"repeat": 0})


def test_python_takes_paths_and_leaves_its_arguments_alone():
    scenarios = [{"name": "s", "goal": "g", "criteria": write("c.yaml", "- {type: must_hold, description: Kind}")}]
    experiment = Experiment(agent=print, model="m/1", personas=Path(write("p.csv", "name\nann")), scenarios=scenarios)
    assert (experiment.personas[0].name, experiment.scenarios[0].criteria[0].id) == ("ann", "kind")
    assert scenarios[0]["criteria"] == "c.yaml"
    with pytest.raises(InputError, match=r"^scenarios\['s'\].gaol: unknown key 'gaol'. Did you mean 'goal'\?$"):
        Experiment(agent=print, scenarios=[{"name": "s", "gaol": "g"}])


def alias_chain(link, count):
    return "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{link.format(n)}]\n" for n in range(count))


@pytest.mark.parametrize(
    ("name", "make", "told"),
    [
        ("e.yaml", lambda: alias_chain("*a{0}, " * 9, 12), "aliases expand to more than"),
        ("e.yaml", lambda: f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 300}]", "aliases expand to more than"),
        ("e.yaml", lambda: alias_chain("*a{0}", 150), "nested more than 100 deep"),
        ("e.yaml", lambda: "a: &a [*a]", "no anchor &a"),
        ("e.yaml", lambda: "[" * 200_000, "nested more than 100 deep"),
        ("e.json", lambda: "[" * 200_000, "nested more than 100 deep"),
        ("e.json", lambda: "[" * 101 + "]" * 101, "nested more than 100 deep"),
        ("e.toml", lambda: "a = " + "[" * 200_000, "nested more than 100 deep"),
        ("e.toml", lambda: "a." * 200_000 + "a = 1", "nested more than 100 deep"),
        ("e.json", lambda: "9" * 10_000, "too many digits"),
        ("e.yaml", lambda: "#" * 20_000_001, "larger than 20 MB"),
    ],
)
def test_past_a_limit_a_file_is_refused(name, make, told):
    assert told in refusal(make(), name)


def test_the_schema_accepts_what_files_do_and_refuses_mistakes(cli):
    printed = cli("schema").stdout
    assert json.loads(printed) == json_schema()
    jsonschema.Draft202012Validator.check_schema(json_schema())
    accepts = jsonschema.Draft202012Validator(json_schema()).is_valid
    keys = yaml.safe_load(EXPERIMENT)
    rule = {"type": "must not happen", "description": "d", "check": {"tool": "t", "without_prior": "u"}}
    assert accepts(keys)
    assert accepts(keys | {"personas": "p.csv", "criteria": ["c.yaml", rule], "ground_truth": {"file": "p.md"}})
    assert accepts(keys | {"scenarios": [{"name": "s", "script": ["Hi", 42], "criteria": "c.yaml", "tags": "a"}]})
    assert not accepts(keys | {"modle": "m"})
    assert not accepts(keys | {"personas": [{"name": "p", "patience": 1.5}]})
    assert not accepts(keys | {"criteria": [rule | {"type": "should"}]})
    for example in Path(__file__).parents[1].glob("experiments/*/experiment.yaml"):
        assert accepts(yaml.safe_load(example.read_text(encoding="utf-8"))), example
