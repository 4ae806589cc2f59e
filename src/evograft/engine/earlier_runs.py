"""Records which tasks each run of a project learned from and sealed."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from evograft.core.artifact import Artifact, digest
from evograft.core.errors import EvograftError, InputError, RunStopped
from evograft.core.serialization import dumps, loads
from evograft.dataloader.source import is_too_broad
from evograft.engine.grouping import TaskGroups, normalize_text
from evograft.storage.folder import HOME, JOURNAL, open_journal, read_fact, write_atomically
from evograft.storage.journal import Journal

SPLITS = HOME / "splits"


@dataclass(frozen=True)
class SplitRecord:
    """What one run learned from and sealed, as digests of the tasks.

    `origin` is a digest of the run's start, `inputs` are the columns in the tasks' digests, and
    `measured` says that the run has reported a score on its sealed tasks.
    """

    origin: str
    inputs: Sequence[str]
    unsealed: Sequence[str]
    sealed: Sequence[str]
    measured: bool = False


def _record_name(created: float) -> str:
    """Name a run's record by its creation time, since its folder may be moved or reused."""
    return f"{digest(created)}.json"


class SplitStore:
    """Reads and writes the `SplitRecord` of each run of a project, under `.evograft/splits`.

    A project is the runs that were started in one folder, or whose folders lie side by side outside
    it. A run in a temporary folder does not belong to the project that started it. Each run writes
    one whole file, so concurrent runs need no lock. The file outlives the run's folder, as what was
    learned from the run does.
    """

    def __init__(self, run_dir: Path) -> None:
        folder, here = run_dir.resolve(), Path.cwd()
        self.roots = [here]
        if not folder.is_relative_to(here):
            if folder.is_relative_to(Path(tempfile.gettempdir()).resolve()):
                self.roots = []
            if not is_too_broad(folder.parent):
                self.roots.append(folder.parent)

    def records(self) -> dict[str, SplitRecord]:
        files = (file for root in self.roots for file in (root / SPLITS).glob("[!.]*.json"))
        return {file.name: _read_record(file) for file in files}

    def write(self, name: str, record: SplitRecord) -> None:
        refused = []
        for home in (root / SPLITS for root in self.roots):
            try:
                home.mkdir(parents=True, exist_ok=True)
                (home / ".gitignore").write_text("*\n")
                write_atomically(home / name, dumps(record))
            except (OSError, RunStopped):
                refused.append(home)
        if refused and len(refused) == len(self.roots):
            raise RunStopped(
                f"{refused[0]} cannot be written, so later runs would not know which tasks this "
                "one learns from. Check its permissions, and that its disk has room."
            )


def _read_record(file: Path) -> SplitRecord:
    try:
        return loads(SplitRecord, file.read_text(encoding="utf-8"))
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        raise InputError(
            f"{file} cannot be read, so it is not known which tasks an earlier run learned from. "
            "Restore it, or delete it."
        ) from None


class EarlierSplit(NamedTuple):
    """The indices, among this run's tasks, of those that another run learned from and sealed."""

    unsealed: set[int]
    sealed: set[int]
    measured: bool
    same_start: bool


class EarlierRuns:
    """Finds how the project's other runs split this run's tasks, and records this run's split.

    `weights` names the model's earlier training, which counts as a part of the start.
    """

    def __init__(self, run_dir: Path, groups: TaskGroups, start: Artifact, weights: str) -> None:
        self._store, self._groups = SplitStore(run_dir), groups
        self._start_digest = _hash_start(start, weights)
        self._digests: dict[tuple[str, ...], list[str]] = {}
        self._name = _record_name(read_fact(run_dir, "created", float))

    def splits(self) -> list[EarlierSplit]:
        records = dict(self._read_format_1()) | self._store.records()
        records.pop(self._name, None)
        found = []
        for record in records.values():
            digests = self._task_digests(record.inputs)
            unsealed, sealed = (
                {i for i, each in enumerate(digests) if each in side}
                for side in ({*record.unsealed}, {*record.sealed})
            )
            same_start = record.origin == self._start_digest
            found.append(EarlierSplit(unsealed, sealed, record.measured, same_start))
        return found

    def record(self, journal: Journal, finished: bool = False) -> None:
        self._name, rows = _record_name(journal.fact("created")), journal.fact("split")
        digests = self._task_digests(inputs := self._groups.inputs)
        sides = (sorted({digests[row - 1] for row in rows[s]}) for s in ("unsealed", "sealed"))
        measured = finished or journal.fact("result") is not None
        record = SplitRecord(self._start_digest, inputs, next(sides), next(sides), measured)
        self._store.write(self._name, record)

    def finish(self, journal: Journal) -> int:
        """Count the other runs scored on these sealed tasks, concurrent ones included."""
        self.record(journal, finished=True)
        return count_scored_on(self.splits(), [row - 1 for row in journal.fact("split")["sealed"]])

    def _task_digests(self, inputs: Sequence[str]) -> list[str]:
        if (columns := tuple(inputs)) not in self._digests:
            self._digests[columns] = [*map(digest, self._groups.keys(columns))]
        return self._digests[columns]

    def _read_format_1(self) -> Iterator[tuple[str, SplitRecord]]:
        """Build records from the journals of format 1, whose runs wrote none."""
        for file in (f for root in self._store.roots for f in (root / HOME).glob(f"*/{JOURNAL}")):
            with suppress(EvograftError), open_journal(file.parent) as journal:
                if journal.format == 1 and (rows := journal.fact("split")):
                    unsealed, sealed = (
                        [digest(normalize_text(journal.task(n)["prompt"])) for n in rows[side]]
                        for side in ("unsealed", "sealed")
                    )
                    origin = _hash_start(Artifact(journal.fact("identity")["start"]), "")
                    measured = journal.fact("result") is not None
                    record = SplitRecord(origin, (), unsealed, sealed, measured)
                    yield _record_name(journal.fact("created")), record


class EarlierRunsOnData:
    """Counts the project's other runs on `data`, for an evaluator that keeps its own test set."""

    def __init__(self, run_dir: Path, data: str) -> None:
        self._store, self._data = SplitStore(run_dir), data

    def record(self, journal: Journal, finished: bool = False) -> None:
        if finished:
            record = SplitRecord("", (), (), [self._data], measured=True)
            self._store.write(_record_name(journal.fact("created")), record)

    def finish(self, journal: Journal) -> int:
        self.record(journal, finished=True)
        others = self._store.records()
        others.pop(_record_name(journal.fact("created")), None)
        return sum(self._data in each.sealed for each in others.values())


def count_scored_on(splits: Sequence[EarlierSplit], sealed: Sequence[int]) -> int:
    return sum(split.measured and not split.sealed.isdisjoint(sealed) for split in splits)


def _hash_start(start: Artifact, weights: str) -> str:
    return digest([start.id, weights])
