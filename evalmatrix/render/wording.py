"""The phrases that several outputs share: the cost, and the gate's verdict."""

from evalmatrix.results.gate import FAILED, PASSED, UNDECIDED, Gate
from evalmatrix.results.summary import Spend, State
from evalmatrix.text import counted

SIGNS = {"pass": "✓", "fail": "✕", "unknown": "?", "missing": "–"}
GATE_WORDS = {PASSED: "Passed", FAILED: "Failed", UNDECIDED: "Undecided"}
GATE_STATES: dict[int, State] = {PASSED: "pass", FAILED: "fail", UNDECIDED: "unknown"}


def gate_line(gate: Gate) -> str:
    """The last line of a command, which explains its exit code."""
    return f"{GATE_WORDS[gate.exit_code].upper()}: {gate.reason}"


def dollars(amount: float) -> str:
    if amount >= 1 or amount == 0:
        return f"${amount:,.2f}"
    return f"${amount:.4f}" if amount >= 0.0001 else "under $0.0001"


def cost_text(spend: Spend) -> str:
    """The amount alone. It never passes a part off as the whole."""
    if spend.cost is None:
        return "unknown" if spend.unpriced else dollars(0)
    return ("at least " if spend.unpriced else "") + dollars(spend.cost)


def cost_sentence(spend: Spend) -> str:
    """As in `cost: at least $0.0312 for 9 model calls and 4,100 tokens; 2 unpriced`."""
    used = f"{counted(spend.calls, 'model call')} and {counted(spend.tokens, 'token')}"
    return f"cost: {cost_text(spend)} for {used}" + (f"; {spend.unpriced:,} unpriced" if spend.unpriced else "")
