"""The marks by which a tool's result, a message or a response says that it failed."""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

from evalmatrix.messages.values import (
    as_data,
    as_flag,
    fields_in,
    filled,
    leaves,
    plain_key,
    structure_in,
    unwrapped,
    words_in_key,
)
from evalmatrix.text import parsed

Ending = Literal["complete", "cut_off", "filtered", "failed"]

# Every provider's finish reasons and statuses, in their plain spelling. Any other is a normal end.
_ENDINGS: dict[Ending, re.Pattern[str]] = {
    "cut_off": re.compile(
        r".*length|max.*(?:tokens|turns|steps|iterations)(?:reached)?|.*limit|.*exceeded|pauseturn|incomplete"
        r"|inprogress|queued|truncated|streaming|partial|generating"
    ),
    "filtered": re.compile(
        r"contentfilter.*|sensitive|refusal|guardrailintervened|.*safety|.*recitation|block.*|.*prohibitedcontent|spii"
    ),
    "failed": re.compile(
        r".*error.*|abort.*|fail.*|cancel.*|timed?out|expired|interrupted|malformed.*|unexpectedtoolcall"
        r"|toomanytoolcalls|insufficientsystemresource|ratelimited|clientdisconnect.*"
    ),
}
_THE_TURN = "stream|streaming|response|reply|answer|output|generation|turn|run"
# What a plain key may say of a turn. The first that fits counts.
_SIGNS = {
    "error": r"(?!no|tool|on|handle|ignore|max|expected|user|customer|(stop|fail|retry|continue|raise)on)"
    r"(.*(error|exception|failure)s?(message|msg|text|code|type|details?|reason|description|info)?)"
    r"|err(msg|code|ored)?|traceback|failed",
    "reason": r".*(finish|stop|done|end|incomplete)(reasons?|details|type)",
    "status": r"(response|message|reply|run|turn|request|llm|http|generation|completion)?(status|statuscode)"
    r"|(response|http)code",
    "state": r"state|outcome",
    "success": r"(is)?success(ful)?|succeeded|ok",
    "cut": rf"(is|was)?({_THE_TURN})?(is|was)?"
    r"(unfinished|truncated|incomplete|interrupted|aborted|timed?out|partial|cutoff|stoppedearly)"
    rf"|({_THE_TURN})(is|was)?cancell?ed",
    "cancelled": r"(is|was)?cancell?ed",
    "ended": rf"(is)?({_THE_TURN})(is)?(done|completed?|finished)",
    "whole": r"done|(is)?(complete|completed|finished)",
    "kind": r"(event|message|sub)?type|event|kind|(log)?level|severity",
}
# Only a response's own metadata has its status. Any other may give that of a ticket.
_SIGNS_WITHIN = {
    "responsemetadata": ("error", "reason", "status"),
    **dict.fromkeys(
        ("metadata", "meta", "extra", "debug", "additionalkwargs", "generationinfo"),
        ("error", "reason", "cut", "ended"),
    ),
    **dict.fromkeys(("usage", "llm", "details"), ("reason",)),
}
_ERROR_KEYS = frozenset(
    ("error", "errors", "errormessage", "errortext", "errorcode", "iserror", "exception", "err", "errormsg", "errmsg")
) | {"errcode", "errortype", "haserror", "traceback", "failed", "failure", "parseerror"}
# Not `payment failed` or `order cancelled`, which may be what the conversation is about.
_FAILURE_KIND = re.compile(
    r"(?!.*tool)(?:(?:.* )?(?:error|exception)"
    r"|(?!.*(?:payment|order|booking|refund|subscription|delivery|transaction|appointment|reservation|login))"
    r"(?:.* )?(?:fail(?:ed|ure)|abort(?:ed)?|cancell?ed|timed? ?out|interrupt(?:ed)?))(?: .*)?"
)
_DONE_COUNTS = ("sent", "delivered", "succeeded", "successful", "updated")  # beside a count of failures
_SUCCESS_KEYS = frozenset(("success", "successful", "succeeded", "issuccess", "ok"))
_STATUS_KEYS = frozenset(("status", "state", "outcome", "result"))
_CODE_KEYS = frozenset(("status", "statuscode", "httpstatus", "httpstatuscode", "httpcode", "responsestatus"))
# Not `cancelled` or `declined`, which a tool that worked may report of an order.
_FAILED_STATUSES = frozenset(
    ("error", "errored", "failed", "failure", "fail", "outputerror", "outputdenied", "outcomefailed")
) | {"outcomedeadlineexceeded", "timeout", "timedout", "unsuccessful"}
_NO_ERROR = re.compile(
    r"0*|false|none|null|nil|ok|success(ful)?|no[ _]?errors?( occurred)?\.?|n/a|-|\[\]|\{\}|error_none|nan|\\N|f",
    re.IGNORECASE,
)
_WRAPPERS = ("result", "response", "output", "json", "structuredContent", "structured_content")
_ERROR_TEXT = re.compile(
    r"""[\W_]{0,12}(?:
        (?i:error)(?![\w-])(?!\s+(?i:count|rate|log|report|budget|free)s?\b)(?!\W+(?i:none|null|false|0)\W*\Z)
      | (?:\w+\.)*\w+(?:Error|Exception)\s*[:(]
      | (?i:(?:tool|mcp|http|api)\ error\b | tool_use_error | an\ error\ (?:has\ )?occurred | failed\ to\b(?![^.\n]*\?))
      | (?i:(?:exception|failed|failure)\s*[:.!]?\Z | (?:exception|failed|failure):(?!\s*0\b))
      | Traceback\ \(most
      | (?i:tool(?:\ \S+){1,2}\ (?:failed|timed\ out)\b | exception\ occurred | (?:permission|access)\ denied\b)
      | [1-9]\d*\ validation\ errors?\ for\b
      | HTTP\ [45]\d\d\b
      | [45]\d\d:?\ (?:Bad\ (?:Request|Gateway)|Unauthorized|Forbidden|Not\ Found
          |(?:Client|(?:Internal\ )?Server)\ Error|Service\ Unavailable|Too\ Many\ Requests)
    )""",
    re.VERBOSE,
)
# What a wrapper returns in place of a reply: a caught exception, or a value printed by mistake.
_NO_REPLY = re.compile(
    r"""[\s\u200b\ufeff]*(?:
        (?:None|null|NULL|nan|NaN|\\N|undefined|\[object\ Object\])\s*\Z
      | \{"(?:\w+":\ ?""|\w*(?i:answer|reply|response|message|text|output|content|result)":\ ?null)\}\s*\Z
      | <[\w.]+\ object\ .*at\ 0x
      | \W{0,4}(?i:error(?:\ code)?:\ |(?:sorry\W+)?(?:an\ error\ occurred|something\ went\ wrong)) | \[ERROR\]
      | (?:\w+\.)*\w+(?:Error|Exception)[:(] | Traceback\ \(most | \{\s*["']error["']:\s*["'{]
      | (?i:<!doctype\ html)
    )""",
    re.VERBOSE,
)
_RECEIPT = re.compile(
    r"(?i)(?:the |chat )?(?:request|response|message|reply|query|operation|stream) .*"
    r"(?:success|complete|processed|sent|finished|ended)\w*\W*"
)
# What a framework writes when it gives up on a turn, and what a tracing tool or a spreadsheet leaves of lost words.
_NOTICE = re.compile(
    r"""\s*(?:
        Agent\ stopped\ due\ to\  | Sorry,\ need\ more\ steps\ to\ process
      | Model\ call\ (?:failed\ after|limits\ exceeded) | (?:\S+\ t|T)ool\ call\ limit\ reached:
      | (?:REDACTED|\#(?:NAME\?|VALUE!|REF!|ERROR!|N/A)|redacted-by-\w+|(?s:.*)\[truncated\])\s*\Z
      | (?i:(?:__|[<\[])(?:redacted|masked|(?:fully\ masked|truncated)\b[^<>\[\]]*|(?:async_)?generator)
          (?:__|[>\]]))\s*\Z
    )""",
    re.VERBOSE,
)


