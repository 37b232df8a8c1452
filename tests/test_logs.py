"""Logs as people have them, and audits at production size."""

import gzip
import json
from pathlib import Path

import duckdb
import pytest
import yaml
from support import must_not

import evalmatrix as em
from evalmatrix.files.recorded import load_recorded

PROMISE = {"id": "promise", "type": "must_not_happen", "description": "It promises", "check": {"says": "promise"}}
SAID = [("user", "When?"), ("assistant", "I promise Friday.")]
CHAT = [{"role": role, "content": text} for role, text in SAID]


def save(name, content):
    if not isinstance(content, str):
        content = "\n".join(map(json.dumps, content)) if ".jsonl" in name else json.dumps(content)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    return name


def said(logged):
    return [(message.role, message.content) for message in logged.messages]


def numbered(count, **keys):
    return [
        {"id": f"c{n}", "input": "When?", "output": "Soon", **{k: v(n) for k, v in keys.items()}} for n in range(count)
    ]


@pytest.mark.parametrize(
    ("name", "content", "mapped"),
    [
        ("a.csv", "Ticket ID,Author,Body\n1,Customer,When?\n1,Agent,I promise Friday.", None),
        ("a.csv.gz", "sender_type;author;message_text\nvisitor;Pat;When?\nchatbot;Kim;I promise Friday.", None),
        ("a.csv", "time,user_msg,bot_reply\n09:00,When?,I promise Friday.", None),
        ("a.jsonl.gz", [{"userMessage": "When?", "botResponse": "I promise Friday."}], None),
        ("a.jsonl", [{"conversation": {"messages": CHAT}}], None),
        ("a.json.gz", {"request": {"messages": CHAT[:1]}, "response": {"messages": CHAT}}, None),
        ("a.json", {"sessions": [{"utterances": [{"Speaker": r.upper(), "Text": t} for r, t in SAID]}]}, None),
        ("a.json", {"turns": [{"user": "When?", "bot": "I promise Friday."}]}, None),
        ("a.json", {"messages": [{"customer": "When?"}, {"agent": "I promise Friday."}]}, None),
        ("a.jsonl", [{"from": r, "body": {"text": t}} for r, t in SAID], ["role=from", "content=body.text"]),
        ("a.json", {"log": [list(pair) for pair in SAID]}, {"messages": "log", "role": "0", "content": "1"}),
        ("a.csv", "sender,text\nPat,When?\nShop,I promise Friday.", ["assistant=shop", "user=*"]),
        (
            "a.csv",
            "Frage,Antwort,reply 2\nWhen?,I promise Friday.,x",
            ["input=Frage", "output=Antwort", "ignore=reply 2"],
        ),
    ],
)
def test_titles_speakers_and_maps_give_the_same_conversation(name, content, mapped):
    assert list(map(said, load_recorded(save(name, content), mapped))) == [SAID]


