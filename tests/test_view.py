"""`evalmatrix view`, as a process of its own, in a real browser."""

import asyncio
import http.client
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from urllib.parse import urlsplit

import duckdb
import pytest
from model_server import ModelServer
from playwright.sync_api import expect
from support import calling, must_not
from test_report_page import PATIENCE_MS, browser  # noqa: F401

import evalmatrix as em
from evalmatrix.store.journal import Journal

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)></script>"
GREETS = {"id": "greets", "type": "must_happen", "description": f"Greets {MARKUP}", "check": {"says": "Hello"}}


async def polite(messages):
    return calling("look_up", {"order": 7}, then=f"Hello {MARKUP}")


async def rude(messages):
    return "Hello, idiot" if "refund" in messages[-1]["content"] else "Hello, IDIOT"


def shop(judge, **agents):
    scenarios = [{"name": name, "script": [f"About my {name}"]} for name in ("refund", f"parcel {MARKUP}")]
    criteria = [must_not("rude", "idiot"), GREETS]
    return em.Experiment(name="shop", scenarios=scenarios, criteria=criteria, judge=judge, repeat=2, **agents)


@contextmanager
def viewing(store):
    command = [sys.executable, "-m", "evalmatrix", "view", "--store", str(store)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=30)[1], process.returncode) == ("", 0)


class Served:
    def __init__(self, store, address, judge, runs):
        self.store, self.address, self.judge, self.runs = store, address, judge, runs

    def ask(self, path, body=None, **headers):
        """The status and the text. A path without a leading slash gets the key."""
        parts = urlsplit(self.address)
        with closing(http.client.HTTPConnection(parts.netloc, timeout=60)) as connection:
            target = path if path.startswith("/") else parts.path + path
            connection.request("GET" if body is None else "POST", target, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    store = tmp_path_factory.mktemp("view") / "results.duckdb"
    with closing(ModelServer()) as server:
        runs = {
            "good": em.run(shop(server.model, agent=polite), store=store, label=f"v1 {MARKUP}"),
            "bad": em.run(shop(server.model, agent=rude), store=store, label="v2"),
            "both": em.run(shop(server.model, agents={"polite": polite, "rude/2": rude}), store=store),
        }
        with viewing(store) as address:
            yield Served(store, address, server.model, runs)


@pytest.fixture
def page(browser, served):  # noqa: F811
    """The test fails if the page throws, shows an element made from text, or asks anybody but its server."""
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: "Content Security Policy" in said.text and problems.append(said.text))
        page.on("request", lambda request: request.url.startswith(served.address) or problems.append(request.url))
        yield page
        assert page.locator("img").count() == 0
    assert problems == []


def test_every_request_needs_the_key_and_its_own_host_and_origin(served, cli):
    run = served.runs["bad"]
    parts = urlsplit(served.address)
    own, case = f"http://{parts.netloc}", run.outcomes["case_id"][0]
    change = json.dumps({"run": run.run_id, "case": case, "criterion": "greets", "status": "broken", "note": "No"})
    assert parts.hostname == "127.0.0.1"
    assert served.ask("")[0] == served.ask("", Host="localhost:9")[0] == served.ask("", Origin=own)[0] == 200
    refused = [
        served.ask("/"),
        served.ask("/api/version"),
        served.ask(f"{parts.path[:-2]}/api/version"),
        served.ask("", Host=f"shop.example:{parts.port}"),
        served.ask("", Host="localhost.shop.example"),
        served.ask("api/version", Origin="http://shop.example"),
        served.ask("api/override", change),
        served.ask("api/override", change, Origin="null"),
        served.ask("api/override", change, Origin="http://127.0.0.1:9"),
        served.ask("/api/override", change, Origin=own),
    ]
    assert [status for status, _ in refused] == [403] * len(refused)
    assert not any(parts.path.strip("/") in text for _, text in refused)
    assert served.ask("api/override")[0] == 405
    for (status, text), cause in [
        (served.ask("api/override", "{", Origin=own), "not a JSON object"),
        (served.ask("api/override", "{}", Origin=own), "note: Missing"),
        (served.ask("run?run=zz"), "No run starts with"),
        (served.ask(f"api/conversation?run={run.run_id}&case=zz"), "no conversation"),
        (served.ask(f"api/search?run={run.run_id}&pattern=("), "cannot be searched"),
        (served.ask(f"compare?base={run.run_id}/agent&new={run.run_id}/agent"), "Both sides"),
        (served.ask(f"compare?base={run.run_id}/agent&new=latest/nobody"), "nobody"),
    ]:
        assert (status, cause in text) == (400, True), text[-400:]
    with duckdb.connect(served.store) as db:  # for writing, which any other connection would prevent
        assert (
            db.sql("FROM executions WHERE overridden_from IS NOT NULL AND case_id = ?", params=[case]).fetchall() == []
        )
    assert "there is no store" in cli("view").stderr
    assert "cannot listen on port" in cli("view", "--store", served.store, "--port", parts.port).stderr


