"""The programs that a population holds, and where its islands keep them."""

from __future__ import annotations

import json
from typing import NamedTuple

from evograft.core.records import rebuild
from evograft.ledger.journal import Journal
from evograft.report.proposals import Proposal, Proposals
from evograft.search.archives.islands import Ring
from evograft.search.population.members import Population

MOST_ISLANDS, MOST_CELLS = 12, 400
SHADES = 5


class Cell(NamedTuple):
    x: int
    y: int
    shade: int
    number: int
    score: float


class Grid(NamedTuple):
    programs: int
    filled: int
    cells: list[Cell]


class Map(NamedTuple):
    """Each island over the first two features, with the best program of each cell."""

    features: list[str]
    width: int
    height: int
    islands: int
    grids: list[Grid]


class Archive(NamedTuple):
    """Unless it is `current`, `members` holds every program that was ever admitted."""

    current: bool
    members: list[Proposal]
    map: Map | None = None


def archive_of(journal: Journal, proposals: Proposals, sign: int) -> Archive:
    saved = journal.fact("state")
    if saved is None or journal.rows("SELECT 1 FROM turns LIMIT 1"):  # the search has moved on
        kept = [each for each in proposals.all() if each.kind in ("kept", "committed")]
        return Archive(False, sorted(kept, key=lambda each: -sign * (each.score or 0)))
    search = json.loads(json.loads(saved)["search"])
    population, state = rebuild(Population, search["population"]), json.loads(search["archive"])
    state = state.get("ring", state)
    ring = rebuild(Ring, state) if "scales" in state else None
    ranked = population.ranked(n for n in search["held"] if not population[n].evaluation.failure)
    members = [member for number in ranked if (member := proposals.get(number))]
    return Archive(True, members, _map(ring, population, ranked) if ring else None)


def _map(ring: Ring, population: Population, ranked: list[int]) -> Map:
    places = {number: place for place, number in enumerate(ranked)}
    grids = []
    for island in ring.islands[:MOST_ISLANDS]:
        cells: dict[tuple[int, int], Cell] = {}
        for number in population.ranked(island.grid.values()):
            x, y = [*(island.members[number] or []), 0, 0][:2]
            shade = SHADES - SHADES * places[number] // len(ranked)
            cells.setdefault((x, y), Cell(x, y, shade, number, population[number].evaluation.score))
        grids.append(Grid(len(island.members), len(cells), [*cells.values()][:MOST_CELLS]))
    every = [cell for grid in grids for cell in grid.cells]
    width = 1 + max((cell.x for cell in every), default=0)
    height = 1 + max((cell.y for cell in every), default=0)
    return Map([*ring.scales.extremes], width, height, len(ring.islands), grids)
