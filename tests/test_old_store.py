"""Every command reads a store that evalmatrix 0.1.0 wrote, and finds in it what 0.1.0 found.

fixtures/old_store/write.py wrote the store and recorded those answers.
"""

import json
import shutil
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
from authors import author
from model_server import finding

import evalmatrix as em

FIXTURE = Path(__file__).parent / "fixtures" / "old_store"
with tarfile.open(FIXTURE / "store.tar.xz") as archive:
    FILES = {member.name: archive.extractfile(member).read() for member in archive}
OLD = json.loads(FILES.pop("expected.json"))
IDS = OLD["ids"]
RUNS = {run["run_id"]: run for run in OLD["runs"]}
KEYS = ("run_id", "case_id", "execution_id", "position", "annotation_id")
METHOD = ("low", "high", "reason")  # intervals and sentences are worked out on reading, and may improve


@pytest.fixture(autouse=True)
def old_store(own_folder):
    shutil.copytree(FIXTURE / "experiment", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name, data in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(data)


@pytest.fixture
def unchanged(old_store):
    yield
    assert [name for name, data in FILES.items() if Path(name).read_bytes() != data] == []


@pytest.fixture(params=IDS)
def run(request, old_store):
    """Each run's name. A journal slows every query, so only the run that is in it keeps it."""
    if request.param != "unfolded":
        shutil.rmtree("results.duckdb.journal")
    yield request.param
    assert Path("results.duckdb").read_bytes() == FILES["results.duckdb"]


@pytest.fixture
def answer(cli):
    def ask(*arguments):
        done = cli(*arguments, "--json")
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    return ask


@pytest.fixture
def model(server, monkeypatch):
    """Stands in for the model that the store's runs name."""
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "key-for-the-stand-in")
    server.other = author
    server.user = lambda request: "A voucher, please." if "for free" in request.text else "Where is it?"
    return server


def assert_holds(new, old, but=(), where=""):
    """All of the old answer is in the new one, which may have gained keys."""
    if isinstance(old, dict):
        for key in old.keys() - set(but):
            assert key in new, f"{where}.{key}"
            assert_holds(new[key], old[key], but, f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, item in enumerate(old):
            assert_holds(new[index], item, but, f"{where}[{index}]")
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old), where


def in_order(rows):
    return sorted(rows, key=lambda row: [str(row.get(key)) for key in KEYS])


def old_rows(relation, run):
    return in_order(row for row in OLD["relations"][relation] if row["run_id"] == IDS[run])


def verdicts(results):
    return dict(zip(results.conversations["case_id"], results.conversations["verdict"], strict=True))


def old_verdicts(run):
    return {row["case_id"]: row["verdict"] for row in old_rows("conversations", run)}


def old_case(run, verdict):
    return next(case for case, found in old_verdicts(run).items() if found == verdict)


@pytest.mark.parametrize("relation", OLD["relations"])
def test_sql(answer, unchanged, relation):
    assert_holds(in_order(answer("sql", f"FROM {relation}")), in_order(OLD["relations"][relation]))


def test_runs(answer, unchanged):
    assert_holds(answer("runs"), OLD["runs"])


@pytest.mark.slow
def test_show(answer, run):
    summary, old_summary = answer("show", "--run", IDS[run]), OLD["summaries"][run]
    assert_holds(summary, old_summary, but=["cause"])
    # What 0.1.0 called a gap's cause is now one of its reasons.
    assert [gap["reasons"] for gap in summary["gaps"]] == [{gap["cause"]: gap["cases"]} for gap in old_summary["gaps"]]
    shown = [old for old in OLD["conversations"] if old["run_id"] == IDS[run]]
    assert shown
    assert_holds([answer("show", old["case_id"], "--run", IDS[run]) for old in shown], shown)


def test_load_a_run(run):
    results = em.load(run=IDS[run])
    assert verdicts(results) == old_verdicts(run)
    assert results.gate().exit_code == OLD["exit_codes"][run]
    assert results.run.stopped == RUNS[IDS[run]]["stopped"]


@pytest.mark.slow
def test_load_everything(unchanged):
    everything = em.load(run="all")
    for relation, rows in OLD["relations"].items():
        # A budget's running totals belong to no conversation, and are not loaded.
        assert len(getattr(everything, relation)) == sum(row.get("kind") != "spent" for row in rows), relation
    assert em.load().run_id == IDS["unfolded"]


@pytest.mark.slow
def test_analyze(answer, run):
    figures = ("pass_rate", "corrected_pass_rate", "goal_rate", "groups", "criteria", "violations_by_turn", "cost")
    assert_holds(answer("analyze", IDS[run]), {key: OLD["analyses"][run][key] for key in figures}, but=METHOD)


def test_compare(answer, unchanged):
    assert_holds(answer("compare", IDS["plain"], IDS["merged"]), OLD["comparison"], but=METHOD)


@pytest.mark.slow
def test_report(cli, run):
    assert cli("report", IDS[run], "--gate").returncode == OLD["exit_codes"][run]
    assert old_rows("conversations", run)[0]["case_id"] in Path("report/report.json").read_text("utf-8")
    assert IDS[run] in Path("report/report.html").read_text("utf-8")
    assert bool(ElementTree.parse("report/junit.xml").findall(".//failure")) == bool(RUNS[IDS[run]]["failed"])


