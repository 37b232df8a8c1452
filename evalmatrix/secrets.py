"""Keeps credentials out of everything that is stored, printed, logged or sent to a model.

Values are learnt from the environment and the experiment as a run starts, and forgotten when the next one does.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Literal
from urllib.parse import quote, quote_plus, unquote

MASK = "[secret]"
# The `redact` hook of the run that this code is part of, for the texts that are cut or logged before they are stored.
active_hook: ContextVar[Callable[[str], str] | None] = ContextVar("active_hook", default=None)

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD_NAME = re.compile(r"(password|passwd|passphrase|passcode|_pass|_pwd|_pw)_")
_TOKEN_NAME = re.compile(r"(api_?key|access_key|private_key|secrets?|token|_pat|credentials?)_")
_KEY_NAME = re.compile(r"(keys?|_auth|authorization|cookies?|headers|_salt|_bearer)_")
# Names of settings that are about a credential without being one.
_SETTING_NAME = re.compile(
    r"_(file|path|dir|sock|url|uri|endpoint|host|name|id|env|type|mode|method|provider|user|username|header|prefix"
    r"|length|limit|rate|count|ttl|timeout|expiry|region|algorithm|policy|prompt|message|hint|field|model)_$"
    r"|_(public|sort|primary|partition|idempotency|cache)_key_"
)
_NO_CREDENTIAL = re.compile(r"\$\{.*|.*\{\{.*|(~|\.{1,2}|/[a-z]+|/Users)(/[\w. -]+)+|\d*\.\d+|\[secret].*")
_WORD_OR_NUMBER = re.compile(r"[A-Z]?[a-z]{1,15}|[A-Z]{1,15}|\d{1,5}")
_PLACEHOLDERS = {"password", "postgres", "anything", "whatever", "changeme", "required", "optional", "disabled"}
_PLACEHOLDERS |= {"placeholder", "something", "database", "localhost", "development", "production", "administrator"}
_PASSWORD_LABEL = r"((?i:pass(?:word|wd)?|pwd)[\"']?\s*[=:]\s*[\"']?|://[^/\s:@]*:)"
_URL_LOGIN = re.compile(r"(?<=://)[^/\s:@]*:[^/\s]+(?=@)")
_ADDRESS = re.compile(r"(https?://[^/?#\s]+)([^?#\s]*)\S*")
_RANDOM_PART = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w:=%-]*[A-Za-z\d]{12}[\w:=%-]*")
_STORED_AS_MASK = re.compile(r"(key|token|secret|password|credentials?|auth|authorization|cookies?|headers)$", re.I)
_SHORTEST_PASSWORD, _SHORTEST_TOKEN, _SHORTEST_KEY = 4, 8, 16
_TAIL, _MOST_TAILS_TO_SEARCH = 4, 200
# Enough to notice an edit, and too few to single out a removed text by trying candidates.
_DIGEST_DIGITS = 4

# Where a value is masked: `anywhere`, as a whole `word`, or only where it is `labelled` as a password.
_Reach = Literal["anywhere", "word", "labelled"]
# Each spelling of each secret, by its last characters, so that thousands of them cost a message little.
_known: dict[str, dict[str, _Reach]] = {}
_tagged_masks: dict[str, str] = {}


def forget() -> None:
    _known.clear()
    _tagged_masks.clear()


def remember(secret: str) -> None:
    """From now on `scrub` masks this key or token. Shorter ones are placeholders such as "EMPTY"."""
    if len(secret) >= _SHORTEST_TOKEN:
        _remember_password(secret)


def remember_environment(environment: Mapping[str, str]) -> None:
    """An agent's own keys can surface in its errors, so anything named like a credential counts."""
    remember_settings({name: value for name, value in environment.items() if name not in ("PWD", "OLDPWD")})


def remember_settings(value: Any, name: str = "") -> None:
    """Remembers what is named like a credential, at any depth, and the credentials in any address."""
    if isinstance(value, dict):
        for key, item in value.items():
            remember_settings(item, str(key))
    elif isinstance(value, list):
        for item in value:
            remember_settings(item, name)
    elif isinstance(value, str):
        text = value.strip().removeprefix("Bearer ")
        if _is_credential(name, text):
            _remember_password(text)
        for login in _URL_LOGIN.findall(text):
            remember(login)
            _remember_password(unquote(login.partition(":")[2]))
        if "hook" in f"{name} {text}".lower():
            remember_address(text, is_webhook="hook" in name.lower())


def remember_address(url: str, *, is_webhook: bool = False) -> None:
    """Whoever knows a webhook's path can call it."""
    for part in _private_parts(url, is_webhook=is_webhook):
        remember(part)


def tell_apart(text: str) -> None:
    """Gives each secret in the text a mask of its own, so that a judge who is asked about one does not see it in all.

    Two digits say next to nothing about the value, and are the same in every process.
    """
    for secret, _ in _found_in(text):
        if secret not in _tagged_masks:
            _tagged_masks.update(dict.fromkeys(_spellings(secret), f"{MASK}#{digest(secret)[:2]}"))


def scrub(text: str) -> str:
    return _replaced(text, lambda secret: _tagged_masks.get(secret, MASK)) if _known else text


def scrub_data(value: Any) -> Any:
    """A copy of JSON data with every text scrubbed."""
    if isinstance(value, str):
        return scrub(value)
    if isinstance(value, dict):
        return {key: scrub_data(item) for key, item in value.items()}
    return [scrub_data(item) for item in value] if isinstance(value, list) else value