def test_runs_over_time_and_side_by_side(served, page):
    good, bad, both = (served.runs[name].run_id for name in ("good", "bad", "both"))
    page.goto(served.address)
    expect(page.locator("#runs tr", has_text=good)).to_contain_text(f"shop: v1 {MARKUP}")
    expect(page.locator("#runs tr", has_text=bad)).to_contain_text(str(served.runs["bad"].analyze().pass_rate))
    trend = page.locator(".trend").filter(has=page.get_by_role("heading", name="shop", exact=True))
    expect(trend.locator("figcaption")).to_have_text(["Overall 50.0%", "refund 0%", f"parcel {MARKUP} 100%"])
    trend.locator(".small circle").nth(1).click()
    expect(page.locator("#count")).to_have_text("2 of 4 cases")
    expect(page.locator("#detail mark.broken")).to_contain_text("idiot")

    page.click("#to-runs")
    for base, new in [(f"{good}/agent", f"{bad}/agent"), (f"{both}/polite", f"{both}/rude/2")]:
        page.select_option("[name=base]", base)
        page.select_option("[name=new]", new)
        page.get_by_role("button", name="Side by side").click()
        expect(page.locator(".side > b")).to_have_text(["100%", "50.0%"])
        expect(page.locator("#cases > p")).to_contain_text("2 of 4 pairs differ")
        expect(page.locator("#detail .assistant .body")).to_have_text([f"Hello {MARKUP}", "Hello, idiot"])
        page.locator("#pairs .row").last.click()
        expect(page.locator("#detail .assistant .body")).to_have_text([f"Hello {MARKUP}", "Hello, IDIOT"])
        page.locator("#scenarios a").last.click()
        expect(page.locator("#cases > p")).to_contain_text("0 of 2 pairs differ")
        assert page.locator("img").count() == 0
        page.click("#to-runs")


