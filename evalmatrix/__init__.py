"""Test conversational AI agents: every persona against every scenario, audited every turn."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalmatrix.agents.session import Session as Session
    from evalmatrix.api import arun as arun
    from evalmatrix.api import audit as audit
    from evalmatrix.api import load as load
    from evalmatrix.api import merge as merge
    from evalmatrix.api import run as run
    from evalmatrix.assist.explore import explore as explore
    from evalmatrix.assist.generate import generate as generate
    from evalmatrix.assist.harden import harden as harden
    from evalmatrix.assist.replay import replay as replay
    from evalmatrix.assist.replay import save_regression as save_regression
    from evalmatrix.assist.triage import triage as triage
    from evalmatrix.errors import EvalmatrixError as EvalmatrixError
    from evalmatrix.errors import InputError as InputError
    from evalmatrix.files.experiment import Experiment as Experiment
    from evalmatrix.files.experiment import load_experiment as load_experiment
    from evalmatrix.judging.verdict import Finding as Finding
    from evalmatrix.render.files import write_reports as write_reports
    from evalmatrix.render.results import Results as Results
    from evalmatrix.spec.criterion import Criterion as Criterion
    from evalmatrix.spec.persona import Persona as Persona
    from evalmatrix.spec.scenario import Scenario as Scenario
    from evalmatrix.trust.calibrate import calibrate as calibrate
    from evalmatrix.trust.label import label as label
    from evalmatrix.trust.override import override as override
    from evalmatrix.trust.review import review as review

# Imported on first use, so that `evalmatrix --help` and pytest's start-up pay for none of it.
_HOMES = {
    "Criterion": "spec.criterion",
    "EvalmatrixError": "errors",
    "Experiment": "files.experiment",
    "Finding": "judging.verdict",
    "InputError": "errors",
    "Persona": "spec.persona",
    "Results": "render.results",
    "Scenario": "spec.scenario",
    "Session": "agents.session",
    "arun": "api",
    "audit": "api",
    "calibrate": "trust.calibrate",
    "explore": "assist.explore",
    "generate": "assist.generate",
    "harden": "assist.harden",
    "label": "trust.label",
    "override": "trust.override",
    "review": "trust.review",
    "load": "api",
    "load_experiment": "files.experiment",
    "merge": "api",
    "replay": "assist.replay",
    "run": "api",
    "save_regression": "assist.replay",
    "triage": "assist.triage",
    "write_reports": "render.files",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'evalmatrix' has no attribute {name!r}")
        return getattr(importlib.import_module(f"evalmatrix.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
