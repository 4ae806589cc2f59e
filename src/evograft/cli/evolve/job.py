"""What is asked of `evograft evolve`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from evograft.cli.flags.executor import ExecutorFlags
from evograft.cli.flags.sandbox import SandboxFlags

DEFAULT_CALLS = 600


@dataclass(frozen=True)
class EvolveFlags(SandboxFlags, ExecutorFlags):
    """The flags by name. A run's folder keeps them, so that `resume` needs none."""

    data: str  # empty if the tasks are the environment's own
    start: str
    prompt: str | None = None
    gold: str | None = None
    group: str | None = None
    sheet: str | None = None
    held_out: str | None = None
    held_out_frac: float = 0.3
    score: str | None = None
    start_file: str | None = None
    protect: Sequence[str] = ()
    goal: str | None = None
    model: str | None = None
    reflector: str | None = None
    reply_tokens: int | None = None
    price: str | None = None
    examples: bool | None = None
    method: str = "default"
    setting: Sequence[str] = ()
    solver: str | None = None
    workers: int | None = None
    rounds: int | None = None
    max_calls: int | None = None
    max_tokens: int | None = None
    max_cost: float | None = None
    max_seconds: float | None = None
    seed: int = 0
    lockstep: bool = False
    is_folder: bool = False  # `start` is then its path
    frozen: Sequence[str] = ()
    run_cmd: str | None = None
    score_cmd: str | None = None
    run_base: str = "."  # what the paths in each of those commands are relative to
    score_base: str = "."
    env: str | None = None
    mcp: Sequence[str] = ()
    max_steps: int | None = None
    tool_calls: str | None = None
    context: str | None = None
    window: int | None = None
    resumed: bool = False
