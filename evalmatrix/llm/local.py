"""The transport for `local/...`: a GGUF file that llama.cpp runs in this process."""

import os
import secrets
import weakref
from pathlib import Path
from typing import Any

from evalmatrix.errors import InputError
from evalmatrix.llm.http import HttpTransport
from evalmatrix.llm.reply import Reply
from evalmatrix.secrets import remember
from evalmatrix.spec.model import LOCAL, Model
from evalmatrix.text import shorten

# `params` that are set when the model is loaded. A model's full context can need tens of gigabytes.
_LOAD_SETTINGS = {"n_ctx": 8192, "n_threads": -1}
_MAX_TOKENS = 2048  # unless `params` say otherwise, since a small model may never stop
_MISSING = "a local model needs the optional packages: pip install 'evalmatrix[local]'"


class _Engine:
    """A loaded model. llama.cpp always opens a port, so it is on loopback and needs a key."""

    def __init__(self, file: Path, n_ctx: int, n_threads: int) -> None:
        try:
            import xllamacpp
        except ImportError:
            raise InputError(_MISSING) from None
        self.key = secrets.token_urlsafe(32)
        remember(self.key)
        params = xllamacpp.CommonParams()
        params.model.path, params.hostnames, params.port, params.api_keys = str(file), ["127.0.0.1"], 0, [self.key]
        params.ui, params.endpoint_slots, params.offline, params.verbosity = False, False, True, 0
        params.n_parallel, params.n_ctx, params.n_predict, params.cache_ram_mib = 1, n_ctx, -1, 1024
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = n_threads
        try:
            self._server = xllamacpp.Server(params)
        except RuntimeError:
            raise InputError(f"llama.cpp cannot load {file}: it is damaged, too large, or of an unknown kind") from None
        self.url = f"{self._server.listening_address}/v1"


# Roles that name one file share one copy in memory, which goes when the last of them has closed.
_engines: "weakref.WeakValueDictionary[tuple[Any, ...], _Engine]" = weakref.WeakValueDictionary()


class LocalTransport:
    """Over the engine's own port, not its Python calls: closing a connection stops the work, and a thread would not."""

    def __init__(self, model: Model, folder: Path) -> None:
        settings = [model.params.get(name, default) for name, default in _LOAD_SETTINGS.items()]
        if not all(type(value) is int and -1 <= value < 2**31 for value in settings):
            raise InputError(f"model {model.name}: `n_ctx` and `n_threads` must be whole numbers")
        identity: tuple[Any, ...] = (_gguf_file(model.name.removeprefix(LOCAL), folder), *settings)
        engine = _engines[identity] = _engines.get(identity) or _Engine(*identity)
        self._engine: _Engine | None = engine
        self._http = HttpTransport(Model(name="local", base_url=engine.url))
        self.endpoint = "local"  # every local model shares the processor

    async def send(self, request: dict[str, Any]) -> Reply:
        assert self._engine is not None
        sent = {"max_tokens": _MAX_TOKENS} | {key: item for key, item in request.items() if key not in _LOAD_SETTINGS}
        reply = await self._http.send(sent | {"extra_headers": {"Authorization": f"Bearer {self._engine.key}"}})
        reply.cost = 0.0
        return reply

    async def close(self) -> None:
        await self._http.close()
        self._engine = None


def _gguf_file(name: str, folder: Path) -> Path:
    paths = [base / os.path.expanduser(name) for base in (folder, Path.cwd())]
    # `local/home/me/model.gguf` is how one slash in place of two comes out.
    file = next((path for path in (*paths, Path("/", name)) if os.path.isfile(path)), None)
    if file is None:
        parts = name.split("/", 2)
        is_path = name.startswith((".", "/", "~")) or any(os.path.isdir(b / parts[0]) for b in (folder, Path.cwd()))
        if len(parts) < 3 or is_path or os.path.isdir(f"/{parts[0]}/{parts[1]}") or not name.endswith(".gguf"):
            raise InputError(
                f"there is no file {paths[0]}. Name a model as local/PATH.gguf, or local/OWNER/REPOSITORY/FILE.gguf"
            )
        file = _download("/".join(parts[:2]), parts[2])
    try:
        with file.open("rb") as opened:
            if opened.read(4) != b"GGUF":
                raise InputError(f"{file} is not a GGUF file")
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    return file.absolute()


def _download(repository: str, file: str) -> Path:
    """Shows its progress. A file in the Hub's cache is used without asking the Hub."""
    try:
        from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    except ImportError:
        raise InputError(_MISSING) from None
    hosts_choice, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        cached = try_to_load_from_cache(repository, file)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, file))
    except Exception as error:
        raise InputError(f"cannot download {file} from {repository}: {shorten(str(error), 300)}") from None
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = hosts_choice
