"""`ToolAgent`, which solves a task by calling tools in an environment."""

from __future__ import annotations

import inspect
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

from evograft.agents.context import (
    MAX_SECTION_TOKENS,
    TEMPLATES,
    ContextWindow,
    InitialPrompt,
    LinearHistory,
    RequestTooLarge,
    TokenCounter,
    ToolTurn,
)
from evograft.agents.harness import (
    CODE,
    LIBRARY,
    Harness,
    chat_with_lessons,
    experience_block,
    tool_file,
)
from evograft.agents.llm import default_prompt_role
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
from evograft.core.paths import user_path
from evograft.core.prompts import PromptFormat
from evograft.core.retries import refuses_tools
from evograft.core.task import Action, Output, Score, Task, Trajectory
from evograft.core.text import as_list, format_count, one_line, truncate
from evograft.dataloader.source import EditableFiles, read_source
from evograft.environments import parse_file_spec, resolve_environment
from evograft.environments.base import (
    Environment,
    EnvironmentFactory,
    make_tool,
    replayed,
    stop_on_environment_error,
)
from evograft.models import Model
from evograft.operators.reflect import reflector
from evograft.sandbox.guest import WORLD
from evograft.sandbox.host import GuestResult, HostServices, Service
from evograft.sandbox.settings import Sandbox

CODE_SECONDS = 30.0  # the default for scripts and model-written code
MAX_STEPS, MAX_STEPS_LIMIT = 20, 10_000  # model calls for one task: the default, and the highest
MAX_TOOL_CALLS = 1_000  # for one task
RESULT_CHARS = 30_000  # of a tool's result, as the model sees it
TOOL_CALLS = "auto", "native", "text"

HarnessSource = str | os.PathLike[str] | Mapping[str, str]
_PACKAGE = Path(__file__).parents[1]
_SKILLS = "You have these skills. When one fits the task, read it first with read_skill."
_BLAMES_ONE_TOOL = re.compile(r"schema|tools[\[.]\d|function_declarations|pattern", re.I)
_INTERPRETERS = {"py": "python", "sh": "sh"}


