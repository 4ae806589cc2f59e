"""Records how a run split its tasks, and finds which side each task was on in earlier runs."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from evograft.core.artifact import Artifact, digest
from evograft.core.errors import EvograftError, InputError, RunStopped
from evograft.core.serialization import dumps, from_json_data, loads
from evograft.dataloader.source import is_too_broad
from evograft.engine.grouping import TaskGroups, find_near_duplicates, normalize_text
from evograft.storage.folder import HOME, JOURNAL, open_journal, read_fact, write_atomically
from evograft.storage.journal import Journal

SIDES = "unsealed", "sealed"

SPLITS = HOME / "splits"


@dataclass(frozen=True)
class SplitSide:
    """One side of a run's split, in a form that finds its tasks and their relatives in any file.

    `tasks` are digests of the prompts with the columns `inputs`, `identifiers` are digests of the
    values by which tasks were grouped, and `prompts` are normalized texts.
    """

    inputs: Sequence[str] = ()
    tasks: Sequence[str] = ()
    identifiers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    prompts: Sequence[str] = ()


@dataclass(frozen=True)
class AncestorSplit:
    """The split of the run that was `created` then. `measured` says that it reported a score."""

    created: float
    measured: bool
    unsealed: SplitSide
    sealed: SplitSide


def describe_side(groups: TaskGroups, digests: Sequence[str], rows: Sequence[int]) -> SplitSide:
    """Describe the tasks in these rows, from 1, but for their prompts, which the journal has."""
    identifiers = {}
    for name in groups.grouped_by:
        values = groups.identifiers(name)
        identifiers[name] = sorted({digest(values[row - 1]) for row in rows if values[row - 1]})
    return SplitSide(groups.inputs, sorted({digests[row - 1] for row in rows}), identifiers)


def read_splits(journal: Journal, ancestors: Sequence[AncestorSplit]) -> list[AncestorSplit]:
    """Return the splits of a run's ancestors and its own. Each prompt is kept once for a side."""
    rows, saved = journal.fact("split") or {}, journal.fact("sides") or {}
    sides = []
    for name in SIDES:
        side, numbers = from_json_data(SplitSide, saved.get(name, {})), {*rows.get(name, ())}
        prompts = {normalize_text(journal.task(number)["prompt"]) for number in numbers}
        if side.inputs and 2 * len(prompts) <= len(side.tasks):
            prompts = set()  # the other columns tell the tasks apart
        prompts.difference_update(*(getattr(each, name).prompts for each in ancestors))
        sides.append(replace(side, prompts=sorted(prompts)))
    measured = journal.fact("result") is not None
    return [*ancestors, AncestorSplit(journal.fact("created"), measured, *sides)]


def find_related(sides: Iterable[SplitSide], groups: TaskGroups) -> set[int]:
    """Return the indices of the tasks that were on these sides, or are related to one that was.

    The earlier task need not be among them, as when a file holds only this week's rows.
    """
    found: set[int] = set()
    prompts: set[str] = set()
    for side in sides:
        prompts.update(side.prompts)
        known = [(groups.keys(side.inputs), {*side.tasks})]
        known += [(groups.identifiers(name), {*each}) for name, each in side.identifiers.items()]
        for values, digests in known:
            found.update(i for i, value in enumerate(values) if digest(value) in digests)
    if not prompts:
        return found
    now = [normalize_text(task.prompt) for task in groups.tasks]
    texts = sorted({*prompts, *now})
    pairs = [(texts[a], texts[b]) for a, b in find_near_duplicates(texts)]
    prompts |= {text for pair in pairs if not prompts.isdisjoint(pair) for text in pair}
    both = zip(now, groups.keys(()), strict=True)  # format 1 sent the prompt's column alone
    return found | {i for i, forms in enumerate(both) if not prompts.isdisjoint(forms)}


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

    def __init__(
        self,
        run_dir: Path,
        groups: TaskGroups,
        start: Artifact,
        weights: str,
        ancestors: Sequence[AncestorSplit],
    ) -> None:
        self._store, self._groups, self.ancestors = SplitStore(run_dir), groups, ancestors
        self._start_digest = _hash_start(start, weights)
        self._digests: dict[tuple[str, ...], list[str]] = {}
        self._name = _record_name(read_fact(run_dir, "created", float))

    def splits(self) -> list[EarlierSplit]:
        records = dict(self._read_format_1()) | self._store.records()
        records.pop(self._name, None)
        found = []
        for each in self.ancestors:  # their folders, and so their records, may lie anywhere
            records.pop(_record_name(each.created), None)
            sealed = find_related([each.sealed], self._groups)
            found.append(EarlierSplit(set(), sealed, each.measured, same_start=False))
        for record in records.values():
            digests = self._task_digests(record.inputs)
            unsealed, sealed = (
                {i for i, each in enumerate(digests) if each in side}
                for side in ({*record.unsealed}, {*record.sealed})
            )
            same_start = record.origin == self._start_digest
            found.append(EarlierSplit(unsealed, sealed, record.measured, same_start))
        return found

    def find_inherited(self, side: str) -> set[int]:
        """Return the tasks that were on one side in the runs that this one starts from."""
        return find_related((getattr(each, side) for each in self.ancestors), self._groups)

    def record(self, journal: Journal, finished: bool = False) -> None:
        self._name, rows = _record_name(journal.fact("created")), journal.fact("split")
        digests = self._task_digests(inputs := self._groups.inputs)
        sides = [describe_side(self._groups, digests, rows[name]) for name in SIDES]
        if journal.fact("sides") is None:
            journal.set_facts(sides=dict(zip(SIDES, sides, strict=True)))
        measured = finished or journal.fact("result") is not None
        record = SplitRecord(self._start_digest, inputs, sides[0].tasks, sides[1].tasks, measured)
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
