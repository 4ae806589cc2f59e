"""Alita-G: tools from successful runs are generalised into a box, and retrieved by the task."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from evograft.agents.harness import RETRIEVAL, RetrievalSettings, tool_file
from evograft.core.artifact import Diff
from evograft.core.errors import Rejected
from evograft.core.parsing import find_tags
from evograft.core.serialization import dumps
from evograft.core.settings import real, whole
from evograft.core.task import Action
from evograft.core.text import tag_block
from evograft.methods.agents.alita import (
    HOW_TO_CODE,
    TRY_TOOL,
    GeneratedTool,
    ToolMakingRoutine,
    list_tools,
)
from evograft.methods.agents.parsing import parse_arguments, parse_function
from evograft.methods.agents.routine import AgentJob, JobContext, JobResult
from evograft.methods.base import Method, TaskProblem
from evograft.methods.routine import EmptyState
from evograft.operators.ask import is_empty_answer
from evograft.search.routine import together

_GENERALISE = (
    "This tool helped to solve this task. Make it general: turn its constants into parameters, "
    "take out what belongs to this one task, and end its docstring with the kind of task that it "
    "is for. Give the <arguments>{...}</arguments> with which the new tool repeats that call. "
    "If a tool in the box does the same already, reply NONE."
)


def attempt(bench: JobContext) -> JobResult:
    return JobResult(bench.agent.solved(bench.task, bench.harness))


ATTEMPT = AgentJob(attempt, scored=True)


@dataclass(frozen=True)
class AlitaGSettings:
    runs: int = whole(3)
    repairs: int = whole(3, low=0)
    success: float = real(1.0)
    top: int = whole(5)
    threshold: float | None = real(None)
    embedder: str = "auto"


def _general_in(reply: str) -> tuple[str, dict[str, Any]] | None:
    """The reply, once it is known to hold a tool, and its arguments. None if it gives NONE."""
    if not find_tags(reply, "arguments") and is_empty_answer(reply):
        return None
    parse_function(reply)
    return reply, parse_arguments(reply)


class AlitaG(ToolMakingRoutine[EmptyState]):
    jobs = TRY_TOOL, ATTEMPT

    def __init__(self, problem: TaskProblem, state: EmptyState) -> None:
        super().__init__(problem, state)
        settings = self.settings
        self._rule = RetrievalSettings(settings.top, settings.threshold, settings.embedder)
        self.agent.tool_runtime.shelf(self._rule)  # which refuses one that cannot work

    @property
    def max_turns(self) -> int:
        return len(self.training)

    async def turn(self) -> None:
        task = self.turns - 1
        runs = await together(
            self.catch_rejection(self._run(task)) for _ in range(self.settings.runs)
        )
        for made, action in {run[0].name: run for run in runs if run}.values():
            await self.catch_rejection(self._generalise(task, made, action))

    async def _run(self, task: int) -> tuple[GeneratedTool, Action] | None:
        """The tool that a run made and used, if the run was right."""
        if not (made := await self.equip(self.start.artifact, task)):
            return None
        equipped = self.start.artifact.apply(Diff({tool_file(made.name): made.code}))
        report = await self.work(ATTEMPT, equipped, task)
        assert report.trajectory and report.score
        used = [a for a in report.trajectory.actions if a.tool == made.name and not a.failed]
        if not used or report.score.reward < self.settings.success:
            raise Rejected("run_failed", f"{made.name} was not part of a right answer")
        return made, used[-1]

    async def _generalise(self, task: int, made: GeneratedTool, action: Action) -> None:
        written = await self.ask_for(
            _general_in,
            tag_block("box", list_tools(self.latest)),
            tag_block("task", self.problem.tasks[task].prompt),
            tag_block("tool", made.code),
            tag_block("call", f"{action} -> {action.result}"),
            _GENERALISE,
            HOW_TO_CODE,
        )
        if not written:
            raise Rejected("duplicate", f"the box has a tool like {made.name}")
        general = await self.proven(*written, action.result)
        evidence = f"{general.name} comes from a right answer, and repeats the call made there."
        self.register(general, evidence, **{RETRIEVAL: f"{dumps(self._rule)}\n"})


METHOD = Method(
    fidelity="reconstruction",
    evolves="a box of general tools, of which each task is offered the nearest",
    feedback="which runs were right",
    pick_when="you have answers to check tools against, and expect too many tools for one prompt",
    departures=(
        "Each run is Alita's, with its departures, and makes at most one tool.",
        "It offers the five nearest tools, unless you set a threshold such as 0.7.",
        "A generalised tool has to repeat its original call, and be unlike those in the box.",
    ),
    settings=AlitaGSettings,
    on_agents=AlitaG.assembler(),
)
