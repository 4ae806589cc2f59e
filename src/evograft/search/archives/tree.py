"""A tree of programs for Monte Carlo search. Each child of the root begins a branch."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from evograft.search.population.members import START


@dataclass
class Node:
    """`champion` is the best node on the way here, and counts the `misses` at beating it."""

    parent: int | None = None
    branch: int = START
    children: list[int] = field(default_factory=list)
    visits: int = 0
    reward: float = 0.0
    terminal: bool = False
    debugs: int = 0  # in a row, up to this node
    champion: int | None = None
    misses: int = 0


@dataclass
class Tree:
    nodes: dict[int, Node] = field(default_factory=dict)  # in the order of their arrival

    def __getitem__(self, number: int) -> Node:
        return self.nodes[number]

    def add(self, number: int, parent: int | None) -> None:
        self.nodes[number] = node = Node(parent)
        if parent is not None:
            self[parent].children.append(number)
            node.branch = self[parent].branch or number

    def branches(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for number, node in self.nodes.items():
            if number != START:
                found.setdefault(node.branch, []).append(number)
        return found

    def lineage(self, number: int | None) -> Iterator[int]:
        """The node, its parent and so on, up to the root."""
        while number is not None:
            yield number
            number = self[number].parent

    def backpropagate(self, number: int, reward: float) -> None:
        for each in self.lineage(number):
            self[each].visits += 1
            self[each].reward += reward

    def uct(self, number: int, exploration: float) -> float:
        node = self[number]
        if not node.visits:
            return math.inf
        spread = math.log(self[node.parent or START].visits) / node.visits
        return node.reward / node.visits + exploration * math.sqrt(spread)

    def descend(
        self, exploration: float, expandable: Callable[[int], bool], locked: Collection[int]
    ) -> int | None:
        """The first expandable node on the path of highest UCT, backing out of dead ends."""
        stack = [START]
        while stack:
            if expandable(number := stack.pop()):
                return number
            children = [n for n in reversed(self[number].children) if n not in locked]
            stack += sorted(children, key=lambda child: self.uct(child, exploration))
        return None
