"""`ToolAgent`, which solves a task by calling tools in an environment."""

from __future__ import annotations

import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

from evograft.agents.context import (
    MAX_SECTION_TOKENS,
    TEMPLATES,
    ContextWindow,
    InitialPrompt,
    RequestTooLarge,
)
from evograft.agents.harness import (
    CODE,
    LIBRARY,
    PORTABLE,
    Harness,
    chat_with_lessons,
    experience_block,
    parse_functions,
)
from evograft.agents.llm import default_prompt_role
from evograft.agents.solvers import as_task
from evograft.agents.tool_calls import ParsedToolCall, describe_calls
from evograft.agents.tool_loop import RESULT_CHARS, ToolCallingModel, ToolLoop, ToolLoopLimitReached
from evograft.agents.tool_runtime import McpServer, ToolRuntime
from evograft.agents.users import PREVIEWED_OPENING, ColumnUser, SimulatedUser
from evograft.core.chat import Message, Tool, format_tool_result
from evograft.core.errors import Crashed, InputError, RunStopped, check_number, unknown_name
from evograft.core.paths import user_path
from evograft.core.prompts import PromptFormat
from evograft.core.secrets import redact
from evograft.core.task import (
    RESPOND,
    TRACED_CHARS,
    USER_TRACED_CHARS,
    Action,
    Output,
    Score,
    Task,
    Trajectory,
    format_actions,
)
from evograft.core.text import as_list, one_line, tag_block, truncate
from evograft.core.tool_descriptions import (
    format_descriptions,
    list_descriptions,
    with_descriptions,
)
from evograft.core.tool_schemas import check_arguments
from evograft.dataloader.source import EditableFiles, read_source
from evograft.environments import parse_file_spec, resolve_environment
from evograft.environments.base import (
    Environment,
    EnvironmentFactory,
    has_user_turns,
    is_synthetic,
    make_tool,
    needs_judge,
    replayed,
    stop_on_environment_error,
)
from evograft.models import Model
from evograft.operators.reflect import reflector
from evograft.sandbox.guest import TOOLS_ONLY, WORLD
from evograft.sandbox.host import GuestResult, HostServices, Service
from evograft.sandbox.settings import Sandbox

CODE_SECONDS = 30.0  # the default for scripts and model-written code
MAX_STEPS, MAX_STEPS_LIMIT = 20, 10_000  # model calls for one task: the default, and the highest
DESCRIBED_CHARS = 40_000  # of the tools, as a reflector sees them
# The tasks whose tools are listed for their descriptions: in all, and in a row with no new tool.
MAX_SAMPLED_TASKS, MAX_IDLE_TASKS = 200, 8
TOOL_CALLS = "auto", "native", "text"

HarnessSource = str | os.PathLike[str] | Mapping[str, str]
_PACKAGE = Path(__file__).parents[1]
_SKILLS = "You have these skills. When one fits the task, read it first with read_skill."
_SO_FAR = "{task}\n\nYour calls and replies so far:\n{past}\n\nThe user now says: {text}"
_DESCRIPTION = (
    "The assistant is an agent, with at most {steps} replies for a task. Beside its instructions, "
    "it is always sent the following. A Trace lists its calls, each with its result after ->."
)
_NATIVE_CALLS = "It calls the tools through its model's API. A reply with no call is its answer."
_INTERPRETERS = {"py": "python", "sh": "sh"}


