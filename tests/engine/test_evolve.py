import asyncio
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

import evograft
from evograft import (
    InputError,
    SingleSlot,
    Task,
    evolve_async,
    scorer,
)
from evograft.build import build
from evograft.config import TaskRunConfig
from evograft.executors import Threads
from evograft.storage.folder import new_run_dir
from tests import toy


@pytest.mark.parametrize("asynchronous", [True, False])
def test_a_run_learns_and_reports_sealed_figures(asynchronous):
    result = toy.go(asynchronous=asynchronous)
    assert (result.baseline_reward, result.final_reward, result.verdict) == (0, 1, "improved")
    assert 0 < result.gain_interval[0] < result.gain_interval[1] == 1
    assert result.sealed_tasks == 18
    assert result.outcomes()["committed"] == 3
    assert result.run_dir.parent == Path(".evograft")
    assert result.write_to("prompt.md").read_text() == result.rendered


def test_runs_that_start_in_the_same_second_get_folders_of_their_own():
    assert len({new_run_dir() for _ in range(3000)}) == 3000


def test_the_ledger_is_a_git_repository_that_ignores_the_users_config(monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[init]\ndefaultBranch = x\n[fastimport]\nunpackLimit = bad")
    with monkeypatch.context() as patch:
        patch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
        patch.setenv("GIT_DIR", "elsewhere")
        result = toy.go()
    assert toy.git(result.run_dir, "show", "stable:rules") == result.rendered
    assert toy.git(result.run_dir, "branch", "--format=%(refname:short)") == "dev\nstable\n"
    log = toy.git(result.run_dir, "log", "stable")
    assert log.count("Estimated effect") == log.count('Add "Handle') == 3
    toy.git(result.run_dir, "fsck", "--strict")


def test_every_proposal_has_one_fate():
    propose = toy.Counted(toy.propose)
    assert sum(toy.go(propose=propose).outcomes().values()) == len(propose.calls)


@pytest.mark.thorough
def test_async_functions_run_on_the_callers_loop():
    loops = set()

    def awaitable(function):
        async def call(*args):
            loops.add(asyncio.get_running_loop())
            return function(*args)

        return call

    async def main():
        changes = {name: awaitable(getattr(toy, name)) for name in ("run", "propose", "reward")}
        return await evolve_async(**toy.arguments(**changes)), asyncio.get_running_loop()

    result, loop = asyncio.run(main())
    assert (result.final_reward, loops) == (1, {loop})


def test_the_blocking_call_works_inside_a_running_loop():
    async def main():
        return toy.go()

    assert asyncio.run(main()).final_reward == 1


def slow_run(text, task):
    time.sleep(hash(task.prompt) % 3 / 1000)
    return toy.run(text, task)


@pytest.mark.thorough
def test_lockstep_repeats_from_its_seed():
    first, second, other = (toy.go(run=slow_run, seed=s) for s in (1, 1, 2))
    assert first.history == second.history != other.history


def test_max_concurrency_caps_calls_in_flight():
    run = toy.Counted(lambda *args: time.sleep(0.005) or toy.run(*args))
    toy.go(run=run, n_workers=8, max_concurrency=3, max_calls=100)
    assert run.most == 3


def test_there_is_no_barrier():
    run, waited = toy.Counted(toy.run), []

    def propose(*args):
        if not waited:
            waited.append(len(run.calls))
            deadline = time.monotonic() + 20
            while len(run.calls) < waited[0] + 30 and time.monotonic() < deadline:
                time.sleep(0.005)
            waited.append(len(run.calls))
        return toy.propose(*args)

    toy.go(run=run, propose=propose, asynchronous=True)
    assert waited[1] >= waited[0] + 30


def test_sealed_answers_change_no_decision():
    tasks = toy.tasks(80)
    run = toy.Counted(toy.run)
    honest = toy.go(tasks=tasks, run=run, max_calls=300)
    sealed = {task.prompt for _, task in run.calls[-2 * honest.sealed_tasks :]}
    assert len(sealed) == 24
    assert not sealed & {task.prompt for _, task in run.calls[: -2 * honest.sealed_tasks]}
    flipped = [replace(task, gold="no") if task.prompt in sealed else task for task in tasks]
    misled = toy.go(tasks=flipped, max_calls=300)
    assert (misled.history, misled.rendered) == (honest.history, honest.rendered)
    assert (honest.verdict, misled.verdict) == ("improved", "worse")


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_and_groups_stay_on_one_side(seed):
    tasks = [
        Task(f"{'Qq'[i % 2]} {i // 2}", group=f"g{(i + 1) // 2}" if i % 6 else None)
        for i in range(180)
    ]
    split = build(TaskRunConfig(**toy.arguments(tasks=tasks, seed=seed))).split
    for trait in (lambda task: task.prompt.lower(), lambda task: task.group):
        assert {*map(trait, split.sealed)} & {*map(trait, split.unsealed)} <= {None}
    assert 47 <= len(split.sealed) <= 61


def test_the_users_own_held_out_tasks_are_never_learned_from():
    propose, held_out = toy.Counted(toy.propose), toy.tasks(60)[30:]
    result = toy.go(tasks=toy.tasks(40), held_out=held_out, propose=propose, max_calls=400)
    assert result.sealed_tasks == 30
    assert not {call[1] for call in propose.calls} & set(held_out)


def test_events():
    events = []
    result = toy.go(on_event=events.append)
    assert (events[0].kind, events[0].usage.calls) == ("started", 0)
    assert tuple(event.decision for event in events if event.decision) == result.history
    assert events[-1].sealing
    assert events[-1].usage.calls == result.usage.calls


def test_a_small_budget_says_how_little_it_buys():
    events = []
    toy.go(max_calls=30, on_event=events.append)
    assert "about 1 proposal" in events[0].message


def test_an_executor_of_the_users_own():
    class Inline(Threads):
        calls = 0

        async def call(self, pool, function, *arguments):
            self.calls += 1
            return function(*arguments)

    executor = Inline()
    assert toy.go(executor=executor).usage.calls < executor.calls


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks": [Task("1", "Why?", {"gold": "So."})]}, "group is a dict"),
        ({"tasks": []}, "empty"),
        ({"tasks": [{"q": 1}]}, "tasks_from"),
        ({"tasks": [Task("same")] * 5}, "No task is left"),
        ({"tasks": [Task("a"), Task("b")], "reward": scorer("exact")}, "no gold"),
        ({"run": None}, "agent=LLMAgent"),
        ({"run": lambda task: ""}, r"run\(rendered, task\)"),
        ({"reward": 3}, "reward must be a function"),
        ({"strategy": SingleSlot}, "strategy must be an object"),
        ({"max_calls": 10}, "too small"),
        ({"n_workers": 0}, "n_workers"),
        ({"max_cost": float("nan")}, "max_cost"),
        ({"held_out_frac": 1}, "held_out_frac"),
        ({"method": "defualt"}, "Did you mean 'default'"),
        ({"executor": "rays"}, "Did you mean 'ray'"),
        ({"executor": object()}, "open, call and close"),
        ({"policies": {"acceptence": None}}, "Did you mean 'acceptance'"),
        ({"policies": {"staleness": 3}}, "an object with judge"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(changes, message):
    with pytest.raises(InputError, match=message):
        toy.go(**changes)
    assert not list(Path().iterdir())


def test_a_folder_with_other_files_is_left_alone():
    Path("notes.txt").write_text("mine")
    with pytest.raises(InputError, match="other files"):
        toy.go(run_dir=".")


def test_plain_callables_need_only_the_standard_library():
    roots = [str(Path(module.__file__).parents[1]) for module in (evograft, toy)]
    script = f"""
import sys
at_start = set(sys.modules)  # what the machine's site hooks load
sys.path[:0] = {roots}
from evograft import *
from tests import toy
assert toy.go().final_reward == 1
loaded = {{name.partition(".")[0] for name in sys.modules.keys() - at_start}}
print(sorted(name for name in loaded - sys.stdlib_module_names if not name.startswith("_")))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "['evograft', 'tests']\n", done.stderr
