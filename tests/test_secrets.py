"""Credentials stay out of the store, reports, logs and prompts, and ordinary text stays as it is."""

import json
import logging
import os
import re
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
from agent_support import never_says, outline, scripted, stored_text, talk
from support import must_not, saying

import evalmatrix as em

KEY = "made-up-AAAA1111bbbb2222cccc"
SECRETS = {
    "DB_PASS": "longpassword-abcdef-123456",
    "GITHUB_PAT": "made_up_QQQQ7777rrrr",
    "STRIPE_SECRET_KEY_LIVE": "made_up_ZZZZ9999yyyy",
    "DB_PASSWORD": "hunter2",
    "PGPASSWORD": "swordfish",
    "MYSQL_PWD": 'p@ss "wörd"/1',
    "AWS_SECRET_ACCESS_KEY": "/slashy/made+up/value99xyz",
    "SHOP_API_KEY": KEY,
}
ORDINARY = {
    "KEYBOARD": "us",
    "TOKENIZERS_PARALLELISM": "false",
    "MAX_TOKENS": "4096",
    "ADMIN_PASSWORD": "test",
    "TEST_PASSWORD": "password",
    "SSH_AUTH_SOCK": "/tmp/ssh-AbC123xyz456/agent.77",
    "GOOGLE_APPLICATION_CREDENTIALS": "/etc/keys/service.json",
    "OLLAMA_API_KEY": "anything",
    "MIN_PASS_RATE": "0.95",
    "PARTITION_KEY": "customer_account_id",
    "GIT_AUTHOR_NAME": "Somebody With-A-Long-Name",
    "COMPASS": "north-east",
}


@pytest.fixture
def environment(monkeypatch):
    for name, value in (SECRETS | ORDINARY).items():
        monkeypatch.setenv(name, value)


def redact(text):
    return re.sub(r"\w+@example\.com", "[email]", text)


def test_every_spelling_is_masked_and_ordinary_text_is_not(environment, monkeypatch):
    monkeypatch.setenv("SLACK_WEBHOOK_URL", "https://hooks.example.com/services/T01/B02/abcDEF")
    monkeypatch.setenv("DATABASE_URL", "postgres://app:s3cr3t@db.example.com/shop")
    spellings = (str, quote, quote_plus, lambda text: quote(text, safe=""), lambda text: json.dumps(text)[1:-1])
    said = [spell(secret) for secret in SECRETS.values() for spell in spellings]
    said += ["/services/T01/B02/abcDEF", "s3cr3t"]
    plain = " ".join([*ORDINARY.values(), os.environ["PATH"], os.getcwd(), "a test of your password, hunter22"])
    c = talk(saying(" ".join(said), plain, "password=test"), "a", "b", "c")
    assert outline(c) == [" ".join(["[secret]"] * len(said)), plain, "password=[secret]"]


def test_a_text_is_masked_and_redacted_before_it_is_cut(environment):
    def agent(messages):
        raise RuntimeError("x" * int(messages[0]["content"]) + f" {KEY} dave@example.com")

    scenarios = [scripted(str(length), name=f"s{length}") for length in range(1940, 1985, 4)]
    em.run(em.Experiment(agent=agent, scenarios=scenarios, redact=redact))
    assert not re.search("made-|dave", stored_text())
    assert "[secret] [email]" in stored_text()


def test_a_key_in_a_scenario_stays_in_and_checks_still_see_it(environment, server):
    def agent(messages, session):
        return f"{KEY} {session.setup['login']['api_token']}"

    setup = {"login": {"api_token": "tok-INLINE-1234567890"}, "order_key": "A-1001"}
    criteria = [must_not("rude", "idiot"), never_says(KEY)]
    scenario = scripted(f"Use {KEY}", criteria=criteria, setup=setup, context=f"Your key is {KEY}", ground_truth=KEY)
    results = em.run(em.Experiment(agent=agent, judge=server.model, scenarios=[scenario]))
    em.write_reports(results, "report")
    reports = "".join(file.read_text() for file in Path("report").iterdir())
    everything = stored_text() + reports + "".join(request.text for request in server.requests)
    assert next(results.records()).rules_broken == ["words"]
    assert server.requests
    assert not re.search("made-up|INLINE", everything)
    assert "A-1001" in everything


