"""MLEvolve's graph search: a tree that carries the rewards, and references across its branches.

A worker goes on from its own child until a reward is backpropagated, and then selects again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random

from evograft.core.artifact import Artifact
from evograft.core.settings import real, whole
from evograft.search.archives import expansions
from evograft.search.archives.lessons import lesson_of
from evograft.search.archives.tree import Tree
from evograft.search.population.archive import Archive, Choice, Graft, Yield
from evograft.search.population.members import GRAFT, START, Member, Population, by_rank

OURS = 1  # the `home` of a child that this archive asked for
MISSES = 3  # at beating a chain's best; the next ends the chain
DEBUGS, MOST_DEBUGS = 3, 20
FIRST_C, LAST_C, C_STEP, C_HELD = 1.414, 0.5, 0.01, 45
POOL_AT = 0.85  # of the run, since a run that its time ends has none left for an ensemble


@dataclass(frozen=True)
class Settings:
    drafts: int = whole(5, 1, 1_000)
    children: int = whole(3, 1, 1_000)
    top_children: int = whole(10, 1, 1_000)
    margin: float = real(0.0001, 0, 1e12)
    review: bool = True
    ensemble: int = whole(5, 0, 20)


@dataclass
class _State:
    tree: Tree = field(default_factory=Tree)
    expanding: list[int] = field(default_factory=list)
    continuing: list[int] = field(default_factory=list)
    ensembles: list[int] = field(default_factory=list)
    cooled_from: int | None = None  # the size of the tree when exploration began to fall
    aggregations: int = 0
    pooled: bool = False


class Graph(Archive[_State]):
    def __init__(
        self, settings: Settings, ensemble: Callable[[Sequence[str]], str | None] | None = None
    ) -> None:
        self._settings, self._ensemble, self.state = settings, ensemble, _State()

    @property
    def tree(self) -> Tree:
        return self.state.tree

    def held(self) -> Collection[int]:
        return {*self.tree.nodes, *self.state.ensembles}

    def exploration(self) -> float:
        steps = len(self.tree.nodes) - (self.state.cooled_from or len(self.tree.nodes))
        return max(LAST_C, FIRST_C - C_STEP * steps)

    def choose(self, population: Population, random: Random) -> Choice | None:
        state, size = self.state, len(self.tree.nodes)
        if state.cooled_from is None and (size >= C_HELD or population.spent >= 0.3):
            state.cooled_from = size
        if choice := self._next(population, random):
            state.expanding.append(choice.parent)
        return choice and replace(choice, home=OURS)

    def _next(self, population: Population, random: Random) -> Choice | None:
        state, tree = self.state, self.tree
        if state.continuing:
            return expansions.expand(tree, population, state.continuing.pop(0), random)
        if choice := expansions.aggregate(tree, population, state.aggregations):
            state.aggregations += 1
            return choice
        top = self.top(population)
        if random.random() < max(0.2, 1 - 4 * (population.spent - 0.5)) or not top:
            locked = {tree[number].branch for number in state.expanding}
            found = tree.descend(self.exploration(), partial(self._has_room, population), locked)
            if found is not None:
                return expansions.expand(tree, population, found, random)
            if state.expanding:
                return None
        top = top or population.ranked(tree.nodes)[:1]  # every limit is reached, so lift one
        return expansions.expand(tree, population, by_rank(top, random), random, from_top=True)

    def _children(self, number: int) -> int:
        return len(self.tree[number].children) + self.state.expanding.count(number)

    def _has_room(self, population: Population, number: int) -> bool:
        limit = 1 if population[number].evaluation.failure else self._settings.children
        limit = self._settings.drafts if number == START else limit
        return self._children(number) < limit and not self.tree[number].terminal

    def top(self, population: Population) -> list[int]:
        """The leaders that may have more children, with a cap on those of one branch."""
        size, cap = (5, 3) if population.spent < 0.7 else (3, 2)
        found: list[int] = []
        taken = Counter[int]()
        for number in population.ranked(population.working(self.tree.nodes.keys() - {START})):
            taken[branch := self.tree[number].branch] += 1
            if taken[branch] <= cap and len(found) < size:
                found.append(number)
        return [number for number in found if self._children(number) < self._settings.top_children]

    def hear(self, population: Population, choice: Choice, notes: Mapping[str, str]) -> Yield:
        if choice.home == OURS:
            self.state.expanding.remove(choice.parent)
        return ()

    def admit(self, population: Population, member: Member, random: Random) -> Yield:
        state, number = self.state, member.number
        if member.author == GRAFT:
            state.ensembles.append(number)
            return ()
        record = all(population.beats(number, other) for other in self.tree.nodes)
        # The search's own repair, when nothing works any more, may be of an ensemble.
        self.tree.add(number, START if member.parent in state.ensembles else member.parent)
        if member.parent is None:
            return ()
        if member.home == OURS:
            state.expanding.remove(member.parent)
        if self._ends_chain(population, number) or self._is_forced(population, number, random):
            self.tree.backpropagate(number, reward(population, member, record))
        else:
            state.continuing.append(number)
        pools = population.spent >= POOL_AT and not state.pooled
        state.pooled |= pools
        return [*lesson_of(population, member), *(self.conclude(population) if pools else ())]

    def _ends_chain(self, population: Population, number: int) -> bool:
        node = self.tree[number]
        above = self.tree[node.parent or START]
        node.champion = above.champion
        if population[number].evaluation.failure:
            node.debugs = (above.debugs + 1) * (population[number].author == expansions.DEBUG)
            node.terminal = node.debugs >= MOST_DEBUGS
            return node.debugs >= DEBUGS
        if node.champion is None or population.beats(number, node.champion, self._settings.margin):
            node.champion = number
        else:
            self.tree[node.champion].misses += 1
            node.terminal = self.tree[node.champion].misses > MISSES
        return node.terminal

    def _is_forced(self, population: Population, number: int, random: Random) -> bool:
        """Late in a run, a chain that does not lead gives up its worker sooner."""
        branch = self.tree.branches()[self.tree[number].branch]
        if all(population.beats(number, other) for other in branch[-4:-1]):
            return False
        if population.spent >= 0.8 and random.random() < 0.5:
            return True
        return population.spent >= 0.4 and len(branch) % 3 == 0

    def conclude(self, population: Population) -> Sequence[Graft]:
        """Ensembles of the best two, three and so on, which are evaluated like any child."""
        best = population.ranked(population.working(self.tree.nodes))[: self._settings.ensemble]
        grafts = []
        for size in range(2, len(best) + 1):
            files = [file for number in best[:size] for file in population[number].artifact.items()]
            if self._ensemble and (text := self._ensemble([code for _, code in files])):
                names = ", ".join(f"#{number}" if number else "the start" for number in best[:size])
                grafts.append(Graft(Artifact({files[0][0]: text}), best[0], f"Pool {names}", True))
        return grafts


def reward(population: Population, member: Member, record: bool) -> float:
    if member.evaluation.failure:
        return -1.0
    if not member.parent:
        return 1.5 * record
    return 1.5 * record + (1.5 if population[member.parent].evaluation.failure else 1.0)
