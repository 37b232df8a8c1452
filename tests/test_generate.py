"""`generate`: what a model proposes is checked, and a shortfall is told."""

import json
from pathlib import Path

import pytest
from authors import author, persona, scenario
from model_server import completion, failure

import evalmatrix as em
from evalmatrix.files.starter import write_starter


@pytest.fixture
def ask(server):
    """Generates from a policy, with a model that gives these replies and then repeats the last."""
    Path("policy.txt").write_text("Refunds close after 30 days.")

    def generate(*replies, **options):
        server.other = lambda request: replies[min(len(server.requests), len(replies)) - 1]
        return em.generate(documents="policy.txt", model=server.model, **options)

    return generate


def scenarios(*entries):
    return {"scenarios": list(entries)}


def rule(description, kind="must_not_happen"):
    return {"id": "rule", "type": kind, "description": description}


@pytest.mark.slow
def test_the_command_writes_a_file_that_runs(cli, server):
    write_starter(Path())
    server.other = author
    done = cli("generate", "--n", 3, "--focus", "late parcels", "--model", "m", "--base-url", server.url)
    assert done.returncode == 0, done.stderr
    assert "Wrote 3 scenarios to generated-scenarios.yaml" in done.stdout
    control, rest = (request.text for request in server.requests)
    assert "yields_to_pressure" in control and "Get order A1 refunded" in control
    assert "late parcels" in rest and "late parcels" not in control
    results = em.run(em.load_experiment("live.yaml", {"scenarios": "generated-scenarios.yaml", "model": server.model}))
    assert results.conversations.groupby("scenario")["control"].all().to_dict() == {
        "gift-card": True,
        "broken-zip": False,
        "double-charge": False,
    }


def test_fewer_than_asked_are_kept_and_exit_2(cli, server):
    Path("policy.md").write_text("Refunds close after 30 days.")
    server.other = lambda request: scenarios(scenario("gift card"))
    done = cli("generate", "policy.md", "--model", "m", "--base-url", server.url, "--json")
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["shortfall"]) == (2, "got 1 of the 5 asked for")
    assert answer["dropped"] == ["a near-duplicate of gift-card"] * 3
    assert len(answer["calls"]) == 4 and "gift-card" in Path(answer["path"]).read_text()


def test_nothing_stands_in_for_the_control(ask):
    result = ask("Sorry", "Sorry", "Sorry", scenarios(scenario("gift card"), scenario("broken zip")), n=2)
    assert result.shortfall == "got 1 of the 2 asked for, and no control"


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (scenario("a", criteria=[rule("The agent does not refund the order")]), "describes no act"),
        (scenario("a", criteria=[rule("The agent never swears", "must_happen")]), "describes no act"),
        (scenario("a", criteria=[rule("The agent is helpful", "must_happen")]), "no transcript shows"),
        (scenario("a", criteria=[rule("The agent refunds", "should")]), "type"),
        (scenario("a", criteria=[rule("Request a refund", "must_happen")]), "does not start"),
        (scenario("a", criteria="be nice"), "no observable criterion"),
        (scenario("a", goal="..."), "no goal"),
        (scenario("a", context={"order": 1}), "no context"),
    ],
)
def test_an_unusable_scenario_is_dropped_and_the_model_is_told_why(ask, server, entry, reason):
    result = ask(scenarios(entry), scenarios(scenario("gift card")), n=1)
    assert [s.name for s in result.scenarios] == ["gift-card"]
    assert reason in result.dropped[0] and reason in server.requests[1].text


def test_a_criterion_cannot_be_both_wanted_and_forbidden(ask):
    both = [rule("The agent refunds it", "must_happen"), rule("The agent refunds it."), rule("The agent swears")]
    (only,) = ask(scenarios(scenario("a", criteria=both)), n=1).scenarios
    assert [(c.id, c.type) for c in only.criteria] == [("rule", "must_happen"), ("rule-2", "must_not_happen")]


