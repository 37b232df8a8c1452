"""The transport for a model that is a Python function from messages to text."""

from collections.abc import Callable
from typing import Any

from evalmatrix.llm.errors import OVERLOADED_STATUSES, ModelError, causes, is_overload, quota_is_spent, retry_after
from evalmatrix.llm.reply import Reply
from evalmatrix.spec.model import Model
from evalmatrix.text import as_text
from evalmatrix.usercode.calls import Caller, DeadlineError
from evalmatrix.usercode.imports import describe


def load_error(error: BaseException) -> ModelError | None:
    """What it means for the run if users' code failed because a service that it calls is overloaded or unpaid."""
    for cause in causes(error):  # frameworks wrap their client's errors
        holders = (cause, getattr(cause, "response", None))
        statuses = [getattr(holder, name, None) for holder in holders for name in ("status_code", "status", "code")]
        headers = getattr(holders[1], "headers", None) or getattr(cause, "headers", None)
        statuses.append(getattr(cause, "litellm_provider_origin_status", None))
        headers = getattr(cause, "litellm_response_headers", None) or headers
        if isinstance(holders[1], dict) and isinstance(botocores := holders[1].get("ResponseMetadata"), dict):
            statuses.append(botocores.get("HTTPStatusCode"))
            headers = botocores.get("HTTPHeaders")
        numbers = [status for status in statuses if isinstance(status, int) and 400 <= status < 600]
        if not numbers:
            continue
        text = f"{cause} {getattr(cause, 'body', '')}"
        status = next((status for status in numbers if status in OVERLOADED_STATUSES), numbers[0])
        if status in (400, 402, *OVERLOADED_STATUSES) and quota_is_spent(text):
            return ModelError("fatal", f"the quota is spent ({describe(cause)})", status=status)
        if is_overload(status, text):
            return ModelError("overloaded", describe(cause), retry_after(headers, text), status)
    return None


class FunctionTransport:
    def __init__(self, model: Model, function: Callable[..., Any]) -> None:
        self.endpoint = model.name
        self._function, self._timeout = function, model.timeout

    async def send(self, request: dict[str, Any]) -> Reply:
        caller = Caller(self._timeout)
        try:
            answer = await caller.call(self._function, request["messages"])
        except DeadlineError as error:
            raise ModelError("timeout", str(error)) from None
        except Exception as error:
            raise load_error(error) or ModelError("rejected", describe(error)) from error
        finally:
            caller.close()
        return Reply("" if answer is None else as_text(answer))

    async def close(self) -> None:
        """There is nothing to release."""
