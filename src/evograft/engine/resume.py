"""Checks that a resumed run is the same run, and saves and restores its search.

A run's identity is everything that its recorded scores depend on, so a resume may change none of
it.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from evograft.core import VERSION
from evograft.core.artifact import Artifact, digest
from evograft.core.errors import InputError
from evograft.core.metering import SCORE_SETTINGS, Endpoint
from evograft.core.protocols import RecoverableSearch, Search
from evograft.core.secrets import redact
from evograft.core.serialization import dumps, from_json_data
from evograft.core.steps import (
    Decision,
    RunLimits,
    RunProgress,
    SearchDone,
    Step,
    StepOutcome,
    Wait,
)
from evograft.core.task import Task
from evograft.core.text import one_line
from evograft.core.threads import run_in_thread
from evograft.engine.budget import Budget
from evograft.storage.calls import CallLog
from evograft.storage.folder import RunFolder, read_fact
from evograft.storage.journal import UNRECORDED, AskOrTell, HistoryEntry, Journal

START_IS_FOLDER = "a folder as the start"  # a key of the identity
_FIX = "Put it back to resume, or start a new run folder."
SAVE_EVERY = 4_000  # asks and tells: saving costs little per call, and a replay about a second
MIRROR_EVERY = 0.5  # seconds between git processes
STEPS_REVISION = 3  # raised when a search's steps or their inputs change within one version


def check_identity(
    journal: Journal, tasks: Sequence[Task], identity: Mapping[str, Any], facts: Mapping[str, Any]
) -> None:
    """Record a new run's identity, or raise `InputError` naming what differs from the recorded."""
    digests = [digest(_dump_fields(vars(task))) for task in tasks]
    if not journal.format:
        rows = map(_dump_row, tasks)
        journal.create(
            zip(digests, rows, strict=True), identity=identity, created=time.time(), **facts
        )
        return
    where = f"The run in {journal.path.parent}"
    recorded = journal.fact("identity")
    for name, value in json.loads(redact(dumps(identity))).items():
        if (old := recorded.get(name)) != value:
            applied = " After `evograft apply`, use `evograft resume`." * (name == "start")
            raise InputError(
                f"{where} had {name} {_brief(old)}, but now has {_brief(value)}. {_FIX}{applied}"
            )
    old_digests = journal.task_digests()
    if len(old_digests) != len(digests):
        raise InputError(f"{where} had {len(old_digests):,} tasks, not {len(digests):,}. {_FIX}")
    for number, (task, old, new) in enumerate(zip(tasks, old_digests, digests, strict=True), 1):
        if old != new:
            was, now = journal.task(number), json.loads(redact(_dump_row(task)))
            changes = [
                f"its {name} was {_brief(was[name])}, and is now {_brief(now[name])}"
                for name in was
                if was[name] != now[name]
            ]
            change = [*changes, "an image, a file, its group or another column has changed"][0]
            raise InputError(f"{where} had another task {number}: {change}. {_FIX}")


def read_identity(run_dir: Path) -> Mapping[str, Any]:
    """Return the identity of the run in a folder. It is empty for a new run."""
    return read_fact(run_dir, "identity", dict)


def read_circumstances(run_dir: Path) -> Mapping[str, str]:
    """Return what `record_changes` last recorded, such as the digest of each uneditable file."""
    return read_fact(run_dir, "circumstances", dict)


def record_changes(journal: Journal, circumstances: Mapping[str, str]) -> list[str]:
    """Record and return changes that may affect scores, but are too often harmless to refuse."""
    old = journal.fact("circumstances") or {}
    changed = [name for name, value in old.items() if circumstances.get(name) != value]
    ever = sorted({*changed, *(journal.fact("changed") or ())})
    journal.set_facts(circumstances=circumstances, changed=ever)
    return changed


def model_label(endpoint: Endpoint, settings: Sequence[str] = SCORE_SETTINGS) -> str:
    """Return a model's name with the settings that its replies depend on."""
    suffix = "" if endpoint.temperature is None else f" at temperature {endpoint.temperature:g}"
    for setting in settings:
        if value := getattr(endpoint, setting, None):
            shown = value if isinstance(value, str) else digest(dumps(value))
            suffix += f" with {setting} {shown}"
    return endpoint.name + suffix


def format_1_label(endpoint: Endpoint) -> str:
    return model_label(endpoint, ()) + UNRECORDED


def refuse_another_model(used: Mapping[str, list[str]], purpose: str, endpoint: Endpoint) -> None:
    """Raise `InputError` if a resume swaps a model, since its scores say nothing of another."""
    known, model = used.get(purpose), model_label(endpoint)
    if known and model not in known and format_1_label(endpoint) not in known:
        raise InputError(
            f"This run's `{purpose}` used the model {known[0]}, and now uses {model}. "
            "Go back to that model, or start a new run folder."
        )


def _dump_row(task: Task) -> str:
    return _dump_fields({"prompt": task.prompt, "gold": task.gold})


def _dump_fields(fields: Mapping[str, Any]) -> str:
    def other(value: Any) -> Any:
        """Name an object by its class if its text holds its address, which differs every time."""
        if isinstance(value, Mapping):
            return dict(value)
        return type(value).__name__ if " at 0x" in str(value) else str(value)

    return json.dumps(fields, default=other)


def _brief(value: Any) -> str:
    return one_line(repr(value), 100)


