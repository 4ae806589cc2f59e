"""Hermes Agent's skill creation: after enough tool calls, a reviewer saves what was learned."""

from __future__ import annotations

from dataclasses import dataclass, field

from evograft.agents.harness import Harness
from evograft.agents.skills import SkillEditor, SkillReads, count_rounds_since_edit
from evograft.core.serialization import dumps, loads
from evograft.core.task import Trajectory
from evograft.engine.final_eval import ResultExtras
from evograft.methods import AgentRoutine, JobContext, JobResult, Method, diff_files, job, whole

_CORRECTION = "That is not right. {feedback}"


@dataclass(frozen=True)
class HermesSettings:
    every: int = whole(10, low=0)


@dataclass
class HermesState:
    rounds: int = 0  # of tool calls, since the last review or edit of a skill
    reads: SkillReads = field(default_factory=SkillReads)


@job(scored=True)
def converse(context: JobContext) -> JobResult:
    """Run an episode in which the agent may edit its skills."""
    editor = SkillEditor(context.harness.files)
    trajectory = editor.run_episode(context.agent, context.task)
    return JobResult(trajectory, text=editor.agent_tools, files=editor.files)


@job("reflector")
def review(context: JobContext, trajectory: str, remark: str, tools: str = "") -> JobResult:
    """Have the reflector read an episode and edit the skills."""
    editor = SkillEditor(context.harness.files)
    episode, briefing = loads(Trajectory, trajectory), f"{context.briefing}\n{tools}"
    editor.review(context.reflector, briefing, context.task.prompt, episode, remark)
    return JobResult(files=editor.files)


class HermesSkills(AgentRoutine[HermesState]):
    jobs = converse, review
    needs_tools = True

    @property
    def max_turns(self) -> int:
        return len(self.training)

    async def begin(self) -> None:
        """Skip the warm-up episodes, since every turn runs an episode."""

    async def turn(self) -> None:
        state, task = self.state, self.turns - 1
        episode = await self.run_job(converse, self.latest, task)
        assert episode.trajectory and episode.score
        if Harness(self.files(self.latest)).skills:
            state.reads.add(any(each.tool == "read_skill" for each in episode.trajectory.actions))
        self._commit_skills(episode, "agent")
        state.rounds = count_rounds_since_edit(state.rounds, episode.trajectory)
        if 0 < self.settings.every <= state.rounds:
            state.rounds, score = 0, episode.score
            remark = _CORRECTION.format(feedback=score.feedback) if score.reward < 1 else ""
            inputs = {
                "trajectory": dumps(episode.trajectory),
                "remark": remark,
                "tools": episode.text,
            }
            self._commit_skills(await self.run_job(review, self.latest, task, **inputs), "reviewer")

    def result_extras(self) -> ResultExtras:
        return ResultExtras(notes=self.state.reads.notes())

    def _commit_skills(self, result: JobResult, author: str) -> None:
        if changes := diff_files(self.files(self.latest), result.files or {}):
            evidence = "Its format and size are in order. Nothing is measured."
            self.commit_files(changes, author, evidence)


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
