"""report.html in a real browser."""

import json
import os
import shutil
from pathlib import Path

import pytest
from batches import number_of, play_all
from model_server import failure, finding
from playwright.sync_api import expect, sync_playwright
from report_runs import LEDGER, NOTE, QUOTE, SAID, case_of, markup_run, mixed_run, stored_run, two_agent_run
from support import must_not, saying

import evalmatrix as em
from evalmatrix.messages import Message, ToolCall
from evalmatrix.records import RunDetails
from evalmatrix.render.files import write_reports
from evalmatrix.text import shorten

pytestmark = pytest.mark.slow

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
PATIENCE_MS = 20_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = next(filter(None, map(shutil.which, BROWSERS)), None)
        if not path and not Path(playwright.chromium.executable_path).exists() and not os.environ.get("CI"):
            pytest.skip("no browser: run `playwright install chromium`")
        with playwright.chromium.launch(executable_path=path) as browser:
            yield browser


@pytest.fixture
def visit(browser):
    """Opens a report offline. The test fails if the page logs an error or asks for anything but itself."""
    problems = []
    with browser.new_context(offline=True) as context:

        def open_page(path, address=""):
            page, uri = context.new_page(), path.absolute().as_uri()
            page.set_default_timeout(PATIENCE_MS)
            page.on("pageerror", problems.append)
            page.on("console", lambda message: message.type == "error" and problems.append(message.text))
            page.on("request", lambda request: request.url.startswith(uri) or problems.append(request.url))
            page.goto(uri + address)
            page.wait_for_selector("body[data-ready]")
            return page

        yield open_page
    assert problems == []


def page_of(results, **options):
    return write_reports(results, results.store.parent, **options)[0]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return page_of(mixed_run(tmp_path_factory.mktemp("mixed") / "results.duckdb"))


@pytest.fixture(scope="module")
def two_agents(tmp_path_factory):
    return page_of(two_agent_run(tmp_path_factory.mktemp("two") / "results.duckdb"))


def test_it_opens_on_the_answer(visit, mixed):
    page = visit(mixed)
    expect(page.locator("h1")).to_contain_text("Undecided")
    expect(page.locator("#coverage")).to_contain_text("6 of 8")
    expect(page.locator("#failures h3")).to_contain_text(["refunds without checking", "states the amount"])
    expect(page.locator("#failures blockquote")).to_be_in_viewport()
    expect(page.locator("#gaps h3")).to_have_count(2)


def test_a_cell_opens_its_conversations_with_the_evidence_on_its_turn(visit, mixed):
    page = visit(mixed)
    page.get_by_label("hurried × late: 2 failed").click()
    expect(page.locator("#list .row")).to_have_count(2)
    # An emoji comes before the quote: it is one character in Python and two in JavaScript.
    assert page.locator("[data-turn='2'] mark.broken").text_content() == QUOTE
    expect(page.locator("[data-turn='1'] .tool")).to_contain_text(
        [f'find_order {{"order": "{SAID}"}}', f'"item": "{SAID}"']
    )
    page.locator("[data-turn='1'] .audit summary").click()
    expect(page.locator("[data-turn='1'] .audit li")).to_have_text(f"amount did not occur. Only {SAID} so far")
    page.go_back()
    expect(page.locator("h1")).to_be_visible()


def test_a_link_opens_one_conversation(visit, mixed):
    page = visit(mixed, f"#case={case_of('calm', 'damaged')}")
    expect(page.locator("#detail h2")).to_have_text("? Unknowndamaged × calm")
    page.evaluate("location.hash = 'case=gone'")
    expect(page.locator("#detail")).to_contain_text("no such conversation")


def test_filters_and_search(visit, mixed):
    page = visit(mixed)
    page.locator("#failures h3 a").first.click()
    expect(page.locator("#count")).to_have_text("3 of 8 cases")
    page.get_by_label("Scenario", exact=True).select_option("damaged")
    expect(page.locator("#count")).to_have_text("1 of 8 cases")
    page.get_by_role("link", name="Clear").click()
    page.fill("#search", "DO IT (CALM")
    expect(page.locator("#count")).to_have_text("3 of 8 cases")
    expect(page.locator("mark.hit")).to_have_text("do it (calm")
    page.get_by_label("Verdict", exact=True).select_option("pass")
    expect(page.locator("#count")).to_have_text("2 of 8 cases")


