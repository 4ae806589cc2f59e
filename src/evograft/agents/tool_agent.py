"""`ToolAgent`, which solves a task by calling tools in an environment."""

from __future__ import annotations

import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

from evograft.agents.context import (
    LONGEST_PIECE,
    ClippingHistory,
    ContextWindow,
    InitialPrompt,
    LinearHistory,
    NoteTakingHistory,
    ThinkingHistory,
    TokenCounter,
    TooLarge,
    ToolTurn,
    as_window,
    user_message,
)
from evograft.agents.harness import CODE, LIBRARY, Harness, experience_block, guided_chat, tool_file
from evograft.agents.llm import fill_slots
from evograft.agents.solvers import as_task
from evograft.agents.tool_calls import (
    ParsedToolCall,
    parse_answer,
    parse_json_call,
    parse_text_call,
)
from evograft.agents.tool_runtime import ToolRuntime
from evograft.core.chat import Message, Reply, Tool, format_tool_result
from evograft.core.errors import (
    Crashed,
    CutOff,
    EvograftError,
    InputError,
    ProviderError,
    RunStopped,
    check_number,
    unknown_name,
)
from evograft.core.task import Action, Output, Score, Task, Trajectory
from evograft.core.text import as_list, format_count, one_line, truncate
from evograft.dataloader.source import EditableFiles, read_source
from evograft.environments.base import (
    Environment,
    EnvironmentFactory,
    make_tool,
    replayed,
    stop_on_environment_error,
)
from evograft.environments.registry import parse_file_spec, resolve_environment
from evograft.models import Model
from evograft.operators.reflect import reflector
from evograft.sandbox.guest import WORLD
from evograft.sandbox.host import GuestResult, HostServices, Service
from evograft.sandbox.settings import Sandbox

RESULT_CHARS = 30_000
MOST_ACTIONS = 1_000
HISTORIES = {
    "linear": LinearHistory,
    "thinking": ThinkingHistory,
    "clipping": ClippingHistory,
    "memory": NoteTakingHistory,
}

_SKILLS = "You have these skills. When one fits the task, read it first with read_skill."
_INTERPRETERS = {"py": "python", "sh": "sh"}

CODE_SECONDS = 30.0
MAX_STEPS, MOST_STEPS = 20, 10_000
TOOL_CALLS = "auto", "native", "text"
HarnessSource = str | os.PathLike[str] | Mapping[str, str]
_PACKAGE = Path(__file__).parents[1]


class Spent(Crashed):
    """An episode has made all the calls that it may."""


class ToolLoopLimitReached(Spent):
    """The same, in the middle of work with tools. What has been done so far still counts."""


@dataclass
class ToolCallingModel:
    """A model, and whether it takes tools natively. A server that refuses them gets text."""

    model: Model
    native: bool
    insists: bool = False


