"""Makes the parts that runs on tasks and on programs share: limits, sandbox, executor, proxy."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from evograft.config import RunConfig, parse_assignments
from evograft.core.artifact import Artifact
from evograft.core.errors import EvograftError, InputError, unknown_name
from evograft.core.paths import matches_patterns
from evograft.core.protocols import Executor, PoolName
from evograft.core.secrets import redact
from evograft.core.steps import RunLimits
from evograft.core.task import Task
from evograft.engine.budget import CAPS
from evograft.engine.result import read_run
from evograft.engine.resume import read_circumstances, read_identity
from evograft.executors import resolve_executor
from evograft.sandbox.settings import Sandbox

if TYPE_CHECKING:
    from evograft.models.proxy.server import ModelProxy

Config = TypeVar("Config", bound=RunConfig)
Notify = Callable[[str], None]

BOUNDS = (*CAPS, "rounds", "iterations")
"""The limits that are sure to end a run."""
SANDBOX_OPTIONS = {
    "timeout": "timeout",
    "memory": "memory_mb",
    "allow_read": "read",
    "allow_write": "write",
    "allow_network": "network",
    "pass_env": "env",
}
"""The field of `Sandbox` that each option sets."""
_CLIENTS = re.compile(rb"openai|anthropic|litellm|langchain|dspy", re.I)


def saved_bounds(run_dir: Path) -> dict[str, Any]:
    """Return the bounds of the run in a folder, or nothing if it holds none."""
    with suppress(InputError):
        limits = vars(read_run(run_dir).limits)
        return {name: limits[name] for name in BOUNDS if limits[name] is not None}
    return {}


def with_bounds(config: Config, **default: int) -> Config:
    """Give a config with no bound those of its existing run, or else the default.

    Leaving out the caps of an existing run must not lift them.
    """
    if any(getattr(config, name, None) is not None for name in BOUNDS):
        return config
    saved = {
        name: cap for name, cap in saved_bounds(config.folder).items() if hasattr(config, name)
    }
    return config.with_inferred(**saved or default)


def make_limits(config: RunConfig, n_workers: int, max_concurrency: int) -> RunLimits:
    names = [each.name for each in fields(RunLimits) if hasattr(config, each.name)]
    given = {name: getattr(config, name) for name in names}
    return RunLimits(**given | {"n_workers": n_workers, "max_concurrency": max_concurrency})


def make_sandbox(config: RunConfig, **defaults: Any) -> Sandbox:
    """Combine the sandbox options. `defaults` apply unless a whole `Sandbox` was given."""
    if not isinstance(given := config.sandbox, Sandbox | str | None):
        raise InputError(f"sandbox must be like Sandbox(timeout=60), not {given!r:.60}.")
    overrides = {
        SANDBOX_OPTIONS[name]: getattr(config, name) for name in config.changed(*SANDBOX_OPTIONS)
    }
    level: Any = given
    return replace(given if isinstance(given, Sandbox) else Sandbox(level, **defaults), **overrides)


def make_executor(config: RunConfig) -> Executor:
    if config.executor != "ray":
        # A command may name another executor, to override the cluster that a file or a run has.
        if config.changed("pool", "ship") and not (config.command or {}).get("executor"):
            raise InputError("--pool and --ship are for a cluster. Add --executor ray.")
        return resolve_executor(config.executor)
    from evograft.executors import Pool, Ray

    known = [f"{name}.{each.name}" for name in get_args(PoolName) for each in fields(Pool)]
    if malformed := next((each for each in config.pool if "=" not in each), None):
        raise InputError(f"--pool is like evaluations.cpus=4, not {malformed!r:.60}.")
    asked: dict[str, Any] = {}
    for key, value in parse_assignments(config.pool).items():
        if key not in known:
            raise unknown_name("setting of a pool", key, known)
        name, _, setting = key.partition(".")
        asked.setdefault(name, {})[setting] = value
    pools: dict[str, Any] = {name: Pool(**each) for name, each in asked.items()}
    return Ray(**pools, ship=config.ship)


def refuse_secrets(start: Artifact, tasks: Iterable[Task] = ()) -> None:
    if any(redact(text) != text for text in start.values()):
        raise InputError("The start holds a secret key, which the ledger would keep. Take it out.")
    for number, task in enumerate(tasks, 1):
        if isinstance(task.gold, str) and redact(task.gold) != task.gold:
            raise InputError(
                f"The gold answer of task {number} holds a key, or the value of an environment "
                "variable named like a secret. A right output would be redacted and score as "
                "wrong. Take it out, or unset the variable."
            )


def make_proxy(
    config: RunConfig, models: Sequence[Any], start: Iterable[str] = (), *, replaces: bool = False
) -> ModelProxy:
    """Return the proxy for a command whose requests go to the providers of `models`, in order."""
    from evograft.models.proxy.forwarding import ProviderRouter
    from evograft.models.proxy.server import ModelProxy

    router = ProviderRouter(models, is_capped=bool(_list_caps(config)), replaces=replaces)
    return ModelProxy(router, "\n".join(start), [*make_sandbox(config).env])


def names_a_client(sources: Iterable[bytes]) -> bool:
    """Return whether code may call a model. Other programs must not gain a way to spend."""
    return any(map(_CLIENTS.search, sources))


def meter_sdks(config: RunConfig, run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `run`, so that the SDK requests of all the user's functions are metered."""
    from evograft.models.proxy.interception import SdkMeter, call_metered

    return partial(call_metered, SdkMeter(_list_caps(config), config.price), run)


def _list_caps(config: RunConfig) -> list[str]:
    return config.changed("max_tokens", "max_cost")


def as_recorded(
    is_untracked: Callable[[str], bool], run_dir: Path, frozen: Sequence[str]
) -> Callable[[str], bool]:
    """Keep the files that a begun run may edit as they were, whatever git tracks by now."""
    if read_identity(run_dir):
        with suppress(EvograftError):  # the run itself reports a damaged folder
            start, uneditable = read_run(run_dir).start, read_circumstances(run_dir)
            held = {name for name in uneditable if not matches_patterns(name, frozen)}
            return lambda name: name not in start and (name in held or is_untracked(name))
    return is_untracked
