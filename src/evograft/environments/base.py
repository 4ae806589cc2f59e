"""`Environment`, the base class of what an agent acts in, and how functions become tools."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from evograft.core.chat import Tool
from evograft.core.errors import EvograftError, InputError, RunStopped
from evograft.core.task import RESPOND, Action, Score, Task, column_value

F = TypeVar("F", bound=Callable[..., Any])
STARTS_FROM, SCORER = "starts_from", "scorer"  # the columns of a task that a model made up
_GIVE_A_TOOL = "Join a JSON schema to its function with Tool.from_schema(schema, function)."
_TOOL_MARK = "_is_a_tool"
_VALIDATORS: WeakKeyDictionary[Any, tuple[Any, Mapping[str, Any]]] = WeakKeyDictionary()


def tool(method: F) -> F:
    """Mark a method of an `Environment` as a tool. The model sees its docstring and type hints."""
    setattr(method, _TOOL_MARK, True)
    return method


class Environment:
    """The world that a `ToolAgent` acts in for one episode. Mark its tools with `@tool`.

    Every other method is optional. What a tool raises is shown to the agent. Set `done` to end the
    episode. The same task and calls should lead to the same state, since a resume repeats them.
    Set `max_steps` to give the agent another default limit on its model calls for one task.

    Example:
        class Tally(Environment):
            total = 0

            @tool
            def add(self, amount: int) -> int:
                "Add to the total."
                self.total += amount
                return self.total
    """

    done = False
    max_steps: int | None = None
    has_tools = True  # false for one that only sets tasks and scores answers

    def tasks(self) -> list[Task]:
        """Return the environment's own tasks, if it has any."""
        return []

    def create(self, task: Task) -> None:
        """Set up the state that the task starts from."""

    def observe(self) -> str:
        """Return what the agent can see without calling a tool."""
        return ""

    def tools(self) -> list[Tool]:
        """Return the tools on offer, which are by default the methods marked with `@tool`."""
        return [make_tool(getattr(self, name)) for name in _tool_names(self.__class__)]  # type: ignore[arg-type]

    def unlisted_tools(self) -> list[Tool]:
        """Return tools that the agent is not told of, but that work if it guesses their names."""
        return []

    def step(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """Make one tool call, and return its result."""
        return _callable_tools(self)[name].use(arguments)

    def respond(self, message: str) -> str | None:
        """Take a reply that called no tool. Return the user's next message, or None to end."""
        return None

    def evaluate(self, task: Task, answer: str) -> float | Score | None:
        """Score the state or the answer from 0 to 1. Return None to leave that to a `reward`."""
        return None

    def release(self) -> None:
        """Release what `create` acquired."""


EnvironmentFactory = Callable[[], Environment]


def _callable_tools(environment: Environment) -> dict[str, Tool]:
    every = *environment.unlisted_tools(), *environment.tools()
    for each in every:
        if not isinstance(each, Tool):
            raise InputError(f"The environment's `tools` gave {each!r:.60}. {_GIVE_A_TOOL}")
    return {each.name: each for each in every}


def has_user_turns(environment: Environment) -> bool:
    """Whether it has its own `respond(message)`, rather than a tool or a helper of that name."""
    method = environment.respond
    if not callable(method) or getattr(method, "__func__", None) is Environment.respond:
        return False
    takes_message = [*inspect.signature(method).parameters] == ["message"]
    return takes_message and all(each.name != RESPOND for each in environment.tools())


def is_synthetic(task: Task) -> bool:
    """Whether the task was made up from another's state. That task's user takes no turn in it."""
    return _read_origin(task) is not None


def needs_judge(task: Task) -> bool:
    """Whether the task was made up, and the environment's `evaluate` cannot score it."""
    return is_synthetic(task) and column_value(task, SCORER) == "judge"


def _read_origin(task: Task) -> Task | None:
    start = column_value(task, STARTS_FROM)
    if isinstance(start, str):  # as a CSV file holds it
        with suppress(ValueError, RecursionError):
            start = json.loads(start)
    if isinstance(start, Mapping):
        return Task(str(start.get("prompt", "")), start.get("gold"), fields=start)
    return start if isinstance(start, Task) else None


def _find_origin(task: Task) -> Task:
    """Return the task that sets up this one's state, which is usually the task itself."""
    return _find_origin(origin) if (origin := _read_origin(task)) else task


@lru_cache(maxsize=256)
def _tool_names(kind: type[Environment]) -> list[str]:
    names = dict.fromkeys(name for each in reversed(kind.__mro__) for name in vars(each))
    return [name for name in names if getattr(getattr(kind, name, None), _TOOL_MARK, False) is True]


def make_tool(function: Callable[..., Any]) -> Tool:
    """Make a tool that checks its arguments against the type hints, and converts them."""
    if isinstance(function, Mapping):
        raise InputError(f"A schema alone cannot be called. {_GIVE_A_TOOL}")
    is_plain = inspect.isroutine(function) and hasattr(function, "__name__")  # a partial has none
    if not is_plain or inspect.iscoroutinefunction(function):
        raise InputError(f"A tool must be a plain function or method, not {function!r:.60}.")
    if (key := getattr(function, "__func__", function)) not in _VALIDATORS:
        try:
            _VALIDATORS[key] = _make_validator(function)
        except Exception as error:  # pydantic's errors share no base class with NameError
            raise InputError(
                f"The tool {function.__name__} needs parameters of JSON types, such as int, str "
                f"or list[str]. {str(error).splitlines()[0]}"
            ) from None
    adapter, schema = _VALIDATORS[key]
    about = inspect.getdoc(function) or ""
    return Tool(
        function.__name__, about, schema, lambda given: function(**_validate(adapter, given))
    )


def _make_validator(function: Callable[..., Any]) -> tuple[Any, Mapping[str, Any]]:
    """Return a validator of the function's arguments that does not call it, and their schema."""
    from pydantic import ConfigDict, TypeAdapter

    parameters = inspect.signature(function, eval_str=True).parameters.values()
    stub: Any = lambda **given: given  # noqa: E731
    stub.__signature__ = inspect.Signature([*parameters])
    stub.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation != p.empty}
    adapter = TypeAdapter[Any](stub, config=ConfigDict(coerce_numbers_to_str=True))
    return adapter, adapter.json_schema()


