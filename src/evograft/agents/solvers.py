"""Solvers that take several model calls to answer a task: Self-Refine, Reflexion and a router.

A solver improves one answer, and carries nothing over to the next task.
"""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from random import Random
from typing import Any, ClassVar, TypeVar

from evograft.agents.llm import LLMAgent, default_prompt_role
from evograft.core.artifact import Artifact, Diff
from evograft.core.attachments import join_as_text
from evograft.core.chat import Message, Reply
from evograft.core.errors import InputError, Rejected, check_number
from evograft.core.parsing import read_choice, split_reasoning, states_keyword
from evograft.core.prompts import PromptFormat
from evograft.core.protocols import Reward, Solver, SolverContext
from evograft.core.task import Output, Score, Task
from evograft.core.text import tag_block, truncate
from evograft.operators.ask import ask_for, unreadable_error
from evograft.operators.edits import insert_line

T = TypeVar("T")
PROMPT, ROUTER = "prompt", "router"  # keys of an artifact
MAX_ROUNDS = 100
ROUTED_CHARS = 8_000  # of an input, as the router sees it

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
_ROUTE = "<input>\n{}\n</input>\n\nReply with the number of one expert, from 1 to {}."


@dataclass(frozen=True)
class SolverInput:
    """The task that a solver is given, with a way to make one plain attempt at it.

    `key` names the part of the artifact that holds the instructions.
    """

    task: Task
    artifact: Artifact
    key: str
    inner: Solver
    context: SolverContext

    @property
    def instructions(self) -> str:
        return self.artifact.get(self.key, "")

    async def attempt(self, more: str = "", instructions: str | None = None) -> str:
        """Answer the task once, with `more` added to its instructions or to those given."""
        text = self.instructions if instructions is None else instructions
        changed = Diff({self.key: insert_line(text, f"\n{more}") if more else text})
        return await self.inner(self.artifact.apply(changed), self.task, self.context)


class SolverWrapper(ABC):
    """The base of solvers that wrap plain attempts in further calls, in a run or outside one."""

    role: ClassVar[str] = "solver"  # under which a run records the calls of `model`
    needs: ClassVar[frozenset[str]] = frozenset({PROMPT})  # the keys that its artifact must have

    def __init__(self, model: Any) -> None:
        if not callable(model):
            raise InputError(
                f"{type(self).__name__} takes a model, such as openai_compatible(...), "
                f"not {model!r:.60}."
            )
        self.model = model

    def __call__(self, task: str | Task, instructions: str | Mapping[str, str] = "") -> str:
        """Answer one task, outside any run."""
        texts = {PROMPT: instructions} if isinstance(instructions, str) else instructions
        task, role = as_task(task), default_prompt_role(self.model)
        task = PromptFormat.read("\n".join(texts.values()), task, role).attach(task)
        case = SolverInput(task, Artifact(texts), PROMPT, _ask_once, _StandaloneContext(self))
        return run_without_loop(self.solve(case))

    @abstractmethod
    async def solve(self, case: SolverInput) -> str:
        """Return the answer to one task."""

    @property
    @abstractmethod
    def calls(self) -> int:
        """The number of calls that a budget should allow for one task."""

    @property
    def caveats(self) -> list[str]:
        """Sentences that qualify a score which was measured with this solver."""
        return []

    @property
    def lookups(self) -> Mapping[str, Callable[..., Any]]:
        """The free functions that `solve` calls through its context, by name."""
        return {}

    def wrap(self, inner: Solver, key: str) -> Solver:
        """Return a solver for a run, which makes its plain attempts with `inner`.

        `solve` gets only what it would have in real use: no gold answer, reward or environment's
        score. Otherwise the reported score would not hold there.
        """

        async def solve(artifact: Artifact, task: Task, context: SolverContext) -> str:
            attempts: list[tuple[str, str]] = []  # each output without its score, and with it

            async def attempt(changed: Artifact, asked: Task, _: SolverContext) -> str:
                output = await inner(changed, replace(asked, gold=task.gold), context)
                attempts.append((shown := _without_score(output), output))
                return shown

            blind = replace(task, gold=None)
            case = SolverInput(blind, artifact, key, attempt, _NoRewardContext(context))
            chosen = await self.solve(case)
            return next((output for shown, output in attempts if shown is chosen), chosen)

        return solve

    async def review(self, case: SolverInput, *paragraphs: str) -> str:
        """Show `model` the instructions, the task with its attachments, and then `paragraphs`."""
        shown = _block("instructions", case.instructions), _block("task", case.task.prompt)
        request = case.task.with_prompt("\n\n".join(filter(None, [*shown, *paragraphs])))
        return (await case.context.model(self.role, request.to_messages())).text.strip()


