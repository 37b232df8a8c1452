"""Parts of a request that some providers demand and others refuse. What one has refused is not sent to it again."""

import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any

from evalmatrix.llm.errors import ModelError
from evalmatrix.llm.reply import Reply

log = logging.getLogger(__name__)
Request = dict[str, Any]
_REFUSED = re.compile(
    r"unsupported|(not|n't) (be )?(support|allowed|permitted)|extra_forbidden|unknown (field|param)|unrecognized"
    r"|deprecated|only (be set to )?1\b",
    re.IGNORECASE,
)
_FIELDS = ("temperature", "reasoning_content", "reasoning")


class Concessions:
    """A reasoning model takes no temperature. Cerebras and Groq take `reasoning`, and not `reasoning_content`."""

    def __init__(self, model: str, refused: tuple[str, ...] = ()) -> None:
        self._model, self._refused = model, set(refused)

    async def send(self, send: Callable[[Request], Awaitable[Reply]], request: Request) -> Reply:
        while True:
            fitted = self._fitted(request)
            try:
                return await send(fitted)
            except ModelError as error:
                field = _refused_field(error, fitted)
                if field is None:
                    raise
            if field == "temperature" and field not in self._refused:
                log.warning("Model %s does not take this `temperature`, so it runs with its default.", self._model)
            self._refused.add(field)

    def _fitted(self, request: Request) -> Request:
        if not self._refused:
            return request
        messages = [
            self._kept({"reasoning": item["reasoning_content"]} | item if self._renames(item) else item)
            for item in request["messages"]
        ]
        return self._kept(request, "reasoning") | {"messages": messages}

    def _renames(self, message: Request) -> bool:
        return "reasoning_content" in message and "reasoning_content" in self._refused

    def _kept(self, item: Request, *anyway: str) -> Request:
        return {key: value for key, value in item.items() if key not in self._refused or key in anyway}


def _refused_field(error: ModelError, request: Request) -> str | None:
    if error.kind != "rejected" or not _REFUSED.search(str(error)):
        return None
    sent = {key for message in request["messages"] for key in message} | (request.keys() & {"temperature"})
    return next((field for field in _FIELDS if field in sent and re.search(rf"\b{field}\b", str(error))), None)
