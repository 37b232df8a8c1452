"""The phrases that several outputs share: the cost, and the gate's verdict."""

from evalmatrix.results.gate import FAILED, PASSED, UNDECIDED, Gate
from evalmatrix.results.summary import State, Usage
from evalmatrix.text import counted

SIGNS = {"pass": "✓", "fail": "✕", "unknown": "?", "missing": "–"}
GATE_WORDS = {PASSED: "Passed", FAILED: "Failed", UNDECIDED: "Undecided"}
GATE_STATES: dict[int, State] = {PASSED: "pass", FAILED: "fail", UNDECIDED: "unknown"}


def gate_line(gate: Gate) -> str:
    """The last line of a command, which explains its exit code."""
    if gate.exit_code == UNDECIDED and gate.has_failures and not gate.must_fail:
        return f"{gate.reason}. The gate is undecided"
    return f"{GATE_WORDS[FAILED if gate.must_fail else gate.exit_code].upper()}: {gate.reason}"


def dollars(amount: float) -> str:
    if amount >= 1 or amount == 0:
        return f"${amount:,.2f}"
    return f"${amount:.4f}" if amount >= 0.0001 else "under $0.0001"


def cost_text(usage: Usage) -> str:
    """The amount alone. It never passes a part off as the whole."""
    if usage.cost is None:
        return "unknown" if usage.calls else dollars(0)
    return ("at least " if usage.unpriced else "") + dollars(usage.cost)


def cost_sentence(usage: Usage) -> str:
    """As in `cost: at least $0.0312 for 9 model calls and 4,100 tokens; 2 unpriced`."""
    used = f"{counted(usage.calls, 'model call')} and {counted(usage.tokens, 'token')}"
    return f"cost: {cost_text(usage)} for {used}" + (f"; {usage.unpriced:,} unpriced" if usage.unpriced else "")


def reuse_sentence(carried: int, rejudged: int, played: int) -> str:
    return f"reuse: {carried:,} carried over, {rejudged:,} judged again, {played:,} played"
