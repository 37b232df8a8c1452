"""Reading the judge's findings. Nothing is repaired: what is not whole and unambiguous is not read."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from evalmatrix.messages import without_reasoning
from evalmatrix.text import parsed, storable

_OBJECT_START = re.compile(r'\{\s*"')
_MOST_STARTS = 200  # bounds the time spent on a reply that is mostly braces


@dataclass(frozen=True, slots=True)
class Claim:
    occurred: bool
    reason: str
    quote: str


def read_claims(text: str, asked: Iterable[str]) -> dict[str, Claim]:
    """The well-formed findings for the ids asked. An id with findings that contradict each other has none."""
    ids = list(asked)
    by_spelling = {id_.casefold(): id_ for id_ in ids} | {id_: id_ for id_ in ids}
    claims: dict[str, Claim] = {}
    contradicted: set[str] = set()
    for answer in json_objects(text, "findings"):
        for finding in answer["findings"] if isinstance(answer["findings"], list) else []:
            if not isinstance(finding, dict):
                continue
            written = str(finding.get("id")).strip()
            id_ = by_spelling.get(written) or by_spelling.get(written.casefold())
            occurred = {"true": True, "false": False}.get(str(finding.get("occurred")).lower())
            if id_ and occurred is not None:
                claim = Claim(occurred, _text(finding.get("reason")), _text(finding.get("quote")))
                if claims.setdefault(id_, claim).occurred != occurred:
                    contradicted.add(id_)
    return {id_: claim for id_, claim in claims.items() if id_ not in contradicted}


def json_objects(text: str, key: str) -> list[dict[str, Any]]:
    """The whole JSON objects with this key in a model's reply, which may wrap them in fences, prose or reasoning."""
    # Before stripping reasoning, since a quote inside the JSON may itself hold a think tag.
    whole = parsed(text.strip().removeprefix("```json").strip("`"))
    if isinstance(whole, dict) and key in whole:
        return [whole]
    answer, decoder = without_reasoning(text), json.JSONDecoder(strict=False)
    objects, position = [], 0
    for _ in range(_MOST_STARTS):
        if not (start := _OBJECT_START.search(answer, position)):
            break
        try:
            value, position = decoder.raw_decode(answer, start.start())
        except (ValueError, RecursionError):
            position = start.end()
            continue
        if key in value:
            objects.append(value)
    return objects


def _text(value: Any) -> str:
    return storable(value) if isinstance(value, str) else ""