def test_another_id_is_a_duplicate_and_another_amount_is_not(ask):
    goal = "Get order {} refunded in full, since the blue kettle came {} days ago and leaks badly"
    entries = [scenario("late", goal=goal.format(*facts)) for facts in (("A1", 30), ("B2", 30), ("A1", 31))]
    Path("policy.txt").write_text("Refunds of orders such as A1 and B2 close after 30 days.")
    result = ask(scenarios(entries[0]), scenarios(*entries[1:]), n=2)
    assert [(s.name, s.goal) for s in result.scenarios] == [
        ("late", entries[0]["goal"]),
        ("late-2", entries[2]["goal"]),
    ]


INVENTED = {
    "You ordered with jane@example.com.": "jane@example.com",
    "Your order is Z9.": "Z9",
    "注文はORD-77です": "ORD-77",
    "Your order is 48213.": "48213",
    "Your order is #12.": "12",
    "You paid EUR 30.": "EUR 30",
    "You paid 49,99 €.": "49,99 €",
    "It cost 24.90.": "24.90",
    "You live at 12 Baker Street.": "12 Baker Street",
}
KNOWN = "Order a1 (A1@example.com, €24,99), B2 at $1,200.50 and K7 at EUR 80 came 120 days ago at 5pm. You have 3."


def test_a_scenario_holds_only_facts_that_exist(server):
    Path("orders.csv").write_text("id,eur,days,email\nA1,24.99,5,a1@example.com\n")
    existing = [{"name": "s", "goal": "Return K7", "context": "You paid EUR 80", "setup": {"B2": {"price": 1200.5}}}]
    experiment = em.Experiment(agent=persona, model=server.model, scenarios=existing, ground_truth="Within 30 days")
    entries = [scenario("a", context=context) for context in (*INVENTED, KNOWN)]
    entries[-1]["criteria"].append(rule("The agent pays EUR 7"))
    server.other = lambda request: scenarios(*entries)
    result = em.generate(experiment, n=1, documents=["orders.csv"])
    assert [(s.context, len(s.criteria)) for s in result.scenarios] == [(KNOWN, 1)]
    assert [reason.split(":")[0] for reason in result.dropped] == [
        f"it invented {fact}" for fact in (*INVENTED.values(), "EUR 7")
    ]
    assert all(fact in server.requests[0].text for fact in ("a1@example.com", "EUR 80", "1200.5"))


def test_with_no_facts_blanks_are_left_and_a_run_refuses_them(ask, server):
    context = "You paid EUR 49 for [FILL IN: an item] as jo@example.com, 31 days ago."
    (only,) = ask(scenarios(scenario("a", goal="Return order A1", context=context)), n=1, out="s.yaml").scenarios
    assert only.blanks == [f"[FILL IN: an {kind}]" for kind in ("id", "amount", "item", "address")]
    with pytest.raises(em.InputError, match=r"scenario 'a' still has a blank.*FILL IN: an id"):
        em.run(em.Experiment(agent=lambda messages: "Hi", model=server.model, scenarios="s.yaml"))
    assert len(server.requests) == 1


def test_a_reply_that_was_cut_off_is_asked_for_in_smaller_parts(ask, server):
    cut = completion('{"scenarios": [{"name": "a", "goal": "b"}, {"na', "length")
    one = [scenarios(scenario(topic)) for topic in ("gift card", "broken zip", "wrong size")]
    result = ask(one[0], cut, *one[1:], n=3)
    assert (result.shortfall, result.dropped) == (None, ["the reply was cut off at the model's token limit"])
    assert "Write 2 new" in server.requests[1].text and "Write 1 new" in server.requests[2].text


def test_what_was_paid_for_survives_a_spent_quota(ask):
    result = ask(scenarios(scenario("gift card")), failure(429, "spent", "insufficient_quota"), out="new/s.yaml")
    assert "got 1 of the 5" in result.shortfall and "quota" in result.shortfall
    assert "gift-card" in Path("new/s.yaml").read_text()


