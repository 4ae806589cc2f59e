"""Reasoning Gym and TextWorld, played through the agent and scored by their own code."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import psutil
import pytest

from evograft import InputError, Sandbox, Task
from evograft.environments import reasoning_gym as puzzles
from evograft.sandbox import levels
from tests.agents.stage import agent, sent

pytestmark = pytest.mark.slow
COUNTDOWN = "reasoning-gym:countdown size=6 max_numbers=4"


def test_a_puzzle_gets_the_score_of_reasoning_gyms_own_checker():
    import reasoning_gym

    dataset = reasoning_gym.create_dataset("countdown", size=6, seed=0, max_numbers=4)
    tasks, rewards = agent([], COUNTDOWN).tasks(), set()
    for task, entry in zip(tasks, dataset, strict=True):
        assert task.prompt.startswith(entry["question"].strip())
        for answer in entry["answer"], f"0 + ({entry['answer']})", "1 + 1", "no idea":
            solver = agent([f"Let me think.\n<answer>{answer}</answer>"], COUNTDOWN)
            assert solver.solve(task).score.reward == dataset.score_answer(answer, entry)
            rewards.add(dataset.score_answer(answer, entry))
    assert len(rewards) > 2
    assert solver.check(task, scores=True).endswith("tools: ")
    assert entry["answer"] not in str(sent(solver))


def test_an_answer_that_a_checker_runs_as_python_stays_in_the_sandbox(tmp_path):
    import reasoning_gym

    file = tmp_path / "written"
    answer = f"open({str(file)!r}, 'w').close()"
    solver = agent([answer], "reasoning-gym:n_queens size=1 n=4 max_remove=2")
    assert solver.solve(solver.tasks()[0]).score.reward == 0
    assert not file.exists()
    dataset = reasoning_gym.create_dataset("n_queens", size=1, n=4, max_remove=2)
    dataset.score_answer(answer, dataset[0])
    assert file.exists()


def test_the_checker_heeds_the_sandbox_level_and_starts_no_more_processes_than_cores(monkeypatch):
    monkeypatch.setattr(levels, "find_obstacle", lambda level: "It is not here.")
    monkeypatch.setattr(puzzles, "_open_pool", cache(puzzles._open_pool.__wrapped__))
    monkeypatch.setattr(puzzles, "_CHECKS", threading.Semaphore(1))
    tasks = (solver := agent("1", COUNTDOWN)).tasks()
    with pytest.raises(InputError, match="--sandbox process"):
        solver.solve(tasks[0])
    assert not solver.model.requests

    solver = agent(f"<answer>{tasks[0].gold}</answer>", COUNTDOWN, sandbox=Sandbox("process"))
    before = {*psutil.Process().children()}
    with ThreadPoolExecutor(6) as pool:
        assert {each.score.reward for each in pool.map(solver.solve, tasks[:1] * 6)} == {1}
    assert len({*psutil.Process().children()} - before) == 1


def test_a_puzzle_is_planned_as_one_call(cli, server):
    printed = cli("evolve", "--env", COUNTDOWN, "--model", "openai:m", "--dry-run")
    assert "6 tasks" in printed.out + printed.err and "An episode" not in printed.out + printed.err


def test_a_folder_of_games_is_saved_so_that_a_resume_finds_it_from_anywhere(cli, server):
    Path("games").mkdir()
    printed = cli("evolve", "--env", "textworld:games", "--model", "openai:m", status=2)
    assert f"textworld:{Path('games').resolve()} has no tasks" in printed.err


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ("reasoning-gym", "chain_sum"),
        ("reasoning-gym:chain_sum terms", "like max_terms=4"),
        ("textworld:missing", "no folder of games"),
    ],
)
def test_a_faulty_spec_is_refused_with_its_fix(spec, said):
    with pytest.raises(InputError, match=said):
        agent([], spec).tasks()


def test_a_text_game_is_made_once_and_scored_by_its_own_points(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def play(commands, spec="textworld"):
        solver = agent([*(f"Call: play({each!r})" for each in commands), "Answer: ok"], spec)
        return solver.solve(solver.tasks()[0]), str(sent(solver)[0])

    idle, request = play(
        ["save", "look then script", "look. undo", "restart", "\\h", "o save", "x knife"]
    )
    assert [each.failed for each in idle.actions] == [*[True] * 6, False]
    assert (idle.score.reward, [*tmp_path.iterdir()]) == (0, [tmp_path / "cache"])
    assert "cookbook" in request
    assert "$$" not in request

    (game,) = tmp_path.rglob("*.z8")
    made, spec = game.stat().st_mtime_ns, f"textworld:{game.parent}"
    way = json.loads(game.with_suffix(".json").read_text())["metadata"]["walkthrough"]
    with ThreadPoolExecutor(3) as pool:
        won, again, partly = pool.map(play, [way, way, way[:-1]], ["textworld", spec, spec])
    assert won == again
    assert (won[0].score.reward, won[0].score.metrics["won"]) == (1, 1)
    assert "RESTART" not in won[0].actions[-1].result
    assert 0 < partly[0].score.reward < 1
    assert game.stat().st_mtime_ns == made
    with pytest.raises(InputError, match="`game` column"):
        agent([], spec).solve(Task("Win.", fields={"game": "../1"}))
