"""A brief with placeholders for what `redact` removes. It can be reworded and stored, and then filled in again."""

import re
from collections.abc import Callable
from difflib import SequenceMatcher

from evalmatrix.records import Brief

_TOKEN = re.compile(r"\w+|\W")
_PLACEHOLDER = re.compile(r"\[?(HIDDEN-\d+)\]?")


class Masked:
    def __init__(self, brief: Brief, redact: Callable[[str], str]) -> None:
        self._hidden: dict[str, str] = {}
        self.brief = Brief(goal=self._mask(brief["goal"], redact), context=self._mask(brief["context"], redact))

    def fill(self, brief: Brief) -> Brief:
        def filled(text: str) -> str:
            return _PLACEHOLDER.sub(lambda match: self._hidden.get(match[1], match[0]), text)

        return Brief(goal=filled(brief["goal"]), context=filled(brief["context"]))

    def _mask(self, text: str, redact: Callable[[str], str]) -> str:
        if (clean := redact(text)) == text:
            return text
        tokens, parts = _TOKEN.findall(text), []
        for change, start, end, *_ in SequenceMatcher(None, tokens, _TOKEN.findall(clean)).get_opcodes():
            part = "".join(tokens[start:end])
            if part and change != "equal":
                self._hidden[name := f"HIDDEN-{len(self._hidden) + 1}"] = part
                part = f"[{name}]"
            parts.append(part)
        return "".join(parts)
