"""What every method for agents has to do."""

import csv
import json
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import pytest

from evograft import (
    Components,
    InputError,
    LLMAgent,
    Task,
    ToolAgent,
    evolve,
    load_agent,
    reflector,
    scripted,
)
from evograft.demos import AGENTS, sums
from evograft.methods import Method, Routine
from evograft.methods.registry import METHODS, get_method
from tests import toy
from tests.agents.stage import Tally
from tests.methods import coach
from tests.methods.exported import evaluate_outside
from tests.servers import STALL

PLAIN = [name for name in METHODS if get_method(name).trains == "never"]
NAMES = [name for name in PLAIN if get_method(name).on_agents]
OWN = "from evograft.environments import {0}\nclass Mine({0}): ..."


def flags(name):
    """For a file of tasks, or for an environment in a file."""
    demo = AGENTS.get(name, sums).arguments(name)
    settings = [f"--setting={key}={value}" for key, value in (demo["settings"] or {}).items()]
    if name in AGENTS:
        Path("mine.py").write_text(OWN.format(demo["agent"].environment.__name__))
    with Path("sums.csv").open("w", newline="") as file:
        rows = [(task.prompt, task.gold) for task in sums.tasks()]
        csv.writer(file).writerows([("question", "answer"), *rows])
    source = "--env mine.py" if name in AGENTS else "sums.csv"
    usual = f"--model openai:toy --tool-calls text --max-calls {demo['max_calls']} --run-dir run"
    return ["evolve", *f"{source} --method {name} {usual}".split(), *settings]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_runs_from_the_command_line_through_a_kill_and_exports(name, cli, server):
    reply, waiting = AGENTS.get(name, sums).reply, threading.Event()
    server.answer = lambda p: (waiting.set() or STALL) if server.requests[30:] else reply(p)
    with subprocess.Popen([sys.executable, "-m", "evograft", *flags(name)]) as process:
        reached = waiting.wait(120)
        process.kill()
    assert reached
    before = json.loads(cli("log", "run", "--all", "--json").out)["history"]
    server.answer = reply
    result = json.loads(cli("resume", "run", "--json").out)
    assert json.loads(cli("log", "run", "--all", "--json").out)["history"][: len(before)] == before
    assert result["verdict"] == "improved"
    assert len(server.requests) <= result["usage"]["calls"] <= server.answered + 16
    cli("report", "run", "--output", "page.html")
    assert not cli("apply", "run", "--to", "agent").err
    if name not in AGENTS:
        for source in ("run", "agent"):
            answer = load_agent(
                source, ToolAgent(answer_model := scripted(reply), tool_calls="text")
            )
            assert answer("What is the product of 1234 and 56?") == str(1234 * 56)
    if name in ("adas", "aflow", "dgm", "sica", "godel-agent"):
        task, sent = "What is the product of 1234 and 56?", len(server.requests)
        outside = (
            f"[answer({task!r}), World('agent', 'toy').act('What is the product of 2 and 3?')]"
        )
        assert evaluate_outside("docs/reference/agent-methods.md", "class World", outside) == [
            str(1234 * 56),
            "6",
        ]
        asked, acted = (each.body["messages"] for each in server.requests[sent:])
        assert asked == [*answer_model.requests[-1].messages]
        assert acted[:-1] == server.requests[1].body["messages"][:-1] != []


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_an_interrupted_run_repeats_no_call_and_ends_as_a_whole_one_does(name):
    def demo():
        return AGENTS.get(name, sums).arguments(name) | {"method": name}

    whole, again = evolve(**demo()), demo() | {"run_dir": "run"}
    for calls in (15, 35):
        with pytest.raises(KeyboardInterrupt):
            evolve(**again, on_event=toy.interrupt_after(calls))
    result = evolve(**again)
    assert (result.history, result.final_reward) == (whole.history, whole.final_reward)
    assert len(again["agent"].model.requests) == whole.usage.calls


@pytest.mark.parametrize("name", NAMES)
def test_a_model_that_rambles_stops_nothing(name):
    junk = ["", "Sure!", "```python\n(\n```", "<goal>Go.</goal>", "Call: add(", "<need>", "{x} \\1"]
    model = scripted(lambda prompt: junk[zlib.crc32(prompt.encode()) % len(junk)])
    agent = ToolAgent(model, Tally, max_steps=3)
    result = evolve(agent.tasks(), agent=agent, method=name, max_calls=40, n_workers=2)
    assert result.sealed_tasks
    assert result.verdict in ("unchanged", "unclear")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"method": "voyager"}, "Give it an environment"),
        ({"method": "dgm", "agent": None, "run": toy.run}, "own agent"),
        ({"method": "alita", "strategy": Components({"a": "A", "b": "B"})}, "one text or a folder"),
        ({"method": "adas", "solver": "self-refine"}, "no solver"),
        ({"method": "default", "reward": None}, "needs a reward"),
    ],
)
def test_what_cannot_work_is_refused_before_a_call(options, said):
    usual = {"reward": toy.reward, "agent": LLMAgent(scripted([]))}
    with pytest.raises(InputError, match=said):
        evolve(sums.tasks(), **usual | options)
    assert not Path(".evograft").exists()


@pytest.mark.parametrize(
    ("calls", "form"), [("text", "Call: add(amount=...)"), ("native", "its model's API")]
)
def test_the_default_reflector_is_shown_the_tools_and_the_form_of_a_call(calls, form):
    author = scripted("<no_edit/>")
    agent = ToolAgent(scripted("No."), Tally, tool_calls=calls, propose=reflector(author))
    evolve(agent.tasks(), agent=agent, max_calls=40)
    request = author.requests[0].messages[0]["content"]
    assert "add(amount: integer): Add to the total." in request
    assert form in request


def test_evoskill_takes_fewer_examples_so_that_its_skill_is_validated():
    def model(prompt):
        return "Answer: ok" if prompt.count("Call: add(0)") == 3 else "Call: add(0)"

    author = scripted(
        "<name>count</name><proposal>Count.</proposal>"
        "<description>Count.</description><body>Count.</body>"
    )
    agent = ToolAgent(scripted(model), Tally, tool_calls="text", propose=reflector(author))
    result = evolve(
        agent.tasks(),
        agent=agent,
        method="evoskill",
        settings={"validation": 4, "examples": 6},
        held_out=[Task("Reach 99.", 99)],
        max_calls=70,
    )
    assert coach.fates(result) == ["kept"]
    assert len(author.requests) == 2


def test_the_validation_set_is_sized_by_what_an_episode_costs():
    tasks, seen = [Task(f"Reach {n}.", n) for n in range(1, 200)], []

    class Probe(Routine):
        async def begin(self):
            self.set_aside(None)
            seen.append(len(self.validation))

        async def turn(self):
            self.end()

    agent = ToolAgent(scripted("Call: add(0)"), Tally, max_steps=10, tool_calls="text")
    method = Method(on_tasks=Probe.assembler())
    evolve(tasks, agent=agent, method=method, held_out=[Task("Reach 0.", 0)], max_calls=1_000)
    assert seen == [10]
