"""report.html in a real browser."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from report_runs import QUOTE, SAID, case_of, markup_run, mixed_run, stored_run

from evalmatrix.render.files import write_reports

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


def test_the_comparison_links_to_what_regressed(visit):
    baseline = stored_run(lambda case: "pass", repeat=10)
    results = stored_run(lambda case: "amount" if case.cell.scenario.name == "late" else "pass", repeat=10)
    page = visit(page_of(results, baseline=baseline))
    expect(page.locator("#change")).to_contain_text("-50.0 points")
    expect(page.locator("#comparison")).to_contain_text("Regressed")
    page.locator("#comparison a").first.click()
    expect(page.locator("#detail h2")).to_contain_text("Failedlate")


def test_the_refund_example_shows_the_offending_call(visit, cli):
    cli("init", ".")
    assert cli("run", ".", "--report", "out").returncode == 1
    page = visit(Path("out/report.html"))
    page.locator("#failures blockquote").first.click()
    expect(page.locator(".tool:has(mark.broken)")).to_contain_text("issue_refund {")
    expect(page.locator("[data-turn='1'] .audit")).to_contain_text("Exact checks")
