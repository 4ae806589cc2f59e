"""Alita: for each task, reuse a tool or make the one that is missing."""

from __future__ import annotations

from dataclasses import dataclass

from evograft.core.settings import whole
from evograft.methods.agents.toolmaking import TRY_TOOL, Toolmaking
from evograft.methods.parts import Method
from evograft.methods.routine import Stateless


@dataclass(frozen=True)
class Settings:
    repairs: int = whole(3, low=0)


class Alita(Toolmaking[Stateless]):
    jobs = (TRY_TOOL,)

    @property
    def length(self) -> int:
        return len(self.training)

    async def turn(self) -> None:
        if made := await self.equip(self.latest, self.standing.turns - 1):
            self.register(made, f"{made.name} ran, and gave the result that was specified.")


METHOD = Method(
    fidelity="reconstruction",
    evolves="tools, which are exported as an MCP server",
    feedback="errors, and one case that the manager specifies, with no score",
    pick_when="tasks need exact work, such as arithmetic or parsing, that a model gets wrong",
    departures=(
        "It searches no web and installs nothing: a tool has the packages that are installed.",
        "In the run, tools are called in the sandbox, not over MCP.",
        "It makes tools for the unsealed tasks without answering them, and none for sealed ones.",
    ),
    settings=Settings,
    on_agents=Alita.assembler(),
)
