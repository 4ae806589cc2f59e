"""The start of a run that has no program yet."""

from __future__ import annotations

import os
from difflib import get_close_matches
from pathlib import Path

from evograft.config import ProgramRunConfig
from evograft.core.artifact import Artifact
from evograft.core.errors import InputError
from evograft.dataloader.source import SourceSnapshot


def read_new_file(path: Path, config: ProgramRunConfig) -> SourceSnapshot | None:
    """Return an empty start for a file that the goal asks for, unless its name may be a typo."""
    if not (config.goal and path.suffix and path.parent.is_dir()) or os.path.lexists(path):
        return None
    names = [each.name for each in path.parent.iterdir()]
    if not config.resumed and (close := get_close_matches(path.name, names, n=1, cutoff=0.85)):
        raise InputError(
            f"There is no {path}. Did you mean {close[0]}? To start from nothing, create it empty."
        )
    return SourceSnapshot(path.name, False, {path.name: ""}, path=path.resolve())


def describe_blank_start(start: Artifact, goal: str) -> list[str]:
    """Return the plan's line about a blank start, which is refused if it has no goal."""
    if not start.is_blank:
        return []
    if not goal:
        raise InputError(
            "The start is empty. Give a --goal that says what to write, and how the evaluator "
            "calls it."
        )
    return ["There is no program yet, so the first is written from the goal, with no baseline."]
