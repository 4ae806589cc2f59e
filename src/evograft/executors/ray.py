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
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evograft.core.errors import UNBOUNDED, InputError, WorkerLost, check_number, missing_extra
from evograft.core.paths import user_path
from evograft.core.protocols import Need, PoolName
from evograft.core.secrets import is_secret_name
from evograft.core.text import as_list, one_line
from evograft.executors.channel import ChannelMessage
from evograft.executors.files import DriverEnvironment
from evograft.executors.pool import Pool, WorkerPool
from evograft.executors.threads import call_locally
from evograft.executors.worker import RemoteWorker
from evograft.sandbox.settings import Sandbox

ROLLOUTS_PER_WORKER = 128  # rollouts mostly wait for a model, so one process holds many
POLL_SECONDS = 10.0
MB = 2**20
LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # at 0, Ray does not look for an outside address
_QUIET_VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# Ray must retry nothing: it would pay for a call twice, and the driver would not know.
_ACTOR_OPTIONS = {
    "max_restarts": 0,
    "max_task_retries": 0,
    "max_concurrency": 2,
    "enable_task_events": False,
    "scheduling_strategy": "SPREAD",
}
_HEAD_SCRIPT = """
import sys, ray
started = ray.init("local", include_dashboard=False, log_to_driver=False, logging_level="ERROR")
print("\\naddress", started.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


class Ray:
    """Runs a run's functions on the cluster at `RAY_ADDRESS`, or on one that it starts locally.

    Args:
        rollouts: The pool for calls on tasks, such as `run` and `reward`.
        evaluations: The pool for evaluating programs.
        training: The pool for a learner's updates.
        ship: Files and folders that your functions open, to copy to each node.
        env: The names of variables that your functions read, to set on each worker.
        patience: The run stops if a pool has had no worker for so many seconds.

    Example:
        evolve(tasks, reward, agent=agent, executor=Ray(rollouts=Pool(workers=4)))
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
        self._settings = {"rollouts": rollouts, "evaluations": evaluations, "training": training}
        for name, pool in self._settings.items():
            if not isinstance(pool, Pool | None):
                raise InputError(f"{name} must be like Pool(cpus=2), not {pool!r:.60}.")
        check_number("patience", patience, 0.001, UNBOUNDED)
        self._ship = [user_path(each).absolute() for each in as_list(ship)]
        if missing := next((each for each in self._ship if not each.exists()), None):
            raise InputError(f"{missing} cannot be shipped: there is no such file or folder.")
        if not find_spec("ray"):
            raise missing_extra("The executor `ray`", "ray")
        self._env, self._patience = as_list(env), patience
        self._pools: dict[PoolName, WorkerPool] = {}
        self._resources = ExitStack()

    async def open(self, needs: Mapping[PoolName, Need]) -> None:
        self._pools = {name: WorkerPool(need, self._patience) for name, need in needs.items()}
        cluster: RayCluster = await call_locally(self._resources.enter_context, _share_connection())
        driver = await call_locally(self._capture_driver, cluster)
        sizes = {name: self._size_pool(name, need) for name, need in needs.items()}
        for name, (_, calls, settings) in sizes.items():
            cluster.check_room(name, settings)
            launch, advice = partial(RayActorTransport, settings), _describe_room(name, settings)
            self._pools[name].configure(driver, launch, calls, advice)
            self._pools[name].add(1)  # every pool has one before any has two, or some get none
        for name, (workers, _, _) in sizes.items():
            self._pools[name].add(workers - 1)
        for pool in self._pools.values():
            await pool.wait_until_ready()

    async def call(self, pool: PoolName, function: Callable[..., Any], *arguments: Any) -> Any:
        return await self._pools[pool].call(function, arguments)

    async def close(self) -> None:
        pools, self._pools = self._pools, {}
        try:
            await asyncio.gather(*(pool.close() for pool in pools.values()))
        finally:
            await call_locally(self._resources.close)

    def _capture_driver(self, cluster: RayCluster) -> DriverEnvironment:
        marker = self._resources.enter_context(tempfile.NamedTemporaryFile(prefix="evograft-"))  # noqa: SIM115
        shared = (each for pool in self._pools.values() for each in pool.serializer.shared)
        passed = [name for each in shared if isinstance(each, Sandbox) for name in each.env]
        return DriverEnvironment.capture(
            Path(marker.name), self._ship, [*self._env, *passed, *cluster.withheld]
        )

    def _size_pool(self, name: PoolName, need: Need) -> tuple[int, int, Pool]:
        """Return a pool's number of workers, the calls for each, and its settings with `cpus`."""
        pool, is_rollouts = self._settings[name] or Pool(), name == "rollouts"
        usual_calls = ROLLOUTS_PER_WORKER if is_rollouts else 1
        workers = pool.workers or math.ceil(need.slots / (pool.calls or usual_calls))
        if is_rollouts and not (pool.workers or pool.calls):
            workers = max(workers, min(need.slots, len(_list_nodes())))
        # With spare slots, the other workers take over at once from one that is lost.
        calls = pool.calls or (
            max(usual_calls, math.ceil(need.slots / workers)) if is_rollouts else 1
        )
        cpus = int(not is_rollouts) if pool.cpus is None else pool.cpus
        return workers, calls, replace(pool, cpus=cpus)