def test_export(cli, unchanged):
    assert cli("export", "all", "--format", "jsonl").returncode == 0
    for relation in ("conversations", "messages", "criteria", "calls"):
        rows = map(json.loads, Path(f"export/{relation}.jsonl").read_text("utf-8").splitlines())
        times = ("started_at", "finished_at", "sent_at")  # which a file spells differently
        assert_holds(in_order(rows), in_order(OLD["relations"][relation]), times, relation)


def test_merge(cli, answer, unchanged):
    assert cli("merge", "results.duckdb", "--store", "new.duckdb").returncode == 0
    assert_holds(answer("runs", "--store", "new.duckdb"), OLD["runs"])
    assert_holds(
        in_order(answer("sql", "FROM messages", "--store", "new.duckdb")), in_order(OLD["relations"]["messages"])
    )


@pytest.mark.slow
def test_a_new_run_has_an_old_baseline_and_keeps_every_old_row(answer):
    gated = answer("run", "plain.yaml", "--baseline", IDS["plain"])
    assert_holds(gated["comparison"]["base"], OLD["comparison"]["base"], but=("low", "high", "store"))
    assert (gated["comparison"]["paired_cells"], gated["comparison"]["difference"]["estimate"]) == (8, 0)
    assert verdicts(em.load()) == old_verdicts("plain")
    assert not list(Path().glob("*.journal/*.jsonl"))
    for relation, old in OLD["relations"].items():
        rows = [row for row in answer("sql", f"FROM {relation}") if row["run_id"] in RUNS]
        assert_holds(in_order(rows), in_order(old), where=relation)


def test_resume_plays_only_the_cases_with_no_verdict(cli):
    Path("mended").touch()
    Path("awake").touch()
    done = cli("run", "sharded.yaml", "--repeat", 2, "--resume", "--retry-agent-errors")
    assert done.returncode == 1, done.stderr
    results = em.load(run=IDS["merged"])
    assert verdicts(results) == {case: old.replace("unknown", "pass") for case, old in old_verdicts("merged").items()}
    assert list(results.superseded["verdict"]) == ["unknown"] * 8


@pytest.mark.slow
def test_resume_after_a_budget_counts_what_was_spent(cli, model):
    assert cli("run", "capped.yaml", "--resume", "--max-tokens", 1800).returncode == 2
    assert not model.requests
    done = cli("run", "capped.yaml", "--resume", "--max-tokens", 100_000)
    assert done.returncode == 0, done.stderr
    assert len(model.asked("user")) == RUNS[IDS["capped"]]["missing"]
    assert list(verdicts(em.load(run=IDS["capped"])).values()) == ["pass"] * 12


@pytest.mark.slow
def test_a_new_run_uses_the_stored_variations(cli, model):
    assert cli("run", "judged.yaml", "--baseline", IDS["judged"]).stderr.count("error:") == 0
    assert verdicts(results := em.load()) == old_verdicts("judged")
    assert results.run.details["briefs"] == old_rows("runs", "judged")[0]["details"]["briefs"]
    assert not model.asked("other")


def test_audit(cli):
    Path("new.yaml").write_text("- {id: ships, type: must_not_happen, description: Ships, check: {says: shipped}}")
    done = cli("audit", IDS["unfolded"], "--criteria", "new.yaml")
    assert done.returncode == 2, done.stderr  # the failed conversations were cut short, so they settle nothing
    found = em.load().criteria.query("criterion_id == 'ships' and status == 'broken'")
    assert set(found["case_id"]) == {case for case, old in old_verdicts("unfolded").items() if old == "pass"}


def test_replay(cli):
    done = cli("replay", old_case("plain", "fail"), "--run", IDS["plain"], "--experiment", "plain.yaml")
    assert done.returncode == 1, done.stderr
    results = em.load()
    assert results.run_id not in RUNS
    assert list(results.messages["content"]) == [row["content"] for row in old_rows("messages", "replay")]


@pytest.mark.slow
def test_harden(cli, model):
    done = cli("harden", IDS["judged"], "--experiment", "judged.yaml")
    assert (done.returncode, "verify_identity" in done.stdout) == (0, True), done.stderr
    assert "Here is a voucher for 5" in model.requests[0].text


@pytest.mark.slow
def test_calibrate(answer, model):
    assert_holds(answer("calibrate", IDS["judged"])["counts"], OLD["calibration"]["counts"])


@pytest.mark.slow
def test_label_has_the_old_labels_and_asks_nothing_again(cli):
    assert cli("label", IDS["judged"], "--export", "labels.jsonl").returncode == 0
    lines = map(json.loads, Path("labels.jsonl").read_text("utf-8").splitlines())
    assert [[criterion["occurred"] for criterion in line["criteria"]] for line in lines] == [[False]] * 4
    assert cli("label", IDS["judged"], input="y\n" * 4).returncode == 0
    assert len(em.load(run=IDS["judged"]).annotations) == len(old_rows("annotations", "judged"))


@pytest.mark.slow
def test_review_does_not_pay_again(answer, model):
    model.judge = lambda request: {"findings": [finding(id_, False) for id_ in request.items]}
    old = [row for row in old_rows("annotations", "judged") if row["kind"] == "review"]
    found = answer("review", IDS["judged"])["findings"]
    assert sorted((row["case_id"], row["subject"]) for row in found) == sorted(
        (r["case_id"], r["subject"]) for r in old
    )
    assert not model.requests
    assert len(answer("review", IDS["capped"], "--sample", 1)["findings"]) > 0
    assert len(model.requests) == 1
