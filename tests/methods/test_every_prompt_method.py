"""What every published method for prompts has to do."""

import csv
import json
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import pytest

from evograft import Components, InputError, LLMAgent, Task, evolve, load_agent, scripted
from evograft.agents.memory.store import choose_embedder
from evograft.demos import prompt_tasks
from evograft.demos.simulated import SimulatedReflector
from evograft.methods.registry import METHODS, get_method
from tests import toy
from tests.methods.exported import evaluate_outside
from tests.methods.study import go
from tests.servers import STALL

pytestmark = pytest.mark.thorough

PLAIN = [name for name in METHODS if get_method(name).trains == "never"]
NAMES = [name for name in PLAIN if get_method(name).on_tasks and name != "default"]
SEARCHES = [name for name in NAMES if get_method(name).kind != "solver"]


def reply(prompt):
    """The three desks, with a critic that knows their rules."""
    if "APPROVED" in prompt:
        return SimulatedReflector(str, str, lambda text, _: prompt_tasks.find_date_rule(text))(
            prompt
        )
    return prompt_tasks.date_reply(prompt)


def on_desks(method, model, **options):
    usual = {"agent": LLMAgent(model), "method": method, "max_calls": 400}
    return evolve(**prompt_tasks.date_arguments() | usual | options)


@pytest.fixture
def server(server):
    with Path("dates.csv").open("w", newline="") as file:
        rows = [(task.prompt, task.gold) for task in prompt_tasks.date_arguments()["tasks"]]
        csv.writer(file).writerows([("input", "answer"), *rows])
    server.answer = reply
    return server


