"""The protocol of an environment."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from evograft.core.chat import Tool
from evograft.core.errors import EvograftError, InputError, RunStopped
from evograft.core.task import Action, Score, Task

F = TypeVar("F", bound=Callable[..., Any])
_MARK = "_is_a_tool"
_SHAPES: WeakKeyDictionary[Any, tuple[Any, Mapping[str, Any]]] = WeakKeyDictionary()


def tool(method: F) -> F:
    """Offers a method of an `Environment` to the agent, with its docstring and type hints."""
    setattr(method, _MARK, True)
    return method


class Environment:
    """One episode. Mark methods with `@tool`, and override what you need of the rest.

    What a tool raises is shown to the agent. Set `done` to end the episode. The same task and the
    same calls should lead to the same state: that is how a state is returned to.
    """

    done = False

    def tasks(self) -> list[Task]:
        """Tasks of its own, if it has any."""
        return []

    def create(self, task: Task) -> None:
        """Sets up the state that the task starts from."""

    def observe(self) -> str:
        """What can be seen without calling a tool."""
        return ""

    def tools(self) -> list[Tool]:
        return [make_tool(getattr(self, name)) for name in _marked(self.__class__)]  # type: ignore[arg-type]

    def step(self, name: str, arguments: Mapping[str, Any]) -> Any:
        return {each.name: each for each in self.tools()}[name].use(arguments)

    def evaluate(self, task: Task, answer: str) -> float | Score | None:
        """From 0 to 1, by the state or the agent's last words. None leaves it to a `reward`."""
        return None

    def release(self) -> None:
        """Frees what `create` took."""


EnvironmentFactory = Callable[[], Environment]


@lru_cache(maxsize=256)
def _marked(kind: type[Environment]) -> list[str]:
    names = dict.fromkeys(name for each in reversed(kind.__mro__) for name in vars(each))
    return [name for name in names if getattr(getattr(kind, name, None), _MARK, False) is True]


def make_tool(function: Callable[..., Any]) -> Tool:
    """Arguments are checked against the type hints, and converted to them."""
    is_plain = inspect.isroutine(function) and hasattr(function, "__name__")  # a partial has none
    if not is_plain or inspect.iscoroutinefunction(function):
        raise InputError(f"A tool must be a plain function or method, not {function!r:.60}.")
    if (key := getattr(function, "__func__", function)) not in _SHAPES:
        try:
            _SHAPES[key] = _shape_of(function)
        except Exception as error:  # pydantic's share no base with NameError
            raise InputError(
                f"The tool {function.__name__} needs parameters of JSON types, such as int, str "
                f"or list[str]. {str(error).splitlines()[0]}"
            ) from None
    adapter, schema = _SHAPES[key]
    about = inspect.getdoc(function) or ""
    return Tool(
        function.__name__, about, schema, lambda given: function(**_checked(adapter, given))
    )


def _shape_of(function: Callable[..., Any]) -> tuple[Any, Mapping[str, Any]]:
    """What checks its arguments without calling it, and their schema."""
    from pydantic import ConfigDict, TypeAdapter

    parameters = inspect.signature(function, eval_str=True).parameters.values()
    stand_in: Any = lambda **given: given  # noqa: E731
    stand_in.__signature__ = inspect.Signature([*parameters])
    stand_in.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation != p.empty}
    adapter = TypeAdapter[Any](stand_in, config=ConfigDict(coerce_numbers_to_str=True))
    return adapter, adapter.json_schema()


def _checked(adapter: Any, arguments: Mapping[str, Any]) -> Any:
    from pydantic import ValidationError

    try:
        return adapter.validate_python(dict(arguments))
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise ValueError("; ".join(faults)) from None


@contextmanager
def stop_on_environment_error(method: str) -> Iterator[None]:
    """A fault of the environment itself is not the agent's, and must not be scored as such."""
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
    """A new environment, in the state that these actions lead to. Other tools' are passed over."""
    with stop_on_environment_error("create"):
        environment = maker()
        environment.create(task)
    try:
        own = {each.name for each in environment.tools()}
        for action in actions:
            if action.tool in own:
                with (
                    suppress(Exception) if action.failed else stop_on_environment_error(action.tool)
                ):
                    environment.step(action.tool, action.arguments)
        yield environment
    finally:
        with stop_on_environment_error("release"):
            environment.release()
