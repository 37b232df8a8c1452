"""How a run is carried out, as opposed to what it tests."""

import re
from pathlib import Path
from typing import Self

from pydantic import field_validator, model_validator

from evalmatrix.spec.strict import Count, Name, Names, Positive, Strict, problem

MAX_SHARDS, MAX_WORKERS = 1000, 128


class RunOptions(Strict):
    filters: Names = []
    cells: list[tuple[str, str, str]] | None = None  # agent, persona and scenario
    concurrency: Count | None = None
    resume: bool | str = False  # true for the experiment's latest run, or a run id
    retry_agent_errors: bool = False
    until_decided: bool = False
    baseline: str | Path | None = None
    dry_run: bool = False
    max_cost: Positive | None = None  # US dollars
    max_tokens: Count | None = None
    shard: str | None = None
    workers: Count | None = None
    scheduler: Name | None = None

    @field_validator("shard")
    @classmethod
    def _read_shard(cls, shard: str | None) -> str | None:
        if shard is None:
            return None
        numbers = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", shard)
        if not numbers or not 1 <= int(numbers[1]) <= int(numbers[2]) <= MAX_SHARDS:
            raise problem(f"expected I/N such as 1/4, with I from 1 to N and N up to {MAX_SHARDS:,}, not {shard!r}")
        return f"{int(numbers[1])}/{int(numbers[2])}"

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.retry_agent_errors and not self.resume:
            raise problem("retrying agent errors belongs to a resumed run: add `--resume`")
        if self.workers and self.scheduler:
            raise problem("`--workers` starts a cluster and `--scheduler` joins one: give one of them")
        if self.workers and self.workers > MAX_WORKERS:
            raise problem(f"the limit is {MAX_WORKERS} workers, and each plays many conversations at once", "workers")
        if self.shard and self.until_decided:
            raise problem("`--until-decided` needs every result before each round, and shards do not share theirs")
        return self

    @property
    def caps(self) -> dict[str, float]:
        return {name: cap for name, cap in (("tokens", self.max_tokens), ("cost", self.max_cost)) if cap}
