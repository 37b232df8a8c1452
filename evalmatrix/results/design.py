"""Which traits a run varied in a way that lets their effects be told apart."""

import math
import shlex
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from evalmatrix.results.cells import Matrix
from evalmatrix.spec.persona import CATEGORICAL_FIELDS
from evalmatrix.stats.intervals import Array


@dataclass
class Design:
    levels: pd.DataFrame  # a row for each persona and a column for each swept trait
    bases: Array  # the number of each persona's written persona
    sampled: bool = False

    @cached_property
    def points(self) -> Array:
        """The number of each persona's combination of levels."""
        return self._numbered(list(self.levels.columns))

    def alike_but_for(self, trait: str) -> Array:
        """A number that is shared by the personas with which it is fair to compare each one."""
        held = [] if self.sampled else [name for name in self.levels.columns if name != trait]
        return np.asarray(self._numbered(held) * (self.bases.max() + 1) + self.bases)

    def _numbered(self, traits: list[str]) -> Array:
        if not traits:
            return np.zeros(len(self.levels), int)
        return self.levels.groupby([self.levels[name].to_numpy() for name in traits], dropna=False).ngroup().to_numpy()


@dataclass(frozen=True)
class Confounding:
    """Traits that differ only between written personas, and the options of `run` that would separate them."""

    traits: list[str]
    options: str


def design_of(matrix: Matrix) -> tuple[Design, Confounding | None]:
    personas, resolved = matrix.personas, matrix.run.resolved
    written = matrix.cells.drop_duplicates("persona").set_index("persona")["base_persona"]
    bases = pd.factorize(written.reindex(personas.index))[0]
    within = personas.groupby(bases).nunique().max()
    swept = [name for name in personas.columns if within[name] > 1]
    # A trait that only some personas have is a difference between them too.
    played = personas[personas.index.isin(matrix.results.outcomes["persona"])]
    differing = [name for name in personas if name not in swept and played[name].nunique(dropna=False) > 1]
    backgrounds = {persona.get("background") for persona in resolved.get("personas") or []}
    if not swept and len(differing) == len(backgrounds) == 1 and personas[differing[0]].nunique() > 1:
        # Written personas that differ in nothing else are a sweep by hand.
        return Design(personas[differing], 0 * bases), None
    levels = personas[swept]
    whole_grid = len(levels.dropna().drop_duplicates()) == math.prod(levels.nunique())
    design = Design(levels, bases, bool(swept) and ("sample" in (resolved.get("sweep") or {}) or not whole_grid))
    return design, _confounding(personas[differing]) if differing else None


def _confounding(personas: pd.DataFrame) -> Confounding | None:
    numeric = [name for name in personas if name not in CATEGORICAL_FIELDS]
    span = "0:1" if len(numeric) > 2 else "0:1:0.25"
    axes = dict.fromkeys(numeric, span)
    axes |= {name: ",".join(personas[name].dropna().unique()) for name in personas if name not in numeric}
    options = [f"--sweep {shlex.quote(f'{name}={levels}')}" for name, levels in axes.items()]
    sample = [f"--sample {10 * len(axes)}"] if len(numeric) > 2 else []
    return Confounding(list(map(str, personas)), " ".join(options + sample))
