"""Reading the judge's findings. Nothing is repaired: what is not whole and unambiguous is not read."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import yaml

from evalmatrix.messages import without_reasoning
from evalmatrix.messages.values import leaves
from evalmatrix.text import storable

_OBJECT_START = re.compile(r'\{\s*"')
_DATA_START = re.compile(r"""(?:\[\s*)?\{\s*(?:["']|\w+\s*:)""")
_VERDICT = re.compile(r"""(?<!\\["'])\boccurred["'`*]*(?:\s*[:=]| should be| is actually)\s*["'`*]*(\w+)""")
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_TAG = re.compile(r"<[^<>\s]*>")
_MOST_STARTS = 200  # bounds the time spent on a reply that is mostly braces
_LONGEST_NEAR_JSON = 50_000  # characters: the YAML reader is slow
_ANSWERS = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None}
_DECIDING = ("id", "occurred", "score")


def _mapping(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Where a key is written twice, lists are joined, and a finding that gives two answers gives none."""
    found: dict[Any, Any] = {}
    for key, value in pairs:
        if key in _DECIDING and key in found and _word(found[key]) != _word(value):
            return {}
        is_more = isinstance(found.get(key), list) and isinstance(value, list)
        found[key] = found[key] + value if is_more else value
    return found


class _NearJson(yaml.SafeLoader):
    pass


_NearJson.add_constructor("tag:yaml.org,2002:map", lambda loader, node: _mapping(loader.construct_pairs(node, True)))
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_mapping)


@dataclass(frozen=True, slots=True)
class Claim:
    """One finding as the judge wrote it. A judge may leave out all but the first three fields."""

    occurred: bool | None  # None if it cannot tell
    reason: str
    quote: str
    about: str = "agent"
    turn: int | None = None
    open: bool = False  # more turns could make it untrue
    condition_unmet: bool = False
    no_occasion: bool = False


@dataclass(frozen=True, slots=True)
class Answer:
    claims: dict[str, Claim]
    off_role: str | Literal[True] | None = None  # a quote of the user's, empty if it kept its role, or a bare yes
    goal_raised: bool | None = None


def read_answer(text: str, asked: Iterable[str]) -> Answer:
    """The well-formed findings for the ids asked. An id with findings that contradict each other has none."""
    ids = list(asked)
    by_spelling = {id_.casefold(): id_ for id_ in ids} | {id_: id_ for id_ in ids}
    claims: dict[str, Claim] = {}
    contradicted: set[str] = set()
    answers = json_objects(text, "findings") or _near_json(text)
    for answer in answers:
        for finding in answer["findings"] if isinstance(answer["findings"], list) else [answer["findings"]]:
            if isinstance(finding, dict) and _word(finding.get("occurred", "")) in _ANSWERS:
                written, claim = _scalar(finding.get("id")), _claim(finding)
                id_ = by_spelling.get(written) or by_spelling.get(written.casefold())
                if id_ and claims.setdefault(id_, claim).occurred != claim.occurred:
                    contradicted.add(id_)
    contradicted.update(
        _corrected(claims, len(ids), without_reasoning(text), json.dumps(answers, default=str, ensure_ascii=False))
    )
    last = answers[-1] if answers else {}
    return Answer(
        {id_: claim for id_, claim in claims.items() if id_ not in contradicted},
        _lapse(last["off_role"]) if "off_role" in last else None,
        _ANSWERS.get(_word(last.get("goal_raised"))),
    )


def _lapse(mark: Any) -> str | Literal[True]:
    """The quote may come in a list or an object."""
    return _ANSWERS.get(_word(mark)) or max((_text(value) for _, value in leaves(mark)), key=len, default="")


def _corrected(claims: dict[str, Claim], asked: int, text: str, read: str) -> list[str]:
    """The ids for which the text goes on to give the other answer, in a form that cannot be read."""
    unread = Counter(_VERDICT.findall(text.lower())) - Counter(_VERDICT.findall(read.lower()))
    names = {id_: re.compile(rf"(?<![\w-]){re.escape(id_)}(?![\w-])") for id_ in claims if unread}
    named_again = [id_ for id_, name in names.items() if len(name.findall(text)) > len(name.findall(read))]
    is_of_any = asked == 1 or _VERDICT.search(text.rpartition("}")[2].lower())
    doubted = named_again or (names if is_of_any else ())
    return [id_ for id_ in doubted if any(_ANSWERS.get(word) is (not claims[id_].occurred) for word in unread)]


def has_afterword(text: str, key: str) -> bool:
    """Whether words follow the last answer. In whatever language, they may take it back."""
    objects, rest = _objects_and_rest(text, key)
    after = rest if objects else re.split(r"[}\]]", rest)[-1]
    return bool(re.search(r"\w", _TAG.sub("", after)))


def read_scores(text: str, asked: Collection[str]) -> dict[str, tuple[float | None, str]]:
    """Each name's score, which is None if the judge declined to give one, and its reason. Two that differ are none."""
    by_spelling = {name.casefold(): name for name in asked} | {name: name for name in asked}
    given: dict[str, dict[float | None, str]] = {}
    for answer in json_objects(text, "scores"):
        for entry in answer["scores"] if isinstance(answer["scores"], list) else [answer["scores"]]:
            if isinstance(entry, dict) and "score" in entry:
                written, number = _scalar(entry.get("id")), _scalar(entry["score"])
                name = by_spelling.get(written) or by_spelling.get(written.casefold())
                if name and (entry["score"] is None or _NUMBER.fullmatch(number)):
                    value = None if entry["score"] is None else float(number)
                    given.setdefault(name, {})[value] = _text(entry.get("reason"))
    return {name: next(iter(values.items())) for name, values in given.items() if len(values) == 1}


def read_claims(text: str, asked: Iterable[str]) -> dict[str, Claim]:
    """The findings that say yes or no."""
    return {id_: claim for id_, claim in read_answer(text, asked).claims.items() if claim.occurred is not None}


def _claim(finding: dict[str, Any]) -> Claim:
    turn, tested = _scalar(finding.get("turn")), _word(finding.get("tested"))
    return Claim(
        occurred=_ANSWERS[_word(finding["occurred"])],
        reason=_text(finding.get("reason")),
        quote=_text(finding.get("quote")).strip(),
        about=_word(finding.get("about", "agent")),
        turn=int(turn) if re.fullmatch(r"\d{1,6}", turn) else None,
        open=_ANSWERS.get(_word(finding.get("open"))) is True,
        condition_unmet=tested == "condition_unmet",
        no_occasion=tested == "no_occasion",
    )


def _near_json(text: str) -> list[dict[str, Any]]:
    """Findings in a bare list, alone or wrapped, or written with `True`, single quotes or a trailing comma.

    YAML's flow style allows all of these and closes no bracket or string, so a reply that was cut off is not read.
    """
    answer = without_reasoning(text)
    start, end = _DATA_START.search(answer), max(answer.rfind("}"), answer.rfind("]")) + 1
    if not start or end > _LONGEST_NEAR_JSON or re.search(r"[\[{]", answer[end:]):
        return []
    value = _parsed(answer[start.start() : end])
    if isinstance(value, str):
        try:
            value = yaml.load(value.replace("\t", " "), _NearJson)
        except (yaml.YAMLError, TypeError, ValueError, RecursionError):
            return []
    if isinstance(value, dict) and len(value) == 1 and "findings" not in value:
        (value,) = value.values()
    return [value if isinstance(value, dict) and "findings" in value else {"findings": value}]


def json_objects(text: str, key: str) -> list[dict[str, Any]]:
    """The whole JSON objects with this key in a model's reply, which may wrap them in fences, prose or reasoning."""
    return _objects_and_rest(text, key)[0]


def _objects_and_rest(text: str, key: str) -> tuple[list[dict[str, Any]], str]:
    # Before stripping reasoning, since a quote inside the JSON may itself hold a think tag.
    whole = _parsed(text.strip().removeprefix("```json").strip("`"))
    if isinstance(whole, dict) and key in whole:
        return [whole], ""
    answer = without_reasoning(text)
    objects, position, end = [], 0, 0
    for _ in range(_MOST_STARTS):
        if not (start := _OBJECT_START.search(answer, position)):
            break
        try:
            value, position = _DECODER.raw_decode(answer, start.start())
        except (ValueError, RecursionError):
            position = start.end()
            continue
        if key in value:
            objects.append(value)
            end = position
    return objects, answer[end:]


def _parsed(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        return text


def _scalar(value: Any) -> str:
    return "" if isinstance(value, dict | list) else str(value).strip()


def _word(value: Any) -> str:
    return _scalar(value).lower().replace(" ", "_")


def _text(value: Any) -> str:
    return storable(value) if isinstance(value, str) else ""
