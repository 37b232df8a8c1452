"""litellm's process-wide settings: ours while a run calls it, and the host program's again afterwards."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

# Otherwise litellm fetches prices, header settings and tokenizers from hosts that the user did not name.
_OFFLINE = ("LITELLM_OFFLINE_MODE", "LITELLM_LOCAL_MODEL_COST_MAP")
_TOKENIZERS = "TIKTOKEN_CACHE_DIR"


@contextmanager
def _offline(more: Mapping[str, str]) -> Iterator[None]:
    """Sets litellm's offline variables, unless the user has, and `more`. Afterwards they are as they were."""
    values = {name: os.environ.get(name, "true") for name in _OFFLINE} | dict(more)
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, old in before.items():
            if old is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = old


# In its default mode the import loads a `.env` from above the folder that litellm is installed in.
with _offline({"LITELLM_MODE": "PRODUCTION", _TOKENIZERS: os.environ.get(_TOKENIZERS, "")}):
    import litellm as litellm
    from litellm.caching.llm_caching_handler import LLMClientCache

_own_clients: ContextVar[Any] = ContextVar("own_clients", default=None)
_lock, _undo = threading.Lock(), ExitStack()
_users = 0


class _CacheOfCaller:
    """Stands in for litellm's one cache of HTTP clients: our calls get their own, and all others get the host's."""

    def __init__(self, hosts: Any) -> None:
        self._hosts = hosts

    def __getattr__(self, name: str) -> Any:
        return getattr(_own_clients.get() or self._hosts, name)


class OwnClients:
    """The HTTP clients that litellm makes for one transport. They hold its session, so nobody else may get them."""

    def __init__(self) -> None:
        self._cache = LLMClientCache()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For the current task, within `our_settings`."""
        token = _own_clients.set(self._cache)
        try:
            yield
        finally:
            _own_clients.reset(token)


@contextmanager
def our_settings() -> Iterator[None]:
    """Keeps litellm offline and quiet. Of users that overlap, the last to leave restores the host's settings."""
    global _users
    with _lock:
        if not _users:
            # litellm names its bundled tokenizers in this variable only once, and tiktoken downloads them without it.
            bundled = Path(litellm.__file__).parent / "litellm_core_utils" / "tokenizers"
            _undo.enter_context(_offline({_TOKENIZERS: os.environ.get(f"CUSTOM_{_TOKENIZERS}") or str(bundled)}))
            _replace("suppress_debug_info", True)
            _replace("in_memory_llm_clients_cache", _CacheOfCaller(litellm.in_memory_llm_clients_cache))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def _replace(setting: str, value: object) -> None:
    _undo.callback(setattr, litellm, setting, getattr(litellm, setting))
    setattr(litellm, setting, value)
