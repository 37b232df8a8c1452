"""What a run was made with, and whether that has changed since."""

import hashlib
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from evalmatrix.records import Run, RunDetails
from evalmatrix.spec.changes import changes


def new_run(experiment: str, resolved: dict[str, Any], details: RunDetails, folder: Path) -> Run:
    return Run(
        experiment=experiment, resolved=resolved, details=details, versions=_versions(), git_commit=_git_commit(folder)
    )


def differences(before: Run, after: Run) -> list[str]:
    """Why two runs would not measure the same thing."""
    old, new = before.details, after.details
    if (old.digest or old.source) != (new.digest or new.source):
        return ["the conversations are not the same"]
    edited = [name for name, digest in new.code.items() if digest and old.code.get(name) not in (None, digest)]
    return [
        *map(str, changes(before.resolved, after.resolved)),
        *("the agent's code was edited" + (f" ({name})" if len(new.code) > 1 else "") for name in edited),
    ]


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
    return hashlib.sha256(source.encode()).hexdigest()[:16] if source else None
