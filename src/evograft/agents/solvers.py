"""Solvers that take several model calls to answer a task: Self-Refine, Reflexion and a router."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from random import Random
from typing import Any, ClassVar, TypeVar

from evograft.agents.llm import LLMAgent
from evograft.core.artifact import Artifact, Diff
from evograft.core.chat import Message, Reply
from evograft.core.errors import InputError, Rejected, check_number
from evograft.core.parsing import read_choice, split_reasoning, states_keyword
from evograft.core.prompts import find_placeholders, restrict_fillable_fields
from evograft.core.protocols import Reward, Solver, SolverContext
from evograft.core.task import Output, Score, Task
from evograft.core.text import tag_block, truncate
from evograft.operators.ask import ask_for, unreadable_error
from evograft.operators.edits import insert_line

T = TypeVar("T")
PROMPT = "prompt"

MAX_ROUNDS = 100
_block = partial(tag_block, limit=20_000)
_CRITIQUE = (
    "Review the draft as an answer to the task. Name each fault, and how to mend it. "
    "If there is none, reply with the one word APPROVED."
)
_REVISE = "You wrote this draft, and it was reviewed. Give the mended answer alone, in full."
_REFLECT = (
    "That attempt failed. In a few sentences, say what most likely went wrong, and what to do "
    "differently on the next attempt at this same task."
)
_JUDGE = (
    "Judge the draft as an answer to the task. If it is right, reply with the one word APPROVED. "
    "If not, say in a few sentences what went wrong, and what to do differently on the next "
    "attempt at this same task."
)
_LESSONS = "You have failed at this task before. Your lessons from that:"

ROUTER = "router"
SHOWN_CHARS = 8_000
_QUESTION = "<input>\n{}\n</input>\n\nReply with the number of one expert, from 1 to {}."


@dataclass(frozen=True)
class SolverInput:
    """One task, and the plain way to attempt it. `home` is the key that takes further text."""

    task: Task
    artifact: Artifact
    home: str
    plain: Solver
    reach: SolverContext

    @property
    def instructions(self) -> str:
        return self.artifact.get(self.home, "")

    async def attempt(self, more: str = "", instructions: str | None = None) -> str:
        text = self.instructions if instructions is None else instructions
        changed = Diff({self.home: insert_line(text, f"\n{more}") if more else text})
        return await self.plain(self.artifact.apply(changed), self.task, self.reach)


class SolverWrapper(ABC):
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
    async def solve(self, case: SolverInput) -> str: ...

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

        async def solve(artifact: Artifact, task: Task, reach: SolverContext) -> str:
            attempts: list[tuple[str, str]] = []  # each as it was shown, and with its score

            async def attempt(changed: Artifact, asked: Task, _: SolverContext) -> str:
                output = await plain(changed, replace(asked, gold=task.gold), reach)
                attempts.append((shown := _unscored(output), output))
                return shown

            case = SolverInput(
                replace(task, gold=None), artifact, home, attempt, _NoRewardContext(reach)
            )
            chosen = await self.solve(case)
            return next((output for shown, output in attempts if shown is chosen), chosen)

        return solve

    async def ask(self, case: SolverInput, *paragraphs: str) -> str:
        messages = [{"role": "user", "content": "\n\n".join(filter(None, paragraphs))}]
        return (await case.reach.model(self.role, messages)).text.strip()

    def __call__(self, task: str | Task, instructions: str | Mapping[str, str] = "") -> str:
        """The answer to one task, with no run."""
        texts = {PROMPT: instructions} if isinstance(instructions, str) else instructions
        task = restrict_fillable_fields(as_task(task), find_placeholders("\n".join(texts.values())))
        case = SolverInput(task, Artifact(texts), PROMPT, _by_the_model, _StandaloneContext(self))
        return run_without_loop(self.solve(case))


def as_task(task: str | Task) -> Task:
    if not isinstance(task, str | Task):
        raise InputError(f"Give the task as text, or as a Task, not {task!r:.60}.")
    return Task(task) if isinstance(task, str) else task


def run_without_loop(work: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that never has to wait. It needs no event loop."""
    try:
        work.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("It waited.")


def complete_chat(model: Any, messages: Sequence[Message]) -> str:
    """`model` may be a plain function from text to text."""
    if hasattr(model, "answer"):
        return str(model.answer(messages))
    if iscoroutinefunction(model):
        raise InputError("Outside a run, a model cannot be an async function. Give a plain one.")
    return str(model("\n\n".join(message["content"] for message in messages)) or "")


async def _by_the_model(artifact: Artifact, task: Task, reach: SolverContext) -> str:
    return (await reach.model("run", LLMAgent.messages(artifact[PROMPT], task))).text.strip()


def _unscored(output: str) -> str:
    """An environment's score comes with the output."""
    if isinstance(output, Output) and output.trajectory:
        return Output.of(replace(output.trajectory, score=None), output)
    return output


def _own_check(reward: Reward | None) -> Reward:
    if reward is None:
        raise InputError("A solver is not told the run's reward. Give it a check of its own.")
    return reward


@dataclass(frozen=True)
class _NoRewardContext:
    reach: SolverContext

    async def model(self, role: str, messages: Sequence[Message]) -> Reply:
        return await self.reach.model(role, messages)

    async def effect(self, name: str, *arguments: Any) -> Any:
        return await self.reach.effect(name, *arguments)

    async def score(self, task: Task, output: str, reward: Reward | None = None) -> Score:
        return await self.reach.score(task, output, _own_check(reward))


