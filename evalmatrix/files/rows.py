"""A table's rows as personas, scenarios and criteria."""

import difflib
import re
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.files.locations import Formatted, Location, Locations
from evalmatrix.files.tables import Row
from evalmatrix.files.yaml_text import read_yaml, scalar_value
from evalmatrix.spec.criterion import Check, Criterion
from evalmatrix.spec.persona import BUILT_IN_TRAITS, Persona
from evalmatrix.spec.scenario import Scenario
from evalmatrix.text import parsed

_TYPES = ("must_happen", "must_not_happen", "must_hold")
_CHECK_COLUMNS = tuple(field.alias or name for name, field in Check.model_fields.items())
_CRITERION_COLUMNS = (*Criterion.model_fields, *_CHECK_COLUMNS)
_OTHER_TITLES = {
    "personas": {"persona": "name", "persona_name": "name"},
    "scenarios": {"scenario": "name", "scenario_name": "name"},
    "criteria": {},
}
_CRITERION_TITLES = {"criterion": "description", "criterion_id": "id", "criterion_type": "type"}
COLUMNS = {
    "personas": (*Persona.model_fields, *_OTHER_TITLES["personas"]),
    "scenarios": (*Scenario.model_fields, *_OTHER_TITLES["scenarios"], *_TYPES, "input", "expected_outcome"),
    "criteria": (*_CRITERION_COLUMNS, *_CRITERION_TITLES, *_TYPES),
}
_REMARKS = ("note", "notes", "comment", "comments", "remark", "remarks")
_MAPPINGS = ("traits", "setup", "goal_check", "check", "args", "result", "without_prior", "with", "scores")
_NAME_LISTS = ("tags", "locks", "personas", "tool", "without_prior", "same", "habits")
_FRACTION = re.compile(r"([0-9]*[.,]?[0-9]+(?:[eE][-+]?[0-9]+)?)\s*(%?)")
_SHORT_NAME = re.compile(r"\w[\w-]*( [\w-]+){0,2}")
_TYPED_LINE = re.compile(r"(must[\s_-]+(?:not[\s_-]+happen|happen|hold))\s*:\s*(.*)", re.IGNORECASE)


def entries_from_rows(rows: list[Row], kind: str, locations: Locations) -> list[dict[str, Any]]:
    titles = _OTHER_TITLES[kind] | ({} if kind == "personas" else _CRITERION_TITLES)
    cells = [(location, _read_row(row, titles, location, locations)) for location, row in rows]
    cells = [(location, row) for location, row in cells if row]
    if kind == "personas":
        _refuse_footer(cells)
        return [_located(_persona(row), location, locations) for location, row in cells]
    if kind == "scenarios":
        return _scenarios(cells, locations)
    criteria = []
    for location, row in cells:
        # What is left of the row is not a criterion's, and is kept so that validation names it.
        found = _take_criteria(row, location, locations) or [_located({}, location, locations)]
        found[0].update(row)
        criteria += found
    return criteria


def _located(entry: dict[str, Any], location: Location, locations: Locations) -> dict[str, Any]:
    locations.put(entry, None, location)
    return entry


def _read_row(row: dict[str, Any], titles: dict[str, str], location: Location, locations: Locations) -> dict[str, Any]:
    """Cells as values. The column `setup.order` is the key `order` under `setup`."""
    entry: dict[str, Any] = {}
    for column, cell in sorted(row.items(), key=lambda pair: "." in pair[0]):
        *parents, key = (column if titles.get(column) in row else titles.get(column, column)).split(".")
        target = entry
        for parent in parents:
            if not isinstance(target.get(parent, {}), dict):
                raise InputError(f"{location}: the columns {parent!r} and {column!r} both set {parent!r}")
            target[parent] = dict(target.get(parent, {}))
            target = target[parent]
        if isinstance(cell, Formatted) and (
            key in ("says", "matches") or (":" in cell and {"args", "result"} & {*parents})
        ):
            raise InputError(f"{location}: {column!r} holds {cell}, and shows it otherwise. Format the cell as text")
        if isinstance(cell, str):
            cell = str(cell)
            if {"says", "matches", "args", "result"}.intersection(column.split(".")) and parents[:1] != ["setup"]:
                _refuse_placeholder(cell, column, location)
            free = {"setup", "args", "result", "with"}.intersection(parents)
            cell = (
                _free_value(cell, column, location, locations) if free else _read_cell(key, cell, location, locations)
            )
        if column not in _REMARKS:
            target[key] = cell
    return entry


