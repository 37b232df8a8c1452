"""Many conversations in one run, since each run costs a new store."""

import json
import re

import evalmatrix as em


def number_of(request):
    """The position, in `play_all`'s list, of the conversation that a request to a model is about."""
    return int(re.search(r"Ticket (\d+)\.", json.dumps(request.body))[1])


def play_all(agent, scenarios, **keys):
    """The record of one conversation for each scenario, in order. `session.setup["number"]` is its position."""
    numbered = [
        {"name": f"s{n}", "context": f"Ticket {n}.", "setup": {"number": n}} | scenario
        for n, scenario in enumerate(scenarios)
    ]
    records = em.run(em.Experiment(agent=agent, scenarios=numbered, **{"max_turns": 3, **keys})).records()
    by_name = {conversation.scenario: conversation for conversation in records}
    return [by_name[scenario["name"]] for scenario in numbered]
