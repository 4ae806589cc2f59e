"""SkillWeaver: practise on a site, distil what worked into functions, and test those."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

from evograft.agents.harness import LIBRARY, Harness, parse_functions, set_exports
from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import Crashed, Rejected
from evograft.core.task import Action
from evograft.core.text import format_count, one_line
from evograft.methods import (
    AgentRoutine,
    JobContext,
    JobResult,
    Method,
    job,
    parse_arguments,
    real,
    tag_block,
    whole,
)
from evograft.methods.agents.voyager import (
    HOW_TO_CODE,
    add_function,
    ask_critic,
    choose_goal,
    format_result,
    show_code,
)

_DISTIL = (
    "Those calls reached the goal. Turn them into one function that does this kind of thing from "
    "any state, with parameters for what would vary."
)
_ARGUMENTS = (
    "Choose realistic arguments, after `env`, to test this function from this state. The "
    "environment has been reset, and set up for that task. The test should make the function do "
    'its work. Reply with <arguments>{"name": "value"}</arguments>.'
)
_TEST_GOAL = (
    "The call {call} does the work that this documentation describes. Cases that the call does "
    "not meet, such as errors, need not be shown.\n{about}"
)
_PATCH = "The function failed its test. Mend it, and keep its name."


@dataclass(frozen=True)
class SkillWeaverSettings:
    iterations: int = whole(10)
    testing: float = real(0.5)
    offer_untested: bool = False


@dataclass
class FunctionTestRecord:
    version: int = 1
    tests: int = 0  # that this version has passed


@dataclass
class SkillWeaverState:
    done: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    functions: dict[str, FunctionTestRecord] = field(default_factory=dict)
    turns: int = 0


@job("library")
def load(context: JobContext) -> JobResult:
    """Import the library, since one that cannot be imported breaks the tested functions too."""
    try:
        context.agent.tool_runtime.host.call(context.harness.files, (LIBRARY, "__dir__"))
    except Crashed as error:
        return JobResult(error=str(error))
    return JobResult()


class SkillWeaver(AgentRoutine[SkillWeaverState]):
    jobs = (load,)
    needs_tools = True

    @property
    def max_turns(self) -> int:
        return int(self.settings.iterations)

    async def begin(self) -> None:
        """Count the start's functions as tested."""
        names = Harness(self.latest).functions
        self.state.functions = {name: FunctionTestRecord(tests=1) for name in names}
        await super().begin()

    async def turn(self) -> None:
        functions = self.state.functions
        task = self.random.choice(self.training)
        view = await self.observe(self.latest, task)
        # An untested function is not offered, so the last iterations go to tests.
        untested = sum(not each.tests for each in functions.values())
        is_due = self.max_turns - self.state.turns <= untested
        self.state.turns += 1
        if functions and (self.random.random() < self.settings.testing or is_due):
            await self._test(min(functions, key=lambda name: functions[name].tests), task, view)
        else:
            await self._practise(task, view)

    async def _practise(self, task: int, view: JobResult) -> None:
        """Have the agent pursue a new goal, with untested functions too, and distil a success."""
        state, library = self.state, self.latest.get(LIBRARY, "")
        goal = await choose_goal(self, task, view, state.done, state.failed)
        harness = self.latest.apply(Diff({LIBRARY: set_exports(library, [*state.functions])}))
        result = await self.act(harness, task, goal)
        if objection := await ask_critic(self, goal, view, result):
            state.failed.append(goal)
            raise Rejected("not_reached", f"{one_line(goal)}: {one_line(objection, 200)}")
        state.done.append(goal)
        shown = tag_block("tools", view.text), tag_block("library", show_code(library))
        await self._write("distil", *shown, tag_block("goal", goal), format_result(result), _DISTIL)

    async def _test(self, name: str, task: int, view: JobResult) -> None:
        """Call a function, and have the critic check that it did what its docstring says."""
        function = parse_functions(self.latest[LIBRARY])[name]
        source = tag_block("function", show_code(function.source))
        shown = (
            tag_block("practised", "\n".join(self.state.done)),
            tag_block("task", one_line(self.problem.tasks[task].prompt, 300)),
            tag_block("state", view.seen),
        )
        arguments = await self.ask_for(parse_arguments, source, *shown, _ARGUMENTS)
        result = await self.call_function(self.latest, task, name, arguments)
        goal = _TEST_GOAL.format(call=Action(name, arguments), about=function.about)
        if objection := result.error or await ask_critic(self, goal, view, result):
            critique = "" if result.error else tag_block("critique", objection)
            failure = tag_block("arguments", str(arguments)), format_result(result), critique
            await self._write("patch", tag_block("tools", view.text), source, *failure, _PATCH)
        else:
            record = self.state.functions[name]
            record.tests += 1
            evidence = f"{name} has passed {format_count(record.tests, 'test')}"
            self._commit_library(self.latest, "test", evidence)

    async def _write(self, author: str, *paragraphs: str) -> None:
        """Have a function written. Each function that this changes becomes untested."""
        read = partial(add_function, self.latest)
        child, function = await self.ask_for(read, *paragraphs, HOW_TO_CODE)
        self.check(child)
        if error := (await self.run_job(load, child)).error:
            raise Rejected("crashed", one_line(error, 300))
        functions = self.state.functions
        before, after = (parse_functions(each.get(LIBRARY, "")) for each in (self.latest, child))
        for name in after:
            if name in functions and after[name] != before[name]:
                functions[name] = FunctionTestRecord(functions[name].version + 1)
        version = functions.setdefault(function.name, FunctionTestRecord()).version
        self._commit_library(child, author, f"{function.name}, version {version}")

    def _commit_library(self, artifact: Artifact, author: str, evidence: str) -> None:
        records = self.state.functions.items()
        offered = [name for name, each in records if each.tests or self.settings.offer_untested]
        if (library := set_exports(artifact[LIBRARY], offered)) != self.latest.get(LIBRARY):
            self.commit_files({LIBRARY: library}, author, evidence)


METHOD = Method(
    evolves="a library of functions that operate a website, or any environment",
    feedback="a judge of its own practice, and tests, with no score",
    pick_when="the same few routines of many clicks come up again and again",
    departures=(
        "Functions call the environment's tools, not Playwright, so that they can be sandboxed.",
        "It sees the accessibility tree and no screenshot, and five of your tasks.",
        "The last iterations go to functions that are still untested.",
        "The least tested function is tested next. A judge checks the test against its docstring.",
    ),
    settings=SkillWeaverSettings,
    on_agents=SkillWeaver.assembler(SkillWeaverState),
)
