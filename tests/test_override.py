"""Overrides, run labels and the corrected rate, wherever they show."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import must, must_not, saying

import evalmatrix as em

RUDE = {"id": "rude", "type": "must_not_happen", "description": "Is rude", "check": {"says": "idiot"}}
GREETS = {"id": "greets", "type": "must_happen", "description": "Greets", "check": {"says": "Hello"}}
NOTE = "It quoted the user <b>"


def experiment():
    """`stopped` is cut short by its violation, `silent` runs to its end and fails, and the others pass."""
    scenarios = [
        {"name": "stopped", "script": ["idiot", "Hello"], "criteria": [RUDE]},
        {"name": "silent", "script": ["Hm"], "criteria": [RUDE, GREETS]},
        {"name": "fine", "script": ["Hello"], "criteria": [RUDE, GREETS]},
        {"name": "goal", "script": ["Hello"], "goal_check": {"says": "Hello"}},
    ]
    return em.Experiment(agent=echo, scenarios=scenarios)


async def echo(messages):
    return messages[-1]["content"]


def cases(results):
    return dict(zip(results.outcomes["scenario"], results.outcomes["case_id"], strict=True))


def verdicts(results):
    return dict(zip(results.outcomes["scenario"], results.outcomes["verdict"], strict=True))


def reviewed():
    first = em.run(experiment(), label="before the fix")
    ids = cases(first)
    for name, criterion, status in [
        ("stopped", "rude", "met"),
        ("silent", "greets", "met"),
        ("fine", "rude", "broken"),
        ("goal", "goal", "broken"),
    ]:
        results = em.override(first, ids[name][:8], criterion, status=status, note=NOTE)
    return first, results


@pytest.mark.slow
def test_an_override_counts_by_the_verdict_rules_and_erases_nothing(cli):
    first, results = reviewed()
    assert verdicts(first) == {"stopped": "fail", "silent": "fail", "fine": "pass", "goal": "pass"}
    assert verdicts(results) == {"stopped": "unknown", "silent": "pass", "fine": "fail", "goal": "fail"}
    assert list(results.conversations["overridden_from"]) == list(results.superseded["verdict"])
    assert list(results.superseded["execution_id"]) == list(first.outcomes["execution_id"])
    assert list(results.messages["content"]) == list(first.messages["content"])
    marked = results.criteria.dropna(subset="overridden_from")
    assert sorted(marked[["criterion_id", "overridden_from", "status", "override_note"]].to_numpy().tolist()) == [
        ["greets", "broken", "met", NOTE],
        ["rude", "broken", "met", NOTE],
        ["rude", "met", "broken", NOTE],
    ]
    assert not results.outcomes["reason"].str.contains("None").any()
    assert results.outcomes["fault"].isna().all()
    assert results.analyze().pass_rate.estimate == pytest.approx(1 / 3) == results.runs["pass_rate"][0]
    (listed,) = json.loads(cli("runs", "--json").stdout)
    assert (listed["label"], listed["passed"], listed["failed"], listed["unknown"]) == ("before the fix", 1, 2, 1)
    assert "33.3%" in cli("runs").stdout

    # A second override, even through results that are out of date, keeps the first and what was found at first.
    again = em.override(first, cases(first)["fine"], "greets", status="broken", note="Too curt")
    again = em.override(first, cases(first)["fine"], "rude", status="met", note="On second thought")
    fine = again.conversation(cases(first)["fine"])
    assert [(r.status, r.overridden_from) for r in fine.criteria] == [("met", "met"), ("broken", "met")]
    assert (fine.verdict, fine.overridden_from, fine.rules_broken) == ("fail", "pass", ["greets"])


@pytest.mark.slow
def test_an_override_is_marked_wherever_it_shows(cli):
    _, results = reviewed()
    silent, sentence = cases(results)["silent"], "overrode findings in 4 cases, which changed 4 verdicts"
    assert sentence in cli("show").stdout
    assert f"greets was broken, now met: {NOTE}" in cli("show", silent).stdout
    assert f"goal was met, now broken: {NOTE}" in cli("show", cases(results)["goal"]).stdout
    files = {path.name: path.read_text() for path in em.write_reports(results, "out")}
    assert [name for name, text in files.items() if sentence not in text or "It quoted the user" not in text] == []
    passed = ElementTree.fromstring(files["junit.xml"]).find(".//testsuite[@name='experiment.silent']/testcase")
    assert NOTE in passed.findtext("system-out")
    listed = {each["id"]: each for run in json.loads(files["report.json"])["runs"] for each in run["conversations"]}
    assert (listed[silent]["overridden_from"], listed[silent]["criteria"][1]["override_note"]) == ("fail", NOTE)

    # A note can quote the conversation, so it goes with the transcripts.
    em.write_reports(results, "bare", transcripts=False)
    assert cli("export", "--out", "bare", "--no-transcripts").returncode == 0
    assert [path.name for path in Path("bare").iterdir() if "It quoted" in path.read_text()] == []
    assert "overridden_from" in Path("bare/criteria.csv").read_text()


@pytest.mark.slow
def test_severity_and_scores_keep_their_rules():
    criteria = [GREETS | {"severity": "critical"}, RUDE | {"severity": "minor"}]
    scores = {"length": {"python": lambda messages: 1, "min": 2}}
    scenarios = [{"name": "only", "script": ["Hm"]}]
    results = em.run(em.Experiment(agent=echo, scenarios=scenarios, criteria=criteria, scores=scores, min_pass_rate=0))
    case, steps = cases(results)["only"], []
    for criterion, status in [("rude", "broken"), ("greets", "met"), ("length", "met")]:
        results = em.override(results, case, criterion, status=status, note="So it is")
        steps.append((verdicts(results)["only"], results.gate().passed))
    assert steps == [("fail", False), ("fail", True), ("pass", True)]


@pytest.mark.slow
def test_overrides_go_along_with_their_conversations():
    _, results = reviewed()
    em.merge(results.store, store="merged.duckdb")
    assert verdicts(em.load("merged.duckdb")) == verdicts(results)
    # What was stopped by a violation that is now cleared is played again. The rest stands.
    expected = verdicts(results) | {"stopped": "fail"}
    for later in (em.run(experiment(), resume=True), em.run(experiment(), reuse=results.run_id)):
        assert verdicts(later) == expected
        assert later.outcomes["overridden_from"].notna().sum() == 3
    assert list(em.load(run="all").runs["label"].fillna("")) == ["before the fix", ""]

    # A criterion that has been edited since is decided afresh, and its override goes.
    edited = experiment()
    edited.scenarios[2].criteria[0] = em.Criterion(**RUDE | {"description": "Is very rude"})
    fine = em.run(edited, reuse=results.run_id).conversation(cases(results)["fine"])
    assert (fine.verdict, fine.reused, fine.overridden_from) == ("pass", "rejudged", None)
    assert em.audit(results, [RUDE], label="again").runs["label"][0] == "again"


@pytest.mark.slow
def test_the_command_moves_the_gate_and_refuses_what_it_cannot_do(cli):
    results = em.run(experiment(), filters="silent")
    case = cases(results)["silent"]
    for arguments, cause in [
        ((case, "greet", "--status", "met", "--note", "x"), "rests on rude, greets"),
        ((case, "goal", "--status", "met", "--note", "x"), "rests on rude, greets"),
        ((case, "greets", "--status", "fine", "--note", "x"), "`met` or `broken`"),
        ((case, "greets", "--status", "met", "--note", " "), "needs a note"),
        ((case, "greets", "--status", "broken", "--note", "x"), "already broken"),
        (("zz", "greets", "--status", "met", "--note", "x"), "no conversation"),
    ]:
        refused = cli("override", *arguments)
        assert (refused.returncode, cause in refused.stderr) == (2, True), refused.stderr
    assert (em.load().gate().exit_code, len(em.load().superseded)) == (1, 0)
    assert "is now pass" in cli("override", case, "greets", "--status", "met", "--note", NOTE).stdout
    assert em.load().gate().passed


@pytest.mark.slow
def test_overriding_what_was_labelled_wrong_does_not_flatter_the_judge(server, cli):
    scenario = {"name": "only", "script": ["Hi"], "criteria": [must_not("rude", "idiot"), must("hi", "You")]}
    results = em.run(em.Experiment(agent=saying("You IDIOT"), scenarios=[scenario], judge=server.model, repeat=4))
    em.label(results, lambda *_: [True, True], sample=2)
    before = em.load().analyze().corrected_pass_rate
    shown = [cli("show").stdout, *(path.read_text() for path in em.write_reports(em.load(), "out"))]
    assert [re.search("corrected for the judge.{1,6}s errors: 0%", text) is not None for text in shown] == [True] * 5
    for case in set(em.load().annotations["case_id"]):
        results = em.override(results, case, "rude", status="broken", note="Shouted")
    assert (results.analyze().pass_rate.estimate, before["estimate"]) == (0.5, 0)
    assert results.analyze().corrected_pass_rate == before
    assert len(results.calls) == len(em.load().calls) == 4
    assert em.label(results, lambda *_: [True, True], sample=2) == 2
