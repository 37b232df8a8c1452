"""The words sent to models, kept as template files beside this one."""

from functools import cache
from pathlib import Path
from string import Template


@cache
def read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8").strip()


def fill(name: str, **values: str) -> str:
    """Values are inserted once and never read as template text."""
    return Template(read(name)).substitute(values)
