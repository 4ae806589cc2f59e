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
    Decision,
    DecisionKind,
    Note,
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
    choose_operator,
    describe_result,
)
from evograft.search.stopping import PatienceConfig, PopulationStopState

FINALISTS = 3
FINALIST_FACTOR = 3  # finalists get this many times the usual rechecks

QUICK_EVALUATION = 0.25  # a writer awaits an evaluation that takes this share of a call or less
FLAT_CHILDREN = 3
TIMING_WINDOW = 8  # steps whose times are remembered
PATCH_CHARS = 20_000
_UNANSWERED = ("lost", "failed")  # the model's call did, so there was no attempt

MAX_ATTEMPTS = 6  # attempts on one parent
ERROR_CHARS = 4_000

FEEDBACK_CHARS = 400


@dataclass
class RecheckPolicy:
    """`noisy` is set once two evaluations of one program have differed."""

    noisy: bool = False

    def observe(self, member: PopulationMember, evaluation: Evaluation) -> None:
        self.noisy |= not evaluation.repeats(member.evaluation)
        member.rechecks.append(evaluation)
        # A candidate that fails at times is no result. The start is all that there is to beat.
        kept = [e for e in member.rechecks if not (e.failure and member.number == START)]
        member.evaluation = average_evaluations(kept) if kept else member.evaluation

    def settled(self, member: PopulationMember, repeats: int) -> bool:
        wanted = repeats if self.noisy else min(1, repeats)
        return len(member.rechecks) >= wanted or bool(member.evaluation.failure)

    def challengers(self, population: Population) -> list[int]:
        best = population[population.best].evaluation
        floor = best.rank
        return population.ranked(
            number
            for number, member in population.members.items()
            if (rank := member.evaluation.rank) > floor
            or (rank == floor and not best.failure and member.evaluation.dominates(best))
        )

    def winner(self, population: Population, repeats: int) -> int | None:
        settled = (n for n in self.challengers(population) if self.settled(population[n], repeats))
        return next(settled, None)

    def doubtful(self, population: Population, repeats: int) -> list[int]:
        """Challengers behind the first can wait: they matter only if it falls."""
        leading = [population.best, *self.challengers(population)[:1]]
        return [number for number in leading if not self.settled(population[number], repeats)]

    def finalists(self, population: Population, repeats: int) -> list[int]:
        """The best of many noisy means is itself lucky, so the leaders run off before the end."""
        proven = [
            n for n, m in population.members.items() if m.rechecks and not m.evaluation.failure
        ]
        if not self.noisy or len(proven) < 2:
            return []
        leaders = population.ranked(proven)[:FINALISTS]
        return [n for n in leaders if len(population[n].rechecks) < FINALIST_FACTOR * repeats]


@dataclass(frozen=True)
class PopulationConfig:
    """`repeats` is how often a noisy challenger is evaluated again before it is believed."""

    repeats: int = 3
    feedback_chars: int = 4_000
    patience: PatienceConfig = field(default_factory=PatienceConfig)


@dataclass
class _PopulationSearchState:
    population: Population
    queue: list[int]  # written, and waiting for the evaluator
    seen: set[str]  # the id of every program
    evaluating: list[int] = field(default_factory=list)
    writing: dict[int, Choice] = field(default_factory=dict)  # by the turn that asked
    unsent: list[Choice] = field(default_factory=list)  # refused by a budget that may yet grow
    writing_times: list[float] = field(default_factory=lambda: [0.0])
    evaluation_times: list[float] = field(default_factory=lambda: [0.0])
    belief: RecheckPolicy = field(default_factory=RecheckPolicy)
    tally: PopulationStopState = field(default_factory=PopulationStopState)
    numbered: int = 0
    turns: int = 0
    alike: int = 0  # children that scored exactly as the start did, on every metric
    unlike: int = 0
    unanswered: str = ""  # why the last call of the model failed
    limits: RunLimits | None = None
    starved: bool = False  # under those limits, an evaluation was refused
    promoted: int = START
    deciding: bool = False
    archive: str = ""
    held: list[int] = field(default_factory=list)  # for the report
    inherited: set[int] = field(default_factory=set)  # of `writing`: the archive did not ask


