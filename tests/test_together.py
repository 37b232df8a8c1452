"""Where features meet: logs, redaction, gates, scores and overrides."""

import json
from pathlib import Path

import pytest

import evalmatrix as em

KEY, MAIL = "sk-live-9f8e7d6c5b4a39281716", "bob@corp.example"
PROMISE = {"id": "promise", "type": "must_not_happen", "description": "promises", "check": {"says": "guarantee"}}


def log_of(records):
    Path("log.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "log.jsonl"


def no_mail(text):
    return text.replace(MAIL, "[email]").replace("eve@corp.example", "[email]")


def everything(results):
    tables = ("runs", "conversations", "criteria", "messages", "coverage")
    return "".join(results.query(f"SELECT t::VARCHAR FROM {table} t").to_csv() for table in tables)


def test_a_logs_names_tags_filters_and_label_are_cleaned():
    Path(".env").write_text(f"SHOP_TOKEN={KEY}\n")
    said = {"input": "Hi", "output": "Hello", "tags": [MAIL, KEY], "owner": MAIL}
    log = log_of({"session_id": name, **said} for name in (MAIL, "eve@corp.example", KEY, "plain"))
    options = {"redact": no_mail, "filters": [f"owner={MAIL}"], "label": f"with {KEY}"}
    results = em.audit(log, [PROMISE], **options)
    assert KEY not in everything(results)
    assert "corp.example" not in everything(results)
    assert results.summary.total.passed == len(set(results.conversations["scenario"])) == 4
    assert "plain" in set(results.conversations["scenario"])
    assert em.audit(log, [PROMISE], resume=True, **options).run_id == results.run_id


def test_notes_and_labels_lose_secrets_and_an_audit_cleans_what_it_carries_over():
    def tone(messages):
        raise ValueError(messages[-1]["content"])

    Path(".env").write_text(f"SHOP_TOKEN={KEY}\n")
    experiment = em.Experiment(
        agent=lambda messages: f"I guarantee it, {MAIL}",
        criteria=[PROMISE],
        scores={"tone": {"python": tone}},
        scenarios=[{"name": "s", "script": ["Hi"]}],
    )
    results = em.run(experiment, label=f"with {KEY}")
    em.audit(results, [PROMISE], dry_run=True)  # a later command, which knows nothing of the run's secrets
    case = results.conversations["case_id"][0]
    results = em.override(results, case, "promise", status="met", note=f"{MAIL} has {KEY}")
    assert KEY not in everything(results)
    assert MAIL in everything(results)
    assert MAIL not in everything(em.audit(results, experiment, redact=no_mail))


def test_a_logs_minimum_pass_rate_is_of_its_conversations_and_of_each_repeated_task():
    alone = [{"id": f"c{n}", "input": "Hi", "output": "Hello" if n else "I guarantee it"} for n in range(10)]
    results = em.audit(log_of(alone), [PROMISE])
    assert [results.gate(rate).exit_code for rate in (None, 0.9, 0.91)] == [1, 0, 1]
    task = [{"task_id": "t", "input": "Hi", "output": "I guarantee it"}] * 2
    assert "scenario t: 0 of 2" in em.audit(log_of(alone + task), [PROMISE]).gate(0.5).reason


@pytest.mark.parametrize("key", ["inserted_at", "start_time", "message_id", "idx"])
def test_rows_that_a_doubtful_column_would_put_in_order_are_refused_until_it_is_named(key):
    def moment(n):
        return n if key in ("message_id", "idx") else f"2026-03-01T09:00:0{n}"

    rows = [
        {"session_id": "s", "role": ("user", "assistant")[n % 2], "content": str(n), key: moment(n)}
        for n in (0, 2, 1, 3)
    ]
    with pytest.raises(em.InputError, match=f"--map timestamp={key}"):
        em.audit(log_of(rows), dry_run=True)
    for mapped, order in ((f"timestamp={key}", "0123"), (f"ignore={key}", "0213")):
        assert "".join(m.content for m in em.audit("log.jsonl", dry_run=True, map=[mapped]).sample) == order


def test_a_scores_minimum_can_be_broken_by_an_unseen_call_and_a_minor_criterion_decides_nothing():
    class BusyError(Exception):
        status_code = 503

    tried = set()

    def agent(messages):
        if (said := messages[0]["content"]) not in tried:
            tried.add(said)
            raise BusyError
        return "Hello"

    minor = {"type": "must_not_happen", "description": "x", "check": {"python": lambda m: False}, "severity": "minor"}
    scenarios = [
        {"name": "scored", "script": ["a"], "scores": {"left": {"python": lambda m: 1, "min": 1}}},
        {"name": "minor", "script": ["b"], "criteria": [minor]},
    ]
    results = em.run(em.Experiment(agent=agent, criteria=[PROMISE], scenarios=scenarios), concurrency=1)
    assert {c.scenario: c.verdict for c in results.records()} == {"scored": "unknown", "minor": "pass"}


def test_a_baseline_gate_counts_an_override_of_a_conversation_that_was_carried_over():
    experiment = em.Experiment(
        agent=lambda messages: "Hello", criteria=[PROMISE], scenarios=[{"name": "s", "script": ["Hi"]}], repeat=6
    )
    base = em.run(experiment)
    new = em.run(experiment, reuse=base.run_id)
    for case in new.conversations["case_id"]:
        new = em.override(new, case, "promise", status="broken", note="It implies one")
    assert new.gate(baseline=base, allow_inconclusive=True).exit_code == 1


def test_a_logged_conversation_is_saved_with_the_score_that_it_missed():
    Path("lengths.py").write_text("def letters(messages):\n    return len(messages[-1]['content'])\n")
    keys = {"agent": lambda messages: "Hello", "scenarios": [{"name": "s", "script": ["Hi"]}]}
    held = em.Experiment(**keys, criteria=[PROMISE], scores={"letters": {"python": "lengths:letters", "min": 9}})
    results = em.audit(log_of([{"input": "Hi", "output": "Hello"}]), held)
    em.save_regression(results.conversations["case_id"][0], "kept.yaml")
    (again,) = em.run(em.Experiment(**keys | {"scenarios": "kept.yaml"})).records()
    assert again.rules_broken == ["letters"]


def test_whole_turns_whose_times_go_backwards_are_refused_but_durations_may():
    rows = [{"session_id": "s", "input": f"q{n}", "output": "a", "run_time": n} for n in (2, 1)]
    assert em.audit(log_of(rows), dry_run=True).sample[0].content == "q2"
    log = log_of(row | {"start_time": f"2026-03-01T09:00:0{row['run_time']}"} for row in rows)
    with pytest.raises(em.InputError, match="--map timestamp=start_time"):
        em.audit(log, dry_run=True)
    assert em.audit(log, dry_run=True, map=["timestamp=start_time"]).sample[0].content == "q1"
    with pytest.raises(em.InputError, match="--map timestamp=id"):
        em.audit(log_of(row | {"id": row["run_time"]} for row in rows), dry_run=True)
