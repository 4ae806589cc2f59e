"""Executes one run from start to finish, in a new folder or an old one."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from evograft.core.artifact import Artifact, align
from evograft.core.chat import Request
from evograft.core.errors import EvograftError, InitialProgramError, InputError, RunStopped
from evograft.core.metering import Endpoint, current_meter, register_fallback_meter
from evograft.core.prompts import PromptLayout
from evograft.core.protocols import Need, Operator, PoolName
from evograft.core.serialization import from_json_data
from evograft.core.settings import same_settings
from evograft.core.steps import EVALUATE, EXAMPLE, Decision, Note, RunLimits
from evograft.core.task import Task
from evograft.core.text import format_count, one_line, truncate
from evograft.engine.budget import (
    BUDGET_ERRORS,
    CAPS,
    COST,
    SECONDS,
    TOKENS,
    Budget,
    OverBudget,
    UsageForecast,
    format_amount,
)
from evograft.engine.final_eval import SEALED, FinalEval
from evograft.engine.gateway import Gateway, Runtime, describe_error
from evograft.engine.grouping import count_quoted_rows
from evograft.engine.labelling import LabelGrading, record_design, save_correction
from evograft.engine.meter import UsageTracker
from evograft.engine.plan import CostModel
from evograft.engine.result import (
    Result,
    count_outcomes,
    format_outcomes,
    read_result,
    tag_with_row,
)
from evograft.engine.resume import (
    SearchRecorder,
    check_identity,
    record_changes,
    refuse_another_model,
)
from evograft.engine.scheduler import Scheduler
from evograft.engine.setup_check import PROBE, SetupCheck, is_remote, list_probes
from evograft.engine.split import TaskSplit
from evograft.storage.calls import SPEND, CallLog, SpendFile, Usage, repair_calls
from evograft.storage.folder import RunFolder, open_for_writing, write_atomically
from evograft.storage.journal import Journal

_EXTENDING_LIMITS = (*CAPS, "rounds", "iterations", "patience", "target_reward")
_SETTINGS = "method's settings"
_NOTABLE_HOLD = 0.1  # share of a cap above which one request's hold gets a note
_UNUSABLE = {"cut_off", "refused", "unreadable", "text_not_found", "ambiguous", "failed"}


@dataclass(frozen=True)
class Event:
    """What a run passes to `on_event`.

    `kind` is "started" once, before any call, with the plan in `message`; "decision" for each entry
    of the history; "notice" once for each `message` about a model, such as a dropped parameter; and
    "progress" whenever steps have ended. `sealing` is true during the final evaluation.

    `score` is the mean reward of the latest unsealed rollouts. Those are experiments, so it shows
    the trend and is not the result's score. For a program, it is the best score so far.

        evolve(tasks, ..., on_event=lambda event: print(event.kind, event.usage.calls))
    """

    kind: Literal["started", "progress", "decision", "notice"]
    run_dir: Path
    usage: Usage
    in_flight: int = 0
    score: float | None = None
    sealing: bool = False
    decision: Decision | None = None
    message: str = ""


@dataclass(frozen=True)
class Run:
    """The assembled and checked parts of a run, for `execute`. Nothing has been spent or written.

    `identity` holds what a resume may not change, and `plan` is the text that the run opens with.
    """

    tasks: Sequence[Task]
    split: TaskSplit
    start: Artifact
    render: Callable[[Artifact], Any]
    search: FinalEval
    operators: Mapping[str, Operator]
    runtime: Runtime
    limits: RunLimits
    seed: int
    lockstep: bool
    identity: Mapping[str, Any]
    models: Mapping[str, Endpoint]  # those that `run` and `reward` are known to use
    run_dir: Path
    plan: str
    on_event: Callable[[Event], None] | None = None
    command: Mapping[str, Any] | None = None  # the command line's options, for `evograft resume`
    circumstances: Mapping[str, str] = field(default_factory=dict)  # noted if a resume differs
    caveats: Sequence[str] = ()  # the first of the result's notes
    cost_model: CostModel = field(default_factory=CostModel)
    layout: Callable[[Any], PromptLayout | None] = lambda _: None  # of a rendered artifact
    preview: Mapping[str, Any] = field(default_factory=dict)  # the plan's task and columns, as JSON
    proposer_steps: int = 0  # the most calls for one proposal, if an agent writes them
    settings: Any = None  # the method's, with their defaults filled in
    agent: Any = None  # what answers the tasks, if it is known; --dry-run shows its first prompt
    facts: Mapping[str, Any] = field(default_factory=dict)  # that a new journal is created with
    grading: LabelGrading | None = None  # of the labelled answers that the run was given
    ask_for_labels: Callable[[Journal, Sequence[Task]], Awaitable[None]] | None = None
    variants: Sequence[Run] = ()  # of an eval: each start with each model
    amendments: Sequence[Callable[..., Mapping[str, Any]]] = ()  # of (findings, journal)


async def execute(run: Run) -> Result:
    """Run or resume `run`, and return its result. A finished run continues if a limit is raised."""
    with open_for_writing(run.run_dir) as folder, ExitStack() as held:
        journal = folder.journal
        # Set the variable in the engine's context, so that its threads do not use a fallback meter.
        held.callback(current_meter.reset, current_meter.set(current_meter.get()))
        check_identity(journal, run.tasks, _resolve_identity(run, journal), run.facts)
        for purpose, model in run.models.items():
            refuse_another_model(journal.fact("models") or {}, purpose, model)
        record_design(journal, run.split)
        # An eval may have rows with no answer. If it has none, going on makes no call.
        if run.variants or not journal.fact("finished") or _is_extended(run.limits, journal):
            for resource in run.runtime.resources:
                held.enter_context(resource)
            try:
                await _open_executor(run, folder)
                loss = repair_calls(journal)
                calls = CallLog(journal)
                with closing(SpendFile(journal, calls)) as spend_file:
                    await _RunSession(run, folder, calls, spend_file).execute(loss)
            except InitialProgramError:
                (run.run_dir / SPEND).unlink(missing_ok=True)
                folder.discard()  # or a resume would refuse the fixed evaluator as a change
                raise
            finally:
                await run.runtime.executor.close()
        if run.ask_for_labels:
            await run.ask_for_labels(journal, run.tasks)
        with journal.parsing("the result"):
            result = read_result(journal)
        return replace(result, rendered=run.render(result.artifact))


def _resolve_identity(run: Run, journal: Journal) -> dict[str, Any]:
    """Return the identity, with the recorded settings if the given ones have the same values."""
    identity = {**run.identity, "start": run.start}
    if journal.format:
        with journal.parsing("the run's identity"):
            recorded = journal.fact("identity").get(_SETTINGS)
        if run.settings is not None and same_settings(run.settings, recorded or {}):
            identity[_SETTINGS] = recorded
    return identity


async def _open_executor(run: Run, folder: RunFolder) -> None:
    runtime, limits = run.runtime, run.limits
    functions = {**runtime.effects, "reward": runtime.reward, "the start": run.render(run.start)}
    for number, variant in enumerate(runtime.variants[1:], 2):
        functions |= {f"run {number}": variant.effects["run"], f"reward {number}": variant.reward}
    evaluator = functions.pop(EVALUATE, None)
    needs: dict[PoolName, Need] = {"rollouts": Need(limits.max_concurrency, functions)}
    if evaluator:
        needs["evaluations"] = Need(limits.evaluators, {"the evaluator": evaluator})
    if runtime.trainer:
        needs["training"] = Need(1, {"the model": runtime.trainer})
    try:
        await runtime.executor.open(needs)
    except InputError:
        if not folder.journal.fact("limits"):  # nothing has run, so any setting may be fixed
            folder.discard()
        raise


def _is_extended(limits: RunLimits, journal: Journal) -> bool:
    def size(value: float | None) -> float:
        return math.inf if value is None else value

    old = journal.fact("limits")
    moved = limits.target_score != old.get("target_score")  # a lower one may be harder too
    return moved or any(
        size(getattr(limits, name)) > size(old.get(name)) for name in _EXTENDING_LIMITS
    )


def _number_rows(run: Run) -> dict[str, list[int]]:
    """Map each task's index in its side of the split, which steps use, to its row, from 1."""
    rows = {id(task): number for number, task in enumerate(run.tasks, 1)}
    sides = {"unsealed": run.split.unsealed, "sealed": run.split.sealed}
    return {name: [rows[id(task)] for task in side] for name, side in sides.items()}


