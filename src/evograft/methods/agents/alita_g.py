"""Alita-G: tools from successful runs are generalised, and retrieved by similarity to the task."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from evograft.agents.harness import RETRIEVAL, RetrievalSettings, tool_file
from evograft.core.artifact import Diff
from evograft.core.errors import Rejected
from evograft.core.parsing import find_tags
from evograft.core.serialization import dumps
from evograft.core.task import Action
from evograft.methods import (
    AgentRoutine,
    Method,
    parse_arguments,
    parse_function,
    real,
    tag_block,
    together,
    whole,
)
from evograft.methods.agents.alita import (
    HOW_TO_CODE,
    GeneratedTool,
    commit_tool,
    list_tools,
    make_tool,
    verify_tool,
)
from evograft.operators.ask import is_empty_answer

_GENERALISE = (
    "This tool helped to solve this task. Make it general: turn its constants into parameters, "
    "take out what belongs to this one task, and end its docstring with the kind of task that it "
    "is for. Give the <arguments>{...}</arguments> with which the new tool repeats that call. "
    "If a tool in the box does the same already, reply NONE."
)


@dataclass(frozen=True)
class AlitaGSettings:
    runs: int = whole(3)
    repairs: int = whole(3, low=0)
    success: float = real(1.0)
    top: int = whole(5)
    threshold: float | None = real(None)
    embedder: str = "auto"


class AlitaG(AgentRoutine[Any]):
    def setup(self) -> None:
        settings = self.settings
        self._retrieval = RetrievalSettings(settings.top, settings.threshold, settings.embedder)
        self.agent.tool_runtime.get_index(self._retrieval)  # refuses settings that cannot work

    @property
    def max_turns(self) -> int:
        return len(self.training)

    async def turn(self) -> None:
        task = self.turns - 1
        attempts = (self._solve_with_new_tool(task) for _ in range(self.settings.runs))
        successes = filter(None, await together(map(self.catch_rejection, attempts)))
        for tool, action in {tool.name: (tool, action) for tool, action in successes}.values():
            await self.catch_rejection(self._generalise(task, tool, action))

    async def _solve_with_new_tool(self, task: int) -> tuple[GeneratedTool, Action] | None:
        """Return the new tool and its last call, if it was part of a right answer."""
        if not (tool := await make_tool(self, self.start.artifact, task)):
            return None
        harness = self.start.artifact.apply(Diff({tool_file(tool.name): tool.code}))
        result = await self.solve(harness, task)
        assert result.trajectory and result.score
        calls = [a for a in result.trajectory.actions if a.tool == tool.name and not a.failed]
        if not calls or result.score.reward < self.settings.success:
            raise Rejected("run_failed", f"{tool.name} was not part of a right answer")
        return tool, calls[-1]

    async def _generalise(self, task: int, tool: GeneratedTool, action: Action) -> None:
        written = await self.ask_for(
            _parse_general_tool,
            tag_block("box", list_tools(self.latest)),
            tag_block("task", self.problem.tasks[task].prompt),
            tag_block("tool", tool.code),
            tag_block("call", f"{action} -> {action.result}"),
            _GENERALISE,
            HOW_TO_CODE,
        )
        if not written:
            raise Rejected("duplicate", f"the box has a tool like {tool.name}")
        general = await verify_tool(self, *written, action.result)
        evidence = f"{general.name} comes from a right answer, and repeats the call made there."
        commit_tool(self, general, evidence, **{RETRIEVAL: f"{dumps(self._retrieval)}\n"})


def _parse_general_tool(reply: str) -> tuple[str, dict[str, Any]] | None:
    """Check that a reply holds a tool, and return it with its arguments, or None for NONE."""
    if not find_tags(reply, "arguments") and is_empty_answer(reply):
        return None
    parse_function(reply)
    return reply, parse_arguments(reply)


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
