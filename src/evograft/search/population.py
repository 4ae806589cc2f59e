"""The search over programs: has children written and evaluated, and rechecks the best."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from statistics import median
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.errors import Rejected, RunStopped
from evograft.core.evaluation import MEAN_OBJECTIVE, Evaluation, average_evaluations
from evograft.core.merge import format_diff, list_changes
from evograft.core.protocols import ArtifactCheck
from evograft.core.serialization import dumps, loads
from evograft.core.steps import (
    DECIDE,
    EVALUATE,
    IDEA,
    Decision,
    DecisionKind,
    PastStep,
    RunLimits,
    RunProgress,
    SearchDone,
    Step,
    StepOutcome,
    Wait,
)
from evograft.core.text import one_line, truncate
from evograft.search.archive import (
    EDIT,
    GRAFT,
    NOT_EVALUATED,
    REPAIR,
    REWRITE,
    START,
    Archive,
    ArchiveOutput,
    ChildAttempt,
    Choice,
    MergedChild,
    Population,
    PopulationMember,
)
from evograft.search.stopping import PatienceConfig, PopulationStopper

FINALISTS = 3
FINALIST_FACTOR = 3  # finalists get this many times the usual rechecks
QUICK_EVALUATION = 0.25  # a writer waits for an evaluation that takes this share of a call or less
TIMING_WINDOW = 8  # recent steps whose durations are kept
FLAT_CHILDREN = 3  # if so many score exactly as the start, the evaluator may be ignoring them
MAX_ATTEMPTS = 6  # earlier children of one parent that a prompt shows
PATCH_CHARS, ERROR_CHARS, EVIDENCE_CHARS = 20_000, 4_000, 400


@dataclass(frozen=True)
class PopulationConfig:
    """Settings of a `PopulationSearch`. `repeats` is how often a noisy leader is rechecked."""

    repeats: int = 3
    feedback_chars: int = 4_000
    has_agents: bool = False  # each child takes many requests
    patience: PatienceConfig = field(default_factory=PatienceConfig)


@dataclass
class RecheckPolicy:
    """Decides which programs to evaluate again, and when a new best program is confirmed.

    `noisy` is set once two evaluations of one program have differed.
    """

    noisy: bool = False

    def observe(self, member: PopulationMember, evaluation: Evaluation) -> None:
        self.noisy |= not evaluation.agrees_with(member.evaluation)
        member.rechecks.append(evaluation)
        # One failed recheck fails a candidate, but not the start, which is the only baseline.
        kept = [e for e in member.rechecks if not (e.failure and member.number == START)]
        member.evaluation = average_evaluations(kept) if kept else member.evaluation

    def is_settled(self, member: PopulationMember, repeats: int) -> bool:
        wanted = repeats if self.noisy else min(1, repeats)
        return len(member.rechecks) >= wanted or bool(member.evaluation.failure)

    def challengers(self, population: Population) -> list[int]:
        """Return the members that score above the best, best first."""
        best = population[population.best].evaluation

        def challenges(number: int, found: Evaluation) -> bool:
            ties = found.rank == best.rank and not best.failure
            is_ahead = population.beats(number, population.best, found.min_gain)
            return is_ahead or (ties and found.dominates(best))

        members = population.members.items()
        return population.ranked(n for n, member in members if challenges(n, member.evaluation))

    def winner(self, population: Population, repeats: int) -> int | None:
        ahead = self.challengers(population)
        return next((n for n in ahead if self.is_settled(population[n], repeats)), None)

    def unsettled(self, population: Population, repeats: int) -> list[int]:
        """Return whichever of the best and its first challenger need a recheck. Others can wait."""
        leading = [population.best, *self.challengers(population)[:1]]
        return [number for number in leading if not self.is_settled(population[number], repeats)]

    def finalists(self, population: Population, repeats: int) -> list[int]:
        """Return leaders to recheck before the end, since the best of many noisy means is lucky."""
        proven = [
            n for n, m in population.members.items() if m.rechecks and not m.evaluation.failure
        ]
        if not self.noisy or len(proven) < 2:
            return []
        leaders = population.ranked(proven)[:FINALISTS]
        return [n for n in leaders if len(population[n].rechecks) < FINALIST_FACTOR * repeats]


@dataclass
class _PopulationSearchState:
    """Run folders store this as JSON, so its fields keep their names."""

    population: Population
    queue: list[int]  # written, and waiting for the evaluator
    seen: set[str]  # the id of every program
    evaluating: list[int] = field(default_factory=list)
    writing: dict[int, Choice] = field(default_factory=dict)  # requests in flight, by turn
    unsent: list[Choice] = field(default_factory=list)  # refused by a budget that may be raised
    writing_times: list[float] = field(default_factory=lambda: [0.0])
    evaluation_times: list[float] = field(default_factory=lambda: [0.0])
    belief: RecheckPolicy = field(default_factory=RecheckPolicy)
    tally: PopulationStopper = field(default_factory=PopulationStopper)
    numbered: int = 0  # the highest number given to a program
    turns: int = 0
    alike: int = 0  # children that scored exactly as the start did, on every metric
    unlike: int = 0  # working children that did not
    unanswered: str = ""  # why the last call of the model failed
    limits: RunLimits | None = None
    starved: bool = False  # the budget refused an evaluation under these limits
    promoted: int = START
    deciding: bool = False
    archive: str = ""  # the archive's state as JSON
    held: list[int] = field(default_factory=list)  # for the report
    inherited: set[int] = field(default_factory=set)  # turns that an earlier release requested


class PopulationSearch:
    """Evolves a program: the archive chooses parents, and children are written and evaluated.

    Writing and evaluating run in separate pools. A child becomes the best only after its rechecks.
    """

    def __init__(
        self,
        start: Artifact,
        archive: Archive[Any],
        check: ArtifactCheck,
        config: PopulationConfig,
        seed: int,
    ) -> None:
        self._archive, self._check, self._config, self._seed = archive, check, config, seed
        population = Population({START: PopulationMember(START, start)})
        self._state = _PopulationSearchState(population, [START], {start.id})

    @property
    def population(self) -> Population:
        return self._state.population

    @property
    def noisy(self) -> bool:
        return self._state.belief.noisy

    @property
    def iterations(self) -> int:
        return self._state.tally.iterations

    @property
    def is_flat(self) -> bool:
        """Whether every working child has scored exactly as the start did."""
        return self._state.alike >= FLAT_CHILDREN and not self._state.unlike

    def best(self) -> Artifact:
        return self.population[self.population.best].artifact

    def notes(self) -> list[str]:
        """Return notes for the result."""
        return []

    def state(self) -> str:
        archive, held = dumps(self._archive.state), sorted(self._archive.held())
        return dumps(replace(self._state, archive=archive, held=held))

    def restore(self, state: str) -> None:
        self._state = loads(_PopulationSearchState, state)
        self._archive.state = loads(type(self._archive.state), self._state.archive)

    def recover(self, past: Sequence[PastStep]) -> None:
        """Rebuild the state from an earlier release's steps. Programs keep their numbers."""
        state, population = self._state, self.population
        population.members.update(_recover_members(past))
        state.seen.update(member.artifact.id for member in population.members.values())
        state.queue, state.numbered = [*population.members], max(population.members)
        best = START
        for each in past:
            self._replay(each)
            for decision in each.decisions:
                state.numbered = max(state.numbered, decision.edit or START)
                if decision.kind == "committed":
                    best = decision.edit or START
                elif decision.kind == "promoted":
                    state.promoted = best
        population.best = best
        state.turns = max([state.turns, *(each.step.note.get("turn", 0) for each in past)])
        self._drop_unused()

    def _replay(self, past: PastStep) -> None:
        state, step, outcome = self._state, past.step, past.outcome
        if step.operator == DECIDE:
            state.deciding = outcome is None
        elif step.operator == EVALUATE:
            if step.note["n"] in self.population.members:
                self._start_evaluation(step.note["n"])
                if outcome is not None:
                    _ = [*self._on_evaluated(step, outcome, use_output=False)]  # already recorded
        elif outcome is None:
            matching = (m for m in self.population.members.values() if m.artifact == step.artifact)
            parent = next((member.number for member in matching), START)
            state.writing[step.note["turn"]] = Choice(step.operator, parent)
            state.inherited.add(step.note["turn"])
        else:
            state.tally.iterations += any(_is_child_of_step(each, step) for each in past.decisions)

    def _next_random(self) -> Random:
        self._state.turns += 1
        return Random(f"{self._seed}/{self._state.turns}")

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        state, limits = self._state, progress.limits
        if limits != state.limits:
            state.limits, state.starved, state.tally.unusable = limits, False, 0
        reason = self._stop_reason(progress)
        if len(state.evaluating) < limits.evaluators and not state.starved:
            for number in self._to_evaluate(ending=bool(reason) and not state.writing):
                if number not in state.evaluating:
                    return self._start_evaluation(number)
        room = self._busy_writers() < limits.n_workers and self._can_afford_writer(progress)
        begun = self.population[START].evaluation.failure != NOT_EVALUATED
        if not reason and room and begun and (step := self._start_writing(progress)):
            return step
        if state.evaluating or state.writing or not reason:
            return Wait()
        if state.unanswered and not state.tally.iterations:
            raise RunStopped(f"Every call of the model failed. The last: {state.unanswered}")
        if state.deciding:
            return Wait()
        if state.promoted != self.population.best or self._final_children():
            state.deciding = True
            return Step(DECIDE, self.best())
        return SearchDone(reason)

    def _final_children(self) -> list[MergedChild]:
        merged = [] if self._state.starved else self._archive.conclude(self.population)
        return [child for child in merged if self._is_valid_and_new(child)]

    def _children_in_flight(self) -> int:
        return sum(not choice.errand for choice in self._state.writing.values())

    def _can_afford_writer(self, progress: RunProgress) -> bool:
        """Start an agent beside others only if the budget is likely to let all of them finish."""
        done, busy, limits = self._state.tally.iterations, len(self._state.writing), progress.limits
        if not (self._config.has_agents and busy):
            return True
        if not done:  # nothing is known of an agent's cost
            return limits.max_cost is None and limits.max_tokens is None
        return limits.max_seconds is not None or progress.spent * (1 + (busy + 1) / done) <= 1

    def _busy_writers(self) -> int:
        """Count writers that are busy or should wait, since an early child has a stale parent."""
        state = self._state
        new = sum(self.population[n].evaluation.failure == NOT_EVALUATED for n in state.evaluating)
        quick = median(state.evaluation_times) <= QUICK_EVALUATION * median(state.writing_times)
        return (
            len(state.writing) + len(state.queue) + (new if quick or self._config.has_agents else 0)
        )

    def _stop_reason(self, progress: RunProgress) -> str | None:
        """Return why no more children are requested. Those already paid for are still evaluated."""
        state, best = self._state, self.population[self.population.best].evaluation
        if state.starved:
            return "budget"
        reason = state.tally.reason(progress.limits, best, self._children_in_flight())
        # An evaluator that calls a model needs budget for the waiting children and the rechecks.
        owed = len(state.queue) + len(state.writing) + self._config.repeats
        owed *= progress.limits.max_seconds is None
        return reason or ("budget" if progress.left is not None and progress.left <= owed else None)

    def _to_evaluate(self, ending: bool) -> Iterator[int]:
        state, repeats = self._state, self._config.repeats
        if state.tally.iterations or state.writing:
            yield from state.belief.unsettled(self.population, repeats)
        yield from state.queue
        if ending and not state.queue:
            yield from state.belief.finalists(self.population, repeats)

    def _start_evaluation(self, number: int) -> Step:
        state = self._state
        if first := number in state.queue:
            state.queue.remove(number)
        state.evaluating.append(number)
        inputs: dict[str, Any] = {"start": first and number == START}
        if first and number != START:
            inputs["best"] = self.population[self.population.best].evaluation.to_input()
        return Step(EVALUATE, self.population[number].artifact, inputs=inputs, note={"n": number})

    def _start_writing(self, progress: RunProgress) -> Step | None:
        state, population, limit = self._state, self.population, progress.limits.iterations
        begun = state.tally.iterations + self._children_in_flight()
        population.spent = max(progress.spent, begun / limit if limit else 0)
        population.room = None if limit is None else limit - begun
        random, choice = self._next_random(), None
        if state.unsent:
            choice = state.unsent.pop(0)
        elif any(not population[n].evaluation.failure for n in self._archive.held()):
            choice = self._archive.choose(population, random)
        else:
            broken = population[population.best].evaluation.failure
            whole = population.prefers_rewrite(population.best, random)
            choice = Choice(REPAIR if broken else EDIT, population.best, whole=whole)
        if choice is None:
            return None
        state.writing[state.turns] = choice
        inputs, note = _build_inputs(population, choice), {"turn": state.turns}
        siblings = sum(each.parent == choice.parent for each in state.writing.values()) - 1
        inputs |= {"parent": choice.parent, "siblings": siblings}
        return Step(choice.operator, population[choice.parent].artifact, inputs=inputs, note=note)

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        if step.operator == DECIDE:
            return self._on_decided()
        state, evaluated = self._state, step.operator == EVALUATE
        times = state.evaluation_times if evaluated else state.writing_times
        times[:] = [*times[-TIMING_WINDOW:], outcome.seconds]
        decisions = [*(self._on_evaluated if evaluated else self._on_written)(step, outcome)]
        self._drop_unused()
        return decisions

    def _on_decided(self) -> list[Decision]:
        """Promote the best program, once the archive's final children have been evaluated."""
        self._state.deciding = False
        if merged := self._final_children():
            return [*self._apply_output(merged)]
        best = self.population[self.population.best]
        self._state.promoted = best.number
        return [Decision("promoted", "promoted", best.summary, artifact=best.artifact)]

    def _on_written(self, step: Step, outcome: StepOutcome) -> Iterator[Decision]:
        state, choice = self._state, self._state.writing.pop(step.note["turn"])
        if step.note["turn"] in state.inherited:
            state.inherited.remove(step.note["turn"])
            if outcome.diff is not None:
                yield self._add_child(choice, step, outcome)
            return
        if outcome.rejection == "budget":
            state.unsent.append(choice)
            return
        if outcome.rejection in ("lost", "failed"):
            state.unanswered = outcome.detail
        # Calls that fail before any has worked do not count as iterations.
        not_started = outcome.rejection == "failed" and not state.tally.iterations
        if not (choice.errand or not_started or outcome.rejection == "lost"):
            yield (decision := self._add_child(choice, step, outcome))
            if decision.kind == "proposed":
                return
        notes = outcome.notes if choice.errand else {}
        yield from self._apply_output(self._archive.on_no_child(self.population, choice, notes))

    def _add_child(self, choice: Choice, step: Step, outcome: StepOutcome) -> Decision:
        state, parent = self._state, self.population[choice.parent]
        state.tally.iterations += 1
        child = self._new_member(parent.artifact, parent.number, step.operator, "", choice.home)
        child.notes, reason, detail = {**outcome.notes}, outcome.rejection, outcome.detail
        if outcome.diff is not None:
            child.artifact = parent.artifact.apply(outcome.diff)
            child.summary = outcome.diff.reason or summarize_change(parent.artifact, child.artifact)
            if child.artifact == parent.artifact:
                reason, detail = "unchanged", "the program came back unchanged"
            elif child.artifact.id in state.seen:
                reason, detail = "duplicate", "that exact program was evaluated before"
        # `detail` is set if the first reply was unusable, even if the second one was usable.
        form = REWRITE if step.inputs["whole"] else EDIT
        self.population.usable.setdefault(form, [0, 0])[bool(outcome.detail)] += 1
        state.tally.unusable = state.tally.unusable + 1 if reason else 0
        if not reason:
            return self._enqueue(child)
        _record_attempt(parent, child.summary, f"rejected: {detail}")
        return _make_decision(child, "rejected", reason, detail, summary=child.summary or detail)

    def _new_member(
        self, artifact: Artifact, parent: int, author: str, summary: str, home: int
    ) -> PopulationMember:
        self._state.numbered += 1
        return PopulationMember(self._state.numbered, artifact, parent, author, summary, home)

    def _enqueue(self, child: PopulationMember, urgent: bool = False) -> Decision:
        state = self._state
        state.seen.add(child.artifact.id)
        self.population.members[child.number] = child
        state.queue.insert(0 if urgent else len(state.queue), child.number)
        patch = format_diff(self.population[child.parent or START].artifact, child.artifact)
        return _make_decision(child, "proposed", "pending", patch=truncate(patch, PATCH_CHARS))

    def _on_evaluated(
        self, step: Step, outcome: StepOutcome, use_output: bool = True
    ) -> Iterator[Decision]:
        state, member = self._state, self.population[step.note["n"]]
        state.evaluating.remove(member.number)
        first = member.evaluation.failure == NOT_EVALUATED
        if outcome.rejection in ("budget", "lost"):
            state.queue[:0] = [member.number] * first
            state.starved |= outcome.rejection == "budget"
            return
        whole = outcome.evaluation or Evaluation(failure=outcome.rejection, error=outcome.detail)
        evaluation = _condense_feedback(whole, self._config.feedback_chars)
        evaluation = _require_start_objective(self.population[START].evaluation, evaluation)
        if first:
            member.evaluation, member.seconds = evaluation, outcome.seconds
            yield from self._admit(member, use_output)
        else:
            state.belief.observe(member, evaluation)
            if member.evaluation.failure:
                self._archive.remove(member.number)
                yield _make_decision(member, "rejected", "flaky", member.evaluation.error)
        yield from self._update_best()
        self.population.update_front(member.number)
        watched = self.population[self.population.best]
        if self._config.patience.metric:
            watched = member
        state.tally.observe(watched.evaluation, self._config.patience)

    def _admit(self, member: PopulationMember, use_output: bool) -> Iterator[Decision]:
        population, found = self.population, member.evaluation
        start = population[START].evaluation
        self._state.alike += member.number != START and found.metrics == start.metrics
        self._state.unlike += not found.failure and found.metrics != start.metrics
        output = self._archive.admit(population, member, self._next_random())
        if member.parent is not None:
            parent = population[member.parent]
            _record_attempt(parent, member.summary, member.result, scored=not found.failure)
            if found.failure:
                member.patch = truncate(format_diff(parent.artifact, member.artifact), PATCH_CHARS)
        if found.failure:
            yield _make_decision(member, "rejected", found.failure, found.error)
        elif member.number in self._archive.held():
            yield _make_decision(member, "kept", "kept")
        else:
            yield _make_decision(member, "rejected", "no_gain")
        yield from self._apply_output(output if use_output else ())

    def _apply_output(self, output: ArchiveOutput) -> Iterator[Decision]:
        for each in output:
            if not isinstance(each, MergedChild):
                summary = one_line(each.text, 200)
                yield Decision("noted", "noted", summary, each.text, tags=each.tags)
            elif self._is_valid_and_new(each):
                child = self._new_member(each.artifact, each.parent, GRAFT, each.summary, 0)
                yield self._enqueue(child, urgent=True)

    def _is_valid_and_new(self, child: MergedChild) -> bool:
        """An ensemble is not checked, since each program in it has been."""
        try:
            if not child.pooled:
                self._check(child.artifact)
        except Rejected:
            return False
        return child.artifact.id not in self._state.seen

    def _update_best(self) -> Iterator[Decision]:
        population = self.population
        if (winner := self._state.belief.winner(population, self._config.repeats)) is None:
            return
        old, new = population[population.best].evaluation, population[winner]
        population.best = winner
        comparable = old.tier == new.evaluation.tier
        effect = new.evaluation.score - old.score if comparable else None
        decision = _make_decision(new, "committed", "committed", artifact=new.artifact)
        summary = "Go back to the start" if winner == START else new.summary
        yield replace(decision, summary=summary, effect=effect)

    def _drop_unused(self) -> None:
        """Drop the programs that can no longer be used. The journal still has them all."""
        state, population = self._state, self.population
        busy = [*state.queue, *state.evaluating]
        needed = {START, population.best, *population.front, *self._archive.held(), *busy}
        needed.update(population[n].parent or START for n in busy)
        needed.update(choice.parent for choice in state.writing.values())
        needed.update(*((choice.parent, *choice.others) for choice in state.unsent))
        needed.update(*(population[n].displaced for n in population.front))
        if unused := population.members.keys() - needed:
            for number in unused.difference(state.belief.challengers(population)):
                del population.members[number]


