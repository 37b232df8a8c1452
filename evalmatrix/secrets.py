"""Keeps credentials out of everything that is stored or printed."""

import re
from collections.abc import Mapping
from typing import Any

MASK = "[secret]"
_SECRET_NAME = re.compile(
    r"(key|token|secret|password|credentials?|auth|authorization|cookies?|headers)$", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s:@]*:[^/\s]+(?=@)")
# Shorter values are placeholders such as "EMPTY", and masking them would damage ordinary words.
_SHORTEST_NAMED, _SHORTEST_GUESSED = 8, 16

_known: tuple[str, ...] = ()


def remember(secret: str) -> None:
    """From now on `scrub` masks this value."""
    global _known
    if len(secret) >= _SHORTEST_NAMED and secret not in _known:
        _known = tuple(sorted((*_known, secret), key=len, reverse=True))


def remember_environment(environment: Mapping[str, str]) -> None:
    """An agent's own keys can surface in its errors, so anything named like a credential counts."""
    for name, value in environment.items():
        # Local servers take any key, so people write a word such as "anything".
        if name.upper().endswith("API_KEY") and not value.isalpha():
            remember(value.strip())
        remember_settings(value, name)


def remember_settings(value: Any, name: str = "") -> None:
    """Remembers what is named like a credential, at any depth, and the login in any address."""
    if isinstance(value, dict):
        for key, item in value.items():
            remember_settings(item, str(key))
    elif isinstance(value, str):
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_GUESSED:
            remember(value.strip().removeprefix("Bearer "))
        for login in _URL_LOGIN.findall(value):
            remember(login)


def scrub(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, MASK)
    return text


def mask_settings(value: Any, name: str = "") -> Any:
    """A copy of model or agent settings with no header values, credentials or URL queries."""
    if value and _SECRET_NAME.search(name):
        return dict.fromkeys(value, MASK) if isinstance(value, dict) else MASK
    if isinstance(value, dict):
        return {key: mask_settings(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [mask_settings(item) for item in value]
    if isinstance(value, str):
        is_address = value.startswith(("http://", "https://"))
        return scrub(_URL_LOGIN.sub(MASK, value.partition("?")[0]) if is_address else value)
    return value
