import json
import subprocess
import sys

import pytest
from synthetic import CRITERIA, STORE, stored

import evalmatrix as em
from evalmatrix.errors import InputError
from evalmatrix.records import Call, Conversation, PlannedCase, Run
from evalmatrix.store.journal import Journal


def test_the_json_has_rates_and_pass_k(cli):
    passes = {"a": 4, "b": 2, "c": 0}
    stored(lambda case: case.attempt < passes[case.cell.scenario.name], "abc", repeat=4)
    analysis = json.loads(cli("analyze", "--json").stdout)
    assert analysis["pass_rate"]["low"] < analysis["pass_rate"]["estimate"] == 0.5 < analysis["pass_rate"]["high"]
    assert analysis["similar_scenarios"]["low"] < analysis["pass_rate"]["low"]
    assert analysis["pass_at_k"] == pytest.approx({"1": 1 / 2, "2": 11 / 18, "3": 2 / 3, "4": 2 / 3})
    assert analysis["pass_hat_k"] == pytest.approx({"1": 1 / 2, "2": 7 / 18, "3": 1 / 3, "4": 1 / 3})
    assert [cell["scenario"] for cell in analysis["flaky_cells"]] == ["b"]
    assert analysis["violations_by_turn"] == [{"criterion_id": "unverified", "turn": 2, "violations": 6}]
    assert analysis["scorecard"][0]["latency_ms"]["p50"] == 120
    assert analysis["effects"] == []


def test_unknown_and_missing_cases_are_neither_passes_nor_failures_and_cells_weigh_the_same():
    plan = {"a": [1, 1, 1, 1], "b": [0, "unknown", "missing", "missing"]}
    analysis = stored(lambda case: plan[case.cell.scenario.name][case.attempt], repeat=4).analyze()
    rate = analysis.pass_rate
    assert (rate.estimate, rate.passed, rate.failed, rate.unknown, rate.worst, rate.best) == (0.5, 4, 1, 3, 0.5, 7 / 8)
    assert "3 unknown could make it 50.0% to 87.5%" in str(rate)
    amount = analysis.criteria.set_index("criterion_id").loc["amount"]
    assert amount[["estimate", "unknown", "worst", "best"]].tolist() == [
        1,
        4,
        0.5,
        1,
    ]  # one left open by the early stop
    causes = [(group.state, group.reason, group.cases) for group in analysis.coverage.causes]
    assert causes == [("missing", "the run has not finished", 2), ("unknown", "HTTP 500", 1)]
    assert analysis.coverage.sentences()[2].startswith("1 unknown. The judge failed: HTTP 500. For example ")


@pytest.mark.parametrize("outcome", ["unknown", "missing"])
def test_a_run_with_no_verdict_has_no_rate(outcome):
    results = stored(lambda case: outcome, sweep={"patience": [0, 1]})
    analysis = json.loads(json.dumps(results.analyze().to_dict(), allow_nan=False))
    assert [analysis["pass_rate"][key] for key in ("estimate", "low", "high", "worst", "best")] == [None] * 3 + [0, 1]
    assert analysis["effects"][0]["estimate"] is None
    assert analysis["coverage"]["never_audited"] == ["amount", "unverified"]
    assert "run again: unknown; 4 unknown could make it 0% to 100%" in results.analyze()._repr_html_()


def test_rates_by_any_grouping():
    scenarios = [{"name": "a", "tags": ["x", "y"]}, {"name": "b", "tags": ["y"]}, "c"]
    personas = [{"name": "p", "traits": {"low": 0.5}}]
    results = stored(lambda case: case.cell.persona.traits["low"], scenarios, personas=personas, sweep={"low": [0, 1]})
    assert results.analyze("low").groups[["low_level", "estimate"]].to_numpy().tolist() == [[0, 0], [1, 1]]
    by_tag = results.analyze(["tag"]).to_dict()
    assert [(row["tag"], row["passed"]) for row in by_tag["groups"]] == [("x", 1), ("y", 2), (None, 1)]
    assert [row["failed"] for row in by_tag["criteria"] if row["criterion_id"] == "unverified"] == [1, 2, 1]
    with pytest.raises(InputError, match="Did you mean 'scenario'"):
        results.analyze("scenarios")


def test_coverage_names_what_was_never_tried():
    personas = [{"name": "p", "patience": 0.1, "politeness": 0.1}, {"name": "q", "patience": 0.3, "politeness": 0.9}]
    personas.append({"name": "r", "patience": 0.9, "politeness": 0.9})
    coverage = stored(lambda case: 1, "a", personas=personas).analyze().coverage
    assert coverage.untried_ranges["patience"] == [(0.3, 0.9)]
    assert coverage.untried_pairs == [{"patience": "high", "politeness": "low"}]
    assert (coverage.has_control, len(coverage.thin_cells)) == (False, 3)
    control = {"name": "a", "control": True, "goal_check": {"says": "x"}}
    coverage = stored(lambda case: 1, [control], repeat=5).analyze().coverage
    assert (coverage.has_control, len(coverage.thin_cells)) == (True, 0)


def test_names_stay_text_in_the_terminal_and_in_a_notebook(cli):
    name = "<script>[bold]\x1b[2J\nregressed"
    results = stored(lambda case: 0, [{"name": name, "criteria": [CRITERIA[0] | {"description": name}]}])
    printed = cli("analyze").stdout
    assert "<script>[bold]\\x1b[2J\\nregressed" in printed
    assert "\x1b" not in printed
    for shown in (results, results.analyze(), results.conversation(results.coverage["case_id"][0])):
        assert "&lt;script&gt;" in shown._repr_html_()
        assert "<script>" not in shown._repr_html_()


@pytest.mark.slow
def test_a_plain_run_and_its_gate_load_no_statistical_library():
    code = """
import sys, evalmatrix as em
criterion = {"type": "must_happen", "description": "Greets", "check": {"says": "Hello"}}
scenario = {"name": "a", "script": ["Hi"], "criteria": [criterion]}
results = em.run(em.Experiment(agent=lambda message: "Hello", scenarios=[scenario]))
repr(results)
print(results.gate().passed, results.gate(0.5).passed, {"scipy", "matplotlib", "statsmodels"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.endswith("True True set()\n"), done.stderr


@pytest.mark.parametrize(("second_price", "total"), [(0.25, 0.75), (None, None)])
def test_a_call_with_no_price_makes_the_cost_unknown(second_price, total):
    run = Run(experiment="costs")
    case = {"run_id": run.run_id, "case_id": "1", "agent": "a", "persona": "p", "base_persona": "p", "scenario": "s"}
    calls = [Call("user", "m", cost=0.5), Call("judge", "m", cost=second_price)]
    with Journal(STORE, run.run_id) as journal:
        journal.write_all([run, PlannedCase(**case), Conversation(**case, verdict="pass", calls=calls, cost=total)])
    analysis = em.load().analyze()
    assert (analysis.cost["total"], analysis.scorecard[0]["mean_cost"]) == (total, total)
    assert ("cost: $0.7500 for 2" if total else "cost: at least $0.5000 for 2") in analysis._repr_html_()