class SelfRefine(SolverWrapper):
    """A solver that drafts an answer, and then has it critiqued and revised.

    It sees no score or gold answer. Call it with a task, or pass it to `evolve` as `solver`.

    Args:
        model: Writes the critiques. Outside a run, it also writes the drafts.
        rounds: The most revisions. It stops sooner if a critique approves the draft.

    Example:
        SelfRefine(model, rounds=2)("Write a haiku about rain.")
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
            critique = await self.review(case, _block("draft", draft), _CRITIQUE)
            if not critique or states_keyword(critique, "APPROVED"):
                break
            shown = _REVISE, _block("draft", draft), _block("review", critique)
            draft = await case.attempt("\n".join(shown))
        return draft


class Reflexion(SolverWrapper):
    """A solver that tries again after each failure, with lessons drawn from the earlier attempts.

    In a run, neither `model` nor `check` is given the gold answer.

    Args:
        model: Writes the lessons, and judges each attempt if there is no `check`.
        check: `check(task, output)` returns a reward, or a `Score` whose feedback is shown.
        trials: The most attempts.
        lessons: How many of the latest lessons an attempt is shown.
        success: The reward at which an attempt passes.

    Example:
        Reflexion(model, check=lambda task, output: "def " in output)("Write fizzbuzz.")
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
        recent = ""
        output = await case.attempt()
        for _ in range(self.trials - 1):
            if (lesson := await self._draw_lesson(case, output, recent)) is None:
                break
            lessons.append(lesson)
            recent = "\n- ".join([_LESSONS, *lessons[-self.lessons :]])
            output = await case.attempt(recent)
        return output

    async def _draw_lesson(self, case: SolverInput, output: str, recent: str) -> str | None:
        """Return a lesson from a failed attempt, or None if the attempt passes."""
        if self.check is None:
            verdict = await self.review(case, recent, _block("draft", output), _JUDGE)
            return None if not verdict or states_keyword(verdict, "APPROVED") else verdict
        score = await case.context.score(case.task, output, self.check)
        if score.reward >= self.success:
            return None
        signal = filter(None, [f"Reward: {score.reward:.2g}", score.feedback, score.trace])
        tried = _block("attempt", output), _block("result", "\n".join(signal))
        return await self.review(case, recent, *tried, _REFLECT)


class RouterSolver(SolverWrapper):
    """A solver whose router prompt picks one of several expert prompts for each input."""

    role = ROUTER
    needs = frozenset({ROUTER, "expert 1"})

    @property
    def calls(self) -> int:
        return 2

    async def solve(self, case: SolverInput) -> str:
        texts = case.artifact
        experts = sum(expert_key(n) in texts for n in range(len(texts)))
        chosen, fault = await route(texts[ROUTER], experts, case.task.prompt, case.context)
        if fault:
            warnings.warn("The router named no expert, so one was drawn by chance.", stacklevel=2)
        return await case.attempt(instructions=texts[expert_key(chosen)])


def expert_key(index: int) -> str:
    """Return the artifact's key for the expert with this index, which counts from 0."""
    return f"expert {index + 1}"


async def route(router: str, experts: int, text: str, context: SolverContext) -> tuple[int, str]:
    """Return the index of the expert for `text` and, if the router named none, the reason.

    If the reply is still unreadable after one repair, the input must be answered all the same. Its
    expert is then drawn at random, seeded by the text.
    """

    async def ask(*paragraphs: str) -> str:
        chat = [{"role": "user", "content": "\n\n".join(paragraphs)}]
        return split_reasoning((await context.model(ROUTER, chat)).text)[0]

    def read(reply: str) -> int:
        if (number := read_choice(reply, "expert", experts)) is None:
            raise unreadable_error(f"single number from 1 to {experts}", reply)
        return number - 1

    question = _ROUTE.format(truncate(text, ROUTED_CHARS), experts)
    try:
        return await ask_for(read, ask, router, question), ""
    except Rejected as fault:
        if fault.reason != "unreadable":
            raise
        return Random(text).randrange(experts), f"{fault.detail}, so an expert was drawn by chance"


def as_task(task: str | Task) -> Task:
    """Accept a task as text or as a `Task`."""
    if not isinstance(task, str | Task):
        raise InputError(f"Give the task as text, or as a Task, not {task!r:.60}.")
    return Task(task) if isinstance(task, str) else task


def run_without_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of a coroutine that never suspends, without starting an event loop."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("The coroutine suspended.")


def complete_chat(model: Any, messages: Sequence[Message]) -> str:
    """Return the reply to a chat from a model, or from a plain function from text to text."""
    if hasattr(model, "answer"):
        return str(model.answer(messages))
    if iscoroutinefunction(model):
        raise InputError("Outside a run, a model cannot be an async function. Give a plain one.")
    return str(model(join_as_text(messages)) or "")


async def _ask_once(artifact: Artifact, task: Task, context: SolverContext) -> str:
    return (await context.model("run", LLMAgent.messages(artifact[PROMPT], task))).text.strip()


def _without_score(output: str) -> str:
    """Remove the environment's score from a `ToolAgent`'s output."""
    if isinstance(output, Output) and output.trajectory:
        return Output.from_trajectory(replace(output.trajectory, score=None), output)
    return output


def _require_check(reward: Reward | None) -> Reward:
    if reward is None:
        raise InputError("A solver is not told the run's reward. Give it a check of its own.")
    return reward


@dataclass(frozen=True)
class _NoRewardContext:
    """A run's context for a solver, which refuses to score with the run's reward."""

    context: SolverContext

    async def model(self, role: str, messages: Sequence[Message]) -> Reply:
        return await self.context.model(role, messages)

    async def effect(self, name: str, *arguments: Any) -> Any:
        return await self.context.effect(name, *arguments)

    async def score(self, task: Task, output: str, reward: Reward | None = None) -> Score:
        return await self.context.score(task, output, _require_check(reward))


@dataclass(frozen=True)
class _StandaloneContext:
    """A solver's context outside a run, which calls its model and its functions directly."""

    solver: SolverWrapper

    async def model(self, role: str, messages: Sequence[Message]) -> Reply:
        return Reply(complete_chat(self.solver.model, messages))

    async def effect(self, name: str, *arguments: Any) -> Any:
        found = self.solver.lookups[name](*arguments)
        return await found if isawaitable(found) else found

    async def score(self, task: Task, output: str, reward: Reward | None = None) -> Score:
        given = _require_check(reward)(task, output)
        return given if isinstance(given, Score) else Score(float(given))
