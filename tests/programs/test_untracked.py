"""Files that git does not track may be private, so no model is shown them."""

import json
import subprocess
from pathlib import Path

import pytest

import evograft
from evograft import FileTree
from evograft.core.errors import InputError
from tests.programs.test_agent import EVALUATOR, Worker, raise_value, shell
from tests.programs.toy import prompts

pytestmark = pytest.mark.thorough
PRIVATE = "salaries = 5\n"


def git(*arguments):
    subprocess.run(["git", *arguments], check=True, capture_output=True)


@pytest.fixture(autouse=True)
def repository():
    Path("repo/tests").mkdir(parents=True)
    Path("repo/a.py").write_text("A = 0\n")
    Path("repo/.gitignore").write_text(".env\n")
    git("init", "repo")
    git("-C", "repo", "add", ".")
    Path("repo/scratch.py").write_text(PRIVATE)
    Path("judge").mkdir()
    Path("judge/evaluator.py").write_text(EVALUATOR)


def go(model, start="repo", **options):
    options = {"iterations": 1, "n_workers": 1, "repeats": 1, "run_dir": "run"} | options
    return evograft.evolve_program(start, "judge/evaluator.py", model=model, **options)


def rewrites(name, text):
    return evograft.scripted(lambda _: f"Rewrite it.\n\n{name}\n```python\n{text}\n```")


def test_an_untracked_file_is_evaluated_but_not_shown_or_replaced_even_once_it_is_added():
    result = go(model := rewrites("scratch.py", "S = 9"))
    assert (result.baseline_reward, result.outcomes()) == (5, {"frozen_text": 1})
    git("-C", "repo", "add", ".")
    result = go(later := rewrites("a.py", "A = 1"), iterations=2)
    assert (result.baseline_reward, result.final_reward) == (5, 6)
    assert "salaries" not in str([*prompts(model), *prompts(later)])


def test_a_run_that_began_with_a_file_as_editable_goes_on_with_it():
    git("-C", "repo", "add", ".")
    go(rewrites("a.py", "A = 1"))
    git("-C", "repo", "rm", "--cached", "scratch.py")
    assert go(rewrites("scratch.py", "S = 9"), iterations=2).final_reward >= 9


def test_editable_includes_an_untracked_file_and_a_typo_is_refused():
    with pytest.raises(InputError, match="--editable names 'scrach"):
        go(rewrites("scratch.py", "S = 9"), editable=["scrach.py"])
    assert go(rewrites("scratch.py", "S = 9"), editable=["scratch.py"]).final_reward == 9


def test_a_start_of_which_git_tracks_nothing_is_read_whole():
    Path("repo/new").mkdir()
    Path("repo/new/.gitkeep").touch()
    git("-C", "repo", "add", "new")
    Path("repo/new/b.py").write_text("B = 0\n")
    assert go(rewrites("b.py", "B = 1"), "repo/new").final_reward == 1


def test_an_agents_copy_lacks_an_untracked_file_after_a_resume_too():
    model = Worker(lambda _: [shell("cat *.py"), raise_value("a.py")])
    assert go(model, proposer="agent").final_reward == 6
    git("-C", "repo", "add", ".")
    go(model, proposer="agent", iterations=2)
    assert "A = 1" in str(model.results)
    assert "salaries" not in str([model.results, model.prompts])


def test_the_plan_of_a_benchmark_names_what_may_change_and_what_is_held_back(cli, server):
    Path("repo/timing.py").write_text("import a, scratch\nprint(a.A, 'named by a command')\n")
    Path("repo/tests/test_mine.py").write_text(f"def test():\n    {PRIVATE}")
    Path("repo/.env").write_text("TOKEN=1\n")
    Path("repo/b.py").write_text("B = 0\n")
    git("-C", "repo", "add", "b.py")
    flags = "--test", "true", "--bench", "python timing.py", "--model", "openai:toy"
    shown = cli("program", "repo", *flags, "--dry-run", "--json").out
    plan = json.loads(shown)["plan"]
    assert "All of 2 files (a.py, b.py) may change" in plan
    assert "changes that): scratch.py, tests/test_mine.py." in plan
    assert "named like it: .env." in plan
    assert "named by a command" in shown
    assert "salaries" not in shown


@pytest.mark.parametrize("flags", [["--run-cmd", "cat a.py"], []])
def test_a_folder_that_evolves_on_tasks_names_its_untracked_files(cli, server, flags):
    Path("cases.csv").write_text("question,answer\n" + "".join(f"q{n},a\n" for n in range(30)))
    start = "--start", "repo", "--model", "openai:toy"
    shown = cli("evolve", "cases.csv", *start, *flags, "--dry-run").out
    (line,) = (line for line in shown.split("\n") if line.startswith("Not tracked by git"))
    assert "neither shown nor edited" in line and line.endswith(": scratch.py.")
    assert "salaries" not in shown


def test_a_file_tree_holds_an_untracked_file_only_if_it_is_named():
    assert "scratch.py" not in FileTree("repo").initial()
    assert "scratch.py" in FileTree("repo", frozen=["!scratch.py"]).initial()


def test_the_log_does_not_call_a_candidate_outside_the_result_kept(cli):
    go(rewrites("a.py", "B = 0"))
    assert "archived  #1" in cli("log", "run", "--all").out
    assert "1 archived" in cli("status", "run").out
    assert json.loads(cli("status", "run", "--json").out)["outcomes"] == {"kept": 1}