class PopulationSearch:
    def __init__(
        self,
        start: Artifact,
        archive: Archive[Any],
        check: ArtifactCheck,
        tuning: PopulationConfig,
        seed: int,
    ) -> None:
        self._archive, self._check, self._tuning, self._seed = archive, check, tuning, seed
        self._state = _PopulationSearchState(
            Population({START: PopulationMember(START, start)}), [START], {start.id}
        )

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
        return self._state.alike >= FLAT_CHILDREN and not self._state.unlike

    def best(self) -> Artifact:
        return self.population[self.population.best].artifact

    def notes(self) -> list[str]:
        """What it has to add to the result."""
        return []

    def state(self) -> str:
        archive = self._archive
        return dumps(
            replace(self._state, archive=archive.checkpoint(), held=sorted(archive.held()))
        )

    def restore(self, state: str) -> None:
        self._state = loads(_PopulationSearchState, state)
        self._archive.restore(self._state.archive)

    def recover(self, past: Sequence[PastStep]) -> None:
        """Every program is admitted again with its recorded evaluations, under its old number."""
        state, population = self._state, self.population
        population.members.update(recover_members(past))
        state.seen.update(member.artifact.id for member in population.members.values())
        state.queue, state.numbered = [*population.members], max(population.members)
        best = START
        for each in past:
            self._take_over(each)
            for decision in each.decisions:
                state.numbered = max(state.numbered, decision.edit or START)
                if decision.kind == "committed":
                    best = decision.edit or START
                elif decision.kind == "promoted":
                    state.promoted = best
        population.best = best
        state.turns = max([state.turns, *(each.step.note.get("turn", 0) for each in past)])
        self._forget()

    def _take_over(self, past: PastStep) -> None:
        state, step, outcome = self._state, past.step, past.outcome
        if step.operator == DECIDE:
            state.deciding = outcome is None
        elif step.operator == EVALUATE:
            if step.note["n"] in self.population.members:
                self._evaluation(step.note["n"])
                if outcome is not None:
                    _ = [*self._evaluated(step, outcome, yields=False)]  # the history has these
        elif outcome is None:
            alike = (m for m in self.population.members.values() if m.artifact == step.artifact)
            parent = next((member.number for member in alike), START)
            state.writing[step.note["turn"]] = Choice(step.operator, parent)
            state.inherited.add(step.note["turn"])
        else:
            state.tally.iterations += any(
                is_about_written_child(each, step) for each in past.decisions
            )

    def _random(self) -> Random:
        self._state.turns += 1
        return Random(f"{self._seed}/{self._state.turns}")

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        state, limits = self._state, progress.limits
        if limits != state.limits:
            state.limits, state.starved, state.tally.unusable = limits, False, 0
        reason = self._reason(progress)
        if len(state.evaluating) < limits.evaluators and not state.starved:
            for number in self._to_evaluate(ending=bool(reason) and not state.writing):
                if number not in state.evaluating:
                    return self._evaluation(number)
        room = self._occupied() < limits.n_workers
        begun = self.population[START].evaluation.failure != NOT_EVALUATED
        if not reason and room and begun and (step := self._writing(progress)):
            return step
        if state.evaluating or state.writing or not reason:
            return Wait()
        if state.unanswered and not state.tally.iterations:
            raise RunStopped(f"Every call of the model failed. The last: {state.unanswered}")
        if state.deciding:
            return Wait()
        if state.promoted != self.population.best or self._last_children():
            state.deciding = True
            return Step(DECIDE, self.best())
        return SearchDone(reason)

    def _last_children(self) -> list[MergedChild]:
        grafts = [] if self._state.starved else self._archive.conclude(self.population)
        return [graft for graft in grafts if self._is_new(graft)]

    def _children_in_flight(self) -> int:
        return sum(not choice.errand for choice in self._state.writing.values())

    def _occupied(self) -> int:
        """Writers that are busy, or should wait: a child written early has an outdated parent."""
        state = self._state
        awaited = (
            n for n in state.evaluating if self.population[n].evaluation.failure == NOT_EVALUATED
        )
        quick = median(state.evaluation_times) <= QUICK_EVALUATION * median(state.writing_times)
        return len(state.writing) + len(state.queue) + quick * len([*awaited])

    def _reason(self, progress: RunProgress) -> str | None:
        """Why no more children are asked for. Those that were paid for are still evaluated."""
        state, best = self._state, self.population[self.population.best].evaluation
        if state.starved:
            return "budget"
        reason = state.tally.reason(progress.limits, best, self._children_in_flight())
        return reason or ("budget" if progress.left == 0 else None)

    def _to_evaluate(self, ending: bool) -> Iterator[int]:
        state, repeats = self._state, self._tuning.repeats
        if state.tally.iterations or state.writing:
            yield from state.belief.doubtful(self.population, repeats)
        yield from state.queue
        if ending and not state.queue:
            yield from state.belief.finalists(self.population, repeats)

    def _evaluation(self, number: int) -> Step:
        state = self._state
        if first := number in state.queue:
            state.queue.remove(number)
        state.evaluating.append(number)
        inputs = {"start": first and number == START}
        return Step(EVALUATE, self.population[number].artifact, inputs=inputs, note={"n": number})

    def _writing(self, progress: RunProgress) -> Step | None:
        state, population, most = self._state, self.population, progress.limits.iterations
        begun = state.tally.iterations + self._children_in_flight()
        population.spent = max(progress.spent, begun / most if most else 0)
        population.room = None if most is None else most - begun
        random, choice = self._random(), None
        if state.unsent:
            choice = state.unsent.pop(0)
        elif any(not population[n].evaluation.failure for n in self._archive.held()):
            choice = self._archive.choose(population, random)
        else:
            broken = population[population.best].evaluation.failure
            whole = choose_operator(population, population.best, random) == REWRITE
            choice = Choice(REPAIR if broken else EDIT, population.best, whole=whole)
        if choice is None:
            return None
        state.writing[state.turns] = choice
        inputs, note = build_inputs(population, choice), {"turn": state.turns}
        return Step(choice.operator, population[choice.parent].artifact, inputs=inputs, note=note)

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        if step.operator == DECIDE:
            return self._decided()
        state, evaluated = self._state, step.operator == EVALUATE
        times = state.evaluation_times if evaluated else state.writing_times
        times[:] = [*times[-TIMING_WINDOW:], outcome.seconds]
        decisions = [*(self._evaluated if evaluated else self._written)(step, outcome)]
        self._forget()
        return decisions

    def _decided(self) -> list[Decision]:
        """The last children have to be evaluated before the best is promoted."""
        self._state.deciding = False
        if grafts := self._last_children():
            return [*self._take(grafts)]
        best = self.population[self.population.best]
        self._state.promoted = best.number
        return [Decision("promoted", "promoted", best.summary, artifact=best.artifact)]

    def _written(self, step: Step, outcome: StepOutcome) -> Iterator[Decision]:
        state, choice = self._state, self._state.writing.pop(step.note["turn"])
        if step.note["turn"] in state.inherited:
            state.inherited.remove(step.note["turn"])
            if outcome.diff is not None:
                yield self._child_of(choice, step, outcome)
            return
        if outcome.rejection == "budget":
            state.unsent.append(choice)
            return
        if outcome.rejection in _UNANSWERED:
            state.unanswered = outcome.detail
        unborn = outcome.rejection == "failed" and not state.tally.iterations
        if not (choice.errand or unborn or outcome.rejection == "lost"):
            yield (decision := self._child_of(choice, step, outcome))
            if decision.kind == "proposed":
                return
        notes = outcome.notes if choice.errand else {}
        yield from self._take(self._archive.on_no_child(self.population, choice, notes))

    def _child_of(self, choice: Choice, step: Step, outcome: StepOutcome) -> Decision:
        state, parent = self._state, self.population[choice.parent]
        state.tally.iterations += 1
        child = self._child(parent.artifact, parent.number, step.operator, "", choice.home)
        child.notes, reason, detail = {**outcome.notes}, outcome.rejection, outcome.detail
        if outcome.diff is not None:
            child.artifact = parent.artifact.apply(outcome.diff)
            child.summary = outcome.diff.reason or summarize_change(parent.artifact, child.artifact)
            if child.artifact == parent.artifact:
                reason, detail = "unchanged", "the program came back unchanged"
            elif child.artifact.id in state.seen:
                reason, detail = "duplicate", "that exact program was evaluated before"
        # An operator that had to ask twice says why in `detail`.
        form = REWRITE if step.inputs["whole"] else EDIT
        self.population.usable.setdefault(form, [0, 0])[bool(outcome.detail)] += 1
        state.tally.unusable = state.tally.unusable + 1 if reason else 0
        if not reason:
            return self._enqueue(child)
        record_attempt(parent, child.summary, f"rejected: {detail}")
        return replace(
            member_decision(child, "rejected", reason, detail), summary=child.summary or detail
        )

    def _child(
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
        return replace(
            member_decision(child, "proposed", "pending"), patch=truncate(patch, PATCH_CHARS)
        )

    def _evaluated(
        self, step: Step, outcome: StepOutcome, yields: bool = True
    ) -> Iterator[Decision]:
        state, member = self._state, self.population[step.note["n"]]
        state.evaluating.remove(member.number)
        first = member.evaluation.failure == NOT_EVALUATED
        if outcome.rejection in ("budget", "lost"):
            state.queue[:0] = [member.number] * first
            state.starved |= outcome.rejection == "budget"
            return
        whole = outcome.evaluation or Evaluation(failure=outcome.rejection, error=outcome.detail)
        evaluation = condense_feedback(whole, self._tuning.feedback_chars)
        evaluation = _require_start_objective(self.population[START].evaluation, evaluation)
        if first:
            member.evaluation = evaluation
            yield from self._admit(member, yields)
        else:
            state.belief.observe(member, evaluation)
            if member.evaluation.failure:
                self._archive.remove(member.number)
                yield member_decision(member, "rejected", "flaky", member.evaluation.error)
        yield from self._crown()
        self.population.update_front(member.number)
        watched = self.population[self.population.best]
        if self._tuning.patience.metric:
            watched = member
        state.tally.observe(watched.evaluation, self._tuning.patience)

    def _admit(self, member: PopulationMember, yields: bool) -> Iterator[Decision]:
        population, found = self.population, member.evaluation
        start = population[START].evaluation
        self._state.alike += member.number != START and found.metrics == start.metrics
        self._state.unlike += not found.failure and found.metrics != start.metrics
        yielded = self._archive.admit(population, member, self._random())
        if member.parent is not None:
            record_attempt(
                population[member.parent], member.summary, describe_result(found), not found.failure
            )
        if found.failure:
            yield member_decision(member, "rejected", found.failure, found.error)
        elif member.number in self._archive.held():
            yield member_decision(member, "kept", "kept")
        else:
            yield member_decision(member, "rejected", "no_gain")
        yield from self._take(yielded if yields else ())

    def _take(self, yielded: ArchiveOutput) -> Iterator[Decision]:
        for each in yielded:
            if not isinstance(each, MergedChild):
                yield note_decision(each)
            elif self._is_new(each):
                child = self._child(each.artifact, each.parent, GRAFT, each.summary, 0)
                yield self._enqueue(child, urgent=True)

    def _is_new(self, graft: MergedChild) -> bool:
        """And sound. The programs in a pool have each been checked."""
        try:
            if not graft.pooled:
                self._check(graft.artifact)
        except Rejected:
            return False
        return graft.artifact.id not in self._state.seen

    def _crown(self) -> Iterator[Decision]:
        population = self.population
        if (winner := self._state.belief.winner(population, self._tuning.repeats)) is None:
            return
        old, new = population[population.best].evaluation, population[winner]
        population.best = winner
        comparable = old.standing == new.evaluation.standing
        yield replace(
            member_decision(new, "committed", "committed"),
            summary="Go back to the start" if winner == START else new.summary,
            effect=new.evaluation.score - old.score if comparable else None,
            artifact=new.artifact,
        )

    def _forget(self) -> None:
        """The journal has every program, so the search keeps only those that it may yet use."""
        state, population = self._state, self.population
        busy = [*state.queue, *state.evaluating]
        needed = {START, population.best, *population.front, *self._archive.held(), *busy}
        needed.update(population[n].parent or START for n in busy)
        needed.update(choice.parent for choice in state.writing.values())
        needed.update(*((choice.parent, *choice.others) for choice in state.unsent))
        needed.update(*(population[n].displaced for n in population.front))
        if spare := population.members.keys() - needed:
            for number in spare.difference(state.belief.challengers(population)):
                del population.members[number]


def _require_start_objective(start: Evaluation, found: Evaluation) -> Evaluation:
    """The mean of whatever an evaluator says of a bad program must not outbid a real score."""
    if (
        MEAN_OBJECTIVE in found.objectives
        and MEAN_OBJECTIVE not in start.objectives
        and found.stages == start.stages
    ):
        return Evaluation(failure="no_score", error=f"The evaluator gave no {start.objective}.")
    return found


def condense_feedback(evaluation: Evaluation, limit: int) -> Evaluation:
    """With everything that it says in words as one `feedback`, of at most `limit` characters."""
    said = {**evaluation.remarks, **evaluation.texts}
    for name, blob in evaluation.blobs.items():
        text = blob.decode(errors="replace")
        said[name] = f"({len(blob):,} bytes)" if "\0" in text or "\ufffd" in text else text
    parts = [f"{name}: {text}" for name, text in said.items() if name not in evaluation.private]
    parts = [part for part in (evaluation.feedback, *parts) if part]
    if sum(map(len, parts)) > limit:
        parts = [truncate(part, max(200, limit // len(parts))) for part in parts]
    feedback = truncate("\n".join(parts), 2 * limit) if limit else ""
    error = truncate(evaluation.error, ERROR_CHARS)
    return replace(evaluation, feedback=feedback, error=error, remarks={}, texts={}, blobs={})


def record_attempt(parent: PopulationMember, summary: str, end: str, scored: bool = False) -> None:
    attempt = ChildAttempt(f"{summary} -> {end}" if summary else end, scored)
    parent.attempts = [*(old for old in parent.attempts if old != attempt), attempt][-MAX_ATTEMPTS:]


def build_inputs(population: Population, choice: Choice) -> dict[str, Any]:
    parent, best = population[choice.parent], population[population.best].evaluation
    return {
        "objectives": {k: way for k, way in best.objectives.items() if k not in best.private},
        "whole": choice.whole or choice.operator == REWRITE,
        "metrics": parent.evaluation.public(),
        "feedback": parent.evaluation.feedback,
        "error": parent.evaluation.error,
        "notes": {**parent.notes},
        "attempts": [each.text for each in parent.attempts if choice.recall or not each.scored],
        "others": [
            {
                "metrics": describe_result(other.evaluation),
                "notes": {**other.notes},
                "texts": {k: v for k, v in other.artifact.items() if v != parent.artifact.get(k)},
            }
            for other in map(population.__getitem__, choice.others)
            if other.artifact != parent.artifact
        ],
        **choice.told,
    }


def member_decision(
    member: PopulationMember, kind: DecisionKind, reason: str, evidence: str = ""
) -> Decision:
    found = member.evaluation
    metrics = ", ".join(f"{name} = {value:.10g}" for name, value in found.metrics.items())
    if len(member.rechecks) > 1:
        metrics += f" (mean of {len(member.rechecks)} further evaluations)"
    return Decision(
        kind,
        reason,
        member.summary,
        evidence
        or "\n".join(
            filter(None, [metrics, found.error, truncate(found.feedback, FEEDBACK_CHARS)])
        ),
        None if member.number == START else member.number,
        member.author,
        parent=member.parent,
        score=None if found.failure else found.score,
    )


def note_decision(note: Note) -> Decision:
    return Decision("noted", "noted", one_line(note.text, 200), note.text, tags=note.tags)


def summarize_change(before: Artifact, after: Artifact) -> str:
    for key, removed, added in list_changes(before, after):
        for verb, lines in (("Write", added), ("Remove", removed)):
            if text := one_line(" ".join(lines), 100):
                return f"{verb} `{text}` in {key}"
    return "Change white space" if before != after else ""


def is_about_written_child(decision: Decision, step: Step) -> bool:
    """Whether it is about a child that this step wrote, usable or not."""
    return decision.edit is not None and decision.author == step.operator


def recover_members(past: Sequence[PastStep]) -> dict[int, PopulationMember]:
    """Unevaluated. A graft that had not reached the evaluator is left out, and cost nothing."""
    texts = {p.step.note["n"]: p.step.artifact for p in past if p.step.operator == EVALUATE}
    members: dict[int, PopulationMember] = {}
    for each in past:
        for it in each.decisions:
            if it.kind != "proposed" or it.edit is None:
                continue
            artifact, notes = texts.get(it.edit), {}
            if each.outcome and each.outcome.diff and is_about_written_child(it, each.step):
                artifact, notes = (
                    each.step.artifact.apply(each.outcome.diff),
                    {**each.outcome.notes},
                )
            if artifact is not None:
                parent = it.parent if it.parent in members else START
                members[it.edit] = PopulationMember(
                    it.edit, artifact, parent, it.author, it.summary, notes=notes
                )
    return members
