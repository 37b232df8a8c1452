"""What a model costs before it is called."""

from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import orjson

from evalmatrix.spec.model import LOCAL, Model, Price


def price_of(model: Model) -> Price | None:
    """The stated price, or else the provider's. A name says nothing of what one's own endpoint or function costs."""
    if model.price or model.base_url or model.function is not None:
        return model.price
    return Price(input=0, output=0) if model.name.startswith(LOCAL) else listed_price(model.name)


@cache
def price_list() -> dict[str, dict[str, Any]]:
    """litellm's own file. Importing litellm takes seconds, which in mid-run would count against agents' timeouts."""
    file = metadata.distribution("litellm").locate_file("litellm/model_prices_and_context_window_backup.json")
    prices: dict[str, dict[str, Any]] = orjson.loads(Path(str(file)).read_bytes())
    return prices


def listed_price(name: str) -> Price | None:
    provider, _, bare = name.partition("/")
    entry = price_list().get(name) or {}
    if not entry and (unprefixed := price_list().get(bare, {})).get("litellm_provider", "").startswith(provider):
        entry = unprefixed
    rates = [entry.get(key) for key in ("input_cost_per_token", "output_cost_per_token", "cache_read_input_token_cost")]
    tokens_in, tokens_out, cached = (None if rate is None else rate * 1e6 for rate in rates)
    return None if tokens_in is None or tokens_out is None else Price(input=tokens_in, output=tokens_out, cached=cached)
