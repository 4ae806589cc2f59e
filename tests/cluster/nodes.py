"""A real Ray cluster on this machine, whose nodes cannot see the tests' files."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from shlex import quote

import psutil

from evograft.executors import Pool, Ray

# `ray start` joins no head while Ray is held to loopback, so nodes start as in Ray's own tests.
NODE = """
import sys, threading
from ray._private.node import Node
from ray._private.parameter import RayParams
name, port, folder = sys.argv[1:]
own = {"gcs_address": f"127.0.0.1:{port}", "num_cpus": 2}
if name == "head":
    own = {"gcs_server_port": int(port), "num_cpus": 0, "temp_dir": folder}
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
small = {"object_store_memory": 200_000_000, "include_dashboard": False}
node = Node(RayParams(node_ip_address="127.0.0.1", **own, **ports, **small), head=name == "head")
print("ready")
threading.Event().wait()
"""
TESTS = Path(__file__).parents[1]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def processes(word):
    """The ids of those whose command holds it."""
    found = []
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [int(command.parent.name)] * (word.encode() in command.read_bytes())
    return found


ONE_WORKER = "--executor", "ray", "--pool", "rollouts.workers=1"


def one_worker(**settings):
    """Most of a test's time goes on starting workers, of which the default has one on each node."""
    return Ray(rollouts=Pool(workers=1), **settings)


def one_on_each():
    """Ray spreads workers only as a preference, unless each needs a whole node."""
    return Ray(rollouts=Pool(workers=2, cpus=2))


def dawdle_until_both_work(server):
    """A run starts with its first worker, and a quick one could end before the second came."""
    if not {"one", "two"} <= {each.prompt.split()[0] for each in [*server.requests]}:
        time.sleep(1)


class Nodes:
    """A head with no CPU for work, and worker nodes. `variables` are what a driver needs."""

    def __init__(self, *hidden):
        self._held = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
        self.folder, self._hidden = Path(self._held.name), [*hidden, TESTS]
        self._port = free_port()
        # These two keep Ray from the clouds' metadata addresses, and from any outside address.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.variables = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN": os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32)),
            "RAY_ADDRESS": f"127.0.0.1:{self._port}",
        }
        self.running = {}
        self.add("head")

    def add(self, name):
        """With its own process ids, so that all of it dies at once, as a machine does."""
        # Not bubblewrap, whose /proc would keep the sandbox from starting inside it.
        hide = "".join(f"mount -t tmpfs none {quote(str(path))} && " for path in self._hidden)
        walls = ["setpriv", "--pdeathsig=KILL", "unshare", "--map-root-user", "--pid"]
        walls += ["--mount-proc", "--kill-child", "sh", "-c", f'{hide}exec "$@"', "node"]
        (scratch := self.folder / name).mkdir(exist_ok=True)
        inherited = "PATH", "LANG", "OMP_NUM_THREADS", "PYTHONPATH"  # the last may select evograft
        env = {name: value for name, value in os.environ.items() if name in inherited}
        env |= {**self.variables, "HOME": str(self.folder), "NODE": name, "TMPDIR": str(scratch)}
        env |= {"PYTHONUNBUFFERED": "1", "RAY_enable_worker_prestart": "0"}
        env["RAY_worker_niceness"] = "0"  # or the other tests leave its workers no time to start
        del env["RAY_ADDRESS"]
        with (log := self.folder / f"{name}.log").open("w") as stream:
            command = [*walls, sys.executable, "-c", NODE, name, str(self._port), self.folder]
            node = subprocess.Popen(command, stdout=stream, stderr=stream, env=env, cwd=self.folder)
        self.running[name] = node
        wait_for(lambda: node.poll() is not None or "ready\n" in log.read_text())
        assert node.poll() is None, log.read_text()

    def kill(self, name):
        """Returns once every process of the node has ended, so that none can report an answer.

        `unshare` waits for the namespace's first process, which ends only after all the others.
        If `unshare` itself were killed, they would outlive it for a moment.
        """
        if (node := self.running.pop(name)).poll() is None:
            for first in psutil.Process(node.pid).children():
                first.kill()
        node.wait()

    def logs(self):
        return [each for each in self.folder.glob("session_2*/logs/**/*") if each.is_file()]

    def close(self):
        for name in [*self.running][::-1]:
            self.kill(name)
        self._held.cleanup()
