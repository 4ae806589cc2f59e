"""The adapter for Reasoning Gym, whose puzzles are generated and scored by its own code."""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
import threading
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

from evograft.core.errors import InputError, check_number, missing_extra
from evograft.core.parsing import parse_literal, read_tag
from evograft.core.task import Score, Task
from evograft.core.text import one_line
from evograft.environments.base import Environment
from evograft.sandbox.levels import Level
from evograft.sandbox.pool import SandboxPool
from evograft.sandbox.settings import Sandbox

PUZZLES, MAX_PUZZLES = 200, 100_000
CHECK_SECONDS = 60
# Each check in flight needs a process that has imported Reasoning Gym, which takes seconds.
_CHECKS, _OPENING = threading.Semaphore(os.cpu_count() or 1), threading.Lock()
_FORMAT = "\n\nPut your final answer between <answer> and </answer>."
_GENERATE = """\
import pickle, sys
name, options = pickle.load(sys.stdin.buffer)
out, sys.stdout = sys.stdout.buffer, sys.stderr
from reasoning_gym.factory import DATASETS, create_dataset
if name not in DATASETS:
    sys.exit(f"Its datasets are {', '.join(sorted(DATASETS))}.")
entries = create_dataset(name, **options)
pickle.dump({e["question"].strip(): (e["answer"], pickle.dumps(e)) for e in entries}, out)
"""


class ReasoningGym(Environment):
    """The puzzles of one Reasoning Gym dataset. They need no tools.

    Args:
        name: The dataset's name.
        size: How many puzzles to generate. Repeats are dropped.
        seed: Seeds them.
        sandbox: Its level confines the checker.
        **options: The dataset's own settings, such as `max_terms`.

    Example:
        ToolAgent(model, partial(ReasoningGym, "chain_sum", max_terms=4))
    """

    has_tools = False

    def __init__(
        self,
        name: str,
        *,
        size: int = PUZZLES,
        seed: int = 0,
        sandbox: Sandbox | None = None,
        **options: Any,
    ) -> None:
        check_number("size", size, 1, MAX_PUZZLES, whole=True)
        self._name, self._level = name, sandbox.level if sandbox else None
        self._request = pickle.dumps((name, {"size": size, "seed": seed, **options}))
        self._puzzles = _generate(name, self._request)

    def tasks(self) -> list[Task]:
        return [Task(question + _FORMAT, gold) for question, (gold, _) in self._puzzles.items()]

    def create(self, task: Task) -> None:
        if not (puzzle := self._puzzles.get(task.prompt.removesuffix(_FORMAT))):
            raise InputError(f"{self._name} scores only its own puzzles. Name no file of tasks.")
        self._entry = puzzle[1]
        with _OPENING:  # here, so that a machine with no sandbox is refused before a call is paid
            self._pool = _open_pool(self._level)

    def evaluate(self, task: Task, answer: str) -> Score:
        """Score in the sandbox, since several checkers run the answer as Python."""
        marked = read_tag(answer, "answer")
        given = (answer if marked is None else marked).strip()
        with _CHECKS, self._pool.borrow() as process:
            result = process.run(pickle.dumps(partial(_check, self._request, self._entry, given)))
        try:
            reward = min(1.0, max(0.0, float(result.reply)))
        except ValueError:
            return Score(0, f"The checker could not score it. {result.error_text(300)}")
        return Score(reward, "" if reward == 1 else f"Its answer was {one_line(given, 200)!r}.")


def parse_dataset_spec(spec: str) -> tuple[str, dict[str, Any]]:
    """Split text like `chain_sum max_terms=4` into the dataset's name and its settings."""
    name, *settings = spec.split() or [""]
    pairs = (each.partition("=") for each in settings)
    try:
        return name, {key: parse_literal(value) for key, _, value in pairs}
    except (ValueError, SyntaxError):
        raise InputError(
            f"Write the settings in {spec!r} like max_terms=4, with Python values and no spaces."
        ) from None


@cache
def _generate(name: str, request: bytes) -> dict[str, tuple[Any, bytes]]:
    """Return each question's gold and pickled entry.

    Some generators iterate over sets, so only a process with a fixed hash seed repeats them.
    """
    if not find_spec("reasoning_gym"):
        raise missing_extra("Reasoning Gym", "reasoning-gym")
    command, fixed = [sys.executable, "-P", "-c", _GENERATE], os.environ | {"PYTHONHASHSEED": "0"}
    done = subprocess.run(command, input=request, capture_output=True, env=fixed, check=False)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(f"Reasoning Gym cannot make {name!r} with these settings. {cause}")
    return pickle.loads(done.stdout)  # type: ignore[no-any-return]


@cache
def _open_pool(level: Level | None) -> SandboxPool:
    pool = SandboxPool(Sandbox(level, timeout=CHECK_SECONDS), project=False)
    pool.preload(["reasoning_gym", __name__])
    atexit.register(pool.__exit__)
    return pool.__enter__()


def _check(request: bytes, entry: bytes, answer: str) -> str:
    from reasoning_gym import create_dataset

    name, options = pickle.loads(request)
    return str(float(create_dataset(name, **options).score_answer(answer, pickle.loads(entry))))