def _mean_request_tokens(calls: CallLog, start: Artifact, best: Artifact) -> tuple[int, int] | None:
    """Return the mean input tokens of a request, over the sealed tasks that both sides ran."""
    sides = [calls.input_tokens(SEALED, side.id) for side in (start, best)]
    both = sides[0].keys() & sides[1].keys()
    before, after = ([n for task in both for n in side[task] if n is not None] for side in sides)
    if not before or not after:
        return None
    return round(sum(before) / len(before)), round(sum(after) / len(after))


class _RunSession:
    """One start or resume of a run: connects its parts, emits events and saves the result."""

    def __init__(self, run: Run, folder: RunFolder, calls: CallLog, spend_file: SpendFile) -> None:
        journal, limits = folder.journal, run.limits
        self._run, self._journal, self._calls, self._spend_file = run, journal, calls, spend_file
        self._rows, self._recorder = _number_rows(run), SearchRecorder(folder, run.search)
        with journal.parsing("the fact `pace`"):
            forecast = from_json_data(UsageForecast, journal.fact("pace") or {})
        self._budget = Budget(
            limits,
            run.search.reserved,
            forecast,
            calls.charged(),
            calls.charged(only_open_steps=True),
            slack=min(limits.max_concurrency, (limits.max_calls or 0) // 20) * run.lockstep,
            sealed_share=run.cost_model.sealed_share,
        )
        self._tracker = UsageTracker(journal, calls, self._budget, spend_file)
        runtime, solver = run.runtime, run.models.get("run")
        self._setup = SetupCheck(forecast.answers, solver, runtime.reward, bool(runtime.trainer))
        self._gateway = Gateway(runtime, self._tracker, self._setup)
        self._notices_shown, self._has_proposed = len(self._tracker.notices), False
        self._scheduler = Scheduler(
            self._recorder,
            self._gateway,
            run.operators,
            run.split,
            run.seed,
            run.lockstep,
            journal.find_steps(SEALED, BUDGET_ERRORS),
        )

    async def execute(self, loss: str | None) -> None:
        run, journal = self._run, self._journal
        opening = "\n".join(filter(None, [self._opening_message(), loss]))
        self._recorder.open(run.start, run.limits)
        journal.set_facts(split=self._rows, closed=False)
        if run.split.earlier:
            run.split.earlier.record(journal)
        if run.command:
            journal.set_facts(command=run.command)
        try:
            journal.checkpoint()  # so that the main file alone can be resumed
            if run.runtime.learn:
                self._update_memory([entry.decision for entry in journal.history()])
            self._emit("started", message=opening)
            with register_fallback_meter(self._gateway.fallback):
                await self._probe_models()
                reason = await self._scheduler.run(self._report)
            self._recorder.close()
            if self._calls.calls or not (refusal := self._budget.refusal):
                return self._save_result(
                    self._budget.tightest_cap() if reason == "budget" else reason
                )
        except BaseException as fault:
            self._save_fault(describe_error(fault) if isinstance(fault, Exception) else None)
            if self._calls.calls or not isinstance(fault, InputError):
                again = f"call again with run_dir={str(run.run_dir)!r}"
                fault.add_note(f"The work so far is saved. To go on, {again}.")
            raise
        advice = refusal.advice(run.limits)
        journal.set_facts(fault=advice, state=None, pace=None, closed=True)  # a retry starts anew
        raise InputError(advice)

    async def _probe_models(self) -> None:
        """Find a missing price, or a wrong name, key or address, before any rollout is paid for."""
        run = self._run
        models, first = {**run.runtime.models, **run.models}, run.models.get("run")
        for model in filter(is_remote, models.values()):
            bound = model.worst_case(Request(PROBE))
            self._tracker.require_known(bound.tokens, bound.cost, model.name)
        probes = list_probes(models, first, self._calls.has_answered)
        has_several = len(list_probes(models, None, lambda _: False)) > 1
        if EVALUATE not in run.runtime.effects or has_several:
            for role, model in probes.items():  # a program's only model gets its first request
                await self._gateway.probe(role, model)

    def _check_first_proposal(self) -> None:
        """Stop before the final evaluation if a cap on tokens or cost has bought no proposal."""
        run, budget, rewards = self._run, self._budget, self._scheduler.rewards
        if self._has_proposed or run.search.stop_reason != "budget" or not self._calls.has_spent():
            return
        is_solved = min(rewards, default=0) == 1 and not budget.refusal
        if is_solved or not run.cost_model.searches or budget.forecast.overbilled:
            return  # the notes explain a server that bills past its limit
        if (cap := budget.tightest_cap()) in CAPS[TOKENS:SECONDS]:
            self._setup.check_solver(is_over=True)
            history = (entry.decision for entry in self._journal.history())
            self._has_proposed = bool(count_outcomes(history).keys() - {"budget"})
            if not self._has_proposed:
                hold = budget.forecast.largest_hold[CAPS.index(cap)]
                advice = (budget.refusal or OverBudget(cap, hold)).advice(run.limits)
                calls = format_count(self._calls.calls, "call")
                raise RunStopped(f"The budget ended after {calls}, with no proposal. {advice}")

    def _save_fault(self, fault: str | None) -> None:
        """Save the fault in both places, since the journal may be what cannot be written."""
        with suppress(EvograftError):
            self._spend_file.write_fault(fault or "")
        with suppress(EvograftError):
            self._journal.set_facts(fault=fault, closed=True)
            if isinstance(self._tracker.fault, RunStopped):
                self._tracker.forget_unanswered_models()
            self._recorder.close()

    def _opening_message(self) -> str:
        lines = [self._run.plan]
        if calls := self._calls.calls:
            lines.append(f"Resuming after {format_count(calls, 'call')}.")
        old, new = self._journal.fact("limits") or {}, vars(self._run.limits)
        for name in _EXTENDING_LIMITS:
            if old and old.get(name) != new[name]:
                was, now = (f"{x:,}" if x else "not set" for x in (old.get(name), new[name]))
                lines.append(f"{name} was {was}, and is now {now}.")
        if changed := record_changes(self._journal, self._run.circumstances):
            lines.append(f"Changed since the run began: {one_line(', '.join(changed), 300)}.")
        if self._journal.was_torn:
            lines.append("The journal's last record was cut short, so the one before it is used.")
        return "\n".join(lines)

    def _save_result(self, reason: str) -> None:
        run, journal, usage = self._run, self._journal, self._usage()
        best, findings = run.search.best(), run.search.findings(usage.failed)
        for amend in run.amendments:
            findings |= amend(findings, journal)
        rendered, files, notes = run.render(best), findings.pop("files"), findings.pop("notes")
        if run.grading:
            findings["audit"], notes = run.grading.audit(), [*notes, *run.grading.notes()]
        unmeasured = bool(run.split.sealed and not run.variants) and not findings["sealed_tasks"]
        for name, text in files.items():
            write_atomically(run.run_dir / name, text)
        result = {
            "files": [*files],
            "rendered": rendered if isinstance(rendered, str) else {**align(best.harness)[0]},
            "layout": run.layout(rendered),
            **findings,
            "request_tokens": _mean_request_tokens(self._calls, run.start, best),
            "quoted_rows": count_quoted_rows(run.start, best, run.tasks),
            "earlier_runs": run.split.earlier.finish(journal) if run.split.earlier else 0,
            "usage": usage,
            "stop_reason": reason,
            "notes": [*run.caveats, *notes, *self._notes(usage, reason, unmeasured)],
            "decisions": len(journal.history()),
        }
        with journal.transaction():
            journal.set_facts(result=result, finished=True, closed=True)
            save_correction(journal, run.grading.graded() if run.grading else None)

    def _notes(self, usage: Usage, reason: str, unmeasured: bool) -> Iterator[str]:
        """Yield notes on spend and resumes. `unmeasured` says that no sealed task was scored."""
        yield from self._overspend_notes(usage, unmeasured)
        yield from self._setup.notes()
        yield from self._proposal_notes()
        yield from self._tracker.notices
        yield from self._journal.fact("losses") or ()
        yield from self._comparability_notes()
        yield from self._accounting_notes(usage, reason)

    def _overspend_notes(self, usage: Usage, unmeasured: bool) -> Iterator[str]:
        budget, limits = self._budget, self._run.limits
        overbilled = budget.forecast.overbilled if budget.caps_usage else {}
        if unmeasured and not overbilled:
            yield f"To get a score, raise {budget.tightest_cap()} and resume the run."
        if limits.max_cost is not None and (over := (usage.cost or 0) - limits.max_cost) > 1e-9:
            yield f"The run cost ${usage.cost:,.4f}, which is ${over:,.4f} over max_cost."
        if limits.max_tokens is not None and (over := (usage.tokens or 0) - limits.max_tokens) > 0:
            yield f"The run used {usage.tokens:,} tokens, which is {over:,} over max_tokens."
        for model, bill in overbilled.items():
            cost = f" and ${bill.cost:,.4f}" if bill.cost else ""
            yield (
                f"{model} billed past the limit that it was sent, with up to {bill.tokens:,.0f} "
                f"tokens{cost} for one call. If those are reasoning tokens, lower the model's "
                "reasoning effort, or use a server that counts them in max_tokens."
            )

    def _proposal_notes(self) -> Iterator[str]:
        history = self._journal.history()
        written = (each.decision for each in history if each.decision.author != EXAMPLE)
        outcomes = count_outcomes(written)
        if (paid := outcomes.keys() - {"budget", "lost"}) and paid <= _UNUSABLE:
            fix = "`evograft log --all` gives each cause. Try a stronger reflector."
            if "cut_off" in outcomes:
                fix = "Raise the max_tokens of the model that writes them, or leave it unset."
            found = format_outcomes(outcomes)
            yield f"No proposal that a model wrote could be used: {found}. {fix}"

    def _comparability_notes(self) -> Iterator[str]:
        """Yield notes on figures that mix runs, models or set-ups."""
        journal = self._journal
        if journal.fact("shared_requests"):
            yield (
                "Another run was going in this process, and requests from threads that either may "
                "have started were charged to both. To tell them apart, give each run its own "
                "model object."
            )
        if model := journal.fact("added_model"):
            yield (
                f"The model {model} was first used after a resume. If it replaced another, "
                "these figures mix the two and should not be trusted."
            )
        if changed := journal.fact("changed"):
            yield (
                f"These changed between resumes: {one_line(', '.join(changed), 300)}. "
                "Scores from before and after may not compare."
            )

    def _accounting_notes(self, usage: Usage, reason: str) -> Iterator[str]:
        """Yield notes on calls that failed or went uncounted, and on budget that was held back."""
        if usage.failed:
            error = " ".join(self._calls.last_failure().split())
            yield f"The last call that failed: {truncate(error, 400)}"  # the cause comes last
        if usage.lost:
            yield f"{format_count(usage.lost, 'attempt')} got no answer. None was scored."
        charged = self._calls.charged()
        if usage.tokens is not None and (tokens := round(charged.tokens) - usage.tokens) > 0:
            held = 0 if usage.cost is None else charged.cost - usage.cost
            cost = f" and ${held:,.4f}" if held > 0 else ""
            amount = f"{tokens:,} tokens{cost}"
            said = f"If the unanswered attempts were billed, they add up to {amount}."
            is_capped = reason in CAPS[TOKENS:SECONDS]
            yield said + f" That much of {reason} was kept for them." * is_capped
        if usage.unmetered and usage.tokens is not None:
            unmetered = format_count(usage.unmetered, "call")
            yield f"Tokens and cost leave out {unmetered} that used no evograft model."
        if reason in (CAPS[TOKENS], CAPS[COST]):
            hold = self._budget.forecast.largest_hold[CAPS.index(reason)]
            if hold > _NOTABLE_HOLD * getattr(self._run.limits, reason):
                yield (
                    f"Part of {reason} could not be spent: one request may use up to "
                    f"{format_amount(reason, hold)}, which has to be free before it is sent."
                )

    def _usage(self) -> Usage:
        return self._calls.usage(self._budget.seconds)

    def _update_memory(self, decisions: list[Decision]) -> None:
        """Add `noted` decisions to the run's memory, which mirrors the journal as git does."""
        notes = [Note(each.evidence, each.tags) for each in decisions if each.reason == "noted"]
        if notes and self._run.runtime.learn:
            self._run.runtime.learn(notes)

    def _report(self, decisions: list[Decision]) -> None:
        self._update_memory(decisions)
        for notice in self._tracker.notices[self._notices_shown :]:
            self._notices_shown += 1
            self._emit("notice", message=notice)
        for decision in decisions:
            self._emit("decision", decision=tag_with_row(decision, self._rows["unsealed"]))
        self._emit("progress")
        self._check_first_proposal()

    def _emit(self, kind: Any, **details: Any) -> None:
        if (run := self._run).on_event is not None:
            rewards, busy = self._scheduler.rewards, self._scheduler.in_flight
            score = sum(rewards) / len(rewards) if rewards else run.search.live_score()
            sealing = run.search.stop_reason is not None and kind != "started" and not run.variants
            run.on_event(Event(kind, run.run_dir, self._usage(), busy, score, sealing, **details))
