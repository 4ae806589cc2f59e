"""Absolute Zero: one model sets puzzles about programs and solves them, and Python judges."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evograft.agents.tools.workshop import Workshop
from evograft.core.artifact import WEIGHTS, Artifact
from evograft.core.errors import Crashed, Rejected
from evograft.core.protocols import Context, Operator
from evograft.core.settings import real
from evograft.core.steps import Outcome, Step
from evograft.core.text import counted
from evograft.methods.parts import Method
from evograft.methods.seeds import seed
from evograft.methods.weights import puzzles
from evograft.methods.weights.grpo import PolicyCourse, PolicySettings, Reinforcing
from evograft.methods.weights.pupil import Attempt
from evograft.methods.weights.puzzles import INDUCTION, KINDS, Puzzle
from evograft.search.turns import together
from evograft.training.updates import asking

EXECUTE = "execute"
SHOWN, BUFFER = 6, 1_000


@dataclass(frozen=True)
class Settings(PolicySettings):
    kl: float = real(0.0, high=100)


@dataclass
class _State(PolicyCourse):
    buffers: dict[str, list[Puzzle]] = field(
        default_factory=lambda: {kind: [puzzles.first(kind)] for kind in KINDS}
    )


class AbsoluteZero(Reinforcing[_State]):
    gold = "chooses"

    def operators(self) -> dict[str, Operator]:
        return super().operators() | {EXECUTE: self._in_the_sandbox}

    @property
    def appetite(self) -> int:
        return int(len(KINDS) * self.settings.batch * (1 + self.settings.group))

    async def learn(self) -> None:
        """Each kind and role is a group of its own, six in all."""
        groups = []
        for rounds in await together(map(self._play, KINDS)):
            groups.append([proposal for proposal, _ in rounds])
            groups.append([solution for _, solutions in rounds for solution in solutions])
        held = sum(map(len, self.state.buffers.values())) - len(KINDS)
        self.remark(f"The buffers hold {counted(held, 'puzzle')} of the model's own.")
        await self.reinforce_groups(groups)

    async def _play(self, kind: str) -> list[tuple[Attempt, list[Attempt]]]:
        rounds = [self.trying(self._round(kind)) for _ in range(self.settings.batch)]
        return [*filter(None, await together(rounds))]

    async def _round(self, kind: str) -> tuple[Attempt, list[Attempt]]:
        buffers, random = self.state.buffers, self.random
        pool = [*buffers[KINDS[0]], *buffers[KINDS[1]]] if kind == INDUCTION else buffers[kind]
        known = random.sample(pool, min(SHOWN, len(pool)))
        if not (said := await self._say(puzzles.invitation(kind, known), 1)):
            raise Rejected("lost", "the proposer gave no answer")
        if puzzle := await puzzles.posed(kind, said[0].output, known, self._execute):
            if puzzle not in buffers[kind]:
                buffers[kind] = [*buffers[kind][1 - BUFFER :], puzzle]
            solutions = await self._solutions(puzzle, self.settings.group)
            reward = puzzles.proposer_reward([each.reward for each in solutions])
        else:  # the solver still has an old one to learn from
            solutions = await self._solutions(random.choice(buffers[kind]), 1)
            reward = puzzles.MALFORMED
        return replace(said[0], reward=reward), solutions

    async def _solutions(self, puzzle: Puzzle, count: int) -> list[Attempt]:
        samples = await self._say(puzzle.question, count)
        replies = [*dict.fromkeys(each.output for each in samples)]
        found = await together(puzzles.solver_reward(puzzle, r, self._execute) for r in replies)
        return [replace(each, reward=found[replies.index(each.output)]) for each in samples]

    async def _say(self, prompt: str, count: int) -> list[Attempt]:
        return await self.replies(asking(prompt), count, self.head.artifact.get(WEIGHTS))

    async def _execute(self, program: str, inputs: Sequence[str]) -> list[str] | None:
        step = Step(EXECUTE, Artifact({}), inputs={"program": program, "inputs": inputs})
        found = json.loads((await self.do(step)).notes[EXECUTE])
        is_whole = isinstance(found, list) and [*map(type, found)] == [str] * len(inputs)
        return found if is_whole else None

    async def _in_the_sandbox(self, step: Step, context: Context) -> Outcome:
        assert self.problem.agent
        workshop = self.problem.agent.workshop
        return Outcome(notes={EXECUTE: await context.work(EXECUTE, _run, workshop, step.inputs)})


def _run(workshop: Workshop, inputs: Mapping[str, Any]) -> str:
    files = {"executor.py": seed("executor.py")}
    try:
        text = json.dumps(workshop.host.call(files, ("executor.py", "outputs"), (), inputs).value)
    except Crashed:
        return "null"
    return text if len(text) <= 2 * puzzles.MOST_INPUTS * puzzles.LONGEST else "null"


METHOD = Method(
    kind="learner",
    evolves="a LoRA adapter that both sets and solves puzzles about programs",
    feedback="what the programs return in the sandbox, with no data at all",
    pick_when="you want better reasoning about code, and have a coding model of several billions",
    departures=(
        "The solver learns from the attempts that measure each new puzzle, at no more cost.",
        "Your tasks only choose among its versions and score the result.",
        "A program may import only a few modules of the standard library.",
    ),
    settings=Settings,
    trains="always",
    needs_tasks=False,
    needs_gold=False,
    on_agents=AbsoluteZero.assembler(_State),
)
