"""Voyager: a curriculum sets goals, and a program that is mended until it reaches one is kept."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from evograft.agents.tools.harness import LIBRARY, RETRIEVAL, Harness, Retrieval
from evograft.agents.tools.modules import offering
from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import Rejected
from evograft.core.records import dumps
from evograft.core.settings import whole
from evograft.core.text import block, one_line
from evograft.methods.agents.equipping import Bench, Job, Report
from evograft.methods.agents.library import (
    CALL,
    HOW_TO_CODE,
    LOOK,
    Practising,
    happened,
    with_function,
)
from evograft.methods.parts import Method

LONGEST_LIFE = 500  # calls, after which the world starts again, since every job replays them
_WRITE = (
    "Write a function that reaches the goal from this state. It will be used again in other "
    "states, so it should get what it needs. Every parameter after `env` needs a default."
)


def recall(bench: Bench, goal: str) -> Report:
    found = bench.agent.workshop.recall(bench.harness, goal)
    return Report(text="\n\n".join(each.source for each in found))


RECALL = Job(recall, "library")


@dataclass(frozen=True)
class Settings:
    iterations: int = whole(160)
    attempts: int = whole(4)
    top: int = whole(5)
    embedder: str = "auto"


@dataclass
class _State:
    done: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    versions: dict[str, int] = field(default_factory=dict)
    origin: int = 0  # the task whose start the world began in
    life: list[Any] = field(default_factory=list)  # the calls since


class Voyager(Practising[_State]):
    jobs = LOOK, CALL, RECALL

    @property
    def length(self) -> int:
        return int(self.settings.iterations)

    async def turn(self) -> None:
        state, settings = self.state, self.settings
        view = await self.work(LOOK, self.latest, state.origin, after=state.life)
        goal = await self.next_goal(view, state.done, state.failed)
        rule = dumps(Retrieval(settings.top, None, settings.embedder))
        known = self.latest.apply(Diff({RETRIEVAL: f"{rule}\n"}))
        skills = (await self.work(RECALL, known, goal=goal)).text
        shown = block("tools", view.text), block("library", skills), block("state", view.seen)
        last = ""
        for _ in range(settings.attempts):
            reply = await self.ask(*shown, block("goal", goal), last, _WRITE, HOW_TO_CODE)
            try:
                return await self._try(known, goal, reply)
            except Rejected as fault:
                last = f"{block('last_attempt', reply)}\n{fault.detail}"
        state.failed.append(goal)
        raise Rejected("not_reached", f"{settings.attempts} attempts at: {one_line(goal)}")

    async def _try(self, known: Artifact, goal: str, reply: str) -> None:
        state, (library, function) = self.state, with_function(known, reply)
        inputs = {"name": function.name, "arguments": {}, "after": state.life}
        report = await self.work(CALL, library, state.origin, **inputs)
        if objection := report.error or await self.objection(goal, report):
            critique = "" if report.error else block("critique", objection)
            raise Rejected("not_reached", f"{happened(report)}\n{critique}")
        version = state.versions[function.name] = state.versions.get(function.name, 0) + 1
        names = [*dict.fromkeys([*Harness(known).functions, function.name])]
        changes = {LIBRARY: offering(library[LIBRARY], names), RETRIEVAL: known[RETRIEVAL]}
        self.adopt(changes, "voyager", f"{function.name}, version {version}, reached: {goal}")
        state.done.append(goal)
        state.failed = [each for each in state.failed if each != goal]
        assert report.trajectory
        moves = [{**vars(each), "result": ""} for each in report.trajectory.actions]
        state.life = [*state.life, *moves]
        if report.over or len(state.life) > LONGEST_LIFE:
            state.origin, state.life = self.random.choice(self.training), []


METHOD = Method(
    evolves="a library of functions that act in an environment",
    feedback="errors, what the environment says, and a critic, with no score",
    pick_when="long tasks are built from shorter ones, and the world can be explored freely",
    departures=(
        "The functions are Python, and their docstrings are what is embedded.",
        "The curriculum sees five of your tasks, and asks itself no questions about the world.",
        "A failed attempt is undone, and the world starts again after 500 calls or at its end.",
        "Code that raises an error is not shown to the critic.",
    ),
    settings=Settings,
    on_agents=Voyager.assembler(_State),
)
