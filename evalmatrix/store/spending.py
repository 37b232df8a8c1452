"""What a capped run has spent. It is noted as the run goes, because a crash loses unfinished conversations' calls."""

from pathlib import Path

from evalmatrix.records import Annotation
from evalmatrix.store.journal import Journal
from evalmatrix.store.reader import querying

_KIND = "spent"
_RECORDED = "SELECT sum(tokens_in + tokens_out), sum(cost) FROM calls WHERE run_id = $1"
_LAST_NOTED = """
    SELECT (value->>'tokens')::DOUBLE, (value->>'cost')::DOUBLE FROM annotations
    WHERE run_id = $1 AND kind = $2 ORDER BY recorded_at DESC LIMIT 1"""


def note_spending(journal: Journal, run_id: str, tokens: float, cost: float) -> None:
    value = {"tokens": tokens, "cost": cost}
    journal.write(Annotation(run_id=run_id, case_id="", execution_id="", kind=_KIND, value=value))


def spent_so_far(store: Path, run_id: str) -> tuple[float, float]:
    """Tokens and dollars: the run's recorded calls or its last note, whichever is more."""
    with querying(store) as db:
        rows = db.execute(f"({_RECORDED}) UNION ALL ({_LAST_NOTED})", [run_id, _KIND]).fetchall()
    return max(tokens or 0 for tokens, _ in rows), max(cost or 0 for _, cost in rows)