@dataclass
class ToolLoop:
    """One episode's use of a model and of tools, within its limits."""

    speaker: ToolCallingModel
    max_steps: int
    is_over: Callable[[], bool] = bool
    window: ContextWindow = field(default_factory=ContextWindow)
    actions: list[Action] = field(default_factory=list)
    steps: int = 0
    rounds: int = 0

    @property
    def ruler(self) -> TokenCounter:
        return TokenCounter(self.speaker.model, self.window.tokens)

    def chat(self, messages: Sequence[Message], **options: Any) -> Reply:
        self._check_steps()
        self.steps += 1
        reply = self.speaker.model.chat(messages, **options)
        if reply.finish_reason == "length" and not (reply.text.strip() or reply.tool_calls):
            raise CutOff("The model ran out of tokens. Raise its max_tokens (--reply-tokens).")
        return reply

    def use(self, tools: Mapping[str, Tool], call: ParsedToolCall) -> Action:
        if len(self.actions) >= MOST_ACTIONS:
            raise Spent(f"It passed the limit of {MOST_ACTIONS:,} tool calls for one task.")
        if call.name not in tools:
            names = one_line(", ".join(tools), 2_000) or "none"
            return self._note(call, f"There is no such tool. The tools are: {names}.", True)
        if call.fault or self.is_over():
            return self._note(call, call.fault or "The episode has ended.", True)
        try:
            return self._note(call, format_tool_result(tools[call.name].use(call.arguments)), False)
        except Exception as error:
            ours = isinstance(error, EvograftError) and type(error) is not Crashed
            if ours or isinstance(error, ConnectionError):
                raise
            plain = type(error) in (ValueError, Crashed)
            return self._note(call, str(error) if plain else repr(error), True)

    def work(
        self, instructions: str, prompt: str, tools: Mapping[str, Tool], lessons: Sequence[str] = ()
    ) -> str:
        """The model's answer, once it calls no more tools."""
        speaker = self.speaker
        if speaker.native:
            began = self.rounds
            try:
                return self._go_on(InitialPrompt(instructions, prompt, tools, native=True), lessons)
            except ProviderError as error:
                refused = error.kind == "request" and "tool" in str(error).lower()
                if speaker.insists or not refused or self.rounds > began:
                    raise
                speaker.native = False
        return self._go_on(InitialPrompt(instructions, prompt, tools, native=False), lessons)

    def history(self, opening: InitialPrompt) -> LinearHistory:
        return HISTORIES[self.window.template](opening, self.window, self.speaker.model)

    def _go_on(self, opening: InitialPrompt, lessons: Sequence[str]) -> str:
        try:
            with closing(self.history(opening)) as history:
                return self._converse(history, lessons)
        except Spent as spent:
            raise ToolLoopLimitReached(str(spent)) from None

    def _converse(self, history: LinearHistory, lessons: Sequence[str]) -> str:
        tools, specs = history.opening.tools, history.opening.specs
        while not self.is_over():
            self._check_steps()  # first, since building a request can cost a call
            if not (messages := history.request(lessons)):
                raise Spent(f"It filled its window of {self.window.tokens:,} tokens.")
            reply = self.chat(messages, tools=specs)
            said = history.heed(reply.text)
            if reply.tool_calls:
                calls = [parse_json_call(each.name, each.arguments) for each in reply.tool_calls]
            elif call := parse_text_call(said, tools, strict=bool(specs)):
                said, calls = said[: call.end], [call]
            elif said.strip() or said == reply.text:
                return said.strip() if specs else parse_answer(said)
            else:
                continue  # notes alone are no answer
            actions = tuple(self.use(tools, call) for call in calls)
            self.rounds += 1
            results = tuple(each.result for each in actions)
            history.add(ToolTurn(self.rounds, said, reply.tool_calls, actions, results))
        return ""

    def _check_steps(self) -> None:
        if self.steps == self.max_steps:
            raise Spent(
                f"It passed the limit of {format_count(self.steps, 'model call')} for one task."
            )

    def _note(self, call: ParsedToolCall, result: str, failed: bool) -> Action:
        text = truncate(f"Error: {result}" if failed else result, RESULT_CHARS)
        self.actions.append(action := Action(call.name, call.arguments, text, failed))
        return action


