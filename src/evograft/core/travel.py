"""What has to go with a call when it runs on another machine."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Luggage:
    """A file or a folder, less `apart`. If `only` is given, no more of the folder than that.

    An object names its own in a method, `travels_with()`. When it is copied to a machine that lacks
    them, they are copied too, and every absolute `Path` to them leads to the copy.
    """

    root: Path
    only: tuple[Path, ...] | None = None
    apart: tuple[Path, ...] = ()


current_steering: ContextVar[Any] = ContextVar("evograft_steering", default=None)
"""How a learner samples its policy. A copy goes with each call, and comes back to `absorb`."""
