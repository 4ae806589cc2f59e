"""The executor for a Ray cluster."""

from __future__ import annotations

import asyncio
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evograft.core.errors import HUGE, InputError, check_number, missing_extra
from evograft.core.protocols import Need, PoolName
from evograft.core.text import listed
from evograft.executors.ray.cluster import Cluster, joined
from evograft.executors.remote.crew import Crew
from evograft.executors.remote.origin import Origin
from evograft.executors.remote.pool import Pool
from evograft.executors.sandbox.settings import Sandbox
from evograft.executors.threads import here

CALLS = 128  # rollouts mostly wait for a model, so one process holds many


class Ray:
    """Joins the cluster that `RAY_ADDRESS` names, or else starts one on this machine.

    `ship` names files and folders that your functions open, and `env` variables that they read.
    The run stops if a pool has had no worker for `patience` seconds.
    """

    def __init__(
        self,
        *,
        rollouts: Pool | None = None,
        evaluations: Pool | None = None,
        training: Pool | None = None,
        ship: Iterable[str | os.PathLike[str]] = (),
        env: Iterable[str] = (),
        patience: float = 120.0,
    ) -> None:
        self._pools = {"rollouts": rollouts, "evaluations": evaluations, "training": training}
        for name, pool in self._pools.items():
            if not isinstance(pool, Pool | None):
                raise InputError(f"{name} must be like Pool(cpus=2), not {pool!r:.60}.")
        check_number("patience", patience, 0.001, HUGE)
        self._ship = [Path(each).expanduser().absolute() for each in listed(ship)]
        if missing := next((each for each in self._ship if not each.exists()), None):
            raise InputError(f"{missing} cannot be shipped: there is no such file or folder.")
        if not find_spec("ray"):
            raise missing_extra("The executor `ray`", "ray")
        self._env, self._patience = listed(env), patience
        self._crews: dict[PoolName, Crew] = {}
        self._held = ExitStack()

    async def open(self, needs: Mapping[PoolName, Need]) -> None:
        crews = self._crews = {name: Crew(need, self._patience) for name, need in needs.items()}
        cluster: Cluster = await here(self._held.enter_context, joined())
        origin = await here(self._origin, cluster)
        pools = {name: self._filled(name, need, cluster) for name, need in needs.items()}
        for name, (_, calls, pool) in pools.items():
            cluster.check_room(name, pool)
            crews[name].begin(origin, partial(cluster.hire, pool), calls, cluster.lacks(name, pool))
            crews[name].add(1)  # every pool has one before any has two, or some might get none
        for name, (workers, _, _) in pools.items():
            crews[name].add(workers - 1)
        for crew in crews.values():
            await crew.staffed()

    async def call(self, pool: PoolName, function: Callable[..., Any], *arguments: Any) -> Any:
        return await self._crews[pool].call(function, arguments)

    async def close(self) -> None:
        crews, self._crews = self._crews, {}
        try:
            await asyncio.gather(*(crew.disband() for crew in crews.values()))
        finally:
            await here(self._held.close)

    def _origin(self, cluster: Cluster) -> Origin:
        token = self._held.enter_context(tempfile.NamedTemporaryFile(prefix="evograft-"))  # noqa: SIM115
        held = (each for crew in self._crews.values() for each in crew.packer.standing)
        passed = [name for each in held if isinstance(each, Sandbox) for name in each.env]
        return Origin.here(Path(token.name), self._ship, [*self._env, *passed, *cluster.withheld])

    def _filled(self, name: PoolName, need: Need, cluster: Cluster) -> tuple[int, int, Pool]:
        """How many workers, and how many calls for each."""
        pool, waits = self._pools[name] or Pool(), name == "rollouts"
        workers = pool.workers or math.ceil(need.slots / (pool.calls or (CALLS if waits else 1)))
        if waits and not (pool.workers or pool.calls):
            workers = max(workers, min(need.slots, len(cluster.nodes())))
        # With room to spare, the others take over at once from a worker that is lost.
        calls = pool.calls or (max(CALLS, math.ceil(need.slots / workers)) if waits else 1)
        return workers, calls, replace(pool, cpus=int(not waits)) if pool.cpus is None else pool
