"""An agent that calls tools, in an environment, with whatever a harness gives it."""

from __future__ import annotations

import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from evograft.agents.tools.context.ruler import TooLarge
from evograft.agents.tools.context.window import ContextWindow, window_of
from evograft.agents.tools.episode import Episode
from evograft.agents.tools.harness import Harness
from evograft.agents.tools.loop import Conversation, Speaker
from evograft.agents.tools.workshop import Workshop
from evograft.agents.wrappers import as_task
from evograft.core.errors import InputError, RunStopped, check_number, unknown_name
from evograft.core.task import Score, Task
from evograft.core.text import listed, one_line
from evograft.core.trajectory import Action, Answer, Trajectory
from evograft.dataloader.source import Files, read_source
from evograft.environments.base import Environment, Maker, minding, replayed, tool_from
from evograft.environments.named import file_in, maker_of
from evograft.executors.sandbox.settings import Sandbox
from evograft.models import Model
from evograft.operators.reflector import reflector

CODE_SECONDS = 30.0
MAX_STEPS, MOST_STEPS = 20, 10_000
TOOL_CALLS = "auto", "native", "text"
Equipment = str | os.PathLike[str] | Mapping[str, str]
_PACKAGE = Path(__file__).parents[2]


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
        environment: Maker | str | None = None,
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
        self.model, self.max_steps, self.context = model, max_steps, window_of(context)
        self.environment = Environment if environment is None else maker_of(environment)
        native = model.calls_tools if tool_calls == "auto" else tool_calls == "native"
        self._speaker = Speaker(model, native, insists=tool_calls == "native")
        self._native = tool_calls != "text"  # for a model that speaks in place of its own
        functions = [*map(tool_from, listed(tools))]
        servers = [*mcp] if isinstance(mcp, list | tuple) else [mcp]
        self.workshop = Workshop(functions, servers, sandbox or Sandbox(timeout=CODE_SECONDS))
        self.has_tools = bool(environment or functions or servers)
        self.propose = propose or reflector(model, examples=not self.has_tools)
        self.workshop.hidden += [_PACKAGE / "environments", _PACKAGE / "demos"]
        if isinstance(environment, str):
            self.workshop.hidden += filter(None, file_in(environment)[:1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Stops its servers and its sandbox. They start again if it is used again."""
        self.workshop.close()

    def __call__(self, task: str | Task, harness: Equipment = "") -> str:
        return self.solve(task, harness).answer

    def using(self, model: Model) -> Self:
        """The same agent, with the same workshop and `propose`, but `model` speaks for it."""
        _check_model(model)
        twin = copy(self)
        twin.model, twin._speaker = model, replace(self._speaker, model=model)
        return twin

    def solve(self, task: str | Task, harness: Equipment = "") -> Trajectory:
        """`harness` is instructions as text, a folder as a `Path`, or a result's `rendered`."""
        (given := Harness(_read(harness))).check()
        try:
            return self.solved(as_task(task), given)
        except TooLarge as error:
            raise InputError(str(error)) from None

    def run(self, rendered: str | Mapping[str, str], task: Task) -> Trajectory:
        if not isinstance(rendered, str | Files):
            rendered = "\n\n".join(rendered.values())
        return self.solved(task, Harness(rendered))

    @property
    def scores(self) -> bool:
        """Whether its environment has an `evaluate`."""
        return type(self._fresh()).evaluate is not Environment.evaluate

    def tasks(self) -> list[Task]:
        """The environment's own."""
        with minding("tasks"):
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
            speaker = Speaker(model, self._native and model.calls_tools) if model else self._speaker
            window = ContextWindow() if model else self.context
            talk = Conversation(speaker, self.max_steps, lambda: environment.done, window)
            yield Episode(task, harness, environment, talk, self.workshop)

    def check(self, task: Task, scores: bool) -> str:
        """Finds a fault in the set-up before it can cost anything. Returns what a resume keeps."""
        kind = type(self._fresh())
        if scores and not self.scores:
            raise InputError("Give a reward (--score), or an environment that has `evaluate`.")
        with suppress(TypeError, OSError):  # it has no file
            self.workshop.hidden.append(Path(inspect.getfile(kind)))
        try:
            with self, replayed(self.environment, task) as environment:
                names = Counter(each.name for each in (*environment.tools(), *self.workshop.tools))
                if self.context.tokens:
                    talk = Conversation(self._speaker, self.max_steps, window=self.context)
                    Episode(task, Harness(""), environment, talk, self.workshop).check_room()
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


def by_the_environment(task: Task, output: str) -> Score:
    """The reward of a run that is given none."""
    if isinstance(output, Answer) and output.trajectory.score:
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


def _read(harness: Any) -> str | Mapping[str, str]:
    if isinstance(harness, os.PathLike):
        source = read_source(Path(harness).expanduser(), (), ())
        return source.render(source.texts)
    if not isinstance(harness, str | Mapping):
        raise InputError(f"A harness is text, a Path or a result's rendered, not {harness!r:.60}.")
    return harness