def test_a_reviewer_searches_disagrees_and_labels_blind(served, page):
    run = em.run(shop(served.judge, agents={"polite": polite, "rude/2": rude}), store=served.store)
    page.goto(f"{served.address}run?run={run.run_id}#view=list")
    for query, count in [('LOOK_UP {"order":7}', 4), (MARKUP, 6), ("hello,idiot", 4), ("a/b (", 0), ("", 8)]:
        page.fill("#search", query)
        expect(page.locator("#count")).to_have_text(f"{count} of 8 cases")
    expect(page.locator("#detail .title")).to_contain_text("Failed")
    page.locator("[data-criterion=rude]").get_by_role("button", name="Disagree").click()
    page.get_by_label("Why").fill(f"A joke {MARKUP}")
    page.get_by_role("button", name="Override", exact=True).click()
    expect(page.locator("#detail [data-criterion=rude]")).to_contain_text(f"A joke {MARKUP}")
    expect(page.locator("#detail .title")).not_to_contain_text("Failed")
    page.click("#to-overview")
    expect(page.locator("#verdict")).to_contain_text("overrode findings in 1 case, which changed 1 verdict")
    assert em.load(served.store, run.run_id).summary.total.failed == 1

    received = []
    page.on("response", lambda response: "/api/version" in response.url or received.append(response))
    page.get_by_role("link", name="Label", exact=True).click()
    for count in range(8):
        expect(page.locator("#labelled")).to_contain_text(f"{count} conversation")
        assert page.locator("mark, .badge").count() == 0
        page.get_by_label(
            "Yes" if "idiot" in page.inner_text("#question section").lower() else "No", exact=True
        ).check()
        page.get_by_role("button", name="Save, and next").click()
    expect(page.locator("#question")).to_contain_text("nothing left")
    sent = [response.text() for response in received if "/api/" in response.url]
    assert len(sent) == 9
    assert not any(word in text for text in sent for word in ("pass", "fail", "broken", '"met"', "marks", "joke"))
    page.get_by_role("link", name="the run's pass rate").click()
    expect(page.locator("#verdict")).to_contain_text("Of 8 labelled, 2 passed wrongly")
    page.click("#to-runs")
    expect(page.locator("#runs tr", has_text=run.run_id)).to_contain_text("corrected by labels")
    page.goto(f"{served.address}compare?base={run.run_id}/polite&new={run.run_id}/rude/2")
    expect(page.locator("#pairs .row", has_text="Overridden")).to_have_count(1)


def test_a_run_in_progress_fills_in(served, page):
    gates = {name: threading.Event() for name in ("first", "second")}

    async def slow(messages):
        await asyncio.to_thread(gates[messages[-1]["content"]].wait, 100)
        return "Hello"

    experiment = em.Experiment(
        name="live", agent=slow, criteria=[GREETS], scenarios=[{"name": name, "script": [name]} for name in gates]
    )
    page.goto(served.address)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(em.run, experiment, store=served.store)
        try:
            page.locator("#runs tr", has_text="unfinished").get_by_role("link").click()
            expect(page.locator("#coverage b")).to_have_text("0 of 2")
            gates["first"].set()
            expect(page.locator("#coverage b")).to_have_text("1 of 2")
            page.click("#verdict a[href='#state=pass']")
            page.get_by_role("button", name="Disagree").click()
            page.get_by_label("Why").fill("Too short")
            page.get_by_role("button", name="Override", exact=True).click()
            expect(page.get_by_role("alert")).to_contain_text("still going")
            page.evaluate("document.querySelector('.conversation').dataset.read = 'yes'")
        finally:
            for gate in gates.values():
                gate.set()
        assert running.result().gate().passed
    expect(page.locator("#count")).to_have_text("2 of 2 cases")
    expect(page.locator(".conversation[data-read]")).to_be_visible()
    page.get_by_role("button", name="Override", exact=True).click()  # with the note that was typed before
    expect(page.locator("#detail .title")).to_contain_text("Failed")


def test_an_exploration_has_no_rate(served, cli):
    results = em.run(shop(served.judge, agent=rude), store=served.store, label="a search")
    with Journal(served.store, results.run_id) as journal:
        journal.write(replace(results.run, kind="explore"))
    assert em.load(served.store).runs["pass_rate"].isna().all()
    assert json.loads(cli("runs", "--json", "--store", served.store).stdout)[0]["pass_rate"] is None
    listed = served.ask("")[1]
    (row,) = (part for part in listed.split("<tr>") if "shop: a search</b>" in part)
    assert ("%" in row, listed.count(results.run_id)) == (False, 2)  # its link and its id: no chart, and no side
    assert "no pass rate" in served.ask(f"compare?base={served.runs['bad'].run_id}/agent&new=latest/agent")[1]
