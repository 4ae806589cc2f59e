"""Nodes and drivers that die, and runs that are cancelled."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from uuid import uuid4

import pytest

from evograft import RunStopped, evolve_program, openai_compatible, scripted
from evograft.executors import Pool, Ray
from tests import toy
from tests.cluster.nodes import dawdle_until_both_work, one_on_each, processes, wait_for
from tests.programs import toy as programs
from tests.training.classroom import as_file

pytestmark = pytest.mark.slow


def command(line):
    return subprocess.Popen([sys.executable, "-m", "evograft", *line.split(), "--executor", "ray"])


def test_a_node_dies_and_no_answer_is_paid_for_twice_or_scored_as_a_failure(nodes, server):
    model, seen, held, gone = openai_compatible("toy"), Counter(), [], threading.Event()

    def answer(prompt):
        """The node dies while it holds rollouts that have had the first of their two answers."""
        dawdle_until_both_work(server)
        seen[node := prompt.split()[0]] += 1
        if node == "one" and seen[node] > 10:
            held.append(prompt)
            if held[0] is prompt:
                nodes.kill("one")
                gone.set()
            gone.wait()
        return uuid4().hex if node == "first" else toy.answer(prompt)

    def run(prompt, task):
        return model(f"{os.environ['NODE']} {model('first')} {prompt} {task.prompt} Output:")

    server.answer = answer
    result = toy.go(run=run, executor=one_on_each(), n_workers=8, max_calls=500, run_dir="run")
    assert gone.is_set()
    assert (result.baseline_reward, result.final_reward) == (0, 1)
    assert len(server.requests) <= result.usage.calls <= 500
    assert 1 <= result.usage.lost <= 8
    assert not [each for each in result.history if each.reason in ("failed", "lost")]
    again = {each.prompt.split()[1] for each in server.requests if each.prompt.startswith("two")}
    assert {prompt.split()[1] for prompt in held} <= again


def test_a_node_dies_under_its_evaluations_which_are_then_made_again(nodes):
    mark = f"1.{os.getpid():09}"

    def slow(path):
        subprocess.run(["sleep", mark], check=True)
        return programs.score(path)

    def kill_one():
        wait_for(lambda: len(processes(mark)) > 2)  # more than one node has room for
        nodes.kill("one")

    threading.Thread(target=kill_one, daemon=True).start()
    model = scripted(lambda prompt: programs.fenced(f"x = {uuid4().int % 1000}"))
    result = evolve_program(
        programs.START, slow, model=model, iterations=32, n_workers=4, executor="ray"
    )
    assert "one" not in nodes.running
    assert result.usage.calls - result.usage.lost == 32
    assert not [each for each in result.history if each.reason in ("failed", "lost")]


def test_a_call_that_kills_its_worker_each_time_stops_the_run_and_is_not_scored(nodes):
    with pytest.raises(RunStopped, match="worker was lost 4 times"):
        toy.go(run=lambda *_: os._exit(1), executor=Ray(rollouts=Pool(workers=1)), n_workers=8)


def test_the_driver_is_killed_and_a_resume_finishes_the_run(nodes, server, cli):
    server.answer = lambda prompt: time.sleep(0.02) or toy.answer(prompt)
    line = f"evolve {as_file(toy.tasks())} --model openai:toy --max-calls 300 --run-dir run"
    with command(f"{line} --workers 4") as driver:
        wait_for(lambda: server.answered > 30 or driver.poll() is not None)
        driver.kill()
    assert json.loads(cli("status", "run", "--json").out)["state"] == "stopped"
    wait_for(lambda: not processes("ray::EvograftWorker"))
    result = json.loads(cli("resume", "run", "--json").out)
    assert (result["verdict"], result["final_reward"]) == ("improved", 1)
    assert len(server.requests) <= result["usage"]["calls"] <= 300
    assert result["usage"]["lost"] <= 4


def test_cancelling_ends_an_evaluation_on_its_node(nodes, server, cli):
    mark = f"86400.{os.getpid()}"
    evaluator = f"import os\ndef evaluate(path):\n    os.system('sleep {mark}')\n"
    programs.project(start_py=programs.START, evaluator_py=evaluator)
    with command("program project/start.py project/evaluator.py --model openai:toy") as driver:
        wait_for(lambda: processes(mark) or driver.poll() is not None)
        assert driver.poll() is None
        driver.send_signal(signal.SIGINT)
    wait_for(lambda: not processes(mark) and not processes("ray::EvograftWorker"), 20)
