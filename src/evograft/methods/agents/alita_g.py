"""Alita-G: tools from successful runs are generalised, and retrieved by similarity to the task."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from evograft.agents.harness import RETRIEVAL, RetrievalSettings
from evograft.core.errors import Rejected
from evograft.core.parsing import states_keyword
from evograft.core.serialization import dumps
from evograft.core.task import Action, Rollout
from evograft.core.text import one_line
from evograft.methods import Method, parse_arguments, real, tag_block, together, whole
from evograft.methods.agents.alita import Alita, AlitaSettings, AlitaState, GeneratedTool
from evograft.methods.agents.routine import REPLY_CHARS, ask_until_accepted

_GENERALISE = (
    "This tool helped to solve this task. Make it general: turn what belongs to this one task "
    "into parameters, and end its docstring with the kind of task that it is for. Keep inside it "
    "the rates and rules that hold for all such tasks, since the agent may not know them. Give the "
    "<arguments>{...}</arguments> with which the new tool repeats that call and its result. If it "
    "is general as it stands, reply NONE. If a tool in the box does the same, reply DUPLICATE."
)


@dataclass(frozen=True)
class AlitaGSettings(AlitaSettings):
    runs: int = whole(3)
    top: int = whole(5)
    threshold: float | None = real(None)
    embedder: str = "auto"


class AlitaG(Alita):
    def setup(self) -> None:
        super().setup()
        settings = self.settings
        self._retrieval = RetrievalSettings(settings.top, settings.threshold, settings.embedder)
        self.agent.tool_runtime.get_index(self._retrieval)  # refuses settings that cannot work

    async def learn_from(self, failure: Rollout) -> None:
        check = partial(self._require_success, failure)
        attempts = (self.make_tool(failure, check) for _ in range(self.settings.runs))
        successes, before = await together(map(self.catch_rejection, attempts)), self.latest
        for success in {each[0].name: each for each in filter(None, successes)}.values():
            if self.latest == before:  # once one is in the box, the task is solved
                await self.catch_rejection(self._generalise(failure, *success))

    async def _require_success(
        self, failure: Rollout, tool: GeneratedTool
    ) -> tuple[GeneratedTool, Rollout, Action]:
        rollout, action = await self.try_tool(tool, failure)
        if rollout.reward < self.settings.success:
            raise Rejected("tool_failed", f"The answer is not yet right.\n{self.cases([rollout])}")
        return tool, rollout, action

    async def _generalise(
        self, failure: Rollout, tool: GeneratedTool, success: Rollout, action: Action
    ) -> None:
        retrieval = {RETRIEVAL: f"{dumps(self._retrieval)}\n"}

        async def accept(reply: str) -> None:
            if "def " not in reply and states_keyword(reply, "DUPLICATE"):
                return self.remark(f"The box has a tool like {tool.name}.")
            if (general := await self.read_tool(reply, failure) or tool) == tool:
                return await self.commit_if_no_worse(tool, success, retrieval)
            harness = general.add_to(self.latest)
            result = await self.call_tool(harness, general.name, parse_arguments(reply))
            if result.error or not _same_result(result.text, action.result):
                wrong = f"It returned {one_line(result.text, 500)}, and not the call's result."
                raise Rejected("tool_failed", result.error or wrong)
            solved, _ = await self.try_tool(general, failure)
            return await self.commit_if_no_worse(general, solved, retrieval)

        await ask_until_accepted(
            self,
            tag_block("box", self.list_tools() or "none", REPLY_CHARS),
            tag_block("task", self.problem.tasks[failure.task].prompt),
            self.format_tool(tool.name, tool.add_to(self.latest)),
            tag_block("called", f"{action} -> {action.result}"),
            _GENERALISE,
            self.how_to_code(),
            accept=accept,
            repairs=self.settings.repairs,
        )


def _same_result(*texts: str) -> bool:
    """Compare two texts as JSON values where they parse, and numbers within rounding error."""

    def value(text: str) -> Any:
        try:
            found = json.loads(text)
        except (ValueError, RecursionError):
            return text.strip()
        return value(found) if isinstance(found, str) else found

    one, other = map(value, texts)
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)
    return bool(one == other)


METHOD = Method(
    fidelity="reconstruction",
    evolves="a box of general tools, of which each task is offered the nearest",
    feedback="which runs were right",
    pick_when="you have answers to check tools against, and expect too many tools for one prompt",
    departures=(
        "Each run is Alita's, with its departures, and makes at most one tool.",
        "A task that the agent gets right with the box so far makes no tool.",
        "It offers the five nearest tools, unless you set a threshold such as 0.7.",
        "A generalised tool has to repeat its original call, and be unlike those in the box.",
    ),
    settings=AlitaGSettings,
    on_agents=AlitaG.assembler(AlitaState),
)
