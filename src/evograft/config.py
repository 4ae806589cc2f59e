"""Refuses bad arguments before anything is written or spent."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.errors import UNBOUNDED, InputError, check_number
from evograft.core.secrets import redact, remember_env_secrets
from evograft.core.steps import RunLimits
from evograft.core.task import Task
from evograft.engine.budget import CAPS
from evograft.engine.plan import MIN_CALLS

DEFAULT_ROUNDS = 8  # with no other bound: about a thousand calls at the default workers
DEFAULT_CALLS = 1_000  # the same for the other methods, whose rounds may take any number
MAX_TASKS = 1_000_000
MAX_WORKERS = 1_024


def checked_tasks(name: str, tasks: Iterable[Task], needed: bool = True) -> list[Task]:
    if isinstance(tasks, str) or not isinstance(tasks, Iterable):
        raise InputError(f"{name} must be a list of Task. Make one with tasks_from(rows).")
    listed = list(islice(tasks, MAX_TASKS + 1))
    if needed and not listed:
        raise InputError(f"{name} is empty. Give it at least one task.")
    if len(listed) > MAX_TASKS:
        raise InputError(f"{name} is past the limit of {MAX_TASKS:,} tasks. Take a sample.")
    for task in listed:
        if not isinstance(task, Task) or not isinstance(task.prompt, str):
            raise InputError(
                f"{name} holds {task!r:.60}, which is not a Task with a text prompt. "
                "Make tasks with tasks_from(rows)."
            )
        if isinstance(task.group, Mapping):  # other tools take an id, the prompt and a dict
            raise InputError(
                f"{name} holds {task!r:.60}, whose group is a dict. Write Task(prompt, gold), "
                "with other columns in fields=."
            )
    return listed


def check_function(name: str, function: Any, *parameters: str) -> None:
    shape = f"{name}({', '.join(parameters)})"
    if not callable(function):
        raise InputError(f"{name} must be a function, {shape}, not {function!r:.60}.")
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError as error:
        raise InputError(f"{name} is called as {shape}, which it cannot take: {error}.") from None
    except ValueError:
        return  # some built-in functions have no signature


def check_limits(limits: RunLimits) -> None:
    for name in ("n_workers", "max_concurrency"):
        check_number(name, getattr(limits, name), 1, MAX_WORKERS, whole=True)
    for name in ("rounds", "patience", *CAPS, "call_timeout"):
        if (value := getattr(limits, name)) is not None or name == "call_timeout":
            whole = name in ("rounds", "patience", "max_calls", "max_tokens")
            check_number(name, value, 1 if whole else 1e-9, UNBOUNDED, whole)


def checked_limits(limits: RunLimits, by_rounds: bool) -> RunLimits:
    """For a run on tasks."""
    check_limits(limits)
    if limits.target_reward is not None:
        check_number("target_reward", limits.target_reward, 0, 1)
    if limits.max_calls is not None and limits.max_calls < MIN_CALLS:
        raise InputError(
            f"A budget of {limits.max_calls} calls is too small to buy a result. Trying one edit "
            f"and measuring it takes {MIN_CALLS}; a useful run takes a few hundred."
        )
    if any(getattr(limits, name) is not None for name in ("rounds", *CAPS)):
        return limits
    if by_rounds:
        return replace(limits, rounds=DEFAULT_ROUNDS)
    return replace(limits, max_calls=DEFAULT_CALLS)


def refuse_secrets(start: Artifact, tasks: Iterable[Task] = ()) -> None:
    remember_env_secrets(os.environ)
    if any(redact(text) != text for text in start.values()):
        raise InputError("The start holds a secret key, which the ledger would keep. Take it out.")
    for number, task in enumerate(tasks, 1):
        if isinstance(task.gold, str) and redact(task.gold) != task.gold:
            raise InputError(
                f"The gold answer of task {number} holds a key, or the value of an environment "
                "variable named like a secret. A right output would be redacted and score as "
                "wrong. Take it out, or unset the variable."
            )