class SearchRecorder:
    """Passes each ask and tell to the search, and writes it to the journal and the git mirror.

    The search's state is saved now and then. Between saves the journal lists each ask and tell,
    which a resume replays on the saved state. If an upgrade makes that impossible, the search
    recovers from the recorded steps.
    """

    def __init__(self, folder: RunFolder, search: Search) -> None:
        self._journal, self._repository, self._search = folder.journal, folder.repository, search
        self._turns = 0
        self._is_committed = True  # false while the search is ahead of the journal
        self._unmirrored: list[HistoryEntry] = []
        self._mirroring: Future[None] | None = None
        self._mirrored_at = time.monotonic()

    def open(self, start: Artifact, limits: RunLimits) -> None:
        """Restore the search and the mirror from the journal, and record the new `limits`."""
        journal = self._journal
        earlier = bool(journal.fact("state_format")) or journal.fact("version") != VERSION
        earlier |= journal.fact("steps_revision") != STEPS_REVISION and bool(journal.fact("state"))
        if (state := journal.fact("state")) is not None:
            if earlier:
                self._restore_from_other_release(state)
            else:
                with journal.parsing("the search's state"):
                    self._search.restore(state)
                if not all(self._replay_turns(journal.turns(), with_inputs=True)):
                    raise InputError(
                        "The search does not repeat the choices that this run recorded. Resume it "
                        "with the policies that started it. A policy has to keep its state in "
                        "board.memory and draw from board.random."
                    )
        with journal.transaction():
            if earlier:
                journal.set_facts(state_format=None, inherited_calls=CallLog(journal).latest)
            journal.set_facts(limits=limits, fault=None, finished=False, version=VERSION)
            journal.set_facts(steps_revision=STEPS_REVISION)
            self._save()
        self._repository.rewrite(start, journal.fact("created"), journal.history())

    def _restore_from_other_release(self, state: str) -> None:
        """Restore the search by a replay if that works, and otherwise by its `recover`."""
        search, turns = self._search, self._journal.turns()
        blank, repeated = search.state(), 0
        with suppress(Exception):  # another release's state can fail in any way
            search.restore(state)
            for _ in takewhile(bool, self._replay_turns(turns, with_inputs=False)):
                repeated += 1
            if repeated == len(turns) and self._awaits_open_steps():
                return
        if repeated:  # replay again, and stop before the first turn that differed
            search.restore(state)
            all(self._replay_turns(turns[:repeated], with_inputs=False))
            state = search.state()
        search.restore(blank)
        if isinstance(search, RecoverableSearch):
            search.prepare_recovery(state)
        search.recover(self._journal.past_steps())

    def _awaits_open_steps(self) -> bool:
        search = self._search
        steps = (step for _, step in self.open_steps())
        return not isinstance(search, RecoverableSearch) or all(map(search.is_waiting_for, steps))

    def _replay_turns(self, turns: list[AskOrTell], with_inputs: bool) -> Iterator[bool]:
        """Replay each turn, and yield whether it went as recorded, with or without its inputs."""

        def shown(step: object) -> str:
            if not isinstance(step, Step):
                return ""
            return redact(dumps(step if with_inputs else replace(step, inputs={})))

        limits = from_json_data(RunLimits, self._journal.fact("limits"))
        for number, in_flight, left, reserve, spent in turns:
            step, outcome = (None, None) if number is None else self._journal.step(number)
            if in_flight is None and step and outcome:
                self._search.tell(step, outcome)
                yield True
            else:
                answer = self._search.ask(RunProgress(limits, in_flight or 0, left, reserve, spent))
                yield shown(answer) == shown(step)

    def open_steps(self) -> list[tuple[int, Step]]:
        return [(number, self._journal.step(number)[0]) for number in self._journal.open_steps()]

    @contextmanager
    def transaction(self, budget: Budget) -> Iterator[None]:
        """Commit outcomes, the decisions that they cause and the steps that follow, together."""
        self._is_committed = False
        with self._journal.transaction():
            yield
            budget.forecast.seconds = budget.seconds
            self._journal.set_facts(pace=budget.forecast)
            if self._turns >= SAVE_EVERY:
                self._save()
        self._is_committed = True
        if time.monotonic() > self._mirrored_at + MIRROR_EVERY:
            self._mirror()

    def ask(self, progress: RunProgress) -> tuple[int, Step | Wait | SearchDone]:
        answer = self._search.ask(progress)
        number = self._journal.begin_step(answer) if isinstance(answer, Step) else None
        asked = progress.in_flight, progress.left, progress.reserve, progress.spent
        self._journal.add_turn(AskOrTell(number, *asked))
        self._turns += 1
        return number or 0, answer

    def tell(self, number: int, step: Step, outcome: StepOutcome, calls: int) -> list[Decision]:
        decisions, now = list(self._search.tell(step, outcome)), time.time()
        self._journal.end_step(number, outcome, decisions, now, calls)
        self._turns += 1
        self._unmirrored += [
            HistoryEntry(d, now, calls) for d in decisions if d.artifact is not None
        ]
        return decisions

    def _save(self) -> None:
        self._journal.save_state(self._search.state())
        self._turns = 0

    def _mirror(self) -> None:
        if self._mirroring is not None:
            if not self._mirroring.done():
                return
            self._mirroring.result()
        if self._unmirrored:
            entries, self._unmirrored = self._unmirrored, []
            self._mirroring = run_in_thread(lambda: self._repository.extend(entries))
            self._mirrored_at = time.monotonic()

    def close(self) -> None:
        """Save the state, so that a later release need not replay this one's choices."""
        if not self._is_committed:
            return
        with self._journal.transaction():
            self._save()
        for _ in range(2):  # the write under way, then what is left
            self._mirror()
            if self._mirroring is not None:
                self._mirroring.result()
