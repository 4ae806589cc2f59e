"""Defines `AgentRoutine`, the base class of methods that improve an agent's harness."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from evograft.agents.harness import Harness
from evograft.agents.tool_agent import ToolAgent
from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import InputError
from evograft.core.protocols import Operator, OperatorContext
from evograft.core.secrets import redact
from evograft.core.serialization import dumps, loads
from evograft.core.steps import Step, StepOutcome
from evograft.core.task import Output, Rollout, Score, Task, Trajectory
from evograft.methods.base import TaskProblem
from evograft.methods.routine import Proposal, Routine, StateT
from evograft.models import Model
from evograft.operators.ask import REFLECTOR_ROLE

PACING_TASKS = 3
_REPORT = "report"


@dataclass(frozen=True)
class JobResult:
    """What came of a job. `error` is the fault of model-written code."""

    trajectory: Trajectory | None = None
    score: Score | None = None
    text: str = ""
    seen: str = ""  # of the environment, at the end
    over: bool = False
    error: str = ""
    files: Mapping[str, str] | None = None
    unreadable: str = ""  # why the model's reply could not be read


@dataclass(frozen=True)
class JobContext:
    """What a job works with."""

    agent: ToolAgent
    reflector: Any
    harness: Harness
    task: Task


@dataclass(frozen=True)
class AgentJob:
    """Work outside the search: `do(bench, **inputs)` on a thread, behind the run's meter."""

    do: Callable[..., JobResult]
    role: str = "run"  # whose model it calls
    scored: bool = False


@dataclass(frozen=True)
class _JobOperator:
    job: AgentJob
    agent: ToolAgent
    problem: TaskProblem

    async def __call__(self, step: Step, context: OperatorContext) -> StepOutcome:
        (case,), harness = step.tasks, Harness(self.problem.strategy.render(step.artifact))
        bench = JobContext(self.agent, self.problem.model, harness, context.tasks[case])
        report = await context.work(self.job.role, partial(self.job.do, bench, **step.inputs))
        rollouts: tuple[Rollout, ...] = ()
        if self.job.scored:
            score = await context.score(bench.task, Output.of(report.trajectory))
            report, rollouts = replace(report, score=score), (Rollout(case, "ok", score=score),)
        return StepOutcome(rollouts, notes={_REPORT: redact(dumps(report))})


class AgentRoutine(Routine[StateT]):
    """`jobs` are those that its turns may `work` on."""

    jobs: ClassVar[Sequence[AgentJob]] = ()
    needs_tools: ClassVar[bool] = False

    def __init__(self, problem: TaskProblem, state: StateT) -> None:
        super().__init__(problem, state)
        assert problem.agent
        self.agent = problem.agent
        if self.needs_tools and not self.agent.has_tools:
            raise InputError(
                f"{problem.method} learns from the use of tools. Give it an environment: --env, "
                "or agent=ToolAgent(model, environment)."
            )
        if any(job.role == REFLECTOR_ROLE for job in self.jobs) and not isinstance(
            problem.model, Model
        ):
            raise InputError(
                f"{problem.method} needs a model as its reflector, such as "
                "openai_compatible(...), not a plain function."
            )

    def operators(self) -> dict[str, Operator]:
        return {job.do.__name__: _JobOperator(job, self.agent, self.problem) for job in self.jobs}

    async def begin(self) -> None:
        """The final measurement is budgeted by what episodes have cost so far."""
        await self.run(self.start.artifact, self.training[:PACING_TASKS])

    async def work(
        self, job: AgentJob, artifact: Artifact, task: int = 0, **inputs: Any
    ) -> JobResult:
        outcome = await self.run_step(Step(job.do.__name__, artifact, (task,), inputs=inputs))
        return loads(JobResult, outcome.notes[_REPORT])

    def files_of(self, artifact: Artifact) -> dict[str, str]:
        """With those that are frozen."""
        return Harness(self.problem.strategy.render(artifact)).files

    def adopt(self, changes: Mapping[str, str | None], author: str, evidence: str) -> None:
        """For a method with no gate: it goes straight into the result."""
        self.check(child := self.latest.apply(Diff(changes)))
        about = f"Change {', '.join(diff_files(self.latest, child)) or 'nothing'}"
        self.commit(self.propose(Proposal(self.latest), child, author, about), evidence)


def diff_files(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    return {f: after.get(f) for f in sorted({*before, *after}) if before.get(f) != after.get(f)}
