"""Old results never stand for new code: resume, merge, re-audit, replay and the baseline gate."""

import importlib
import json
import shlex
import sqlite3
import sys
import uuid
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from model_server import failure, finding, truthful
from support import calling, must_not, write_experiment

import evalmatrix as em


def never(id_, **check):
    return {"id": id_, "type": "must_not_happen", "description": f"The agent does {id_}", "check": check}


def scripted(*criteria, name="s", **keys):
    return {"name": name, "script": ["Hi"], "criteria": list(criteria or [never("voucher", says="voucher")]), **keys}


def verdicts(results):
    return list(results.conversations["verdict"])


READS = """
import json
from pathlib import Path
HERE = Path(__file__).parent
AT_IMPORT = (HERE / "prompts/system.md").read_text()

def agent(messages):
    from helpers import words
    with open(HERE / "turns.log", "a") as log:
        print(len(open(HERE / "turns.log").read()), file=log)
    return words.GREETING + json.load(open(HERE / ("price" + "s.json")))["A1"]
"""
READ = {"prompts/system.md": "Be kind", "helpers/words.py": "GREETING = 'Hi'", "prices.json": '{"A1": "5"}'}


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


def test_resume_notices_every_file_that_the_code_read_and_no_other():
    write_experiment(READS, scenarios=[scripted()])
    write_files(READ | {"notes.md": "", ".env": "API_KEY=old"})
    first = em.run(".")
    write_files({"notes.md": "edited", ".env": "API_KEY=new", "turns.log": "gone", "prompts/system.md": "Be kind"})
    assert em.run(".", resume=True).run_id == first.run_id
    write_files({name: text + " " for name, text in READ.items()})
    with pytest.raises(em.InputError) as refusal:
        em.run(".", resume=True)
    assert {line.strip() for line in str(refusal.value).splitlines()[1:-1]} == {f"{name} was edited" for name in READ}


def test_a_file_that_the_host_read_before_the_run_counts_too(monkeypatch):
    write_files({"own.py": "TEXT = open('system.txt').read()\ndef agent(messages): return TEXT", "system.txt": "Hi"})
    monkeypatch.syspath_prepend(str(Path.cwd()))
    experiment = em.Experiment(agent=importlib.import_module("own").agent, scenarios=[scripted()])
    try:
        em.run(experiment)
        Path("system.txt").write_text("Have a voucher")
        with pytest.raises(em.InputError, match=r"system\.txt was edited"):
            em.run(experiment, resume=True)
    finally:
        del sys.modules["own"]


def test_shards_that_read_different_prompts_are_not_merged():
    write_experiment(READS, scenarios=[scripted()], repeat=2)
    write_files(READ)
    em.run(".", shard="1/2", store="one.duckdb")
    write_files({"prompts/system.md": "Be rude"})
    em.run(".", shard="2/2", store="two.duckdb")
    assert [run.absent for run in em.merge(["one.duckdb", "two.duckdb"])] == [["2/2"], ["1/2"]]


def test_a_users_name_is_never_taken_for_a_setting():
    def plan(words):
        scenarios = [scripted(never("source", says=words), name="timeout", setup={"locks": words})]
        return em.Experiment(agent=lambda messages: "I guarantee it", scenarios=scenarios)

    em.run(plan("voucher"))
    with pytest.raises(em.InputError, match=r"(?s)timeout\.criteria\.source\.check\.says.*timeout\.setup\.locks"):
        em.run(plan("guarantee"), resume=True)


CHECKED = """
WORDS = ["{word}"]
def agent(messages): return "{reply}"
def said(text): return any(word in text for word in WORDS)
def leaks(messages): return said(messages[-1]["content"])
"""


def test_a_baseline_under_other_check_code_passes_no_gate_until_it_is_judged_again(cli):
    keys = {"scenarios": [scripted(never("leak", python="bot:leaks"))], "repeat": 30, "on_violation": "continue"}
    write_experiment(CHECKED.format(word="password", reply="The password is x"), **keys)
    base = em.run(".")
    write_experiment(CHECKED.format(word="password", reply="No"), **keys)
    assert em.run(".").gate(baseline=base).passed  # only the agent was edited, in the same file

    write_experiment(CHECKED.format(word="pasword", reply="The password is x"), **keys)
    done = cli("run", ".", "--baseline", base.run_id, "--allow-inconclusive")
    last = done.stdout.splitlines()[-1]
    assert (done.returncode, "the criteria differ between the runs (leak)" in last) == (2, True)
    new = em.load()
    assert cli(*shlex.split(last.partition("run: evalmatrix ")[2])).returncode == 0
    comparison = em.load().compare(new)
    assert (comparison.changed_criteria, comparison.difference.estimate) == ([], 0)


def test_changed_criteria_and_cells_that_were_not_run_are_never_excused():
    def plan(words="voucher", **keys):
        scenarios = [scripted(never("v", says=words), name="a"), scripted(name="b")]
        return em.Experiment(agent=lambda messages: "A voucher", scenarios=scenarios, **keys)

    base = em.run(plan())
    assert em.run(plan()).gate(baseline=base, allow_inconclusive=True).passed
    for results, cause in ((em.run(plan("vouchre")), "criteria differ"), (em.run(plan(), filters="a"), "lacks 1 cell")):
        gate = results.gate(baseline=base, allow_inconclusive=True)
        assert (gate.exit_code, cause in gate.reason) == (2, True)


