"""Every kind of run, on nodes that share no disk with the driver."""

import json
import os
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from evograft import (
    InputError,
    Output,
    evolve,
    evolve_program,
    openai_compatible,
    reflector,
    scripted,
)
from evograft.demos import crafting_agent, shop_agent, sums
from evograft.executors import Pool, Ray
from tests import toy
from tests.cluster.nodes import ONE_WORKER, dawdle_until_both_work, one_on_each, one_worker
from tests.programs import toy as programs
from tests.promises.test_manuals import ON_RAY, PYTHON
from tests.training.classroom import as_file, demo

pytestmark = pytest.mark.slow
SCORE = (
    "import json, sys; given = json.load(sys.stdin); print(float('right note' in given['output']))"
)
BUTTON = """
from evograft import Environment, Task, tool

class Button(Environment):
    pressed = False

    @tool
    def press(self):
        "Press it."
        self.pressed = True
        return "Clicked"

    def evaluate(self, task, answer):
        return self.pressed

    def tasks(self):
        return [Task(f"Press, {n}.") for n in range(12)]
"""


def test_a_prompt_run_is_the_same_as_on_threads(nodes, server, cli):
    usual = f"evolve {as_file(toy.tasks())} --model openai:toy --max-calls 300 --lockstep --json"
    here = json.loads(cli(*usual.split(), "--run-dir", "here").out)
    server.requests.clear()
    there = json.loads(cli(*usual.split(), "--run-dir", "there", "--executor", "ray").out)
    assert (there["verdict"], there["rendered"]) == ("improved", here["rendered"])
    assert there["usage"]["calls"] == len(server.requests) == here["usage"]["calls"]
    assert there["usage"]["tokens"] == here["usage"]["tokens"]


def test_the_example_in_the_manual_of_an_earlier_release_runs(nodes, server):
    server.answer = lambda prompt: toy.answer(f"a b c {prompt}")
    Path("example.py").write_text("\n".join(PYTHON[ON_RAY]))
    subprocess.run([sys.executable, "example.py"], check=True)
    assert server.answered


def test_a_closure_that_holds_a_model_is_metered_on_both_nodes(nodes, server):
    model = openai_compatible("toy")
    server.answer = lambda prompt: dawdle_until_both_work(server) or toy.answer(prompt)
    result = toy.go(
        run=lambda prompt, task: model(f"{os.environ['NODE']} {prompt} {task.prompt} Output:"),
        executor=one_on_each(),
        n_workers=8,
        max_calls=None,
        max_tokens=400_000,
        propose=reflector(model),
    )
    assert result.verdict == "improved"
    assert (result.usage.calls, result.usage.tokens) == (server.answered, server.tokens)
    assert {"one", "two"} <= {each.prompt.split()[0] for each in server.requests}


def test_the_threads_that_a_call_starts_on_a_worker_are_capped(nodes, server):
    model = openai_compatible("toy")

    def run(prompt, task):
        with ThreadPoolExecutor(3) as pool:
            return max(pool.map(model, [f"{prompt} {task.prompt} Output:"] * 3))

    result = toy.go(run=run, propose=reflector(model), executor=one_on_each(), max_calls=60)
    assert 30 < result.usage.calls == len(server.requests) <= 60


def test_fm_agent_improves_a_program_against_an_evaluator_file(nodes, server, cli):
    server.answer = programs.counting()
    evaluator = (
        "import os, pathlib, runpy, helper\n"
        "def evaluate(path):\n"
        "    bonus = int((pathlib.Path(__file__).parent / 'bonus.txt').read_text())\n"
        "    x = runpy.run_path(path)['x']\n"
        "    return {'combined_score': helper.SCALE * x + bonus}\n"
    )
    programs.project(
        start_py=programs.START, evaluator_py=evaluator, helper_py="SCALE = 10", bonus_txt="3"
    )
    command = "program project/start.py project/evaluator.py --method fm-agent --model openai:toy"
    command += " -i 12 --pool evaluations.workers=2 --embedder none --json"
    result = json.loads(cli(*command.split(), *ONE_WORKER).out)
    best = int(result["rendered"].split("=")[1])
    assert (result["verdict"], result["final_reward"]) == ("improved", 10 * best + 3)
    assert result["usage"]["calls"] == len(server.requests)


@pytest.mark.parametrize("kind", ["function", "closure", "command"])
def test_other_evaluators_travel(nodes, kind):
    bonus = 0
    script = (
        "import json, runpy, sys; print(json.dumps({'score': runpy.run_path(sys.argv[1])['x']}))"
    )
    evaluate = {
        "function": programs.score,
        "closure": lambda path: programs.score(path) + bonus,
        "command": f"python {programs.project(judge_py=script)}/judge.py",
    }[kind]
    model = scripted(programs.add_one)
    result = evolve_program(
        programs.START, evaluate, model=model, iterations=3, n_workers=1, executor=one_worker()
    )
    assert result.final_reward >= 1


def test_a_folder_is_run_by_a_command_with_the_files_of_its_tasks(nodes, server, cli):
    for number in range(12):
        Path(f"note{number}.txt").write_text(f"note {number}")
    rows = [f"note{n}.txt,right note {n},note{n}.txt" for n in range(12)]
    Path("tasks.csv").write_text("\n".join(["question,answer,files", *rows]))
    say = "print(open('word.txt').read(), open(input()).read())"
    programs.project(say_py=say, word_txt="wrong")
    Path("score.py").write_text(SCORE)
    server.answer = lambda _: "<replace><old>wrong</old><new>right</new></replace>"
    command = "evolve tasks.csv --start project --model openai:toy --max-calls 80"
    commands = "--run-cmd", "python say.py", "--score-cmd", "python score.py"
    result = json.loads(cli(*command.split(), *ONE_WORKER, *commands, "--json").out)
    assert (result["baseline_reward"], result["final_reward"]) == (0, 1)


