"""The simulated-user tests of a promptfoo configuration."""

import re
from typing import Any, NoReturn

from pydantic import ConfigDict, Field

from evalmatrix.errors import InputError
from evalmatrix.files.foreign.base import Foreign, Imported, Part
from evalmatrix.spec.strict import Count
from evalmatrix.text import as_text

SIMULATED_USER = "promptfoo:simulated-user"
_KINDS = re.compile(r"llm-rubric|regex|i?contains(-any|-all)?")
_VARIABLE = re.compile(r"\{\{\s*(\w+)\s*\}\}")


def tests_of(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Each test, with what it inherits from `defaultTest`."""
    default, tests = config.get("defaultTest") or {}, config.get("tests")
    if not isinstance(tests, list) or not all(isinstance(test, dict) for test in (default, *tests)):
        raise InputError("promptfoo's `tests` and `defaultTest` are read only where they are written out in this file")
    found = []
    for number, test in enumerate(tests, 1):
        whole = default | test
        provider = whole["provider"] = _as_provider(whole.get("provider"))
        if provider.get("id") != SIMULATED_USER:
            raise InputError(f"of promptfoo's tests, only those of {SIMULATED_USER} are read, and test {number} is not")
        for key, kind in (("vars", dict), ("assert", list)):
            ours, own = (owner.get(key) or kind() for owner in (default, test))
            if not isinstance(ours, kind) or not isinstance(own, kind):
                raise InputError(f"test {number}: promptfoo's `{key}` are read only where they are written out")
            if (
                key == "assert"
                and isinstance(options := test.get("options"), dict)
                and options.get("disableDefaultAsserts")
            ):
                ours = []
            whole[key] = {**ours, **own} if isinstance(ours, dict) and isinstance(own, dict) else [*ours, *own]
        if whole.get("threshold") is not None:
            raise InputError(
                f"test {number}: promptfoo's `threshold` lets some assertions fail. Give those `weight: 0`"
            )
        found.append(whole)
    return found


def not_run(messages: Any) -> NoReturn:
    """The check for an assertion that only promptfoo can decide."""
    raise NotImplementedError("this assertion is not run: remove it, or give it `weight: 0`")


def _as_provider(given: Any) -> dict[str, Any]:
    return given if isinstance(given, dict) else {"id": given}


class _Config(Part):
    instructions: str = "{{instructions}}"
    max_turns: Count = Field(10, alias="maxTurns")
    initial_messages: Any = Field(None, alias="initialMessages")
    stateful: Any = None


class _Provider(Part):
    id: str
    config: _Config = _Config.model_construct()


class _Assertion(Part):
    type: str
    value: Any = None
    metric: Any = None
    weight: float = 1


class PromptfooTest(Foreign):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    provider: _Provider
    description: str | None = None
    vars: dict[str, Any] = {}
    assertions: list[_Assertion] = Field([], alias="assert")
    metadata: Any = None

    def imported(self, default_name: str) -> Imported:
        config = self.provider.config
        name = self.description or default_name
        scenario: dict[str, Any] = {"name": name, "goal": self._filled(config.instructions), "criteria": []}
        imported = Imported(scenario | {"max_turns": config.max_turns})
        for assertion in self.assertions:
            if criterion := self._criterion(assertion):
                criterion |= {} if assertion.weight else {"severity": "minor"}
                scenario["criteria"] += [criterion] * (criterion not in scenario["criteria"])
            elif assertion.weight:
                check = {"python": f"{__name__}:{not_run.__name__}"}
                criterion = {"type": "must_hold", "description": f"promptfoo's {assertion.type}", "check": check}
                scenario["criteria"] += [criterion] * (criterion not in scenario["criteria"])
                imported.notes.append(f"an assertion of type {assertion.type!r} is not run, so its test cannot pass")
        if opening := self.vars.get("initialMessages") or config.initial_messages:
            if not isinstance(opening, list) or not all(isinstance(message, dict) for message in opening):
                raise InputError("promptfoo's `initialMessages` are read only where they are written out")
            said = [self._filled(as_text(each.get("content"))) for each in opening if each.get("role") == "user"]
            imported.scenario["first_message"] = said or None
            if len(said) < len(opening):
                imported.notes.append("of `initialMessages`, the user's are sent, and the agent writes its own replies")
        return imported

    def _criterion(self, assertion: _Assertion) -> dict[str, Any] | None:
        kind, value = assertion.type.removeprefix("not-"), assertion.value
        values = (
            value
            if isinstance(value, list)
            else value.split(",")
            if isinstance(value, str) and kind.endswith(("any", "all"))
            else [value]
        )
        if not _KINDS.fullmatch(kind) or not values or not all(isinstance(each, str | int | float) for each in values):
            return None
        texts = [self._filled(as_text(each).strip() if len(values) > 1 else as_text(each)) for each in values]
        text, is_negated = (" or " if kind.endswith("any") else " and ").join(texts), kind != assertion.type
        if kind == "llm-rubric":
            return {"type": "must_not_happen" if is_negated else "must_hold", "description": text}
        patterns = texts if kind == "regex" else list(map(re.escape, texts))
        pattern = "".join(f"(?=(?s:.*){each})" for each in patterns) if kind.endswith("all") else "|".join(patterns)
        return {
            "type": "must_not_happen" if is_negated else "must_happen",
            "description": f"The agent's words {'match' if kind == 'regex' else 'hold'} {text}",
            "check": {"matches": f"(?i:{pattern})" if kind.startswith("i") else f"(?-i:{pattern})"},
        }

    def _filled(self, template: str) -> str:
        def value(found: re.Match[str]) -> str:
            given = self.vars.get(found[1])
            if not isinstance(given, str | int | float) or str(given).startswith("file://"):
                raise InputError(f"promptfoo's variable {found[1]!r} must be one value that is written in `vars`")
            return as_text(given)

        if template.startswith("file://") or re.search(r"\{[{%]", _VARIABLE.sub("", template)):
            raise InputError("of promptfoo's templates, only plain {{name}} is read, and no file://")
        return _VARIABLE.sub(value, template)