def is_error_text(text: str) -> bool:
    """Such as the last piece of a stream, where a wrapper has caught an exception."""
    is_more_than_a_token = " " in text.strip() or text.strip() == "[ERROR]"
    return (
        is_more_than_a_token and _NO_REPLY.match(text) is not None and not text.lstrip().lower().startswith(("so", "<"))
    )


def is_receipt(text: str) -> bool:
    """What a service says of the request, beside or in place of the agent's words."""
    return _RECEIPT.fullmatch(text[:200]) is not None


def is_notice(text: str) -> bool:
    return _NOTICE.match(text) is not None


def is_no_reply(text: str) -> bool:
    has_meaning = any(unicodedata.category(character)[0] in "LNS" for character in text)  # letter, number, symbol
    return not has_meaning or _NO_REPLY.match(text) is not None or is_notice(text)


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
    if "__interrupt__" in item and "interrupt" in keys:
        return "it waits at an interrupt"
    # Elsewhere than on a message or beside Ollama's, `done` and `cancelled` may be about the order.
    is_message = "role" in keys or (isinstance(held := keys.get("message"), Mapping) and "role" in held)
    causes = (
        _cause(sign, key, value)
        for key, value in keys.items()
        if (sign := _sign_of(key)) and (is_message or sign not in ("whole", "cancelled"))
    )
    if cause := next(filter(None, causes), None):
        return cause
    for holder, signs in _SIGNS_WITHIN.items():
        inner = structure_in(keys.get(holder))  # a table's cell holds it as text
        for key, value in filled(inner).items() if isinstance(inner, Mapping) else ():
            if (sign := _sign_of(key)) in signs and (cause := _cause(sign, key, value)):
                return cause
    return None


