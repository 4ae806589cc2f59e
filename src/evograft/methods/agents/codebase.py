"""What the methods for an agent's own code share: its versions, trials and self-editing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from evograft.agents.harness import CODE, parse_functions, parse_statements
from evograft.core.artifact import Artifact, Diff
from evograft.core.chat import Tool, format_tool_result
from evograft.core.errors import Crashed, InputError, Rejected
from evograft.core.task import Rollout
from evograft.core.text import one_line, truncate
from evograft.methods.agents.parsing import ReplyNormalizer
from evograft.methods.agents.routine import (
    AgentJob,
    AgentRoutine,
    JobContext,
    JobResult,
    diff_files,
)
from evograft.methods.base import TaskProblem
from evograft.methods.routine import MIN_VALIDATION, Proposal, StateT, collect_scores, mean_score
from evograft.methods.seeds import seed
from evograft.operators.ask import REFLECTOR_ROLE
from evograft.operators.leakage import reject_copied_answers
from evograft.sandbox.guest import WORLD

IMPROVER = "improve.py"
FIRST_TRIALS, SHOWN_FAILURES, FAILURE_CHARS = 2, 3, 8_000
DEPARTURES = (
    "With a small budget it validates on fewer tasks.",
    "Code that writes down a validation task with its answer is refused.",
)
_WORLD = """\
The agent is `solve(task, world)` in agent.py, which returns the answer to a task as text. It runs \
in a sandbox, and may make {steps} model calls for one task.
- world.ask(prompt, temperature=None): the model's reply.
- world.act(prompt): the model's answer, by world.instructions, after it has used any tools.
- world.tools lists the tools, and world.call(name, **arguments) calls one."""


def improve(bench: JobContext, request: str, evaluates: bool = False) -> JobResult:
    """The version's own `improve` edits a copy of its files. `text` is what it returned."""
    tool = Tool("evaluate", "", {}, lambda _: "Its result comes at the end of this step.")
    files, host = bench.harness.files, bench.agent.tool_runtime.host
    with bench.agent.episode(bench.task, bench.harness, model=bench.reflector) as episode:
        offer = episode.offer({tool.name: tool} if evaluates else {})
        ask = ReplyNormalizer(offer.services["ask"], files)
        offer = replace(offer, services={**offer.services, "ask": ask})
        try:
            value, _, code = host.call(
                files, (IMPROVER, "improve"), (request, WORLD), {}, offer, True
            )
        except Crashed as fault:
            return JobResult(error=str(fault))
        if ask.fault:
            return JobResult(text=format_tool_result(value), unreadable=ask.fault.detail)
        rest = {name: text for name, text in files.items() if not name.endswith(".py")}
        return JobResult(
            episode.trajectory("", False), text=format_tool_result(value), files=rest | code
        )


IMPROVE = AgentJob(improve, REFLECTOR_ROLE)


@dataclass
class AgentVersion:
    """`failures` shows a few of them. One that `is_broken` has no more children."""

    proposal: Proposal
    scores: dict[int, float]
    failures: str = ""
    note: str = ""
    children: int = 0
    is_broken: bool = False

    @property
    def score(self) -> float:
        return mean_score(self.scores)

    @property
    def artifact(self) -> Artifact:
        return self.proposal.artifact


@dataclass
class VersionArchive:
    versions: list[AgentVersion] = field(default_factory=list)


class CodeRoutine(AgentRoutine[StateT]):
    """`seeds` gives, for each file that the start may lack, the seed that stands in for it.

    It validates on `most_validation` tasks, or as many as the budget can run `trials` times.
    """

    most_validation: ClassVar[int]
    trials: ClassVar[int] = 20
    seeds: ClassVar[Mapping[str, str]] = {CODE: CODE}

    def __init__(self, problem: TaskProblem, state: StateT) -> None:
        super().__init__(problem, state)
        given = self.files_of(self.start.artifact)
        if CODE in given and CODE not in self.start.artifact:
            raise InputError(f"{problem.method} edits {CODE}, so it cannot be frozen.")
        added = {file: seed(name) for file, name in self.seeds.items() if file not in given}
        self.root = Proposal(self.start.artifact.apply(Diff(added)))
        self.world = _WORLD.format(steps=self.agent.max_steps)
        self.baseline_artifact = self.root.artifact

    async def measured_root(self) -> AgentVersion:
        """The seeds change nothing in what the start does, so the start stays the result."""
        count = self.most_validation
        if self.steps_left is not None:
            count = min(count, max(MIN_VALIDATION, self.steps_left // self.trials))
        self.status.validation = min(self.settings.validation or count, len(self.problem.tasks))
        version = self.version(self.root, await self.run(self.root.artifact, self.validation))
        self.status.score = version.score
        return version

    async def trial(self, artifact: Artifact, tasks: Sequence[int]) -> list[Rollout]:
        """Code that crashes or hangs on its first tasks is not paid for on the rest."""
        first = await self.run(artifact, tasks[:FIRST_TRIALS])
        if first and all(each.status == "failed" for each in first):
            raise Rejected("crashed", first[0].error)
        return [*first, *await self.run(artifact, tasks[FIRST_TRIALS:])]

    async def archived(self, proposal: Proposal, note: str) -> AgentVersion:
        """For a method that records every result. A crash scores 0."""
        try:
            rollouts = await self.trial(proposal.artifact, self.validation)
        except Rejected as fault:
            self.reject(proposal, one_line(fault.detail, 300), fault.reason)
            return AgentVersion(proposal, dict.fromkeys(self.validation, 0.0), fault.detail, note)
        self.admit(proposal, collect_scores(rollouts))
        return self.version(proposal, rollouts, note)

    def version(
        self, proposal: Proposal, rollouts: Sequence[Rollout], note: str = ""
    ) -> AgentVersion:
        failed = [each for each in rollouts if each.reward < 1]
        shown = self.cases(self.random.sample(failed, min(SHOWN_FAILURES, len(failed))))
        return AgentVersion(
            proposal, collect_scores(rollouts), truncate(shown, FAILURE_CHARS), note
        )

    def with_code(self, parent: Artifact, changes: Mapping[str, str | None]) -> Artifact:
        for text in filter(None, changes.values()):
            parse_statements(text)
        self.check(child := parent.apply(Diff(changes)))
        if "solve" not in parse_functions(child.get(CODE, "")):
            raise Rejected("unreadable", f"{CODE} has to define solve(task, world)")
        tasks = self.problem.tasks
        reject_copied_answers(parent, Diff(child), tasks[: len(self.validation)], tasks)
        return child

    def edits_in(self, report: JobResult, parent: Artifact) -> dict[str, str | None]:
        return diff_files(self.files_of(parent), report.files) if report.files else {}


class SelfEditingRoutine(CodeRoutine[VersionArchive]):
    jobs = (IMPROVE,)
    seeds: ClassVar[Mapping[str, str]] = {CODE: CODE, IMPROVER: IMPROVER}

    async def begin(self) -> None:
        self.state.versions.append(await self.measured_root())

    async def self_edited(self, parent: AgentVersion, request: str) -> Artifact:
        """The parent's own code makes the change."""
        report = await self.work(IMPROVE, parent.artifact, request=f"{self.world}\n\n{request}")
        if report.error:
            parent.is_broken = parent.proposal.number > 0
            raise Rejected("crashed", f"{IMPROVER}: {one_line(report.error, 300)}")
        if report.unreadable:
            raise Rejected("unreadable", report.unreadable)
        if not (changes := self.edits_in(report, parent.artifact)):
            raise Rejected("no_change", "it changed no Python file")
        return self.with_code(parent.artifact, changes)
