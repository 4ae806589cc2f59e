"""Runs in a process of its own, to be killed. `python -m tests.engine.killing N` checks N kills."""

import argparse
import os
import resource
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import closing
from functools import cache
from pathlib import Path
from random import Random

from tests import toy

WORKERS, CALLS = 8, 300


def noisy_run(text, task):
    """Wrong one time in ten, but always for the same prompt and task."""
    return toy.run(text, task) if zlib.crc32(f"{text}{task.prompt}".encode()) % 10 else "no"


def propose(text, task, output, reward):
    return f"{toy.rule(task)} ({zlib.crc32(task.prompt.encode()) % 4})"


WORLD = {"run": noisy_run, "propose": propose, "n_workers": WORKERS, "max_calls": CALLS}


def finish(folder, lockstep):
    """Every call leaves one byte in `calls`, whatever becomes of the process."""
    log = os.open(folder / "calls", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def logged(function):
        return lambda *args: os.write(log, b".") and function(*args)

    functions = {name: logged(WORLD[name]) for name in ("run", "propose")}
    try:
        return toy.go(**WORLD | functions, run_dir=folder / "run", asynchronous=not lockstep)
    finally:
        os.close(log)


def start(folder, lockstep, file_limit=resource.RLIM_INFINITY):
    script = f"""
import resource, pathlib
from tests.engine.killing import finish
resource.setrlimit(resource.RLIMIT_FSIZE, ({file_limit}, {file_limit}))
finish(pathlib.Path({str(folder)!r}), {lockstep})
"""
    root = Path(__file__).parents[2]
    return subprocess.Popen(
        [sys.executable, "-c", script], cwd=root, stderr=subprocess.PIPE, text=True
    )


def calls_made(folder):
    return (folder / "calls").stat().st_size if (folder / "calls").exists() else -1


def kill_after(process, folder, calls, delay=0.0, how=signal.SIGKILL):
    while calls_made(folder) < calls and process.poll() is None:
        time.sleep(0.001)
    time.sleep(delay)
    process.send_signal(how)
    return process.communicate()[1]


@cache
def uninterrupted():
    with tempfile.TemporaryDirectory() as folder:
        return finish(Path(folder), lockstep=True)


def check_kill(seed, folder):
    """One kill in five comes while the folder is being made. True if it cut the run short."""
    dice, lockstep = Random(seed), seed % 2 == 1
    process = start(folder, lockstep)
    calls = 0 if seed % 5 == 0 else dice.randrange(CALLS - 40)
    kill_after(process, folder, calls, dice.random() * 0.03)
    result = finish(folder, lockstep)
    toy.git(folder / "run", "fsck", "--strict")
    assert toy.git(folder / "run", "show", "stable:rules") == result.rendered
    with closing(sqlite3.connect(folder / "run/journal.sqlite")) as journal:
        assert journal.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        (steps,) = journal.execute("SELECT count(DISTINCT step) FROM calls").fetchone()
    assert steps <= calls_made(folder) <= result.usage.calls <= min(CALLS, steps + WORKERS)
    if lockstep:
        whole = uninterrupted()
        assert (result.history, result.final_reward) == (whole.history, whole.final_reward)
    return process.returncode == -signal.SIGKILL


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int)
    kills = parser.parse_args().kills
    killed = seed = 0
    while killed < kills:
        with tempfile.TemporaryDirectory() as scratch:
            killed += check_kill(seed, Path(scratch))
        seed += 1
    print(f"{killed} killed runs resumed and passed every check.")
