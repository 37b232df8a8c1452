"""The transport for a model named the litellm way. Importing this takes seconds, so only a run that needs it does."""

import os
from contextlib import AsyncExitStack
from typing import Any

import aiohttp

from evalmatrix.errors import InputError
from evalmatrix.llm.errors import ModelError, causes, classify
from evalmatrix.llm.http import new_session
from evalmatrix.llm.keys import MissingKeyError, named_key
from evalmatrix.llm.litellm_settings import OwnClients, litellm, our_settings
from evalmatrix.llm.reply import Reply, read_completion
from evalmatrix.spec.model import Model

_CACHE_POINT = {"type": "ephemeral"}
_AZURE_LOGINS = ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN", "AZURE_CLIENT_ID", "azure_ad_token", "client_id")
_SIGN_IN_WITHOUT_KEY = ("azure_ai", "github_copilot", "chatgpt")


class ProviderTransport:
    @our_settings()
    def __init__(self, model: Model) -> None:
        try:
            _, provider, found_key, _ = litellm.get_llm_provider(model.name, api_base=model.params.get("api_base"))
        except Exception:
            raise InputError(
                f"model {model.name!r} names no provider. Write it as provider/model, such as openai/gpt-4o-mini, "
                "or give its `base_url`."
            ) from None
        self._model, self._key = model, named_key(model)
        if not self._key and not found_key:
            _require_key(model, provider)
            if _would_get_openais_key(provider):
                self._key = os.environ.get(f"{provider.upper()}_API_KEY") or "no-key"
        self.endpoint = f"{provider} {model.params.get('api_base', '')} {model.api_key_env or ''}".strip()
        self._asks_for_caching = provider == "anthropic" or (
            provider in ("bedrock", "vertex_ai") and "claude" in model.name
        )
        self._session: aiohttp.ClientSession | None = None
        self._clients, self._opened = OwnClients(), AsyncExitStack()

    def mark_cache_points(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """For providers that cache only when asked: marks the system prompt and the last part that will recur."""
        if not self._asks_for_caching:
            return None
        marked = []
        for message in messages:
            parts = [message["content"]] if message["role"] == "system" else message["content"]
            if isinstance(parts, list):
                blocks: list[dict[str, Any]] = [{"type": "text", "text": part} for part in parts]
                blocks[max(len(blocks) - 2, 0)]["cache_control"] = _CACHE_POINT
                message = message | {"content": blocks}
            marked.append(message)
        return marked

    async def send(self, request: dict[str, Any]) -> Reply:
        if self._session is None:
            self._opened.enter_context(our_settings())
            self._session = new_session()
            self._opened.push_async_callback(self._session.close)
        settings = {"max_retries": 0, "timeout": self._model.timeout, "shared_session": self._session}
        if self._key:
            settings["api_key"] = self._key
        try:
            with self._clients.in_use():
                response = await litellm.acompletion(model=self._model.name, **(settings | request))
        except Exception as error:
            raise _translated(error) from None
        reply = read_completion(response.model_dump(warnings=False))
        if reply.tokens_in is not None:
            # litellm gives 0.0 for a model that it has no price for.
            reply.cost = response.hidden_params.get("response_cost") or None
        return reply

    async def close(self) -> None:
        self._session, self._clients = None, OwnClients()
        await self._opened.aclose()


def _require_key(model: Model, provider: str) -> None:
    # litellm takes an empty variable, as CI leaves an undefined secret, for a key.
    blank = {name: value for name, value in os.environ.items() if name.endswith("API_KEY") and not value.strip()}
    try:
        for name in blank:
            del os.environ[name]
        missing = litellm.validate_environment(model.name, api_base=model.params.get("api_base"))["missing_keys"]
    finally:
        os.environ.update(blank)
    keys = [name for name in missing if name.endswith("API_KEY")]
    # It also lists a key that is set when another of the provider's variables is not.
    accepted = [*keys, *(_AZURE_LOGINS if provider == "azure" else ())]
    if keys and not any(os.environ.get(name, "").strip() or model.params.get(name) for name in accepted):
        raise MissingKeyError(f"model {model.name} needs {' or '.join(keys)}: set it in the environment or in .env")


def _would_get_openais_key(provider: str) -> bool:
    """litellm falls back on OPENAI_API_KEY for other providers that speak OpenAI's protocol."""
    alike = provider in (*litellm.openai_compatible_providers, "custom_openai", "anyscale")
    return alike and provider not in _SIGN_IN_WITHOUT_KEY and bool(os.environ.get("OPENAI_API_KEY"))


def _translated(error: Exception) -> ModelError:
    text = f"{getattr(error, 'message', error)} {getattr(error, 'body', None) or ''}".strip()
    if isinstance(error, litellm.Timeout):
        return ModelError("timeout", text)
    if isinstance(error, litellm.ContextWindowExceededError):
        return ModelError("context", f"the conversation exceeds the model's context ({text})")
    if isinstance(error, litellm.ContentPolicyViolationError):
        return ModelError("filtered", f"a content filter blocked the call ({text})")
    for cause in causes(error, implicit=True):
        if isinstance(cause, aiohttp.ClientConnectorError):
            return ModelError("unreachable", f"cannot reach {cause.host}:{cause.port}: {cause.os_error}")
    status, headers = getattr(error, "status_code", None), getattr(error, "litellm_response_headers", None)
    failure = classify(status if isinstance(status, int) else 500, text, headers)
    # No server said this: litellm gives status 500 to a missing package, credential or setting too.
    return ModelError("unreachable", text) if failure.kind == "transient" and not headers else failure
