"""Which of MLEvolve's operators expands a node, and what else of the graph it is shown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from random import Random

from evograft.core.notes import IDEA, PLAN
from evograft.search.archives.lessons import plan_of
from evograft.search.archives.tree import Tree
from evograft.search.population.archive import Choice
from evograft.search.population.briefing import fate
from evograft.search.population.forms import is_rewritable
from evograft.search.population.members import START, Population

DRAFT, DEBUG, IMPROVE = "draft", "debug", "improve"
EVOLUTION, FUSION, AGGREGATION = "evolution", "fusion", "aggregation"
FUSION_CHANCE, MOST_REFERENCES, MOST_STEPS, MOST_AGGREGATIONS = 0.3, 5, 10, 2
_PLANS = {"shown_notes": [PLAN]}


def expand(
    tree: Tree, population: Population, number: int, random: Random, from_top: bool = False
) -> Choice:
    if number == START:
        drafts = _steps(population, tree[START].children[-MOST_STEPS:])
        return Choice(DRAFT, START, whole=is_rewritable(population, START), told={"steps": drafts})
    if population[number].evaluation.failure:
        return Choice(DEBUG, number, told={"shown_notes": [IDEA]})
    branches = tree.branches()
    since = _since_record(population, branches.pop(tree[number].branch))
    trailing = len(population.working(since))
    if trailing < (6 if from_top else 3):
        told = {**_PLANS, "bold": trailing >= 2 or len(since) >= 5}
        return Choice(IMPROVE, number, recall=True, told=told)
    leaders = [n for branch in branches.values() for n in _leaders(population, branch)[:2]]
    if leaders and population.spent >= 0.5 and random.random() < FUSION_CHANCE:
        return Choice(FUSION, number, population.ranked(leaders)[:MOST_REFERENCES], told=_PLANS)
    path = [*islice(tree.lineage(number), MOST_STEPS)][::-1]
    return Choice(EVOLUTION, number, recall=True, told={"steps": _steps(population, path)})


def aggregate(tree: Tree, population: Population, done: int) -> Choice | None:
    """A new branch from the best of every other, if the whole search has stalled past half-time."""
    if done >= MOST_AGGREGATIONS or not 6 / 12 <= population.spent <= 10 / 12:
        return None
    leaders = [_leaders(population, branch) for branch in tree.branches().values()]
    proven = sum(len(each) >= 2 for each in leaders)
    if proven < 2 or len(_since_record(population, [*tree.nodes])) < 4:
        return None
    best = population.ranked(each[0] for each in leaders if each)[:MOST_STEPS]
    return Choice(AGGREGATION, START, best, whole=is_rewritable(population, START), told=_PLANS)


def _leaders(population: Population, numbers: Iterable[int]) -> list[int]:
    return population.ranked(population.working(numbers))


def _since_record(population: Population, numbers: Sequence[int]) -> Sequence[int]:
    record = max(numbers, key=lambda number: population[number].evaluation.rank)
    return numbers[numbers.index(record) + 1 :]


def _steps(population: Population, numbers: Iterable[int]) -> str:
    members = map(population.__getitem__, numbers)
    return "\n".join(f"- {plan_of(each)} -> {fate(each.evaluation)}" for each in members)
