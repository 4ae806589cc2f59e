"""Records which tasks each run of a project learned from and sealed."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from evograft.core.artifact import Artifact, digest
from evograft.core.errors import EvograftError, InputError, RunStopped
from evograft.core.serialization import dumps, loads
from evograft.dataloader.source import is_too_broad
from evograft.engine.duplicates import normalize_text
from evograft.engine.grouping import TaskGroups
from evograft.storage.folder import HOME, JOURNAL, open_journal, write_atomically
from evograft.storage.journal import Journal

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


class SplitStore:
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
            self.roots = [here] * (not is_scratch) + [folder.parent] * (
                not is_too_broad(folder.parent)
            )

    def records(self) -> dict[str, SplitRecord]:
        files = (file for root in self.roots for file in (root / SPLITS).glob("[!.]*.json"))
        return {file.name: _read(file) for file in files}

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


def _read(file: Path) -> SplitRecord:
    try:
        return loads(SplitRecord, file.read_text(encoding="utf-8"))
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        raise InputError(
            f"{file} cannot be read, so it is not known which tasks an earlier run learned from. "
            "Restore it, or delete it."
        ) from None


class EarlierSplit(NamedTuple):
    """The places, among this run's tasks, of those that another run learned from and sealed."""

    unsealed: set[int]
    sealed: set[int]
    measured: bool
    same_start: bool


class EarlierRuns:
    """`weights` names what the model has been trained to, which is a part of the start.

    If `run_dir` holds a run, `rows` is its split, with tasks numbered from 1, and `identity` is
    its identity.
    """

    def __init__(self, run_dir: Path, grouping: TaskGroups, start: Artifact, weights: str) -> None:
        self._project, self._grouping = SplitStore(run_dir), grouping
        self._origin = _origin(start, weights)
        self._digests: dict[tuple[str, ...], list[str]] = {}
        self._name = ""
        self.rows: Mapping[str, Sequence[int]] | None = None
        self.identity: Mapping[str, Any] = {}
        if (run_dir / JOURNAL).is_file():
            with (
                suppress(EvograftError),
                open_journal(run_dir) as journal,
            ):  # the run will say why not
                self._name = record_name(journal.fact("created"))
                with journal.parsing("its split"):
                    self.identity = {**(journal.fact("identity") or {})}
                    self.rows = {**(journal.fact("split") or {})}

    def uses(self) -> list[EarlierSplit]:
        records = self._project.records()
        records = dict(self._of_format_1()) | records
        found = []
        for record in (each for name, each in records.items() if name != self._name):
            digests = self._digests_by(record.inputs)
            unsealed, sealed = (
                {i for i, each in enumerate(digests) if each in side}
                for side in ({*record.unsealed}, {*record.sealed})
            )
            found.append(
                EarlierSplit(unsealed, sealed, record.measured, record.origin == self._origin)
            )
        return found

    def record(self, journal: Journal, finished: bool = False) -> None:
        """Tells the project of this run's split."""
        self._name, rows = record_name(journal.fact("created")), journal.fact("split")
        digests = self._digests_by(inputs := self._grouping.inputs)
        sides = (sorted({digests[row - 1] for row in rows[s]}) for s in ("unsealed", "sealed"))
        measured = finished or journal.fact("result") is not None
        record = SplitRecord(self._origin, inputs, next(sides), next(sides), measured)
        self._project.write(self._name, record)

    def finish(self, journal: Journal) -> int:
        """Counts the other runs that were scored on this seal, those at the same time included."""
        self.record(journal, finished=True)
        return scored_on(self.uses(), [row - 1 for row in journal.fact("split")["sealed"]])

    def _digests_by(self, inputs: Sequence[str]) -> list[str]:
        if (columns := tuple(inputs)) not in self._digests:
            self._digests[columns] = [*map(digest, self._grouping.keys(columns))]
        return self._digests[columns]

    def _of_format_1(self) -> Iterator[tuple[str, SplitRecord]]:
        """Those runs wrote no record, but their journals hold the same."""
        for file in (f for root in self._project.roots for f in (root / HOME).glob(f"*/{JOURNAL}")):
            with suppress(EvograftError), open_journal(file.parent) as journal:
                if journal.format == 1 and (rows := journal.fact("split")):
                    unsealed, sealed = (
                        [
                            digest(normalize_text(json.loads(journal.task(n))["prompt"]))
                            for n in rows[side]
                        ]
                        for side in ("unsealed", "sealed")
                    )
                    origin = _origin(Artifact(journal.fact("identity")["start"]), "")
                    measured = journal.fact("result") is not None
                    record = SplitRecord(origin, (), unsealed, sealed, measured)
                    yield record_name(journal.fact("created")), record


class EarlierRunsOnData:
    """Counts the runs that were scored on `data`, of which an evaluator seals a part itself."""

    def __init__(self, run_dir: Path, data: str) -> None:
        self._project, self._data = SplitStore(run_dir), data

    def record(self, journal: Journal, finished: bool = False) -> None:
        if finished:
            record = SplitRecord("", (), (), [self._data], measured=True)
            self._project.write(record_name(journal.fact("created")), record)

    def finish(self, journal: Journal) -> int:
        self.record(journal, finished=True)
        others = self._project.records()
        others.pop(record_name(journal.fact("created")), None)
        return sum(self._data in each.sealed for each in others.values())


def scored_on(uses: Sequence[EarlierSplit], sealed: Sequence[int]) -> int:
    return sum(use.measured and not use.sealed.isdisjoint(sealed) for use in uses)


def _origin(start: Artifact, weights: str) -> str:
    return digest([start.id, weights])
