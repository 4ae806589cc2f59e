"""What a run tells `on_event`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from evograft.core.steps import Decision
from evograft.ledger.calls import Usage


@dataclass(frozen=True)
class Event:
    """`started` comes once, before any call, and `progress` whenever steps have ended.

    `score` is the mean reward of the latest unsealed rollouts. They are experiments, so it shows
    the trend and is not the result's score. For a program, it is the best score so far.
    """

    kind: Literal["started", "progress", "decision"]
    run_dir: Path
    usage: Usage
    in_flight: int = 0
    score: float | None = None
    sealing: bool = False
    decision: Decision | None = None
    message: str = ""