class Episode:
    def __init__(
        self,
        task: Task,
        harness: Harness,
        environment: Environment,
        conversation: ToolLoop,
        tool_runtime: ToolRuntime,
    ) -> None:
        self.task, self.harness, self.environment = task, harness, environment
        self.conversation, self._workshop = conversation, tool_runtime
        self.base_tools = tools_by_name(
            [*map(self._stepping, environment.tools()), *tool_runtime.tools]
        )

    @cached_property
    def tools(self) -> dict[str, Tool]:
        """What a model wrote never replaces what the user gave."""
        return tools_by_name([*self._written(), *self._for_skills()]) | self.base_tools

    @cached_property
    def lessons(self) -> list[str]:
        return self._workshop.lessons(self.harness, self.task.prompt)

    def solve(self) -> str:
        with suppress(ToolLoopLimitReached):
            if CODE not in self.harness.files:
                return self.act(self.task.prompt)
            values = self.task.prompt, WORLD
            answer = self._call((CODE, "solve"), values, {}, self.offer(self.tools)).value
            return "" if answer is None else format_tool_result(answer)
        return ""

    def act(self, prompt: str) -> str:
        if not self.tools:
            return self.conversation.chat(self._lone_chat(prompt)).text.strip()
        return self.conversation.work(*self._opening(prompt), self.tools, self.lessons)

    def briefing(self, prompt: str) -> tuple[str, str, dict[str, Tool]]:
        """The instructions, the task with its lessons and what can be seen, and the tools."""
        instructions, task = self._opening(prompt)
        return instructions, experience_block(self.lessons) + task, self.tools

    def check_room(self) -> None:
        """Raises `TooLarge` if the first request would."""
        talk, prompt = self.conversation, self.task.prompt
        if self.tools:
            talk.history(
                InitialPrompt(*self._opening(prompt), self.tools, talk.speaker.native)
            ).close()
        else:
            self._lone_chat(prompt)

    def seen(self) -> str:
        with stop_on_environment_error("observe"):
            return str(self.environment.observe())

    def trajectory(self, answer: str, scored: bool = True) -> Trajectory:
        with stop_on_environment_error("evaluate"):
            given = self.environment.evaluate(self.task, answer) if scored else None
            score = given if given is None or isinstance(given, Score) else Score(float(given))
        if score and not 0 <= score.reward <= 1:
            raise RunStopped(f"The environment's `evaluate` gave {score.reward}, not 0 to 1.")
        talk = self.conversation
        return Trajectory(answer, tuple(talk.actions), score, talk.rounds)

    def run_function(self, name: str, arguments: Mapping[str, Any]) -> GuestResult:
        """One of the library's. It has the environment's tools, and no model."""
        offer = HostServices({"call": partial(self._use, self.base_tools)})
        return self._call((LIBRARY, name), [WORLD], arguments, offer)

    def offer(self, tools: Mapping[str, Tool]) -> HostServices:
        services: dict[str, Service] = {
            "ask": self._ask,
            "act": self._act,
            "call": partial(self._use, tools),
        }
        return HostServices(
            services, self.harness.instructions, [each.spec for each in tools.values()]
        )

    def run_skill_script(self, name: str, file: str, arguments: Sequence[str] = ()) -> str:
        """Run a Python or shell script of a skill, and see what it prints."""
        files, interpreter = self.harness.skill_files(name), _INTERPRETERS.get(file[-2:])
        if file not in files or not interpreter:
            raise ValueError(f"Name a .py or .sh file among: {', '.join(files)}.")
        return self._workshop.host.script(files, [interpreter, f"./{file}", *arguments])

    def _opening(self, prompt: str) -> tuple[str, str]:
        harness, window = self.harness, self.conversation.window
        skills = f"{_SKILLS}\n{harness.skill_index()}" if harness.skills else ""
        own = fill_slots(harness.instructions, Task(prompt, fields=self.task.fields)).strip()
        guidance = HISTORIES[window.template].guidance if self.tools else ""
        instructions = "\n\n".join(filter(None, [own, skills, guidance])).strip()
        seen = self.seen()
        if window.tokens:
            seen = self.conversation.ruler.cut(seen, min(window.tokens // 4, LONGEST_PIECE))
        return instructions, f"{prompt}\n\n{seen}".strip()

    def _lone_chat(self, prompt: str) -> list[dict[str, str]]:
        """The one request of an agent with no tools, with as many lessons as fit."""
        task, ruler = Task(prompt, fields=self.task.fields), self.conversation.ruler
        for number in range(len(self.lessons), -1, -1):
            block = experience_block(self.lessons[:number])
            if ruler.fits(chat := guided_chat(self.harness.instructions, task, block)):
                break
        ruler.require(chat)
        return chat

    def _stepping(self, tool: Tool) -> Tool:
        return replace(tool, use=partial(self.environment.step, tool.name))

    def _for_skills(self) -> Iterable[Tool]:
        harness = self.harness
        if harness.skills:
            yield make_tool(harness.read_skill)
        if any(f.endswith((".py", ".sh")) for s in harness.skills for f in harness.skill_files(s)):
            yield make_tool(self.run_skill_script)

    def _written(self) -> Iterable[Tool]:
        harness = self.harness
        for each in self._workshop.recall(harness, self.task.prompt):
            skip = each.name not in harness.tools
            use = partial(self._function if skip else self._tool, each.name)
            yield Tool(each.name, each.about, each.schema(skip), use)

    def _function(self, name: str, arguments: Mapping[str, Any]) -> str:
        value = self.run_function(name, arguments).value
        return f"{format_tool_result(value)}\n{self.seen()}".strip()

    def _tool(self, name: str, arguments: Mapping[str, Any]) -> Any:
        return self._call((tool_file(name), name), (), arguments, HostServices()).value

    def _call(
        self,
        place: tuple[str, str],
        values: Sequence[Any],
        named: Mapping[str, Any],
        offer: HostServices,
    ) -> GuestResult:
        return self._workshop.host.call(self.harness.files, place, values, named, offer)

    def _ask(self, prompt: str, temperature: float | None) -> tuple[bool, str]:
        if temperature is not None and not 0 <= temperature <= 2:
            raise Crashed("It asked for a temperature outside 0 to 2.")
        self.conversation.ruler.require(messages := [user_message(prompt)])
        return False, self.conversation.chat(messages, temperature=temperature).text

    def _act(self, prompt: str) -> tuple[bool, str]:
        return False, self.act(prompt)

    def _use(
        self, tools: Mapping[str, Tool], name: str, values: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[bool, str]:
        try:
            call = ParsedToolCall(name, tools[name].named(values, named) if name in tools else {})
        except ValueError as error:
            call = ParsedToolCall(name, {}, str(error))
        action = self.conversation.use(tools, call)
        return action.failed, action.result


def tools_by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    return {each.name: each for each in tools}


class ToolAgent:
    """Stands in for `run` and `propose`, and also answers tasks with no run.

    `environment` is a subclass of `Environment`, a function that makes one, or a name. `tools` are
    plain functions, and `mcp` commands or URLs of servers. `max_steps` caps the model calls for one
    task. `tool_calls="auto"` uses native calls where the model has them, and otherwise text.
    `context` is a `ContextWindow`, or the name of its template.
    """

    def __init__(
        self,
        model: Model,
        environment: EnvironmentFactory | str | None = None,
        *,
        tools: Iterable[Callable[..., Any]] = (),
        mcp: Any = (),
        max_steps: int = MAX_STEPS,
        tool_calls: Literal["auto", "native", "text"] = "auto",
        context: str | ContextWindow = "linear",
        sandbox: Sandbox | None = None,
        propose: Callable[..., Any] | None = None,
    ) -> None:
        _check_model(model)
        check_number("max_steps", max_steps, 1, MOST_STEPS, whole=True)
        if tool_calls not in TOOL_CALLS:
            raise unknown_name("kind of tool_calls", tool_calls, TOOL_CALLS)
        if not isinstance(sandbox, Sandbox | None):
            raise InputError(f"sandbox must be like Sandbox(timeout=60), not {sandbox!r:.60}.")
        self.model, self.max_steps, self.context = model, max_steps, as_window(context)
        self.environment = Environment if environment is None else resolve_environment(environment)
        native = model.calls_tools if tool_calls == "auto" else tool_calls == "native"
        self._speaker = ToolCallingModel(model, native, insists=tool_calls == "native")
        self._native = tool_calls != "text"  # for a model that speaks in place of its own
        functions = [*map(make_tool, as_list(tools))]
        servers = [*mcp] if isinstance(mcp, list | tuple) else [mcp]
        self.tool_runtime = ToolRuntime(
            functions, servers, sandbox or Sandbox(timeout=CODE_SECONDS)
        )
        self.has_tools = bool(environment or functions or servers)
        self.propose = propose or reflector(model, examples=not self.has_tools)
        self.tool_runtime.hidden += [_PACKAGE / "environments", _PACKAGE / "demos"]
        if isinstance(environment, str):
            self.tool_runtime.hidden += filter(None, parse_file_spec(environment)[:1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Stops its servers and its sandbox. They start again if it is used again."""
        self.tool_runtime.close()

    def __call__(self, task: str | Task, harness: HarnessSource = "") -> str:
        return self.solve(task, harness).answer

    def using(self, model: Model) -> Self:
        """The same agent, with the same workshop and `propose`, but `model` speaks for it."""
        _check_model(model)
        twin = copy(self)
        twin.model, twin._speaker = model, replace(self._speaker, model=model)
        return twin

    def solve(self, task: str | Task, harness: HarnessSource = "") -> Trajectory:
        """`harness` is instructions as text, a folder as a `Path`, or a result's `rendered`."""
        (given := Harness(_read(harness))).check()
        try:
            return self.solved(as_task(task), given)
        except TooLarge as error:
            raise InputError(str(error)) from None

    def run(self, rendered: str | Mapping[str, str], task: Task) -> Trajectory:
        if not isinstance(rendered, str | EditableFiles):
            rendered = "\n\n".join(rendered.values())
        return self.solved(task, Harness(rendered))

    @property
    def scores(self) -> bool:
        """Whether its environment has an `evaluate`."""
        return type(self._fresh()).evaluate is not Environment.evaluate

    def tasks(self) -> list[Task]:
        """The environment's own."""
        with stop_on_environment_error("tasks"):
            return list(self._fresh().tasks())

    @contextmanager
    def episode(
        self,
        task: Task,
        harness: Harness,
        after: Iterable[Action] = (),
        model: Model | None = None,
    ) -> Iterator[Episode]:
        """It starts in the state that `after` leads to.

        `model` speaks in place of the agent's, and is not held to its window.
        """
        with replayed(self.environment, task, after) as environment:
            speaker = (
                ToolCallingModel(model, self._native and model.calls_tools)
                if model
                else self._speaker
            )
            window = ContextWindow() if model else self.context
            talk = ToolLoop(speaker, self.max_steps, lambda: environment.done, window)
            yield Episode(task, harness, environment, talk, self.tool_runtime)

    def check(self, task: Task, scores: bool) -> str:
        """Finds a fault in the set-up before it can cost anything. Returns what a resume keeps."""
        kind = type(self._fresh())
        if scores and not self.scores:
            raise InputError("Give a reward (--score), or an environment that has `evaluate`.")
        with suppress(TypeError, OSError):  # it has no file
            self.tool_runtime.hidden.append(Path(inspect.getfile(kind)))
        try:
            with self, replayed(self.environment, task) as environment:
                names = Counter(
                    each.name for each in (*environment.tools(), *self.tool_runtime.tools)
                )
                if self.context.tokens:
                    talk = ToolLoop(self._speaker, self.max_steps, window=self.context)
                    Episode(task, Harness(""), environment, talk, self.tool_runtime).check_room()
        except (RunStopped, OSError, TooLarge) as error:
            raise InputError(f"On the task {one_line(task.prompt)!r}: {error}") from error
        if self.has_tools and not names:
            raise InputError("The agent was given no tools. Mark an environment's with @tool.")
        if twice := [name for name, count in names.items() if count > 1]:
            raise InputError(f"Two of the agent's tools are named {twice[0]}. Rename one.")
        context = "" if str(self.context) == str(ContextWindow()) else f"{self.context}, "
        return (
            f"{kind.__name__}, {self.max_steps} steps, {context}tools: {', '.join(sorted(names))}"
        )

    def _fresh(self) -> Environment:
        try:
            made = self.environment()
        except TypeError as error:
            raise InputError(
                f"The environment is made with no arguments, but {error}. Use functools.partial."
            ) from error
        if not isinstance(made, Environment):
            raise InputError(f"An environment is a subclass of Environment, not {made!r:.60}.")
        return made

    def solved(self, task: Task, harness: Harness) -> Trajectory:
        with self.episode(task, harness) as episode:
            return episode.trajectory(episode.solve())


def environment_reward(task: Task, output: str) -> Score:
    """The reward of a run that is given none."""
    if isinstance(output, Output) and output.trajectory and output.trajectory.score:
        score: Score = output.trajectory.score
        return score
    raise RunStopped(
        f"The environment gave no score on the task {one_line(task.prompt)!r}. "
        "Give the task its gold, or the run a reward."
    )


def _check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise InputError(
            f"ToolAgent takes a model, such as openai_compatible(...), not {model!r:.60}."
        )


def _read(harness: Any) -> str | Mapping[str, str]:
    if isinstance(harness, os.PathLike):
        source = read_source(Path(harness).expanduser(), (), ())
        return source.render(source.texts)
    if not isinstance(harness, str | Mapping):
        raise InputError(f"A harness is text, a Path or a result's rendered, not {harness!r:.60}.")
    return harness