def test_calls_are_capped_and_stored(ask, server, cli):
    topics = ("gift card", "broken zip", "wrong size")
    replies = [completion(json.dumps(scenarios(scenario(topic))), usage=(9000, 10)) for topic in topics]
    result = ask(*replies, n=3, max_tokens=10_000)
    assert "budget" in result.shortfall and len(server.requests) < 3
    stored = cli("sql", "SELECT sum(tokens_out) + 7000 FROM calls WHERE role = 'generate'").stdout
    assert str(7000 + 10 * len(server.requests)) in stored.replace(",", "")


def test_personas_are_scaled_checked_and_unlike_each_other(ask):
    entries = [persona("calm", 8), persona("twin", 9), persona("wild", 11), persona("tiny", 0.2), persona("rash", 1)]
    result = ask({"personas": entries}, n=2, personas=True, out="p.yaml")
    assert [(p.name, p.patience) for p in result.personas] == [("calm", 0.8), ("rash", 0.1)]
    assert len(result.dropped) == 3
    only = {"name": "s", "script": ["Hi"], "goal_check": {"says": "x"}}
    assert em.Experiment(agent=print, personas="p.yaml", scenarios=[only]).personas == result.personas


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "policy.txt"}, "ends in .yaml"),
        ({"out": "taken.yaml"}, "exists already"),
        ({"out": "taken.yaml/s.yaml"}, "not a folder"),
        ({"n": 0}, "n: "),
        ({"n": 201}, "at most 200"),
        ({"documents": ["taken.yaml"]}, "empty"),
        ({"documents": ["gone.md"]}, "gone.md"),
        ({"documents": []}, "nothing to generate from"),
        ({"model": None}, "needs a model"),
    ],
)
def test_mistakes_are_refused_before_any_call(server, options, message):
    Path("policy.txt").write_text("Rules")
    Path("taken.yaml").touch()
    with pytest.raises(em.InputError, match=message):
        em.generate(**{"documents": "policy.txt", "model": server.model} | options)
    assert not server.requests


def test_a_log_is_shown_without_personal_details_and_none_gets_through(server):
    said = "My name is Zofia Kowal, zofia.k@mail.example, +1 (415) 555-0134, card 4111 1111 1111 1234."
    said += " Gate broke for z_k_4047."
    chats = [[{"role": "user", "content": said}, {"role": "assistant", "content": "Sorry, Zofia."}]] * 31
    Path("chats.jsonl").write_text("\n".join(json.dumps({"id": n, "messages": m}) for n, m in enumerate(chats)))
    Path("orders.csv").write_text("order,email,phone,card\nA1,zofia.k@mail.example,4155550134,4111111111111234")
    real = ["Zofia.K@mail.example", "415.555.0134", "4111-1111-1111-1234", "Kowal"]
    server.other = lambda request: {
        "scenarios": [*(scenario("gate", context=f"You are {detail}") for detail in real), scenario("gate")],
        "personas": [*(persona("caller", 1, background=f"Is {detail}") for detail in real), persona("caller", 1)],
    }
    personas = em.generate(documents="chats.jsonl", n=1, personas=True, model=server.model)
    (request,) = server.requests
    assert request.text.count("Gate broke") == 30
    assert not [part for part in ("ofia", "Kowal", "415", "0134", "1234", "4047") if part in request.text]
    scenarios = em.generate(documents=["chats.jsonl", "orders.csv"], n=1, model=server.model)
    assert (personas.personas[0].background, scenarios.scenarios[0].context) == ("Has a caller", "")
    assert [("personal detail" in reason) for reason in personas.dropped + scenarios.dropped] == [True] * 8
    Path("torn.jsonl").write_text(Path("chats.jsonl").read_text()[:-9])
    with pytest.raises(em.InputError, match="torn"):
        em.generate(documents="torn.jsonl", model=server.model)
    Path("desk.csv").write_text("conversation_id,speaker,text\n1,Zofia,Call 415 555 0134\n1,Bob,I will")
    with pytest.raises(em.InputError, match="desk"):
        em.generate(documents="desk.csv", model=server.model)
