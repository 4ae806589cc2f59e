"""Splits what could be taken out of an artifact into cuts, of which any subset can be applied."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from evograft.core.artifact import Artifact, Diff
from evograft.core.merge import EditHunk, apply_hunks, split_diff
from evograft.core.text import one_line

_PASSAGE = re.compile(
    r"(?m)^(```|~~~)[\s\S]{0,20000}?^\1.*"  # a fenced block
    r"|^<example>\n(?:(?!</?example>$).*+\n)*+</example>$"
    r"|(?P<tag>^[ \t]*+</?\w[^<>\n]*+>[ \t]*$)"  # alone on its line, and of no use to cut alone
    r"|(?:\d+[.)] +)?\S(?:[^\n]|\n(?=[ \t]*[a-z])(?<![.!?:>]\n))*?"  # a sentence, which may wrap
    r"(?:(?<=[.!?]) +(?=[^a-z ])|(?<=[。！？])|$(?!\n[ \t]*[a-z])|(?<=[.!?:>])$)"  # noqa: RUF001
)
_GAP = "\ud800"  # marks where a passage was; no valid text holds a lone surrogate


class TextSpan(NamedTuple):
    key: str
    start: int
    end: int


@dataclass(frozen=True)
class CutSet:
    """Changes to one artifact. `apply` takes their indices, and `summaries` may hold ""."""

    summaries: Sequence[str]
    apply: Callable[[Iterable[int]], Artifact]


def list_deletions(artifact: Artifact, keys: Iterable[str]) -> CutSet:
    """Offer each sentence, fenced block and worked example of these parts, longest first.

    Of two passages that say the same, the later cut gets the blame, so the shorter one stays.
    """
    spans = [
        TextSpan(key, *found.span())
        for key in keys
        for found in _PASSAGE.finditer(artifact[key])
        if not found["tag"]
    ]
    spans.sort(key=lambda span: span.start - span.end)
    summaries = [f'Remove "{one_line(artifact[key][a:b], 160)}"' for key, a, b in spans]
    return CutSet(summaries, partial(_delete, artifact, spans))


def _delete(artifact: Artifact, spans: Sequence[TextSpan], chosen: Iterable[int]) -> Artifact:
    texts = {}
    for key, cut in groupby(sorted(spans[n] for n in chosen), attrgetter("key")):
        edges = [0, *(edge for span in cut for edge in (span.start, span.end)), None]
        kept = (
            artifact[key][start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)
        )
        texts[key] = _close_gaps(_GAP.join(kept))
    return artifact.apply(Diff(texts))


def _close_gaps(text: str) -> str:
    """Remove the lines and the paragraphs that deletions have emptied."""
    paragraphs = []
    for paragraph in text.rstrip("\n").split("\n\n"):
        lines = [
            line.replace(_GAP, "").rstrip() if _GAP in line else line
            for line in paragraph.split("\n")
            if _GAP not in line or line.replace(_GAP, "").strip()
        ]
        paragraphs += ["\n".join(lines)] * bool(lines)
    return "\n\n".join(paragraphs) + "\n" * (text.endswith("\n") and bool(paragraphs))


def split_rewrite(before: Artifact, after: Artifact) -> CutSet:
    """Offer each separable part of a model's rewrite."""
    hunks = split_diff(before, after)
    count = len({part for hunk in hunks for part in hunk.parts})
    return CutSet([""] * count, partial(_apply_parts, before, hunks))


def _apply_parts(before: Artifact, hunks: Sequence[EditHunk], chosen: Iterable[int]) -> Artifact:
    parts = {*chosen}
    return apply_hunks(before, [hunk for hunk in hunks if hunk.parts & parts])