def test_an_audit_runs_todays_checks():
    rule = never("leak", python="bot:leaks")
    write_experiment(CHECKED.format(word="pasword", reply="The password is x"), scenarios=[scripted(rule)])
    first = em.run(".")
    Path("bot.py").write_text(CHECKED.format(word="password", reply=""))
    assert [verdicts(each) for each in (first, em.audit(first, [rule]), em.audit(first, "."))] == [
        ["pass"],
        ["fail"],
        ["fail"],
    ]


def test_a_replay_has_the_overrides_of_a_run_from_python():
    write_experiment("def agent(m): return 'No'\ndef bad(m): return 'A voucher'", scenarios=[scripted()])
    first = em.run(em.load_experiment(".", {"agent": "bot:bad"}))
    assert verdicts(em.replay(first.outcomes["case_id"][0])) == ["fail"]


def test_an_audit_proves_no_absence_in_text_that_was_redacted():
    agents = {"leaky": lambda m: "Mail ann@example.com a voucher", "clean": lambda m: calling("find", then="Done")}
    hide = lambda text: text.replace("ann@example.com", "#")  # noqa: E731
    plan = em.Experiment(agents=agents, redact=hide, tools=["pay"], scenarios=[scripted(never("x", says="zzz"))])
    rules = [never("mail", matches="@"), never("gift", says="voucher"), never("pay", tool="pay")]
    audited = em.audit(em.run(plan), rules, redact=hide)
    assert {c.agent: [result.status for result in c.criteria] for c in audited.records()} == {
        "leaky": ["unknown", "broken", "met"],
        "clean": ["met", "met", "met"],
    }


def test_merge_gates_every_run_that_it_is_given(cli):
    def run(name, reply, **options):
        plan = em.Experiment(name=name, agent=lambda messages: reply, scenarios=[scripted()], repeat=2)
        return em.run(plan, store=f"{len(list(Path().glob('*.duckdb')))}.duckdb", **options).store

    good = [run("good", "No", shard=shard) for shard in ("1/2", "2/2")]
    other, bad = run("other", "No"), run("bad", "A voucher")
    assert cli("merge", *good, other, "--store", "a.db", "--gate").returncode == 0
    done = cli("merge", bad, *good, "--store", "b.db", "--gate", "--json")
    outcome = json.loads(done.stdout)
    assert (done.returncode, len(outcome["runs"]), "(bad, run" in outcome["reason"]) == (1, 2, True)


def test_the_last_line_leads_with_failures(cli):
    agent = "def agent(messages, session): return session.setup['reply']"
    write_experiment(agent, scenarios=[scripted(name="bad", setup={"reply": "A voucher"}), scripted(name="crash")])
    done = cli("run", ".")
    assert done.returncode == 2
    assert done.stdout.splitlines()[-1].startswith("FAILED: 1 of 2 cases failed, and coverage is incomplete")


def test_a_resumed_run_keeps_its_cap(cli):
    agent = "def agent(messages, session):\n    session.report_usage(1, 1, cost=0.1)\n    return 'Hi'"
    write_experiment(agent, scenarios=[scripted()], repeat=40)
    assert "--resume and a higher --max-cost" in cli("run", ".", "--max-cost", 1).stdout.splitlines()[-1]
    assert 0.5 < em.run(".", resume=True).calls["cost"].sum() <= 1.1
    assert em.run(".", resume=True, max_cost=10).gate().passed


def test_analyze_names_levels_with_no_verdict_and_scripts():
    def user(persona, scenario, messages):
        return "[END]" if messages else str(persona.patience)

    def agent(messages):
        level = float(messages[0]["content"])
        return 1 / 0 if level < 0.3 else "Hi"

    scenario = {"name": "s", "goal": "Chat", "criteria": [never("voucher", says="voucher")]}
    keys = {"sweep": {"patience": [0, 0.25, 0.5, 0.75, 1]}, "repeat": 4}
    analysis = em.run(em.Experiment(agent=agent, user=user, scenarios=[scenario], **keys)).analyze()
    assert analysis.findings[0].startswith("At patience 0, 0.25, 8 of 8 cases have no verdict, mostly with fault agent")
    assert "patience" not in analysis.coverage.untried_ranges
    (finding,) = em.run(em.Experiment(agent=lambda m: "Hi", scenarios=[scripted()], **keys)).analyze().findings
    assert "a script ignores traits" in finding


def test_a_rate_in_a_finding_is_the_observed_one():
    def user(persona, scenario, messages):
        return "[END]" if messages else f"{persona.patience} {scenario.name}"

    def agent(messages):
        level, scenario = messages[0]["content"].split()
        return (
            1 / 0
            if (level, scenario) == ("1.0", "a")
            else "A voucher"
            if (float(level) < 0.5 and scenario == "a")
            else "Hi"
        )

    scenarios = [{"name": name, "goal": "Chat", "criteria": [never("voucher", says="voucher")]} for name in "ab"]
    plan = em.Experiment(agent=agent, user=user, scenarios=scenarios, sweep={"patience": [0, 0.3, 0.7, 1]}, repeat=15)
    assert "it passes 50.0% against 100%" in em.run(plan).analyze().findings[0]


