"""Writing scenarios and personas as files for a person to review."""

import math
from collections.abc import Sequence
from pathlib import Path

import yaml
from pydantic import BaseModel

from evalmatrix.errors import InputError
from evalmatrix.files.yaml_text import plain_value
from evalmatrix.spec.strict import name_of
from evalmatrix.text import shorten


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML would leave `1e-5` bare, which our reader takes for a number, and would fold line breaks.
        bare = text.isprintable() and plain_value(text) == text
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if bare else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def check_free(path: Path) -> None:
    """Refuses, before anything is paid for, a file that could not be written or would replace another."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"{path}: name a file that ends in .yaml")
    if path.exists():
        raise InputError(f"{path} exists already. Nothing was written: name another file.")
    if not (parent := next(folder for folder in path.absolute().parents if folder.exists())).is_dir():
        raise InputError(f"cannot write {path}: {parent} is not a folder")


def write_entries(path: Path, entries: Sequence[BaseModel], comment: str) -> None:
    check_free(path)
    data = [entry.model_dump(mode="json", exclude_defaults=True, fallback=name_of) for entry in entries]
    text = yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)
    heading = "".join(filter(str.isprintable, shorten(comment, 300)))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {heading}\n" + text.replace("\n- name:", "\n\n- name:"), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