class ToolAgent:
    """An agent that calls tools until it has an answer, and supplies `run` and `propose`.

    Args:
        model: Chooses the calls. It also proposes the edits, unless `propose` is given.
        environment: A subclass of `Environment`, a function that makes one, or a name.
        tools: Plain functions, which all episodes share.
        mcp: The commands or URLs of MCP servers.
        max_steps: The most model calls for one task.
        tool_calls: "native", "text", or "auto", which is native if the model has such calls.
        context: A `ContextWindow`, or the name of its template.
        sandbox: Confines skills' scripts and model-written code.
        propose: Proposes the edits, as `reflector(another_model)` does.

    Example:
        agent = ToolAgent(openai_compatible("gpt-6.1-terra"), "shop")
        agent("Cancel order 101.")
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
        check_number("max_steps", max_steps, 1, MAX_STEPS_LIMIT, whole=True)
        if tool_calls not in TOOL_CALLS:
            raise unknown_name("kind of tool_calls", tool_calls, TOOL_CALLS)
        if not isinstance(sandbox, Sandbox | None):
            raise InputError(f"sandbox must be like Sandbox(timeout=60), not {sandbox!r:.60}.")
        if not isinstance(context, str | ContextWindow):
            raise InputError(
                'context must be like "memory" or ContextWindow("memory", 4000), '
                f"not {context!r:.60}."
            )
        self.model, self.max_steps = model, max_steps
        self.context = ContextWindow(context) if isinstance(context, str) else context
        self.environment = Environment if environment is None else resolve_environment(environment)
        native = model.calls_tools if tool_calls == "auto" else tool_calls == "native"
        self._caller = ToolCallingModel(model, native, native_only=tool_calls == "native")
        self._allows_native = tool_calls != "text"
        functions = [*map(make_tool, as_list(tools))]
        servers = [*mcp] if isinstance(mcp, list | tuple) else [mcp]
        self.has_tools = bool(environment or functions or servers)
        self.propose = propose or reflector(model, examples=not self.has_tools)
        self.tool_runtime = ToolRuntime(
            functions, servers, sandbox or Sandbox(timeout=CODE_SECONDS)
        )
        self.tool_runtime.hidden += [_PACKAGE / "environments", _PACKAGE / "demos"]
        if isinstance(environment, str) and (file := parse_file_spec(environment)[0]):
            self.tool_runtime.hidden.append(file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the agent's servers and its sandbox. They start again if it is used again."""
        self.tool_runtime.close()

    def __call__(self, task: str | Task, harness: HarnessSource = "") -> str:
        """Return the answer to one task. The arguments are those of `solve`."""
        return self.solve(task, harness).answer

    def solve(self, task: str | Task, harness: HarnessSource = "") -> Trajectory:
        """Do one task outside any run, and return the answer, the tool calls and the score.

        Args:
            task: The task, or its prompt.
            harness: Instructions as text, a folder as a `Path`, or a result's `rendered`.
        """
        if isinstance(harness, os.PathLike):
            source = read_source(user_path(harness), (), ())
            harness = source.render(source.texts)
        if not isinstance(harness, str | Mapping):
            raise InputError(
                f"A harness is text, a Path or a result's rendered, not {harness!r:.60}."
            )
        (given := Harness(harness)).check()
        try:
            return self.run_episode(as_task(task), given)
        except RequestTooLarge as error:
            raise InputError(str(error)) from None

    def run(self, rendered: str | Mapping[str, str], task: Task) -> Output:
        """Do one task for a run, with `rendered` as the instructions or the agent's folder."""
        if not isinstance(rendered, str | EditableFiles):
            rendered = "\n\n".join(rendered.values())
        return Output.from_trajectory(self.run_episode(task, Harness(rendered)))

    def run_episode(self, task: Task, harness: Harness) -> Trajectory:
        """Run one episode to its end, and have the environment score it."""
        with self.episode(task, harness) as episode:
            return episode.trajectory(episode.solve())

    def using(self, model: Model) -> Self:
        """Return a copy that calls `model`, with the same servers, sandbox and `propose`."""
        _check_model(model)
        other = copy(self)
        other.model, other._caller = model, replace(self._caller, model=model)
        return other

    @contextmanager
    def episode(
        self,
        task: Task,
        harness: Harness,
        after: Iterable[Action] = (),
        model: Model | None = None,
    ) -> Iterator[Episode]:
        """Open an episode, in the state that the actions in `after` lead to.

        If `model` is given, it acts in place of the agent's own, and has no limit on its window.
        """
        caller, window = self._caller, self.context
        if model:
            caller = ToolCallingModel(model, self._allows_native and model.calls_tools)
            window = ContextWindow()
        with replayed(self.environment, task, after) as environment:
            loop = ToolLoop(caller, self.max_steps, lambda: environment.done, window)
            yield Episode(task, harness, environment, loop, self.tool_runtime)

    @property
    def has_evaluate(self) -> bool:
        """Whether the environment has an `evaluate` of its own."""
        return type(self._new_environment()).evaluate is not Environment.evaluate

    def tasks(self) -> list[Task]:
        """Return the environment's own tasks."""
        with stop_on_environment_error("tasks"):
            return list(self._new_environment().tasks())

    def check(self, task: Task, scores: bool) -> str:
        """Refuse a faulty set-up before it costs anything, and describe it for a run's identity.

        `scores` says that the run relies on the environment for its reward.
        """
        kind = type(self._new_environment())
        if scores and not self.has_evaluate:
            raise InputError("Give a reward (--score), or an environment that has `evaluate`.")
        with suppress(TypeError, OSError):  # the class has no source file
            self.tool_runtime.hidden.append(Path(inspect.getfile(kind)))
        try:
            with self, self.episode(task, Harness("")) as episode:
                tools = *episode.environment.tools(), *self.tool_runtime.tools
                if self.context.tokens:
                    episode.check_room()
        except (RunStopped, OSError, RequestTooLarge) as error:
            raise InputError(f"On the task {one_line(task.prompt)!r}: {error}") from error
        names = Counter(each.name for each in tools)
        if self.has_tools and not names:
            raise InputError("The agent was given no tools. Mark an environment's with @tool.")
        if twice := [name for name, count in names.items() if count > 1]:
            raise InputError(f"Two of the agent's tools are named {twice[0]}. Rename one.")
        context = "" if str(self.context) == str(ContextWindow()) else f"{self.context}, "
        return (
            f"{kind.__name__}, {self.max_steps} steps, {context}tools: {', '.join(sorted(names))}"
        )

    def _new_environment(self) -> Environment:
        try:
            made = self.environment()
        except TypeError as error:
            raise InputError(
                f"The environment is made with no arguments, but {error}. Use functools.partial."
            ) from error
        if not isinstance(made, Environment):
            raise InputError(f"An environment is a subclass of Environment, not {made!r:.60}.")
        return made