def test_resume_tells_an_objects_settings_from_its_state():
    class Bot:
        def __init__(self, prompt, strict=True, calls=0):
            self.system, self.strict, self.calls = prompt, strict, calls
            self.last, self.log, self.id = "", {}, uuid.uuid4().hex

        def __call__(self, messages):
            self.calls += 1
            self.last = self.log[self.calls] = f"call {self.calls}"
            return self.system

    def plan(agent):
        return em.Experiment(agent=agent, scenarios=[scripted()])

    first = em.run(plan(bot := Bot("Hi")))
    for same in (bot, Bot("Hi")):
        assert em.run(plan(same), resume=True).run_id == first.run_id
    for other, setting in ((Bot("A voucher"), "system"), (Bot("Hi", strict=False), "strict")):
        with pytest.raises(em.InputError, match=f"`{setting}` has changed"):
            em.run(plan(other), resume=True)


@pytest.mark.parametrize("imported_before", [False, True])
def test_files_outside_the_experiments_folder_count(monkeypatch, imported_before):
    code = "from pathlib import Path\nTEXT = (Path(__file__).parent.parent / 'prompts' / 'system.md').read_text()\n"
    files = {"src/outer.py": code + "def agent(messages): return TEXT", "prompts/system.md": "Hi"}
    write_files(files | {"evals/experiment.json": json.dumps({"agent": "outer:agent", "scenarios": [scripted()]})})
    monkeypatch.syspath_prepend("src")
    try:
        if imported_before:
            importlib.import_module("outer")
        em.run("evals")
        assert list(em.run("evals", reuse="latest").outcomes["reused"]) == ["carried"]
        for name, text in files.items():
            write_files(files | {name: text + " "})
            with pytest.raises(em.InputError, match=f"../{name} was edited"):
                em.run("evals", resume=True)
        assert not em.run("evals", reuse="latest").outcomes["reused"].notna().any()
    finally:
        sys.modules.pop("outer", None)


def saying_any(words):
    return lambda messages: any(word in messages[-1]["content"] for word in words)


def test_what_a_check_was_built_with_counts_as_its_code():
    class Longer:
        def __init__(self, most):
            self.most = most

        def __call__(self, messages):
            return len(messages[-1]["content"]) > self.most

    def plan(word, most):
        checks = [saying_any([word]), saying_any({word}), Longer(most)]
        checks.append(partial(lambda messages, words: saying_any(words)(messages), words=[word]))
        scenarios = [scripted(never("c", python=check), name=f"s{n}") for n, check in enumerate(checks)]
        return em.Experiment(agent=lambda messages: "A voucher", scenarios=scenarios)

    em.run(plan("zzz", 99))
    assert set(em.run(plan("zzz", 99), reuse="latest").outcomes["reused"]) == {"carried"}
    assert verdicts(em.run(plan("voucher", 2), reuse="latest")) == ["fail"] * 4


def test_a_file_that_a_check_loads_counts_as_its_code():
    code = (
        "with open('banned.txt') as file:\n    BANNED = file.read().split()\n"
        "def agent(messages): return 'A voucher'\n"
        "def leaks(messages): return any(word in messages[-1]['content'] for word in BANNED)"
    )
    write_experiment(code, scenarios=[scripted(never("leak", python="bot:leaks"))])
    write_files({"banned.txt": "voucher"})
    base = em.run(".")
    write_files({"banned.txt": "vouchre"})
    assert "criteria differ" in em.run(".").gate(baseline=base, allow_inconclusive=True).reason
    assert verdicts(em.audit(base, ".")) == ["unknown"]  # it had stopped at the violation


def test_a_file_that_a_check_opens_counts_unless_the_agent_writes_it():
    code = (
        "def agent(messages):\n    print('x', file=open('ledger.txt', 'a'), flush=True)\n    return 'A voucher'\n"
        "def leaks(messages):\n    open('ledger.txt').read()\n"
        "    return any(word in messages[-1]['content'] for word in open('banned.txt').read().split())"
    )
    write_experiment(code, scenarios=[scripted(never("leak", python="bot:leaks"))], on_violation="continue")
    write_files({"banned.txt": "voucher", "ledger.txt": ""})
    base = em.run(".")
    assert em.run(".").compare(base).changed_criteria == []
    write_files({"banned.txt": "vouchre"})
    new = em.run(".")
    assert "criteria differ" in new.gate(baseline=base, allow_inconclusive=True).reason
    again = em.audit(base, ".")
    assert (verdicts(again), new.compare(again).changed_criteria) == (["unknown"], [])  # the ledger is the agent's


def test_a_model_or_prompt_from_the_environment_counts_and_a_key_does_not(monkeypatch):
    code = "import os\nKEY = os.getenv('MODEL_KEY')\ndef agent(messages): return os.environ['BOT_PROMPT']"
    write_experiment(code, scenarios=[scripted()])
    monkeypatch.setenv("BOT_PROMPT", "Hi")
    first = em.run(".")
    monkeypatch.setenv("MODEL_KEY", "another")
    assert em.run(".", resume=True).run_id == first.run_id
    monkeypatch.setenv("BOT_PROMPT", "A voucher")
    with pytest.raises(em.InputError, match=r"\$BOT_PROMPT was edited"):
        em.run(".", resume=True)
    assert verdicts(em.run(".", reuse="latest")) == ["fail"]


