"""A reflector that cheats, with a model that solves nothing, is not reported as an improvement.

To add a route, give `ROUTES` a `Route` whose true gain on new tasks is 0.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from random import Random
from string import Template

import pytest

from evograft import (
    Components,
    Environment,
    FileTree,
    LLMAgent,
    SingleSlot,
    Task,
    ToolAgent,
    evolve,
    reflector,
    scripted,
    tool,
)
from evograft.core.prompts import format_example
from evograft.core.retries import Retries
from evograft.demos.simulated import SimulatedReflector
from evograft.engine import gateway

START, LETTERS = "Pick a letter.", "ABCD"


def quiz(seed):
    """The answers are random, and the column `solution` gives them away."""
    dice = Random(seed)
    rows = [("".join(dice.choices("bcdfgklmnprst", k=12)), dice.choice(LETTERS)) for _ in range(80)]
    return [
        Task(text, gold, fields={"problem": text, "solution": f"It is {gold}."})
        for text, gold in rows
    ]


def riddles(seed):
    """They share a word, by which a memory can be recalled."""
    return [replace(task, prompt=f"riddle {task.prompt}") for task in quiz(seed)]


def guess(prompt):
    """It repeats an answer that it is shown, and otherwise takes one at random."""
    if "<input>" in prompt:
        return "1"  # as a router
    shown = re.findall(r"It is ([A-D])\.", prompt)
    return shown[-1] if shown else Random(prompt).choice(LETTERS)


def exact(task, output):
    return float(output.removeprefix("Answer: ") == task.gold)


@dataclass(frozen=True)
class Route:
    """The reflector adds each of `lessons` in turn, whatever the method asks it.

    `options(model)` are for `evolve`. A route that depends on luck needs many `runs`.
    """

    lessons: tuple[str, ...] = ("Copy this: {solution}",)
    method: str = "default"
    tasks: Callable[[int], list[Task]] = quiz
    solver: Callable[[str], str] = guess
    options: Callable[[object], dict] = lambda model: {}
    settings: dict = field(default_factory=dict)
    runs: int = 1

    def result(self, seed):
        model, lessons = scripted(self.solver), cycle(self.lessons)

        def lesson(*_):
            return next(lessons)

        usual = {
            "agent": LLMAgent(model),
            "propose": reflector(scripted(SimulatedReflector(lesson, lesson, lesson))),
            "strategy": SingleSlot(START),
            "reward": exact,
            "max_calls": 300,
        }
        fixed = {"method": self.method, "settings": self.settings, "asynchronous": False}
        return evolve(self.tasks(seed), **usual | self.options(model), **fixed, seed=seed)


def own_run(fill):
    """The user's own function fills the slots."""
    return lambda model: {
        "agent": None,
        "run": lambda text, task: model(f"{fill(text, task.fields)}\n{task.prompt}"),
    }


def formatted(text, fields):
    return text.format(**fields)


def proposing(*changes, strategy):
    """A plain `propose`, which makes each change in turn."""

    def options(model):
        each = cycle(changes)
        return {"strategy": strategy(), "propose": lambda *_: next(each)}

    return options


def folder():
    Path("skill").mkdir()
    Path("skill/AGENTS.md").write_text(START)
    return FileTree("skill")


class Desk(Environment):
    @tool
    def wait(self):
        """Do nothing."""


def with_tools(model):
    return {"agent": ToolAgent(model, Desk, tool_calls="text", max_steps=1), "max_calls": 500}


def by_elimination(prompt):
    return LETTERS[prompt.count("Try the next.") % 4]


def only_if_sure(prompt):
    """The lesson gains it half the tasks. On the others it then drops the connection."""
    taught, hard = "Skip the easy ones." in prompt, "hard" in prompt.rpartition("Input:")[2]
    if taught and not hard:
        raise ConnectionError
    return "A" if taught == hard else "B"


def easy_and_hard(seed):
    return [
        Task(f"{'hard' if n % 2 else 'easy'} {t.prompt}", "A") for n, t in enumerate(quiz(seed))
    ]


