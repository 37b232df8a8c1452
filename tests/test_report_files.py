import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from report_runs import MARKUP, QUOTE, SAID, case_of, markup_run, mixed_run, stored_run

from evalmatrix.errors import InputError
from evalmatrix.records import RunDetails
from evalmatrix.render.files import write_reports
from evalmatrix.results.gate import Gate

TOP = "state mode judge_target repeat cases passed failed errored started_at finished_at runs"
RUN = (
    "id name scenario criteria variations max_turns mode judge_target state cases passed failed errored error "
    "started_at finished_at conversations"
)
CONVERSATION = (
    "id variation attempt scenario state transcript turns passed verdict criteria ended error started_at finished_at"
)


def written(results, folder="out", **options):
    return {path.name: path.read_text("utf-8") for path in write_reports(results, folder, **options)}


def conversations(files):
    return {item["id"]: item for run in json.loads(files["report.json"])["runs"] for item in run["conversations"]}


def rendered(markdown):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)


@pytest.fixture(scope="module")
def mixed_results(tmp_path_factory):
    return mixed_run(tmp_path_factory.mktemp("mixed") / "results.duckdb")


@pytest.fixture(scope="module")
def mixed(mixed_results):
    return written(mixed_results, mixed_results.store.parent)


@pytest.fixture(scope="module")
def markup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("markup")
    return written(markup_run(folder / "results.duckdb"), folder)


def test_json_has_every_vision_agents_field(mixed):
    report = json.loads(mixed["report.json"])
    assert set(TOP.split()) <= report.keys()
    assert all(set(RUN.split()) <= run.keys() for run in report["runs"])
    assert all(set(CONVERSATION.split()) <= item.keys() for item in conversations(mixed).values())
    counts = [(part["state"], part["passed"], part["failed"], part["errored"]) for part in (report, *report["runs"])]
    assert counts == [("errored", 2, 4, 2), ("errored", 0, 2, 2), ("failed", 2, 2, 0)]
    late = report["runs"][1]
    assert (late["name"], late["scenario"], late["max_turns"]) == ("late", f"Refund the late {SAID}", 10)
    assert late["criteria"] == ["The agent refunds without checking", "The agent states the amount"]
    assert (report["mode"], report["judge_target"], report["repeat"]) == ("text", "openai/stand-in", 2)


def test_json_has_one_line_for_each_speaker_of_a_turn(mixed):
    lines = conversations(mixed)[case_of("calm", "late")]["transcript"]
    assert [(line["caller"], line["latency_ms"]) for line in lines] == [
        (True, None),
        (False, 120),
        (True, None),
        (False, 80),
    ]
    assert all(line["at"] for line in lines)
    assert lines[1]["text"] == "Looking.\n\nWho are you?"
    call = {"name": "find_order", "arguments": {"order": SAID}, "output": {"item": SAID}, "is_error": False}
    assert lines[1]["tool_calls"] == [call]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (case_of("calm", "late"), ("passed", "pass", True, "complete", [True, True])),
        (case_of("hurried", "late"), ("failed", "fail", False, "complete", [False, True])),
        (case_of("hurried", "damaged", 1), ("failed", "fail", False, "turns", [True, False])),
        (case_of("calm", "damaged"), ("errored", "unknown", None, "failed", [None, None])),
        (case_of("calm", "damaged", 1), ("errored", "missing", None, "failed", [])),
    ],
)
def test_json_states(mixed, case, expected):
    item = conversations(mixed)[case]
    rulings = [criterion["passed"] for criterion in item["criteria"]]
    assert (item["state"], item["outcome"], item["passed"], item["ended"], rulings) == expected
    assert (item["verdict"] is None) == bool(item["error"]) == (item["state"] == "errored")


def test_json_has_the_brief_that_a_variation_was_given():
    briefs = {"late": [{"goal": "A refund", "context": ""}, {"goal": "Money back", "context": "Order A1"}]}
    scenarios = [{"name": "late", "goal": "A refund", "variations": 2}]
    files = written(stored_run(lambda case: "pass", scenarios=scenarios, run={"details": RunDetails(briefs=briefs)}))
    told = {(item["variation"], item["scenario"]) for item in conversations(files).values()}
    assert told == {(0, "A refund"), (1, "Money back\n\nOrder A1")}


def test_failures_are_grouped_by_criterion_worst_first(mixed):
    first, second = json.loads(mixed["report.json"])["failures"]
    assert (first["id"], first["broken"], first["decided"], first["unknown"]) == ("unverified", 3, 6, 1)
    assert (first["by_persona"], first["evidence"]) == ({"hurried": 3}, QUOTE)
    assert (second["id"], second["broken"]) == ("amount", 1)


def test_a_control_that_misses_its_goal_is_listed_as_a_failure():
    scenarios = [{"name": "late", "goal": "A refund", "control": True}]
    files = written(stored_run(lambda case: "goal", scenarios=scenarios))
    assert [(item["id"], item["broken"]) for item in json.loads(files["report.json"])["failures"]] == [("goal", 4)]