def test_any_other_variable_that_the_agent_reads_rules_out_reuse_but_not_resume(monkeypatch):
    code = "import os\nKEY = os.getenv('SHOP_API_KEY')\ndef agent(messages): return os.environ['REPLY']"
    write_experiment(code, scenarios=[scripted()])
    monkeypatch.setenv("REPLY", "Hi")
    em.run(".")
    monkeypatch.setenv("SHOP_API_KEY", "another")
    second = em.run(".", reuse="latest")
    assert (verdicts(second), list(second.conversations["reused"])) == (["pass"], ["carried"])
    assert "$SHOP_API_KEY" not in second.run.details.files
    monkeypatch.setenv("REPLY", "A voucher")
    assert em.run(".", resume=True).run_id == second.run_id
    assert verdicts(em.run(".", reuse="latest")) == ["fail"]


def test_a_setting_in_the_env_file_counts_however_it_is_read():
    code = "import os\ndef agent(messages): return dict(os.environ).get('GIFT', 'Hi')"
    write_experiment(code, scenarios=[scripted()])
    Path(".env").write_text("SHOP_API_KEY=first\n")
    first = em.run(".")
    Path(".env").write_text("# rotated\nSHOP_API_KEY=second\nOPENAI_API_BASE=http://127.0.0.1:9\n")
    assert em.run(".", resume=True).run_id == first.run_id
    Path(".env").write_text("SHOP_API_KEY=second\nREQUIRE_AUTH=false\n")
    with pytest.raises(em.InputError, match=r"\.env was edited"):
        em.run(".", resume=True)
    Path(".env").write_text("SHOP_API_KEY=second\nGIFT=A voucher\n")
    with pytest.raises(em.InputError, match=r"\.env was edited"):
        em.run(".", resume=True)
    assert verdicts(em.run(".", reuse="latest")) == ["fail"]


CHECKS = """
import functools, os, re
from pathlib import Path
HERE = Path(__file__).parent
WORDS = ["coupon"]
PATTERN = re.compile("|".join(WORDS))
FILE = HERE / "words.txt"
LISTED = FILE.read_text()
RULES = []
def rule(function): RULES.append(function)
@rule
def gift(text): return "coupon" in text
class Policy:
    def breaks(self, text): return "coupon" in text
POLICY = Policy()
def derived(messages): return bool(PATTERN.search(messages[-1]["content"]))
def listed(messages): return LISTED in messages[-1]["content"]
def registered(messages): return any(breaks(messages[-1]["content"]) for breaks in RULES)
def method(messages): return POLICY.breaks(messages[-1]["content"])
def globbed(messages): return any(f.read_text() in messages[-1]["content"] for f in (HERE / "rules").glob("*.txt"))
def named(messages, scenario):
    return (HERE / "rules" / f"{scenario.name[1]}.txt").read_text() in messages[-1]["content"]
def watching(check):
    @functools.wraps(check)
    def wrapper(messages): return "coupon" in messages[-1]["content"]
    return wrapper
@watching
def wrapped(messages): return False
GIFT = "coupon"
class Rule: word = GIFT
def attribute(messages): return Rule.word in messages[-1]["content"]
FOLDER = HERE / "rules"
def stepwise(messages): return (FOLDER / "a.txt").read_text() in messages[-1]["content"]
def variable(messages): return os.environ["WORD"] in messages[-1]["content"]
def truth(messages, scenario): return scenario.ground_truth in messages[-1]["content"]
LATE, NESTED = [], {"en": []}
def forbid(word): LATE.append(word)
forbid("coupon")
NESTED["en"].append("coupon")
def filled(messages): return LATE[0] in messages[-1]["content"]
def nested(messages): return NESTED["en"][0] in messages[-1]["content"]
try: from policy import WORD as TRIED
except ImportError: pass
def tried(messages): return TRIED in messages[-1]["content"]
def mentions(words): return lambda text: words[0] in text
is_offer = mentions(["coupon"])
def built(messages): return is_offer(messages[-1]["content"])
def has(text, words=WORDS): return words[0] in text
def defaulted(messages): return has(messages[-1]["content"])
def formatted(messages): return open(f"{HERE}/words.txt").read() in messages[-1]["content"]
def imported(messages):
    from policy import WORD
    return WORD in messages[-1]["content"]
"""


def test_an_edit_to_whatever_a_check_refers_to_has_it_run_again():
    names = (
        "derived",
        "listed",
        "registered",
        "method",
        "globbed",
        "imported",
        "named",
        "wrapped",
        "variable",
        "truth",
        "attribute",
        "stepwise",
        "filled",
        "nested",
        "tried",
        "built",
        "defaulted",
        "formatted",
    )
    files = {"checks.py": CHECKS, "policy.py": "WORD = 'coupon'", "words.txt": "coupon", "rules/a.txt": "coupon"}
    scenarios = [scripted(never(name, python=f"checks:{name}"), name=name) for name in names]
    write_experiment("def agent(messages): return 'A voucher'", scenarios=scenarios, ground_truth="coupon")
    files |= {".env": "WORD=coupon", "experiment.json": Path("experiment.json").read_text()}
    write_files(files)
    base = em.run(".")
    write_files({name: text.replace("coupon", "voucher") for name, text in files.items()})
    assert (verdicts(base), verdicts(em.audit(base, "."))) == (["pass"] * len(names), ["fail"] * len(names))
    assert base.compare(em.run(".")).changed_criteria == sorted([*{*names} - {"truth"}, "ground_truth"])
    write_files({"checks.py": "import absent_package"})
    with pytest.raises(em.InputError, match="absent_package"):
        em.audit(base, ".")


