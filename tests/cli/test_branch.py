"""`evograft apply --branch`."""

import json
import subprocess
from pathlib import Path

import pytest

import evograft
from evograft.engine.result import read_run
from tests.programs.test_agent import EVALUATOR, Worker, raise_value, shell

SUBJECTS = ["Raise A.", "Add D."]
pytestmark = pytest.mark.thorough


def git(*arguments):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *arguments]
    return subprocess.run(command, cwd="repo", capture_output=True, check=True).stdout.decode()


@pytest.fixture(autouse=True)
def repository(monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    Path("repo/lib").mkdir(parents=True)
    Path("repo/lib/a.py").write_bytes(b"A = 0\r\n")
    Path("repo/lib/a.py").chmod(0o755)
    Path("repo/lib/b é.py").write_text("B = 0\n")
    Path("repo/lib/c.py").write_text("C = -1\n")
    Path("repo/README").write_text("Read me.\n")
    Path("judge").mkdir()
    Path("judge/evaluator.py").write_text(EVALUATOR)
    git("init", "-b", "main")
    git("add", ".")
    git("commit", "-m", "Begin")


def evolve(*replies, start="repo/lib"):
    model = evograft.scripted(
        [f"{s}\n\n{name}\n```python\n{text}\n```" for s, name, text in replies]
    )
    options = {"iterations": len(replies), "n_workers": 1, "asynchronous": False, "repeats": 1}
    evograft.evolve_program(start, "judge/evaluator.py", model=model, run_dir="run", **options)


def branch(cli, *more, name="faster", status=0):
    return cli("apply", "run", "--to", "repo/lib", "--branch", name, *more, status=status)


def test_each_gain_is_a_commit_with_its_evidence_and_the_users_work_is_untouched(cli):
    evolve(("Raise A.", "a.py", "A = 1"), ("Lower.", "c.py", "C = -9"), ("Add D.", "d.py", "D = 2"))
    Path("repo/README").write_text("Staged.\n")
    git("add", "README")
    Path("repo/lib/a.py").write_text("A = 'mine'\n")
    index = Path("repo/.git/index").read_bytes()
    assert "Would make" in branch(cli, "--dry-run").out
    assert git("branch", "--list", "faster") == ""
    assert json.loads(branch(cli, "--json").out)["commits"] == SUBJECTS
    assert git("log", "--format=%s", "faster").split("\n") == [*SUBJECTS[::-1], "Begin", ""]
    first, last = (git("show", "--stat", each) for each in ("faster^", "faster"))
    assert ("score = 0" in first, "lib/a.py" in first, "Verdict" in first) == (True, True, False)
    assert "Verdict: improved\n    Score: score -1 -> 2" in last
    assert git("show", "faster:lib/a.py") == "A = 1\r\n"
    assert git("diff", "--summary", "main", "faster") == " create mode 100644 lib/d.py\n"
    assert Path("repo/.git/index").read_bytes() == index
    assert Path("repo/lib/a.py").read_text() == "A = 'mine'\n"
    assert git("branch", "--show-current") == "main\n"


def test_an_agents_edits_and_deletions_make_a_branch(cli):
    Path("repo/lib/untracked.py").write_text("U = 0\n")
    model = Worker(lambda _: [raise_value("b é.py"), shell("rm c.py")])
    options = {"proposer": "agent", "iterations": 1, "repeats": 1, "run_dir": "run"}
    evograft.evolve_program("repo/lib", "judge/evaluator.py", model=model, **options)
    Path("repo/lib/a.py").write_text("A = 5\n")
    git("commit", "-am", "Go on elsewhere")
    warning = (
        "another version of lib/a.py than HEAD has, and with lib/untracked.py, which HEAD lacks"
    )
    assert warning in branch(cli).err
    changes = git("diff", "-z", "--name-status", "main", "faster")
    assert changes == "M\0lib/b é.py\0D\0lib/c.py\0"


def test_the_warning_is_about_the_files_that_the_run_had(cli, server):
    server.answer = lambda _: "Raise A.\n\na.py\n```python\nA = 1\n```"
    Path("repo/lib/notes.txt").write_text("Untracked.\n")
    Path("repo/lib/.settings").write_text("Committed.\n")
    git("add", "lib/.settings")
    git("commit", "-m", "Add settings")
    model = ["--model", "openai:toy", "--iterations", 1, "--repeats", 1]
    cli("program", "repo/lib", "judge/evaluator.py", *model, "--run-dir", "run")
    Path("repo/lib/later.txt").write_text("Written after the run.\n")
    Path("repo/lib/.settings").write_text("Changed after the run.\n")
    assert "measured with lib/notes.txt, which HEAD lacks, so" in branch(cli).err


def test_a_commit_holds_the_whole_of_a_long_summary(cli):
    sentence = f"I raise A, {'which is good, ' * 20}and that is all."
    evolve((sentence, "a.py", "A = 1"))
    branch(cli)
    assert git("log", "-1", "--format=%b", "faster").startswith(f"{sentence}\n")


def test_a_prompt_makes_a_branch(cli):
    cli("demo", "--lockstep", "--run-dir", "run")
    run = read_run(Path("run"))
    Path("repo/prompt.md").write_text(*run.start.values())
    git("add", ".")
    git("commit", "-m", "Add the prompt")
    made = cli("apply", "run", "--to", "repo/prompt.md", "--branch", "better", "--json").out
    assert len(json.loads(made)["commits"]) > 1
    assert [git("show", "better:prompt.md")] == [*run.best.values()]


def test_refusals_name_the_cause_and_make_no_branch(cli):
    Path("repo/lib/a.py").write_text("A = 3\n")
    evolve(("Raise A.", "a.py", "A = 4"))
    assert "lib/a.py that is not committed" in branch(cli, status=1).err
    git("commit", "-am", "The start")
    began = git("rev-parse", "--short", "HEAD").strip()
    assert "exists" in branch(cli, name="main", status=2).err
    for name in ("a..b", "-D", "", "@{-1}"):
        assert "cannot be the name" in branch(cli, name=name, status=2).err
    Path("repo/lib/a.py").write_text("A = 7\n")
    git("commit", "-am", "Later")
    moved = branch(cli, status=1).err
    assert "HEAD has moved on" in moved
    assert f"Check out {began}" in moved
    assert git("branch", "--format=%(refname:short)") == "main\n"
    Path("repo/.git").rename("elsewhere")
    assert "not in a git repository" in branch(cli, status=2).err
