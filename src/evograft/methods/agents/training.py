"""What a method for agents is written on: a routine that can also set work in an episode."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from evograft.agents.tools.agent import ToolAgent
from evograft.agents.tools.calls import from_json
from evograft.agents.tools.harness import Harness
from evograft.agents.tools.modules import Function, functions_in, parsed, without_uses
from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import InputError, Rejected
from evograft.core.protocols import Context
from evograft.core.records import dumps, loads
from evograft.core.secrets import redact
from evograft.core.steps import Outcome, Step
from evograft.core.task import Rollout, Score, Task
from evograft.core.trajectory import Answer, Trajectory
from evograft.methods.parts import Parts, Problem
from evograft.methods.routine import Proposal, Routine, State
from evograft.models import Model
from evograft.operators.edits import LONGEST_REPLY, tagged
from evograft.operators.reflect import ROLE

PACING_TASKS = 3
_REPORT = "report"
_FENCED = re.compile(r"^(`{3,})([^`\n]*)\n(.*?)^\1[ \t]*$", re.DOTALL | re.MULTILINE)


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


class Training(Routine[State]):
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

    @classmethod
    def assembler(cls: type[Self], state: Callable[[], State]) -> Callable[[Problem], Parts]:
        def assemble(problem: Problem) -> Parts:
            routine = cls(problem, state())
            return routine.parts(
                {job.do.__name__: _Working(job, routine.agent, problem) for job in cls.jobs}
            )

        return assemble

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


def code_in(reply: str) -> str:
    """The last fenced block that defines a function. Raises `Rejected` if it does not parse."""
    blocks = (str(each[3]) for each in _FENCED.finditer(reply[:LONGEST_REPLY]))
    if not (found := [code for code in blocks if re.search(r"(?m)^def ", code)]):
        raise Rejected("unreadable", "the reply holds no ```python block with a function")
    parsed(found[-1])
    return found[-1]


def function_in(reply: str) -> tuple[Function, str]:
    """The last function of a reply, and its code without any example of its use."""
    *_, function = None, *functions_in(code := code_in(reply)).values()
    if not function or not function.about:
        raise Rejected("unreadable", "the last function needs a docstring")
    return function, without_uses(code, function.name)


def arguments_in(reply: str) -> dict[str, Any]:
    if (given := from_json("", tagged(reply, "arguments") or "unreadable")).fault:
        raise Rejected("unreadable", "the reply holds no <arguments> in JSON")
    return given.arguments


def seed(name: str, beside: str = __file__) -> str:
    """A file that a method's result starts from."""
    return (Path(beside).with_name("seeds") / name).read_text("utf-8")


def difference(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    return {f: after.get(f) for f in sorted({*before, *after}) if before.get(f) != after.get(f)}
