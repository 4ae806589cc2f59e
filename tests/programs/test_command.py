import json
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path

import psutil
import pytest

from evograft import Sandbox
from tests.programs import toy

PROGRAM = ("program", "project/start.py", "project/evaluator.py", "--model", "openai:toy")


@pytest.fixture
def server(server):
    toy.project(start_py="# Mine.\n\nx = 0\n", evaluator_py=toy.EVALUATOR)
    server.answer = toy.add_one
    return server


@pytest.mark.thorough
def test_a_run_is_reported_applied_over_an_edit_and_then_extended(cli, server, monkeypatch):
    printed = cli(*PROGRAM, "-i", 1, "--run-dir", "run")
    assert f"Sandbox: {Sandbox().chosen_level()} (no network" in printed.err
    for expected in ("+x = 1", "combined_score 0 -> 1 (higher is better", "evograft apply run"):
        assert expected in printed.out
    Path("project/start.py").write_text("# Still mine.\n\nx = 0\n")
    cli("apply", "run")
    assert Path("project/start.py").read_text() == "# Still mine.\n\nx = 1\n"
    monkeypatch.chdir("project")
    result = json.loads(cli("resume", "../run", "--iterations", 2, "--json").out)
    assert (result["usage"]["calls"], result["baseline_reward"]) == (2, 0)
    assert result["metrics"] == {"combined_score": result["final_reward"]}
    cli("apply", "../run")
    assert Path("start.py").read_text() == "# Still mine.\n\nx = 2\n"
    assert "does not apply" in cli("resume", "../run", "--rounds", 2, status=2).err


@pytest.mark.thorough
def test_a_folder_is_applied_whole_or_not_at_all(cli, server):
    Path("project/b.py").write_text("y = 0\n")
    Path("project/evaluator.py").write_text(
        toy.EVALUATOR.replace("(path)[", "(path + '/start.py')[")
    )
    server.answer = lambda _: "start.py\n```\nx = 1\n```\nb.py\n```\ny = 1\n```\nc.py\n```\nz\n```"
    cli("program", "project", *PROGRAM[2:], "-i", 1, "--run-dir", "run")
    assert "runpy" not in server.requests[0].prompt
    Path("project/start.py").write_text("x = 5\n")
    assert "start.py has changed" in cli("apply", "run", status=1).err
    assert Path("project/b.py").read_text() == "y = 0\n"
    Path("project/start.py").write_text("# Mine.\n\nx = 0\n")
    cli("apply", "run")
    assert [Path("project", name).read_text() for name in ("b.py", "c.py")] == ["y = 1\n", "z\n"]


def test_a_dry_run_evaluates_the_start_and_makes_no_call(cli, server):
    printed = cli(*PROGRAM, "--dry-run", "--price", "1,1")
    assert "The start scores 0 on combined_score." in printed.out
    assert not server.requests
    assert not Path(".evograft").exists()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--objective", "ms"), "like max:accuracy"),
        (("--allow-read", "nowhere"), "no such file"),
        (("--sandbox", "docker"), "bubblewrap"),
        (("--config", "missing.yaml"), "no such file"),
        (("--primary-model", "a"), "either"),
    ],
)
def test_bad_flags_exit_with_2(cli, server, flags, said):
    assert said in cli(*PROGRAM, *flags, status=2).err


def begin(*flags):
    command = [sys.executable, "-m", "evograft", *PROGRAM, "--run-dir", "run", *map(str, flags)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("how", "level"),
    [
        (signal.SIGINT, "bubblewrap"),
        *((signal.SIGKILL, level) for level in ("bubblewrap", "landlock", "process")),
    ],
)
@pytest.mark.slow
def test_a_run_that_is_stopped_in_a_hanging_evaluation_leaves_no_child(cli, server, how, level):
    server.answer = lambda _: toy.fenced("import os; os.system('setsid sleep 299')")
    process = begin("-i", 1, "--sandbox", level)
    family = []
    while not any(member.info["name"] == "sleep" for member in family):
        assert process.poll() is None
        ids = {member.pid for member in psutil.Process(process.pid).children(recursive=True)}
        family = [member for member in psutil.process_iter(["name"]) if member.pid in ids]
    process.send_signal(how)
    said = process.communicate()[1]
    deadline = time.monotonic() + 20
    while any(map(is_alive, family)):
        assert time.monotonic() < deadline
    if how == signal.SIGINT:
        assert (process.returncode, "evograft resume run" in said) == (130, True)
        result = json.loads(cli("resume", "run", "--timeout", 1, "--json").out)
        assert (result["outcomes"], len(server.requests)) == ({"timeout": 1}, 1)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


UNINTERRUPTED = {}  # each method's result, which every point of the kill is compared with


@pytest.mark.parametrize("method", ["default", "openevolve"])
@pytest.mark.parametrize(
    "calls", [9, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 24, 3))]
)
@pytest.mark.slow
def test_kill_and_resume_keep_the_archive_the_numbering_and_the_spend(cli, server, method, calls):
    server.answer = lambda prompt: toy.fenced(f"x = {zlib.crc32(prompt.encode()) % 1000}")
    flags = "-i", 24, "--lockstep", "--workers", 2, "--method", method
    if method not in UNINTERRUPTED:
        printed = cli(*PROGRAM, *flags, "--run-dir", "whole", "--json")
        UNINTERRUPTED[method] = json.loads(printed.out)
    whole = UNINTERRUPTED[method]
    server.requests.clear()
    process = begin(*flags)
    while len(server.requests) < calls:
        time.sleep(0.001)
    process.kill()
    process.communicate()
    resumed = json.loads(cli("resume", "run", "--json").out)
    assert resumed["history"] == whole["history"]
    assert 24 <= len(server.requests) <= resumed["usage"]["calls"] <= 24 + 2
