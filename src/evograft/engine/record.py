"""Keeps a search, its journal and the git mirror in step.

The search's state is saved now and then. Between saves the journal lists each ask and tell, and
a resume repeats those on the saved state. After an upgrade it may not be able to, and the search
then recovers from the steps themselves.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import takewhile

from evograft.core.artifact import Artifact
from evograft.core.errors import InputError
from evograft.core.protocols import Salvaging, Search
from evograft.core.records import dumps, rebuild
from evograft.core.secrets import redact
from evograft.core.steps import Decision, Done, Limits, Outcome, Progress, Step, Wait
from evograft.core.threads import in_thread
from evograft.core.version import VERSION
from evograft.engine.budget import Budget
from evograft.ledger.calls import Calls
from evograft.ledger.folder import Folder
from evograft.ledger.journal import Entry, Turn

SAVE_EVERY = 4_000  # turns: saving then costs little per call, and a replay about a second
MIRROR_EVERY = 0.5  # seconds between git processes


class Record:
    def __init__(self, folder: Folder, search: Search) -> None:
        self._journal, self._repository, self._search = folder.journal, folder.repository, search
        self._turns = 0
        self._committed = True  # false while the search is ahead of the journal
        self._unmirrored: list[Entry] = []
        self._mirroring: Future[None] | None = None
        self._mirrored_at = time.monotonic()

    def open(self, start: Artifact, limits: Limits) -> None:
        """Bring the search and the mirror up to the journal, which from now on holds `limits`."""
        journal = self._journal
        earlier = bool(journal.fact("state_format")) or journal.fact("version") != VERSION
        if (state := journal.fact("state")) is not None:
            if earlier:
                self._take_over(state)
            else:
                with journal.parsing("the search's state"):
                    self._search.restore(state)
                if not all(self._repeats(journal.turns(), wording=True)):
                    raise InputError(
                        "The search does not repeat the choices that this run recorded. Resume it "
                        "with the policies that started it. A policy has to keep its state in "
                        "board.memory and draw from board.random."
                    )
        with journal.together():
            if earlier:
                journal.note(state_format=None, inherited_calls=Calls(journal).latest())
            journal.note(limits=limits, fault=None, finished=False, version=VERSION)
            self._save()
        self._repository.rewrite(start, journal.fact("created"), journal.history())

    def _take_over(self, state: str) -> None:
        """From another release: by a replay if that works, and otherwise by `recover`."""
        search, turns = self._search, self._journal.turns()
        blank, faithful = search.state(), 0
        with suppress(Exception):  # a state of another shape can fail in any way
            search.restore(state)
            for _ in takewhile(bool, self._repeats(turns, wording=False)):
                faithful += 1
            if faithful == len(turns) and self._awaits_its_steps():
                return
        if faithful:  # again, and this time short of the turn that went astray
            search.restore(state)
            all(self._repeats(turns[:faithful], wording=False))
            state = search.state()
        search.restore(blank)
        if isinstance(search, Salvaging):
            search.salvage(state)
        search.recover(self._journal.past())

    def _awaits_its_steps(self) -> bool:
        search = self._search
        steps = (step for _, step in self.open_steps())
        return not isinstance(search, Salvaging) or all(map(search.awaits, steps))

    def _repeats(self, turns: list[Turn], wording: bool) -> Iterator[bool]:
        """Whether each turn goes as recorded. Without `wording`, a step's inputs may differ."""

        def shown(step: object) -> str:
            if not isinstance(step, Step):
                return ""
            return redact(dumps(step if wording else replace(step, inputs={})))

        limits = rebuild(Limits, self._journal.fact("limits"))
        for number, in_flight, left, reserve, spent in turns:
            step, outcome = (None, None) if number is None else self._journal.step(number)
            if in_flight is None and step and outcome:
                self._search.tell(step, outcome)
                yield True
            else:
                answer = self._search.ask(Progress(limits, in_flight or 0, left, reserve, spent))
                yield shown(answer) == shown(step)

    def open_steps(self) -> list[tuple[int, Step]]:
        return [(number, self._journal.step(number)[0]) for number in self._journal.open_steps()]

    @contextmanager
    def turn(self, budget: Budget) -> Iterator[None]:
        """Outcomes, the decisions that they cause and the steps that follow commit together."""
        self._committed = False
        with self._journal.together():
            yield
            budget.pace.seconds = budget.seconds
            self._journal.note(pace=budget.pace)
            if self._turns >= SAVE_EVERY:
                self._save()
        self._committed = True
        if time.monotonic() > self._mirrored_at + MIRROR_EVERY:
            self._mirror()

    def ask(self, progress: Progress) -> tuple[int, Step | Wait | Done]:
        answer = self._search.ask(progress)
        number = self._journal.begin_step(answer) if isinstance(answer, Step) else None
        asked = progress.in_flight, progress.left, progress.reserve, progress.spent
        self._journal.add_turn(Turn(number, *asked))
        self._turns += 1
        return number or 0, answer

    def tell(self, number: int, step: Step, outcome: Outcome, calls: int) -> list[Decision]:
        decisions, now = list(self._search.tell(step, outcome)), time.time()
        self._journal.end_step(number, outcome, decisions, now, calls)
        self._turns += 1
        self._unmirrored += [Entry(d, now, calls) for d in decisions if d.artifact is not None]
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
            self._mirroring = in_thread(lambda: self._repository.extend(entries))
            self._mirrored_at = time.monotonic()

    def close(self) -> None:
        """Save the state, so that a later release need not repeat this one's choices."""
        if not self._committed:
            return
        with self._journal.together():
            self._save()
        for _ in range(2):  # the write under way, then what is left
            self._mirror()
            if self._mirroring is not None:
                self._mirroring.result()
