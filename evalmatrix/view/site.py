"""The pages of `view`, and what their scripts ask for. The keywords of each method are its request's parameters."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb
import jinja2

from evalmatrix.errors import InputError, StoreError
from evalmatrix.records import Annotation
from evalmatrix.render.corrections import corrections
from evalmatrix.render.html_report import TRANSCRIPT_SCRIPTS, hash_for_policy, page_file, served_page
from evalmatrix.render.page_data import cases_data, conversation_data
from evalmatrix.render.wording import SIGNS
from evalmatrix.results.formatting import interval_text, json_data, percent, points
from evalmatrix.spec.experiment import SOLE_AGENT
from evalmatrix.store.history import SEARCH
from evalmatrix.text import counted, shorten
from evalmatrix.trust.label import Question, Sample
from evalmatrix.trust.override import override_finding
from evalmatrix.view import history
from evalmatrix.view.pairs import Side, paired_cases, scenario_rates
from evalmatrix.view.runs import Runs

_PAGE = Path(__file__).with_name("page")
_PAIRS_A_PAGE = 200


class Site:
    def __init__(self, store: Path) -> None:
        self._runs = Runs(store)
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_PAGE), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
        )
        self._templates.filters.update(number="{:,}".format, counted=counted, shorten=shorten)
        self._templates.filters.update(percent=percent, points=points)
        self._templates.globals.update(
            signs=SIGNS, sole_agent=SOLE_AGENT, interval=interval_text, corrections=corrections
        )

    def prepare_latest(self) -> object:
        """Works out what the latest run's page needs, which for a large run is most of the time that it takes."""
        return self._runs.load("latest").report

    def runs_page(self) -> str:
        version = self._runs.version()
        runs, trends = history.history(self._runs.store)
        return self._page("runs", version=version, runs=runs, trends=trends, most_scenarios=history.MOST_SCENARIOS)

    def run_page(self, run: str) -> str:
        loaded = self._runs.load(run)
        style = f"document.head.append(el('style', null, `{_own_file('view.css')}`));"
        scripts = [style, *map(_own_file, ("server.js", "override.js", "run.js")), f"startRun({loaded.version});"]
        return served_page(loaded.report, scripts)

    def compare_page(self, base: str, new: str, scenario: str | None = None, start: int = 0) -> str:
        """Each side is a run's id, a slash and an agent's name."""
        old, now = self._side(base), self._side(new)
        comparison = old.results.compare(now.results, agents=(old.agent, now.agent))
        pairs, start = paired_cases(old, now, scenario), max(start, 0)
        return self._page(
            "compare",
            address={"base": base, "new": new},
            sides=(old, now),
            comparison=comparison,
            scenarios=scenario_rates(old, now),
            scenario=scenario,
            pairs=json_data(pairs.iloc[start : start + _PAIRS_A_PAGE]),
            total=len(pairs),
            differing=int((~pairs["same"]).sum()),
            start=start,
            step=_PAIRS_A_PAGE,
        )

    def label_page(self, run: str) -> str:
        return self._page("label", run=self._runs.load(run).results.run)

    def error_page(self, message: str) -> str:
        return self._page("error", message=message)

    def version(self, run: str | None = None) -> int:
        return self._runs.version(run)

    def cases(self, run: str) -> dict[str, Any]:
        return cases_data(self._runs.load(run).report)

    def conversation(self, run: str, case: str) -> dict[str, Any]:
        loaded = self._runs.load(run)
        found = loaded.results.conversation(case)
        return conversation_data(found, loaded.report.brief(found.scenario, found.variation))

    def search(self, run: str, pattern: str) -> list[str]:
        try:
            return self._runs.load(run).results.query(SEARCH, pattern)["case_id"].tolist()
        except StoreError as error:
            if isinstance(error.__cause__, duckdb.InvalidInputException):
                raise InputError("this cannot be searched for") from None
            raise

    def override(self, run: str, case: str, criterion: str, status: str, note: str) -> str:
        return override_finding(self._runs.store, run, case, criterion, status, note).verdict

    def question(self, run: str) -> dict[str, Any]:
        """The sample's next conversation, with nothing that the judge or a check said of it."""
        sample = Sample(self._runs.load(run).results)
        question, _ = _next_question(sample)
        if not question:
            return {"labelled": sample.labelled, "case": None}
        c, scenario = question.conversation, question.scenario
        bare = replace(c, criteria=[], goal_evidence=None, goal_message=None)  # so that no evidence is marked
        return {
            "labelled": sample.labelled,
            "case": c.case_id,
            "messages": conversation_data(bare)["messages"],
            "context": scenario.context,
            "ground_truth": scenario.ground_truth,
            "criteria": [{"description": k.description, "holds": k.type == "must_hold"} for k in question.criteria],
        }

    def answer(self, run: str, case: str, answers: list[bool | None]) -> dict[str, Any]:
        """Saves the labels, and returns the next question."""
        sample = Sample(self._runs.load(run).results)
        with sample.journal() as journal:
            question, passed_over = _next_question(sample)
            if not question or question.conversation.case_id != case or len(answers) != len(question.criteria):
                raise InputError("these answers are not for the sample's next conversation: reload the page")
            journal.write_all([*passed_over, *question.annotations(answers)])
        return self.question(run)

    def _side(self, name: str) -> Side:
        run, _, agent = name.partition("/")
        results = self._runs.load(run).results
        if results.run.kind == "explore":
            raise InputError(f"run {results.run_id} sought out failures, so it has no pass rate to compare")
        return Side(results, agent)

    def _page(self, name: str, **values: Any) -> str:
        own = ["server.js", "override.js", "shell.js", *([f"{name}.js"] if name != "error" else [])]
        script = "\n".join([*map(page_file, TRANSCRIPT_SCRIPTS), *map(_own_file, own)])
        return self._templates.get_template(f"{name}.html").render(
            store=self._runs.store.name,
            style=page_file("report.css") + _own_file("view.css"),
            script=script,
            script_hash=hash_for_policy(script),
            **values,
        )


def _next_question(sample: Sample) -> tuple[Question | None, list[Annotation]]:
    """With it, the records of those before it in which there is nothing to ask."""
    passed_over: list[Annotation] = []
    for question in sample.questions():
        if question.criteria:
            return question, passed_over
        passed_over += question.annotations([])
    return None, passed_over


def _own_file(name: str) -> str:
    return (_PAGE / name).read_text("utf-8")
