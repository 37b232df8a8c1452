"""A store's relations as CSV, Parquet or JSONL files."""

from pathlib import Path

from evalmatrix.errors import InputError, suggest
from evalmatrix.render.output import replacing
from evalmatrix.results.snapshot import ALL_RUNS
from evalmatrix.store.export import FORMATS, TEXT_COLUMNS, copy_table
from evalmatrix.store.reader import find_run, querying


def export(
    store: Path,
    out: Path,
    *,
    run: str = "latest",
    table: str | None = None,
    file_format: str | None = None,
    transcripts: bool = True,
) -> list[Path]:
    """Writes one relation to a file, or, where `out` has no extension, a file for each relation to a folder."""
    file_format, paths = _plan(out, table, file_format)
    if store.resolve() in [path.resolve() for path in paths.values()]:
        raise InputError(f"{out} is the store itself: name another file")
    with querying(store) as db:
        run_id = None if run == ALL_RUNS else find_run(db, run)
        with replacing(list(paths.values())) as drafts:
            for name, draft in zip(paths, drafts, strict=True):
                copy_table(db, name, draft, file_format, run_id=run_id, transcripts=transcripts)
    return list(paths.values())


def _plan(out: Path, table: str | None, file_format: str | None) -> tuple[str, dict[str, Path]]:
    is_folder = out.is_dir() or not out.suffix
    extension = "" if is_folder else out.suffix[1:].lower()
    file_format = (file_format or extension or "csv").lower()
    if file_format not in FORMATS:
        raise InputError(f"cannot export as {file_format!r}. Choose from: {', '.join(FORMATS)}.")
    if extension in (*FORMATS, "duckdb") and extension != file_format:
        raise InputError(f"{out} is not the name of a {file_format} file")
    if table is not None and table not in TEXT_COLUMNS:
        raise InputError(f"there is no table {table!r}. {suggest(table, TEXT_COLUMNS)}")
    if not is_folder:
        return file_format, {table or "conversations": out}
    return file_format, {name: out / f"{name}.{file_format}" for name in ([table] if table else TEXT_COLUMNS)}