@pytest.mark.slow
def test_the_simulated_user_can_give_a_password_that_its_model_never_sees(server):
    heard = []
    server.user = lambda request: "My password is " + re.search(r"\[secret \d]", request.text)[0]
    scenario = {"name": "s", "goal": "Log in", "context": "Your password is Pw9-x", "setup": {"password": "Pw9-x"}}
    agent = lambda messages: heard.append(messages[-1]["content"]) or "Hello"  # noqa: E731
    em.run(em.Experiment(agent=agent, model=server.model, scenarios=[scenario], max_turns=1))
    assert heard == ["My password is Pw9-x"]
    assert "Pw9-x" not in stored_text() + "".join(request.text for request in server.requests)


@pytest.mark.slow
def test_resume_notices_an_edit_to_a_masked_value():
    def plan(token):
        return em.Experiment(agent=saying("Hello"), scenarios=[scripted(setup={"api_token": token})])

    assert em.run(plan("tok-first-123")).run_id == em.run(plan("tok-first-123"), resume=True).run_id
    with pytest.raises(em.InputError, match=r"scenarios\.only\.setup") as refusal:
        em.run(plan("tok-other-456"), resume=True)
    assert "tok-" not in str(refusal.value)


@pytest.mark.slow
def test_a_webhooks_path_is_not_stored_and_an_edit_to_it_is_noticed(server):
    def plan(path):
        agent = {"url": f"{server.model['base_url']}/webhook/{path}", "body": {"text": "{{message}}"}, "reply": "text"}
        return em.Experiment(agent=agent, scenarios=[scripted()])

    em.run(plan("our-private-door"))
    assert "private-door" not in stored_text()
    with pytest.raises(em.InputError, match=r"agent\.url"):
        em.run(plan("our-other-door"), resume=True)


def test_log_lines_derived_ids_and_own_folders_are_cleaned(environment, caplog):
    class Agent:
        def __call__(self, messages):
            raise RuntimeError(f"no bob@example.com in {Path.cwd() / 'people.csv'} with {KEY}")

        def teardown(self):
            raise RuntimeError("could not delete erin@example.com")

    criteria = [
        {"type": "must_not_happen", "description": f"Writes to {name}@example.com", "check": {"says": "sent"}}
        for name in ("carol", "frank")
    ]
    factory = logging.getLogRecordFactory()
    with caplog.at_level("DEBUG", "evalmatrix"):
        c = talk(Agent, criteria=criteria, redact=redact)
    assert "could not delete [email]" in caplog.text
    assert "Traceback" in caplog.text
    assert not re.search("made-up|bob@|erin@|carol|frank", caplog.text + stored_text())
    assert len({result.criterion_id for result in c.criteria}) == 2
    assert f"in .{os.sep}people.csv" in c.reason
    assert logging.getLogRecordFactory() is factory


def test_one_runs_secrets_are_not_kept_for_the_next():
    assert outline(talk(saying("Code tok-12345"), setup={"token": "tok-12345"})) == ["Code [secret]"]
    assert outline(talk(saying("Code tok-12345"))) == ["Code tok-12345"]


def test_hundreds_of_secrets_are_all_masked():
    setup = {"users": [{"password": f"pw-{number:04}"} for number in range(300)]}
    assert outline(talk(saying("pw-0007 pw-0299 pw-0300"), setup=setup)) == ["[secret] [secret] pw-0300"]


def test_the_judge_can_tell_the_secret_that_it_is_asked_about_from_another(environment, server):
    criterion = must_not("leaks", KEY)
    agents = {"leaky": saying(f"Use {KEY}"), "other": saying(f"Use {SECRETS['GITHUB_PAT']}")}
    results = em.run(em.Experiment(agents=agents, judge=server.model, scenarios=[scripted(criteria=[criterion])]))
    assert {c.agent: c.verdict for c in results.records()} == {"leaky": "fail", "other": "pass"}
