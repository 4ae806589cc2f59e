"""ADAS: a meta-agent that sees every design so far programs the next one."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean, quantiles

from evograft.agents.harness import CODE, parse_functions
from evograft.core.artifact import Artifact
from evograft.core.errors import Rejected
from evograft.core.parsing import find_fences
from evograft.core.task import Rollout
from evograft.core.text import one_line
from evograft.methods import (
    AgentRoutine,
    CodeEditor,
    Method,
    ValidationSplit,
    VersionArchive,
    collect_scores,
    mean_score,
    parse_code,
    read_tag,
    tag_block,
    together,
    whole,
)
from evograft.methods.agents.code_editor import DEPARTURES
from evograft.methods.seeds import seed

_FORM = (
    "After any thoughts, give <idea>the design, in two sentences that stand alone</idea>, and "
    "all of agent.py in one ```python block."
)
_KEEP = "If it needs no change, say so and give no code."
_DESIGN = "Design an agent that will score higher, and is interestingly unlike those archived."
_REVIEWS = (
    "Review your design. Is it new beside the archive? Has the code mistakes? Improve it.",
    "Review it once more, for misuse of `world` and for the form of the answer. Improve it.",
)
_DEBUG = "The design failed as shown. Mend the code, and keep the idea."

RESAMPLES, MIN_ACCURACY, DESIGN_CHARS = 1_000, 0.01, 12_000


@dataclass(frozen=True)
class AdasSettings:
    generations: int = whole(30, high=1_000)
    repairs: int = whole(3, low=0)
    validation: int | None = whole(None)


class Adas(AgentRoutine[VersionArchive]):
    split = ValidationSplit(share=1, most=128, repeats=80, min_training=0)

    def setup(self) -> None:
        self.code = CodeEditor(self)

    @property
    def max_turns(self) -> int:
        return int(self.settings.generations)

    async def begin(self) -> None:
        """Fill the archive with the seed designs, and with the start if it has code of its own."""
        root = await self.code.validate_root(self.settings.validation)
        if self.code.end_if_solved():
            return
        self.state.versions += [root] if CODE in self.start.artifact else []
        validations = []
        for design in parse_functions(seed("designs.py")).values():
            code = f"from typing import Any\n\n\n{design.source.replace(design.name, 'solve', 1)}\n"
            child = self.code.edit(root.artifact, {CODE: code})
            proposal = self.propose(root.proposal, child, "seed", design.about)
            validations.append(self.code.validate(proposal, design.about))
        self.state.versions += await together(validations)
        for version in self.state.versions:
            version.note += f"\n{self._format_fitness([*version.scores.values()])}"

    async def turn(self) -> None:
        if self.code.end_if_solved():
            return
        archive = [
            tag_block("design", f"{each.note}\n{each.artifact[CODE]}", DESIGN_CHARS)
            for each in self.state.versions
        ]
        examples = "\n".join(
            one_line(task.prompt, 500) + (task.gold_text and f" -> {one_line(task.gold_text, 200)}")
            for task in self.problem.tasks[:3]
        )
        start = f"The user's agent, as it is, scores {mean_score(self.status.baseline):.2f}."
        shown = await self.code.describe(), tag_block("example_tasks", examples), start, *archive
        reply = await self.ask(*shown, _DESIGN, _FORM)
        for review in _REVIEWS:
            revised = await self.ask(*shown, tag_block("your_design", reply), review, _FORM, _KEEP)
            if any("def solve" in each.body for each in find_fences(revised)):
                reply = revised  # a review with no code only says that the design is fine
        for repairs_left in range(self.settings.repairs, -1, -1):
            try:
                child, rollouts = await self._try_design(reply)
                break
            except Rejected as error:
                if not repairs_left:
                    raise Rejected(error.reason, one_line(error.detail, 300)) from None
                failure = tag_block("your_design", reply), tag_block("failure", error.detail)
                reply = await self.ask(*shown, *failure, _DEBUG, _FORM)
        idea = one_line(read_tag(reply, "idea") or "", 600)
        proposal = self.propose(self.code.root, child, "adas", idea)
        self.admit(proposal, scores := collect_scores(rollouts))
        note = f"{idea}\n{self._format_fitness([*scores.values()])}"
        self.state.versions.append(self.code.version(proposal, rollouts, note))

    async def _try_design(self, reply: str) -> tuple[Artifact, list[Rollout]]:
        child = self.code.edit(self.code.root.artifact, {CODE: parse_code(reply, "solve")})
        rollouts = await self.code.run(child, self.validation)
        if mean_score(collect_scores(rollouts)) < MIN_ACCURACY:
            raise Rejected("no_gain", f"It got next to nothing right.\n{self.cases(rollouts[:2])}")
        return child, rollouts

    def _format_fitness(self, rewards: list[float]) -> str:
        """Give the mean reward with its bootstrap interval."""
        rewards = rewards or [0.0]
        means = [fmean(self.random.choices(rewards, k=len(rewards))) for _ in range(RESAMPLES)]
        low, *_, high = quantiles(means, n=40)
        return f"Fitness: {fmean(rewards):.2f} (95% interval {low:.2f} to {high:.2f})"


METHOD = Method(
    evolves="an agent's control flow, as code",
    feedback="the score of every design so far",
    pick_when="you want to explore ways of combining model calls, and have thousands of them",
    departures=(
        "The start is measured too, and stays the result unless a design beats it.",
        "Each of the seven seeds ends with an answer by your instructions, with any tools.",
        *DEPARTURES,
    ),
    settings=AdasSettings,
    on_agents=Adas.assembler(VersionArchive),
)
