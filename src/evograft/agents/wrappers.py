"""Ways to answer a task that take more than one plain attempt, in a run or outside one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import isawaitable, iscoroutinefunction
from typing import Any, ClassVar, TypeVar

from evograft.agents.llm import LLMAgent
from evograft.core.artifact import Artifact, Diff
from evograft.core.chat import Message, Reply
from evograft.core.errors import InputError
from evograft.core.protocols import Reach, Reward, Solver
from evograft.core.slots import filling_only, placeholders
from evograft.core.task import Score, Task
from evograft.core.trajectory import Answer
from evograft.operators.placing import with_line

T = TypeVar("T")
PROMPT = "prompt"


@dataclass(frozen=True)
class Case:
    """One task, and the plain way to attempt it. `home` is the key that takes further text."""

    task: Task
    artifact: Artifact
    home: str
    plain: Solver
    reach: Reach

    @property
    def instructions(self) -> str:
        return self.artifact.get(self.home, "")

    async def attempt(self, more: str = "", instructions: str | None = None) -> str:
        text = self.instructions if instructions is None else instructions
        changed = Diff({self.home: with_line(text, f"\n{more}") if more else text})
        return await self.plain(self.artifact.apply(changed), self.task, self.reach)


class Wrapper(ABC):
    role: ClassVar[str] = "solver"
    needs: ClassVar[frozenset[str]] = frozenset({PROMPT})  # the keys of its result

    def __init__(self, model: Any) -> None:
        if not callable(model):
            raise InputError(
                f"{type(self).__name__} takes a model, such as openai_compatible(...), "
                f"not {model!r:.60}."
            )
        self.model = model

    @abstractmethod
    async def solve(self, case: Case) -> str: ...

    @property
    @abstractmethod
    def calls(self) -> int:
        """What a budget should allow for one task."""

    @property
    def caveats(self) -> list[str]:
        """What the reader of a score should know."""
        return []

    @property
    def lookups(self) -> Mapping[str, Callable[..., Any]]:
        return {}

    def around(self, plain: Solver, home: str) -> Solver:
        """In a run it has only what it would have in use: no gold answer, and no reward."""

        async def solve(artifact: Artifact, task: Task, reach: Reach) -> str:
            attempts: list[tuple[str, str]] = []  # each as it was shown, and with its score

            async def attempt(changed: Artifact, asked: Task, _: Reach) -> str:
                output = await plain(changed, replace(asked, gold=task.gold), reach)
                attempts.append((shown := _unscored(output), output))
                return shown

            case = Case(replace(task, gold=None), artifact, home, attempt, _Unrewarded(reach))
            chosen = await self.solve(case)
            return next((output for shown, output in attempts if shown is chosen), chosen)

        return solve

    async def ask(self, case: Case, *paragraphs: str) -> str:
        messages = [{"role": "user", "content": "\n\n".join(filter(None, paragraphs))}]
        return (await case.reach.model(self.role, messages)).text.strip()

    def __call__(self, task: str | Task, instructions: str | Mapping[str, str] = "") -> str:
        """The answer to one task, with no run."""
        texts = {PROMPT: instructions} if isinstance(instructions, str) else instructions
        task = filling_only(as_task(task), placeholders("\n".join(texts.values())))
        case = Case(task, Artifact(texts), PROMPT, _by_the_model, _Direct(self))
        return at_once(self.solve(case))


def as_task(task: str | Task) -> Task:
    if not isinstance(task, str | Task):
        raise InputError(f"Give the task as text, or as a Task, not {task!r:.60}.")
    return Task(task) if isinstance(task, str) else task


def at_once(work: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that never has to wait. It needs no event loop."""
    try:
        work.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("It waited.")


def chat_with(model: Any, messages: Sequence[Message]) -> str:
    """`model` may be a plain function from text to text."""
    if hasattr(model, "answer"):
        return str(model.answer(messages))
    if iscoroutinefunction(model):
        raise InputError("Outside a run, a model cannot be an async function. Give a plain one.")
    return str(model("\n\n".join(message["content"] for message in messages)) or "")


async def _by_the_model(artifact: Artifact, task: Task, reach: Reach) -> str:
    return (await reach.model("run", LLMAgent.messages(artifact[PROMPT], task))).text.strip()


def _unscored(output: str) -> str:
    """An environment's score comes with the output."""
    if isinstance(output, Answer):
        return Answer.of(replace(output.trajectory, score=None), output)
    return output


def _own_check(reward: Reward | None) -> Reward:
    if reward is None:
        raise InputError("A solver is not told the run's reward. Give it a check of its own.")
    return reward


@dataclass(frozen=True)
class _Unrewarded:
    reach: Reach

    async def model(self, role: str, messages: Sequence[Message]) -> Reply:
        return await self.reach.model(role, messages)

    async def effect(self, name: str, *arguments: Any) -> Any:
        return await self.reach.effect(name, *arguments)

    async def score(self, task: Task, output: str, reward: Reward | None = None) -> Score:
        return await self.reach.score(task, output, _own_check(reward))


@dataclass(frozen=True)
class _Direct:
    wrapper: Wrapper

    async def model(self, role: str, messages: Sequence[Message]) -> Reply:
        return Reply(chat_with(self.wrapper.model, messages))

    async def effect(self, name: str, *arguments: Any) -> Any:
        found = self.wrapper.lookups[name](*arguments)
        return await found if isawaitable(found) else found

    async def score(self, task: Task, output: str, reward: Reward | None = None) -> Score:
        given = _own_check(reward)(task, output)
        return given if isinstance(given, Score) else Score(float(given))