def _refuse_placeholder(text: str, column: str, location: Location) -> None:
    """As a condition it would never match, so that a prohibition would always pass."""
    if re.fullmatch(r"\d[.,]\d+E\+\d\d", text):
        raise InputError(f"{location}: a spreadsheet has shortened {column!r} to {text}. Format the cell as text")
    is_outcome = column == "result" and text.lower() in ("pass", "fail", "passed")  # of a test by hand
    if is_outcome or text.lower() in ("-", "–", "—", "n/a", "*", "any", "tbd"):
        raise InputError(
            f"{location}: {column!r} holds {text!r}. Leave the cell empty to take any value, or put it in single quotes"
        )


def _free_value(text: str, column: str, location: Location, locations: Locations) -> Any:
    if column.startswith("setup."):
        return scalar_value(text)
    if text[:1] + text[-1:] in ("[]", "{}"):
        return read_yaml(text, f"{location}, column {column!r}", locations)
    return _unquoted(text.replace(",", ".") if re.fullmatch(r"-?\d+,\d\d?", text) else text)


def _unquoted(text: str) -> Any:
    return text[1:-1] if re.fullmatch(r"'[^']+'", text) else scalar_value(text)


def _read_cell(key: str, text: str, location: Location, locations: Locations) -> Any:
    is_list = key in (*_NAME_LISTS, "script", "first_message", "criteria", *_TYPES) and re.match(
        r"""\[\s*["'{\]]""", text
    )
    if is_list or (key in _MAPPINGS and text.startswith("{")):
        value = parsed(text)
        return read_yaml(text, f"{location}, column {key!r}", locations) if isinstance(value, str) else value
    if key in _NAME_LISTS:
        return [name.strip() for name in re.split(r"[,;\n]", text.strip("[]")) if name.strip()]
    if key == "result":
        return (
            read_yaml(text, f"{location}, column {key!r}", locations)
            if re.match(r"\[|\w+: ", text)
            else _unquoted(text)
        )
    if key == "scale":
        return re.split(r"\s*(?:[,;–]|to|(?<=\d)-)\s*", text.strip("[] "))
    if key in ("says", "matches") and ("\n" in text or re.fullmatch(r"""\[\s*(["']).+\1(?:,.+)?\]""", text)):
        raise InputError(f"{location}: `{key}` takes one phrase, with no brackets. Give each its own row")
    if key == "matches" and re.fullmatch(r'"[^"]+"', text):
        raise InputError(f"{location}: put single quotes around the pattern, or none")
    if key == "says" and re.fullmatch(r'["“][^"“”]+["”](?:(?:,|,? or) ["“][^"“”]+["”])+', text):
        raise InputError(f"{location}: `says` takes one phrase, and this cell has several. Give each its own row")
    if (key == "says" and re.fullmatch(r"""["“„][^"“”]+["”“]|‘[^‘]+’|'[^']+\'""", text)) or (
        key == "matches" and re.fullmatch(r"'[^']+'", text)
    ):
        return text[1:-1]
    if key == "script":
        return _lines(text)
    if key == "min_pass_rate":
        return _fraction(text)
    return text.lower() if key == "communication_style" else text


