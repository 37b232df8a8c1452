"""One set of counts behind the gate, the terminal, `runs` and the reports."""

import json
from pathlib import Path

import pytest
from report_runs import CRITERIA, case_of, stored_run

import evalmatrix as em
from evalmatrix.messages import Message
from evalmatrix.records import Call, Conversation
from evalmatrix.render.notebook import displayed
from evalmatrix.render.transcript import transcript_lines
from evalmatrix.render.wording import cost_sentence
from evalmatrix.results.summary import Counts, Usage
from evalmatrix.store.journal import Journal

OUTCOMES = {
    ("hurried", "late"): ["unverified", "unverified", "goal"],
    ("hurried", "damaged"): ["amount", "unknown", "unknown"],
    ("calm", "late"): ["pass", "pass", "unknown"],
    ("calm", "damaged"): ["pass", "unknown", "missing"],
}
TROUBLES = {
    case_of("hurried", "damaged", 1): ("judge", "error", "the judge failed on turn 1: overloaded"),
    case_of("hurried", "damaged", 2): ("judge", "error", "the judge failed on turn 2: overloaded"),
    case_of("calm", "late", 2): ("judge", "error", "the judge failed on turn 1: no JSON"),
    case_of("calm", "damaged", 1): ("agent", "timeout", "the agent took too long"),
}
SCENARIOS = [{"name": "late", "goal": "A refund", "control": True}, {"name": "damaged", "goal": "A new one"}]


def with_its_trouble(conversation):
    if conversation.case_id in TROUBLES:
        conversation.fault, conversation.terminated_by, conversation.reason = TROUBLES[conversation.case_id]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return stored_run(
        lambda case: OUTCOMES[case.cell.persona.name, case.cell.scenario.name][case.attempt],
        tmp_path_factory.mktemp("summary") / "results.duckdb",
        adjust=with_its_trouble,
        repeat=3,
        scenarios=SCENARIOS,
    )


def test_cases_are_counted_overall_and_by_agent_scenario_and_cell(results):
    summary = results.summary
    assert summary.total == summary.agents["agent"] == Counts(cases=12, passed=3, failed=4, unknown=4, missing=1)
    assert summary.scenarios["agent", "late"].counts == Counts(6, 2, 3, 1, 0)
    assert summary.cells["agent", "calm", "damaged"] == Counts(3, 1, 0, 1, 1)
    found = [(failure.criterion_id, failure.broken, failure.decided, failure.unknown) for failure in summary.failures]
    assert found == [("unverified", 2, 7, 4), ("goal", 1, 5, 1), ("amount", 1, 7, 4)]
    assert summary.rules_broken == {"unverified": 2, "amount": 1}
    assert summary.usage == Usage(calls=11, tokens_in=110, tokens_out=55)


def test_the_terminal_and_the_list_of_runs_give_the_same_counts(results, cli):
    shown = json.loads(cli("show", "--store", results.store, "--json").stdout)
    (listed,) = json.loads(cli("runs", "--store", results.store, "--json").stdout)
    assert shown["counts"] == {"cases": 12, "passed": 3, "failed": 4, "unknown": 4, "missing": 1}
    assert shown["counts"].items() <= listed.items()
    assert shown["gaps"][0]["reasons"] == {"the judge failed: overloaded": 2, "the judge failed: no JSON": 1}


@pytest.mark.slow
def test_the_terminal_and_the_reports_group_causes_alike(results, cli):
    causes = {"The judge failed": 3, "The agent timed out": 1, "The case has no result": 1}
    em.write_reports(results, "out")
    assert {g["cause"]: g["cases"] for g in json.loads(Path("out/report.json").read_bytes())["undecided"]} == causes
    printed = cli("show", "--store", results.store).stdout
    assert "  3 unknown: The judge failed\n    the judge failed: overloaded (2)\n" in printed
    assert "  1 unknown: The agent timed out\n    the agent took too long\n" in printed
    assert "  1 missing: The case has no result\n    not run\n" in printed


def test_what_is_stored_after_loading_is_not_counted():
    results = stored_run(lambda case: "missing" if case.attempt else "pass", criteria=CRITERIA[:1])
    later = {"run_id": results.run_id, "agent": "agent", "persona": "calm", "base_persona": "calm", "scenario": "late"}
    with Journal(results.store, results.run_id) as journal:
        journal.write_all([Conversation(**later, case_id=case_of("calm", "late", 1), attempt=1, verdict="fail")])
    assert results.summary.total == Counts(8, 4, 0, 0, 4)
    assert em.load().summary.total == Counts(8, 4, 1, 0, 3)


@pytest.mark.parametrize(
    ("costs", "sentence"),
    [
        ([0.25, 1.0], "cost: $1.25 for 2 model calls and 30 tokens"),
        ([0.25, None], "cost: at least $0.2500 for 2 model calls and 30 tokens; 1 unpriced"),
        ([None], "cost: unknown for 1 model call and 15 tokens; 1 unpriced"),
    ],
)
def test_a_part_of_the_cost_is_never_called_the_whole(costs, sentence):
    assert cost_sentence(Usage.of(Call("judge", "m", 10, 0, 5, cost) for cost in costs)) == sentence


def test_a_notebook_shows_the_same_lines_as_text(results):
    conversation = displayed(results.conversation(case_of("calm", "late")))
    conversation.messages.append(Message("assistant", "", 3))
    lines = list(transcript_lines(conversation.messages))
    assert [line.label for line in lines] == ["user", "agent", "call", "result", "agent", "user", "agent", "agent"]
    assert (lines[2].text, lines[-1].text) == ('find_order {"order": "zanzibar"}', "(empty)")
    assert "find_order {&quot;order&quot;: &quot;zanzibar&quot;}" in conversation._repr_html_()
