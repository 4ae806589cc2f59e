"""Hermes Agent's skill creation: after enough tool calls, a reviewer saves what was learned."""

from __future__ import annotations

from dataclasses import dataclass

from evograft.agents.skills import SkillEditor, count_rounds_since_edit
from evograft.core.serialization import dumps, loads
from evograft.core.settings import whole
from evograft.core.task import Trajectory
from evograft.methods.agents.routine import (
    AgentJob,
    AgentRoutine,
    JobContext,
    JobResult,
    diff_files,
)
from evograft.methods.base import Method
from evograft.operators.ask import REFLECTOR_ROLE


def converse(bench: JobContext) -> JobResult:
    curator = SkillEditor(bench.harness.files)
    return JobResult(curator.run_episode(bench.agent, bench.task), files=curator.files)


def review(bench: JobContext, trajectory: str, remark: str) -> JobResult:
    curator = SkillEditor(bench.harness.files)
    curator.review(bench.reflector, bench.task.prompt, loads(Trajectory, trajectory), remark)
    return JobResult(files=curator.files)


CONVERSE, REVIEW = AgentJob(converse, scored=True), AgentJob(review, REFLECTOR_ROLE)


@dataclass(frozen=True)
class HermesSettings:
    every: int = whole(10, low=0)


@dataclass
class HermesState:
    rounds: int = 0


class HermesSkills(AgentRoutine[HermesState]):
    jobs = CONVERSE, REVIEW
    needs_tools = True

    async def begin(self) -> None:
        return

    @property
    def max_turns(self) -> int:
        return len(self.training)

    async def turn(self) -> None:
        state, task = self.state, self.turns - 1
        done = await self.work(CONVERSE, self.latest, task)
        assert done.trajectory and done.score
        self._keep(done, "agent")
        state.rounds = count_rounds_since_edit(state.rounds, done.trajectory)
        if 0 < self.settings.every <= state.rounds:
            state.rounds = 0
            remark = f"That is not right. {done.score.feedback}" if done.score.reward < 1 else ""
            inputs = {"trajectory": dumps(done.trajectory), "remark": remark}
            self._keep(await self.work(REVIEW, self.latest, task, **inputs), "reviewer")

    def _keep(self, report: JobResult, author: str) -> None:
        if changes := diff_files(self.files_of(self.latest), report.files or {}):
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
    settings=HermesSettings,
    on_agents=HermesSkills.assembler(HermesState),
)