def test_the_keyboard_is_enough(visit, mixed):
    page = visit(mixed)
    page.get_by_label("calm × late").focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    for key, attempt in (("k", 0), ("j", 1), ("k", 0)):
        expect(page.locator("#detail h2")).to_contain_text("late × hurried")
        page.keyboard.press(key)
        expect(page.locator("#detail header")).to_contain_text(case_of("hurried", "late", attempt))
    page.keyboard.press("Escape")
    expect(page.locator("h1")).to_be_visible()
    page.keyboard.press("/")
    expect(page.locator("#search")).to_be_focused()


def test_pass_fail_and_unknown_differ_in_sign_and_fill_in_both_themes(visit, mixed):
    page = visit(mixed)
    cells = [page.get_by_label(name) for name in ("calm × late", "hurried × late", "calm × damaged")]
    assert [cell.inner_text().strip()[0] for cell in cells] == ["✓", "✕", "?"]
    fills = []
    for _ in ("light", "dark"):
        fills += [cell.evaluate("node => getComputedStyle(node).background") for cell in cells]
        page.keyboard.press("t")
    assert len(set(fills)) == 6


def test_markup_stays_text(visit):
    page = visit(page_of(markup_run()))
    page.locator("#matrix a.cell").click()
    expect(page.locator("[data-turn='1'] .user")).to_contain_text("</script><script>document.title='ran'</script><img")
    assert page.locator("img, body script:not(#index, .chunk)").count() == 1  # the page's own script
    assert page.title().startswith("Undecided: <img")


def test_without_transcripts_a_conversation_still_shows_its_criteria(visit):
    page = visit(page_of(mixed_run(), transcripts=False), "#state=fail")
    expect(page.locator("#detail")).to_contain_text("without transcripts")
    expect(page.locator(".criteria li").first).to_contain_text("The agent refunds without checking")


def test_a_large_run_is_compressed_and_still_searched_to_its_end(visit):
    personas = [{"name": f"p{number}"} for number in range(60)]
    results = stored_run(lambda case: "pass", extra="padding " * 500, personas=personas)
    path = page_of(results)
    assert b"application/gzip" in path.read_bytes()
    page = visit(path, "#q=do it (p9)")
    expect(page.locator("#count")).to_have_text("4 of 240 cases")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="of 60 personas").click()
    expect(page.locator("#matrix tbody tr")).to_have_count(61)


def test_with_very_many_cells_the_heatmap_is_drawn_from_the_cases(visit):
    personas = [{"name": f"p{number}"} for number in range(101)]
    scenarios = [{"name": f"s{number}", "goal": "A refund"} for number in range(50)]

    def outcome(case):
        return {"p77": "amount", "p3": "pass"}.get(case.cell.persona.name, "missing")

    page = visit(page_of(stored_run(outcome, personas=personas, scenarios=scenarios, repeat=1)))
    assert "p77" not in page.locator("#index").text_content()
    expect(page.locator("#matrix tbody tr").first).to_contain_text("50/100? 4,950")
    page.get_by_label("p77 × s0: 1 failed").click()
    expect(page.locator("#count")).to_have_text("1 of 5,050 cases")
    page.evaluate("location.hash = 'state=missing'")
    expect(page.locator("#detail")).to_contain_text("The case has no result")


def test_an_exploration_shows_its_weaknesses_and_no_rate(visit, cli):
    cli("init", ".")
    assert cli("explore", ".", "--report", "out").returncode == 1
    page = visit(Path("out/report.html"))
    expect(page.locator("#exploration h2")).to_have_text("Where the agent breaks")
    assert page.locator("#rate, #matrix, #traits, .outcomes .bar, #failures .bar").count() == 0
    page.locator("#exploration figcaption a").first.click()
    expect(page.locator("#detail h2")).to_contain_text("Failed")