def _lines(cell: Any) -> list[Any]:
    if isinstance(cell, str):
        return [line.strip() for line in cell.split("\n") if line.strip()]
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def _fraction(cell: Any) -> Any:
    """Reads a number, where 0,5 and 50% are both a half. Anything else is left for validation to refuse."""
    number = _FRACTION.fullmatch(cell) if isinstance(cell, str) else None
    return float(number[1].replace(",", ".")) / (100 if number[2] else 1) if number else cell


def _refuse_footer(rows: list[Row]) -> None:
    """Refuses a total or a footnote under the table, which would pass for a persona with only a name."""
    if len(rows) > 1:
        location, last = rows[-1]
        name = str(last.get("name", "?"))
        is_remark = len(last) == 1 and all(len(row) > 1 for _, row in rows[:-1]) and not _SHORT_NAME.fullmatch(name)
        if is_remark or name.lower().rstrip(":") in ("total", "totals", "sum"):
            raise InputError(
                f"{location}: {name!r} looks like a footer. Delete the row or, if it is a persona, rename it"
            )


def _persona(row: dict[str, Any]) -> dict[str, Any]:
    """A further column of numbers is a trait of the user's own, unless it looks like a built-in one misspelt."""
    persona = {key: _fraction(cell) if key in BUILT_IN_TRAITS else cell for key, cell in row.items()}
    traits = persona.get("traits", {})
    if isinstance(traits, dict):
        traits = dict(traits)
        for key in [key for key in row if key not in Persona.model_fields]:
            if isinstance(_fraction(row[key]), float) and not difflib.get_close_matches(key, BUILT_IN_TRAITS, 1, 0.7):
                traits[key] = persona.pop(key)
        persona["traits"] = {name: _fraction(level) for name, level in traits.items()}
    return persona


def _scenarios(rows: list[Row], locations: Locations) -> list[dict[str, Any]]:
    """A row may add a criterion to an earlier scenario, by repeating its name or leaving all else blank."""
    scenarios: list[dict[str, Any]] = []
    named: dict[str, dict[str, Any]] = {}
    scenario: dict[str, Any] = {}
    for location, row in rows:
        criteria = _take_criteria(row, location, locations)
        earlier = named.get(str(row["name"])) if "name" in row else None if row else scenario
        if earlier and criteria:
            scenario = earlier
            for key, cell in row.items():
                if scenario.setdefault(key, cell) != cell:
                    raise InputError(f"{location}: scenario {row['name']!r} has another {key!r} in an earlier row")
        else:
            scenario = named[str(row.get("name"))] = _located(row | {"criteria": []}, location, locations)
            scenarios.append(scenario)
        scenario["criteria"] += criteria
    return scenarios


def _take_criteria(row: dict[str, Any], location: Location, locations: Locations) -> list[Any]:
    """Removes the columns that hold criteria from the row, and returns those criteria."""
    listed = row.pop("criteria", [])
    if isinstance(listed, str) and "type" in row and "description" not in row:
        row["description"], listed = listed, []
    criteria: list[Any] = []
    for item in _lines(listed):
        typed = _TYPED_LINE.fullmatch(item) if isinstance(item, str) else None
        criteria.append({"type": typed[1], "description": typed[2]} if typed else item)
    for kind in _TYPES:
        for column in [column for column in row if column.rstrip("0123456789_") == kind]:
            criteria += [{"type": kind, "description": line} for line in _lines(row.pop(column))]
    if own := {column: row.pop(column) for column in _CRITERION_COLUMNS if column in row}:
        if check := {key: own.pop(key) for key in _CHECK_COLUMNS if key in own}:
            if "check" in own:
                raise InputError(f"{location}: give the check in either `check` or `{next(iter(check))}`, not both")
            own["check"] = check
        if len(criteria) == 1 and isinstance(criteria[0], dict) and not own.keys() & {"type", "description"}:
            own = criteria.pop() | own
        criteria.append(own)
    return [_located(dict(item), location, locations) if isinstance(item, dict) else item for item in criteria]
