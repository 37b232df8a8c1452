"""The marks by which a tool's result, a message or a response says that it failed."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any, Literal

from evalmatrix.messages.values import as_data, fields_in, filled, plain_key, structure_in, unwrapped
from evalmatrix.text import parsed

Ending = Literal["complete", "cut_off", "filtered", "failed"]

# Every provider's finish reasons and statuses, in their plain spelling. Any other is a normal end.
_ENDINGS: dict[Ending, re.Pattern[str]] = {
    "cut_off": re.compile(r".*length|max.*tokens|.*limit|.*exceeded|pauseturn|incomplete|inprogress|queued|truncated"),
    "filtered": re.compile(
        r"contentfilter.*|sensitive|refusal|guardrailintervened|.*safety|.*recitation|block.*|.*prohibitedcontent|spii"
    ),
    "failed": re.compile(
        r".*error.*|abort.*|fail.*|cancel.*|timed?out|expired|interrupted|malformed.*|unexpectedtoolcall"
        r"|toomanytoolcalls|insufficientsystemresource"
    ),
}
_REASON_KEYS = ("finishreason", "stopreason", "donereason", "nativefinishreason", "status")
_TURN_ERROR_KEYS = ("error", "errors", "errormessage", "errortext", "errorcode", "iserror", "exception")
_ERROR_KEYS = frozenset(
    (*_TURN_ERROR_KEYS, "err", "errormsg", "errmsg", "errcode", "errortype", "haserror", "traceback", "failed")
) | {"failure", "parseerror", "toolerror"}
_SUCCESS_KEYS = frozenset(("success", "successful", "succeeded", "issuccess", "ok"))
_STATUS_KEYS = frozenset(("status", "state", "outcome", "result"))
_CODE_KEYS = frozenset(("status", "statuscode", "httpstatus", "httpstatuscode"))
# Not `cancelled` or `declined`, which a tool that worked may report of an order.
_FAILED_STATUSES = frozenset(
    ("error", "errored", "failed", "failure", "fail", "outputerror", "outputdenied", "outcomefailed")
) | {"outcomedeadlineexceeded", "timeout", "timedout", "unsuccessful"}
_NO_ERROR = frozenset(("", "false", "0", "none", "null", "nil", "ok", "success", "noerror", "n/a"))
_WRAPPERS = ("result", "response", "output", "json", "structuredContent", "structured_content")
_ERROR_TEXT = re.compile(
    r"""[\W_]{0,12}(?:
        (?i:error)(?![\w-])(?!\s+(?i:count|rate|log|report|budget|free)s?\b)(?!\W+(?i:none|null|false|0)\W*\Z)
      | (?:\w+\.)*\w+(?:Error|Exception)\s*[:(]
      | (?i:(?:tool|mcp|http|api)\ error\b | tool_use_error | an\ error\ (?:has\ )?occurred | failed\ to\b)
      | (?i:(?:exception|failed|failure)\s*[:.!]?\Z | (?:exception|failed|failure):(?!\s*0\b))
      | Traceback\ \(most
      | (?i:tool(?:\ \S+){1,2}\ failed\b | exception\ occurred | (?:permission|access)\ denied\b)
      | [1-9]\d*\ validation\ errors?\ for\b
      | HTTP\ [45]\d\d\b
      | [45]\d\d:?\ (?:Bad\ (?:Request|Gateway)|Unauthorized|Forbidden|Not\ Found
          |(?:Client|(?:Internal\ )?Server)\ Error|Service\ Unavailable|Too\ Many\ Requests)
    )""",
    re.VERBOSE,
)
# What a wrapper returns in place of a reply: a caught exception, a value printed by mistake, or a framework's notice.
_NO_REPLY = re.compile(
    r"""[\s\u200b\ufeff]*(?:
        (?:None|null|undefined|\[object\ Object\])\s*\Z | <[\w.]+\ object\ .*at\ 0x
      | Error(?:\ code)?:\  | (?:\w+\.)*\w+(?:Error|Exception)[:(] | Traceback\ \(most | \{\s*["']error["']:\s*["'{]
      | (?i:<!doctype\ html) | Agent\ stopped\ due\ to\  | Sorry,\ need\ more\ steps\ to\ process
    )""",
    re.VERBOSE,
)


def is_no_reply(text: str) -> bool:
    has_meaning = any(unicodedata.category(character)[0] in "LNS" for character in text)  # letter, number, symbol
    return not has_meaning or _NO_REPLY.match(text) is not None


def ending_of(reason: Any) -> Ending:
    """What a finish reason means, whichever provider gave it."""
    reason = getattr(reason, "value", reason)  # of an SDK's enum
    if not isinstance(reason, str):
        return "complete"
    if reason in ("OTHER", "LANGUAGE"):  # Gemini's. The Vercel AI SDK's `other` is any reason that it does not know
        return "failed"
    plain = plain_key(reason[:60])
    return next((ending for ending, words in _ENDINGS.items() if words.fullmatch(plain)), "complete")


def why_broken(item: Mapping[str, Any]) -> Any:
    """The error or the finish reason by which an agent's message, a response or a record did not end normally."""
    keys = filled(item)
    for key in _TURN_ERROR_KEYS:
        if _is_set(error := keys.get(key)):
            return "error" if error is True else error.get("message") or error if isinstance(error, Mapping) else error
    # Elsewhere than on a message or beside Ollama's, `done` may be about the whole conversation.
    is_message = "role" in keys or (isinstance(held := keys.get("message"), Mapping) and "role" in held)
    if keys.get("unfinished") is True or (is_message and keys.get("done") is False):
        return "incomplete"
    for key in _REASON_KEYS:
        if ending_of(keys.get(key)) != "complete":
            return getattr(keys[key], "value", keys[key])
    inner = (keys.get(key) for key in ("responsemetadata", "metadata", "generationinfo"))
    reasons = (filled(found).get(key) for found in inner if isinstance(found, Mapping) for key in _REASON_KEYS[:3])
    if isinstance(details := keys.get("responsemetadata"), Mapping) and details.get("status") == "incomplete":
        return "incomplete"
    return next((reason for reason in reasons if ending_of(reason) != "complete"), None)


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
        if key in _CODE_KEYS and isinstance(value, int | str) and re.fullmatch(r"[45]\d\d", f"{value}"):
            return True
    return None


def has_failed(item: Mapping[str, Any], content: Any) -> bool:
    """Whether a result is marked as a failure, by the item that holds it or in its content."""
    return error_in(item) is not None or shows_failure(content)


def shows_failure(content: Any) -> bool:
    """Only the top of a result counts: an error further down, as in a list of jobs, is what the tool found."""
    content = structure_in(as_data(content))
    if isinstance(content, str):
        text = content.strip()
        if text.startswith('"') and (value := parsed(text)) is not text:
            return shows_failure(value)
        if _ERROR_TEXT.match(text[:200]):
            return True
        return not isinstance(value := fields_in(unwrapped(text)), str) and shows_failure(value)
    if isinstance(content, list):
        if len(content) == 1 and isinstance(content[0], Mapping) and list(content[0]) == ["error"]:
            return shows_failure(content[0])
        return any(shows_failure(part.get("text") or part.get("json")) for part in content if _is_part(part))
    if not isinstance(content, Mapping):
        return False
    if error_in(content) is not None or re.search(r"(^|_)error$", str(content.get("type"))):
        return True
    if content.get("type") == "text":
        return shows_failure(content.get("text"))
    inner = content.get("content")  # MCP's list of parts
    return (isinstance(inner, list) and shows_failure(inner)) or any(
        shows_failure(content[key]) for key in _WRAPPERS if key in content
    )


def _is_part(part: Any) -> bool:
    return isinstance(part, Mapping) and (part.get("type") in ("text", "input_text") or len(part) == 1)


def _is_set(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_is_set, value.values()))
    return value.strip().lower().lstrip("0") not in _NO_ERROR if isinstance(value, str) else bool(value)
