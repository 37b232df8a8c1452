"""Dividing a matrix between shards that never talk to each other."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

from evalmatrix.errors import InputError
from evalmatrix.records import PlannedCase, Run, ShardMatrix
from evalmatrix.spec.matrix import Case, Cell, case_id, cases_of, variations_of


def shard_numbers(shard: str | None) -> tuple[int, int]:
    """Which shard this is, from 1, and how many there are."""
    index, _, count = (shard or "1/1").partition("/")
    return int(index), int(count)


class Division:
    """The same on every machine, whatever order the experiment lists things in."""

    def __init__(self, cells: Sequence[Cell], repeat: int, shard: str) -> None:
        index, count = shard_numbers(shard)
        self._cells, self._repeat = sorted(cells, key=lambda cell: cell.key), repeat
        loads = [(0, number) for number in range(1, count + 1)]
        self.own: set[str] = set()
        self.own_variations: set[tuple[str, int]] = set()
        digest = hashlib.sha256()
        for group in sorted(self._groups(), key=len, reverse=True):
            load, number = loads[0]
            heapq.heapreplace(loads, (load + len(group), number))
            ids = [case.id for case in group]
            digest.update(f"{number}{ids}".encode())
            if number == index:
                self.own.update(ids)
                self.own_variations.update((c.cell.scenario.name, c.variation) for c in group if c.variation)
        self.digest = digest.hexdigest()[:16]

    def matrix(self) -> ShardMatrix:
        return ShardMatrix(
            repeat=self._repeat,
            personas={cell.persona.name: (cell.base_persona, cell.persona.levels) for cell in self._cells},
            cells=[(*cell.key, variations_of(cell)) for cell in self._cells],
        )

    def _groups(self) -> list[list[Case]]:
        """Shards cannot wait for each other, so a lock's cases stay together. So do those that share a rewording."""
        leader: dict[str, str] = {}

        def root(lock: str) -> str:
            while leader.setdefault(lock, lock) != lock:
                lock = leader[lock]
            return lock

        for cell in self._cells:
            for lock in cell.scenario.locks:
                leader[root(lock)] = root(cell.scenario.locks[0])
        groups: defaultdict[object, list[Case]] = defaultdict(list)
        for position, case in enumerate(cases_of(self._cells, range(self._repeat))):
            scenario = case.cell.scenario
            if scenario.locks:
                groups[root(scenario.locks[0])].append(case)
            else:
                groups[(scenario.name, case.variation) if case.variation else position].append(case)
        return list(groups.values())


def own_cases(run: Run, cells: Sequence[Cell], repeat: int) -> set[str] | None:
    """The ids of a shard's cases, or None for a whole run. Notes the division in the run's details."""
    if not (shard := run.details.shard):
        return None
    division = Division(cells, repeat, shard)
    if run.details.division not in (None, division.digest):
        raise InputError(f"cannot resume shard {shard}: its `locks` have changed how the cases are divided")
    run.details.division, run.details.matrix = division.digest, division.matrix()
    run.details.variations = sorted(division.own_variations)
    return division.own


def whole_plan(shard: Run, run_id: str) -> Iterator[PlannedCase]:
    """The cases of all shards, as any one of them knows them."""
    matrix = shard.details.matrix
    assert matrix is not None
    for agent, persona, scenario, variations in matrix["cells"]:
        base_persona, traits = matrix["personas"][persona]
        for attempt in range(matrix["repeat"]):
            for variation in range(variations):
                yield PlannedCase(
                    run_id=run_id,
                    case_id=case_id(agent, persona, scenario, variation, attempt),
                    agent=agent,
                    persona=persona,
                    scenario=scenario,
                    variation=variation,
                    attempt=attempt,
                    base_persona=base_persona,
                    traits=traits,
                )