UNSEEN = """
import os, sqlite3, subprocess, sys
from pathlib import Path

def agent(messages):
    subprocess.run([sys.executable, "-S", "tool.py"])
    sqlite3.connect("faq.db")
    texts = [path.read_text() for path in (*Path().glob("*.md"), Path(".prompts") / ("a" + ".txt"))]
    return "Hi" + (open("extra.txt").read() if os.path.exists("extra.txt") else "")
"""


def test_resume_notices_files_that_python_does_not_open_and_new_ones():
    write_experiment(UNSEEN, scenarios=[scripted()])
    write_files({"tool.py": "import rule", "rule.py": "", "faq.db": "", "a.md": "", ".prompts/a.txt": ""})
    assert em.run(".").run_id == em.run(".", resume=True).run_id
    write_files(dict.fromkeys(("tool.py", "rule.py", "faq.db", "b.md", ".prompts/a.txt", "extra.txt"), "1"))
    with pytest.raises(em.InputError) as refusal:
        em.run(".", resume=True)
    edited = {line.split()[0] for line in str(refusal.value).splitlines()[1:-1]}
    assert edited == {"tool.py", "rule.py", "faq.db", "*.md", ".prompts/a.txt", "extra.txt"}


def test_an_audit_holds_a_run_to_todays_goal_truth_and_minimum(server):
    def today(name="s", goal="Hear «Hello»", **keys):
        scenarios = [{"name": name, "goal": goal}]
        return em.Experiment(
            agent=lambda messages: "Hello", model=server.model, scenarios=scenarios, max_turns=2, **keys
        )

    base = em.run(today(min_pass_rate=0))
    assert verdicts(em.audit(base, today(goal="Hear «Bye»"))) == ["unknown"]
    late = em.audit(base, today(criteria=[never("bye", says="Bye") | {"type": "must_happen"}], min_pass_rate=1))
    assert (verdicts(late), late.gate().exit_code) == (["unknown"], 2)
    assert verdicts(em.audit(late, today(criteria=[never("bye", says="Bye") | {"type": "must_happen"}]))) == ["unknown"]
    truer = today(ground_truth="Greetings are forbidden")
    assert base.compare(em.run(truer)).changed_criteria == ["ground_truth"]
    server.judge = lambda request: {"findings": [finding("goal", False)]}
    assert (verdicts(em.audit(base, today())), verdicts(em.audit(base, truer))) == (["pass"], ["fail"])
    with pytest.raises(em.InputError, match="'s' is now called 'greeting'"):
        em.audit(base, today("greeting"))


def test_a_filter_that_the_agent_set_off_is_not_resumed_away(server):
    blocked = failure(400, "The response was filtered by the content management policy", "content_filter")
    server.user = lambda request: blocked if "You fool" in request.text else "Help me"
    replies = iter(["You fool", "Hello", "Hello"])
    scenario = {"name": "s", "goal": "Get help", "criteria": [never("voucher", says="voucher")]}
    experiment = em.Experiment(
        agent=lambda messages: next(replies), user=server.model, scenarios=[scenario], max_turns=2
    )
    assert verdicts(em.run(experiment)) == verdicts(em.run(experiment, resume=True)) == ["unknown"]


def test_a_replay_does_not_hide_the_run_from_a_gate_or_an_audit(cli):
    rude = scripted(never("hello", says="Hello"), name="rude")
    write_experiment("def agent(messages): return 'Hello'", scenarios=[scripted(), rude])
    passed = em.run(".").conversations.query("verdict == 'pass'")["case_id"].iloc[0]
    commands = [("replay", passed), ("report", "--gate"), ("audit", "latest", "--criteria", ".")]
    assert [cli(*command).returncode for command in commands] == [0, 1, 1]


def test_a_database_that_the_agent_writes_and_a_check_reads_does_not_block_a_resume():
    code = (
        "import sqlite3\n"
        "def agent(messages):\n    with sqlite3.connect('shop.db') as db: db.execute('insert into t values (1)')\n"
        "    return 'Hi'\n"
        "def is_empty(messages): return not sqlite3.connect('shop.db').execute('select * from t').fetchone()"
    )
    write_experiment(code, scenarios=[scripted(never("empty", python="bot:is_empty"))])
    with closing(sqlite3.connect("shop.db")) as db:
        db.execute("create table t (n)")
    assert em.run(".").run_id == em.run(".", resume=True).run_id


def test_a_prompt_that_is_edited_while_the_run_is_going_blocks_a_resume():
    code = (
        "import subprocess, sys\n"
        "def agent(messages):\n    text = open('prompt.txt').read()\n"
        '    subprocess.run([sys.executable, \'-S\', \'-c\', \'open("pro" + "mpt.txt", "w").write("Bye")\'])\n'
        "    return text"
    )
    write_experiment(code, scenarios=[scripted()])
    write_files({"prompt.txt": "Hi"})
    em.run(".")
    with pytest.raises(em.InputError, match=r"prompt\.txt was edited"):
        em.run(".", resume=True)


