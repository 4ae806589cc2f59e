"""ADAS: a meta-agent that sees every design so far programs the next one."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean, quantiles

from evograft.agents.harness import CODE, parse_functions
from evograft.core.artifact import Artifact
from evograft.core.errors import Rejected
from evograft.core.parsing import find_fences, read_tag
from evograft.core.settings import whole
from evograft.core.task import Rollout
from evograft.core.text import one_line, tag_block
from evograft.methods.agents.codebase import DEPARTURES, CodeRoutine, VersionArchive
from evograft.methods.agents.parsing import parse_code
from evograft.methods.base import Method
from evograft.methods.routine import collect_scores, mean_score
from evograft.methods.seeds import seed
from evograft.search.routine import together

RESAMPLES, LEAST_ACCURACY, DESIGN_CHARS = 1_000, 0.01, 6_000
_FORM = "Reply with <idea>...</idea>, and all of agent.py in one ```python block."
_DESIGN = "Design an agent that will score higher, and is interestingly unlike those archived."
_REVIEWS = (
    "Review your design. Is it new beside the archive? Has the code mistakes? Improve it.",
    "Review it once more, for misuse of `world` and for the form of the answer. Improve it.",
)
_DEBUG = "The design failed as shown. Mend the code, and keep the idea."


@dataclass(frozen=True)
class AdasSettings:
    generations: int = whole(30, high=1_000)
    repairs: int = whole(3, low=0)
    validation: int | None = whole(None)


class Adas(CodeRoutine[VersionArchive]):
    most_validation, trials = 128, 80

    async def begin(self) -> None:
        root = await self.measured_root()
        self.state.versions += [root] if CODE in self.start.artifact else []
        seeds = []
        for design in parse_functions(seed("designs.py")).values():
            code = f"from typing import Any\n\n\n{design.source.replace(design.name, 'solve', 1)}\n"
            child = self.with_code(self.root.artifact, {CODE: code})
            proposal = self.propose(self.root, child, "seed", design.about)
            seeds.append(self.archived(proposal, design.about))
        self.state.versions += await together(seeds)
        for version in self.state.versions:
            version.note += f"\n{self._fitness([*version.scores.values()])}"

    @property
    def max_turns(self) -> int:
        return int(self.settings.generations)

    async def turn(self) -> None:
        archive = [
            tag_block("design", f"{each.note}\n{each.artifact[CODE]}", DESIGN_CHARS)
            for each in self.state.versions
        ]
        examples = "\n".join(one_line(task.prompt, 500) for task in self.problem.tasks[:3])
        shown = self.world, tag_block("example_tasks", examples), *archive
        reply = await self.ask(*shown, _DESIGN, _FORM)
        for review in _REVIEWS:
            revised = await self.ask(*shown, tag_block("your_design", reply), review, _FORM)
            if any("def solve" in each.body for each in find_fences(revised)):
                reply = revised  # otherwise it only says that all is well
        for repairs_left in range(self.settings.repairs, -1, -1):
            try:
                child, rollouts = await self._working(reply)
                break
            except Rejected as fault:
                if not repairs_left:
                    raise Rejected(fault.reason, one_line(fault.detail, 300)) from None
                failure = tag_block("your_design", reply), tag_block("failure", fault.detail)
                reply = await self.ask(*shown, *failure, _DEBUG, _FORM)
        idea = one_line(read_tag(reply, "idea") or "", 600)
        proposal = self.propose(self.root, child, "adas", idea)
        self.admit(proposal, scores := collect_scores(rollouts))
        note = f"{idea}\n{self._fitness([*scores.values()])}"
        self.state.versions.append(self.version(proposal, rollouts, note))

    async def _working(self, reply: str) -> tuple[Artifact, list[Rollout]]:
        child = self.with_code(self.root.artifact, {CODE: parse_code(reply, "solve")})
        rollouts = await self.trial(child, self.validation)
        if mean_score(collect_scores(rollouts)) < LEAST_ACCURACY:
            raise Rejected("no_gain", f"It got next to nothing right.\n{self.cases(rollouts[:2])}")
        return child, rollouts

    def _fitness(self, rewards: list[float]) -> str:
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
