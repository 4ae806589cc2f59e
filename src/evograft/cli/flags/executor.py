"""The flags that say where calls run, as a run's folder keeps them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_args

from evograft.cli.flags.config import settings_in
from evograft.core.errors import InputError, unknown_name
from evograft.core.protocols import Executor, PoolName


@dataclass(frozen=True, kw_only=True)
class ExecutorFlags:
    executor: str | None = None
    pool: Sequence[str] = ()
    ship: Sequence[str] = ()

    def chosen_executor(self) -> str | Executor:
        if self.executor is None and (self.pool or self.ship):
            raise InputError("--pool and --ship are for a cluster. Add --executor ray.")
        if self.executor != "ray":
            return self.executor or "threads"
        from evograft.executors import Pool, Ray

        known = [f"{name}.{each.name}" for name in get_args(PoolName) for each in fields(Pool)]
        if malformed := next((each for each in self.pool if "=" not in each), None):
            raise InputError(f"--pool is like evaluations.cpus=4, not {malformed!r:.60}.")
        asked: dict[str, Any] = {}
        for key, value in settings_in(self.pool).items():
            if key not in known:
                raise unknown_name("setting of a pool", key, known)
            name, _, part = key.partition(".")
            asked.setdefault(name, {})[part] = value
        pools: dict[str, Any] = {name: Pool(**each) for name, each in asked.items()}
        return Ray(**pools, ship=self.ship)

    def shipped_paths(self) -> dict[str, Any]:
        return {"ship": [str(Path(path).expanduser().absolute()) for path in self.ship]}
