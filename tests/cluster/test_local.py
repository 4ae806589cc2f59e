"""The Ray that is started when none is named, and what is refused before any is."""

import os
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from evograft import InputError, openai_compatible
from evograft.executors import Pool, Ray, Threads, WorkerLost
from tests import toy
from tests.cluster.nodes import wait_for
from tests.training.classroom import as_file


@pytest.mark.slow
def test_the_manuals_page_runs_on_a_ray_that_keeps_to_loopback_and_ends(session, monkeypatch):
    started, addresses, homes = set(), set(), set()
    others, answer = {*psutil.Process().children()}, session.server.answer

    def look_around(prompt):
        if not started:
            shells = {*psutil.Process().children()} - others
            started.update(each for shell in shells for each in shell.children(recursive=True))
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    for each in process.net_connections():
                        addresses.update(end.ip for end in (each.laddr, each.raddr) if end)
                    if process.name() == "gcs_server":
                        variables = process.environ()
                        configured = Path(variables["HOME"], "ray_bootstrap_config.yaml").exists()
                        homes.add((configured, "OPENAI_API_KEY" in variables))
        return answer(prompt)

    session.server.answer = look_around
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    session.follow("docs/guides/cluster.md")
    assert homes == {(True, False)}
    assert addresses
    assert all(ip_address(each.removeprefix("::ffff:")).is_loopback for each in addresses)
    wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in started))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--pool rollouts.cpus=1", "Add --executor ray"),
        ("--executor rey", "ray"),
        ("--executor ray --pool cpus", "like evaluations.cpus=4"),
        ("--executor ray --pool rollout.cpus=1", "rollouts.cpus"),
        ("--executor ray --pool rollouts.workers=0", "workers must"),
        ("--executor ray --pool training.gpus=many", "gpus must"),
        ("--executor ray --ship absent.txt", "absent.txt cannot be shipped"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, said, server, cli):
    printed = cli("evolve", as_file(toy.tasks()), "--model", "openai:toy", *flags.split(), status=2)
    assert said in " ".join(printed.err.split())
    assert not server.requests


def test_a_pool_is_not_a_number():
    with pytest.raises(InputError, match=r"like Pool\(cpus=2\)"):
        Ray(rollouts=4, training=Pool())


@pytest.mark.thorough
def test_a_call_whose_worker_is_lost_is_given_its_replies_again_and_counted_once(server):
    class Losing(Threads):
        """Every other call ends with its worker, once its requests have been answered."""

        calls = 0

        async def call(self, pool, function, *arguments):
            value = await super().call(pool, function, *arguments)
            self.calls += 1
            if self.calls % 2:
                raise WorkerLost("unplugged")
            return value

    model = openai_compatible("toy")

    def go(executor):
        server.requests.clear()
        result = toy.go(
            run=lambda prompt, task: model(f"{prompt} {task.prompt} Output:"),
            executor=executor,
            n_workers=1,
            max_calls=60,
            asynchronous=False,
        )
        return result.rendered, result.outcomes(), result.usage.calls, len(server.requests)

    assert go(Losing()) == go(Threads())