class EvograftWorker:
    """The Ray actor that holds a `RemoteWorker`. Process lists show this class's name."""

    def __init__(self) -> None:
        self._channel = RemoteWorker().channel

    def post(self, messages: list[ChannelMessage]) -> None:
        self._channel.deliver(messages)

    def fetch(self) -> list[ChannelMessage]:
        return self._channel.take_outgoing(POLL_SECONDS)


@cache
def _get_actor_class() -> Any:
    import ray

    return ray.remote(EvograftWorker)


class RayActorTransport:
    """Starts a worker's actor and carries its messages. Ray places it, and reports its loss."""

    def __init__(self, pool: Pool) -> None:
        excluded = ",".join(_find_excluded_nodes())
        actor_class = _get_actor_class().options(
            num_cpus=pool.cpus,
            num_gpus=pool.gpus,
            memory=int(pool.memory_mb * MB),
            label_selector={"ray.io/node-id": f"!in({excluded})"} if excluded else {},
            **_ACTOR_OPTIONS,
        )
        self._actor = actor_class.remote()
        self._lock, self._killed = threading.Lock(), Future[None]()

    def post(self, messages: list[ChannelMessage]) -> None:
        self._call("post", messages)

    def fetch(self) -> list[ChannelMessage]:
        return self._call("fetch")  # type: ignore[no-any-return]

    def kill(self) -> None:
        import ray

        with self._lock, suppress(ray.exceptions.RayError):
            if not self._killed.done():
                self._killed.set_result(None)
                ray.kill(self._actor)

    def _call(self, method: str, *arguments: Any) -> Any:
        import ray

        try:
            with self._lock:  # after a shutdown, a call would have Ray start a cluster by itself
                if self._killed.done():
                    raise WorkerLost("It was shut down.")
                answer = getattr(self._actor, method).remote(*arguments).future()
            wait([answer, self._killed], return_when=FIRST_COMPLETED)  # a shutdown ends no call
            if not answer.done():
                raise WorkerLost("It was shut down.")
            return answer.result()
        except ray.exceptions.RayError as error:
            raise WorkerLost(one_line(str(error), 600)) from None


@dataclass(frozen=True)
class RayCluster:
    """A joined cluster. A local one is not given the `withheld` variables, as it may log them."""

    is_local: bool = False
    withheld: Sequence[str] = ()

    def check_room(self, name: str, pool: Pool) -> None:
        """Refuse a worker that does not fit on a local cluster. Another cluster may still grow."""
        asked = {"CPU": pool.cpus or 0, "GPU": pool.gpus, "memory": pool.memory_mb * MB}
        if self.is_local and any(_list_nodes()[0].get(k, 0) < v for k, v in asked.items()):
            raise InputError(_describe_room(name, pool))


