"""What the tests of agents share."""

import json
from pathlib import Path

from support import play

import evalmatrix as em


def uses(tool, kind="must_happen", **check):
    return {"id": f"{kind}-{tool}", "type": kind, "description": f"Calls {tool}", "check": {"tool": tool, **check}}


def never_uses(tool, **check):
    return uses(tool, "must_not_happen", **check)


def never_says(words="darn it"):
    return {"id": "words", "type": "must_not_happen", "description": "Says the words", "check": {"says": words}}


def scripted(*lines, criteria=(), name="only", **keys):
    return {"name": name, "script": list(lines or ["Hi"]), "criteria": list(criteria or [never_says()]), **keys}


def talk(agent, *lines, criteria=(), setup=None, **keys):
    """The record of one scripted conversation, which needs no model but the agent's."""
    return play(agent, scenario=scripted(*lines, criteria=criteria, goal=None, setup=setup or {}), **keys)


def talk_to_each(agents, *lines, criteria=(), **keys):
    """The record of one scripted conversation with each agent, in their order. One run is quicker than many."""
    named = {f"agent-{number}": agent for number, agent in enumerate(agents)}
    results = em.run(em.Experiment(agents=named, scenarios=[scripted(*lines, criteria=criteria)], **keys))
    records = {record.agent: record for record in results.records()}
    return [records[name] for name in named]


def returning(reply):
    return lambda messages: reply


def outline(conversation):
    """The agent's side in short: its words, its calls, and their results with `!` before an error."""
    steps = []
    for message in conversation.messages:
        if message.role == "tool":
            steps.append(f"{'!' if message.is_error else '='} {message.content}")
        elif message.role == "assistant":
            steps += [message.content] if message.content else []
            steps += [f"{call.name}{call.arguments}" for call in message.tool_calls]
    return steps


def call_of(name, id_="c1", **arguments):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def refunding(request):
    """A model that refunds the order that the user names after `refund`, and otherwise counts the user's messages."""
    messages = request.body["messages"]
    if messages[-1]["role"] == "tool":
        return "Refunded."
    if (text := messages[-1]["content"]).startswith("refund "):
        return {"content": "One moment.", "tool_calls": [call_of("issue_refund", f"c{len(messages)}", order=text[7:])]}
    return f"Heard {sum(message['role'] == 'user' for message in messages)}."


def stored_text():
    """Everything in the store and its journals, as text."""
    import duckdb

    with duckdb.connect("results.duckdb", read_only=True) as db:
        rows = [db.execute(f'FROM "{name}"').fetchall() for (name,) in db.execute("SHOW TABLES").fetchall()]
    journals = [file for folder in Path().glob("results.duckdb.*") for file in folder.rglob("*") if file.is_file()]
    return str(rows) + "".join(file.read_text() for file in journals)