def flags(name):
    return f"dates.csv --method {name} --model openai:toy --score exact --max-calls 400".split()


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_runs_on_a_file_through_a_kill_and_its_result_works_outside(name, cli, server):
    waiting = threading.Event()
    server.answer = lambda p: (waiting.set() or STALL) if server.requests[70:] else reply(p)
    command = [sys.executable, "-m", "evograft", "evolve", *flags(name), "--run-dir", "run"]
    with subprocess.Popen(command) as process:
        reached = waiting.wait(120)
        process.kill()
    assert reached
    before = json.loads(cli("log", "run", "--all", "--json").out)["history"]
    server.answer = reply
    result = json.loads(cli("resume", "run", "--json").out)
    assert json.loads(cli("log", "run", "--all", "--json").out)["history"][: len(before)] == before
    assert result["final_reward"] > result["baseline_reward"] == 0
    assert result["sealed_tasks"] >= 20
    assert len(server.requests) <= result["usage"]["calls"] <= min(400, server.answered + 16)
    cli("report", "run", "--output", "page.html")
    cli("apply", "run", "--to", "result.json")
    if name != "reflexion":
        answer, tasks = (
            load_agent("result.json", scripted(reply)),
            prompt_tasks.date_arguments()["tasks"],
        )
        accuracy = sum(answer(task.prompt) == task.gold for task in tasks) / len(tasks)
        assert accuracy == pytest.approx(result["final_reward"], abs=0.25)
    if name in ("ace", "mem0"):
        model, text = scripted(reply), tasks[0].prompt
        load_agent("result.json", model, prompt_role="system")(text)
        outside = "Path('result.json').read_text()"
        if name == "mem0":
            facts = json.loads(Path("result.json").read_text())["memories"].split("\n")
            vectors = choose_embedder("auto").embed([text, *facts])
            outside = f"prompt_with_facts({text!r}, lambda _: {vectors}, 'result.json')"
        prompt = evaluate_outside(
            "docs/reference/prompt-methods.md", "def prompt_with_facts", outside
        )
        assert prompt == model.requests[0].messages[0]["content"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_an_interrupted_run_repeats_no_call_and_ends_as_a_whole_one_does(name):
    whole = on_desks(name, scripted(reply), max_calls=200)
    model = scripted(reply)
    for calls in (35, 60):
        with pytest.raises(KeyboardInterrupt):
            on_desks(name, model, max_calls=200, run_dir="run", on_event=toy.interrupt_after(calls))
    result = on_desks(name, model, max_calls=200, run_dir="run")
    assert (result.history, result.final_reward) == (whole.history, whole.final_reward)
    assert len(model.requests) == whole.usage.calls


@pytest.mark.parametrize("name", SEARCHES)
def test_a_larger_budget_goes_on_from_where_it_was_and_no_sealed_task_is_shown(name):
    sealed = [Task(f"red secret {n}", "yes") for n in range(3)]
    options = {"held_out": sealed, "run_dir": "run", "tasks": toy.tasks(90)}
    first, prompts, _ = go(name, max_calls=60, **options)
    second, more, _ = go(name, max_calls=160, **options)
    assert first.stop_reason == "max_calls"
    assert second.history[: len(first.history)] == first.history
    assert first.usage.calls < second.usage.calls <= 160
    assert "secret" not in str(
        [each for each in prompts + more if "<input>" not in each]
    )  # routing


@pytest.mark.parametrize("name", NAMES)
def test_a_model_that_rambles_or_fails_stops_nothing(name):
    junk = [
        "",
        "Sure!",
        "<new>",
        "<add></add><fact> </fact>",
        "<update id='9'>",
        "```\n",
        "{x} \\1",
    ]

    def model(prompt):
        if (roll := zlib.crc32(prompt.encode()) % 9) < len(junk):
            return junk[roll]
        raise ValueError("It broke.")

    def run(text, task):
        return toy.run(text, task) if zlib.crc32(task.prompt.encode()) % 9 else 1 / 0

    result, _, _ = go(name, model, 150, run=run, held_out=None, asynchronous=True)
    assert result.sealed_tasks
    assert result.verdict in ("unchanged", "unclear")


@pytest.mark.parametrize("name", ["gepa", "promptbreeder", "eevee"])
def test_a_cap_on_tokens_holds_and_leaves_room_for_a_score(name):
    model = scripted(reply, max_tokens=200)
    result = on_desks(name, model, max_calls=None, max_tokens=15_000)
    assert 10_000 < result.usage.tokens <= 15_000
    assert result.sealed_tasks >= 10


def test_a_dry_run_plans_for_the_method(cli, server):
    assert "on 36 sealed tasks" in cli("evolve", *flags("gepa"), "--dry-run").out
    assert "on 26 sealed tasks" in cli("evolve", *flags("eevee"), "--dry-run").out
    assert "up to 3 calls" in (
        cli("evolve", *flags("self-refine"), "--setting", "rounds=1", "--dry-run").out
    )
    assert not server.requests


def test_a_result_that_is_more_than_a_prompt_is_never_written_over_one(cli):
    def remember(prompt):
        if "<exchange>" in prompt:
            return "<fact>A refund gets a yes.</fact>"
        return "yes" if "A refund gets a yes." in prompt else "<add/>"

    tasks = [Task(f"A refund of {n}", "yes") for n in range(20)]
    result = on_desks("mem0", scripted(remember), tasks=tasks, run_dir="run")
    Path("prompt.md").write_text("Mine.")
    assert "--to agent.json" in cli("apply", "run", status=2).err
    assert "would be lost" in cli("apply", "run", "--to", "prompt.md", "--force", status=2).err
    cli("apply", "run", "--to", "agent.json", "--force")
    assert "already holds" in cli("apply", "run", "--to", "agent.json", "--force").out
    assert json.loads(Path("agent.json").read_text()) == result.rendered
    partial = {key: text for key, text in result.rendered.items() if key != "memories"}
    for damaged in (
        json.dumps({**result.rendered, "evograft.method": "[]"}),
        json.dumps(partial),
        "",
    ):
        Path("agent.json").write_text(damaged)
        with pytest.raises(InputError, match="again"):
            load_agent("agent.json", scripted(reply))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"method": "ace"}, "reflector"),
        ({"method": "gepa", "settings": {"minibach": 2}}, "minibatch"),
        ({"method": "gepa", "policies": {"fusion": None}}, "default method"),
        ({"method": "eevee", "strategy": Components({"a": "A", "b": "B"})}, "one prompt"),
        ({"method": "mem0", "settings": {"embedder": 3}}, "must be text"),
        ({"method": "reflexion", "solver": "reflexion"}, "itself a solver"),
        ({"solver": "gepa"}, "self-refine"),
    ],
)
def test_what_cannot_work_is_refused_before_a_call(options, said):
    with pytest.raises(InputError, match=said):
        toy.go(**options)
    assert not Path(".evograft").exists()
