# TEMPORARY
from typing import Any

from evalmatrix.llm.admission import PlannedCall, RunAdmission

Ask = PlannedCall
Meter = RunAdmission
Usage: Any = lambda answered: "unbilled"  # noqa: E731