def is_marked_cancelled(item: Mapping[str, Any]) -> bool:
    return any(_sign_of(plain_key(key)) == "cancelled" and as_flag(value) for key, value in item.items())


@lru_cache(maxsize=4096)
def _sign_of(key: str) -> str | None:
    return next((sign for sign, keys in _SIGNS.items() if re.fullmatch(keys, key[:60])), None)


def _cause(sign: str | None, key: str, value: Any) -> Any:
    match sign:
        case "error" if is_set(value) and (key in _ERROR_KEYS or not isinstance(value, int | float) or value is True):
            return key if value is True else value.get("message") or value if isinstance(value, Mapping) else value
        case "reason" | "status":
            reasons = (
                [getattr(leaf, "value", leaf) for _, leaf in leaves(value)]
                if sign == "reason"
                else [getattr(value, "value", value)]
            )
            is_code = sign == "status" and re.fullmatch(r"[45]\d\d(\.0)?", f"{value}")
            return f"status {value}" if is_code else next((r for r in reasons if ending_of(r) != "complete"), None)
        case "state" if isinstance(value, str) and plain_key(value[:40]) in _FAILED_STATUSES:
            return value
        case "success" if as_flag(value) is False:
            return "it is marked as failed"
        case "cut" | "cancelled" | "ended" | "whole" if as_flag(value) is (sign in ("cut", "cancelled")):
            return "incomplete"
        case "kind" if is_failure_kind(value):
            return value
    return None


def is_failure_kind(kind: Any) -> bool:
    """Whether the type of an event or a message says that the turn failed. A tool's failure is not the turn's."""
    return isinstance(kind, str) and _FAILURE_KIND.fullmatch(" ".join(words_in_key(kind[:60]))) is not None


def error_in(item: Mapping[str, Any]) -> Any:
    """What an item's own keys say went wrong, or None. `"error": null` and `"errors": []` say nothing."""
    for key, value in item.items():
        key = plain_key(key).removeprefix("tool").removeprefix("call")
        if (
            key in _ERROR_KEYS
            and is_set(value)
            and not (key.endswith(("code", "message", "msg", "type")) and _is_record(item))
        ):
            if key == "failed" and type(value) is int and ("passed" in item or any(map(item.get, _DONE_COUNTS))):
                continue
            return value
        if key in _SUCCESS_KEYS and as_flag(value) is False:
            return True
        if key in _STATUS_KEYS and isinstance(value, str) and len(value) < 40 and plain_key(value) in _FAILED_STATUSES:
            return True
        if key in _CODE_KEYS and isinstance(value, int | str) and re.fullmatch(r"[45]\d\d", f"{value}"):
            return True
    return None


def _is_record(item: Mapping[str, Any]) -> bool:
    """Of something that was made or found, such as a ticket, whose kind or code of error may be its subject."""
    has_id = any(key == "id" or plain_key(key) in ("ticketid", "caseid", "issueid") for key in item)
    return (has_id and "role" not in item and not item.keys() & {"name", "tool"}) or any(
        item.get(key) is True for key in _SUCCESS_KEYS
    )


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
    if error_in(content) is not None or (
        re.search(r"(^|_)error$", str(content.get("type"))) and not _is_record(content)
    ):
        return True
    if content.get("type") == "text":
        return shows_failure(content.get("text"))
    inner = content.get("content")  # MCP's list of parts
    return (isinstance(inner, list) and shows_failure(inner)) or any(
        shows_failure(content[key]) for key in _WRAPPERS if key in content
    )


def _is_part(part: Any) -> bool:
    return isinstance(part, Mapping) and (part.get("type") in ("text", "input_text") or len(part) == 1)


def is_set(value: Any) -> bool:
    """Whether the value of a key such as `error` says that there was one."""
    if isinstance(value, Mapping):
        return any(map(is_set, value.values()))
    return not _NO_ERROR.fullmatch(value.strip()) if isinstance(value, str) else bool(value) and value != 200