def clean(text: str) -> str:
    """Scrubs the text, and has the run's `redact` hook clean it. It never raises."""
    hook = active_hook.get()
    try:
        return hook(text) if hook else scrub(text)
    except Exception:
        return "(the `redact` hook failed)"


def digest(value: Any) -> str:
    """What is stored of something that was masked, so that an edit to it still shows."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGEST_DIGITS]


def mask_settings(value: Any, name: str = "") -> Any:
    """A copy of model or agent settings with no header values, credentials, URL queries or webhook paths."""
    if value and (_STORED_AS_MASK.search(name) or (isinstance(value, str) and _is_credential(name, value))):
        remember_settings(value, name)
        return dict.fromkeys(value, MASK) if isinstance(value, dict) else MASK
    if isinstance(value, dict):
        return {key: mask_settings(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [mask_settings(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith(("http://", "https://")):
        value = _URL_LOGIN.sub(MASK, value.partition("?")[0])
        if name == "url":
            remember_address(value)
            for part in _private_parts(value):
                value = value.replace(part, f"{MASK}{digest(part)}")
    return scrub(value)


class Veil:
    """Lets a model use secrets that it never sees: it reads and writes `[secret 1]`."""

    def __init__(self) -> None:
        self._masks: dict[str, str] = {}

    def hide(self, text: str) -> str:
        return _replaced(text, lambda secret: self._masks.setdefault(secret, f"[secret {len(self._masks) + 1}]"))

    def restore(self, text: str) -> str:
        for secret, mask in self._masks.items():
            text = text.replace(mask, secret)
        return text


def is_named_like_credential(name: str) -> bool:
    return _shortest_credential(name) is not None


def _is_credential(name: str, value: str) -> bool:
    least = _shortest_credential(name)
    if least is None or len(value) < least or _NO_CREDENTIAL.fullmatch(value):
        return False
    # Local servers take any key, so people write a word such as "ollama".
    return least == _SHORTEST_PASSWORD or not _WORD_OR_NUMBER.fullmatch(value)


@lru_cache(maxsize=1024)
def _shortest_credential(name: str) -> int | None:
    """The vaguer a name, the longer its value must be to count. None if it is not a credential's name."""
    words = f"_{'_'.join(_WORDS.findall(name))}_".lower()
    if _SETTING_NAME.search(words):
        return None
    kinds = ((_PASSWORD_NAME, _SHORTEST_PASSWORD), (_TOKEN_NAME, _SHORTEST_TOKEN), (_KEY_NAME, _SHORTEST_KEY))
    return next((least for pattern, least in kinds if pattern.search(words)), None)


def _remember_password(secret: str) -> None:
    if len(secret) < _SHORTEST_PASSWORD or secret in _known.get(secret[-_TAIL:], ()):
        return
    is_word, is_short = _WORD_OR_NUMBER.fullmatch(secret), len(secret) < _SHORTEST_TOKEN
    reach: _Reach = "word" if is_word or is_short or secret.isdigit() else "anywhere"
    if is_word and (is_short or secret.lower() in _PLACEHOLDERS):
        reach = "labelled"
    for spelling in _spellings(secret):
        _known.setdefault(spelling[-_TAIL:], {})[spelling] = reach


def _spellings(secret: str) -> set[str]:
    """As it is, and as it comes out in an address, in JSON and in Python's repr."""
    raw = secret.encode(errors="replace")
    encoded = {quote(raw), quote(raw, safe=""), quote_plus(raw)}
    encoded |= {re.sub("%..", lambda escape: escape[0].lower(), text) for text in encoded}
    escaped = {json.dumps(secret, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)}
    return {secret, repr(secret)[1:-1], *encoded, *escaped, *(text.replace("/", r"\/") for text in escaped)}


def _private_parts(url: str, *, is_webhook: bool = False) -> Iterator[str]:
    """The parts of an address's path that work as a password, the longest first."""
    if not (address := _ADDRESS.fullmatch(url)):
        return
    host, path = address.groups()
    if is_webhook or "hook" in f"{host}{path}".lower():
        private = re.sub(r"^.*?hook[^/]*", "", path, flags=re.IGNORECASE)
        if len(private) >= _SHORTEST_TOKEN and "{" not in private:
            yield private
    yield from (part for part in path.split("/") if _RANDOM_PART.fullmatch(part))


def _found_in(text: str) -> list[tuple[str, _Reach]]:
    """The longest first, since one may hold another."""
    if len(_known) < _MOST_TAILS_TO_SEARCH:
        tails = [tail for tail in tuple(_known) if tail in text]
    else:
        tails = [tail for tail in {text[i : i + _TAIL] for i in range(len(text))} if tail in _known]
    found = [item for tail in tails for item in tuple(_known.get(tail, {}).items()) if item[0] in text]
    return sorted(found, key=lambda item: (-len(item[0]), item[0]))


def _replaced(text: str, mask: Callable[[str], str]) -> str:
    for secret, reach in _found_in(text):
        if reach == "anywhere":
            text = text.replace(secret, mask(secret))
        else:
            before = _PASSWORD_LABEL if reach == "labelled" else r"((?<![^\W_])|\\[nrt]|%\w\w)"
            text = re.sub(rf"{before}{re.escape(secret)}(?![^\W_])", rf"\g<1>{mask(secret)}", text)
    return text
