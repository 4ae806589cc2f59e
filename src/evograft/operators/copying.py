"""Tells a lesson from an answer that was only copied down."""

from __future__ import annotations

from collections.abc import Iterable

from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import Rejected
from evograft.core.merge import changes
from evograft.core.task import Task
from evograft.core.text import one_line, words

_MARKS = (" example ", " e g ", " input ")


def refuse_copied_answers(artifact: Artifact, diff: Diff, shown: Iterable[Task]) -> None:
    """A line may hold a task's whole prompt and its answer only if it is marked as an example."""
    pairs = [(words(task.prompt), words(task.gold_text)) for task in shown]
    for change in changes(artifact, artifact.apply(diff)):
        for line in change.added:
            said = _spaced(words(line))
            for prompt, gold in pairs:
                # A prompt of one word is as likely to be a keyword that a real rule would name.
                if len(prompt) < 2 or not gold or _spaced(prompt) not in said:
                    continue
                rest = said.replace(_spaced(prompt), " ", 1)
                if _spaced(gold) in rest and not any(mark in rest for mark in _MARKS):
                    raise Rejected("copied_answer", f"{one_line(line)!r} only copies one answer")


def _spaced(parts: list[str]) -> str:
    return f" {' '.join(parts)} "