def environment_reward(task: Task, output: str) -> Score:
    """Return the environment's score, which is the reward of a run that is given none."""
    if isinstance(output, Output) and output.trajectory and output.trajectory.score:
        return output.trajectory.score
    raise RunStopped(
        f"The environment gave no score on the task {one_line(task.prompt)!r}. "
        "Give the task its gold, or the run a reward."
    )


def _check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise InputError(
            f"ToolAgent takes a model, such as openai_compatible(...), not {model!r:.60}."
        )


class Episode:
    """One attempt at a task, with an environment of its own and the tools that a harness adds.

    `base_tools` are those that the user gave: the environment's, functions and MCP servers'.
    """

    def __init__(
        self,
        task: Task,
        harness: Harness,
        environment: Environment,
        loop: ToolLoop,
        runtime: ToolRuntime,
    ) -> None:
        self.task, self.harness, self.environment = task, harness, environment
        self._loop, self._runtime = loop, runtime
        steps = (replace(t, use=partial(environment.step, t.name)) for t in environment.tools())
        self.base_tools = tools_by_name([*steps, *runtime.tools])

    @cached_property
    def tools(self) -> dict[str, Tool]:
        """Every tool on offer. One that a model wrote never replaces one that the user gave."""
        return tools_by_name([*self._harness_tools(), *self._skill_tools()]) | self.base_tools

    @cached_property
    def lessons(self) -> list[str]:
        return self._runtime.lessons(self.harness, self.task.prompt)

    def solve(self) -> str:
        """Answer the task, with the harness's own `solve` if it has one."""
        with suppress(ToolLoopLimitReached):
            if CODE not in self.harness.files:
                return self.act(self.task.prompt)
            values = self.task.prompt, WORLD
            answer = self._call_code(
                (CODE, "solve"), values, {}, self.host_services(self.tools)
            ).value
            return "" if answer is None else format_tool_result(answer)
        return ""

    def act(self, prompt: str) -> str:
        """Have the model call tools until it answers `prompt`."""
        if not self.tools:
            return self._loop.chat(self._toolless_chat(prompt)).text.strip()
        return self._loop.run(self._initial_prompt(prompt), self.lessons)

    def first_request(self, prompt: str) -> tuple[str, str, dict[str, Tool]]:
        """Return the first request's instructions, its question with any lessons, and the tools."""
        first = self._initial_prompt(prompt)
        return first.instructions, experience_block(self.lessons) + first.question, self.tools

    def check_room(self) -> None:
        """Raise `RequestTooLarge` if the first request would not fit the window."""
        if self.tools:
            self._loop.new_history(self._initial_prompt(self.task.prompt)).close()
        else:
            self._toolless_chat(self.task.prompt)

    def observe(self) -> str:
        """Return what the environment shows without a tool call."""
        with stop_on_environment_error("observe"):
            return str(self.environment.observe())

    def trajectory(self, answer: str, scored: bool = True) -> Trajectory:
        """Return the episode so far, with the environment's score if `scored`."""
        with stop_on_environment_error("evaluate"):
            given = self.environment.evaluate(self.task, answer) if scored else None
            score = given if given is None or isinstance(given, Score) else Score(float(given))
        if score and not 0 <= score.reward <= 1:
            raise RunStopped(f"The environment's `evaluate` gave {score.reward}, not 0 to 1.")
        return Trajectory(answer, tuple(self._loop.actions), score, self._loop.rounds)

    def run_function(self, name: str, arguments: Mapping[str, Any]) -> GuestResult:
        """Run a function of the harness's library, which gets the base tools and no model."""
        services = HostServices({"call": partial(self._serve_call, self.base_tools)})
        return self._call_code((LIBRARY, name), [WORLD], arguments, services)

    def host_services(self, tools: Mapping[str, Tool]) -> HostServices:
        """Return what sandboxed agent code may ask for: the model, the tool loop and `tools`."""
        services: dict[str, Service] = {
            "ask": self._serve_ask,
            "act": lambda prompt: (False, self.act(prompt)),
            "call": partial(self._serve_call, tools),
        }
        specs = [each.spec for each in tools.values()]
        return HostServices(services, self.harness.instructions, specs)

    def run_skill_script(self, name: str, file: str, arguments: Sequence[str] = ()) -> str:
        """Run a Python or shell script of a skill, and see what it prints."""
        # The model is shown the docstring above.
        files, interpreter = self.harness.skill_files(name), _INTERPRETERS.get(file[-2:])
        if file not in files or not interpreter:
            raise ValueError(f"Name a .py or .sh file among: {', '.join(files)}.")
        return self._runtime.host.script(files, [interpreter, f"./{file}", *arguments])

    def _task_for(self, prompt: str) -> Task:
        """Return the task itself or, for another prompt, one that has the task's attachments."""
        return self.task if prompt == self.task.prompt else self.task.with_prompt(prompt)

    def _initial_prompt(self, prompt: str) -> InitialPrompt:
        task, harness, window = self._task_for(prompt), self.harness, self._loop.window
        form = PromptFormat.read(harness.instructions, task, "system")
        own = form.fill(harness.instructions, task).strip()
        skills = f"{_SKILLS}\n{harness.skill_index()}" if harness.skills else ""
        guidance = TEMPLATES[window.template].guidance if self.tools else ""
        instructions = "\n\n".join(filter(None, [own, skills, guidance])).strip()
        observation = self.observe()
        if window.tokens:
            tokens = min(window.tokens // 4, MAX_SECTION_TOKENS)
            observation = self._loop.counter.truncate(observation, tokens)
        question = f"{task.question}\n\n{observation}".strip()
        return InitialPrompt(instructions, task, question, self.tools, self._loop.caller.native)

    def _toolless_chat(self, prompt: str) -> list[Message]:
        """Return the one request of an agent with no tools, with as many lessons as fit."""
        task, counter = self._task_for(prompt), self._loop.counter
        role = default_prompt_role(self._loop.caller.model)
        for number in range(len(self.lessons), -1, -1):
            chat = chat_with_lessons(self.harness.instructions, task, self.lessons[:number], role)
            if counter.fits(chat):
                break
        counter.require(chat)
        return chat

    def _skill_tools(self) -> Iterator[Tool]:
        harness = self.harness
        if harness.skills:
            yield make_tool(harness.read_skill)
        if any(f.endswith((".py", ".sh")) for s in harness.skills for f in harness.skill_files(s)):
            yield make_tool(self.run_skill_script)

    def _harness_tools(self) -> Iterator[Tool]:
        """Yield the model-written tools and library functions that suit this task."""
        for each in self._runtime.select_functions(self.harness, self.task.prompt):
            in_library = each.name not in self.harness.tools
            use = partial(self._use_function if in_library else self._use_tool_file, each.name)
            # The first parameter of a library function is the environment, which we supply.
            yield Tool(each.name, each.about, each.schema(skip=int(in_library)), use)

    def _use_function(self, name: str, arguments: Mapping[str, Any]) -> str:
        value = self.run_function(name, arguments).value
        return f"{format_tool_result(value)}\n{self.observe()}".strip()

    def _use_tool_file(self, name: str, arguments: Mapping[str, Any]) -> Any:
        return self._call_code((tool_file(name), name), (), arguments, HostServices()).value

    def _call_code(
        self,
        function: tuple[str, str],
        values: Sequence[Any],
        named: Mapping[str, Any],
        services: HostServices,
    ) -> GuestResult:
        """Call a function of the harness, given as its file and its name, in the sandbox."""
        return self._runtime.host.call(self.harness.files, function, values, named, services)

    def _serve_ask(self, prompt: str, temperature: float | None) -> tuple[bool, str]:
        if temperature is not None and not 0 <= temperature <= 2:
            raise Crashed("It asked for a temperature outside 0 to 2.")
        self._loop.counter.require(messages := self._task_for(prompt).to_messages())
        return False, self._loop.chat(messages, temperature=temperature).text

    def _serve_call(
        self, tools: Mapping[str, Tool], name: str, values: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[bool, str]:
        try:
            call = ParsedToolCall(name, tools[name].named(values, named) if name in tools else {})
        except ValueError as error:
            call = ParsedToolCall(name, {}, str(error))
        action = self._loop.use(tools, call)
        return action.failed, action.result


def tools_by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    return {each.name: each for each in tools}


class EpisodeLimitReached(Crashed):
    """An episode has made all the model calls or tool calls that it may.

    The class's name is part of the error that is recorded, and shown to the reflector.
    """


class ToolLoopLimitReached(EpisodeLimitReached):
    """An episode reached a limit inside the tool loop. What it has done so far is still scored."""


@dataclass
class ToolCallingModel:
    """A model, and whether it is sent tools through its API (`native`) or in text.

    If the server refuses native tools, `native` is switched off, unless `native_only` is set.
    """

    model: Model
    native: bool
    native_only: bool = False


@dataclass
class ToolLoop:
    """Asks the model, makes its tool calls and shows it the results, within an episode's limits.

    `steps` counts the model's replies, and `rounds` those of them that called tools.
    """

    caller: ToolCallingModel
    max_steps: int
    is_done: Callable[[], bool] = lambda: False
    window: ContextWindow = field(default_factory=ContextWindow)
    actions: list[Action] = field(default_factory=list)
    steps: int = 0
    rounds: int = 0

    @property
    def counter(self) -> TokenCounter:
        return TokenCounter(self.caller.model, self.window.tokens)

    def run(self, prompt: InitialPrompt, lessons: Sequence[str] = ()) -> str:
        """Return the model's answer, once it calls no more tools."""
        rounds_before = self.rounds
        try:
            with closing(self.new_history(prompt)) as history:
                return self._run_until_answer(history, lessons)
        except EpisodeLimitReached as spent:
            raise ToolLoopLimitReached(str(spent)) from None
        except ProviderError as error:
            if not (prompt.native and refuses_tools(error)) or self.rounds > rounds_before:
                raise
            # One tool that a model wrote must not change how every other candidate is measured.
            if not _BLAMES_ONE_TOOL.search(str(error)):
                if self.caller.native_only:
                    fix = 'Use another model, or tool_calls="text" (--tool-calls text).'
                    raise ProviderError(f"{str(error).rstrip('. ')}. {fix}", "fatal") from None
                self.caller.native = False
            elif self.caller.native_only:
                raise
        return self.run(replace(prompt, native=False), lessons)

    def new_history(self, prompt: InitialPrompt) -> LinearHistory:
        return TEMPLATES[self.window.template](prompt, self.window, self.caller.model)

    def chat(self, messages: Sequence[Message], **options: Any) -> Reply:
        """Make one model call, which counts as a step."""
        self._check_steps()
        self.steps += 1
        reply = self.caller.model.chat(messages, **options)
        if reply.finish_reason == "length" and not (reply.text.strip() or reply.tool_calls):
            raise CutOff("The model ran out of tokens. Raise its max_tokens (--reply-tokens).")
        return reply

    def use(self, tools: Mapping[str, Tool], call: ParsedToolCall) -> Action:
        """Make one tool call. A tool's own error becomes its result, for the model to read."""
        if len(self.actions) >= MAX_TOOL_CALLS:
            raise EpisodeLimitReached(
                f"It passed the limit of {MAX_TOOL_CALLS:,} tool calls for one task."
            )
        if call.name not in tools:
            names = one_line(", ".join(tools), 2_000) or "none"
            return self._record(call, f"There is no such tool. The tools are: {names}.", True)
        if call.fault or self.is_done():
            return self._record(call, call.fault or "The episode has ended.", True)
        try:
            result = format_tool_result(tools[call.name].use(call.arguments))
        except Exception as error:
            is_ours = isinstance(error, EvograftError) and type(error) is not Crashed
            if is_ours or isinstance(error, ConnectionError):
                raise
            is_readable = type(error) in (ValueError, Crashed)
            return self._record(call, str(error) if is_readable else repr(error), True)
        return self._record(call, result, False)

    def _run_until_answer(self, history: LinearHistory, lessons: Sequence[str]) -> str:
        tools, specs = history.prompt.tools, history.prompt.specs
        while not self.is_done():
            self._check_steps()  # first, since building a request can cost a call
            if not (messages := history.build_request(lessons)):
                raise EpisodeLimitReached(f"It filled its window of {self.window.tokens:,} tokens.")
            reply = self.chat(messages, tools=specs)
            text = history.read_reply(reply.text)
            if reply.tool_calls:
                calls = [parse_json_call(each.name, each.arguments) for each in reply.tool_calls]
            elif call := parse_text_call(text, tools, strict=bool(specs)):
                text, calls = text[: call.end], [call]
            elif text.strip() or text == reply.text:
                return text.strip() if specs else parse_answer(text)
            else:
                continue  # the reply held only notes or reasoning, which are no answer
            actions = tuple(self.use(tools, call) for call in calls)
            self.rounds += 1
            results = tuple(each.result for each in actions)
            native, state = reply.tool_calls, reply.provider_state
            history.add(ToolTurn(self.rounds, text, native, actions, results, state))
        return ""

    def _check_steps(self) -> None:
        if self.steps == self.max_steps:
            steps = format_count(self.steps, "model call")
            raise EpisodeLimitReached(f"It passed the limit of {steps} for one task.")

    def _record(self, call: ParsedToolCall, result: str, failed: bool) -> Action:
        text = truncate(f"Error: {result}" if failed else result, RESULT_CHARS)
        self.actions.append(action := Action(call.name, call.arguments, text, failed))
        return action
