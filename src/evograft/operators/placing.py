"""Where new text goes in a prompt: instructions first, then worked examples, then the input."""

from __future__ import annotations

from collections.abc import Container

from evograft.core.examples import OPENING, marked
from evograft.core.task import Rollout
from evograft.core.text import PLACEHOLDER, appended


def part_blamed(failure: Rollout, parts: Container[str], otherwise: str) -> str:
    named = failure.score and failure.score.component
    return named if named and named in parts else otherwise


def with_line(text: str, line: str) -> str:
    examples = f"\n\n{text}".find(f"\n\n{OPENING}")
    spot = examples if examples >= 0 else _input_paragraph(text)
    if spot is None:
        return appended(text, line)
    above = text[:spot].rstrip("\n")
    return appended(above, line) + (text[len(above) :] if above else f"\n\n{text}")


def with_example(text: str, prompt: str, answer: str) -> str:
    return with_marked(text, marked(prompt, answer))


def with_marked(text: str, example: str) -> str:
    spot = _input_paragraph(text, fallback=0)
    if spot is None:
        return appended(text, f"\n{example}") if text else example
    return f"{text[:spot]}{example}\n\n{text[spot:]}"


def _input_paragraph(text: str, fallback: int | None = None) -> int | None:
    """Where the last paragraph starts, if it has a placeholder; `fallback` if it is alone."""
    last = text.rstrip("\n").rfind("\n\n")
    paragraph = text[last + 2 :] if last >= 0 else text
    if paragraph.startswith(OPENING) or not PLACEHOLDER.search(paragraph):
        return None
    return last + 2 if last >= 0 else fallback
