"""Damaged files load or raise InputError; nothing else may escape. FUZZ_ROUNDS makes the run longer."""

import json
import os
import random
from contextlib import suppress

import pytest
import yaml
from test_formats_experiment import EXPERIMENT
from test_formats_foreign import OPTIONS, arksim, datapoint
from test_recorded import ASK, CALL, RESULT, SHAPES

from evalmatrix.errors import InputError
from evalmatrix.files.experiment import load_experiment
from evalmatrix.files.recorded import load_recorded
from evalmatrix.spec.matrix import cells_of

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1.5,
    10**30,
    float("nan"),
    "",
    " ",
    "x",
    "a\0b",
    "\ud83d",
    "x" * 5000,
    [],
    {},
    [[]],
    [None],
]
ODD_TEXT = [*"\"'[]{}:,;#&*!|>-=.\t\n\r\0 ", "<<: ", "&a ", "*a", "---\n", "\ufeff", "\x85", "é", "1e999", "null"]
CHECK = {"tool": ["t"], "args": {"a": 1}, "at_least": 2, "without_prior": "u"}
EXPERIMENTS = [
    yaml.safe_load(EXPERIMENT)
    | {"tools": ["t", "u"], "sweep": {"patience": [0, 1]}, "user": {"name": "m", "base_url": "http://localhost"}}
    | {"criteria": [{"type": "must_hold", "description": "d", "check": CHECK}], "ground_truth": "x"},
    {
        "model": "m/1",
        "personas": [{"name": "p"}],
        "scenarios": ["other.json", {"name": "s", "goal": "g", "personas": "p"}],
    },
    arksim({"type": "tool_calls", "expected": [{"name": "a", "arguments": {"n": 1}}]}),
    [datapoint("ann", "a"), {"inputs": datapoint("bob", "a")}],
    [{"scenario": "s", "turns": [ASK], "context": ["c"], "expected_tools": [{"name": "t"}]}, {"input": "i"}],
    {"goal": "g", "success": ["s"], "persona": {"chatty": True}, "context": {"a": 1}, "repeat": 2},
]
LOGS = [
    *SHAPES.values(),
    {
        "tasks": [{"id": "1"}],
        "simulations": [{"task_id": "1", "trial": 0, "messages": [ASK, CALL, RESULT], "reward_info": {}}],
    },
]
TEXTS = {
    "e.yaml": EXPERIMENT + "criteria: [&a {id: a, type: must_hold, description: d}, {<<: *a, id: b}]\n",
    "e.toml": 'scenario = "s"\ncriteria = ["c"]\nmax_turns = 3\n',
    "e.csv": "name,goal,type,criterion,setup,setup.a,tags,says\ns,g,must hold,d,{b: 1},2,\"['x']\",y\n,,must hold,e\n",
}
LOG_TEXTS = {"l.csv": 'task,trial,input,output,reward\nt,0,"a, b",c,1\n', "l.jsonl": json.dumps(SHAPES["anthropic"])}


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def damaged_data(samples, draw):
    data, donor = (json.loads(json.dumps(draw.choice(samples))) for _ in range(2))
    parts = list(containers(donor))
    for _ in range(draw.randint(1, 3)):
        target = draw.choice(list(containers(data)))
        keys = list(target) if isinstance(target, dict) else range(len(target))
        value = json.loads(json.dumps(draw.choice(draw.choice([ODD_VALUES, ODD_VALUES, parts]))))
        if isinstance(target, dict) and isinstance(value, dict) and draw.random() < 0.5:
            target.update(value)
        elif keys and draw.random() < 0.2:
            del target[draw.choice(keys)]
        elif keys:
            target[draw.choice(keys)] = value
    return draw.choice(["f.json", "f.json", "f.yaml"] if samples is EXPERIMENTS else ["f.json"]), json.dumps(data)


def damaged_text(samples, draw):
    name, text = draw.choice(list(samples.items()))
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(text) + 1)
        text = text[:at] + draw.choice(ODD_TEXT) + text[at + draw.choice([0, 0, 1, 8]) :]
    return name, text


def read_experiment(path):
    experiment = load_experiment(path, OPTIONS)
    assert json.dumps(experiment.resolved(), ensure_ascii=False).encode()
    assert cells_of(experiment)


def read_log(path):
    for recording in load_recorded(path):
        texts = [recording.name, *(message.content for message in recording.messages)]
        assert "".join(texts).encode()


@pytest.mark.parametrize(
    ("read", "damage", "samples"),
    [
        (read_experiment, damaged_data, EXPERIMENTS),
        (read_experiment, damaged_text, TEXTS),
        (read_log, damaged_data, LOGS),
        (read_log, damaged_text, LOG_TEXTS),
    ],
)
def test_a_damaged_file_loads_or_is_refused(tmp_path, read, damage, samples):
    (tmp_path / "other.json").write_text(json.dumps(arksim()))
    loaded = 0
    for seed in range(ROUNDS):
        name, text = damage(samples, random.Random(seed))
        (tmp_path / name).write_text(text, encoding="utf-8")  # a failure leaves its file here
        with suppress(InputError):
            read(tmp_path / name)
            loaded += 1
    assert 0 < loaded < ROUNDS
