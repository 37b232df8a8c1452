"""What a run was made with, and whether that has changed since."""

import hashlib
import platform
import subprocess
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from evalmatrix.text import as_text, shorten

# Settings that change how fast or where a run goes, or how it is gated, but no verdict.
_OPERATIONAL = {"source", "timeout", "agent_concurrency", "min_pass_rate", "locks"}
_OPERATIONAL_IN_MODELS = {
    *("base_url", "api_key_env", "timeout", "retries", "price"),
    *("concurrency", "requests_per_minute", "tokens_per_minute"),
}
_USERS_DATA = {"setup", "args", "params", "traits", "body", "sweep"}


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {
        name: metadata.version(name) for name in ("evalmatrix", "litellm", "duckdb")
    }


def git_commit(folder: Path) -> str | None:
    try:
        done = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def code_digest(source: str) -> str | None:
    return hashlib.sha256(source.encode()).hexdigest()[:16] if source else None


def changes(before: Any, after: Any, place: str = "") -> Iterator[str]:
    """The differences between two resolved experiments that could change a verdict."""
    key = place.rpartition(".")[2]
    if isinstance(before, dict) and isinstance(after, dict):
        ignored = _OPERATIONAL_IN_MODELS if key in ("model", "user", "judge") else _OPERATIONAL
        is_data = not _USERS_DATA.isdisjoint(place.split("."))
        # A key that only one version of evalmatrix knows is no change, as long as it is unset.
        for name in dict.fromkeys([*before, *after]):
            if is_data or (name not in ignored and (before.get(name) or after.get(name))):
                yield from changes(before.get(name), after.get(name), f"{place}.{name}".lstrip("."))
    elif key in ("personas", "scenarios", "criteria") and (named := _by_name(before, after)):
        yield from changes(named[0], named[1], place)
    elif before != after:
        was, now = shorten(as_text(before), 60), shorten(as_text(after), 60)
        yield f"{place} was " + ("added" if before is None else "removed" if after is None else f"{was}, is now {now}")


def _by_name(*lists: Any) -> list[dict[str, Any]] | None:
    if all(isinstance(items, list) and all(isinstance(item, dict) for item in items) for items in lists):
        return [{str(item.get("name") or item.get("id")): item for item in items} for items in lists]
    return None
