"""What spans of no particular type hold that may be the agent's words or the name of a tool that it ran.

Most of what they hold is neither, but documents, prompts and lists of tools, which must raise no doubt.
"""

import re
from collections.abc import Iterator
from typing import Any

from evalmatrix.files.traces.content import read_output
from evalmatrix.files.traces.spans import Span, list_in, mapping_in
from evalmatrix.files.traces.threads import is_prose
from evalmatrix.messages.calls import read_fragment
from evalmatrix.messages.leftovers import leftovers_in
from evalmatrix.messages.unread import is_definition
from evalmatrix.messages.values import words_in_key

# These are matched against the words of a span's name.
_SENDS = re.compile(r"\b(send|say|speak|reply|respond|notify|emit|publish|deliver|post message)\b")
_PREPARES = re.compile(r"retriev|search|rank|embed|prompt|template|doc|context|chunk|memory|history|tool|pars")
_DISPATCHES = re.compile(r"\b(tool|function|action|dispatch\w*|exec\w*|invoke|call|run)\b")


def unread_texts(spans: list[Span], runs: list[Span]) -> list[str]:
    """Of one trace."""
    inner = [span for span in spans if span.input and span not in runs]
    leaves = [span for span in inner if all(each.kind == "other" for each in span.walk())]
    # With no reply in an output, any span may have sent it.
    is_open = bool(leaves) and not any(is_prose(read_output(run.output).reply) for run in runs)
    held: list[Any] = [name for span in inner if span.kind in ("tool", "other") for name in _dispatched(span)]
    for span in leaves:
        name = _words(span)
        if not _PREPARES.search(name):
            held += [span.input, span.output] if _SENDS.search(name) else [span.input] * is_open
    return list(leftovers_in(held))


def _dispatched(span: Span) -> Iterator[str]:
    """The tools that a span such as `call_tool` was told to run."""
    given = mapping_in(span.input)
    if (positional := list_in(given.get("args")) or list_in(span.input)) and _DISPATCHES.search(_words(span)):
        yield from (item for item in positional if isinstance(item, str) and re.fullmatch(r"[\w.-]+", item))
    for item in map(mapping_in, (given, given.get("kwargs"), *positional)):
        call = read_fragment(item)
        if isinstance(call.name, str) and call.arguments is not None and not is_definition(item):
            yield call.name


def _words(span: Span) -> str:
    return " ".join(words_in_key(span.name[:100]))
