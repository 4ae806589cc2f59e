"""A search that is saved and restored at any moment acts as one that never was."""

from random import Random

import pytest

from evograft import Artifact, InputError, Score, SingleSlot, reflector
from evograft.agents.solvers import run_without_loop
from evograft.core.chat import Reply
from evograft.core.errors import Rejected
from evograft.core.settings import parse_settings
from evograft.core.steps import (
    DECIDE,
    MEASURE,
    RunLimits,
    RunProgress,
    SearchDone,
    Step,
    StepOutcome,
)
from evograft.core.task import Rollout
from evograft.methods.base import TaskProblem
from evograft.methods.registry import get_method
from evograft.operators import measure
from evograft.search import routine
from tests import toy
from tests.methods.study import TEACHER

SETTINGS = {
    "gepa": {"merges": 5},
    "ace": {"batch": 3, "window": 6},
    "skillopt": {"batch": 10, "review": 4},
    "promptbreeder": {},
    "eevee": {"pool_steps": 2},
}
TASKS = toy.tasks(30)


def parts_of(name, seed):
    method = get_method(name)
    settings = parse_settings(method.settings, SETTINGS[name])
    start = Artifact((strategy := SingleSlot(toy.START)).initial())
    problem = TaskProblem(strategy, start, TASKS, reflector(TEACHER), {}, seed, name, settings)
    return method.on_tasks(problem)


class Flaky:
    """A context in which one call in ten is lost, and one answer in five is wrong by chance."""

    tasks = TASKS

    def __init__(self, random):
        self.random = random

    async def model(self, role, messages):
        if self.random.random() < 0.1:
            raise Rejected("lost")
        return Reply(TEACHER(messages[0]["content"]))

    async def evaluate(self, artifact, cases, tidy=None):
        (case,), roll = cases, self.random.random()
        output = toy.run(artifact["prompt"], TASKS[case]) if roll > 0.3 else "no"
        found = Rollout(case, "ok", output, Score(toy.reward(TASKS[case], output)))
        return (Rollout(case, "lost") if roll < 0.1 else found,)


def outcome_of(step, operators, context):
    try:
        return (
            StepOutcome()
            if step.operator == DECIDE
            else run_without_loop(operators[step.operator](step, context))
        )
    except Rejected as fault:
        return StepOutcome(rejection=fault.reason)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", SETTINGS)
def test_restoring_at_any_moment_changes_nothing(name, seed, monkeypatch):
    monkeypatch.setattr(routine, "MAX_LOG_EVENTS", 40)
    random, parts = Random(seed), parts_of(name, seed)
    search, twin, operators = parts.search, parts_of(name, seed).search, {**parts.operators}
    operators[MEASURE], flying, left = measure, [], 400
    while True:
        if random.random() < 0.1:
            state, twin = twin.state(), parts_of(name, seed).search
            twin.restore(state)
        progress = RunProgress(RunLimits(), len(flying), left)
        answer = search.ask(progress)
        assert twin.ask(progress) == answer
        if isinstance(answer, SearchDone):
            break
        if isinstance(answer, Step):
            flying.append(answer)
            left = max(0, left - 1)
        if not isinstance(answer, Step) or len(flying) == 8:
            step = flying.pop(random.randrange(len(flying)))
            outcome = outcome_of(step, operators, Flaky(random))
            assert search.tell(step, outcome) == twin.tell(step, outcome)
    assert not flying
    assert search.best() == twin.best()
    assert left < 320


def test_a_state_that_the_method_does_not_repeat_is_refused():
    search, progress = parts_of("gepa", 0).search, RunProgress(RunLimits(), 0, 100)
    search.tell(search.ask(progress), StepOutcome((Rollout(0, "ok"),)))
    with pytest.raises(InputError, match="does not repeat the choices"):
        parts_of("gepa", 0).search.restore(search.state().replace('"step":"', '"step":"x'))
