"""Nothing of a sealed task reaches a proposer, or changes a decision, in any method.

The same runs show that each method's improver is sent the user's goal and instructions.
"""

import sqlite3
from contextlib import closing
from dataclasses import replace
from random import Random

import pytest

from evograft import Score, SingleSlot, Task, evolve
from evograft.core.metering import current_meter
from evograft.demos import AGENTS, learner_arguments, prompt_tasks, sums
from evograft.environments.browser import Website
from evograft.environments.crafting import Crafting
from evograft.environments.shop import Shop
from evograft.methods.registry import METHODS, get_method
from evograft.models import Model

FIELDS = "prompt", "gold", "group", "column's name", "column"
SEALED = 3
GOAL, INSTRUCTION = "Serve the zqxv office.", "Mind the wkjh policy."
# These also ask about a mutation prompt, a router, and whether a version can edit at all.
PARTLY_BRIEFED = "promptbreeder", "eevee", "dgm"
IMPROVERS = "reflector", "questioner", "navigator", "attributor"
SMALL = {
    "agentevolver": {"updates": 1, "explorations": 2, "pool_tasks": 2},
    "early-experience": {"updates": 1, "batch": 2, "validation": 4},
    "sia": {"round": 20, "patience": 1, "validation": 4},
    "ttt": {"epochs": 1, "embedder": "none"},
    "hermes-skills": {"every": 1},
    "mem0": {"embedder": "none"},
    "adas": {"generations": 1, "validation": 2},
    "aflow": {"validation": 4},
    "dgm": {"generations": 1, "validation": 4},
    "sica": {"validation": 4},
    "evoskill": {"validation": 4},
    "godel-agent": {"validation": 4},
}


def cases():
    for name in METHODS:
        method = get_method(name)
        if method.on_tasks or method.on_agents:
            costly = method.on_agents or method.trains != "never"
            mark = pytest.mark.slow if costly else pytest.mark.thorough
            yield pytest.param(name, marks=[] if name == "default" else mark)


def demo(name):
    """The method's demo, cut down, and the budgets of a run and of its extension."""
    method = get_method(name)
    if method.trains != "never":
        given, small = learner_arguments(name), {"updates": 2, "validation": 4}
        small |= {"batch": 16} if name == "self-training" else {}
        given["n_workers"] = 1 if name == "agentevolver" else 32  # its teacher draws in turn
        budgets = [120] if name == "sia" else [2_000]
    elif method.on_agents:
        given, small, budgets = AGENTS.get(name, sums).arguments(name), {}, [80, 120]
    else:
        given, small, budgets = prompt_tasks.date_arguments(), {}, [70, 110]
    given["propose"] = replace(given.get("propose") or given["agent"].propose, goal=GOAL)
    if method.trains == "never":  # a tiny model knows only its own start
        (start,) = given["strategy"].initial().values()
        given["strategy"] = SingleSlot(f"{INSTRUCTION} {start}")
    return given | {"settings": (given.get("settings") or {}) | SMALL.get(name, small)}, budgets


def marked(task, number, markers, passes, last):
    mark = {field: f"{marker}{number}" for field, marker in markers.items()}
    fields = {**task.fields, mark["column's name"]: mark["column"], "solution": mark["gold"]}
    gold = f"{mark['gold']} {'passes' if passes else 'fails'}"
    prompt = f"{task.prompt}\n{mark['prompt']}" if last else f"{mark['prompt']} {task.prompt}"
    return Task(prompt, gold, mark["group"], fields)


@pytest.fixture
def requests(monkeypatch):
    """Every request to any model."""
    sent, chat = [], Model.chat

    def recording(self, messages, **options):
        sent.append(str(messages := list(messages)))
        return chat(self, messages, **options)

    monkeypatch.setattr(Model, "chat", recording)
    return sent


@pytest.fixture
def to_improvers(requests, monkeypatch):
    """Every request to a model that improves another."""
    sent, chat = [], Model.chat

    def recording(self, messages, **options):
        if (meter := current_meter.get()) and meter.purpose in IMPROVERS:
            sent.append(str(messages := list(messages)))
        return chat(self, messages, **options)

    monkeypatch.setattr(Model, "chat", recording)
    return sent


def unsealed_steps(run_dir):
    """With their inputs, which hold all that is trained on."""
    with closing(sqlite3.connect(f"{run_dir}/journal.sqlite")) as journal:
        query = "SELECT step FROM steps WHERE json_extract(step, '$.operator') != 'sealed'"
        return [step for (step,) in journal.execute(query)]


@pytest.mark.parametrize("name", [*cases()])
def test_sealed_tasks_reach_no_proposer_and_change_no_decision(
    name, requests, to_improvers, monkeypatch
):
    dice = Random(name)
    markers = {field: "".join(dice.choices("bcdfghjklmnpqrstvwxz", k=10)) for field in FIELDS}

    def scoring(usual):
        """A sealed task's reward is what its gold says, and its feedback quotes that."""

        def score(*arguments):
            if markers["gold"] in (gold := arguments[-2].gold_text):
                return Score(float(gold.endswith("passes")), gold)
            return usual(*arguments)

        return score

    for environment in (Crafting, Shop, Website):
        monkeypatch.setattr(environment, "evaluate", scoring(environment.evaluate))

    def run(passes):
        (given, budgets), searching, measuring = demo(name), [], []
        drawn = Random(0).sample(given.get("held_out") or given["tasks"], SEALED)
        tasks = [task for task in given["tasks"] if task not in drawn]
        last = name in AGENTS  # where the simulated model can still read the task
        sealed = [marked(task, n, markers, passes, last) for n, task in enumerate(drawn)]
        reward = given.get("reward") and scoring(given["reward"])

        def sort_requests(event):
            """An event comes before the steps that it announces make any request."""
            phase[0].extend(requests)
            requests.clear()
            phase[0] = measuring if event.sealing else searching

        given |= {"tasks": tasks, "held_out": sealed, "reward": reward, "on_event": sort_requests}
        for budget in budgets:
            phase = [searching]
            options = {"max_calls": budget, "asynchronous": False, "run_dir": f"run-{passes}"}
            result = evolve(**given | options, method=name)
        steps = unsealed_steps(result.run_dir)
        for marker in markers.values():
            assert marker not in str([searching, steps, result.history, result.artifact])
        assert [field for field in FIELDS if markers[field] in str(measuring)] == ["prompt"]
        history = result.history
        return result.final_reward, (history, steps, result.artifact, result.stop_reason)

    (high, decided), (low, again) = run(True), run(False)
    assert (high, low) == (1, 0)
    assert decided == again
    assert any(each.edit for each in decided[0])
    (start,) = demo(name)[0]["strategy"].initial().values()
    briefed = [GOAL in each and repr(start)[1:-1] in each for each in to_improvers]
    if get_method(name).kind != "solver" and get_method(name).trains == "never":
        assert briefed
    assert (any if name in PARTLY_BRIEFED else all)(briefed)
