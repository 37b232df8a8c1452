"""What differs between two resolved experiments. Resume, merge, compare and replay all ask here."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from evalmatrix.text import as_text, shorten

Path = tuple[str, ...]

_ANY = "*"  # in a pattern, a name that the user chose
_NAMED = ("agents", "personas", "scenarios", "criteria", "scores")
_USERS_DATA = ("setup", "with", "args", "result", "params", "traits", "body", "headers", "sweep", "redacted")
_MODELS = (("model",), ("user",), ("judge",), ("agent", "model"), ("agents", _ANY, "model"))
_MODEL_SETTINGS = (
    *("base_url", "api_key_env", "api_key_header", "timeout", "retries", "price"),
    *("concurrency", "requests_per_minute", "tokens_per_minute"),
)
# Settings that change how fast or where a run goes, or how it is gated, but no verdict.
_IGNORED: set[Path] = {
    *((key,) for key in ("source", "timeout", "agent_concurrency", "min_pass_rate")),
    *(("scenarios", _ANY, key) for key in ("min_pass_rate", "locks")),
    *((*model, key) for model in _MODELS for key in _MODEL_SETTINGS),
}


@dataclass(frozen=True)
class Change:
    path: Path  # personas, scenarios and criteria appear by name or id
    before: Any
    after: Any

    def __str__(self) -> str:
        place = ".".join(self.path)
        if self.before is None or self.after is None:
            return f"{place} was {'added' if self.before is None else 'removed'}"
        return f"{place} was {shorten(as_text(self.before), 60)}, is now {shorten(as_text(self.after), 60)}"


def changes(before: dict[str, Any], after: dict[str, Any], *, addresses: bool = False) -> list[Change]:
    """The differences that could change a verdict.

    A run may go on at another address. Between two runs, ask for `addresses`: the same name may be another model there.
    """
    ignored = {path for path in _IGNORED if not (addresses and path[-1] in ("base_url", "locks"))}
    return list(_compare(before, after, (), (), ignored))


def edited(before: Mapping[str, str | None], after: Mapping[str, str | None]) -> list[str]:
    """The names whose digests are both known, and differ."""
    return [name for name, digest in after.items() if digest and before.get(name) not in (None, digest)]


def check_name(scenario: str, criterion_id: str) -> str:
    """A Python check's name among a run's digests."""
    return f"check {criterion_id!r} in {scenario!r}"


def with_edited_data(before: Mapping[str, str], after: Mapping[str, str]) -> set[str]:
    """The names of the checks that read an edited file. A key is such a name and, after a colon, the file's."""
    return {key.rpartition(": ")[0] for key in edited(before, after)}


def readers_of(files: Iterable[str], *opened: Mapping[str, list[str]]) -> set[str]:
    """The functions that opened one of these files, in any of the runs."""
    wanted = set(files)
    return {function for run in opened for function, names in run.items() if wanted.intersection(names)}


def _compare(before: Any, after: Any, path: Path, pattern: Path, ignored: set[Path]) -> Iterator[Change]:
    """`pattern` is the path with the user's own names left out, so that a scenario called `timeout` is not ignored."""
    if before == after or pattern in ignored:
        return
    is_data = any(key in _USERS_DATA for key in pattern)
    is_named = bool(pattern) and pattern[-1] in _NAMED and not is_data
    if is_named:
        before, after = _by_name(before), _by_name(after)
    if not (isinstance(before, dict) and isinstance(after, dict)):
        yield Change(path, before, after)
        return
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if (
            old is new is None
            and (key in before) != (key in after)
            and {*pattern} & {"setup", "with", "args", "result"}
        ):
            yield Change((*path, key), *("null" if key in side else None for side in (before, after)))
        # A key that only one version of evalmatrix knows is no change, as long as it is unset.
        if is_data or old or new or key in ("result", "min"):  # `result: false` and `min: 0` are set
            yield from _compare(old, new, (*path, key), (*pattern, _ANY if is_data or is_named else key), ignored)


def _by_name(items: Any) -> Any:
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        return {str(item.get("name") or item.get("id")): item for item in items}
    return items