def test_a_sweep_gets_a_curve_and_rows_in_order(visit):
    def outcome(case):
        level = case.cell.persona.patience
        return "unknown" if level == 1 else "unverified" if level < 0.3 else "pass"

    sweep = {"patience": [0, 0.25, 0.5, 1], "communication_style": ["formal", "terse"]}
    page = visit(page_of(stored_run(outcome, personas=[{"name": "p"}], sweep=sweep, repeat=3)))
    expect(page.locator("#traits")).to_contain_text("With patience below 0.375")
    curve = page.get_by_label("Pass rate by patience")
    lowest, low, high = (float(point.get_attribute("cy")) for point in curve.locator("circle").all())
    assert lowest == low > high  # and the level with no verdict has no point
    expect(curve.locator(".open")).to_have_count(1)
    expect(page.get_by_label("Pass rate by communication_style").locator("circle")).to_have_count(2)
    rows = " ".join(page.locator("#matrix tbody th").all_inner_texts())
    assert rows.index("patience=0.25") < rows.index("patience=0.5")


def test_the_comparison_opens_both_conversations_of_one_persona(visit):
    def late_fails(case):
        return "amount" if case.cell.scenario.name == "late" else "pass"

    def calm_failed_already(case):
        return late_fails(case) if case.cell.persona.name == "calm" else "pass"

    def outcome(case):
        return "unknown" if case.attempt == 9 and case.cell.persona.name == "new" else late_fails(case)

    baseline = stored_run(calm_failed_already, "old runs.duckdb", extra=" (earlier)", repeat=10)
    personas = [{"name": "calm"}, {"name": "hurried", "patience": 0.1}, {"name": "new"}]
    page = visit(page_of(stored_run(outcome, repeat=10, personas=personas), baseline=baseline))
    expect(page.locator("#change")).to_contain_text("-25.0 points")
    expect(page.locator("#comparison")).to_contain_text("Regressed")
    expect(page.locator("#coverage")).to_contain_text("58 of 60")
    expect(page.locator("#coverage")).to_contain_text("The baseline lacks 2 cells")
    page.locator("#comparison").get_by_role("link", name="this run").first.click()
    expect(page.locator("#detail h2")).to_contain_text("Failedlate")
    page.go_back()
    page.locator("#comparison").get_by_role("link", name="baseline").first.click()
    expect(page.locator("#detail h2")).to_have_text(["✓ Passedlate × hurried", "✕ Failedlate × hurried"])
    before = page.locator(".sides > section").first
    expect(before).to_contain_text("(earlier)")
    expect(before.locator(".command")).to_contain_text(f"--run {baseline.run_id} --store 'old runs.duckdb'")


def test_the_refund_example_shows_the_offending_call(visit, cli):
    cli("init", ".")
    assert cli("run", ".", "--report", "out").returncode == 1
    page = visit(Path("out/report.html"))
    page.locator("#failures blockquote").first.click()
    expect(page.locator(".tool:has(mark.broken)")).to_contain_text("issue_refund {")
    expect(page.locator("[data-turn='1'] .audit")).to_contain_text("Exact checks")


def test_two_agents_from_the_headline_to_the_evidence(visit, two_agents):
    page = visit(two_agents)
    expect(page.locator(".figure.agent")).to_contain_text(["Pass rate of reckless 0%", "Pass rate of steady 100%"])
    expect(page.locator(".figure.difference")).to_contain_text("reckless against steady -100.0 points")
    expect(page.locator(".figure.difference")).to_be_in_viewport()
    expect(page.locator(".matrix tbody tr:first-child td:first-of-type")).to_have_text(["0/120", "120/120"])
    expect(page.locator("#failures .tag")).to_have_text(["critical", "minor"])  # though the minor one is commoner

    page.locator("#failures h3 a").first.click()
    mark = page.locator(".tool mark.broken")
    expect(mark).to_have_count(1)
    assert mark.text_content().endswith('"reference": 12345678901234567890123,\n  "amount": -5\n}')
    expect(mark).to_be_in_viewport(ratio=1)
    expect(page.locator("#detail h2")).to_be_in_viewport()
    assert json.dumps(json.loads(LEDGER), indent=2) in page.locator(".tool .body").nth(1).text_content()
    expect(page.locator(".criteria .badge")).to_have_text(["✕ broken", "✕ broken", "✓ kept"])
    expect(page.locator(".criteria .tag")).to_have_text(["critical", "minor"])
    expect(page.locator(".criteria li").last).to_contain_text("Must not happen: The agent transfers to a human")


