import json
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path

import pytest
from agent_support import never_says
from processes import running, wait_for
from support import must, write_experiment

import evalmatrix as em

psutil = pytest.importorskip("psutil")
distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")
pytestmark = pytest.mark.slow

# Each turn is noted as it starts and ends. While the file `hold` exists, the turns of the scenario `slow` wait.
AGENT = """
import asyncio, os, time

def note(*words):
    with open("turns.log", "a") as log:
        print(time.time(), os.getpid(), *words, file=log)

async def agent(messages, session):
    kind = session.setup["kind"]
    note("start", session.id, kind)
    print("noise")
    await asyncio.sleep(session.setup["seconds"])
    if kind == "poison":
        os._exit(1)
    while kind == "slow" and os.path.exists("hold"):
        await asyncio.sleep(0.02)
    note("end", session.id, kind)
    return "Hello"
"""


def write(server, kinds, seconds=0.02, **keys):
    scenarios = [
        {"name": kind, "script": ["Hi"], "criteria": [must("greets", "Hello")]}
        | {"setup": {"kind": kind, "seconds": seconds}, "locks": ["record"] * (kind == "locked")}
        for kind in kinds
    ]
    write_experiment(AGENT, judge=server.model, scenarios=scenarios, **keys)


def turns(event=None, kind=None):
    lines = Path("turns.log").read_text().splitlines() if Path("turns.log").exists() else []
    rows = sorted((float(at), int(pid), *rest) for at, pid, *rest in map(str.split, lines))
    return [row for row in rows if event in (None, row[2]) and kind in (None, row[4])]


def most_at_once(kind=None):
    return max(accumulate(1 if row[2] == "start" else -1 for row in turns(kind=kind)))


def test_a_killed_worker_loses_no_case_and_repeats_none_silently(server):
    write(server, ["quick", "slow", "locked"], repeat=6)
    Path("hold").touch()
    with running("run", ".", "--workers", 2, "--json") as driver:
        wait_for(lambda: len(turns("start", "slow")) == 6 and len(server.requests) == 12)
        wait_for(lambda: len(em.load().conversations) == 12)  # results come as they finish
        family = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children()]
        listeners = [c.laddr for p in family for c in p.net_connections() if c.status == "LISTEN"]
        assert [address.ip for address in listeners] == ["127.0.0.1"] * 3  # a scheduler and two workers, no HTTP
        victim, lost = Counter(row[1] for row in turns("start", "slow")).most_common(1)[0]
        assert victim in [child.pid for child in family[1:]]
        os.kill(victim, signal.SIGKILL)
        Path("hold").unlink()
        output, errors = driver.communicate(timeout=120)
    assert driver.returncode == 0, errors
    assert json.loads(output)["superseded"] == lost
    assert "Traceback" not in errors
    results = em.load()
    assert len(results.conversations) == results.conversations["case_id"].nunique() == 18
    assert set(results.superseded["scenario"]) == {"slow"}
    assert len(turns("start")) == 18 + lost
    assert len({row[1] for row in turns()}) >= 2
    assert most_at_once("locked") == 1
    assert not any(process.is_running() for process in family)


def test_budgets_and_caps_hold_across_workers(server):
    write(server, ["quick"], repeat=200, agent_concurrency=3)
    results = em.run(".", workers=2, max_tokens=5500)
    assert 40 <= len(server.requests) == len(results.conversations) <= 50
    assert "budget" in results.run.stopped
    assert len({row[1] for row in turns()}) == 2
    assert most_at_once() <= 3


def test_an_agent_that_kills_its_worker_gets_no_verdict(server):
    healthy = [f"quick{number}" for number in range(24)]
    write(server, ["poison", *healthy], seconds=0.1)
    results = em.run(".", workers=1)
    outcomes = results.conversations.set_index("scenario")
    assert outcomes["verdict"].to_dict() == {"poison": "unknown"} | dict.fromkeys(healthy, "pass")
    assert outcomes.loc["poison", "fault"] == "agent"
    assert len(turns("start", "poison")) == 3
    assert len(results.superseded) + 25 >= len(turns("start"))
    # A turn that was alone starts and ends with nothing between, while no other is open on its worker.
    ended = {row[3] for row in turns("end")}
    events = [row[2] for row in turns() if row[3] in ended]
    at_once = [0, *accumulate(1 if event == "start" else -1 for event in events)]
    assert sum(at_once[i : i + 3] == [0, 1, 0] for i in range(len(at_once))) <= 5


