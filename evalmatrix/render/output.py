"""Writing files so that a failure leaves the earlier ones whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from evalmatrix.errors import InputError


@contextmanager
def replacing(paths: list[Path]) -> Iterator[list[Path]]:
    """Drafts to write in place of files of one folder. They take the files' names once all are written."""
    folder = paths[0].parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, prefix=".draft-") as drafts:
            yield [Path(drafts, path.name) for path in paths]
            for path in paths:
                Path(drafts, path.name).replace(path)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror or error}") from error
