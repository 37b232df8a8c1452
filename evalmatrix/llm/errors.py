"""What can go wrong in a model call, sorted by what to do about it."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Literal

from evalmatrix.errors import EvalmatrixError
from evalmatrix.secrets import scrub
from evalmatrix.text import parsed, shorten, storable

Kind = Literal["overloaded", "transient", "unreachable", "timeout", "context", "filtered", "rejected", "fatal"]
OVERLOADED_STATUSES = (429, 503, 529)
_MOST_CAUSES = 10  # a chain can be a loop

_SPENT = re.compile(
    r"insufficient_quota|credit balance is too low|billing_hard_limit|budget has been exceeded"
    r"|reached your specified (workspace )?api usage limits|PerDayPer(Project|User)|enforced_spend_limit_reached"
    r"|credits are depleted|billing_not_active|(tokens|requests) per day|free-models-per-day",
    re.IGNORECASE,
)
# Throttles that borrow the status or the code of a spent quota: OpenRouter's and DashScope's.
_THROTTLED = re.compile(r"in_flight_budget_exhausted|error-code#token-limit", re.IGNORECASE)
# A local server's slots share one context, and all of them fail when it fills. A prompt too long by itself is a 400.
_SHARED_CONTEXT = re.compile(r"context size has been exceeded", re.IGNORECASE)
_OVERLOADED = re.compile(r"overloaded_error|model is overloaded", re.IGNORECASE)
_RETRY_DELAY = re.compile(r"""retryDelay\W+(\d{1,6}(?:\.\d+)?)s""")  # Gemini's, in the body
_CONTEXT = re.compile(
    r"context[ _]?(length|window|size)|prompt is too long|maximum context|too many (input )?tokens"
    r"|input (is )?too long|exceeds the maximum number of tokens",
    re.IGNORECASE,
)
_FILTERED = re.compile(
    r"content[ _]?(filter|policy|management)|invalid_prompt|safety system|requires moderation", re.IGNORECASE
)
_BAD_SETUP = re.compile(r"model_not_found|invalid model|api key not valid|api_key_invalid", re.IGNORECASE)


class ModelError(Exception):
    """One call failed."""

    def __init__(self, kind: Kind, message: str, retry_after: float | None = None, status: int | None = None) -> None:
        super().__init__(shorten(storable(scrub(message)), 500))
        self.kind, self.retry_after = kind, retry_after
        self.status = status  # of the response, if there was one


class ServiceError(ModelError):
    """An HTTP agent's own failure: it was unreachable, overloaded, or (transient) gave a 5xx or dropped the line."""

    @property
    def did_nothing(self) -> bool:
        """Whether the request was turned away before the agent could act on it."""
        return self.kind == "unreachable" or self.status == 429


class ForbiddenError(ModelError):
    """HTTP 403: a key without the right, or a firewall that objects to the words of one request."""


class FatalError(EvalmatrixError):
    """Every further call would fail too, so the run stops."""


def causes(error: BaseException, *, implicit: bool = False) -> Iterator[BaseException]:
    """The error, then each that it was raised from. `implicit` also follows errors that were only being handled."""
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None:
            return
        yield cause
        cause = cause.__cause__ or (cause.__context__ if implicit else None)


def quota_is_spent(text: str) -> bool:
    return _SPENT.search(text) is not None and not _THROTTLED.search(text)


def is_overload(status: int, text: str) -> bool:
    """Whether waiting, or fewer calls at once, will cure it. Ask `quota_is_spent` first."""
    return status in OVERLOADED_STATUSES or _says_overload(status, text)


def _says_overload(status: int, text: str) -> bool:
    return bool(_THROTTLED.search(text) or _SHARED_CONTEXT.search(text) or (status >= 500 and _OVERLOADED.search(text)))


def classify(status: int, body: str, headers: Mapping[str, str] | None = None) -> ModelError:
    """Sorts a provider's error response."""
    error = _sorted(status, scrub(body)[:20_000], retry_after(headers, body))
    error.status = status
    return error


def _sorted(status: int, body: str, wait: float | None) -> ModelError:
    detail = f"HTTP {status}: {_message(body)}"
    if _says_overload(status, body):
        return ModelError("overloaded", detail, wait)
    if status == 402 or quota_is_spent(body):
        return ModelError("fatal", f"the quota is spent ({detail})")
    # Bedrock's rate limit reads "Too many tokens". OpenAI's "Request too large" is a 429 that no waiting cures.
    if status == 413 or "request too large" in body.lower() or (status not in (401, 429) and _CONTEXT.search(body)):
        return ModelError("context", f"the conversation exceeds the model's context ({detail})")
    if status in OVERLOADED_STATUSES:
        return ModelError("overloaded", detail, wait)
    if status < 500 and _FILTERED.search(body):
        return ModelError("filtered", f"a content filter blocked the call ({detail})")
    if status in (401, 403):
        return (ForbiddenError if status == 403 else ModelError)("fatal", f"the API key was refused ({detail})")
    if status == 404 or (status == 400 and _BAD_SETUP.search(body)):
        return ModelError("fatal", f"the model, its address or its key is wrong ({detail})")
    if 300 <= status < 400:
        return ModelError("fatal", f"the address redirects (HTTP {status}): name the final one")
    return ModelError("transient" if status >= 500 or status in (408, 409) else "rejected", detail, wait)


def retry_after(headers: Mapping[str, str] | None, body: str = "") -> float | None:
    """The seconds that a response asks us to wait."""
    named = {str(name).lower(): str(value) for name, value in (headers or {}).items()}
    try:
        if "retry-after-ms" in named:
            seconds = float(named["retry-after-ms"]) / 1000
        elif ":" in named["retry-after"]:
            seconds = parsedate_to_datetime(named["retry-after"]).timestamp() - time.time()
        else:
            seconds = float(named["retry-after"])
    except (KeyError, ValueError, OverflowError):
        delay = _RETRY_DELAY.search(body)
        return float(delay[1]) if delay else None
    return max(seconds, 0) if math.isfinite(seconds) else None


def _message(body: str) -> str:
    data = parsed(body)
    data = data[0] if isinstance(data, list) and data else data  # Gemini's OpenAI endpoint sends a list
    error = data.get("error", data) if isinstance(data, dict) else body
    return str(error.get("message") or body) if isinstance(error, dict) else str(error)
