"""The marks by which a tool's result, a message or a response says that it failed."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from evalmatrix.text import parsed

_ERROR_KEYS = frozenset(
    ("error", "errors", "err", "errormessage", "errormsg", "errmsg", "errortext", "errorcode", "errcode", "errortype")
) | {"iserror", "haserror", "exception", "traceback", "failed", "failure", "parseerror"}
_SUCCESS_KEYS = frozenset(("success", "successful", "succeeded", "issuccess", "ok"))
_STATUS_KEYS = frozenset(("status", "state", "outcome", "result"))
_CODE_KEYS = frozenset(("status", "statuscode", "httpstatus", "httpstatuscode"))
# Not `cancelled` or `declined`, which a tool that worked may report of an order.
_FAILED_STATUSES = frozenset(
    ("error", "errored", "failed", "failure", "fail", "outputerror", "outputdenied", "outcomefailed")
) | {"outcomedeadlineexceeded", "timeout", "timedout"}
_NO_ERROR = frozenset(("", "false", "no", "n", "0", "none", "null", "nil", "ok", "success", "noerror", "n/a"))
_WRAPPERS = ("result", "response", "output", "json", "structuredContent", "structured_content")
_ERROR_TEXT = re.compile(
    r"""[\W_]{0,12}(?:
        (?i:error)(?![\w-])(?!\s+(?i:count|rate|log|report|budget|free)s?\b)(?!\W+(?i:none|null|false|0)\W*\Z)
      | (?:\w+\.)*\w*(?:Error|Exception)\s*[:(]
      | (?i:(?:tool|mcp|http|api)\ error\b | tool_use_error | an\ error\ (?:has\ )?occurred | failed\ to\b)
      | (?i:(?:exception|failed|failure)\s*[:.!]?\Z | (?:exception|failed|failure):(?!\s*0\b))
      | Traceback\ \(most
    )""",
    re.VERBOSE,
)
_LONGEST_LITERAL = 20_000


@lru_cache(maxsize=4096)
def plain_key(key: Any) -> str:
    """One spelling of `tool_calls`, `toolCalls` and `Tool calls`."""
    return re.sub(r"[\s_-]", "", str(key)).lower()


def error_in(item: Mapping[str, Any]) -> Any:
    """What an item's own keys say went wrong, or None. `"error": null` and `"errors": []` say nothing."""
    for key, value in item.items():
        key = plain_key(key)
        if key in _ERROR_KEYS and _is_set(value):
            return value
        if key in _SUCCESS_KEYS and (value is False or value in (0, "false", "False", "FALSE")):
            return True
        if key in _STATUS_KEYS and isinstance(value, str) and len(value) < 40 and plain_key(value) in _FAILED_STATUSES:
            return True
        if key in _CODE_KEYS and isinstance(value, int) and 400 <= value < 600:
            return True
    return None


def has_failed(item: Mapping[str, Any], content: Any) -> bool:
    """Whether a result is marked as a failure, by the item that holds it or in its content."""
    return error_in(item) is not None or shows_failure(content)


def shows_failure(content: Any) -> bool:
    """Only the top of a result counts: an error further down, as in a list of jobs, is what the tool found."""
    if isinstance(content, str):
        text = content.strip()
        if text.startswith(("{", "[", '"')) and (value := _value_of(text)) is not text:
            return shows_failure(value)
        return _ERROR_TEXT.match(text[:200]) is not None
    if isinstance(content, list):
        return any(shows_failure(part.get("text") or part.get("json")) for part in content if _is_part(part))
    if not isinstance(content, Mapping):
        return False
    if error_in(content) is not None or re.search(r"(^|_)error$", str(content.get("type"))):
        return True
    inner = content.get("content")  # MCP's list of parts
    return (isinstance(inner, list) and shows_failure(inner)) or any(
        shows_failure(content[key]) for key in _WRAPPERS if key in content
    )


def _is_part(part: Any) -> bool:
    return isinstance(part, Mapping) and (part.get("type") in ("text", "input_text") or len(part) == 1)


def _is_set(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_is_set, value.values()))
    return value.strip().lower() not in _NO_ERROR if isinstance(value, str) else bool(value)


def _value_of(text: str) -> Any:
    """JSON, or what `str` makes of a dict, as many agents pass a result on."""
    value = parsed(text)
    if value is text and text.startswith("{'") and len(text) < _LONGEST_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text)
    return value
