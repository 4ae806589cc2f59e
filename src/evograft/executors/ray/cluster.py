"""Joins a Ray cluster, or starts one that keeps to this machine."""

from __future__ import annotations

import logging
import os
import secrets
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from evograft.core.errors import InputError
from evograft.core.secrets import names_a_secret
from evograft.core.text import one_line
from evograft.executors.remote.hand import Link
from evograft.executors.remote.pool import Pool

MB = 2**20
LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # at 0, Ray does not look for an outside address
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_HEAD = """
import sys, ray
started = ray.init("local", include_dashboard=False, log_to_driver=False, logging_level="ERROR")
print("\\naddress", started.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


@dataclass(frozen=True)
class Cluster:
    """`withheld` are variables that a local one was not given, lest it log them."""

    is_local: bool = False
    withheld: Sequence[str] = ()

    def nodes(self) -> list[dict[str, float]]:
        """The resources of those that take work."""
        alive, spared = _alive(), _spared()
        return [resources for node, resources in alive.items() if node not in spared]

    def hire(self, pool: Pool) -> Link:
        from evograft.executors.ray.actor import ActorLink

        where = {"ray.io/node-id": f"!in({','.join(spared)})"} if (spared := _spared()) else {}
        memory = int(pool.memory_mb * MB)
        return ActorLink(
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


class _Shared:
    """A process has one connection to Ray, however many runs use it."""

    lock, held = threading.Lock(), ExitStack()
    cluster, users = Cluster(), 0


@contextmanager
def joined() -> Iterator[Cluster]:
    with _Shared.lock:
        if not _Shared.users:
            _Shared.cluster = _Shared.held.enter_context(_connected())
        _Shared.users += 1
    try:
        yield _Shared.cluster
    finally:
        with _Shared.lock:
            _Shared.users -= 1
            if not _Shared.users:
                _Shared.held.close()


@contextmanager
def _connected() -> Iterator[Cluster]:
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield Cluster()
        return
    with ExitStack() as held:
        cluster = Cluster()
        if not (address := os.environ.get("RAY_ADDRESS", "").strip()) or address == "local":
            own = (name for name in os.environ if not name.startswith("RAY_"))
            cluster = Cluster(True, ["HOME", *filter(names_a_secret, own)])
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
