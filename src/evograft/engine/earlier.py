"""Tells a run what the project's other runs did with its tasks, and tells them in turn."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from evograft.core.artifact import Artifact, digest
from evograft.core.errors import EvograftError
from evograft.engine.duplicates import essence
from evograft.engine.grouping import Grouping
from evograft.ledger.folder import HOME, JOURNAL, reading
from evograft.ledger.journal import Journal
from evograft.ledger.splits import Project, SplitRecord, record_name


class Use(NamedTuple):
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

    def __init__(self, run_dir: Path, grouping: Grouping, start: Artifact, weights: str) -> None:
        self._project, self._grouping = Project(run_dir), grouping
        self._origin = _origin(start, weights)
        self._digests: dict[tuple[str, ...], list[str]] = {}
        self._name = ""
        self.rows: Mapping[str, Sequence[int]] | None = None
        self.identity: Mapping[str, Any] = {}
        if (run_dir / JOURNAL).is_file():
            with suppress(EvograftError), reading(run_dir) as journal:  # the run will say why not
                self._name = record_name(journal.fact("created"))
                with journal.parsing("its split"):
                    self.identity = {**(journal.fact("identity") or {})}
                    self.rows = {**(journal.fact("split") or {})}

    def uses(self) -> list[Use]:
        records = self._project.records()
        records = dict(self._of_format_1()) | records
        found = []
        for record in (each for name, each in records.items() if name != self._name):
            digests = self._digests_by(record.inputs)
            unsealed, sealed = (
                {i for i, each in enumerate(digests) if each in side}
                for side in ({*record.unsealed}, {*record.sealed})
            )
            found.append(Use(unsealed, sealed, record.measured, record.origin == self._origin))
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
            with suppress(EvograftError), reading(file.parent) as journal:
                if journal.format == 1 and (rows := journal.fact("split")):
                    unsealed, sealed = (
                        [digest(essence(json.loads(journal.task(n))["prompt"])) for n in rows[side]]
                        for side in ("unsealed", "sealed")
                    )
                    origin = _origin(Artifact(journal.fact("identity")["start"]), "")
                    measured = journal.fact("result") is not None
                    record = SplitRecord(origin, (), unsealed, sealed, measured)
                    yield record_name(journal.fact("created")), record


class RunsOnData:
    """Counts the runs that were scored on `data`, of which an evaluator seals a part itself."""

    def __init__(self, run_dir: Path, data: str) -> None:
        self._project, self._data = Project(run_dir), data

    def record(self, journal: Journal, finished: bool = False) -> None:
        if finished:
            record = SplitRecord("", (), (), [self._data], measured=True)
            self._project.write(record_name(journal.fact("created")), record)

    def finish(self, journal: Journal) -> int:
        self.record(journal, finished=True)
        others = self._project.records()
        others.pop(record_name(journal.fact("created")), None)
        return sum(self._data in each.sealed for each in others.values())


def scored_on(uses: Sequence[Use], sealed: Sequence[int]) -> int:
    return sum(use.measured and not use.sealed.isdisjoint(sealed) for use in uses)


def _origin(start: Artifact, weights: str) -> str:
    return digest([start.id, weights])
