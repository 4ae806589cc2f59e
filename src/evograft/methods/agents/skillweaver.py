"""SkillWeaver: practise on a site, distil what worked into functions, and test those."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from evograft.agents.harness import LIBRARY, Harness, parse_functions, set_exports
from evograft.agents.tool_agent import Spent
from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import Crashed, Rejected
from evograft.core.settings import real, whole
from evograft.core.text import format_count, one_line, tag_block
from evograft.methods.agents.parsing import parse_arguments
from evograft.methods.agents.routine import AgentJob, JobContext, JobResult
from evograft.methods.agents.voyager import (
    CALL,
    HOW_TO_CODE,
    LOOK,
    LibraryRoutine,
    add_function,
    format_result,
)
from evograft.methods.base import Method

_DISTIL = (
    "Those calls reached the goal. Turn them into one function that does this kind of thing from "
    "any state, with parameters for what would vary."
)
_ARGUMENTS = (
    "Choose realistic arguments, after `env`, to test this function from this state. "
    'Reply with <arguments>{"name": "value"}</arguments>.'
)
_PATCH = "The function failed its test. Mend it, and keep its name."


def practise(bench: JobContext, goal: str) -> JobResult:
    with bench.agent.episode(bench.task, bench.harness) as episode:
        answer = ""
        with suppress(Spent):
            answer = episode.act(goal)
        return JobResult(episode.trajectory(answer, scored=False), text=answer, seen=episode.seen())


def load(bench: JobContext) -> JobResult:
    """A library that cannot be imported would take the tested functions down too."""
    try:
        bench.agent.tool_runtime.host.call(bench.harness.files, (LIBRARY, "__dir__"))
    except Crashed as fault:
        return JobResult(error=str(fault))
    return JobResult()


PRACTISE, LOAD = AgentJob(practise), AgentJob(load, "library")


@dataclass(frozen=True)
class SkillWeaverSettings:
    iterations: int = whole(10)
    testing: float = real(0.5)
    offer_untested: bool = False


@dataclass
class FunctionTestRecord:
    version: int = 1
    tests: int = 0


@dataclass
class SkillWeaverState:
    done: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    functions: dict[str, FunctionTestRecord] = field(default_factory=dict)


class SkillWeaver(LibraryRoutine[SkillWeaverState]):
    jobs = LOOK, CALL, PRACTISE, LOAD

    async def begin(self) -> None:
        self.state.functions = {
            name: FunctionTestRecord(tests=1) for name in Harness(self.latest).functions
        }
        await super().begin()

    @property
    def max_turns(self) -> int:
        return int(self.settings.iterations)

    async def turn(self) -> None:
        state = self.state
        origin = self.random.choice(self.training)
        view = await self.work(LOOK, self.latest, origin)
        if state.functions and self.random.random() < self.settings.testing:
            least = min(state.functions, key=lambda name: state.functions[name].tests)
            await self._test(least, origin, view)
        else:
            await self._practise(origin, view)

    async def _practise(self, origin: int, view: JobResult) -> None:
        state = self.state
        goal = await self.next_goal(view, state.done, state.failed)
        everything = {LIBRARY: set_exports(self.latest.get(LIBRARY, ""), [*state.functions])}
        report = await self.work(PRACTISE, self.latest.apply(Diff(everything)), origin, goal=goal)
        if objection := await self.objection(goal, report):
            state.failed.append(goal)
            raise Rejected("not_reached", f"{one_line(goal)}: {one_line(objection, 200)}")
        state.done.append(goal)
        shown = tag_block("tools", view.text), tag_block("library", self.latest.get(LIBRARY, ""))
        await self._write("distil", *shown, tag_block("goal", goal), format_result(report), _DISTIL)

    async def _test(self, name: str, origin: int, view: JobResult) -> None:
        source = tag_block("function", parse_functions(self.latest[LIBRARY])[name].source)
        goals = tag_block("practised", "\n".join(self.state.done))
        given = await self.ask_for(
            parse_arguments, source, goals, tag_block("state", view.seen), _ARGUMENTS
        )
        report = await self.work(CALL, self.latest, origin, name=name, arguments=given)
        standing = self.state.functions[name]
        if not report.error:
            standing.tests += 1
            self._store(
                self.latest, "test", f"{name} has passed {format_count(standing.tests, 'test')}"
            )
            return
        tested = tag_block("arguments", str(given)), format_result(report)
        await self._write("patch", tag_block("tools", view.text), source, *tested, _PATCH)

    async def _write(self, author: str, *paragraphs: str) -> None:
        library, function = await self.ask_for(
            partial(add_function, self.latest), *paragraphs, HOW_TO_CODE
        )
        self.check(library)
        if error := (await self.work(LOAD, library)).error:
            raise Rejected("crashed", one_line(error, 300))
        functions = self.state.functions
        before, after = (parse_functions(each.get(LIBRARY, "")) for each in (self.latest, library))
        for name in after:
            if name in functions and after[name] != before[name]:
                functions[name] = FunctionTestRecord(functions[name].version + 1)
        version = functions.setdefault(function.name, FunctionTestRecord()).version
        self._store(library, author, f"{function.name}, version {version}")

    def _store(self, library: Artifact, author: str, evidence: str) -> None:
        every = self.state.functions.items()
        shown = [name for name, each in every if each.tests or self.settings.offer_untested]
        if (text := set_exports(library[LIBRARY], shown)) != self.latest.get(LIBRARY):
            self.adopt({LIBRARY: text}, author, evidence)


METHOD = Method(
    evolves="a library of functions that operate a website, or any environment",
    feedback="a judge of its own practice, and tests, with no score",
    pick_when="the same few routines of many clicks come up again and again",
    departures=(
        "Functions call the environment's tools, not Playwright, so that they can be sandboxed.",
        "It sees the accessibility tree and no screenshot, and five of your tasks.",
        "The least tested function is tested next. A test passes if nothing is raised.",
    ),
    settings=SkillWeaverSettings,
    on_agents=SkillWeaver.assembler(SkillWeaverState),
)
