"""What a refusal says of a log in no known shape: the keys found, and the `--map` that would probably fit."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from evalmatrix.errors import InputError, ShapeError, SpeakerError, UnreadError
from evalmatrix.files.grouping import is_session_key
from evalmatrix.files.titles import ROLE_TITLES, Titles, leaves, split_at
from evalmatrix.messages.values import plain_key
from evalmatrix.text import as_cell, shorten


def with_advice(error: InputError, records: Sequence[Any]) -> str:
    """`records` are the first of the file. Traces have none, since `--map` does not reach into them."""
    if not records or not isinstance(error, UnreadError | ShapeError):
        return str(error)
    if isinstance(error, UnreadError):
        key = shlex.quote(error.key) if ":" not in error.key else "KEY"
        read = f"If it lists the agent's calls, add --map tool_calls={key}. " if error.lists_calls else ""
        return f"{error}. {read}To leave it out, add --map ignore={key}"
    if isinstance(error, SpeakerError):
        return f"{error}. Say who that is, with --map user=NAME, assistant=NAME or system=NAME; * is any other name"
    keys, fitting = shorten(", ".join(keys_of(records)), 500) or "none", shorten(_probable_map(records), 500)
    advice = f"This would probably fit: {fitting}" if fitting else "Name them, as in --map role=KEY --map content=KEY"
    return f"{error}.\nThe keys found: {keys}.\n{advice}"


def keys_of(records: Sequence[Any]) -> list[str]:
    """The paths that `--map` can name in these records, and in the items of their lists."""
    found: dict[str, None] = {}
    for record in (record for record in records if isinstance(record, dict)):
        for path, value in leaves(record):
            items = [item for item in value[:2] if isinstance(item, dict)] if isinstance(value, list) else []
            found |= dict.fromkeys([path, *(inner for item in items for inner, _ in leaves(item))])
    return list(found)


def _probable_map(records: Sequence[Any]) -> str:
    """The options that would probably fit, judging by the values. It is only ever shown, never applied."""
    rows = [record for record in records if isinstance(record, dict)]
    options = []
    lists = {
        p: v for row in rows for p, v in leaves(row) if isinstance(v, list) and v and isinstance(v[0], dict | list)
    }
    if lists:
        path = max(lists, key=lambda path: len(lists[path]))
        options.append(f"messages={path}")
        items = (item for row in rows if isinstance(found := split_at(row, path)[0], list) for item in found[:20])
        rows = [{str(n): part for n, part in enumerate(i)} if isinstance(i, list) else i for i in items]
    columns: dict[str, list[str]] = {}
    for row in (row for row in rows if isinstance(row, dict)):
        for path, value in leaves(row):
            if isinstance(value, str | int) and value != "":
                columns.setdefault(path, []).append(str(as_cell(value)))
    words = {path: sum(len(re.findall(r"[^\W\d] [^\W\d]", text[:300])) for text in columns[path]) for path in columns}
    wordy = sorted((path for path in columns if words[path]), key=words.__getitem__, reverse=True)

    def likeness(path: str) -> tuple[bool, bool, int]:
        names = set(columns[path])
        is_titled = any(plain_key(part) in map(plain_key, ("role", *ROLE_TITLES)) for part in path.split("."))
        return any(map(Titles().speaker, names)), is_titled, len(names) == 2 and len(columns[path]) == len(rows) > 2

    role = max((path for path in columns if path not in wordy[:1]), key=likeness, default=None)
    if wordy and role and any(likeness(role)[: 2 if len(wordy) > 1 and not lists else 3]):
        options += [f"role={role}", f"content={wordy[0]}"]
        names = list(dict.fromkeys(columns[role]))
        if len(names) == 2 and not any(map(Titles().speaker, names)):
            options += [f"user={names[0]}", f"assistant={names[1]}"]
    elif len(wordy) > 1 and not lists:
        asked, answered = sorted(wordy[:2], key=list(columns).index)
        options += [f"input={asked}", f"output={answered}"]
    else:
        return ""
    if not lists and not any(map(is_session_key, columns)) and "role" in options[0]:
        repeated = (path for path in columns if path != role and 1 < len(set(columns[path])) <= len(rows) / 2)
        options += [f"conversation_id={path}" for path in repeated][:1]
    return " ".join(f"--map {shlex.quote(option)}" for option in options)
