"""A simulated reflector that can answer every method's questions, given a source of lessons."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

_CASE = re.compile(r"<case>\nInput: (.*?)\n.*?</case>", re.DOTALL)


def last(tag: str, prompt: str) -> str | None:
    found = re.findall(rf"(?s)<{tag}(?: [^>]*)?>\n(.*?)\n</{tag}>", prompt)
    return str(found[-1]) if found else None


def first_failure(prompt: str) -> str | None:
    """The input of the first case that is short of full marks."""
    return next((case[1] for case in _CASE.finditer(prompt) if "Reward: 1\n" not in case[0]), None)


@dataclass(frozen=True)
class Author:
    """Whatever the method, one call gives at most one lesson, on the first failure that it shows.

    `lesson(input)` writes that. `guess(prompt)` is for a rewrite that is shown no failure.
    `review(input, draft)` is a critique, or nothing.
    """

    lesson: Callable[[str], str]
    guess: Callable[[str], str]
    review: Callable[[str, str], str] = lambda text, draft: ""

    def __call__(self, prompt: str) -> str:
        if "already tidy" in prompt:
            return "<no_edit/>"
        if "APPROVED" in prompt:
            found = self.review(last("task", prompt) or "", last("draft", prompt) or "")
            return found or "APPROVED"
        if "That attempt failed" in prompt:
            return self.lesson(last("task", prompt) or "")
        if "<input>" in prompt or "Right expert" in prompt:
            return "1"  # it has no way to tell inputs apart
        if "<memories>" in prompt:
            return "<add/>"
        if "<edits>" in prompt:
            return last("edits", prompt) or ""
        if "<add section" in prompt:
            drawn = re.search(r"<lesson>(.+)</lesson>", prompt)
            return f"<add>{drawn[1]}</add>" if drawn else "NONE"
        failure = first_failure(last("now", prompt) or prompt)
        lesson = self.lesson(failure) if failure else ""
        if "whole new text" in prompt:
            text = last("instructions", prompt) or last("problem", prompt) or ""
            return f"<new>{text}\n{lesson or self.guess(prompt)}</new>"
        if "that one sentence" in prompt:
            return "<new>Add what the instruction lacks.</new>"
        tag = next(tag for tag in ("lesson", "fact", "add", "new") if f"<{tag}>..." in prompt)
        return f"<{tag}>{lesson}</{tag}>" if lesson else "<lesson></lesson>"
