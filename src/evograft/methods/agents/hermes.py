"""Hermes Agent's skill creation: after enough tool calls, a reviewer saves what was learned."""

from __future__ import annotations

from dataclasses import dataclass

from evograft.agents.tools.curator import Curator, counted_on
from evograft.core.records import dumps, loads
from evograft.core.settings import whole
from evograft.core.trajectory import Trajectory
from evograft.methods.agents.equipping import Bench, Equipping, Job, Report, difference
from evograft.methods.parts import Method
from evograft.operators.reflect import ROLE


def converse(bench: Bench) -> Report:
    curator = Curator(bench.harness.files)
    return Report(curator.converse(bench.agent, bench.task), files=curator.files)


def review(bench: Bench, trajectory: str, remark: str) -> Report:
    curator = Curator(bench.harness.files)
    curator.review(bench.reflector, bench.task.prompt, loads(Trajectory, trajectory), remark)
    return Report(files=curator.files)


CONVERSE, REVIEW = Job(converse, scored=True), Job(review, ROLE)


@dataclass(frozen=True)
class Settings:
    every: int = whole(10, low=0)


@dataclass
class _State:
    rounds: int = 0


class Hermes(Equipping[_State]):
    jobs = CONVERSE, REVIEW
    needs_tools = True

    async def begin(self) -> None:
        return

    @property
    def length(self) -> int:
        return len(self.training)

    async def turn(self) -> None:
        state, task = self.state, self.standing.turns - 1
        done = await self.work(CONVERSE, self.latest, task)
        assert done.trajectory and done.score
        self._keep(done, "agent")
        state.rounds = counted_on(state.rounds, done.trajectory)
        if 0 < self.settings.every <= state.rounds:
            state.rounds = 0
            remark = f"That is not right. {done.score.feedback}" if done.score.reward < 1 else ""
            inputs = {"trajectory": dumps(done.trajectory), "remark": remark}
            self._keep(await self.work(REVIEW, self.latest, task, **inputs), "reviewer")

    def _keep(self, report: Report, author: str) -> None:
        if changes := difference(self.files_of(self.latest), report.files or {}):
            self.adopt(changes, author, "Its format and size are in order. Nothing is measured.")


METHOD = Method(
    kind="memory",
    evolves="skills, which the agent and a reviewer write as it works",
    feedback="its own conversations, and corrections",
    pick_when="an agent should pick up procedures on the job, with no validation set",
    departures=(
        "In a run, the user's correction is the scorer's feedback, and the next task waits for "
        "the review. Skills age only in SkillKeeper, which has a clock.",
        "Skills are not scanned for security, as by default in the original.",
    ),
    settings=Settings,
    on_agents=Hermes.assembler(_State),
)
