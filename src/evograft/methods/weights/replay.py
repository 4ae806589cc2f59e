"""What a learner leaves for the next: examples to replay, and tasks that show forgetting."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evograft.core.errors import InputError
from evograft.core.serialization import loads
from evograft.core.task import Task
from evograft.dataloader import read_text
from evograft.engine.result import read_run
from evograft.storage.folder import ADAPTERS
from evograft.training.updates import TrainExample

RECORD = f"{ADAPTERS}/replay.json"


@dataclass(frozen=True)
class EarlierRun:
    """`scorer` is a built-in one's name and options. `best` is the top score on `tasks`."""

    name: str
    instructions: Any  # a text, or a folder's texts
    environment: str
    scorer: Mapping[str, Any] | None
    max_tokens: int
    tasks: Sequence[Task]
    examples: Sequence[TrainExample]
    best: float | None = None


@dataclass(frozen=True)
class ReplayFile:
    """The last of `runs` is the one that wrote it. `began_with` is that one's first adapter."""

    runs: Sequence[EarlierRun] = ()
    began_with: str | None = None


def read_earlier_runs(name: str) -> tuple[Sequence[EarlierRun], Path | None]:
    """That run with all those before it, and the adapter that it ended with."""
    folder = Path(name).expanduser()
    result = read_run(folder).result
    if result is None or not (folder / RECORD).exists():
        raise InputError(f"earlier must be the folder of a finished learner's run, not {folder}.")
    try:
        record = loads(ReplayFile, read_text(folder / RECORD))
        runs = [*record.runs[:-1], replace(record.runs[-1], name=folder.resolve().name)]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise InputError(f"{folder / RECORD} is not as its run wrote it. Restore it.") from None
    return runs, result.adapter or (Path(record.began_with) if record.began_with else None)
