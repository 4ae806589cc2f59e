"""Reads grids of digits, as ARC has them, and transforms them in ways that can be undone."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

Grid = Sequence[Sequence[int]]
SYMMETRIES = 8  # of a square: four rotations, each with and without a transposition
COLOURS = tuple(range(10))
_JSON_ROW, _TEXT_ROW = r"\[\s*+\d(?:\s*+,\s*+\d)*+\s*+\]", r"\d(?:(?:, ?| )?\d)++ *+"
_GRID = re.compile(
    rf"(?am)\[\s*+{_JSON_ROW}(?:\s*+,\s*+{_JSON_ROW})*+\s*+\]|^{_TEXT_ROW}(?:\r?\n{_TEXT_ROW})++$"
)


def find_grid(text: str) -> Grid | None:
    """Returns the last grid in a text, as JSON or as lines of digits, if it is a rectangle."""
    if not (found := _GRID.findall(text)):
        return None
    rows = [
        [*map(int, re.findall(r"\d", row))]
        for row in re.split(r"\]" if "[" in found[-1] else "\n", found[-1])
    ]
    rows = [*filter(None, rows)]
    return rows if len({*map(len, rows)}) == 1 else None


def is_grid(text: str) -> bool:
    return bool(_GRID.fullmatch(text.strip()) and find_grid(text.strip()))


def format_grid(grid: Grid, like: str) -> str:
    """Writes a grid in the way that the grid `like` is written."""
    separator = next((each for each in (", ", ",", " ") if each in like.strip()), "")
    if "[" in like:
        return json.dumps(grid, separators=(separator or ",", ":"))
    return "\n".join(separator.join(map(str, row)) for row in grid)


@dataclass(frozen=True)
class GridTransform:
    """One of the symmetries, where 0 changes nothing, and a new number for each colour."""

    symmetry: int = 0
    colours: Sequence[int] = COLOURS

    @classmethod
    def recolouring(cls, symmetry: int, random: Random) -> GridTransform:
        """Shuffles the colours too, except 0, which is the background."""
        return cls(symmetry, (0, *random.sample(COLOURS[1:], len(COLOURS) - 1)))

    def apply(self, text: str) -> str:
        """Transforms a text that is a grid."""
        if self == GridTransform() or not (grid := find_grid(text.strip())):
            return text
        turns, transposes = divmod(self.symmetry, 2)
        grid = _rotate([*zip(*grid, strict=True)] if transposes else grid, turns)
        return format_grid([[self.colours[cell] for cell in row] for row in grid], text)

    def undo(self, grid: Grid) -> Grid:
        turns, transposes = divmod(self.symmetry, 2)
        grid = _rotate(grid, -turns % 4)
        rows = zip(*grid, strict=True) if transposes else grid
        return [[self.colours.index(cell) for cell in row] for row in rows]


def _rotate(grid: Grid, turns: int) -> Grid:
    for _ in range(turns):
        grid = [*zip(*grid[::-1], strict=True)]
    return grid