def _require_start_objective(start: Evaluation, found: Evaluation) -> Evaluation:
    """Fail a program that lacks the start's objective, so a mean of its metrics cannot win."""
    lost_objective = MEAN_OBJECTIVE in found.objectives and MEAN_OBJECTIVE not in start.objectives
    if lost_objective and found.stages == start.stages:
        return Evaluation(failure="no_score", error=f"The evaluator gave no {start.objective}.")
    return found


def _condense_feedback(evaluation: Evaluation, limit: int) -> Evaluation:
    """Merge all of an evaluation's public text into one `feedback` of about `limit` characters."""
    texts = {**evaluation.remarks, **evaluation.texts}
    for name, blob in evaluation.blobs.items():
        text = blob.decode(errors="replace")
        texts[name] = f"({len(blob):,} bytes)" if "\0" in text or "\ufffd" in text else text
    parts = [f"{name}: {text}" for name, text in texts.items() if name not in evaluation.private]
    parts = [part for part in (evaluation.feedback, *parts) if part]
    if sum(map(len, parts)) > limit:
        parts = [truncate(part, max(200, limit // len(parts))) for part in parts]
    feedback = truncate("\n".join(parts), 2 * limit) if limit else ""
    error = truncate(evaluation.error, ERROR_CHARS)
    return replace(evaluation, feedback=feedback, error=error, remarks={}, texts={}, blobs={})


def _record_attempt(
    parent: PopulationMember, summary: str, result: str, scored: bool = False
) -> None:
    attempt = ChildAttempt(f"{summary} -> {result}" if summary else result, scored)
    parent.attempts = [*(old for old in parent.attempts if old != attempt), attempt][-MAX_ATTEMPTS:]


def _build_inputs(population: Population, choice: Choice) -> dict[str, Any]:
    """Return the inputs from which an operator writes its prompt, without private metrics."""
    parent, best = population[choice.parent], population[population.best].evaluation
    repair = {"idea": parent.notes.get(IDEA), "change": parent.patch}
    return {
        **(repair if choice.operator == REPAIR else {}),
        "seconds": parent.seconds,
        "objectives": {k: way for k, way in best.objectives.items() if k not in best.private},
        "whole": choice.whole or choice.operator == REWRITE,
        "metrics": parent.evaluation.format_public_metrics(),
        "feedback": parent.evaluation.feedback,
        "error": parent.evaluation.error,
        "notes": {**parent.notes},
        "attempts": [each.text for each in parent.attempts if choice.recall or not each.scored],
        "others": [
            {
                "metrics": other.result,
                "notes": {**other.notes},
                "texts": {k: v for k, v in other.artifact.items() if v != parent.artifact.get(k)},
            }
            for other in map(population.__getitem__, choice.others)
            if other.artifact != parent.artifact
        ],
        **choice.told,
    }


def _make_decision(
    member: PopulationMember, kind: DecisionKind, reason: str, evidence: str = "", **fields: Any
) -> Decision:
    """Return a history entry about a member. By default its evidence is its evaluation."""
    found = member.evaluation
    metrics = ", ".join(f"{name} = {value:.10g}" for name, value in found.metrics.items())
    if len(member.rechecks) > 1:
        metrics += f" (mean of {len(member.rechecks)} further evaluations)"
    lines = [metrics, found.error, truncate(found.feedback, EVIDENCE_CHARS), found.warnings]
    evidence = evidence or "\n".join(filter(None, lines))
    number = None if member.number == START else member.number
    decision = Decision(kind, reason, member.summary, evidence, number, member.author)
    return replace(
        decision, parent=member.parent, score=None if found.failure else found.score, **fields
    )


def summarize_change(before: Artifact, after: Artifact) -> str:
    """Describe the first changed lines, for an edit whose author gave no summary."""
    for key, removed, added in list_changes(before, after):
        for verb, lines in (("Write", added), ("Remove", removed)):
            if text := one_line(" ".join(lines), 100):
                return f"{verb} `{text}` in {key}"
    return "Change white space" if before != after else ""


def _is_child_of_step(decision: Decision, step: Step) -> bool:
    """Whether the decision is about a child that this step wrote, usable or not."""
    return decision.edit is not None and decision.author == step.operator


def _recover_members(past: Sequence[PastStep]) -> dict[int, PopulationMember]:
    """Return the programs of past steps, unevaluated. Skip merges that were never evaluated."""
    texts = {p.step.note["n"]: p.step.artifact for p in past if p.step.operator == EVALUATE}
    members: dict[int, PopulationMember] = {}
    for each in past:
        for decision in each.decisions:
            if decision.kind != "proposed" or decision.edit is None:
                continue
            artifact, notes = texts.get(decision.edit), {}
            if each.outcome and each.outcome.diff and _is_child_of_step(decision, each.step):
                artifact = each.step.artifact.apply(each.outcome.diff)
                notes = {**each.outcome.notes}
            if artifact is not None:
                parent = decision.parent if decision.parent in members else START
                members[decision.edit] = PopulationMember(
                    decision.edit, artifact, parent, decision.author, decision.summary, notes=notes
                )
    return members
