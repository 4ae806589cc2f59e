"""Where new text goes in a prompt: instructions first, then worked examples, then the input."""

from __future__ import annotations

import re
from collections.abc import Container

from evograft.core.examples import OPENING, marked
from evograft.core.parsing import is_fence, unescaped
from evograft.core.task import Rollout
from evograft.core.text import PLACEHOLDER, appended, words

_HEADING = re.compile(r"(#{1,6}) |\*\*[^*]+\*\*:? *$")
_BOLD_LEVEL = 7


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


def line_quoted(text: str, anchor: str) -> int | None:
    """The number, from 0, of the line that `anchor` quotes in whole, by its start or in part.

    Letter case, punctuation and Markdown are ignored, and a heading wins a tie.
    """
    if not (wanted := " ".join(words(unescaped(anchor, text).strip().rpartition("\n")[2]))):
        return None
    lines, levels, ranks = text.split("\n"), _headings(text), []
    for number, line in enumerate(lines):
        if f" {wanted}" in f" {(said := ' '.join(words(line)))}":
            is_exact, is_prefix = line.strip() == anchor, said.startswith(wanted)
            ranks.append((said == wanted, is_prefix, number in levels, is_exact, -number))
    return -max(ranks)[-1] if ranks else None


def with_line_after(text: str, line: str, number: int) -> str:
    """Puts `line` below the line of this number or, if that is a heading, at its section's end.

    A rule goes before any subsection, since it would be read as part of that. A new heading goes
    after the subsections.
    """
    lines, levels = text.split("\n"), _headings(text)
    if number not in levels:
        return "\n".join([*lines[: number + 1], line, *lines[number + 1 :]])
    own = _headings(line).get(0)
    deepest = max(levels[number], own or 6)
    end = next((n for n, level in levels.items() if n > number and level <= deepest), len(lines))
    section, line = "\n".join(lines[number:end]), f"\n{line}" if own else line
    body = section.rstrip("\n")
    last = end == len(lines) or f"\n\n{OPENING}" in body
    grown = with_line(body, line) if last else appended(body, line)
    return "\n".join([*lines[:number], grown + section[len(body) :], *lines[end:]])


def _headings(text: str) -> dict[int, int]:
    """The level of each heading outside fences and worked examples, by its line's number."""
    levels, fenced, example = {}, False, False
    for number, line in enumerate(text.split("\n")):
        example = line == "<example>" or (example and line != "</example>")
        fenced ^= is_fence(line) and not example
        if not fenced and not example and (found := _HEADING.match(line)):
            levels[number] = len(found[1]) if found[1] else _BOLD_LEVEL
    return levels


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