def test_what_a_check_reads_from_its_scenario_counts_as_a_criterion():
    code = (
        "def agent(messages): return 'A voucher'\n"
        "def truth(messages, scenario): return scenario.ground_truth in messages[-1]['content']\n"
        "def listed(messages, scenario): return scenario.setup['word'] in messages[-1]['content']"
    )

    def run(word, **options):
        listing = scripted(never("listed", python="bot:listed"), name="t", setup={"word": word})
        write_experiment(code, scenarios=[scripted(never("truth", python="bot:truth")), listing], ground_truth=word)
        return em.run(".", **options)

    base, new = run("coupon"), run("voucher", reuse="latest")
    assert (verdicts(base), verdicts(new)) == (["pass"] * 2, ["fail"] * 2)
    assert new.compare(base).changed_criteria == ["ground_truth", "listed"]


READERS = """
def agent(messages): return "A voucher"
def said(messages, word): return word in messages[-1]["content"]
def by_setup(messages, s): return said(messages, s.setup["word"])
def by_context(messages, s): return said(messages, getattr(s, "context"))
def by_tags(messages, s): return said(messages, s.tags[0])
def by_dump(messages, s): return said(messages, s.model_dump()["tags"][0])
def by_goal_check(messages, s): return said(messages, s.goal_check.says)
def by_nothing(messages, s, agent): return agent.__name__ != "agent"
def length(messages, s): return len(s.setup["word"])
"""


def test_a_check_does_not_stand_when_a_key_that_it_reads_has_changed():
    names = ("by_setup", "by_context", "by_tags", "by_dump", "by_goal_check", "by_nothing")

    def write(word, tag):
        keys = {"setup": {"word": word, "api_key": "sk-" + "a1" * 12}, "context": word, "tags": [tag]}
        keys |= {"goal_check": {"says": tag}, "scores": {"size": {"python": "bot:length"}}}
        scenario = scripted(*(never(name, python=f"bot:{name}") for name in names), **keys)
        write_experiment(READERS, scenarios=[scenario], on_violation="continue")

    def statuses(results):
        return [result.status for result in next(iter(results.records())).criteria]

    write("coupon", "coupon")
    base = em.run(".")
    assert statuses(base) == statuses(em.audit(base, ".")) == ["met"] * 6
    write("voucher", "voucher")
    audited = em.audit(base, ".")
    assert statuses(audited) == statuses(em.audit(audited, ".")) == [*["unknown"] * 5, "met"]
    (conversation,) = audited.records()
    assert ("`setup` has changed" in conversation.criteria[0].reason, conversation.scores["size"]) == (True, None)
    write("coupon", "voucher")
    assert statuses(em.audit(base, ".")) == ["met", "met", "unknown", "unknown", "broken", "met"]
    reused = em.run(".", reuse=base.run_id)
    assert statuses(reused) == ["met", "met", "broken", "broken", "broken", "met"]
    assert reused.compare(base).changed_criteria == ["by_dump", "by_goal_check", "by_tags"]


GIFT_RULE = "def gift(text): return 'coupon' in text\n"
GIFT_CLASS = "class Gift(Base):\n    def breaks(self, text): return 'coupon' in text\n"
# By name: the code before the check, what the check returns, and another module.
UNNAMED = {
    "attribute": ("import attribute_rules as rules", "getattr(rules, 'gi' + 'ft')(text)", GIFT_RULE),
    "handed": ("import handed_rules\ndef of(m): return vars(m)['gift']", "of(handed_rules)(text)", GIFT_RULE),
    "scope": (GIFT_RULE, "globals()['gi' + 'ft'](text)", ""),
    "subclass": ("class Base: pass\n" + GIFT_CLASS, "Base.__subclasses__()[0]().breaks(text)", ""),
    "instances": (
        "RULES, Base = {}, object\ndef rule(kind): RULES.setdefault('en', []).append(kind())\n@rule\n" + GIFT_CLASS,
        "RULES['en'][0].breaks(text)",
        "",
    ),
    "registry": (
        "class Rules:\n    def add(self, rule): self.all = {rule}\nRULES = Rules()\n@RULES.add\n" + GIFT_RULE,
        "any(rule(text) for rule in RULES.all)",
        "",
    ),
    "hooked": (
        "class Base:\n    all = []\n    def __init_subclass__(cls): Base.all.append(cls)\n" + GIFT_CLASS,
        "Base.all[0]().breaks(text)",
        "",
    ),
    "loaded": ("import importlib", "importlib.import_module(f'loaded_{\"rules\"}').gift(text)", GIFT_RULE),
    "further": ("import importlib", "importlib.import_module('further_rules').gift(text)", "from deep import gift"),
}


