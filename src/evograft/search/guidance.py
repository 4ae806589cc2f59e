"""Prompt evolution for program search: a bandit over guidance texts that a model writes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, Literal

from evograft.core.artifact import Artifact
from evograft.core.protocols import ArtifactCheck
from evograft.core.serialization import dumps, from_json_data
from evograft.core.steps import (
    EVALUATE,
    Decision,
    PastStep,
    RunProgress,
    SearchDone,
    Step,
    StepOutcome,
    Wait,
)
from evograft.core.text import one_line, split_words
from evograft.search.archive import NOT_EVALUATED, START, Archive, PopulationMember, describe_result
from evograft.search.population import PopulationConfig, PopulationSearch

NO_GUIDANCE = 0
"""The number of the empty guidance, which is never replaced."""
MAX_PROMPTS = 4  # texts, with the empty one
DECAY = 0.99  # with each child, since gains grow rarer and an old record would flatter
PRIOR_MISSES = 5  # children that are taken to have gained nothing, lest one lucky child rank first

ChildResult = Literal["better", "no better", "failed"]

GUIDE = "guide"
"""The operator that has a model write new guidance."""
GUIDANCE_INTERVAL = 10  # children between its calls
LAST_GUIDANCE_AT = 0.9  # of the run: new guidance would hardly be tried
RECENT, PART_CHARS = 6, 200


@dataclass
class GuidancePrompt:
    """`gains` and `misses` are what has not yet faded of its record."""

    number: int
    text: str = ""
    children: int = 0
    better: int = 0
    failed: int = 0
    gains: float = 0.0
    misses: float = 0.0

    @property
    def name(self) -> str:
        return "no guidance" if self.number == NO_GUIDANCE else f"guidance {self.number}"

    @property
    def record(self) -> str:
        return (
            f"{self.better:,} of {self.children:,} children beat their parent, "
            f"and {self.failed:,} failed or were unusable"
        )


@dataclass
class GuidanceBandit:
    kept: dict[int, GuidancePrompt] = field(
        default_factory=lambda: {NO_GUIDANCE: GuidancePrompt(NO_GUIDANCE)}
    )

    def draw(self, random: Random) -> GuidancePrompt:
        """By Thompson sampling."""
        return max(self.kept.values(), key=lambda g: random.betavariate(g.gains + 1, g.misses + 1))

    def credit(self, number: int, fate: ChildResult) -> None:
        for each in self.kept.values():
            each.gains, each.misses = DECAY * each.gains, DECAY * each.misses
        if guidance := self.kept.get(number):  # it may have been replaced since
            guidance.children += 1
            guidance.better += fate == "better"
            guidance.failed += fate == "failed"
            guidance.gains += fate == "better"
            guidance.misses += fate != "better"

    def has(self, text: str) -> bool:
        return any(split_words(each.text) == split_words(text) for each in self.kept.values())

    def add(self, text: str) -> tuple[GuidancePrompt, GuidancePrompt | None]:
        """The new guidance, and the one that it replaced."""
        new = GuidancePrompt(max(self.kept) + 1, text)
        old = self.kept.pop(self._worst().number) if len(self.kept) >= MAX_PROMPTS else None
        self.kept[new.number] = new
        return new, old

    def _worst(self) -> GuidancePrompt:
        written = (each for each in self.kept.values() if each.number != NO_GUIDANCE)
        return min(
            written, key=lambda g: (g.gains / (g.gains + g.misses + PRIOR_MISSES), -g.misses)
        )

    def best(self) -> GuidancePrompt:
        """Over the whole run. The empty one wins a tie."""
        return max(self.kept.values(), key=lambda g: g.better / (g.children + PRIOR_MISSES))


@dataclass
class _GuidedSearchState:
    repertoire: GuidanceBandit = field(default_factory=GuidanceBandit)
    unjudged: dict[int, int] = field(default_factory=dict)  # children, with the guidance of each
    recent: list[str] = field(default_factory=list)
    since: int = 0  # children judged since new guidance was asked for
    asking: bool = False
    held: Step | None = None  # a child's, which lends its writer to the call for new guidance
    untried: int | None = None


class GuidedSearch(PopulationSearch):
    """It only adds to the steps that write children, and watches what comes of them."""

    def __init__(
        self,
        start: Artifact,
        archive: Archive[Any],
        check: ArtifactCheck,
        tuning: PopulationConfig,
        seed: int,
    ) -> None:
        super().__init__(start, archive, check, tuning, seed)
        self._guiding = _GuidedSearchState()

    def state(self) -> str:
        """One more key, so that the report reads it as it does any population's."""
        return dumps({**json.loads(super().state()), "guiding": self._guiding})

    def restore(self, state: str) -> None:
        saved = json.loads(state)
        self._guiding = from_json_data(_GuidedSearchState, saved.pop("guiding"))
        super().restore(dumps(saved))

    def recover(self, past: Sequence[PastStep]) -> None:
        """The guidance is kept, and its record starts again."""
        super().recover([each for each in past if each.step.operator != GUIDE])
        for each in past:
            if each.step.operator == GUIDE:
                self._guiding.asking = True
                if each.outcome is not None:
                    self._take_guidance(each.outcome)

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        state = self._guiding
        if state.held and not state.asking:
            held, state.held = state.held, None
            return self._guided(held)
        step = super().ask(progress)
        if not isinstance(step, Step) or not self._writes_child(step):
            return step
        if (
            state.since < GUIDANCE_INTERVAL
            or state.asking
            or self.population.spent >= LAST_GUIDANCE_AT
        ):
            return self._guided(step)
        state.held, state.asking, state.since = step, True, 0
        records = [
            f"With {each.name}, {each.record}. {each.text}".strip()
            for each in state.repertoire.kept.values()
        ]
        told = {"objectives": step.inputs["objectives"], "records": records}
        return Step(GUIDE, self.best(), inputs={**told, "outcomes": [*state.recent]})

    def _writes_child(self, step: Step) -> bool:
        return "turn" in step.note and not self._state.writing[step.note["turn"]].errand

    def _guided(self, step: Step) -> Step:
        state, random = self._guiding, Random(f"{self._seed}/guidance/{step.note['turn']}")
        number, state.untried = state.untried or state.repertoire.draw(random).number, None
        inputs = {**step.inputs, "guidance": state.repertoire.kept[number].text}
        return replace(step, inputs=inputs, note={**step.note, "guidance": number})

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        if step.operator == GUIDE:
            return self._take_guidance(outcome)
        if step.operator == EVALUATE and step.note["n"] in self._guiding.unjudged:
            child = self.population[step.note["n"]]
            parent = self.population[child.parent or START]  # once told, both may be forgotten
            decisions = super().tell(step, outcome)
            if child.evaluation.failure != NOT_EVALUATED:
                self._judge(child, parent)
            return decisions
        begun, decisions = self.iterations, super().tell(step, outcome)
        if self.iterations > begun:
            self._follow(decisions[0], step.note["guidance"])
        return decisions

    def _follow(self, written: Decision, guidance: int) -> None:
        if written.kind == "proposed" and written.edit:
            self._guiding.unjudged[written.edit] = guidance
        else:
            self._credit(guidance, "failed", Unusable=written.evidence)

    def _judge(self, child: PopulationMember, parent: PopulationMember) -> None:
        found, old = child.evaluation, parent.evaluation
        gained = not found.failure and (found.rank > old.rank or found.dominates(old))
        self._credit(
            self._guiding.unjudged.pop(child.number),
            "failed" if found.failure else "better" if gained else "no better",
            Change=child.summary,
            Parent=describe_result(old),
            Child=describe_result(found),
        )

    def _credit(self, guidance: int, end: ChildResult, **shown: str) -> None:
        state = self._guiding
        state.repertoire.credit(guidance, end)
        parts = [f"{name}: {one_line(text, PART_CHARS)}" for name, text in shown.items()]
        line = " | ".join([f"With {GuidancePrompt(guidance).name}: {end}", *parts])
        state.recent, state.since = [*state.recent, line][-RECENT:], state.since + 1

    def _take_guidance(self, outcome: StepOutcome) -> list[Decision]:
        state, text = self._guiding, outcome.notes.get("guidance", "")
        state.asking = False
        if outcome.rejection or state.repertoire.has(text):
            why = outcome.detail if outcome.rejection else "the reply repeated one that is in use"
            return [_guidance_decision(f"No new guidance: {why}")]
        new, old = state.repertoire.add(text)
        state.untried = new.number
        replaced = f"\nIt replaces {old.name}, with which {old.record}." if old else ""
        return [_guidance_decision(f"New {new.name}: {text}", text + replaced)]

    def notes(self) -> list[str]:
        repertoire = self._guiding.repertoire
        best, plain = repertoire.best(), repertoire.kept[NO_GUIDANCE]
        if len(repertoire.kept) == 1:
            return [
                f"No guidance was written. The model is asked after every {GUIDANCE_INTERVAL} children."
            ]
        if best is plain:
            return [f"No guidance that was kept did better than none, with which {plain.record}."]
        return [
            f'The best was {best.name}: "{best.text}" With it, {best.record}. With none, '
            f"{plain.record}. These are the search's own counts, not a controlled test."
        ]


def _guidance_decision(summary: str, evidence: str = "") -> Decision:
    """Its reason keeps it out of the run's memory, which is for lessons about programs."""
    return Decision("noted", "guidance", one_line(summary, PART_CHARS), evidence)
