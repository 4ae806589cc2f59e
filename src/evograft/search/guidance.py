"""Prompt evolution for program search: a bandit over guidance texts that a model writes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from typing import Literal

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
from evograft.search.archive import NOT_EVALUATED, START, PopulationMember
from evograft.search.population import PopulationSearch

NO_GUIDANCE = 0
"""The number of the empty guidance, which is never replaced."""
MAX_PROMPTS = 4  # including the empty one
DECAY = 0.99  # per child, since gains become rarer and old counts would overrate a text
PRIOR_MISSES = 5  # assumed children with no gain, so that one lucky child does not rank first

ChildResult = Literal["better", "no better", "failed"]

GUIDE = "guide"
"""The operator that has a model write new guidance."""
GUIDANCE_INTERVAL = 10  # children between its calls
LAST_GUIDANCE_AT = 0.9  # the share of the run after which new guidance would hardly be tried
RECENT, PART_CHARS = 6, 200  # the outcomes that its prompt shows, and the length of each part


@dataclass
class GuidancePrompt:
    """One guidance text, with its children's counts. `gains` and `misses` decay over time."""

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
    def gain_rate(self) -> float:
        return self.gains / (self.gains + self.misses + PRIOR_MISSES)

    @property
    def record(self) -> str:
        return (
            f"{self.better:,} of {self.children:,} children beat their parent, "
            f"and {self.failed:,} failed or were unusable"
        )


@dataclass
class GuidanceBandit:
    """Holds a few guidance texts, and draws those whose children beat their parents most often."""

    kept: dict[int, GuidancePrompt] = field(
        default_factory=lambda: {NO_GUIDANCE: GuidancePrompt(NO_GUIDANCE)}
    )

    def draw(self, random: Random) -> GuidancePrompt:
        """Draw a text by Thompson sampling."""
        return max(self.kept.values(), key=lambda g: random.betavariate(g.gains + 1, g.misses + 1))

    def credit(self, number: int, result: ChildResult) -> None:
        for each in self.kept.values():
            each.gains, each.misses = DECAY * each.gains, DECAY * each.misses
        if guidance := self.kept.get(number):  # it may have been replaced since
            guidance.children += 1
            guidance.better += result == "better"
            guidance.failed += result == "failed"
            guidance.gains += result == "better"
            guidance.misses += result != "better"

    def has(self, text: str) -> bool:
        return any(split_words(each.text) == split_words(text) for each in self.kept.values())

    def add(self, text: str) -> tuple[GuidancePrompt, GuidancePrompt | None]:
        """Return the new guidance, and the one that it replaced."""
        new = GuidancePrompt(max(self.kept) + 1, text)
        old = self.kept.pop(self._worst().number) if len(self.kept) >= MAX_PROMPTS else None
        self.kept[new.number] = new
        return new, old

    def _worst(self) -> GuidancePrompt:
        written = (each for each in self.kept.values() if each.number != NO_GUIDANCE)
        return min(written, key=lambda each: (each.gain_rate, -each.misses))

    def best(self) -> GuidancePrompt:
        """Return the best by its counts over the whole run. The empty text wins a tie."""
        return max(self.kept.values(), key=lambda g: g.better / (g.children + PRIOR_MISSES))


@dataclass
class _GuidedSearchState:
    repertoire: GuidanceBandit = field(default_factory=GuidanceBandit)
    unjudged: dict[int, int] = field(default_factory=dict)  # children, with the guidance of each
    recent: list[str] = field(default_factory=list)
    since: int = 0  # children judged since new guidance was asked for
    asking: bool = False
    held: Step | None = None  # a child's step, which waits while its worker asks for guidance
    untried: int | None = None  # new guidance, which the next child gets