@dataclass(frozen=True)
class _StandaloneContext:
    wrapper: SolverWrapper

    async def model(self, role: str, messages: Sequence[Message]) -> Reply:
        return Reply(complete_chat(self.wrapper.model, messages))

    async def effect(self, name: str, *arguments: Any) -> Any:
        found = self.wrapper.lookups[name](*arguments)
        return await found if isawaitable(found) else found

    async def score(self, task: Task, output: str, reward: Reward | None = None) -> Score:
        given = _own_check(reward)(task, output)
        return given if isinstance(given, Score) else Score(float(given))


def _told(case: SolverInput) -> list[str]:
    return [_block("instructions", case.instructions), _block("task", case.task.prompt)]


class SelfRefine(SolverWrapper):
    """Drafts, then has `model` critique and the draft revised, until it approves or `rounds` end.

    Call it with a task, or pass it to `evolve` as `solver`. It sees no score or gold answer.
    """

    def __init__(self, model: Any, *, rounds: int = 4) -> None:
        super().__init__(model)
        check_number("rounds", rounds, 1, MAX_ROUNDS, whole=True)
        self.rounds = rounds

    def __repr__(self) -> str:
        return f"SelfRefine(rounds={self.rounds})"

    @property
    def calls(self) -> int:
        return 1 + 2 * self.rounds

    async def solve(self, case: SolverInput) -> str:
        draft = await case.attempt()
        for _ in range(self.rounds):
            critique = await self.ask(case, *_told(case), _block("draft", draft), _CRITIQUE)
            if not critique or states_keyword(critique, "APPROVED"):
                break
            shown = _REVISE, _block("draft", draft), _block("review", critique)
            draft = await case.attempt("\n".join(shown))
        return draft


class Reflexion(SolverWrapper):
    """Tries up to `trials` times. After each failure `model` writes a lesson for the next tries.

    `check(task, output)` gives a reward or a `Score`, whose feedback is shown. A reward of
    `success` passes. Without a check, `model` judges each attempt. In a run, neither is given the
    gold answer.
    """

    def __init__(
        self,
        model: Any,
        *,
        check: Reward | None = None,
        trials: int = 5,
        lessons: int = 3,
        success: float = 1.0,
    ) -> None:
        super().__init__(model)
        if check is not None and not callable(check):
            raise InputError(f"check must be a function, check(task, output), not {check!r:.60}.")
        check_number("trials", trials, 1, MAX_ROUNDS, whole=True)
        check_number("lessons", lessons, 1, MAX_ROUNDS, whole=True)
        check_number("success", success, 0, 1)
        self.check, self.trials, self.lessons, self.success = check, trials, lessons, success

    def __repr__(self) -> str:
        settings = f"trials={self.trials}, lessons={self.lessons}, success={self.success:g}"
        return f"Reflexion({'check=..., ' if self.check else ''}{settings})"

    @property
    def calls(self) -> int:
        return 2 * self.trials - 1

    async def solve(self, case: SolverInput) -> str:
        lessons: list[str] = []
        output = await case.attempt()
        for _ in range(self.trials - 1):
            if (lesson := await self._lesson(case, output, self._recent(lessons))) is None:
                break
            lessons.append(lesson)
            output = await case.attempt(self._recent(lessons))
        return output

    async def _lesson(self, case: SolverInput, output: str, recent: str) -> str | None:
        """None if the attempt passes."""
        if self.check is None:
            review = await self.ask(case, *_told(case), recent, _block("draft", output), _JUDGE)
            return None if not review or states_keyword(review, "APPROVED") else review
        score = await case.reach.score(case.task, output, self.check)
        if score.reward >= self.success:
            return None
        signal = filter(None, [f"Reward: {score.reward:.2g}", score.feedback, score.trace])
        tried = _block("attempt", output), _block("result", "\n".join(signal))
        return await self.ask(case, *_told(case), recent, *tried, _REFLECT)

    def _recent(self, lessons: list[str]) -> str:
        return "\n- ".join([_LESSONS, *lessons[-self.lessons :]]) if lessons else ""


def expert_key(index: int) -> str:
    return f"expert {index + 1}"


async def route(router: str, experts: int, text: str, reach: SolverContext) -> tuple[int, str]:
    """An expert's index and, if the router's reply stayed unreadable after one repair, why.

    The input must still be answered then, so its expert is drawn by chance, the same each time.
    """

    async def ask(*paragraphs: str) -> str:
        chat = [{"role": "user", "content": "\n\n".join(paragraphs)}]
        return split_reasoning((await reach.model(ROUTER, chat)).text)[0]

    def read(reply: str) -> int:
        if (number := read_choice(reply, "expert", experts)) is None:
            raise unreadable_error(f"single number from 1 to {experts}", reply)
        return number - 1

    question = _QUESTION.format(truncate(text, SHOWN_CHARS), experts)
    try:
        return await ask_for(read, ask, router, question), ""
    except Rejected as fault:
        if fault.reason != "unreadable":
            raise
        return Random(text).randrange(experts), f"{fault.detail}, so an expert was drawn by chance"


class RouterSolver(SolverWrapper):
    role = ROUTER
    needs = frozenset({ROUTER, expert_key(0)})

    @property
    def calls(self) -> int:
        return 2

    async def solve(self, case: SolverInput) -> str:
        texts = case.artifact
        experts = sum(expert_key(n) in texts for n in range(len(texts)))
        chosen, fault = await route(texts[ROUTER], experts, case.task.prompt, case.reach)
        if fault:
            warnings.warn("The router named no expert, so one was drawn by chance.", stacklevel=2)
        return await case.attempt(instructions=texts[expert_key(chosen)])