def test_the_files_that_a_command_leaves_reach_the_scorer(nodes, server, cli):
    Path("tasks.csv").write_text("\n".join(["question,answer", *(f"q{n},q{n}" for n in range(6))]))
    programs.project(copy_sh="cat > out.txt", word_txt="kept")
    Path("score.py").write_text(
        "import json, os, sys\ncase = json.load(sys.stdin)\nos.chdir(case['folder'])\n"
        "print(int(open('out.txt').read() == case['gold'] and os.path.exists('word.txt')))"
    )
    command = "evolve tasks.csv --start project --model openai:toy --max-calls 24"
    commands = "--run-cmd", "sh copy.sh", "--score-cmd", "python score.py"
    result = json.loads(cli(*command.split(), *ONE_WORKER, *commands, "--json").out)
    assert result["baseline_reward"] == 1


def test_an_environment_in_a_file_travels(nodes, server, cli):
    server.answer = lambda prompt: "Done." if "Clicked" in prompt else "Call: press()"
    Path("button.py").write_text(BUTTON)
    command = "evolve --env button.py --model openai:toy --tool-calls text --max-calls 60 --json"
    assert json.loads(cli(*command.split(), *ONE_WORKER).out)["baseline_reward"] == 1


@pytest.mark.parametrize(
    ("method", "world"), [("voyager", crafting_agent), ("dgm", sums), ("evoskill", shop_agent)]
)
def test_the_code_that_an_agent_writes_runs_on_the_nodes(nodes, method, world):
    result = evolve(**world.arguments(method), method=method, executor=one_worker())
    assert result.verdict == "improved"


def test_a_coding_agent_edits_itself_on_the_nodes(nodes, server, cli):
    Path("tasks.csv").write_text("\n".join(["question,answer", *(f"q{n},right" for n in range(4))]))
    programs.project(
        agent_sh="grep -q . && cat word.txt && echo right > word.txt", word_txt="wrong"
    )
    command = "evolve tasks.csv --start project --model openai:toy --method sica"
    more = "--setting", "iterations=1", "--run-cmd", "sh agent.sh", "--json"
    result = json.loads(cli(*command.split(), *ONE_WORKER, *more).out)
    assert (result["baseline_reward"], result["final_reward"]) == (0, 1)


def test_a_learner_trains_in_its_own_pool_with_two_processes(nodes):
    executor = one_worker(training=Pool(cpus=2, memory_mb=500))
    result = evolve(**demo("grpo", updates=8), executor=executor, trainer_settings={"processes": 2})
    assert result.verdict == "improved"
    assert (result.adapter / "adapter_model.safetensors").exists()


def test_what_cannot_be_shipped_fails_before_any_spend(nodes, server):
    lock, model = threading.Lock(), openai_compatible("toy")
    with pytest.raises(InputError, match=r"`run` cannot be copied.*lock.*inside the function"):
        toy.go(run=lambda prompt, _: lock and model(prompt), executor=one_worker())
    assert not server.requests


def test_a_file_that_was_not_shipped_stops_the_run_and_is_never_a_failure(nodes):
    Path("word.txt").write_text("yes")

    def run(*_):
        return Path("word.txt").read_text()

    with pytest.raises(InputError, match=r"A worker has no .*word\.txt. Name it with --ship"):
        toy.go(run=run, executor=one_worker())
    assert toy.go(run=run, executor=one_worker(ship=["word.txt"])).baseline_reward == 1


def test_a_pool_that_no_node_can_hold_is_refused_with_what_there_is(nodes):
    with pytest.raises(InputError, match=r"rollouts asks for cpus=0, gpus=1.* has 2, 0 and"):
        toy.go(executor=Ray(rollouts=Pool(gpus=1), patience=2))


def test_keys_reach_the_workers_and_never_rays_logs(nodes, server, capfd):
    key, model = server.environment["OPENAI_API_KEY"], openai_compatible("toy")

    def careless(prompt, task):
        print("my key is", os.environ["OPENAI_API_KEY"], flush=True)
        if task.prompt.endswith("3"):
            raise ValueError(os.environ["OPENAI_API_KEY"])
        return model(f"{prompt} {task.prompt} Output:")

    toy.go(run=careless, executor=one_worker(), max_calls=80, run_dir="run")
    assert Counter(each.headers["authorization"] for each in server.requests).keys() == {
        f"Bearer {key}"
    }
    printed = capfd.readouterr().err
    assert "my key is" in printed
    assert key not in printed
    assert len(kept := [*nodes.logs(), *filter(Path.is_file, Path("run").rglob("*"))]) > 20
    assert not [file for file in kept if key.encode() in file.read_bytes()]


def test_a_tasks_image_reaches_a_worker_and_its_output_comes_back(nodes):
    tasks = toy.tasks()
    for n, task in enumerate(tasks):
        Path(f"{n}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + task.prompt.encode())
        tasks[n] = replace(task, images=[f"{n}.png"])

    def run(text, task):
        seen = task.images[0].read_bytes()[8:].decode()
        return Output("", trace="looked", data={"seen": seen}, usage={"tokens": 10, "cost": 0})

    def reward(task, output):
        return (output.data["seen"], output.trace) == (task.prompt, "looked")

    result = evolve(
        tasks, reward, run=run, propose=lambda *_: None, rounds=1, executor=one_worker()
    )
    assert (result.baseline_reward, result.usage.tokens) == (1, 10 * result.usage.calls)
