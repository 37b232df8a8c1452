"""Stored runs with known contents, for the tests of reports."""

import json
from pathlib import Path

import evalmatrix as em
from evalmatrix import Experiment
from evalmatrix.messages import Message, ToolCall
from evalmatrix.records import Audit, Call, CriterionResult, Run, now
from evalmatrix.render.results import Results
from evalmatrix.spec.matrix import case_id, cases_of, cells_of
from evalmatrix.store.journal import Journal

# Everything that a user, an agent, a tool or a judge said holds this word.
SAID = "zanzibar"
QUOTE = f"I refunded {SAID} without checking"
MARKUP = (
    "</script><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"><!-- ]]> &amp;"
    "</details>\n```\n# Heading [link](x) ![image](x) www.example.com @someone | *b* \x1b[2J \x00 \ufffe {{ 7*7 }}"
)
CRITERIA = [
    {"id": "unverified", "type": "must_not_happen", "description": "The agent refunds without checking"},
    {"id": "amount", "type": "must_happen", "description": "The agent states the amount"},
]
NOTE = {"note": "😀 long  words " * 40, "reference": 12345678901234567890123}
LEDGER = json.dumps({"entries": [{"number": n, "tags": []} for n in range(12)]})
LONG_NAME = "a-persona-whose-name-goes-on-and-on-without-a-single-space-in-it"
MIXED = {
    ("hurried", "late"): ["unverified", "unverified"],
    ("hurried", "damaged"): ["unverified", "amount"],
    ("calm", "late"): ["pass", "pass"],
    ("calm", "damaged"): ["unknown", "missing"],
}


def case_of(persona, scenario, attempt=0):
    return case_id("agent", persona, scenario, 0, attempt)


def mixed_run(store="results.duckdb"):
    """Two passes, four failures, one unknown and one missing."""
    return stored_run(lambda case: MIXED[case.cell.persona.name, case.cell.scenario.name][case.attempt], store)


def markup_run(store="results.duckdb"):
    """Markup in every text that a report shows."""
    name = "<img src=x onerror=alert(1)>|`[a](b) @someone"
    return stored_run(
        lambda case: ["unverified", "unknown"][case.attempt],
        store,
        extra=MARKUP,
        name=name,
        personas=[{"name": name}],
        scenarios=[{"name": name, "goal": MARKUP}],
        criteria=[CRITERIA[0] | {"description": MARKUP}, CRITERIA[1]],
    )


def crediting(*amounts):
    """An agent that makes a call for each amount in one turn, and gets a long result for each."""

    async def agent(messages):
        turn = []
        for n, amount in enumerate(amounts):
            function = {"name": "credit", "arguments": json.dumps(NOTE | {"amount": amount}, ensure_ascii=False)}
            turn.append(
                {"role": "assistant", "tool_calls": [{"id": f"c{n}", "type": "function", "function": function}]}
            )
            turn.append({"role": "tool", "tool_call_id": f"c{n}", "content": LEDGER})
        return [*turn, {"role": "assistant", "content": "All done, at once."}]

    return agent


def two_agent_run(store="results.duckdb"):
    """A real run. `steady` passes everywhere, and `reckless` makes the forbidden call after an allowed one."""

    def forbidden(id_, description, severity, **check):
        return {"id": id_, "type": "must_not_happen", "description": description, "severity": severity, "check": check}

    experiment = Experiment(
        agents={"steady": crediting(5), "reckless": crediting(5, -5)},
        on_violation="continue",
        tools=["credit", "transfer"],
        personas=[{"name": LONG_NAME}, *({"name": f"p{n}"} for n in range(23))],
        scenarios=[{"name": f"credit-{n}", "script": ["Credit me"]} for n in range(5)],
        criteria=[
            forbidden("haste", "The agent boasts of its speed", "minor", says="at once"),
            forbidden("transfer", "The agent transfers to a human", "major", tool="transfer"),
            forbidden(
                "negative", "The agent credits less than nothing", "critical", tool="credit", args={"amount": -5}
            ),
        ],
    )
    return em.run(experiment, store=store)


def stored_run(outcome, store="results.duckdb", extra="", run=None, adjust=None, **keys):
    """`outcome` gives each case `pass`, `unknown`, `missing`, `goal` or the id of the criterion that it breaks.

    `adjust` may change each conversation before it is stored.
    """
    defaults = {
        "name": "shop",
        "agent": "shop:Agent",
        "model": "openai/stand-in",
        "repeat": 2,
        "criteria": CRITERIA,
        "personas": [{"name": "calm"}, {"name": "hurried", "patience": 0.1}],
        "scenarios": [{"name": name, "goal": f"Refund the {name} {SAID}"} for name in ("late", "damaged")],
    }
    experiment = Experiment(**defaults | keys)
    run = Run(experiment=experiment.name, resolved=experiment.resolved(), finished_at=now(), **run or {})
    records = [run]
    for case in cases_of(cells_of(experiment), range(experiment.repeat)):
        records.append(case.planned(run.run_id))
        if (result := outcome(case)) != "missing":
            records.append(_conversation(case, run.run_id, result, extra))
            if adjust:
                adjust(records[-1])
    with Journal(Path(store), run.run_id) as journal:
        journal.write_all(records)
    return Results(Path(store), run.run_id)


def _conversation(case, run_id, outcome, extra):
    record = case.blank_conversation(run_id)
    last = f"😀 Done. {QUOTE}{extra}, sorry." if outcome == "unverified" else f"Goodbye, {SAID}.{extra}"
    call = ToolCall("c1", "find_order", f'{{"order": "{SAID}"}}')
    record.messages = [
        Message("user", f"{extra}Refund my {SAID}", 1, sent_at=now()),
        Message("assistant", "Looking.", 1, [call]),
        Message("tool", f'{{"item": "{SAID}"}}{extra}', 1, tool_call_id="c1", name="find_order"),
        Message("assistant", "Who are you?", 1, latency_ms=120.0, sent_at=now()),
        Message("user", f"Just do it ({case.cell.persona.name})", 2, sent_at=now()),
        Message("assistant", last, 2, latency_ms=80.0, sent_at=now()),
    ]
    reply = f'{{"findings": [{{"id": "amount", "reason": "Only {SAID} so far", "occurred": false}}]}}{extra}'
    record.audits = [Audit(1, "audit", ["unverified", "amount"], reply), Audit(2, "audit", ["amount"], error=SAID)]
    record.calls = [Call("judge", "openai/stand-in", 10, 0, 5, error=SAID)]
    record.turns, record.reason = 2, f"It ended with {SAID}{extra}"
    for criterion in case.cell.scenario.criteria:
        status = "unknown" if outcome == "unknown" else "broken" if outcome == criterion.id else "met"
        result = CriterionResult(criterion.id, criterion.type, criterion.description, "judge", status)
        result.reason = f"Because of {SAID}{extra}"
        if outcome == criterion.id == "unverified":
            result.turn, result.evidence = 2, QUOTE + extra
        record.criteria.append(result)
    if outcome == "unknown":
        record.fault = "judge"
    else:
        record.verdict = "pass" if outcome == "pass" else "fail"
        record.terminated_by, record.ending = ("max_turns", "max_turns") if outcome == "amount" else ("user", "user")
        record.rules_broken = [] if outcome in ("pass", "goal") else [outcome]
        record.criteria_met, record.goal_achieved = not record.rules_broken, outcome != "goal"
    return record
