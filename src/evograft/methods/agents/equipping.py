"""What a method for agents is written on: a routine that can also set work in an episode."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from evograft.agents.tools.agent import ToolAgent
from evograft.agents.tools.harness import Harness
from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import InputError
from evograft.core.protocols import Context, Operator
from evograft.core.records import dumps, loads
from evograft.core.secrets import redact
from evograft.core.steps import Outcome, Step
from evograft.core.task import Rollout, Score, Task
from evograft.core.trajectory import Answer, Trajectory
from evograft.methods.parts import Problem
from evograft.methods.routine import Proposal, Routine, State
from evograft.models import Model
from evograft.operators.reflect import ROLE

PACING_TASKS = 3
_REPORT = "report"


@dataclass(frozen=True)
class Report:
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
class Bench:
    """What a job works with."""

    agent: ToolAgent
    reflector: Any
    harness: Harness
    task: Task


@dataclass(frozen=True)
class Job:
    """Work outside the search: `do(bench, **inputs)` on a thread, behind the run's meter."""

    do: Callable[..., Report]
    role: str = "run"  # whose model it calls
    scored: bool = False


@dataclass(frozen=True)
class _Working:
    job: Job
    agent: ToolAgent
    problem: Problem

    async def __call__(self, step: Step, context: Context) -> Outcome:
        (case,), harness = step.tasks, Harness(self.problem.strategy.render(step.artifact))
        bench = Bench(self.agent, self.problem.model, harness, context.tasks[case])
        report = await context.work(self.job.role, partial(self.job.do, bench, **step.inputs))
        rollouts: tuple[Rollout, ...] = ()
        if self.job.scored:
            score = await context.score(bench.task, Answer.of(report.trajectory))
            report, rollouts = replace(report, score=score), (Rollout(case, "ok", score=score),)
        return Outcome(rollouts, notes={_REPORT: redact(dumps(report))})


class Equipping(Routine[State]):
    """`jobs` are those that its turns may `work` on."""

    jobs: ClassVar[Sequence[Job]] = ()
    needs_tools: ClassVar[bool] = False

    def __init__(self, problem: Problem, state: State) -> None:
        super().__init__(problem, state)
        assert problem.agent
        self.agent = problem.agent
        if self.needs_tools and not self.agent.has_tools:
            raise InputError(
                f"{problem.method} learns from the use of tools. Give it an environment: --env, "
                "or agent=ToolAgent(model, environment)."
            )
        if any(job.role == ROLE for job in self.jobs) and not isinstance(problem.model, Model):
            raise InputError(
                f"{problem.method} needs a model as its reflector, such as "
                "openai_compatible(...), not a plain function."
            )

    def operators(self) -> dict[str, Operator]:
        return {job.do.__name__: _Working(job, self.agent, self.problem) for job in self.jobs}

    async def begin(self) -> None:
        """The final measurement is budgeted by what episodes have cost so far."""
        await self.run(self.start.artifact, self.training[:PACING_TASKS])

    async def work(self, job: Job, artifact: Artifact, task: int = 0, **inputs: Any) -> Report:
        outcome = await self.do(Step(job.do.__name__, artifact, (task,), inputs=inputs))
        return loads(Report, outcome.notes[_REPORT])

    @property
    def latest(self) -> Artifact:
        return self.standing.best

    def files_of(self, artifact: Artifact) -> dict[str, str]:
        """With those that are frozen."""
        return Harness(self.problem.strategy.render(artifact)).files

    def adopt(self, changes: Mapping[str, str | None], author: str, evidence: str) -> None:
        """For a method with no gate: it goes straight into the result."""
        self.check(child := self.latest.apply(Diff(changes)))
        about = f"Change {', '.join(difference(self.latest, child)) or 'nothing'}"
        self.commit(self.propose(Proposal(self.latest), child, author, about), evidence)


def difference(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    return {f: after.get(f) for f in sorted({*before, *after}) if before.get(f) != after.get(f)}
