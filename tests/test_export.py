import csv
import json
from pathlib import Path

import duckdb
import pytest
from report_runs import MARKUP, SAID, markup_run, mixed_run, stored_run

from evalmatrix.errors import InputError
from evalmatrix.render.export import export

STORE = Path("results.duckdb")
TABLES = ["audits", "calls", "conversations", "coverage", "criteria", "messages", "runs"]


def rows(path):
    if path.suffix == ".parquet":
        table = duckdb.sql(f"SELECT COLUMNS(*)::VARCHAR FROM '{path}'")
        return [dict(zip(table.columns, row, strict=True)) for row in table.fetchall()]
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return mixed_run(tmp_path_factory.mktemp("mixed") / STORE).store


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl"])
def test_a_file_holds_the_conversations_with_a_column_for_each_trait(mixed, kind):
    (path,) = export(mixed, Path(f"out.{kind}"))
    found = rows(path)
    assert sorted(row["verdict"] for row in found) == ["fail"] * 4 + ["pass"] * 2 + ["unknown"]
    assert {(row["persona"], float(row["patience"])) for row in found} == {("calm", 0.5), ("hurried", 0.1)}
    assert [row["criteria_met"] for row in found if row["verdict"] == "unknown"] == ["" if kind == "csv" else None]


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl"])
def test_no_transcripts_leaves_out_all_that_was_said(mixed, kind):
    whole = export(mixed, Path("whole"), file_format=kind)
    bare = export(mixed, Path("bare"), file_format=kind, transcripts=False)
    assert sorted(path.stem for path in bare) == TABLES
    assert [path.stem for path in whole if SAID not in str(rows(path))] == ["coverage"]
    assert not [path for path in bare if SAID in str(rows(path))]
    assert [len(rows(path)) for path in bare] == [len(rows(path)) for path in whole]


def test_csv_cells_are_never_formulas():
    starts = ["=1+1", "+1", "-1+2", "@SUM(A1)", "\t=1", "\r=1", "  =1", "＝1"]

    def start_with_a_formula(conversation):
        conversation.messages[0].content = f"{starts[conversation.attempt]}Refund my {SAID}"

    personas = [{"name": "=p", "traits": {"=t": 0.5}}]
    stored_run(lambda case: "pass", adjust=start_with_a_formula, repeat=len(starts), personas=personas)
    tables = {path.stem: rows(path) for path in export(STORE, Path("out"))}
    opening = {row["content"] for row in tables["messages"] if row["position"] == tables["messages"][0]["position"]}
    assert opening == {f"'{start}Refund my {SAID}" for start in starts}
    assert (tables["conversations"][0]["persona"], tables["conversations"][0]["'=t"]) == ("'=p", "0.5")


def test_other_formats_keep_text_exactly():
    markup_run()
    for kind in ("parquet", "jsonl"):
        (path,) = export(STORE, Path(f"it's.{kind}"), table="messages")
        assert rows(path.rename(f"plain.{kind}"))[0]["content"] == f"{MARKUP}Refund my {SAID}"


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("out.xlsx", {}, "Choose from: csv, parquet, jsonl"),
        ("out.csv", {"file_format": "parquet"}, "not the name of a parquet file"),
        ("out.duckdb", {"file_format": "csv"}, "not the name of a csv file"),
        ("out.csv", {"table": "mesages"}, "Did you mean 'messages'"),
        ("out.csv", {"run": "zzz"}, "no run starts with"),
    ],
)
def test_mistakes_are_named_and_write_nothing(mixed, out, options, message):
    with pytest.raises(InputError, match=message):
        export(mixed, Path(out), **options)
    assert not Path(out).exists()


def test_the_command_exports_one_run_or_all(cli):
    first = mixed_run()
    stored_run(lambda case: "pass")
    for arguments, count in (([], 8), ([first.run_id[:6]], 7), (["all"], 15)):
        done = cli("export", *arguments, "--out", "out.jsonl")
        assert (done.returncode, done.stdout.strip()) == (0, "out.jsonl")
        assert len(rows(Path("out.jsonl"))) == count