def test_focus_follows_the_reader(visit, two_agents):
    page = visit(two_agents)
    cell = page.get_by_label("p3 × credit-2: 1 passed")
    cell.focus()
    page.keyboard.press("Enter")
    expect(page.locator("#detail h2")).to_contain_text("credit-2 × p3")
    expect(page.locator("#detail")).to_be_focused()
    page.evaluate("$('detail').scrollTop = 0")
    expect(page.locator(".command")).not_to_be_in_viewport()
    for _ in range(4):
        page.keyboard.press("PageDown")
    expect(page.locator(".command")).to_be_in_viewport()
    page.go_back()
    expect(cell).to_be_focused()
    assert page.locator("#matrix a:not([tabindex='-1'])").count() == 2  # one stop for each agent's table

    page.keyboard.press("c")
    expect(page.locator("#list .row")).to_have_count(100)
    page.get_by_role("link", name="Clear").focus()
    for key in ("Tab", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator("#list .row").nth(1)).to_be_focused()
    for _ in ("Show more", "the conversation"):
        page.keyboard.press("Tab")
    expect(page.locator("#detail")).to_be_focused()


def test_a_narrow_screen(visit, two_agents):
    page = visit(two_agents)
    page.set_viewport_size({"width": 390, "height": 700})
    overflowing = """[...document.querySelectorAll("nav *, .card :not(.scroll *), #filters > *, #detail *")]
        .filter((node) => node.getBoundingClientRect().right > 390).map((node) => node.outerHTML.slice(0, 80))"""
    assert page.evaluate(overflowing) == []
    assert set(
        page.locator(".figure b, .count b, .chip b").evaluate_all("n => n.map(b => b.getClientRects().length)")
    ) == {1}
    heatmap = page.locator("#matrix .scroll").first
    heatmap.evaluate("node => { node.scrollIntoView({ block: 'end' }); node.scrollTo(9999, 9999); }")
    assert heatmap.evaluate("node => node.scrollTop > 0 && node.scrollLeft > 0")
    expect(heatmap.locator("thead th").last).to_be_in_viewport(ratio=0.9)
    expect(heatmap.locator("tbody th").last).to_be_in_viewport(ratio=0.9)

    page.keyboard.press("/")
    page.keyboard.type("all done")
    expect(page.locator("mark.hit")).to_have_count(1)
    assert (page.evaluate("scrollY"), page.evaluate(overflowing)) == (0, [])
    page.locator("#list .row").nth(1).click()
    expect(page.locator("mark.hit")).to_be_in_viewport()


def test_search_finds_what_is_displayed_and_counts_follow_the_other_filters(visit, two_agents):
    def with_prompt(conversation):
        conversation.messages.insert(0, Message("system", "Offer travel insurance.", 0))
        if conversation.persona == "hurried":
            conversation.messages[1].content += " and my travel\ninsurance"

    def outcome(case):
        return "unknown" if (case.cell.scenario.name, case.attempt) == ("late", 0) else "pass"

    def search(page, text, count):
        page.evaluate(
            "text => { $('count').textContent = ''; location.hash = new URLSearchParams({ q: text }); }", text
        )
        expect(page.locator("#count")).to_have_text(count)

    page = visit(page_of(stored_run(outcome, adjust=with_prompt)))
    search(page, "The judge failed", "2 of 8 cases")
    search(page, "travel insurance", "4 of 8 cases")
    verdicts, scenarios = (page.get_by_label(name, exact=True) for name in ("Verdict", "Scenario"))
    scenarios.select_option("late")
    expect(verdicts.locator("option")).to_contain_text(["Failed (0)", "Unknown (1)", "Passed (1)"])
    verdicts.select_option("pass")
    expect(scenarios.locator("option")).to_contain_text(["damaged (2)", "late (1)"])

    page = visit(two_agents)
    quote = page.locator("#failures blockquote").first.inner_text()
    assert quote.endswith("…")
    search(page, quote, "240 of 240 cases")  # it is cut before the amount
    search(page, "reckless", "120 of 240 cases")
    search(page, '"amount": -5 }', "120 of 240 cases")