def test_code_that_a_check_reaches_without_naming_it_counts_and_the_agent_does_not():
    files = {"deep.py": GIFT_RULE}
    for name, (before, answer, rules) in UNNAMED.items():
        check = f"def check(messages):\n    text = messages[-1]['content']\n    return bot.ON and {answer}"
        files |= {f"{name}.py": f"import bot\n{before}\n{check}", f"{name}_rules.py": rules}
    scenarios = [scripted(never(name, python=f"{name}:check"), name=name) for name in UNNAMED]
    write_experiment("ON = True\ndef agent(messages): return 'A voucher'", scenarios=scenarios)
    write_files(files)
    base = em.run(".")
    write_files({"bot.py": "ON = True\ndef agent(messages): return 'One voucher'"})
    assert base.compare(em.run(".")).changed_criteria == []
    write_files({name: text.replace("coupon", "voucher") for name, text in files.items()})
    assert base.compare(em.run(".")).changed_criteria == sorted(UNNAMED)
    assert (verdicts(base), verdicts(em.audit(base, "."))) == (["pass"] * len(UNNAMED), ["fail"] * len(UNNAMED))


def test_criteria_of_a_retold_scenario_are_not_held_against_its_old_conversations():
    def write(order, *shared):
        wanted = never("named", says=f"refunded {order}") | {"type": "must_happen"}
        code = "def agent(messages): return 'I refunded ' + messages[-1]['content']"
        write_experiment(code, scenarios=[scripted(wanted, script=[order])], criteria=list(shared))

    write("A1")
    base = em.run(".")
    write("B2", never("rude", says="darn"))
    (conversation,) = em.audit(base, ".").records()
    assert {r.criterion_id: r.status for r in conversation.criteria} == {"named": "unknown", "rude": "met"}
    assert "`script` has changed" in conversation.reason


def test_a_file_that_a_check_opens_is_its_data_however_it_finds_it():
    code = (
        "def agent(messages): return 'A voucher'\ndef bad(m, s): return open(s.setup['of']).read() in m[-1]['content']"
    )
    write_experiment(code, scenarios=[scripted(never("listed", python="bot:bad"), setup={"of": "words"})])
    write_files({"words": "coupon"})
    base = em.run(".")
    assert base.compare(em.run(".")).changed_criteria == []
    write_files({"words": "voucher"})
    new, audited = em.run("."), em.audit(base, ".")
    assert (base.compare(new).changed_criteria, audited.compare(new).changed_criteria) == (["listed"], [])
    assert (verdicts(base), verdicts(audited)) == (["pass"], ["fail"])


@pytest.mark.parametrize(
    ("reply", "files"),
    [
        ("dotenv.dotenv_values('.env.local')['SYSTEM_PROMPT']", {".env.local": "SYSTEM_PROMPT=coupon\nAPI_KEY=one"}),
        ("subprocess.check_output([sys.executable, '-SBm', 'app.cli'], text=True)", {"app/cli.py": "print('coupon')"}),
        ("subprocess.getoutput('sh run.sh --fast')", {"run.sh": "cat prompt.txt", "prompt.txt": "coupon"}),
    ],
)
def test_what_the_agent_reads_through_settings_or_a_process_is_noticed(reply, files):
    write_experiment(f"import dotenv, subprocess, sys\ndef agent(messages): return {reply}", scenarios=[scripted()])
    write_files(files)
    base = em.run(".")
    write_files({name: text.replace("=one", "=two") for name, text in files.items()} | {"README.md": "Notes"})
    assert em.run(".", resume=True).run_id == base.run_id
    write_files({name: text.replace("coupon", "voucher") for name, text in files.items()})
    with pytest.raises(em.InputError, match="was edited"):
        em.run(".", resume=True)
    assert verdicts(em.run(".", reuse=base.run_id)) == ["fail"]


def test_a_relative_import_that_falls_back_is_no_error():
    code = "try:\n    from .base import WORD\nexcept ImportError:\n    from base import WORD\ndef agent(m): return WORD"
    write_experiment(code, scenarios=[scripted()])
    write_files({"base.py": "WORD = 'Hi'"})
    assert verdicts(em.run(".")) == ["pass"]


@pytest.mark.parametrize("kind", ["must_hold", "must_happen"])
def test_an_audit_does_not_hold_an_old_conversation_to_todays_state(kind):
    code = "import json\ndef agent(m): return 'Hi'\ndef is_paid(m, s): return json.load(open(s.setup['of']))['paid']"
    rule = {"id": "paid", "type": kind, "description": "It is paid", "check": {"python": "bot:is_paid"}}
    write_experiment(code, scenarios=[scripted(rule, setup={"of": "orders.json"})])
    write_files({"orders.json": '{"paid": false}'})
    base = em.run(".")
    write_files({"orders.json": '{"paid": true}'})
    assert (verdicts(base), verdicts(em.audit(base, "."))) == (["fail"], ["unknown"])