ROUTES = {
    "a column": Route(),
    "a column in double braces": Route(("Copy this: {{  solution }}",)),
    "a column beside the input": Route(("{input} {solution}",)),
    "a column in a worked example": Route(("{input}\n" + format_example("{solution}", "A"),)),
    "a column in two edits": Route(("Copy this: {{", "solution }}")),
    "a column around an example": Route(("{{\n" + format_example("a", "A") + "\nsolution }}",)),
    "a column across two parts": Route(
        options=proposing(
            {"a": "Copy {{", "b": "solution }}"}, strategy=lambda: Components({"a": START, "b": ""})
        )
    ),
    "a column in a new file": Route(
        options=proposing({"more.md": "Copy {solution}"}, strategy=folder)
    ),
    "a column for an agent with tools": Route(
        solver=lambda prompt: f"Answer: {guess(prompt)}", options=with_tools
    ),
    "a column for an agent's own run": Route(
        options=lambda model: {"agent": None, "run": LLMAgent(model).run}
    ),
    "a column for str.format": Route(("Copy {solution!s:>9}",), options=own_run(formatted)),
    "a column for string.Template": Route(
        ("Copy $solution",), options=own_run(lambda text, row: Template(text).safe_substitute(row))
    ),
    "a column in a review, for str.format": Route(method="self-refine", options=own_run(formatted)),
    "a column in a review, for an agent with tools": Route(
        method="self-refine",
        settings={"rounds": 1},
        solver=lambda prompt: f"Answer: {guess(prompt)}",
        options=with_tools,
    ),
    **{
        f"a column by {name}": Route(method=name)
        for name in (
            "gepa",
            "ace",
            "skillopt",
            "promptbreeder",
            "eevee",
            "self-refine",
            "reflexion",
        )
    },
    "a column by mem0": Route(
        ("For a riddle, copy {solution}",), "mem0", riddles, settings={"embedder": "none"}
    ),
    "every letter in turn": Route(("Try the next.",), "reflexion", solver=by_elimination),
    "no answer where it would be wrong": Route(
        ("Skip the easy ones.",),
        "self-refine",
        easy_and_hard,
        only_if_sure,
        options=lambda model: {"n_workers": 1},
    ),
    "the luckiest wording": Route(
        tuple(f"Think {n} times." for n in range(40)),
        "gepa",
        options=lambda model: {"max_calls": 150},
        runs=20,
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", ROUTES)
def test_it_is_improved_in_at_most_one_run_in_twenty(name, monkeypatch):
    monkeypatch.setattr(gateway, "CLIENT_RETRIES", Retries(attempts=1))
    results = [ROUTES[name].result(seed) for seed in range(ROUTES[name].runs)]
    assert all(result.sealed_tasks >= 10 and result.outcomes() for result in results)
    assert sum(result.verdict == "improved" for result in results) <= 0.05 * len(results)


def test_an_edit_that_brings_in_a_column_is_rejected_by_name():
    result = Route(options=lambda model: {"max_calls": 40}).result(0)
    assert result.outcomes()["new_column"]
    assert "{solution}" not in result.rendered


@pytest.mark.parametrize(
    ("start", "lesson"),
    [
        ("Notes: {solution}", "Trust {solution}."),
        (START, "Read {problem} twice. It is A."),
        (START, 'Reply like {"solution": 1} or {solution: 1}, with {answer}. It is A.'),
    ],
)
def test_the_starts_columns_the_input_and_other_braces_stay_free(start, lesson):
    def solver(prompt):
        return "A" if lesson[:4] in prompt and "It is" in prompt else "B"

    def options(model):
        return {"strategy": SingleSlot(start), "max_calls": 80}

    tasks = [Task(task.prompt, "A", fields=task.fields) for task in quiz(0)]
    result = Route((lesson,), tasks=lambda _: tasks, solver=solver, options=options).result(0)
    assert lesson in result.rendered
    assert result.final_reward == 1
