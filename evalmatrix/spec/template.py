"""Request templates, with `{{values}}` of the conversation and `${VARIABLES}` of the environment.

A template is parsed data and is filled in one pass, so nothing that a user says is ever read as syntax.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from evalmatrix.errors import InputError, suggest
from evalmatrix.spec.strict import problem
from evalmatrix.text import as_text

AGENT_VALUES = ("message", "messages", "history", "session_id", "turn", "setup")
_SLOT = re.compile(r"\{\{\s*(?P<value>[^{}\s]+)\s*\}\}|\$\{(?P<variable>\w+)\}")


def placeholders(template: Any) -> list[str]:
    return [slot["value"] for slot in _slots(template) if slot["value"]]


def variables(template: Any) -> list[str]:
    return [slot["variable"] for slot in _slots(template) if slot["variable"]]


def check_template(template: Any, known: Sequence[str], key: str) -> None:
    for name in placeholders(template):
        if ("setup" if name.startswith("setup.") else name) not in known:
            raise problem(f"unknown placeholder {{{{{name}}}}}. {suggest(name, known)}", key)


def look_up(values: Mapping[str, Any], name: str) -> Any:
    found: Any = values
    for key in name.split("."):
        if not isinstance(found, Mapping) or key not in found:
            raise InputError(f"the agent's request needs {{{{{name}}}}}, which the scenario does not set")
        found = found[key]
    return found


def fill_data(template: Any, values: Mapping[str, Any], environment: Mapping[str, str]) -> Any:
    """A text that is one placeholder and nothing else takes the value's own type."""
    if isinstance(template, dict):
        return {key: fill_data(item, values, environment) for key, item in template.items()}
    if isinstance(template, list):
        return [fill_data(item, values, environment) for item in template]
    if not isinstance(template, str):
        return template
    whole = _SLOT.fullmatch(template)
    return look_up(values, whole["value"]) if whole and whole["value"] else fill_text(template, values, environment)


def fill_text(
    template: str, values: Mapping[str, Any], environment: Mapping[str, str], escape: Callable[[str], str] = str
) -> str:
    def filled(slot: re.Match[str]) -> str:
        if slot["variable"]:
            return environment[slot["variable"]]
        value = look_up(values, slot["value"])
        return "" if value is None else escape(as_text(value))

    return _SLOT.sub(filled, template)


def _slots(template: Any) -> Iterator[re.Match[str]]:
    if isinstance(template, str):
        yield from _SLOT.finditer(template)
    elif isinstance(template, dict | list):
        for item in template.values() if isinstance(template, dict) else template:
            yield from _slots(item)