class GuidedSearch(PopulationSearch):
    """A `PopulationSearch` that adds evolving guidance to the prompt of each child."""

    @cached_property
    def _guiding(self) -> _GuidedSearchState:
        return _GuidedSearchState()

    def state(self) -> str:
        """Add one key to the population's state, so that the report can read it in the same way."""
        return dumps({**json.loads(super().state()), "guiding": self._guiding})

    def restore(self, state: str) -> None:
        saved = json.loads(state)
        self._guiding = from_json_data(_GuidedSearchState, saved.pop("guiding"))
        super().restore(dumps(saved))

    def recover(self, past: Sequence[PastStep]) -> None:
        """Recover the guidance texts. Their counts start again from 0."""
        super().recover([each for each in past if each.step.operator != GUIDE])
        for each in past:
            if each.step.operator == GUIDE:
                self._guiding.asking = True
                if each.outcome is not None:
                    self._on_guidance(each.outcome)

    def ask(self, progress: RunProgress) -> Step | Wait | SearchDone:
        state = self._guiding
        if state.held and not state.asking:
            held, state.held = state.held, None
            return self._add_guidance(held)
        step = super().ask(progress)
        if not isinstance(step, Step) or not self._writes_child(step):
            return step
        is_due = state.since >= GUIDANCE_INTERVAL and self.population.spent < LAST_GUIDANCE_AT
        if state.asking or not is_due:
            return self._add_guidance(step)
        state.held, state.asking, state.since = step, True, 0
        records = [
            f"With {each.name}, {each.record}. {each.text}".strip()
            for each in state.repertoire.kept.values()
        ]
        inputs = {"objectives": step.inputs["objectives"], "records": records}
        return Step(GUIDE, self.best(), inputs={**inputs, "outcomes": [*state.recent]})

    def _writes_child(self, step: Step) -> bool:
        return "turn" in step.note and not self._state.writing[step.note["turn"]].errand

    def _add_guidance(self, step: Step) -> Step:
        state, random = self._guiding, Random(f"{self._seed}/guidance/{step.note['turn']}")
        number, state.untried = state.untried or state.repertoire.draw(random).number, None
        inputs = {**step.inputs, "guidance": state.repertoire.kept[number].text}
        return replace(step, inputs=inputs, note={**step.note, "guidance": number})

    def tell(self, step: Step, outcome: StepOutcome) -> Sequence[Decision]:
        if step.operator == GUIDE:
            return self._on_guidance(outcome)
        if step.operator == EVALUATE and step.note["n"] in self._guiding.unjudged:
            child = self.population[step.note["n"]]
            parent = self.population[child.parent or START]  # `tell` may drop both
            decisions = super().tell(step, outcome)
            if child.evaluation.failure != NOT_EVALUATED:
                self._credit_child(child, parent)
            return decisions
        begun, decisions = self.iterations, super().tell(step, outcome)
        if self.iterations > begun:
            self._track_child(decisions[0], step.note["guidance"])
        return decisions

    def _track_child(self, written: Decision, guidance: int) -> None:
        if written.kind == "proposed" and written.edit:
            self._guiding.unjudged[written.edit] = guidance
        else:
            self._credit(guidance, "failed", Unusable=written.evidence)

    def _credit_child(self, child: PopulationMember, parent: PopulationMember) -> None:
        new, old = child.evaluation, parent.evaluation
        gained = not new.failure and (new.rank > old.rank or new.dominates(old))
        self._credit(
            self._guiding.unjudged.pop(child.number),
            "failed" if new.failure else "better" if gained else "no better",
            Change=child.summary,
            Parent=parent.result,
            Child=child.result,
        )

    def _credit(self, guidance: int, result: ChildResult, **details: str) -> None:
        state = self._guiding
        state.repertoire.credit(guidance, result)
        parts = [f"{name}: {one_line(text, PART_CHARS)}" for name, text in details.items()]
        line = " | ".join([f"With {GuidancePrompt(guidance).name}: {result}", *parts])
        state.recent, state.since = [*state.recent, line][-RECENT:], state.since + 1

    def _on_guidance(self, outcome: StepOutcome) -> list[Decision]:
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
        bandit = self._guiding.repertoire
        best, unguided = bandit.best(), bandit.kept[NO_GUIDANCE]
        if len(bandit.kept) == 1:
            when = f"after every {GUIDANCE_INTERVAL} children"
            return [f"No guidance was written. The model is asked {when}."]
        if best is unguided:
            return [
                f"No guidance that was kept did better than none, with which {unguided.record}."
            ]
        return [
            f'The best was {best.name}: "{best.text}" With it, {best.record}. With none, '
            f"{unguided.record}. These are the search's own counts, not a controlled test."
        ]


def _guidance_decision(summary: str, evidence: str = "") -> Decision:
    """Return a history entry. Its reason keeps it out of the run's memory of lessons."""
    return Decision("noted", "guidance", one_line(summary, PART_CHARS), evidence)
