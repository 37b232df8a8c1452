"""The library leaves the program that calls it as it was, and passes arguments to users' functions by one rule."""

import asyncio
import gc
import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import evalmatrix as em
from evalmatrix.usercode.arguments import check_arguments, with_arguments

EXPERIMENT = """
agent: %s:reply
scenarios:
  - {name: one, script: [Hi], criteria: [{id: a, type: must_happen, description: Speaks, check: {matches: "."}}]}
"""
AGENT = """
import os, pickle, sys, time

class Reply: ...

def reply(messages):
    time.sleep(0.1)
    from parts import word
    os.environ["SET_BY_AGENT"] = "yes"
    sys.path.append("added-by-agent")
    assert type(pickle.loads(pickle.dumps(Reply()))) is Reply
    return f"{word.WORD} {os.environ.get('SHOP')}"
"""


def write(name, env=True):
    folder = Path(name)
    (folder / "parts").mkdir(parents=True)
    (folder / "experiment.yaml").write_text(EXPERIMENT % "shop_agent")
    (folder / "shop_agent.py").write_text(AGENT)
    (folder / "parts" / "word.py").write_text(f"WORD = {name!r}")
    if env:
        (folder / ".env").write_text(f"SHOP={name}-shop\n")
    return folder


def said(results):
    (conversation,) = results.records(results.outcomes["case_id"])
    return conversation.messages[-1].content


def run(folder):
    return said(em.run(folder, store=folder / "results.duckdb"))


def host():
    own = {name for name in sys.modules if name.startswith(("shop_agent", "_experiment_shop", "parts"))}
    return dict(os.environ), list(sys.path), own, gc.get_threshold(), gc.isenabled()


def test_each_run_has_its_own_keys_and_todays_code_and_leaves_nothing():
    first, second, before = write("first"), write("second", env=False), host()
    assert run(first) == "first first-shop"
    assert host() == before
    assert run(second) == "second None"
    (second / "parts" / "word.py").write_text("WORD = 'edited since'")
    assert run(second) == "edited since None"
    assert host() == before


@pytest.mark.parametrize(
    "call", [em.run, lambda folder: asyncio.run(em.arun(folder)), lambda folder: em.generate(folder, model="no:such")]
)
def test_a_call_that_raises_leaves_nothing(call):
    folder, before = write("first"), host()
    (folder / "shop_agent.py").write_text("import os, parts.word\nos.environ['HALF'] = 'done'\nraise KeyError('x')")
    with pytest.raises(em.InputError, match="KeyError"):
        call(folder)
    assert host() == before


def test_the_hosts_own_variables_and_modules_stay_its_own(monkeypatch):
    folder = write("first")
    monkeypatch.setenv("SHOP", "hosts")
    monkeypatch.syspath_prepend(folder.resolve())
    module = importlib.import_module("shop_agent")
    try:
        assert run(folder) == "first hosts"
        assert sys.modules["shop_agent"] is module
        assert "parts" not in sys.modules
    finally:
        del sys.modules["shop_agent"]


@pytest.mark.slow
@pytest.mark.parametrize("env", [True, False])
@pytest.mark.parametrize("how", ["threads", "tasks"])
def test_overlapping_runs_never_get_each_others_keys_or_modules(how, env):
    folders, before = [write("first", env), write("second", env), write("third", env=False)], host()

    async def together():
        return map(said, await asyncio.gather(*(em.arun(f, store=f / "results.duckdb") for f in folders)))

    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(run, folders) if how == "threads" else asyncio.run(together()))
    keyed = ["first first-shop", "second second-shop"] if env else ["first None", "second None"]
    assert replies == [*keyed, "third None"]
    assert host() == before


def test_runs_that_can_share_the_process_do_overlap():
    folder, met = write("first"), asyncio.Barrier(2)

    async def agent(messages):
        await asyncio.wait_for(met.wait(), 10)
        return os.environ["SHOP"]

    async def together():
        experiment = em.load_experiment(folder, {"agent": agent})
        return await asyncio.gather(*(em.arun(experiment, store=f"{name}.duckdb") for name in "ab"))

    assert list(map(said, asyncio.run(together()))) == ["first-shop"] * 2
    assert "SHOP" not in os.environ


def test_a_blocking_run_refuses_to_wait_for_a_run_on_its_own_loop():
    first, second, began = write("first"), write("second"), asyncio.Event()

    async def agent(messages):
        began.set()
        await asyncio.sleep(0.1)
        return os.environ["SHOP"]

    async def notebook():
        background = asyncio.create_task(em.arun(em.load_experiment(first, {"agent": agent})))
        await began.wait()
        with pytest.raises(em.InputError, match=r"another run in this process has another \.env"):
            run(second)
        return await background

    assert said(asyncio.run(notebook())) == "first-shop"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m: (m,), ("m",)),
        (lambda m, s, a: (m, s, a), ("m", "scenario", "agent")),
        (lambda m, limit=3: (m, limit), ("m", 3)),
        (lambda m, scenario=None, /: (m, scenario), ("m", "scenario")),
        (lambda m, limit=3, agent=None: (m, limit, agent), ("m", 3, "agent")),
        (lambda m, *, agent: (m, agent), ("m", "agent")),
        (lambda m, *rest, **more: (m, rest, more), ("m", (), {})),
    ],
)
def test_a_function_gets_what_it_requires_or_names(function, expected):
    check_arguments(function, 1, ["scenario", "agent"], "unfit")
    assert with_arguments(function, "m", scenario="scenario", agent="agent")() == expected


@pytest.mark.parametrize("function", [lambda: 0, lambda m, session, more: 0, lambda m, *, more: 0])
def test_a_function_that_cannot_be_called_is_refused(function):
    with pytest.raises(em.InputError, match="unfit: "):
        check_arguments(function, 1, ["session"], "unfit")
