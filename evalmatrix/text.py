"""Small helpers for text: making it storable, to and from JSON, shortening and counting."""

import hashlib
import json
import os
import re
from datetime import date, datetime, time
from typing import Any

import orjson

from evalmatrix import json_text
from evalmatrix.secrets import clean, scrub

_LONGEST_LEVELS = 36  # characters of a swept persona's name that are shown as they are


def storable(text: str) -> str:
    """Replaces half an emoji, as a cut-off stream leaves it, which no file or database accepts."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_text(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    return storable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def as_cell(value: Any) -> Any:
    """A single value as the text that a CSV file would hold. Lists, mappings and other objects stay as they are."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return str(value) if isinstance(value, int | date | time) else "" if value is None else value


def parsed(text: str) -> Any:
    """The value of JSON text, or the text itself if it is not JSON."""
    try:
        return json_text.loads(text)
    except orjson.JSONDecodeError:
        return text


def shorten(text: str, width: int) -> str:
    """One line of at most `width` characters. It is masked first, since half a secret would no longer be found."""
    line = " ".join((clean(text) if len(text) > width else scrub(text)).split())
    return line if len(line) <= width else line[: width - 1] + "…"


def without_own_folders(text: str) -> str:
    """For an error's words: paths start from the working folder or from `~`, and so name no machine or person."""
    for folder, short in ((os.getcwd(), "."), (os.path.expanduser("~"), "~")):
        if folder in text and os.path.dirname(folder) != folder:
            text = re.sub(rf"(?<![\w.~-]){re.escape(folder)}(?![\w-])", short, text)
    return text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def natural(name: str) -> list[tuple[str, float]]:
    """A sort key that puts task-2 before task-10."""
    return [(words, float(number or -1)) for words, number in re.findall(r"(\D*)(\d+(?:\.\d+)?)?", name)]


def short_name(persona: str) -> str:
    """A sampled persona as it is shown: `calm#3f2a` in place of a list of levels. It is the same in every run."""
    base, _, levels = persona.partition("[")
    if len(levels) <= _LONGEST_LEVELS or not levels.endswith("]") or "=" not in levels:
        return persona
    return f"{base}#{short_digest(storable(levels))[:4]}"


def short_digest(text: str) -> str:
    """Stores hold these as ids and as marks of what a run was made with, so the method must never change."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def some(names: list[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
