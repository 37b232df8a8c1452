"""The example experiment that `init` writes."""

import json
from pathlib import Path

from evalmatrix.errors import InputError
from evalmatrix.files.experiment import json_schema

_SCHEMA_FILE = "experiment.schema.json"


def write_starter(folder: Path) -> list[Path]:
    package = Path(__file__).parents[1]
    # A wheel carries the example inside the package; a checkout has it beside.
    source = package / "starter" if (package / "starter").is_dir() else package.parent / "experiments" / "refund"
    files = [file for file in sorted(source.iterdir()) if file.suffix in (".py", ".yaml", ".md")]
    texts = {file.name: file.read_text(encoding="utf-8") for file in files}
    for name in ("experiment.yaml", "live.yaml"):
        texts[name] = f"# yaml-language-server: $schema={_SCHEMA_FILE}\n{texts[name]}"
    texts[_SCHEMA_FILE] = json.dumps(json_schema(), indent=2) + "\n"
    if taken := [name for name in texts if (folder / name).exists()]:
        raise InputError(f"{folder} already has {', '.join(taken)}. Nothing was written: name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    return [folder / name for name in texts]
