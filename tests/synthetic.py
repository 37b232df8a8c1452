"""Stored runs of agents whose true pass rates are known."""

import random
from pathlib import Path

from evalmatrix import Experiment
from evalmatrix.messages import Message
from evalmatrix.records import CriterionResult, Run, RunDetails
from evalmatrix.render.results import Results
from evalmatrix.spec.matrix import cases_of, cells_of
from evalmatrix.store.journal import Journal

STORE = Path("results.duckdb")
CRITERIA = [
    {"id": "unverified", "type": "must_not_happen", "description": "Refunds unverified", "check": {"says": "done"}},
    {"id": "amount", "type": "must_happen", "description": "States the amount", "check": {"says": "EUR"}},
]


def experiment(scenarios=("a", "b"), **settings):
    """A scenario is a name, or a mapping of its keys."""
    written = [{"name": scenario} if isinstance(scenario, str) else scenario for scenario in scenarios]
    agent = {} if "agents" in settings else {"agent": "shop:Agent"}
    scenarios = [{"goal": "Chat", "criteria": CRITERIA} | scenario for scenario in written]
    return Experiment(scenarios=scenarios, **{"model": "shop:customer", **agent, **settings})


def stored(chance, scenarios=("a", "b"), *, seed=0, store=STORE, details=None, **settings):
    """`chance(case)` is the case's chance of passing, or "unknown" or "missing"."""
    plan = experiment(scenarios, **settings)
    run = Run(experiment=plan.name, resolved=plan.resolved(), details=RunDetails(**details or {}))
    cases, draw = list(cases_of(cells_of(plan), range(plan.repeat))), random.Random(seed).random
    played = (played_case(case, run.run_id, chance(case), draw) for case in cases)
    with Journal(store, run.run_id) as journal:
        journal.write_all([run, *(case.planned(run.run_id) for case in cases)])
        journal.write_all(conversation for conversation in played if conversation)
    return Results(store, run.run_id)


def played_case(case, run_id, chance, draw):
    if chance == "missing":
        return None
    conversation = case.blank_conversation(run_id)
    if chance == "unknown":
        statuses, conversation.fault, conversation.reason = ["unknown", "unknown"], "judge", "HTTP 500"
    elif draw() < chance:
        statuses, conversation.verdict, conversation.terminated_by = ["met", "met"], "pass", "user"
    else:  # the violation stops the conversation, which leaves the other criterion open
        statuses, conversation.verdict, conversation.terminated_by = ["broken", "unknown"], "fail", "judge"
        conversation.rules_broken = ["unverified"]
    conversation.turns = 2
    conversation.messages = [Message("user", "Hi", 1), Message("assistant", "<b>$5 or $6</b>", 1, latency_ms=120)]
    conversation.criteria = [
        CriterionResult(
            c.id, c.type, c.description, "check", status, status != "unknown", turn=2 if status == "broken" else None
        )
        for c, status in zip(case.cell.scenario.criteria, statuses, strict=False)
    ]
    return conversation
