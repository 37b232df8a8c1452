"""Reading and writing YAML. Only what JSON would call a number, a boolean or null stops being text."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from evalmatrix.errors import InputError
from evalmatrix.files.limits import MAX_ALIASED_VALUES, MAX_DEPTH, MAX_FILE_BYTES, MB, too_deep
from evalmatrix.files.locations import Location, Locations
from evalmatrix.spec.strict import name_of
from evalmatrix.text import shorten

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,30}")
# An exponent needs its sign or a point before it, because `12e45` is more often an order number.
_FLOAT = re.compile(r"-?((0|[1-9][0-9]*)?\.[0-9]+([eE][-+]?[0-9]{1,2})?|[1-9][0-9]*[eE][-+][0-9]{1,2})")
_NO_COLON = re.compile(r"\s*[,}]")
_CUT_REFERENCE = re.compile(r"[ \t]+(#[A-Za-z-]{0,8}[0-9][\w-]*)")
_FENCE = re.compile(r"```|~~~")
# As indentation, after a list's dash, or after a key.
_ODD_SPACE = re.compile(r" *(?:- +)*(?:-|[\w.-]+:)?([\u00a0\u2000-\u200b\u202f\u205f\u3000])")
# A line break in a pattern, where no space or line break can be meant.
_LAYOUT_BREAK = re.compile(r"(?:(?<!\\)(?:[|(]|\(\?:|\(\?[a-z]+\))|\\s[+*]?)[ \t\r]*\n\s*\S|\S[ \t\r]*\n\s*[|)]")
_TEXT_TAGS = ("!", "tag:yaml.org,2002:str")


def read_yaml(text: str, path: Path | str, locations: Locations) -> Any:
    """The file's value, or a list of values if it holds several documents."""
    builder = _Builder(text, path, locations)
    try:
        documents = builder.documents()
    except yaml.MarkedYAMLError as error:
        where = Location(path, error.problem_mark.line + 1 if error.problem_mark else None)
        if "nesting depth" in str(error.problem):  # the scanner reads ahead, and can meet its own limit first
            raise too_deep(where) from None
        raise _pasted_by_mistake(text, path, error) or InputError(
            f"{where}: not valid YAML: {error.problem}. Indent with spaces, "
            "and put quotes around text that holds ': ' or starts with punctuation"
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    return documents[0] if len(documents) == 1 else documents or None


def _pasted_by_mistake(text: str, path: Path | str, error: yaml.MarkedYAMLError) -> InputError | None:
    """What comes along when YAML is copied from a chat or a web page, at or before the line of the error."""
    lines = text.split("\n")[: error.problem_mark.line + 1 if error.problem_mark else None]
    for number, line in enumerate(lines, 1):
        if _FENCE.match(line):
            return InputError(
                f"{Location(path, number)}: this line is a Markdown code fence, not YAML. "
                "Delete both fences, and any text outside them"
            )
    for number, line in reversed(list(enumerate(lines, 1))):
        if odd := _ODD_SPACE.match(line):
            return _odd_space(Location(path, number), odd[1])
    return None


def _odd_space(where: Location, character: str) -> InputError:
    name = unicodedata.name(character).lower()
    return InputError(
        f"{where}: this line has the {name} U+{ord(character):04X}, which YAML does not take for a space. "
        "Replace each one with an ordinary space"
    )


def scalar_value(text: str) -> Any:
    if len(text) < 6 and text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


class _Builder:
    """Works from the parser's events, since the library's own composer has no limit on depth or aliases."""

    def __init__(self, text: str, path: Path | str, locations: Locations) -> None:
        self.text, self.path, self.locations = text, path, locations
        self.events: Iterator[Any] = iter(())

    def documents(self) -> list[Any]:
        self.events = iter(self._without_aliases())
        values = [self._value(event, 0) for event in self.events]
        return [value for value in values if value is not None]

    def _location(self, event: Any, typed: str | None = None) -> Location:
        return Location(self.path, event.start_mark.line + 1, typed)

    def _without_aliases(self) -> list[Any]:
        events: list[Any] = []
        opened: list[tuple[str | None, int, int]] = []
        anchors: dict[str | None, tuple[int, int, int]] = {}
        characters = repeated = 0
        for event in yaml.parse(self.text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            if isinstance(event, yaml.AliasEvent):
                if event.anchor not in anchors:
                    raise InputError(
                        f"{self._location(event)}: no anchor &{event.anchor} ends above this alias. "
                        "Put quotes around text that starts with *"
                    )
                start, end, size = anchors[event.anchor]
                characters, repeated = characters + size, repeated + end - start
                if repeated > MAX_ALIASED_VALUES or characters > MAX_FILE_BYTES:
                    raise InputError(
                        f"{self._location(event)}: aliases expand to more than {MAX_ALIASED_VALUES:,} values "
                        f"or {MAX_FILE_BYTES // MB} MB, which is the limit"
                    )
                events += events[start:end]
            elif isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = (len(events), len(events) + 1, len(event.value))
                characters += len(event.value)
                events.append(event)
            elif isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, len(events), characters))
                events.append(event)
                if len(opened) > MAX_DEPTH:
                    raise too_deep(self._location(event))
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, start, before = opened.pop()
                events.append(event)
                anchors[anchor] = (start, len(events), characters - before)
        return events

    def _value(self, event: Any, depth: int) -> Any:
        if event.tag and event.tag not in _TEXT_TAGS:
            raise InputError(
                f"{self._location(event)}: the tag {event.tag!r} is not supported. "
                "Put quotes around text that starts with !"
            )
        if isinstance(event, yaml.ScalarEvent):
            return self._scalar(event)
        if depth >= MAX_DEPTH:
            raise too_deep(self._location(event))
        container = self._list(depth + 1) if isinstance(event, yaml.SequenceStartEvent) else self._mapping(depth + 1)
        self.locations.put(container, None, self._location(event))
        return container

    def _scalar(self, event: Any) -> Any:
        if event.style or event.tag:
            return event.value
        # Text may hold such a space, but a line of its own that starts so was meant as a key or a list's item.
        start = event.start_mark
        if (odd := _ODD_SPACE.match(event.value)) and not self.text[start.index - start.column : start.index].strip():
            raise _odd_space(self._location(event), odd[1])
        value = scalar_value(event.value)
        if isinstance(value, str | None) and (cut := _CUT_REFERENCE.match(self.text, event.end_mark.index)):
            raise InputError(
                f"{self._location(event)}: YAML reads {cut[1]!r} as the start of a comment. "
                "Put quotes around the text, or a space after the # if it is a comment"
            )
        return value

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def _list(self, depth: int) -> list[Any]:
        items: list[Any] = []
        for event in self._members():
            self.locations.put(items, len(items), self._location(event, getattr(event, "value", None)))
            items.append(self._value(event, depth))
        return items

    def _refuse_blanks(self, wanted: Any) -> None:
        """As a condition of a check, a blank would ask for null."""
        for key, value in wanted.items() if isinstance(wanted, dict) else ():
            if value is None and (at := self.locations.get(wanted, key)) and not at.typed:
                raise InputError(
                    f"{at}: {key!r} has no value. Write `null`, or put quotes around one that starts with #"
                )

    def _refuse_layout_breaks(self, pattern: Any) -> None:
        """YAML keeps a line break, or puts a space for it, which the pattern would then ask for."""
        if re.match(r"\(\?[a-z]*x", pattern.value):
            return
        typed = self.text[pattern.start_mark.index : pattern.end_mark.index]
        if _LAYOUT_BREAK.search(typed.partition("\n")[2] if pattern.style in (">", "|") else typed):
            raise InputError(
                f"{self._location(pattern)}: each line's end would be a part of the pattern: write it on one line"
            )

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: list[Any] = []
        for key in self._members():
            if not isinstance(key, yaml.ScalarEvent):
                raise InputError(
                    f"{self._location(key)}: a key must be text. Put quotes around text that starts with {{"
                )
            if not key.style and (odd := _ODD_SPACE.match(key.value)):
                raise _odd_space(self._location(key), odd[1])
            if key.value in mapping:
                first = self.locations.get(mapping, key.value)
                raise InputError(
                    f"{self._location(key)}: duplicate key {key.value!r}, first on line {first and first.line}"
                )
            event = next(self.events)
            if key.end_mark and _NO_COLON.match(self.text, key.end_mark.index):
                if mapping:
                    raise InputError(
                        f"{self._location(key)}: a comma has made a key of {key.value!r}. "
                        "In YAML's {...}, put quotes around text that holds a comma"
                    )
                if ":" in key.value:
                    raise InputError(f"{self._location(key)}: put a space after the colon in {key.value!r}")
            value = self._value(event, depth)
            if key.value == "matches" and isinstance(value, str):
                self._refuse_layout_breaks(event)
            if key.value == "<<" and not key.style:
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(base, dict) for base in merged):
                    raise InputError(f"{self._location(key)}: `<<` merges only mappings")
            else:
                mapping[key.value] = value
                self.locations.put(mapping, key.value, self._location(key, getattr(event, "value", None)))
        for part in ("args", "result") if "tool" in mapping else ():
            self._refuse_blanks(mapping.get(part))
        for base in merged:
            for name in base:
                if name not in mapping:
                    mapping[name] = base[name]
                    self.locations.put(mapping, name, self.locations.get(base, name) or Location(self.path))
        return mapping


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML would leave `1e-5` bare, which our reader takes for a number, and would fold line breaks.
        bare = text.isprintable() and scalar_value(text) == text
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if bare else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def check_free(path: Path) -> None:
    """Refuses, before anything is paid for, a file that could not be written or would replace another."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"{path}: name a file that ends in .yaml")
    if path.exists():
        raise InputError(f"{path} exists already. Nothing was written: name another file.")
    if not (parent := next(folder for folder in path.absolute().parents if folder.exists())).is_dir():
        raise InputError(f"cannot write {path}: {parent} is not a folder")


def write_entries(path: Path, entries: Sequence[BaseModel], comment: str) -> None:
    """Writes scenarios or personas to a new file, for a person to review."""
    check_free(path)
    data = [entry.model_dump(mode="json", exclude_defaults=True, fallback=name_of) for entry in entries]
    text = yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)
    heading = "".join(filter(str.isprintable, shorten(comment, 300)))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {heading}\n" + text.replace("\n- name:", "\n\n- name:"), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