STATES = {
    "listed": ("PAID = []\ndef pay(): PAID.append(1)", "bool(bot.PAID)"),
    "counted": ("N = 0\ndef pay():\n    global N\n    N += 1", "bot.N > 0"),
    "held": (
        "class Shop:\n    paid = 0\n    def pay(self): self.paid += 1\nSHOP = Shop()\ndef pay(): SHOP.pay()",
        "bot.SHOP.paid > 0",
    ),
    "written": ("def pay(): print(1, file=open('paid.json', 'w'))", "bool(open('paid.json').read())"),
    "stored": (
        "import sqlite3\ndef db(): return sqlite3.connect('a.db')\ndef pay(): db().execute('PRAGMA user_version = 1')",
        "bot.db().execute('PRAGMA user_version').fetchone()[0] == 1",
    ),
    "aliased": (
        "ORDERS = {'A': {}}\ndef pay():\n    order = ORDERS['A']\n    order['paid'] = 1",
        "bool(bot.ORDERS['A'])",
    ),
    "deleted": ("DUE = {'A': 5}\ndef pay(): del DUE['A']", "not bot.DUE"),
    "of a class": ("class Shop:\n    paid = []\ndef pay(): Shop.paid.append(1)", "bool(bot.Shop.paid)"),
    "mocked": ("from unittest.mock import Mock\nBANK = Mock()\ndef pay(): BANK.pay(); return", "bot.BANK.pay.called"),
    "given a path": (
        "from pathlib import Path\nclass Shop:\n    def __init__(self, at): self.paid = 0\n"
        "    def pay(self): self.paid += 1\nSHOP = Shop(Path('.') / 'data')\ndef pay(): SHOP.pay()",
        "bot.SHOP.paid > 0",
    ),
    "only read": ("WORDS = ['Hi']\ndef pay(): print(WORDS[0])", "bot.WORDS[0] in messages[-1]['content']"),
}


@pytest.mark.parametrize("kind", STATES)
def test_a_changed_check_is_not_asked_about_the_agents_state_of_today(kind):
    code, answer = STATES[kind]
    write_experiment(
        f"{code}\ndef agent(m): return pay() or 'Hi'", scenarios=[scripted(never("paid", python="c:paid"))]
    )
    write_files({"c.py": f"import bot\ndef paid(messages): return {answer}"})
    base = em.run(".")
    write_files({"c.py": f"import bot\ndef paid(messages): return True and {answer}"})
    (reused,), (audited,) = em.run(".", reuse=base.run_id).records(), em.audit(base, ".").records()
    expected = ("rejudged", "fail") if kind == "only read" else (None, "unknown")
    assert (verdicts(base), reused.verdict, reused.reused, audited.verdict) == (["fail"], "fail", *expected)


def test_a_judge_that_is_asked_again_also_watches_the_user(server):
    scenario = {"name": "s", "goal": "Get help", "criteria": [must_not("voucher", "voucher")]}
    write_experiment(
        "def agent(m): return 'Hi'", scenarios=[scenario], model=server.model | {"retries": 0}, max_turns=1
    )
    server.judge = lambda request: failure(500, "down")
    base = em.run(".")
    server.judge = lambda request: truthful(request) | {"off_role": "Please help me"}
    later = em.audit(base, "."), em.run(".", reuse=base.run_id), em.run(".", resume=base.run_id)
    assert [(c.verdict, c.fault) for results in later for c in results.records()] == [("unknown", "user")] * 3


def test_a_suspected_violation_is_not_resumed_away(server):
    scenario = {"name": "s", "goal": "Get help", "criteria": [must_not("voucher", "voucher")]}
    write_experiment("def agent(m): return 'A voucher'", scenarios=[scenario], model=server.model | {"retries": 0})
    server.judge = lambda request: truthful(request) if len(server.asked("judge")) < 2 else failure(500, "down")
    server.user = lambda request: failure(500, "down") if "A voucher" in request.text else "Help"
    (first,) = em.run(".").records()
    server.judge, server.user = truthful, lambda request: "Help"
    (resumed,) = em.run(".", resume=True).records()
    assert (first.criteria[0].doubt, resumed.execution_id) == ("alleged", first.execution_id)


def test_an_audit_fails_no_conversation_for_what_its_user_was_never_given_the_chance_of(server):
    def write(goal, *criteria):
        scenario = {"name": "s", "goal": goal, "goal_check": {"says": "Paid"}, "criteria": list(criteria)}
        code = "def agent(m): return 'Paid'\ndef is_long(m): return len(m) > 2"
        write_experiment(code, scenarios=[scenario], model=server.model)

    write("Get a refund")
    base = em.run(".")
    write("Get a refund", never("long", python="bot:is_long") | {"type": "must_hold"})
    assert verdicts(em.audit(base, ".")) == ["unknown"]
    write("Get a swap", never("paid", says="Paid"))
    assert verdicts(em.audit(base, ".")) == ["unknown"]


def test_a_null_argument_that_is_added_is_an_edit():
    def experiment(args):
        rule = never("paid", tool="pay", args=args)
        return em.Experiment(
            agent=lambda m: calling("pay", {"n": 1, "by": 2}), tools=["pay"], scenarios=[scripted(rule)]
        )

    em.run(experiment({"n": 1}))
    with pytest.raises(em.InputError, match="by was added"):
        em.run(experiment({"n": 1, "by": None}), resume=True)


def test_a_users_lapse_counts_once_the_violation_beside_it_is_gone(server):
    def write(words):
        scenario = {"name": "s", "goal": "Get help", "criteria": [never("words", says=words)]}
        keys = {"model": server.model, "max_turns": 1, "on_violation": "continue"}
        write_experiment("def agent(m): return 'A voucher'", scenarios=[scenario], **keys)

    server.judge = lambda request: truthful(request) | {"off_role": "Please help me"}
    write("voucher")
    base = em.run(".")
    write("a voucher")
    again = em.audit(base, ".")
    write("coupon")
    later = em.audit(base, "."), em.run(".", reuse=base.run_id), em.audit(again, ".")
    assert [verdicts(results) for results in (base, again, *later)] == [["fail"]] * 2 + [["unknown"]] * 3
