"""Has a model describe each failure once, name the causes behind the descriptions, and sort every one under a cause."""

import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from evalmatrix.assist.asking import TEXT, Asker, Form, text_in
from evalmatrix.engine.scheduler import Job
from evalmatrix.judging.redaction import Redactor
from evalmatrix.results.failures import MOST_CAUSES
from evalmatrix.results.triage import OTHER
from evalmatrix.store.triage import CAUSE, DESCRIPTION
from evalmatrix.text import shorten

_NUMBER = {"type": "integer"}
_DESCRIBE = Form("triage", "describe.txt", "descriptions", {"mistake": TEXT})
_NAME = Form("triage", "causes.txt", "causes", {"name": TEXT})
_SORT = Form("triage", "sort.txt", "placements", {"mistake": _NUMBER, "cause": _NUMBER})
_SAMPLE, _BATCH, _TRIES = 150, 40, 2  # descriptions that causes are named from, and that one call sorts
_FEWEST_LEFT = 3  # descriptions under no cause that are worth a second look

Keep = Callable[[str, Mapping[str, str]], None]  # stores texts of one kind, by case id


class Clustering:
    """Each answer is kept as it comes, and what was kept before is not asked for again."""

    def __init__(
        self, asker: Asker, redactor: Redactor, keep: Keep, descriptions: dict[str, str], causes: dict[str, str]
    ) -> None:
        self._asker, self._redactor, self._keep = asker, redactor, keep
        self.descriptions, self.causes = descriptions, causes  # by case id
        self._names = sorted(set(causes.values()) - {OTHER})

    def stages(self, requests: Iterator[tuple[str, str]]) -> Iterator[list[Job] | Iterator[Job]]:
        """Each must finish before the next is taken. `requests` has the id and the text of each case to describe."""
        yield (partial(self._describe, case, text) for case, text in requests)
        if not (waiting := [case for case in self.descriptions if case not in self.causes]):
            return
        if not self._names:
            yield [partial(self._name, waiting)]
        yield self._sorting(waiting)
        # A cause that is rare, or new since the last time, may have been in no sample.
        left, known = [case for case in waiting if self.causes.get(case) == OTHER], len(self._names)
        if len(left) >= _FEWEST_LEFT and known < MOST_CAUSES:
            yield [partial(self._name, left)]
            yield self._sorting(left) if len(self._names) > known else []

    async def _describe(self, case: str, request: str) -> None:
        def accept(entry: dict[str, Any]) -> None:
            self.descriptions[case] = self._words(entry, "mistake", 300)
            self._keep(DESCRIPTION, {case: self.descriptions[case]})

        for _ in range(_TRIES):
            if self._asker.sift(await self._asker.entries(_DESCRIBE, request, 1), accept, 1):
                return

    async def _name(self, cases: list[str]) -> None:
        sample = random.Random(0).sample(sorted(cases), min(len(cases), _SAMPLE))
        room = MOST_CAUSES - len(self._names)
        known = f"These causes are known, so name only others:\n{_numbered(self._names)}\n\n" * bool(self._names)
        mistakes = "\n".join(json.dumps(self.descriptions[case], ensure_ascii=False) for case in sample)

        def accept(entry: dict[str, Any]) -> None:
            name = self._words(entry, "name", 160)
            if name.casefold().rstrip(".") in {each.casefold().rstrip(".") for each in (OTHER, *self._names)}:
                raise ValueError("a cause repeated another")
            self._names.append(name)

        request = f"{known}Mistakes:\n{mistakes}\n\nName at most {room} causes."
        for _ in range(1 if self._names else _TRIES):
            if self._asker.sift(await self._asker.entries(_NAME, request, room, 0 if known else 1), accept, room):
                return

    def _sorting(self, cases: list[str]) -> list[Job]:
        by_text: defaultdict[str, list[str]] = defaultdict(list)
        for case in sorted(cases) if self._names else []:
            by_text[self.descriptions[case]].append(case)
        items = list(by_text.items())
        return [partial(self._sort, dict(items[start : start + _BATCH])) for start in range(0, len(items), _BATCH)]

    async def _sort(self, cases_by_text: dict[str, list[str]]) -> None:
        """What the model leaves out is asked again, and then stays unsorted."""
        names = [OTHER, *self._names]

        def accept(texts: list[str], entry: dict[str, Any]) -> None:
            mistake, cause = (_number_in(entry, key) for key in ("mistake", "cause"))
            if not (1 <= mistake <= len(texts) and cause < len(names)):
                raise ValueError("a placement had a number that was not listed")
            placed = dict.fromkeys(cases_by_text.pop(texts[mistake - 1], []), names[cause])
            self.causes.update(placed)
            self._keep(CAUSE, placed)

        for _ in range(_TRIES):
            if texts := list(cases_by_text):
                request = f"Causes:\n{_numbered(self._names)}\n\nMistakes:\n{_numbered(texts)}"
                entries = await self._asker.entries(_SORT, request, len(texts), len(texts))
                self._asker.sift(entries, partial(accept, texts), len(entries))

    def _words(self, entry: dict[str, Any], key: str, width: int) -> str:
        return shorten(self._redactor.text(text_in(entry, key)), width)


def _numbered(texts: list[str]) -> str:
    return "\n".join(f"{number}. {json.dumps(text, ensure_ascii=False)}" for number, text in enumerate(texts, 1))


def _number_in(entry: dict[str, Any], key: str) -> int:
    if not (text := str(entry.get(key))).isdecimal():
        raise ValueError(f"a placement had no {key}")
    return int(text)