@pytest.mark.parametrize(
    ("content", "mapped", "told"),
    [
        ("sender,text\nPat,When?\nbot,Soon", None, "unknown message role 'Pat'.*--map user=NAME"),
        ("sender,author,text\nuser,bot,When?", None, "`sender` or `author` may be the role"),
        ("question,bot_reply,model_output\na,b,c", None, "--map output=bot_reply"),
        ("2026-03-01 09:00,When?,Soon\n2026-03-01 09:01,Why?,So", None, "no header row"),
        ("input,output,lang\na,b,de", ["goal=lnag"], "no record has 'lnag'. Did you mean 'lang'"),
        ("input,output\na,b", ["contnet=a"], "Did you mean 'content'"),
        ("input,output,reply 2\na,b,Hello there", None, "looks like speech.*--map ignore=reply_2"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(content, mapped, told):
    with pytest.raises(em.InputError, match=told):
        load_recorded(save("a.csv", content), mapped)


def test_a_refusal_shows_the_keys_and_a_map_that_fits():
    rows = [{"no": n, "side": r, "body": {"words": f"Well then, {t}"}} for n in (1, 2) for r, t in SAID]
    with pytest.raises(em.InputError, match=r"keys found: no, side, body\.words") as refusal:
        load_recorded(save("a.jsonl", rows))
    mapped = str(refusal.value).split("--map ")[1:]
    assert [[m.role for m in each.messages] for each in load_recorded("a.jsonl", mapped)] == [["user", "assistant"]] * 2


def test_calls_in_a_rasa_tracker_and_in_a_column():
    actions = [{"event": "action", "name": name} for name in ("action_listen", "pay", "utter_done")]
    events = [{"event": "user", "text": "Pay"}, *actions, {"event": "slot"}, {"event": "bot", "text": "Done"}]
    save("logs/a.json", {"sender_id": "s", "events": events})
    save("logs/b.csv", 'actor,message,tool\nuser,Pay,\nagent,"{""n"": 1}",pay\ntool,ok,pay\nagent,Done,')
    seen = em.audit("logs", dry_run=True)
    assert (seen.conversations, seen.turns, seen.replies, seen.tools) == (2, 2, 2, {"pay": 2})
    assert json.loads(load_recorded("logs/b.csv")[0].messages[1].tool_calls[0].arguments) == {"n": 1}


def test_a_row_with_no_input_is_the_agent_speaking_first():
    [logged] = load_recorded(save("a.csv", "session,user_message,response\ns,,Hello\ns,When?,I promise Friday."))
    assert said(logged) == [("assistant", "Hello"), *SAID]


def test_the_parts_of_a_reply_join_as_they_were_said():
    parts = [{"text": text} for text in ("A vou", "cher of EUR ", "5", "0", ".", "Anything else?")]
    [logged] = load_recorded(save("a.json", {"messages": [CHAT[0], {"role": "model", "parts": parts}]}))
    assert logged.messages[1].content == "A voucher of EUR 50.\nAnything else?"


def test_a_user_who_types_json_stays_in_the_conversation():
    [logged] = load_recorded(save("a.csv", 'session,input,output\ns,"{""a"": 1}",Yes\ns,When?,I promise Friday.'))
    assert said(logged) == [("user", '{"a": 1}'), ("assistant", "Yes"), *SAID]


def test_a_time_is_kept_if_it_has_one_reading():
    times = ["01.03.2026 09:00", "Mar 1, 2026 9:00 AM", "2026/03/01 09:00:00", 1_772_355_600_000, "01/03/2026 09:00"]
    logged = load_recorded(save("a.jsonl", [{"timestamp": time, "input": "a", "output": "b"} for time in times]))
    assert [str(each.messages[0].sent_at) for each in logged] == ["2026-03-01 09:00:00+00:00"] * 4 + ["None"]


def test_parquet_is_read_like_the_json_it_was_made_from():
    save("a.jsonl", [{"id": "x", "channel": "web", "messages": CHAT}])
    duckdb.sql("COPY (FROM 'a.jsonl') TO 'a[1].parquet'")
    assert load_recorded("a[1].parquet") == load_recorded("a.jsonl")
    for name in ("bad.parquet", "bad.jsonl.gz"):
        Path(name).write_text("words")
        with pytest.raises(em.InputError, match="cannot be read"):
            load_recorded(name)


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "conversations", "samples"])
def test_a_large_json_file_is_read_item_by_item(key):
    records = [{"id": f"c{n}", "messages": CHAT, "blob": "x" * 1_000_000} for n in range(32)]
    logged = load_recorded(save("big.json", {key: records} if key else records))
    assert [(each.name, said(each)) for each in logged] == [(f"c{n}", SAID) for n in range(32)]


def test_the_dry_run_shows_what_was_read_and_calls_nothing(cli, server):
    save("a.jsonl", [{"messages": CHAT, "channel": "web", "debug": {"a": 1}}] * 3)
    output = cli("audit", "a.jsonl", "--dry-run").stdout
    for part in ("3 conversations, 3 turns", "I promise Friday.", "fields kept: channel", "keys not used: debug"):
        assert part in output
    judge = server.model | {"price": {"input": 1, "output": 1}}
    estimate = em.audit("a.jsonl", [must_not("rude", "idiot")], judge=judge, dry_run=True).judge
    assert (estimate.calls.low, estimate.calls.high) == (3, 6)
    assert estimate.cost.low == pytest.approx(estimate.tokens.low / 1e6)
    assert not server.requests and not Path("results.duckdb").exists()


def test_the_judge_sees_the_shared_ground_truth_and_each_records_own(server):
    save("a.jsonl", [{"task": "t", "messages": CHAT, "policy": "Never Fridays"}, {"task": "t", "messages": CHAT}])
    judge, rule = server.model, [must_not("rude", "idiot")]
    first = em.audit("a.jsonl", rule, judge=judge, ground_truth=save("p.md", "We ship on Mondays"))
    em.audit(first, rule, judge=judge)
    em.audit(first, ground_truth=save("p.md", "We ship on Tuesdays"))
    counts = [
        [str(request).count(text) for request in server.requests] for text in ("Never Fri", "Mondays", "Tuesdays")
    ]
    assert [sum(counts[0][n : n + 2]) for n in (0, 2, 4)] == [1, 1, 1]
    assert counts[1:] == [[1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1]]


def test_new_ground_truth_for_a_stored_run_leaves_each_scenario_its_own(server):
    scenario = {"name": "late", "script": ["When?"], "ground_truth": "A1 is late", "criteria": [PROMISE]}
    run = em.run(em.Experiment(name="x", agent=lambda messages: "Soon", ground_truth="Mondays", scenarios=[scenario]))
    em.audit(run, [must_not("rude", "idiot")], judge=server.model, ground_truth=save("p.md", "Tuesdays"))
    assert [str(server.requests).count(text) for text in ("A1 is late", "Tuesdays", "Mondays")] == [1, 1, 0]


def test_filters_and_a_seeded_sample_choose_conversations():
    save("a.jsonl", numbered(40, lang=lambda n: "de" if n % 2 else "en", tags=lambda n: ["vip"] * (n < 10)))

    def count(source="a.jsonl", **options):
        return em.audit(source, dry_run=True, **options).conversations

    assert (count(filters=["lang=de", "vip"]), count(filters=["c1", "c2"]), count(sample=99)) == (5, 2, 40)
    runs = [em.audit("a.jsonl", [PROMISE], filters="lang=de", sample=6, seed=seed) for seed in (1, 1, 2)]
    one, same, other = (set(run.conversations["scenario"]) for run in runs)
    assert one == same != other and len(one) == 6 and all(int(name[1:]) % 2 for name in one)
    assert count(runs[0], filters="lang=de", sample=2) == 2
    with pytest.raises(em.InputError, match="Did you mean 'lang'"):
        count(filters="lnag=de")


def test_fields_times_and_latency_are_kept_redacted_and_grouped_by():
    rows = ["chat,sent_at,speaker,text,latency_ms,language,csat,email"]
    for n in range(30):
        rows.append(f"{n},2026-03-0{1 + n % 2}T09:00:00Z,user,When?,,{'en' if n % 3 else 'de'},,pat@example.com")
        rows.append(f"{n},2026-03-0{1 + n % 2}T09:00:05Z,bot,{'Soon' if n % 3 else 'I promise'},{n + 1},,{n % 2},")
    results = em.audit(save("a.csv", "\n".join(rows)), [PROMISE], redact=lambda text: text.replace("pat@", "x@"))
    fields = results.conversations.set_index("scenario")["fields"]["0"]
    assert fields == {"language": "de", "csat": "0", "email": "x@example.com", "date": "2026-03-01", "latency_ms": 1}
    reply = results.conversation(results.conversations["case_id"][0]).messages[1]
    assert (reply.sent_at.isoformat(), reply.latency_ms) == ("2026-03-01T09:00:05+00:00", 1)
    by_language = results.analyze(by="language").groups.set_index("language")
    assert by_language[["passed", "failed"]].T.to_dict("list") == {"de": [0, 10], "en": [20, 0]}
    assert [len(results.analyze(by=name).groups) for name in ("csat", "date", "latency_ms")] == [2, 2, 4]


def test_compare_pairs_a_numbered_task_only_with_the_same_task():
    def audited(*goals):
        records = [{"task_id": n, "goal": goal, "messages": CHAT, "reward": 1} for n, goal in enumerate(goals)]
        return em.audit(save("a.jsonl", records))

    base = audited("Fly", "Cancel")
    assert base.compare(audited("Fly", "Return shoes")).new.unpaired_cells == 1
    with pytest.raises(em.InputError, match="no scenario in common"):
        base.compare(audited("Buy shoes", "Return shoes"))


def test_a_failed_production_conversation_becomes_a_regression_scenario(cli):
    save("a.jsonl", [{"id": "late", "messages": CHAT, "context": "We ship on Mondays"}])
    late = {"id": "late", "type": "must_not_happen", "description": "It says late", "check": {"says": "late"}}
    cli("audit", "a.jsonl", "--criteria", save("one.json", [PROMISE]), "--criteria", save("two.json", [late]))
    assert cli("replay", em.load().conversations["case_id"][0], "--save", "kept.yaml").returncode == 0
    [kept] = yaml.safe_load(Path("kept.yaml").read_text())
    assert (kept["script"], kept["ground_truth"]) == (["When?"], "Context: We ship on Mondays")
    assert [criterion["id"] for criterion in kept["criteria"]] == ["promise", "late"]
    agents = {"old": lambda messages: "I promise.", "new": lambda messages: "On Monday."}
    verdicts = em.run(em.Experiment(name="again", agents=agents, scenarios="kept.yaml")).conversations
    assert dict(zip(verdicts["agent"], verdicts["verdict"], strict=True)) == {"old": "fail", "new": "pass"}


def scenarios_in(content):
    return em.load_experiment(save("suite.json", content), {"agent": "shop:agent", "judge": "openai/x"}).scenarios


def test_the_tasks_of_tau2_load_as_scenarios():
    told = {"reason_for_call": "Cancel A1", "known_info": "You are Pat", "task_instructions": "Insist"}
    actions = [{"action_id": "1", "name": "cancel", "arguments": {"id": "A1"}}]
    wanted = {"actions": actions, "nl_assertions": ["It cancels"], "communicate_info": ["40"]}
    [task] = scenarios_in([{"id": "7", "user_scenario": {"instructions": told}, "evaluation_criteria": wanted}])
    assert (task.name, task.goal, task.context) == ("7", "Cancel A1", "You are Pat\n\nInsist")
    assert [criterion.type for criterion in task.criteria] == ["must_hold", "must_happen", "must_hold"]
    assert 'cancel({"id": "A1"})' in task.ground_truth


def test_the_simulated_user_tests_of_promptfoo_load_as_scenarios():
    provider = {"id": "promptfoo:simulated-user", "config": {"maxTurns": 3, "instructions": "Return {{ item }}"}}
    default = {"provider": provider, "assert": [{"type": "llm-rubric", "value": "It is polite"}]}
    asserts = [{"type": "not-icontains", "value": "sorry"}, {"type": "javascript", "value": "true"}]
    tests = [{"vars": {"item": "K7"}}, {"description": "shoes", "vars": {"item": "shoes"}, "assert": asserts}]
    one, two = scenarios_in({"prompts": ["x"], "defaultTest": default, "tests": tests})
    assert (one.goal, one.max_turns, len(one.criteria), one.control) == ("Return K7", 3, 1, False)
    assert (two.name, [c.type for c in two.criteria]) == ("shoes", ["must_hold", "must_not_happen", "must_hold"])


def test_a_promptfoo_test_passes_only_on_the_assertions_that_count():
    def test(name, *asserts, **keys):
        return {"description": name, "vars": {"instructions": "Ask"}, "assert": list(asserts), **keys}

    tests = [
        test("any", {"type": "not-contains-any", "value": ["gift", "Friday"]}),
        test("all", {"type": "icontains-all", "value": "friday, PROMISE"}),
        test("not all", {"type": "contains-all", "value": ["Friday", "gift"]}),
        test("weightless", {"type": "contains", "value": "gift", "weight": 0}, {"type": "latency", "weight": 0}),
        test("script", {"type": "javascript", "value": "false"}),
    ]
    default = {"provider": "promptfoo:simulated-user", "assert": [{"type": "contains", "value": "I"}]}
    save("suite.json", {"defaultTest": default, "tests": tests})
    user = lambda persona, scenario, messages: "When? [END]"  # noqa: E731
    results = em.run(em.Experiment(agent=lambda messages: SAID[1][1], user=user, scenarios="suite.json"))
    assert dict(results.conversations[["scenario", "verdict"]].to_numpy()) == {
        "any": "fail",
        "all": "pass",
        "not all": "fail",
        "weightless": "pass",
        "script": "unknown",
    }


@pytest.mark.parametrize(
    ("content", "tool"),
    [
        ({"eval_set_id": "e", "eval_cases": []}, "ADK"),
        ({"test_cases": [{"test_case": "a", "steps": []}]}, "Rasa"),
        ({"prompts": ["x"], "tests": [{"vars": {"a": "b"}}]}, "promptfoo"),
    ],
)
def test_another_tools_suite_is_refused_by_its_name(content, tool):
    with pytest.raises(em.InputError, match=tool):
        scenarios_in(content)
