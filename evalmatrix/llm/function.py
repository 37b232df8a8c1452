"""The transport for a model that is a Python function from messages to text."""

from collections.abc import Callable
from typing import Any

from evalmatrix.llm.errors import OVERLOADED_STATUSES, ModelError, causes, quota_is_spent, retry_after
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
        if any(isinstance(status, int) and status in OVERLOADED_STATUSES for status in statuses):
            if quota_is_spent(f"{cause} {getattr(cause, 'body', '')}"):
                return ModelError("fatal", f"the quota is spent ({describe(cause)})")
            headers = getattr(holders[1], "headers", None) or getattr(cause, "headers", None)
            return ModelError("overloaded", describe(cause), retry_after(headers))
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
