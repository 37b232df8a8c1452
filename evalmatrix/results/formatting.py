"""How a figure is written: in JSON, and in a sentence."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd

from evalmatrix.results.frames import rows_of


def json_data(value: Any) -> Any:
    """The value in JSON's own types. Whatever is not known becomes None."""
    if isinstance(value, pd.DataFrame):
        return rows_of(value)
    if is_dataclass(value):
        return {item.name: json_data(getattr(value, item.name)) for item in fields(value)}
    if isinstance(value, dict):
        return {str(key): json_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_data(item) for item in value]
    if pd.isna(value):
        return None
    return value.item() if isinstance(value, np.generic) else value


def percent(share: float | None) -> str:
    """Never rounds to 0% or 100%: those say that something never happened."""
    if share is None or pd.isna(share):
        return "unknown"
    return f"{share:.0%}" if abs(share - round(share)) < 1e-9 else f"{min(max(share, 0.001), 0.999):.1%}"


def points(change: float) -> str:
    return f"{100 * change:+.1f}"


def interval_text(estimate: float | None, low: float | None, high: float | None) -> str:
    return percent(estimate) if pd.isna(estimate) else f"{percent(estimate)} ({percent(low)} to {percent(high)})"


def change_text(estimate: float, low: float, high: float) -> str:
    return f"{points(estimate)} points ({points(low)} to {points(high)})"
