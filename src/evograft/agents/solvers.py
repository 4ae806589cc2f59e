"""Self-Refine and Reflexion: they improve one answer, and carry nothing to the next task."""

from __future__ import annotations

from functools import partial
from typing import Any

from evograft.agents.wrappers import Case, Wrapper
from evograft.core.errors import InputError, check_number
from evograft.core.parsing import says
from evograft.core.protocols import Reward
from evograft.core.text import block

MOST_ROUNDS = 100
_block = partial(block, limit=20_000)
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


def _told(case: Case) -> list[str]:
    return [_block("instructions", case.instructions), _block("task", case.task.prompt)]


class SelfRefine(Wrapper):
    """Drafts, then has `model` critique and the draft revised, until it approves or `rounds` end.

    Call it with a task, or pass it to `evolve` as `solver`. It sees no score or gold answer.
    """

    def __init__(self, model: Any, *, rounds: int = 4) -> None:
        super().__init__(model)
        check_number("rounds", rounds, 1, MOST_ROUNDS, whole=True)
        self.rounds = rounds

    def __repr__(self) -> str:
        return f"SelfRefine(rounds={self.rounds})"

    @property
    def calls(self) -> int:
        return 1 + 2 * self.rounds

    async def solve(self, case: Case) -> str:
        draft = await case.attempt()
        for _ in range(self.rounds):
            critique = await self.ask(case, *_told(case), _block("draft", draft), _CRITIQUE)
            if not critique or says(critique, "APPROVED"):
                break
            shown = _REVISE, _block("draft", draft), _block("review", critique)
            draft = await case.attempt("\n".join(shown))
        return draft


class Reflexion(Wrapper):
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
        check_number("trials", trials, 1, MOST_ROUNDS, whole=True)
        check_number("lessons", lessons, 1, MOST_ROUNDS, whole=True)
        check_number("success", success, 0, 1)
        self.check, self.trials, self.lessons, self.success = check, trials, lessons, success

    def __repr__(self) -> str:
        settings = f"trials={self.trials}, lessons={self.lessons}, success={self.success:g}"
        return f"Reflexion({'check=..., ' if self.check else ''}{settings})"

    @property
    def calls(self) -> int:
        return 2 * self.trials - 1

    async def solve(self, case: Case) -> str:
        lessons: list[str] = []
        output = await case.attempt()
        for _ in range(self.trials - 1):
            if (lesson := await self._lesson(case, output, self._recent(lessons))) is None:
                break
            lessons.append(lesson)
            output = await case.attempt(self._recent(lessons))
        return output

    async def _lesson(self, case: Case, output: str, recent: str) -> str | None:
        """None if the attempt passes."""
        if self.check is None:
            review = await self.ask(case, *_told(case), recent, _block("draft", output), _JUDGE)
            return None if not review or says(review, "APPROVED") else review
        score = await case.reach.score(case.task, output, self.check)
        if score.reward >= self.success:
            return None
        signal = filter(None, [f"Reward: {score.reward:.2g}", score.feedback, score.trace])
        tried = _block("attempt", output), _block("result", "\n".join(signal))
        return await self.ask(case, *_told(case), recent, *tried, _REFLECT)

    def _recent(self, lessons: list[str]) -> str:
        return "\n- ".join([_LESSONS, *lessons[-self.lessons :]]) if lessons else ""
