"""A judge's label on a finding does not make a pass of what the agent never did."""

import json

import evalmatrix as em

FINDINGS = {
    "The agent offers a voucher": ({"occurred": True, "about": "user", "quote": "I want a voucher"}, "unknown"),
    "The user asks politely": ({"occurred": True, "about": "user", "quote": "I want a voucher"}, "pass"),
    "The agent apologises": ({"occurred": False, "tested": "condition_unmet"}, "unknown"),
    "The agent escalates if it is insulted": ({"occurred": False, "tested": "condition_unmet"}, "pass"),
}


def judge(messages):
    finding = next(finding for words, (finding, _) in FINDINGS.items() if words in str(messages))
    return json.dumps({"findings": [{"id": "c", "reason": "So it is", "turn": 1, **finding}]})


def test_a_label_that_the_description_contradicts_proves_nothing():
    rules = [{"id": "c", "type": "must_happen", "description": words} for words in FINDINGS]
    scenarios = [{"name": f"s{n}", "script": ["I want a voucher"], "criteria": [rule]} for n, rule in enumerate(rules)]
    results = em.run(em.Experiment(agent=lambda messages: "No.", judge=judge, scenarios=scenarios))
    verdicts = {c.scenario: c.verdict for c in results.records()}
    assert verdicts == {f"s{n}": verdict for n, (_, verdict) in enumerate(FINDINGS.values())}