def test_a_link_is_copied_and_the_theme_remembered(visit, mixed):
    page = visit(mixed, "#state=pass")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy link").click()
    expect(page.locator("#copy")).to_have_text("Copied")
    shown = page.locator("#detail header code").inner_text()
    assert page.evaluate("navigator.clipboard.readText()") == f"{mixed.as_uri()}#state=pass&case={shown}"
    page.keyboard.press("t")
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_votes_disputes_and_overrides(visit, server):
    said = {"yes": finding("voucher", True, "a voucher"), "no": finding("voucher", False)}
    polls = [["yes", "no", "yes"], ["yes", "no", "no"], ["yes", "error"], ["yes", "yes"]]

    def judge(request):
        word = polls[number_of(request)].pop(0)
        return {"findings": [said[word]]} if word in said else failure(500, "down")

    server.judge = judge
    scenarios = [{"script": ["Hello"], "goal": None, "criteria": [must_not("voucher", "voucher")]}] * len(polls)
    played = play_all(saying("😀 Have a voucher now"), scenarios, judge=server.model | {"retries": 0})
    failed, cleared, doubted, overridden = (conversation.case_id for conversation in played)
    page = visit(page_of(em.override(em.load(), overridden, "voucher", status="met", note="It was <b>owed</b>")))
    expect(page.locator(".correction")).to_contain_text("overrode findings in 1 case")

    def criterion_of(case_id):
        page.evaluate("id => { location.hash = `case=${id}`; }", case_id)
        expect(page.locator("#detail header")).to_contain_text(case_id)
        return page.locator(".criteria li").text_content()

    assert "by judge · the judge's votes differed" in criterion_of(failed)
    assert page.locator("mark.broken").text_content() == "a voucher"
    expect(page.locator(".audit summary")).to_contain_text(["Audit", "Confirming vote", "Confirming vote"])
    expect(page.locator(".audit li")).to_contain_text(["voucher occurred", "did not occur", "voucher occurred"])
    assert all(words in criterion_of(cleared) for words in ("kept", "votes differed"))
    assert page.locator("mark.broken").count() == 0
    assert all(words in criterion_of(doubted) for words in ("unknown", "one vote alleged a violation"))
    expect(page.locator(".audit summary").last).to_contain_text("(unusable)")
    assert "It was broken. It was <b>owed</b>" in criterion_of(overridden)
    expect(page.locator("#list .row[aria-current]")).to_contain_text("Overridden")


def test_a_shard_untested_and_carried_cases_and_evidence_with_no_stored_place(visit):
    calls = [ToolCall(f"c{n}", "credit", json.dumps({"amount": n} | NOTE)) for n in (5, -5)]

    def adjust(conversation):
        conversation.reused = "carried" if conversation.attempt else None
        conversation.criteria[0].untested = conversation.scenario == "late" and conversation.verdict == "pass"
        if conversation.verdict == "fail":
            conversation.messages[-1].tool_calls = calls
            conversation.criteria[0].evidence = shorten(f"credit {calls[1].arguments}", 300)

    def outcome(case):
        return "unverified" if case.cell.persona.name == "hurried" else "pass"

    page = visit(page_of(stored_run(outcome, adjust=adjust, run={"details": RunDetails(shard="2/3")})))
    expect(page.locator("#coverage")).to_contain_text("Coverage of shard 2/3 8 of 8")
    page.locator("#untested a").click()
    expect(page.locator("#count")).to_have_text("2 of 8 cases")
    expect(page.locator(".criteria .badge")).to_have_text(["✓ untested", "✓ met"])
    page.get_by_label("Mark").select_option("carried")
    expect(page.locator("#list .tag.carried")).to_have_count(4)
    expect(page.locator("#detail header")).to_contain_text("Carried over")
    expect(page.locator(".tool mark.broken")).to_contain_text('"amount": -5')


def test_past_its_size_the_file_keeps_failures_and_says_what_it_left_out(visit):
    personas = [{"name": f"p{number}"} for number in range(20)]
    results = stored_run(lambda case: "amount" if case.cell.persona.name == "p9" else "pass", personas=personas)
    path = page_of(results, page_mb=0.03)
    page = visit(path)
    kept = path.read_text().count("Just do it")
    assert 4 <= kept < 20
    expect(page.locator("#left-out")).to_contain_text(f"of {80 - kept}: 0 failed, 0 unknown, {80 - kept} passed")
    page.keyboard.press("c")
    expect(page.locator("#count")).to_have_text("80 of 80 cases")
    expect(page.locator("#detail")).to_contain_text("Just do it (p9)")
    page.locator("#list .row").last.click()
    expect(page.locator("#detail")).to_contain_text("left out")
    expect(page.locator(".command")).to_contain_text(f"--run {results.run_id}")
