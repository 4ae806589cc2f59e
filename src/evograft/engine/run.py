"""One run from start to finish, in a new folder or an old one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.attribution import registered
from evograft.core.chat import Endpoint, current_meter
from evograft.core.errors import BadStart, EvograftError, InputError
from evograft.core.layout import Layout
from evograft.core.notes import Note
from evograft.core.protocols import Need, Operator, PoolName
from evograft.core.records import rebuild
from evograft.core.settings import same_settings
from evograft.core.steps import EVALUATE, Decision, Limits
from evograft.core.task import Task
from evograft.core.text import counted, one_line
from evograft.engine.budget import CAPS, Budget, Pace
from evograft.engine.door import Door, World
from evograft.engine.events import Event
from evograft.engine.faults import describe
from evograft.engine.finale import SEALED, Finale
from evograft.engine.identity import establish, note_changes, refuse_another_model
from evograft.engine.labels import with_row
from evograft.engine.meter import Accounts
from evograft.engine.notes import notes_on
from evograft.engine.overspend import notes_on_overspend
from evograft.engine.plan import Shape
from evograft.engine.quoting import count_quoted_rows
from evograft.engine.record import Record
from evograft.engine.result import Result
from evograft.engine.scheduler import Scheduler
from evograft.engine.split import Split
from evograft.engine.stored import read_result
from evograft.ledger.calls import Calls, Usage
from evograft.ledger.folder import Folder, put_file, writing
from evograft.ledger.journal import Journal
from evograft.ledger.recovery import SPEND, SpendFile, restore_spend

_EXTENDING = (*CAPS, "rounds", "iterations", "patience", "target_reward")
_SETTINGS = "method's settings"


@dataclass(frozen=True)
class Run:
    """Everything that a run is made of, checked and ready. Nothing has been spent or written."""

    tasks: Sequence[Task]
    split: Split
    start: Artifact
    render: Callable[[Artifact], Any]
    search: Finale
    operators: Mapping[str, Operator]
    world: World
    limits: Limits
    seed: int
    lockstep: bool
    identity: Mapping[str, Any]
    models: Mapping[str, Endpoint]  # those that `run` and `reward` are known to use
    run_dir: Path
    plan: str
    on_event: Callable[[Event], None] | None = None
    command: Mapping[str, Any] | None = None  # how the command line made it, for `resume`
    circumstances: Mapping[str, str] = field(default_factory=dict)  # a change of one is noted
    caveats: Sequence[str] = ()  # they open the result's notes
    shape: Shape = field(default_factory=Shape)
    layout: Callable[[Any], Layout | None] = lambda _: None  # of a rendered artifact
    settings: Any = None  # the method's, with their defaults filled in


async def execute(run: Run) -> Result:
    with writing(run.run_dir) as folder, ExitStack() as held:
        journal = folder.journal
        # This marks the engine's own threads, so that a request from one is not taken for a call's.
        held.callback(current_meter.reset, current_meter.set(current_meter.get()))
        establish(journal, run.tasks, _identity(run, journal))
        for purpose, model in run.models.items():
            refuse_another_model(journal.fact("models") or {}, purpose, model)
        if not journal.fact("finished") or _extends(run.limits, journal):
            for resource in run.world.resources:
                held.enter_context(resource)
            try:
                await _open_executor(run, folder)
                loss = restore_spend(journal)
                with closing(SpendFile(journal)) as spend_file:
                    await _Session(run, folder, spend_file).finish(loss)
            except BadStart:
                (run.run_dir / SPEND).unlink(missing_ok=True)
                folder.discard()  # or the mended evaluator would be refused as a change
                raise
            finally:
                await run.world.executor.close()
        with journal.parsing("the result"):
            result = read_result(journal)
        return replace(result, rendered=run.render(result.artifact))


def _identity(run: Run, journal: Journal) -> dict[str, Any]:
    """Settings that come to the same values are the same, whichever of them are spelled out."""
    identity = {**run.identity, "start": run.start}
    if journal.format:
        with journal.parsing("the run's identity"):
            recorded = journal.fact("identity").get(_SETTINGS)
        if run.settings is not None and same_settings(run.settings, recorded or {}):
            identity[_SETTINGS] = recorded
    return identity


async def _open_executor(run: Run, folder: Folder) -> None:
    world, limits = run.world, run.limits
    functions = {**world.effects, "reward": world.reward, "the start": run.render(run.start)}
    evaluator = functions.pop(EVALUATE, None)
    needs: dict[PoolName, Need] = {"rollouts": Need(limits.max_concurrency, functions)}
    if evaluator:
        needs["evaluations"] = Need(limits.evaluators, {"the evaluator": evaluator})
    if world.trainer:
        needs["training"] = Need(1, {"the model": world.trainer})
    try:
        await world.executor.open(needs)
    except InputError:
        if not folder.journal.fact("limits"):  # nothing has run, so let any mend be made
            folder.discard()
        raise


def _extends(limits: Limits, journal: Journal) -> bool:
    def size(value: float | None) -> float:
        return math.inf if value is None else value

    old = journal.fact("limits")
    moved = limits.target_score != old.get("target_score")  # either way, since it may be minimised
    return moved or any(size(getattr(limits, name)) > size(old.get(name)) for name in _EXTENDING)


def _numbered(run: Run) -> dict[str, list[int]]:
    """Steps name a task by its place in one side of the split, and readers by its row."""
    rows = {id(task): number for number, task in enumerate(run.tasks, 1)}
    sides = {"unsealed": run.split.unsealed, "sealed": run.split.sealed}
    return {name: [rows[id(task)] for task in side] for name, side in sides.items()}


def _request_tokens(calls: Calls, start: Artifact, best: Artifact) -> tuple[int, int] | None:
    """The mean input tokens of a request, over the sealed tasks that both sides have run."""
    sides = [calls.input_tokens(SEALED, side.id) for side in (start, best)]
    both = sides[0].keys() & sides[1].keys()
    before, after = ([n for task in both for n in side[task] if n is not None] for side in sides)
    if not before or not after:
        return None
    return round(sum(before) / len(before)), round(sum(after) / len(after))


class _Session:
    def __init__(self, run: Run, folder: Folder, spend_file: SpendFile) -> None:
        self._run, self._journal, self._spend_file = run, folder.journal, spend_file
        self._search, self._rows = run.search, _numbered(run)
        self._record = Record(folder, self._search)
        calls, limits = Calls(folder.journal), run.limits
        calls.abandon_open()
        with folder.journal.parsing("the fact `pace`"):
            pace = rebuild(Pace, folder.journal.fact("pace") or {})
        self._budget = Budget(
            limits,
            run.search.reserved,
            pace,
            calls.charged(),
            calls.charged(only_open_steps=True),
            slack=min(limits.max_concurrency, (limits.max_calls or 0) // 20) * run.lockstep,
        )
        self._door = Door(run.world, Accounts(folder.journal, self._budget, spend_file))
        self._scheduler = Scheduler(
            self._record, self._door, run.operators, run.split, run.seed, run.lockstep
        )

    async def finish(self, loss: str | None) -> None:
        run, journal = self._run, self._journal
        opening = "\n".join(filter(None, [self._opening(), loss]))
        self._record.open(run.start, run.limits)
        journal.note(split=self._rows, closed=False)
        if run.split.earlier:
            run.split.earlier.record(journal)
        if run.command:
            journal.note(command=run.command)
        try:
            journal.checkpoint()  # so that the main file alone can be resumed
            if run.world.learn:
                self._learn([entry.decision for entry in journal.history()])
            self._emit("started", message=opening)
            with registered(self._door.fallback):
                reason = await self._scheduler.run(self._report)
            self._record.close()
            if self._usage().calls or not (refusal := self._budget.refusal):
                return self._save_result(self._budget.tightest() if reason == "budget" else reason)
        except BaseException as fault:
            self._save_fault(describe(fault) if isinstance(fault, Exception) else None)
            if self._usage().calls or not isinstance(fault, InputError):
                again = f"call again with run_dir={str(run.run_dir)!r}"
                fault.add_note(f"The work so far is saved. To go on, {again}.")
            raise
        advice = refusal.advice(run.limits)
        journal.note(fault=advice, state=None, pace=None, closed=True)  # the next starts afresh
        raise InputError(advice)

    def _save_fault(self, fault: str | None) -> None:
        """The fault may be that the journal cannot be written."""
        with suppress(EvograftError):
            self._spend_file.write_fault(fault or "")
        with suppress(EvograftError):
            self._journal.note(fault=fault, closed=True)
            self._record.close()

    def _opening(self) -> str:
        lines = [self._run.plan]
        if calls := self._usage().calls:
            lines.append(f"Resuming after {counted(calls, 'call')}.")
        old, new = self._journal.fact("limits") or {}, vars(self._run.limits)
        for name in _EXTENDING:
            if old and old.get(name) != new[name]:
                was, now = (f"{x:,}" if x else "not set" for x in (old.get(name), new[name]))
                lines.append(f"{name} was {was}, and is now {now}.")
        if changed := note_changes(self._journal, self._run.circumstances):
            lines.append(f"Changed since the run began: {one_line(', '.join(changed), 300)}.")
        if self._journal.was_torn:
            lines.append("The journal's last record was cut short, so the one before it is used.")
        return "\n".join(lines)

    def _save_result(self, reason: str) -> None:
        best, usage, earlier = self._search.best(), self._usage(), self._run.split.earlier
        rendered = self._run.render(best)
        files, findings = self._search.files(), self._search.findings()
        unmeasured = bool(self._run.split.sealed) and not findings.get("sealed_tasks")
        for name, text in files.items():
            put_file(self._run.run_dir / name, text)
        result = {
            "files": [*files],
            "rendered": rendered if isinstance(rendered, str) else dict(best.harness),
            "layout": self._run.layout(rendered),
            **findings,
            "request_tokens": _request_tokens(self._door.accounts.calls, self._run.start, best),
            "quoted_rows": count_quoted_rows(self._run.start, best, self._run.tasks),
            "earlier_runs": earlier.finish(self._journal) if earlier else 0,
            "usage": usage,
            "stop_reason": reason,
            "notes": [
                *self._run.caveats,
                *self._search.notes(usage),
                *notes_on_overspend(self._budget, self._journal, usage, unmeasured),
                *notes_on(self._door.accounts, self._journal, usage, reason),
            ],
            "decisions": len(self._journal.history()),
        }
        with self._journal.together():
            self._journal.note(result=result, finished=True, closed=True)

    def _usage(self) -> Usage:
        return self._door.accounts.totals.usage(self._budget.seconds)

    def _learn(self, decisions: list[Decision]) -> None:
        """The memory mirrors the journal, as git does, and catches up with it on a resume."""
        notes = [Note(each.evidence, each.tags) for each in decisions if each.reason == "noted"]
        if notes and self._run.world.learn:
            self._run.world.learn(notes)

    def _report(self, decisions: list[Decision]) -> None:
        self._learn(decisions)
        for decision in decisions:
            self._emit("decision", decision=with_row(decision, self._rows["unsealed"]))
        self._emit("progress")

    def _emit(self, kind: Any, **details: Any) -> None:
        if self._run.on_event is not None:
            rewards, busy = self._scheduler.rewards, self._scheduler.in_flight
            score = sum(rewards) / len(rewards) if rewards else self._search.live_score()
            sealing = self._search.sealing and kind != "started"
            self._run.on_event(
                Event(kind, self._run.run_dir, self._usage(), busy, score, sealing, **details)
            )