class ToolAgent:
    """An agent that calls tools until it has an answer, and supplies `run` and `propose`.

    Args:
        model: Chooses the calls. It also proposes the edits, unless `propose` is given.
        environment: A subclass of `Environment`, a function that makes one, or a name.
        tools: Plain functions, `Tool`s and `McpServer`s, which all episodes share.
        mcp: The commands or URLs of MCP servers.
        max_steps: The most model calls for one task. By default the environment's, or else 20.
        tool_calls: "native", "text", or "auto", which is native if the model has such calls.
        context: A `ContextWindow`, or the name of its template.
        sandbox: Confines skills' scripts and model-written code.
        propose: Proposes the edits, as `reflector(another_model)` does.
        user: A `ScriptedUser` or a `SimulatedUser`, who answers each reply that calls no tool.

    Example:
        agent = ToolAgent(openai_compatible("gpt-6.1-terra"), "shop")
        agent("Cancel order 101.")
    """

    def __init__(
        self,
        model: Model,
        environment: EnvironmentFactory | str | None = None,
        *,
        tools: Iterable[Callable[..., Any] | Tool | McpServer] = (),
        mcp: Any = (),
        max_steps: int | None = None,
        tool_calls: Literal["auto", "native", "text"] = "auto",
        context: str | ContextWindow = "linear",
        sandbox: Sandbox | None = None,
        propose: Callable[..., Any] | None = None,
        user: ColumnUser | None = None,
    ) -> None:
        _check_model(model)
        if max_steps is not None:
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
        if not isinstance(user, ColumnUser | None):
            raise InputError(f"user must be a ScriptedUser or a SimulatedUser, not {user!r:.60}.")
        self.model, self._max_steps, self.user = model, max_steps, user
        self.context = ContextWindow(context) if isinstance(context, str) else context
        self.environment = (
            Environment if environment is None else resolve_environment(environment, sandbox)
        )
        native = model.calls_tools if tool_calls == "auto" else tool_calls == "native"
        self._caller = ToolCallingModel(model, native, native_only=tool_calls == "native")
        self._allows_native = tool_calls != "text"
        functions, servers = _sort_tools(tools, mcp)
        kind = getattr(self.environment, "func", self.environment)  # inside a partial
        own_tools = environment and getattr(kind, "has_tools", True) is not False
        self.has_tools = bool(own_tools or functions or servers)
        self.propose = propose or reflector(model, examples=not (self.has_tools or user))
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
        if (task := as_task(task)).fields and self.user:
            self.user.check([task])
        try:
            return self.run_episode(task, given)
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

    @property
    def has_native_calls(self) -> bool:
        """Whether the model is given tools through its API or its chat template."""
        return self._caller.native

    def with_text_calls(self) -> Self:
        """Return a copy that describes its tools in the prompt."""
        other = copy(self)
        other._caller, other._allows_native = ToolCallingModel(self.model, native=False), False
        return other

    def using(self, model: Model) -> Self:
        """Return a copy that calls `model`, with the same servers, sandbox and `propose`."""
        _check_model(model)
        other = copy(self)
        native = self._caller.native and (self._caller.native_only or model.calls_tools)
        other.model, other._caller = model, replace(self._caller, model=model, native=native)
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
            steps = self._max_steps or _default_steps(environment)
            loop = ToolLoop(caller, steps, lambda: environment.done, window)
            yield Episode(task, harness, environment, loop, self.tool_runtime, self.user)

    @cached_property
    def max_steps(self) -> int:
        """The most model calls for one task, unless the environment's `create` sets its own."""
        return self._max_steps or _default_steps(self._new_environment())

    @property
    def max_calls(self) -> int:
        """The most calls in an episode, with a simulated user's opening and an answer to each."""
        return 2 * self.max_steps + 1 if isinstance(self.user, SimulatedUser) else self.max_steps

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
        context += f"{self.user}, " if self.user else ""
        name = getattr(episode.environment, "_run_identity", kind.__name__)
        return f"{name}, {self.max_steps} steps, {context}tools: {', '.join(sorted(names))}"

    def describe(self, tasks: Sequence[Task]) -> str:
        """Tell a reflector what the agent is sent on these tasks, beside its instructions.

        That is its tools, the form of a call, and a first observation that a trace would cut.
        """
        tools: dict[str, Tool] = {}
        seen = []
        for task in tasks:
            with self.episode(task, Harness("")) as episode:
                tools |= episode.base_tools
                seen.append(episode.observe())
                has_user = bool(self.user or has_user_turns(episode.environment))
        form = _NATIVE_CALLS if self._caller.native else describe_calls(tools, has_user)
        shared = seen[0] if len({*seen}) == 1 and truncate(seen[0], TRACED_CHARS) != seen[0] else ""
        blocks = [
            _DESCRIPTION.format(steps=self.max_steps),
            tag_block("tools", "\n".join(map(str, tools.values())), DESCRIBED_CHARS),
            tag_block("call_format", form),
            tag_block("first_observation", shared),
        ]
        return redact("\n".join(filter(None, blocks)))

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


def collect_descriptions(agent: ToolAgent, unsealed: Sequence[Task]) -> str:
    """Return the file of descriptions. One that varies with the task is left to the environment.

    The tools may differ by task, so only those of unsealed tasks are listed.
    """
    texts: dict[str, str] = {}
    varying, idle = set(), 0
    with agent:
        for task in unsealed[:MAX_SAMPLED_TASKS] or [Task("")]:
            known = len(texts)
            with agent.episode(task, Harness("")) as episode:
                for tool in episode.base_tools.values():
                    for key, text in list_descriptions(tool).items():
                        if texts.setdefault(key, text) != text:
                            varying.add(key)
            idle = idle + 1 if len(texts) == known else 0
            if idle == MAX_IDLE_TASKS:
                break
    if not texts.keys() - varying:
        raise InputError(
            "The agent has no tool whose description could evolve. Add --env or --mcp."
        )
    return format_descriptions({key: text for key, text in texts.items() if key not in varying})


