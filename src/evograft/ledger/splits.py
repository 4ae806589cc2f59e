"""What the runs of a project learned from and sealed, kept as digests of the tasks."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evograft.core.artifact import digest
from evograft.core.errors import InputError, RunStopped
from evograft.core.records import dumps, loads
from evograft.dataloader.source import is_broad
from evograft.ledger.folder import HOME, put_file

SPLITS = HOME / "splits"


@dataclass(frozen=True)
class SplitRecord:
    """`origin` is a digest of the run's start, and `inputs` the columns in its tasks' digests.

    `measured` says that the run has reported a score on its sealed tasks.
    """

    origin: str
    inputs: Sequence[str]
    unsealed: Sequence[str]
    sealed: Sequence[str]
    measured: bool = False


def record_name(created: float) -> str:
    """A run is known by the moment it began, since its folder may be moved or used again."""
    return f"{digest(created)}.json"


class Project:
    """The runs that were started in one folder, or whose folders lie side by side outside it.

    A run in a temporary folder is no part of the project that started it. Each run writes one
    file, whole, so runs at the same time need no lock. The file outlives the run's folder, as
    what was learned from the run does.
    """

    def __init__(self, run_dir: Path) -> None:
        folder, here = run_dir.resolve(), Path.cwd()
        self.roots = [here]
        if not folder.is_relative_to(here):
            is_scratch = folder.is_relative_to(Path(tempfile.gettempdir()).resolve())
            self.roots = [here] * (not is_scratch) + [folder.parent] * (not is_broad(folder.parent))

    def records(self) -> dict[str, SplitRecord]:
        files = (file for root in self.roots for file in (root / SPLITS).glob("[!.]*.json"))
        return {file.name: _read(file) for file in files}

    def write(self, name: str, record: SplitRecord) -> None:
        refused = []
        for home in (root / SPLITS for root in self.roots):
            try:
                home.mkdir(parents=True, exist_ok=True)
                (home / ".gitignore").write_text("*\n")
                put_file(home / name, dumps(record))
            except (OSError, RunStopped):
                refused.append(home)
        if refused and len(refused) == len(self.roots):
            raise RunStopped(
                f"{refused[0]} cannot be written, so later runs would not know which tasks this "
                "one learns from. Check its permissions, and that its disk has room."
            )


def _read(file: Path) -> SplitRecord:
    try:
        return loads(SplitRecord, file.read_text(encoding="utf-8"))
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        raise InputError(
            f"{file} cannot be read, so it is not known which tasks an earlier run learned from. "
            "Restore it, or delete it."
        ) from None