def _validate(adapter: Any, arguments: Mapping[str, Any]) -> Any:
    from pydantic import ValidationError

    try:
        return adapter.validate_python(dict(arguments))
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise ValueError("; ".join(faults)) from None


@contextmanager
def stop_on_environment_error(method: str) -> Iterator[None]:
    """Stop the run if the environment itself fails, since that must not count against the agent."""
    try:
        yield
    except (EvograftError, ConnectionError, TimeoutError):
        raise
    except Exception as error:
        raise RunStopped(f"The environment's `{method}` raised {error!r}. Mend it.") from error


@contextmanager
def replayed(
    maker: EnvironmentFactory, task: Task, actions: Iterable[Action] = ()
) -> Iterator[Environment]:
    """Open a new environment in the state that some actions lead to, and release it afterwards.

    Args:
        maker: The environment's class, or a function that makes one.
        task: The task to set up.
        actions: The calls and user turns to repeat. Those that are not the environment's are
            skipped.

    Example:
        with replayed(Shop, task, trajectory.actions) as shop:
            print(shop.get_stock("mug"))
    """
    with stop_on_environment_error("create"):
        environment = maker()
        environment.create(_find_origin(task))
    try:
        own = _callable_tools(environment)
        for action in actions:
            if action.tool in own:
                with (
                    suppress(Exception) if action.failed else stop_on_environment_error(action.tool)
                ):
                    environment.step(action.tool, action.arguments)
            elif action.tool == RESPOND and not action.failed and has_user_turns(environment):
                with stop_on_environment_error(RESPOND):
                    environment.respond(action.arguments["message"])
                own = _callable_tools(environment)
        yield environment
    finally:
        with stop_on_environment_error("release"):
            environment.release()