def _describe_room(name: str, pool: Pool) -> str:
    most = [max(node.get(k, 0) for node in _list_nodes()) for k in ("CPU", "GPU", "memory")]
    return (
        f"A worker for {name} asks for cpus={pool.cpus:g}, gpus={pool.gpus:g} and "
        f"memory_mb={pool.memory_mb:g}. The largest node has {most[0]:g}, {most[1]:g} and "
        f"{most[2] // MB:g}. Ask for less (--pool, or Pool in Python), or add or free a node."
    )


def _list_nodes() -> list[dict[str, float]]:
    """List the resources of each node that takes work."""
    excluded = _find_excluded_nodes()
    return [resources for node, resources in _find_live_nodes().items() if node not in excluded]


def _find_live_nodes() -> dict[str, dict[str, float]]:
    import ray

    return {each["NodeID"]: each["Resources"] for each in ray.nodes() if each["Alive"]}  # type: ignore[no-untyped-call]


def _find_excluded_nodes() -> list[str]:
    """List the nodes with no CPU, unless all have none.

    A head node is given no CPU to keep work off it, but Ray would still place a worker there that
    asks for none.
    """
    alive = _find_live_nodes()
    idle = [node for node, resources in alive.items() if not resources.get("CPU")]
    return idle if len(idle) < len(alive) else []


class _RayConnection:
    """The one connection to Ray that a process has, however many runs use it."""

    lock, stack = threading.Lock(), ExitStack()
    cluster, users = RayCluster(), 0


@contextmanager
def _share_connection() -> Iterator[RayCluster]:
    with _RayConnection.lock:
        if not _RayConnection.users:
            _RayConnection.cluster = _RayConnection.stack.enter_context(_connect())
        _RayConnection.users += 1
    try:
        yield _RayConnection.cluster
    finally:
        with _RayConnection.lock:
            _RayConnection.users -= 1
            if not _RayConnection.users:
                _RayConnection.stack.close()


@contextmanager
def _connect() -> Iterator[RayCluster]:
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield RayCluster()
        return
    with ExitStack() as stack:
        cluster = RayCluster()
        if not (address := os.environ.get("RAY_ADDRESS", "").strip()) or address == "local":
            own = (name for name in os.environ if not name.startswith("RAY_"))
            cluster = RayCluster(True, ["HOME", *filter(is_secret_name, own)])
            address = stack.enter_context(_start_local_head(cluster.withheld))
        import ray
        from ray._private import ray_constants

        if cluster.is_local:  # Ray reads LOOPBACK when it is imported, which may have happened
            stack.callback(
                setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER
            )
            ray_constants.ENABLE_RAY_CLUSTER = False
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray's errors share no base class
            raise InputError(
                f"Ray at {address} cannot be joined: {one_line(str(error), 400)} "
                "Check RAY_ADDRESS, or unset it to use this machine alone."
            ) from None
        stack.callback(ray.shutdown)
        yield cluster


@contextmanager
def _start_local_head(withheld: Sequence[str]) -> Iterator[str]:
    """Start a local cluster in a child process that ends with ours, and yield its address."""
    given = {**os.environ, **_QUIET_VARIABLES, **_find_auth_token(), LOOPBACK: "0"}
    given = {k: v for k, v in given.items() if k not in (*withheld, "RAY_ADDRESS")}
    with tempfile.TemporaryDirectory(prefix="evograft-") as home, tempfile.TemporaryFile() as log:
        # Without this file, Ray asks the metadata addresses of clouds where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with subprocess.Popen(
            [sys.executable, "-P", "-c", _HEAD_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=given | {"HOME": home},
            text=True,
            start_new_session=True,  # Ctrl-C goes to the run, which then closes the cluster
        ) as head:
            addresses = (
                line.split()[1] for line in head.stdout or () if line.startswith("address ")
            )
            if not (address := next(addresses, None)):
                log.seek(0)
                last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise InputError(f"A local Ray could not start. {one_line(last, 400)}")
            yield address


def _find_auth_token() -> dict[str, str]:
    """Return the variables that give a local cluster our token. The user's own is preferred."""
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & {*os.environ}:
        if (saved := Path.home() / ".ray" / "auth_token").exists():
            return {"RAY_AUTH_TOKEN_PATH": str(saved)}
        return {"RAY_AUTH_TOKEN": os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))}
    return {}
