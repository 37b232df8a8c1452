"""The transport for a model named the litellm way. Importing this takes seconds, so only a run that needs it does."""

import os
from contextlib import AsyncExitStack
from typing import Any

import aiohttp

from evalmatrix.errors import InputError
from evalmatrix.llm.concessions import Concessions
from evalmatrix.llm.context import RAISE_CONTEXT, is_cut, mark_cut
from evalmatrix.llm.errors import ModelError, causes, classify, is_overload
from evalmatrix.llm.http import new_session
from evalmatrix.llm.keys import MissingKeyError, named_key
from evalmatrix.llm.litellm_settings import OwnClients, litellm, our_settings
from evalmatrix.llm.network import never_reached, proxy_for, proxy_refusal, tls_for
from evalmatrix.llm.reply import Reply, read_completion
from evalmatrix.spec.model import Model

_CACHE_POINT = {"type": "ephemeral"}
# What litellm signs in with, in the environment or in `params`, though its own check asks for another key.
_OTHER_LOGINS = {
    "openai": ("OPENAI_IDENTITY_TOKEN_FILE",),
    "anthropic": ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_FEDERATION_RULE_ID", "anthropic_federation_rule_id"),
    "azure": (
        *("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN", "AZURE_AD_TOKEN", "AZURE_CLIENT_ID", "AZURE_USERNAME"),
        *("azure_ad_token", "azure_ad_token_provider", "client_id", "azure_username"),
    ),
    "cohere": ("CO_API_KEY",),
    "huggingface": ("HF_TOKEN",),
    "openrouter": ("OR_API_KEY",),
    "replicate": ("REPLICATE_API_TOKEN",),
    "vercel_ai_gateway": ("VERCEL_OIDC_TOKEN",),
    "volcengine": ("ARK_API_KEY",),
    "aleph_alpha": ("ALEPHALPHA_API_KEY",),
}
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
        self._is_ollama = provider in ("ollama", "ollama_chat")
        # litellm's `ollama/` takes a reply that was cut off for a whole one.
        self._name = model.name.replace("ollama/", "ollama_chat/", 1) if provider == "ollama" else model.name
        self._concessions = Concessions(model.name, ("reasoning_content",) if provider in ("cerebras", "groq") else ())
        self._proxies: dict[str, str | None] = {}
        self._origin = ""  # of the latest request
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
        return await self._concessions.send(self._send, request)

    async def _send(self, request: dict[str, Any]) -> Reply:
        if self._session is None:
            self._opened.enter_context(our_settings())
            self._session = new_session(self._routed_requests())
            self._opened.push_async_callback(self._session.close)
        settings = {"max_retries": 0, "timeout": self._model.timeout, "shared_session": self._session}
        if self._key:
            settings["api_key"] = self._key
        if self._is_ollama:  # or it drops the start of a long prompt
            request = request | {"extra_body": {"truncate": False} | request.get("extra_body", {})}
        try:
            with self._clients.in_use():
                response = await litellm.acompletion(model=self._name, **(settings | request))
        except Exception as error:
            failure = _translated(error, self._origin, self._proxies.get(self._origin))
            if failure.kind == "context" and self._is_ollama:
                failure = ModelError("context", f"the conversation exceeds the model's context. {RAISE_CONTEXT}")
            raise failure from None
        reply = read_completion(response.model_dump(warnings=False))
        if is_cut(request["messages"], reply, None):  # litellm's count includes cached tokens
            mark_cut(reply)
        if reply.tokens_in is not None:
            # litellm gives 0.0 for a model that it has no price for.
            reply.cost = response.hidden_params.get("response_cost") or None
        return reply

    def _routed_requests(self) -> type[aiohttp.ClientRequest]:
        """Gives litellm's requests the proxy and the certificates that every other request has."""
        transport = self

        class Routed(aiohttp.ClientRequest):
            def __init__(self, method: str, url: Any, **options: Any) -> None:
                transport._origin = origin = str(url.origin())
                if origin not in transport._proxies:
                    transport._proxies[origin] = proxy_for(origin)
                proxy = transport._proxies[origin]
                options["proxy"] = type(url)(proxy) if proxy else None
                if "ssl_verify" not in transport._model.params and litellm.ssl_verify is True:
                    options["ssl"] = tls_for(origin)
                super().__init__(method, url, **options)

        return Routed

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
    accepted = [*keys, *_OTHER_LOGINS.get(provider.removesuffix("_chat"), ())]
    if provider == "azure" and litellm.enable_azure_ad_token_refresh:
        return  # it asks Azure's own chain of logins
    if keys and not any(os.environ.get(name, "").strip() or model.params.get(name) for name in accepted):
        raise MissingKeyError(f"model {model.name} needs {' or '.join(keys)}: set it in the environment or in .env")


def _would_get_openais_key(provider: str) -> bool:
    """litellm falls back on OPENAI_API_KEY for other providers that speak OpenAI's protocol."""
    alike = provider in (*litellm.openai_compatible_providers, "custom_openai", "anyscale")
    return alike and provider not in _SIGN_IN_WITHOUT_KEY and bool(os.environ.get("OPENAI_API_KEY"))


def _translated(error: Exception, origin: str, proxy: str | None) -> ModelError:
    # The provider's error code may be only in the error that litellm has replaced.
    body = next(filter(None, (getattr(cause, "body", None) for cause in causes(error, implicit=True))), "")
    text = f"{getattr(error, 'message', error)} {body}".strip()
    # litellm renames some statuses: Anthropic's 529 becomes a 500.
    status = getattr(error, "litellm_provider_origin_status", None) or getattr(error, "status_code", None)
    status, headers = status if isinstance(status, int) else 500, getattr(error, "litellm_response_headers", None)
    for cause in causes(error, implicit=True):
        if why := never_reached(cause, origin, proxy):
            return ModelError("unreachable", why)
    if why := proxy_refusal(status, origin, proxy):
        return ModelError("fatal", why)
    if is_overload(status, text):
        return classify(status, text, headers)
    if isinstance(error, litellm.Timeout):
        return ModelError("timeout", text)
    if isinstance(error, litellm.ContextWindowExceededError):
        return ModelError("context", f"the conversation exceeds the model's context ({text})")
    if isinstance(error, litellm.ContentPolicyViolationError):
        return ModelError("filtered", f"a content filter blocked the call ({text})")
    failure = classify(status, text, headers)
    # No server said this: litellm gives status 500 to a missing package, credential or setting too.
    return ModelError("unreachable", text) if failure.kind == "transient" and not headers else failure