def _sort_tools(tools: Any, mcp: Any) -> tuple[list[Tool], list[Any]]:
    """Return the tools that are functions, and the MCP servers."""
    given: list[Any] = [tools] if isinstance(tools, Mapping) else as_list(tools)
    functions = [each for each in given if not isinstance(each, McpServer)]
    servers = [*mcp] if isinstance(mcp, list | tuple) else [mcp]
    servers += [each for each in given if isinstance(each, McpServer)]
    return (
        [each if isinstance(each, Tool) else make_tool(each) for each in functions],
        [each.server if isinstance(each, McpServer) else each for each in servers],
    )


def _default_steps(environment: Environment) -> int:
    steps = environment.max_steps
    return min(steps, MAX_STEPS_LIMIT) if type(steps) is int and steps > 0 else MAX_STEPS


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
        user: ColumnUser | None = None,
    ) -> None:
        self.task, self.harness, self.environment = task, harness, environment
        self._loop, self._runtime = loop, runtime
        self._first_observation = ""
        self._first_message = ""  # the task's text, if the user wrote it
        self.base_tools = self._list_base_tools()
        loop.unlisted = tools_by_name(environment.unlisted_tools())
        self._user, self._environment_responds = user, has_user_turns(environment)
        # The task whose user takes turns. A learner may put another in the place of `task`.
        talks = (user or self._environment_responds) and not is_synthetic(task)
        self._users_task = task if talks else None
        self._answered = 0  # replies that went to `user`
        if talks and RESPOND in self.base_tools:
            raise InputError(f"A tool is named {RESPOND}, as the user's turns are. Rename it.")

    @property
    def tools(self) -> dict[str, Tool]:
        """Every tool on offer. One that a model wrote never replaces one that the user gave."""
        return self.added_tools | self.base_tools

    @cached_property
    def lessons(self) -> list[str]:
        """Those that are nearest to the task and to what the environment first shows."""
        opening = self.observe() if self.harness.lessons else ""
        return self._runtime.lessons(self.harness, f"{self._prompt}\n{opening}".strip())

    def solve(self) -> str:
        """Answer the task, with the harness's own `solve` if it has one."""
        if self.task is self._users_task:
            self._loop.user = self._ask_user
            self._first_message = (self._user and self._user.opening(self.task)) or ""
        with suppress(ToolLoopLimitReached):
            return self._solve_by_code() if CODE in self.harness.files else self.act(self._prompt)
        return self._loop.last_message

    def act(self, prompt: str) -> str:
        """Have the model call tools until it answers `prompt`."""
        if not (self.tools or self._loop.user):
            return self._loop.chat(self._toolless_chat(prompt)).text.strip()
        return self._loop.run(self._initial_prompt(prompt), self.lessons, lambda: self.tools)

    def first_request(self, prompt: str) -> tuple[str, str, dict[str, Tool]]:
        """Return the first request's instructions, its question with any lessons, and the tools."""
        opened = self._user and self._user.opening(self.task, PREVIEWED_OPENING)
        first = self._initial_prompt(opened or prompt)
        return first.instructions, experience_block(self.lessons) + first.question, self.tools

    def check_room(self) -> None:
        """Raise `RequestTooLarge` if the first request would not fit the window."""
        if self.tools:
            self._loop.new_history(self._initial_prompt(self._prompt)).close()
        else:
            self._toolless_chat(self._prompt)

    def observe(self) -> str:
        """Return what the environment shows without a tool call."""
        with stop_on_environment_error("observe"):
            return str(self.environment.observe())

    def trajectory(self, answer: str, scored: bool = True) -> Trajectory:
        """Return the episode so far, with the environment's score if `scored`."""
        scored = scored and not needs_judge(self.task)
        with stop_on_environment_error("evaluate"):
            given = self.environment.evaluate(self.task, answer) if scored else None
            score = given if given is None or isinstance(given, Score) else Score(float(given))
        if score and not 0 <= score.reward <= 1:
            raise RunStopped(f"The environment's `evaluate` gave {score.reward}, not 0 to 1.")
        loop = self._loop
        first = truncate(self._first_message, USER_TRACED_CHARS)
        seen = ((first and f"The user wrote: {first}\n") + self._first_observation).strip()
        return Trajectory(answer, tuple(loop.actions), score, loop.rounds, seen)

    def run_function(self, name: str, arguments: Mapping[str, Any]) -> GuestResult:
        """Run a function of the harness's library, which gets the base tools and no model.

        If it is meant to work on a plain object too, no tool converts an argument's type for it.
        """
        function = parse_functions(self.harness.files.get(LIBRARY, "")).get(name)
        is_portable = bool(function and PORTABLE in function.source)
        serve = partial(self._serve_call, self.base_tools, exact_types=is_portable)
        return self._call_code(
            (LIBRARY, name), [TOOLS_ONLY], arguments, HostServices({"call": serve})
        )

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

    @property
    def _prompt(self) -> str:
        """The task's text, as the agent is given it."""
        return self._first_message or self._task_for(None).prompt

    def _solve_by_code(self) -> str:
        """Call the harness's `solve`, and again with the episode so far after each user turn."""
        prompt = self._prompt
        while True:
            services = self.host_services(self.tools)
            value = self._call_code((CODE, "solve"), (prompt, WORLD), {}, services).value
            answer = "" if value is None else format_tool_result(value)
            if (text := self._loop.respond(answer)) is None:
                return answer
            self._loop.dialogue.clear()  # the prompt holds it from here on
            past = format_actions(self._loop.actions, RESULT_CHARS)
            prompt = _SO_FAR.format(task=self._prompt, past=past, text=text)

    def _list_base_tools(self) -> dict[str, Tool]:
        step = self.environment.step
        own = (replace(each, use=partial(step, each.name)) for each in self.environment.tools())
        every, texts = [*own, *self._runtime.tools], self.harness.descriptions
        return tools_by_name(with_descriptions(each, texts) for each in every)

    @cached_property
    def added_tools(self) -> dict[str, Tool]:
        added = [*self._harness_tools(), *self._skill_tools()]
        return tools_by_name(t for t in added if not (self._users_task and t.name == RESPOND))

    def _ask_user(self, message: str) -> str | None:
        """Have the environment answer a message or, if it does not, the agent's `user`."""
        with stop_on_environment_error(RESPOND):
            text = self.environment.respond(message) if self._environment_responds else None
            if not isinstance(text, str | None):
                raise RunStopped(f"The environment's `respond` gave {text!r:.60}, not a str.")
            self.base_tools = self._list_base_tools()
        if (text and text.strip()) or not self._user or self.environment.done:
            return text
        turns = (each for each in self._loop.actions if each.tool == RESPOND and not each.failed)
        said = [text for each in turns for text in (each.arguments["message"], each.result)]
        sent = bool(self._first_message) + self._answered
        self._answered += 1
        return self._user.next_message(self.task, [self._prompt, *said, message], sent)

    def _task_for(self, prompt: str | None) -> Task:
        """Return the task as the agent may see it, with another prompt if one is given."""
        task = self._user.hide(self.task) if self._user else self.task
        return task if prompt in (None, task.prompt) else task.with_prompt(prompt or "")

    def _initial_prompt(self, prompt: str) -> InitialPrompt:
        task, harness, window = self._task_for(prompt), self.harness, self._loop.window
        form = PromptFormat.read(harness.instructions, task, "system")
        own = form.fill(harness.instructions, task).strip()
        skills = f"{_SKILLS}\n{harness.skill_index()}" if harness.skills else ""
        guidance = TEMPLATES[window.template].guidance if self.tools else ""
        instructions = "\n\n".join(filter(None, [own, skills, guidance])).strip()
        observation = self.observe()
        self._first_observation = self._first_observation or truncate(observation, TRACED_CHARS)
        if window.tokens:
            tokens = min(window.tokens // 4, MAX_SECTION_TOKENS)
            observation = self._loop.counter.truncate(observation, tokens)
        question = f"{task.question}\n\n{observation}".strip()
        native, has_user = self._loop.caller.native, bool(self._loop.user)
        return InitialPrompt(instructions, task, question, self.tools, native, has_user)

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
        for each in self._runtime.select_functions(self.harness, self._prompt):
            in_library = each.name not in self.harness.tools
            use = partial(self._use_function if in_library else self._use_tool_file, each.name)
            # The first parameter of a library function is the environment, which we supply.
            yield Tool(each.name, each.about, each.schema(skip=int(in_library)), use)

    def _use_function(self, name: str, arguments: Mapping[str, Any]) -> str:
        value = self.run_function(name, arguments).value
        return f"{format_tool_result(value)}\n{self.observe()}".strip()

    def _use_tool_file(self, name: str, arguments: Mapping[str, Any]) -> Any:
        return self._runtime.call_tool(self.harness, name, arguments)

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
        self,
        tools: Mapping[str, Tool],
        name: str,
        values: Sequence[Any],
        named: Mapping[str, Any],
        exact_types: bool = False,
    ) -> tuple[bool, str]:
        try:
            call = ParsedToolCall(name, tools[name].named(values, named) if name in tools else {})
            if exact_types and name in tools:
                check_arguments(tools[name].parameters, call.arguments, convert=False)
        except ValueError as error:
            call = ParsedToolCall(name, {}, str(error))
        return self._loop.call(tools, call)


def tools_by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    return {each.name: each for each in tools}
