"""What a run was made with, and whether that has changed since."""

import platform
import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.records import Run, RunDetails
from evalmatrix.spec.changes import changes, check_name, edited
from evalmatrix.spec.model import Model
from evalmatrix.spec.scenario import Scenario
from evalmatrix.spec.strict import name_of
from evalmatrix.text import as_text, short_digest
from evalmatrix.usercode.arguments import is_read_whole, positional_parameters
from evalmatrix.usercode.fingerprint import check_fingerprint, code_of, data_files, fingerprint
from evalmatrix.usercode.host import once_per_call
from evalmatrix.usercode.imports import resolve
from evalmatrix.usercode.reads import divides_a_run, file_digest, modified_at
from evalmatrix.usercode.state import AgentState


def new_run(experiment: str, resolved: dict[str, Any], details: RunDetails, folder: Path) -> Run:
    return Run(
        experiment=experiment, resolved=resolved, details=details, versions=_versions(), git_commit=_git_commit(folder)
    )


def differences(before: Run, after: Run) -> list[str]:
    """Why two runs would not measure the same thing."""
    old, new = before.details, after.details
    if (old.digest or old.source) != (new.digest or new.source):
        return ["the conversations are not the same"]
    agents = edited(old.code, new.code)
    settings = {name: found for name, found in edited_settings(old, new).items() if name not in agents}
    return [
        *map(str, changes(before.resolved, after.resolved)),
        *("the agent's code was edited" + (f" ({name})" if len(new.code) > 1 else "") for name in agents),
        *(
            f"the agent's {setting} has changed" + (f" ({name})" if len(new.code) > 1 else "")
            for name, found in settings.items()
            for setting in found
        ),
        *(f"the code of {name} was edited" for name in edited(old.functions, new.functions)),
        *(f"{name} was edited" for name in edited(old.files, new.files) if divides_a_run(name)),
    ]


def edited_settings(old: RunDetails, new: RunDetails) -> dict[str, list[str]]:
    """By agent, for those that have any."""
    return {name: found for name, now in new.settings.items() if (found := edited(old.settings.get(name, {}), now))}


def function_digests(scenarios: Iterable[Scenario], folder: Path, **roles: Model | None) -> dict[str, str]:
    """Of each Python check and score, and of each role that a function plays."""
    code = {f"the {role}": model.function for role, model in roles.items() if model and model.function}
    for scenario in scenarios:
        code |= {check_name(scenario.name, id_): c.python for id_, c in scenario.functions.items() if c.python}
    distinct = {target if isinstance(target, str) else id(target): target for target in code.values()}
    players = {id(model.function) for model in roles.values() if model}  # which may keep state
    digests = {
        key: (fingerprint if id(target) in players else check_fingerprint)(resolve(target, folder, "check"))
        for key, target in distinct.items()
    }
    return {name: digests[target if isinstance(target, str) else id(target)] for name, target in code.items()}


def importable_digests(scenarios: Iterable[Scenario], folder: Path) -> dict[str, str]:
    """Of the Python checks that can be imported. A lambda cannot, nor can the checks of a store from elsewhere."""
    return {
        check_name(scenario.name, id_): check_fingerprint(code)
        for scenario in scenarios
        for id_, code in _importable(scenario, folder).items()
    }


def _importable(scenario: Scenario, folder: Path) -> dict[str, Any]:
    found = {}
    for id_, check in scenario.functions.items():
        with suppress(InputError):  # an audit needs no code for a check whose result it keeps
            found[id_] = resolve(check.python, folder, "check")
    return found


def keys_read(scenario: Scenario, folder: Path) -> dict[str, set[str]]:
    """By id, the scenario's keys with which the answer of a Python check may change."""
    return {id_: _keys_read_by(code) for id_, code in _importable(scenario, folder).items()}


def agent_state(run: Run, folder: Path) -> AgentState:
    return AgentState(folder, run.details.files, repr([run.resolved.get(key) for key in ("agent", "agents")]))


def reading_state(scenario: Scenario, folder: Path, state: AgentState) -> set[str]:
    """The ids of the Python checks and scores whose answer of today would not be about a stored conversation."""
    checks = _importable(scenario, folder)
    return {id_ for id_, code in checks.items() if state.is_read_by(code, scenario.functions[id_].with_)}


@once_per_call
def _keys_read_by(check: Any) -> set[str]:
    code = re.sub(r"getattr\((\w+), '(\w+)'", r"\1.\2", code_of(check))
    keys = Scenario.model_fields.keys() - {"name"}
    named = keys & set(re.findall(r"\.(\w+)", code)) | ({"ground_truth"} if "ground_truth" in code else set())
    names = {"scenario", *(parameter.name for parameter in positional_parameters(check)[1:2])} - {"agent"}
    is_whole = any(is_read_whole(name, code) for name in names)
    return named | (keys - {"locks", "min_pass_rate"} if is_whole else set())


def changed_keys(old: Scenario, new: Scenario, keys: Iterable[str]) -> set[str]:
    return {key for key in keys if _value(old, key) != _value(new, key)}


def key_digests(scenario: Scenario, id_: str, keys: Iterable[str]) -> dict[str, str]:
    """Of the keys that one check reads, under their names among a run's `check_data`."""
    return {f"{check_name(scenario.name, id_)}: {key}": short_digest(as_text(_value(scenario, key))) for key in keys}


def _value(scenario: Scenario, key: str) -> Any:
    return scenario.model_dump(mode="json", include={key}, fallback=name_of, warnings=False)[key]


class CheckData:
    """The data of Python checks: files such as a list of forbidden words, and the keys of the scenario."""

    def __init__(self, scenarios: Iterable[Scenario], folder: Path) -> None:
        self._files: dict[str, list[Path]] = {}
        self._keys: dict[str, str] = {}
        known: dict[tuple[Any, str], list[Path]] = {}
        for scenario in scenarios:
            checks = scenario.functions
            for id_, code in _importable(scenario, folder).items():
                check = checks[id_]
                key = check.python if isinstance(check.python, str) else id(check.python), repr(check.with_)
                if key not in known:
                    known[key] = data_files(code, check.with_, folder)
                self._files[check_name(scenario.name, id_)] = known[key]
                # A comparison names the ground truth by itself.
                self._keys |= key_digests(scenario, id_, sorted(_keys_read_by(code) - {"ground_truth"}))
        self._at_start = {file: modified_at(file) for files in known.values() for file in files}

    def digests(self) -> dict[str, str]:
        return self._keys | self.file_digests()

    def file_digests(self) -> dict[str, str]:
        """By check. A file that has been written to since is the agent's state, and is left out."""
        now = {file: file_digest(file) for file, then in self._at_start.items() if modified_at(file) == then}
        return {
            f"{name}: {file.name}": now[file] for name, files in self._files.items() for file in files if file in now
        }


def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {
        name: metadata.version(name) for name in ("evalmatrix", "litellm", "duckdb")
    }


def _git_commit(folder: Path) -> str | None:
    try:
        done = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def code_digest(source: str) -> str | None:
    return short_digest(source) if source else None
