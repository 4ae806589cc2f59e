"""`GuidedSearch`: a `PopulationSearch` whose writers get guidance that evolves as well."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.protocols import Check
from evograft.core.records import dumps, rebuild
from evograft.core.steps import EVALUATE, Decision, Done, Outcome, PastStep, Progress, Step, Wait
from evograft.core.text import one_line
from evograft.search.population.archive import Archive
from evograft.search.population.briefing import fate
from evograft.search.population.guidance import NONE, Fate, Guidance, Repertoire
from evograft.search.population.members import START, WAITING, Member
from evograft.search.population.search import PopulationSearch, Tuning

GUIDE = "guide"
"""The operator that has a model write new guidance."""
EVERY = 10  # children between its calls
TOO_LATE = 0.9  # of the run: new guidance would hardly be tried
RECENT, PART_CHARS = 6, 200


@dataclass
class _State:
    repertoire: Repertoire = field(default_factory=Repertoire)
    unjudged: dict[int, int] = field(default_factory=dict)  # children, with the guidance of each
    recent: list[str] = field(default_factory=list)
    since: int = 0  # children judged since new guidance was asked for
    asking: bool = False
    held: Step | None = None  # a child's, which lends its writer to the call for new guidance
    untried: int | None = None


class GuidedSearch(PopulationSearch):
    """It only adds to the steps that write children, and watches what comes of them."""

    def __init__(
        self, start: Artifact, archive: Archive[Any], check: Check, tuning: Tuning, seed: int
    ) -> None:
        super().__init__(start, archive, check, tuning, seed)
        self._guiding = _State()

    def state(self) -> str:
        """One more key, so that the report reads it as it does any population's."""
        return dumps({**json.loads(super().state()), "guiding": self._guiding})

    def restore(self, state: str) -> None:
        saved = json.loads(state)
        self._guiding = rebuild(_State, saved.pop("guiding"))
        super().restore(dumps(saved))

    def recover(self, past: Sequence[PastStep]) -> None:
        """The guidance is kept, and its record starts again."""
        super().recover([each for each in past if each.step.operator != GUIDE])
        for each in past:
            if each.step.operator == GUIDE:
                self._guiding.asking = True
                if each.outcome is not None:
                    self._take_guidance(each.outcome)

    def ask(self, progress: Progress) -> Step | Wait | Done:
        state = self._guiding
        if state.held and not state.asking:
            held, state.held = state.held, None
            return self._guided(held)
        step = super().ask(progress)
        if not isinstance(step, Step) or not self._writes_child(step):
            return step
        if state.since < EVERY or state.asking or self.population.spent >= TOO_LATE:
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

    def tell(self, step: Step, outcome: Outcome) -> Sequence[Decision]:
        if step.operator == GUIDE:
            return self._take_guidance(outcome)
        if step.operator == EVALUATE and step.note["n"] in self._guiding.unjudged:
            child = self.population[step.note["n"]]
            parent = self.population[child.parent or START]  # once told, both may be forgotten
            decisions = super().tell(step, outcome)
            if child.evaluation.failure != WAITING:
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

    def _judge(self, child: Member, parent: Member) -> None:
        found, old = child.evaluation, parent.evaluation
        gained = not found.failure and (found.rank > old.rank or found.dominates(old))
        self._credit(
            self._guiding.unjudged.pop(child.number),
            "failed" if found.failure else "better" if gained else "no better",
            Change=child.summary,
            Parent=fate(old),
            Child=fate(found),
        )

    def _credit(self, guidance: int, end: Fate, **shown: str) -> None:
        state = self._guiding
        state.repertoire.credit(guidance, end)
        parts = [f"{name}: {one_line(text, PART_CHARS)}" for name, text in shown.items()]
        line = " | ".join([f"With {Guidance(guidance).name}: {end}", *parts])
        state.recent, state.since = [*state.recent, line][-RECENT:], state.since + 1

    def _take_guidance(self, outcome: Outcome) -> list[Decision]:
        state, text = self._guiding, outcome.notes.get("guidance", "")
        state.asking = False
        if outcome.rejection or state.repertoire.has(text):
            why = outcome.detail if outcome.rejection else "the reply repeated one that is in use"
            return [_logged(f"No new guidance: {why}")]
        new, old = state.repertoire.add(text)
        state.untried = new.number
        replaced = f"\nIt replaces {old.name}, with which {old.record}." if old else ""
        return [_logged(f"New {new.name}: {text}", text + replaced)]

    def notes(self) -> list[str]:
        repertoire = self._guiding.repertoire
        best, plain = repertoire.best(), repertoire.kept[NONE]
        if len(repertoire.kept) == 1:
            return [f"No guidance was written. The model is asked after every {EVERY} children."]
        if best is plain:
            return [f"No guidance that was kept did better than none, with which {plain.record}."]
        return [
            f'The best was {best.name}: "{best.text}" With it, {best.record}. With none, '
            f"{plain.record}. These are the search's own counts, not a controlled test."
        ]


def _logged(summary: str, evidence: str = "") -> Decision:
    """Its reason keeps it out of the run's memory, which is for lessons about programs."""
    return Decision("noted", "guidance", one_line(summary, PART_CHARS), evidence)