def test_a_script_with_no_main_guard_runs_once(server):
    write(server, ["quick"])
    Path("script.py").write_text("import evalmatrix as em\nprint(len(em.run('.', workers=1).conversations))")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=60, check=False)
    assert (done.stdout, done.stderr) == ("1\n", "noise\n")
    assert len(turns("start")) == 1


def test_ctrl_c_stops_the_workers_and_keeps_what_they_had(server):
    write(server, ["quick", "slow"], repeat=2)
    Path("hold").touch()
    with running("run", ".", "--workers", 1) as driver:
        wait_for(lambda: len(server.requests) == 2 and len(em.load().conversations) == 2)
        workers = psutil.Process(driver.pid).children(recursive=True)
        driver.send_signal(signal.SIGINT)
        output, errors = driver.communicate(timeout=120)
    assert (driver.returncode, "Traceback" in errors) == (2, False)
    assert "interrupted" in output
    assert list(em.load().superseded["scenario"]) == ["slow"] * 2
    assert list(em.load().superseded["discarded"]) == ["the run was stopped"] * 2
    assert [worker.is_running() for worker in workers] == [False]


@pytest.fixture
def cluster(tmp_path):
    """Dask's own scheduler and worker, in a folder of their own."""
    (home := tmp_path / "elsewhere").mkdir()
    private = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", "at"]
    with ExitStack() as stack:
        for program, extra in (("scheduler", ["--port", "0"]), ("worker", ["--no-nanny", "--nthreads", "1"])):
            command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *private, *extra]
            process = stack.enter_context(subprocess.Popen(command, cwd=home, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
        wait_for(lambda: (home / "at").exists() and (home / "at").read_text().endswith("}"))
        yield json.loads((home / "at").read_text())["address"]


def test_a_standing_cluster_plays_todays_code_and_reports_fatal_errors(server, cluster, monkeypatch):
    scenarios = [{"name": "s", "script": ["Hi"], "criteria": [must("greets", "Hello")]}]
    write_experiment("def agent(messages): return 'Hello'", judge=server.model, scenarios=scenarios)
    assert em.run(".", scheduler=cluster).gate().passed

    write_experiment("def agent(messages): return 'Goodbye'", judge=server.model, scenarios=scenarios)
    assert em.run(".", scheduler=cluster).gate().exit_code == 1

    # The file goes once the driver has read it and while the worker is busy, as if the worker had another disk.
    source = "def agent(messages): return 'Hello from ' + __file__"
    write_experiment(source, judge=server.model, scenarios=scenarios)
    with distributed.Client(cluster, set_as_default=False) as client, ThreadPoolExecutor() as threads:
        gate = distributed.Event(client=client)
        busy = client.submit(lambda: gate.wait(60))
        wait_for(lambda: any(client.processing().values()))
        run = threads.submit(em.run, ".", scheduler=cluster)
        wait_for(
            lambda: "evalmatrix-" in str(client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks)))
        )
        Path("bot.py").unlink()
        gate.set()
        assert busy.result()
        assert run.result().gate().passed
    assert str(Path.cwd()) not in em.load().messages["content"].iloc[-1]

    greeting = "Hello from a closure"
    results = em.run(
        em.Experiment(agent=lambda _: greeting, judge=server.model, scenarios=scenarios), scheduler=cluster
    )
    assert results.messages["content"].iloc[-1] == greeting

    monkeypatch.setenv("DRIVER_ONLY_API_KEY", "only-on-the-driver")
    keyed = server.model | {"api_key_env": "DRIVER_ONLY_API_KEY"}
    with pytest.raises(em.EvalmatrixError, match=r"on worker .* needs DRIVER_ONLY_API_KEY"):
        em.run(em.Experiment(agent=lambda _: "Hello", judge=keyed, scenarios=scenarios), scheduler=cluster)
    assert set(em.load().coverage["state"]) == {"missing"}