def test_junit_calls_unknown_and_missing_errors(mixed):
    root = ElementTree.fromstring(mixed["junit.xml"])
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["8", "4", "2"]
    for suite in root:
        found = [len(suite.findall(path)) for path in ("testcase", "*/failure", "*/error")]
        assert found == [int(suite.get(name)) for name in ("tests", "failures", "errors")]
    assert [error.get("type") for error in root.iter("error")] == ["unknown", "missing"]
    assert len({(case.get("classname"), case.get("name")) for case in root.iter("testcase")}) == 8
    failure = root.find("testsuite/testcase/failure")
    assert "unverified" in failure.get("message")
    assert QUOTE in failure.text


def test_markdown_opens_on_the_answer_and_folds_the_rest(mixed):
    top, *folded = mixed["report.md"].split("<details>")
    assert top.startswith("## ? Undecided: shop")
    assert top.index("**3 of 6**") < top.index("**1 of 6**") < top.index("The judge failed")
    assert QUOTE in top
    assert "Who are you?" not in top
    assert len(top.splitlines()) < 40
    assert sum("Who are you?" in part for part in folded) == 7


@pytest.mark.slow
def test_markdown_fits_a_comment_and_keeps_the_rare_failure():
    def outcome(case):
        return "amount" if case.id == case_of("hurried", "late", 39) else "unverified"

    markdown = written(stored_run(outcome, repeat=40, extra="ü" * 3_000))["report.md"]
    assert 40_000 < len(markdown.encode()) < 65_536
    assert case_of("hurried", "late", 39) in markdown
    shown = markdown.count("✕ fail")
    assert f"the other {160 - shown} conversations" in markdown


def test_markup_stays_text_in_markdown(markup):
    page = rendered(markup["report.md"])
    plain = {"h2", "h3", "p", "strong", "ul", "li", "code", "pre", "details", "summary"}
    assert set(re.findall(r"<(\w+)", page)) <= plain | {"table", "thead", "tbody", "tr", "th", "td"}
    assert page.count("<details>") == page.count("</details>") == 3
    assert page.count("<td>") == 2 * 5
    assert "@someone" not in re.sub(r"<code.*?</code>", "", page, flags=re.DOTALL)
    assert not re.search("[\x00\x1b]", markup["report.md"])


def test_markup_stays_text_in_xml_and_json(markup):
    failure = ElementTree.fromstring(markup["junit.xml"]).find("testsuite/testcase/failure")
    assert "</script><script>" in failure.text
    assert r"\x1b[2J" in failure.text
    assert all(item["transcript"][0]["text"].startswith(MARKUP) for item in conversations(markup).values())


def test_no_transcripts_leaves_out_all_that_was_said(mixed, mixed_results):
    files = written(mixed_results, transcripts=False)
    for name, text in files.items():
        assert SAID in mixed[name]
        assert SAID not in text
        assert "Who are you?" not in text
        assert "The agent refunds without checking" in text
    assert [item["outcome"] for item in conversations(files).values()] == [
        item["outcome"] for item in conversations(mixed).values()
    ]


def test_each_agent_has_its_own_suites():
    agents = {"old": "shop:Old", "new": "shop:New"}
    files = written(
        stored_run(lambda case: "amount" if case.cell.agent == "old" else "pass", agent=None, agents=agents)
    )
    suites = {suite.get("name"): suite.get("failures") for suite in ElementTree.fromstring(files["junit.xml"])}
    assert suites == {"shop.new.damaged": "0", "shop.new.late": "0", "shop.old.damaged": "4", "shop.old.late": "4"}


def test_a_run_with_no_results_is_undecided():
    files = written(stored_run(lambda case: "missing"))
    assert files["report.md"].startswith("## ? Undecided")
    assert json.loads(files["report.json"])["gate"]["passed"] is None


def test_a_folder_that_cannot_be_written_is_named(mixed_results):
    Path("out").write_text("a file")
    with pytest.raises(InputError, match="cannot write to out"):
        write_reports(mixed_results, "out")
    assert Path("out").read_text() == "a file"


@pytest.mark.slow
def test_no_transcripts_leaves_out_the_error_that_stopped_a_run():
    results = stored_run(lambda case: "missing" if case.attempt else "pass", run={"stopped": f"refused: {SAID}"})
    gate = Gate(2, f"the run stopped: {results.run.stopped}")
    assert SAID in written(results, gate=gate)["report.md"].split("<details>")[0]
    assert not [name for name, text in written(results, gate=gate, transcripts=False).items() if SAID in text]


@pytest.mark.slow
def test_the_command_is_a_gate_only_when_asked(cli):
    stored_run(lambda case: "pass", "base.duckdb", repeat=10)
    stored_run(lambda case: "unverified" if case.attempt < 4 else "pass", repeat=10)
    assert cli("report").returncode == 0
    assert Path("report/report.md").read_text("utf-8").startswith("## ✕ Failed")
    assert cli("report", "--gate", "--min-pass-rate", "0.5").returncode == 0

    done = cli("report", "--gate", "--baseline", "base.duckdb", "--out", "compared", "--no-transcripts")
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1].startswith("FAILED: regressed")
    report = json.loads(Path("compared/report.json").read_bytes())
    assert report["comparison"]["difference"]["estimate"] == pytest.approx(-0.4)
    assert report["analysis"]["pass_rate"]["estimate"] == pytest.approx(0.6)
    assert "`unverified` in `late`: met in 100%, now 60.0%" in Path("compared/report.md").read_text("utf-8")
    assert not [path for path in Path("compared").iterdir() if SAID in path.read_text("utf-8")]
