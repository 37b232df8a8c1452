"""What a newcomer gets wrong, and whether the answer leads on from there."""

import re
import socket
from importlib import metadata
from pathlib import Path

import pytest
from agent_support import never_says, scripted
from support import saying, write_experiment

import evalmatrix as em

REFUND = Path(__file__).parents[1] / "experiments" / "refund"


def test_the_version(cli):
    assert cli("--version").stdout == f"evalmatrix {metadata.version('evalmatrix')}\n"


def test_a_service_that_was_never_started_is_the_whole_message(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        write_experiment("", scenarios=[scripted(goal="Talk", goal_check={"says": "Hi"}, control=True)])
        out = cli("run", ".", "--agent", url).stdout
    assert out.endswith("nothing listens there. Start the service, or check its port\n")
    assert "--resume" not in out and "rules:" not in out
    said = " ".join(em.load().analyze().coverage.sentences())
    assert "No scenario is a control" not in said and "tried" not in said


def test_a_failure_can_be_shown_from_what_the_summary_prints(cli):
    case = re.search(r"(\w+) hurried x impostor: ", cli("run", REFUND).stdout)[1]
    first = em.load()
    assert first.conversation(case).verdict == "fail"

    later = em.run(REFUND, filters=["courteous"])
    for read in (later.conversation, em.replay):
        with pytest.raises(em.InputError, match=f"Another run has one: --run {first.run_id}"):
            read(case)
    with pytest.raises(em.InputError, match="No other run"):
        later.conversation("zz")


def test_a_sweep_in_the_wrong_place_and_then_forgotten():
    sweep = {"patience": [0.1, 0.9]}
    with pytest.raises(em.InputError, match=r"load_experiment\(path, \{'sweep'"):
        em.run(REFUND, sweep=sweep)
    said = em.run(em.load_experiment(REFUND, {"sweep": sweep}), filters=["where-is-it"]).analyze().coverage.sentences()
    assert "Not tried: patience between 0.1 and 0.9." in said
    with pytest.raises(em.InputError, match="same personas and --sweep"):
        em.run(REFUND, baseline="latest")


def test_an_error_raised_inside_a_library_names_the_users_line():
    def user(persona, scenario, messages):
        return persona.stoicism

    scenario = {"name": "s", "goal": "Talk", "criteria": [never_says()]}
    (reason,) = em.run(em.Experiment(agent=saying("Hi"), user=user, scenarios=[scenario])).conversations["reason"]
    assert f"(test_newcomer.py, line {user.__code__.co_firstlineno + 1})" in reason