def test_a_lost_driver_stops_its_cases_on_a_standing_cluster(server, cluster):
    source = """
import asyncio, pathlib

async def agent(messages):
    pathlib.Path("started").touch()
    try:
        await asyncio.sleep(60)
    finally:
        pathlib.Path("stopped").touch()
"""
    scenarios = [{"name": "s", "script": ["Hi"], "criteria": [must("greets", "Hello")]}]
    write_experiment(source, judge=server.model, scenarios=scenarios)
    with running("run", ".", "--scheduler", cluster):
        wait_for(Path("elsewhere/started").exists, 30)
    wait_for(Path("elsewhere/stopped").exists, 10)


def cluster_in_threads(workers):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )


def test_a_run_outlasts_the_schedulers_idle_timeout(server):
    write(server, ["quick"], seconds=2)
    impatient = dask.config.set({"distributed.comm.timeouts.connect": "2s"})  # closing calls the closed scheduler
    with impatient, cluster_in_threads(1) as cluster, ThreadPoolExecutor() as threads:
        run = threads.submit(em.run, ".", scheduler=cluster.scheduler_address)
        wait_for(turns, 30)
        cluster.scheduler.idle_timeout = 0.5  # only now, or a slow start would race it
        assert run.result().gate().passed
        wait_for(lambda: cluster.scheduler.status.name != "running", 20)  # the timeout was in force


def test_an_adaptive_cluster_grows_from_nothing(server):
    write(server, ["slow"], repeat=64)  # more than a worker has room for before any answer
    Path("hold").touch()  # or one worker may finish the run before a second is asked for
    with cluster_in_threads(0) as cluster, ThreadPoolExecutor() as threads:
        cluster.adapt(minimum=0, maximum=2, interval="100ms", target_duration="1ms")  # any backlog counts
        run = threads.submit(em.run, ".", scheduler=cluster.scheduler_address)
        try:
            wait_for(lambda: len(cluster.scheduler.workers) == 2, 30)
        finally:
            Path("hold").unlink()
        assert run.result().gate().passed
    assert len(turns("start")) == 64


def test_an_agent_that_cannot_be_sent_is_refused_at_once(server):
    lock = threading.Lock()
    experiment = em.Experiment(agent=lambda _: str(lock), model=server.model, scenarios=[{"name": "s", "goal": "Hi"}])
    with pytest.raises(em.InputError, match="cannot be sent to workers"):
        em.run(experiment, workers=1)


LATE = """
import time

def agent(messages):
    time.sleep(8 * (messages[-1]["content"] == "first"))
    return "Hello"
"""


def test_a_turn_that_outlasts_its_timeout_on_a_worker_keeps_its_locks():
    rule = {"type": "must_happen", "description": "greets", "check": {"says": "Hello"}}
    scenarios = [{"name": name, "script": [name], "locks": ["record"]} for name in ("first", "second")]
    write_experiment(LATE, scenarios=scenarios, criteria=[rule], timeout=0.5)
    first, second = em.run(".", workers=2).records()
    assert (first.terminated_by, second.verdict) == ("timeout", "unknown")
    assert "its lock 'record' is held" in second.reason


def test_a_file_that_only_a_worker_reads_is_noticed_and_one_that_it_writes_is_not():
    code = """
def agent(messages, session):
    with open(session.setup["notes"], "a") as notes:
        print(len(open(notes.name).read()), file=notes)
    return open(session.setup["prompt"]).read()
"""
    scenario = {"name": "s", "script": ["Hi"], "setup": {"prompt": "brief", "notes": "notes"}}
    write_experiment(code, scenarios=[scenario | {"criteria": [never_says()]}])
    Path("brief").write_text("Hello")
    first = em.run(".", workers=1)
    Path("notes").write_text("edited")
    assert em.run(".", resume=True).run_id == first.run_id
    Path("brief").write_text("darn it")
    with pytest.raises(em.InputError, match="brief"):
        em.run(".", resume=True)
