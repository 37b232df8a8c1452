"""Notices a server that drops a part of a long prompt and still answers 200, as Ollama does."""

import re
from typing import Any

import aiohttp

from evalmatrix.llm.reply import Reply
from evalmatrix.text import as_text, parsed

RAISE_CONTEXT = "Raise its context size: for Ollama, OLLAMA_CONTEXT_LENGTH where the server starts"
_SMALLEST_CUT = 250  # tokens. No context is this small, so a lower count is a placeholder
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")  # kana and Chinese characters
_WORD = re.compile(r"[^\W_]\S{0,15}")
_CACHE_COUNTS = ("cache_read_input_tokens", "cache_creation_input_tokens", "prompt_cache_hit_tokens", "cached_tokens")
_TEMPLATE_TOKENS = 16  # around one message


def mark_cut(reply: Reply) -> None:
    reply.blocked_kind = "context"
    reply.blocked = (
        f"the conversation exceeds the model's context: the server cut the prompt to {reply.tokens_in:,} tokens. "
        + RAISE_CONTEXT
    )


def is_cut(messages: list[dict[str, Any]], reply: Reply, usage: Any) -> bool:
    """Whether fewer tokens were counted than any tokenizer could make of the messages, in any language."""
    if (counted := reply.tokens_in or 0) < _SMALLEST_CUT:
        return False
    text = " ".join(_text(message) for message in messages)
    most_words = sum(map(text.count, " \n\t\r")) + len(text) / 16 if text.isascii() else len(text) / 1.6
    if counted >= 0.8 * most_words:  # as nearly always, and counting properly is slow
        return False
    # Some servers leave cached tokens out of the prompt's count.
    for counts in (usage, usage.get("prompt_tokens_details")) if isinstance(usage, dict) else ():
        if isinstance(counts, dict):
            counted += sum(count for key in _CACHE_COUNTS if isinstance(count := counts.get(key), int))
    spaced, characters = _UNSPACED.subn(" ", text)
    return counted < 0.8 * (len(_WORD.findall(spaced)) + characters / 3)


class Ollama:
    """Its OpenAI route also drops single old messages, too few to show in the count. Its own route can refuse to."""

    def __init__(self, root: str, name: str) -> None:
        self._root, self._name = root, name
        self._context: int | None = None

    async def has_cut(self, session: aiohttp.ClientSession, body: dict[str, Any], counted: int, **options: Any) -> bool:
        """False if it cannot be told, as behind a gateway that passes only the OpenAI route."""
        try:
            if self._context is None:
                async with session.get(f"{self._root}/api/ps", **options) as response:
                    self._context = self._context_in(parsed(await response.text()))
            if not self._context or not self._may_have_cut(body["messages"], counted, self._context):
                return False
            check = {"model": self._name, "messages": list(map(_native, body["messages"])), "tools": body.get("tools")}
            check |= {"truncate": False, "stream": False, "options": {"num_predict": 1}}
            async with session.post(f"{self._root}/api/chat", json=check, **options) as response:
                is_refused = response.status == 400 and "context" in await response.text()
        except (aiohttp.ClientError, OSError, ValueError):
            return False
        return is_refused or counted == self._context

    def _context_in(self, loaded: Any) -> int:
        for model in (loaded.get("models") or []) if isinstance(loaded, dict) else []:
            if str(model.get("name")).lower() in (self._name.lower(), f"{self._name}:latest".lower()):
                return int(model.get("context_length") or 0)
        return 0

    @staticmethod
    def _may_have_cut(messages: list[dict[str, Any]], counted: int, context: int) -> bool:
        """It drops old messages until the rest fit, and cuts a last message to the context or to half of it."""
        old = [len(as_text(message).encode()) for message in messages[:-1] if message["role"] != "system"]
        is_half = abs(counted - context / 2) <= _TEMPLATE_TOKENS
        return is_half or counted + max(old, default=0) + _TEMPLATE_TOKENS >= context


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)


def _native(message: dict[str, Any]) -> dict[str, Any]:
    functions = [call["function"] for call in message.get("tool_calls") or []]
    calls = [{"function": item | {"arguments": parsed(as_text(item.get("arguments") or "{}"))}} for item in functions]
    return {"role": message["role"], "content": _text(message), "tool_calls": calls}
