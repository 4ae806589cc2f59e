"""The final measurement counts every sealed task that the budget allows, and every failure."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from evograft import Score, Task, evolve
from evograft.core.artifact import Artifact
from evograft.core.retries import Retries
from evograft.core.steps import RunLimits, RunProgress, SearchDone, StepOutcome
from evograft.core.task import Rollout
from evograft.demos import crafting_agent
from evograft.engine import gateway
from evograft.engine.final_eval import HeldOutEval, ResultExtras
from evograft.engine.plan import CostModel
from evograft.engine.split import TaskSplit
from tests import toy

SEALED = [Task(f"sealed {n}", "yes") for n in range(60)]
EASY, HARD = SEALED[:7], SEALED[7:14]


@pytest.fixture(autouse=True)
def without_waits(monkeypatch):
    monkeypatch.setattr(gateway, "CLIENT_RETRIES", Retries(attempts=1))


def measured(sealed_run, **options):
    """The result is the start with any rule. `sealed_run(is_result, task)` answers sealed tasks."""

    async def run(text, task):
        if task in SEALED:
            return await sealed_run(text != toy.START, task)
        return toy.run(text, task)

    return toy.go(run=run, held_out=SEALED, **{"max_calls": 1_000} | options)


def trading(fail):
    """The result gains 7 tasks, and gets no answer on 7 that the start solves."""

    async def run(is_result, task):
        if is_result and task in EASY:
            await fail()
        return "no" if task in HARD and not is_result else "yes"

    return run


async def drop():
    raise ConnectionError


async def hang():
    await asyncio.sleep(3_600)


@pytest.mark.parametrize("fail", [drop, pytest.param(hang, marks=pytest.mark.thorough)])
def test_a_result_that_never_answers_some_tasks_scores_0_on_them(fail):
    result = measured(trading(fail), call_timeout=1, asynchronous=True, n_workers=8)
    assert (result.sealed_tasks, result.verdict) == (60, "unclear")
    assert result.baseline_reward == result.final_reward == pytest.approx(53 / 60)
    assert "On 7 sealed tasks, only one side ever answered" in " ".join(result.notes)


@pytest.mark.parametrize(("side", "tasks", "final"), [("result", 2, 0.5), ("start", 1, 1)])
def test_with_no_budget_to_ask_again_only_the_result_scores_0(side, tasks, final):
    start, result = Artifact({"prompt": "start"}), Artifact({"prompt": "result"})
    search = SimpleNamespace(ask=lambda _: SearchDone("budget"), best=lambda: result)
    sealed = HeldOutEval(
        search, start, TaskSplit([], SEALED[:2], [0, 1]), CostModel(), ResultExtras
    )
    progress = RunProgress(RunLimits(max_calls=20), left=0, reserve=4, spent=0.8)
    for step in [sealed.ask(progress) for _ in range(4)]:
        lost = (step.artifact["prompt"], *step.tasks) == (side, 0)
        rollout = Rollout(0, "lost") if lost else Rollout(*step.tasks, "ok", score=Score(1))
        sealed.tell(step, StepOutcome((rollout,)))
    assert isinstance(sealed.ask(replace(progress, reserve=0, spent=1)), SearchDone)
    found = sealed.findings()
    assert (found["sealed_tasks"], found["final_reward"]) == (tasks, final)


def test_a_start_that_never_answers_some_tasks_scores_0_on_them():
    async def run(is_result, task):
        return await drop() if task in HARD and not is_result else "yes"

    result = measured(run)
    assert (result.sealed_tasks, result.final_reward) == (60, 1)
    assert result.baseline_reward == pytest.approx(53 / 60)


def test_many_such_tasks_are_not_taken_for_an_outage():
    async def run(is_result, task):
        return await drop() if is_result and task in SEALED[:20] else "yes"

    result = measured(run, n_workers=1)
    assert (result.sealed_tasks, result.verdict) == (60, "worse")


def test_a_failure_that_does_not_repeat_costs_nothing():
    dropped = set()

    async def run(is_result, task):
        if task in HARD and is_result and task not in dropped:
            dropped.add(task)
            await drop()
        return "yes"

    result = measured(run)
    assert (result.sealed_tasks, result.baseline_reward, result.final_reward) == (60, 1, 1)


@pytest.mark.thorough
def test_a_result_that_hangs_until_the_time_is_up_is_not_improved():
    result = measured(trading(hang), max_seconds=6, rounds=2, asynchronous=True, n_workers=8)
    assert result.verdict != "improved"


def test_what_a_search_leaves_unspent_goes_to_the_measurement():
    result = measured(trading(lambda: asyncio.sleep(0)), max_calls=300)
    assert result.stop_reason == "solved"
    assert 2 * result.sealed_tasks > 300 / 5
    assert 290 <= result.usage.calls <= 300


@pytest.mark.thorough
def test_an_agent_is_measured_on_every_sealed_task_that_the_budget_allows():
    given = crafting_agent.arguments("voyager")
    tasks = given.pop("tasks")
    options = {"held_out": tasks[:14], "max_calls": 250, "method": "voyager"}
    result = evolve(tasks[14:], **given | options)
    assert result.sealed_tasks == 14
    assert result.usage.calls <= 250
