"""AFlow: one change at a time to a workflow of operators, guided by what each parent has tried."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

from evograft.agents.harness import CODE, parse_functions
from evograft.core.artifact import Artifact
from evograft.core.errors import Rejected
from evograft.core.parsing import read_tag
from evograft.core.settings import real, whole
from evograft.core.text import one_line, split_words, tag_block
from evograft.methods.agents.codebase import DEPARTURES, AgentVersion, CodeRoutine, VersionArchive
from evograft.methods.agents.parsing import parse_code
from evograft.methods.base import Method

OPERATORS = "operators.py"
LEADERS, DRAFTS = 3, 4
_MODIFY = (
    "Make one change to this workflow that will raise its score: add, remove or alter one step or "
    "one prompt. It may import the operators from `operators`. Do not repeat a change that was "
    "tried. Reply with <change>it, in a sentence</change>, and all of agent.py in one ```python "
    "block."
)


@dataclass(frozen=True)
class AFlowSettings:
    rounds: int = whole(20)
    patience: int = whole(5)
    candidates: int = whole(4)
    sharpness: float = real(0.2, high=100)
    exploration: float = real(0.3)
    validation: int | None = whole(None)


@dataclass
class AFlowState(VersionArchive):
    level: float = 0.0  # the mean of the leaders
    moved: int = 1  # how many versions there were when that last changed


def selection_probabilities(
    scores: Sequence[float], sharpness: float, exploration: float
) -> list[float]:
    """The formula takes scores from 0 to 100."""
    weights = [math.exp(sharpness * 100 * (score - max(scores))) for score in scores]
    return [exploration / len(scores) + (1 - exploration) * w / sum(weights) for w in weights]


def _change_in(reply: str) -> tuple[str, str]:
    return one_line(read_tag(reply, "change") or "", 300), parse_code(reply, "solve")


class AFlow(CodeRoutine[AFlowState]):
    most_validation, trials = 200, 40
    seeds: ClassVar[Mapping[str, str]] = {CODE: CODE, OPERATORS: OPERATORS}

    async def begin(self) -> None:
        self.state.versions.append(root := await self.measured_root())
        self.state.level = root.score

    @property
    def max_turns(self) -> int:
        return int(self.settings.rounds)

    async def turn(self) -> None:
        state, settings = self.state, self.settings
        if len(state.versions) - state.moved >= settings.patience:
            return self.end("converged")
        first, *others = state.versions
        rivals = [first, *sorted(others, key=lambda each: -each.score)][: settings.candidates]
        odds = selection_probabilities(
            [each.score for each in rivals], settings.sharpness, settings.exploration
        )
        (parent,) = self.random.choices(rivals, odds)
        child, change = await self._modified(parent)
        proposal = self.propose(parent.proposal, child, "aflow", change)
        state.versions.append(await self.archived(proposal, change))
        level = fmean(sorted(each.score for each in state.versions)[-LEADERS:])
        if not math.isclose(level, state.level):
            state.level, state.moved = level, len(state.versions)
        return None

    async def _modified(self, parent: AgentVersion) -> tuple[Artifact, str]:
        tried = [v for v in self.state.versions if v.proposal.parent == parent.proposal.number]
        record = [
            f"{'Helped' if v.score > parent.score else 'Did not help'}: {v.note}" for v in tried
        ]
        operators = parse_functions(self.files_of(parent.artifact)[OPERATORS]).values()
        shown = [
            self.world,
            tag_block(
                "operators",
                "\n".join(f"{o.name}({', '.join(o.parameters)}): {o.about}" for o in operators),
            ),
            tag_block("workflow", parent.artifact[CODE], 100_000),
            f"Its score: {parent.score:.2f}",
            parent.failures,
            tag_block("tried", "\n".join(record)),
        ]
        for _ in range(DRAFTS):
            change, code = await self.ask_for(_change_in, *shown, _MODIFY)
            child = self.with_code(parent.artifact, {CODE: code})
            repeats = any(change and split_words(change) == split_words(v.note) for v in tried)
            if not repeats and all(child != each.artifact for each in (parent, *tried)):
                return child, change
            shown.append(f"Refused, as a repeat: {change}")
        raise Rejected("duplicate", f"it kept to a change that was tried: {change}")


METHOD = Method(
    evolves="a workflow of operators, and its prompts, as code",
    feedback="scores, failed cases, and which changes to each parent helped",
    pick_when="a fixed pipeline of model calls should improve by small, readable steps",
    departures=(
        "A workflow is validated once, not five times, and its prompts are in its own file.",
        "A repeated change is written again up to three times, and then the round ends.",
        *DEPARTURES,
    ),
    settings=AFlowSettings,
    on_agents=AFlow.assembler(AFlowState),
)
