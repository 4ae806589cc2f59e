"""AFlow: one change at a time to a workflow of operators, guided by what each parent has tried."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from evograft.agents.harness import CODE, parse_functions
from evograft.core.artifact import Artifact
from evograft.core.errors import Rejected
from evograft.core.text import one_line, split_words
from evograft.methods import (
    AgentRoutine,
    AgentVersion,
    CodeEditor,
    Method,
    ValidationSplit,
    VersionArchive,
    parse_code,
    read_tag,
    real,
    tag_block,
    whole,
)
from evograft.methods.agents.code_editor import DEPARTURES
from evograft.methods.seeds import seed

_MODIFY = (
    "Make one change to this workflow that will raise its score: add, remove or alter one step or "
    "one prompt. It may import the operators from `operators`. Do not repeat a change that was "
    "tried. Reply with <change>it, in a sentence</change>, and all of agent.py in one ```python "
    "block."
)

OPERATORS = "operators.py"
TOP_VERSIONS = 3  # the search has converged when their mean score stops changing
MAX_DRAFTS = 4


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
    level: float = 0.0  # the mean score of the top versions
    moved: int = 1  # the number of versions when that last changed


def selection_probabilities(
    scores: Sequence[float], sharpness: float, exploration: float
) -> list[float]:
    """Mix a uniform choice with a softmax. The paper's formula takes scores from 0 to 100."""
    weights = [math.exp(sharpness * 100 * (score - max(scores))) for score in scores]
    return [exploration / len(scores) + (1 - exploration) * w / sum(weights) for w in weights]


class AFlow(AgentRoutine[AFlowState]):
    split = ValidationSplit(share=1, most=200, repeats=40, min_training=0)

    def setup(self) -> None:
        self.code = CodeEditor(self, {OPERATORS: seed(OPERATORS)})

    @property
    def max_turns(self) -> int:
        return int(self.settings.rounds)

    async def begin(self) -> None:
        self.state.versions.append(root := await self.code.validate_root(self.settings.validation))
        self.state.level = root.score

    async def turn(self) -> None:
        state, settings = self.state, self.settings
        if self.code.end_if_solved():
            return None
        if len(state.versions) - state.moved >= settings.patience:
            return self.end("converged")
        first, *others = state.versions
        candidates = [first, *sorted(others, key=lambda each: -each.score)][: settings.candidates]
        scores = [each.score for each in candidates]
        weights = selection_probabilities(scores, settings.sharpness, settings.exploration)
        (parent,) = self.random.choices(candidates, weights)
        child, change = await self._modify(parent)
        proposal = self.propose(parent.proposal, child, "aflow", change)
        state.versions.append(await self.code.validate(proposal, change))
        level = fmean(sorted(each.score for each in state.versions)[-TOP_VERSIONS:])
        if not math.isclose(level, state.level):
            state.level, state.moved = level, len(state.versions)
        return None

    async def _modify(self, parent: AgentVersion) -> tuple[Artifact, str]:
        """Ask for a change that this parent has not tried. Return the child and its description."""
        tried = [v for v in self.state.versions if v.proposal.parent == parent.proposal.number]
        outcomes = [
            f"{'Helped' if v.score > parent.score else 'Did not help'}: {v.note}" for v in tried
        ]
        operators = parse_functions(self.files(parent.artifact)[OPERATORS]).values()
        signatures = (f"{o.name}({', '.join(o.parameters)}): {o.about}" for o in operators)
        shown = [
            await self.code.describe(),
            tag_block("operators", "\n".join(signatures)),
            tag_block("workflow", parent.artifact[CODE], 100_000),
            f"Its score: {parent.score:.2f}",
            parent.failures,
            tag_block("tried", "\n".join(outcomes)),
        ]
        for _ in range(MAX_DRAFTS):
            change, code = await self.ask_for(_parse_change, *shown, _MODIFY)
            child = self.code.edit(parent.artifact, {CODE: code})
            repeats = any(change and split_words(change) == split_words(v.note) for v in tried)
            if not repeats and all(child != each.artifact for each in (parent, *tried)):
                return child, change
            shown.append(f"Refused, as a repeat: {change}")
        raise Rejected("duplicate", f"it kept to a change that was tried: {change}")


def _parse_change(reply: str) -> tuple[str, str]:
    return one_line(read_tag(reply, "change") or "", 300), parse_code(reply, "solve")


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
