"""The executor for a Ray cluster."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import secrets
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evograft.core.errors import UNBOUNDED, InputError, check_number, missing_extra
from evograft.core.protocols import Need, PoolName
from evograft.core.secrets import is_secret_name
from evograft.core.text import as_list, one_line
from evograft.executors.files import DriverEnvironment
from evograft.executors.pool import Pool, WorkerPool, WorkerTransport
from evograft.executors.threads import call_locally
from evograft.sandbox.settings import Sandbox

CALLS = 128  # rollouts mostly wait for a model, so one process holds many

MB = 2**20
LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # at 0, Ray does not look for an outside address
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_HEAD = """
import sys, ray
started = ray.init("local", include_dashboard=False, log_to_driver=False, logging_level="ERROR")
print("\\naddress", started.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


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
        check_number("patience", patience, 0.001, UNBOUNDED)
        self._ship = [Path(each).expanduser().absolute() for each in as_list(ship)]
        if missing := next((each for each in self._ship if not each.exists()), None):
            raise InputError(f"{missing} cannot be shipped: there is no such file or folder.")
        if not find_spec("ray"):
            raise missing_extra("The executor `ray`", "ray")
        self._env, self._patience = as_list(env), patience
        self._crews: dict[PoolName, WorkerPool] = {}
        self._held = ExitStack()

    async def open(self, needs: Mapping[PoolName, Need]) -> None:
        crews = self._crews = {
            name: WorkerPool(need, self._patience) for name, need in needs.items()
        }
        cluster: RayCluster = await call_locally(self._held.enter_context, joined())
        origin = await call_locally(self._origin, cluster)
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
            await call_locally(self._held.close)

    def _origin(self, cluster: RayCluster) -> DriverEnvironment:
        token = self._held.enter_context(tempfile.NamedTemporaryFile(prefix="evograft-"))  # noqa: SIM115
        held = (each for crew in self._crews.values() for each in crew.packer.standing)
        passed = [name for each in held if isinstance(each, Sandbox) for name in each.env]
        return DriverEnvironment.here(
            Path(token.name), self._ship, [*self._env, *passed, *cluster.withheld]
        )

    def _filled(self, name: PoolName, need: Need, cluster: RayCluster) -> tuple[int, int, Pool]:
        """How many workers, and how many calls for each."""
        pool, waits = self._pools[name] or Pool(), name == "rollouts"
        workers = pool.workers or math.ceil(need.slots / (pool.calls or (CALLS if waits else 1)))
        if waits and not (pool.workers or pool.calls):
            workers = max(workers, min(need.slots, len(cluster.nodes())))
        # With room to spare, the others take over at once from a worker that is lost.
        calls = pool.calls or (max(CALLS, math.ceil(need.slots / workers)) if waits else 1)
        return workers, calls, replace(pool, cpus=int(not waits)) if pool.cpus is None else pool


@dataclass(frozen=True)
class RayCluster:
    """`withheld` are variables that a local one was not given, lest it log them."""

    is_local: bool = False
    withheld: Sequence[str] = ()

    def nodes(self) -> list[dict[str, float]]:
        """The resources of those that take work."""
        alive, spared = _alive(), _spared()
        return [resources for node, resources in alive.items() if node not in spared]

    def hire(self, pool: Pool) -> WorkerTransport:
        from evograft.executors.ray_actor import RayActorTransport

        where = {"ray.io/node-id": f"!in({','.join(spared)})"} if (spared := _spared()) else {}
        memory = int(pool.memory_mb * MB)
        return RayActorTransport(
            num_cpus=pool.cpus, num_gpus=pool.gpus, memory=memory, label_selector=where
        )

    def check_room(self, name: str, pool: Pool) -> None:
        """Any other cluster may yet grow."""
        asked = {"CPU": pool.cpus or 0, "GPU": pool.gpus, "memory": pool.memory_mb * MB}
        if self.is_local and any(self.nodes()[0].get(k, 0) < v for k, v in asked.items()):
            raise InputError(self.lacks(name, pool))

    def lacks(self, name: str, pool: Pool) -> str:
        most = [max(node.get(k, 0) for node in self.nodes()) for k in ("CPU", "GPU", "memory")]
        return (
            f"A worker for {name} asks for cpus={pool.cpus:g}, gpus={pool.gpus:g} and "
            f"memory_mb={pool.memory_mb:g}. The largest node has {most[0]:g}, {most[1]:g} and "
            f"{most[2] // MB:g}. Ask for less (--pool, or Pool in Python), or add or free a node."
        )


def _alive() -> dict[str, dict[str, float]]:
    import ray

    return {each["NodeID"]: each["Resources"] for each in ray.nodes() if each["Alive"]}  # type: ignore[no-untyped-call]


def _spared() -> list[str]:
    """A head is given no CPU to keep work off it, but Ray would put there what asks for none."""
    alive = _alive()
    idle = [node for node, resources in alive.items() if not resources.get("CPU")]
    return idle if len(idle) < len(alive) else []


class _RayConnection:
    """A process has one connection to Ray, however many runs use it."""

    lock, held = threading.Lock(), ExitStack()
    cluster, users = RayCluster(), 0


@contextmanager
def joined() -> Iterator[RayCluster]:
    with _RayConnection.lock:
        if not _RayConnection.users:
            _RayConnection.cluster = _RayConnection.held.enter_context(_connected())
        _RayConnection.users += 1
    try:
        yield _RayConnection.cluster
    finally:
        with _RayConnection.lock:
            _RayConnection.users -= 1
            if not _RayConnection.users:
                _RayConnection.held.close()


@contextmanager
def _connected() -> Iterator[RayCluster]:
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield RayCluster()
        return
    with ExitStack() as held:
        cluster = RayCluster()
        if not (address := os.environ.get("RAY_ADDRESS", "").strip()) or address == "local":
            own = (name for name in os.environ if not name.startswith("RAY_"))
            cluster = RayCluster(True, ["HOME", *filter(is_secret_name, own)])
            address = held.enter_context(_local_head(cluster.withheld))
        import ray
        from ray._private import ray_constants

        if cluster.is_local:  # Ray reads LOOPBACK when it is imported, which may have happened
            held.callback(
                setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER
            )
            ray_constants.ENABLE_RAY_CLUSTER = False
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray's share no class
            raise InputError(
                f"Ray at {address} cannot be joined: {one_line(str(error), 400)} "
                "Check RAY_ADDRESS, or unset it to use this machine alone."
            ) from None
        held.callback(ray.shutdown)
        yield cluster


@contextmanager
def _local_head(withheld: Sequence[str]) -> Iterator[str]:
    """In a process of its own, which ends with ours, and has an environment of its own."""
    given = {**os.environ, **_QUIET, **_authentication(), LOOPBACK: "0"}
    given = {k: v for k, v in given.items() if k not in (*withheld, "RAY_ADDRESS")}
    with tempfile.TemporaryDirectory(prefix="evograft-") as home, tempfile.TemporaryFile() as log:
        # Without this file, Ray asks the metadata addresses of clouds where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with subprocess.Popen(
            [sys.executable, "-P", "-c", _HEAD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=given | {"HOME": home},
            text=True,
            start_new_session=True,  # Ctrl-C is for the run, which then closes it
        ) as head:
            said = (line.split()[1] for line in head.stdout or () if line.startswith("address "))
            if not (address := next(said, None)):
                log.seek(0)
                last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise InputError(f"A local Ray could not start. {one_line(last, 400)}")
            yield address


def _authentication() -> dict[str, str]:
    """Both ends need one token. The user's own serves, if there is one."""
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & {*os.environ}:
        if (saved := Path.home() / ".ray" / "auth_token").exists():
            return {"RAY_AUTH_TOKEN_PATH": str(saved)}
        return {"RAY_AUTH_TOKEN": os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))}
    return {}
