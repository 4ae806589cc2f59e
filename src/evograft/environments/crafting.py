"""A bundled environment of items to gather and craft, in which each tool unlocks the next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from evograft.core.errors import InputError, check_number
from evograft.core.task import Score, Task
from evograft.environments.base import Environment, tool

MAX_COUNT = 64


class CraftingRecipe(NamedTuple):
    """What making an item `uses` up, and what it `needs` held. One with no `uses` is gathered."""

    uses: Mapping[str, int]
    needs: str | None = None


RECIPES = {
    "wood": CraftingRecipe({}),
    "plank": CraftingRecipe({"wood": 1}),
    "stick": CraftingRecipe({"plank": 1}),
    "table": CraftingRecipe({"plank": 4}),
    "wooden_pickaxe": CraftingRecipe({"plank": 3, "stick": 2}, "table"),
    "stone": CraftingRecipe({}, "wooden_pickaxe"),
    "coal": CraftingRecipe({}, "wooden_pickaxe"),
    "torch": CraftingRecipe({"coal": 1, "stick": 1}),
    "stone_pickaxe": CraftingRecipe({"stone": 3, "stick": 2}, "table"),
    "furnace": CraftingRecipe({"stone": 8}, "table"),
    "iron_ore": CraftingRecipe({}, "stone_pickaxe"),
    "iron": CraftingRecipe({"iron_ore": 1, "coal": 1}, "furnace"),
    "iron_pickaxe": CraftingRecipe({"iron": 3, "stick": 2}, "table"),
}


class Crafting(Environment):
    """A crafting game. A task's gold is what must be held at the end, such as `{"torch": 2}`."""

    def tasks(self) -> list[Task]:
        return [Task(f"Get {n} {item}.", {item: n}) for item in RECIPES for n in range(1, 7)]

    def create(self, task: Task) -> None:
        self._inventory: Counter[str] = Counter()

    def observe(self) -> str:
        held = ", ".join(f"{count} {item}" for item, count in self._inventory.items() if count)
        return f"You hold: {held or 'nothing'}. The items are {', '.join(RECIPES)}."

    @tool
    def recipe(self, item: str) -> str:
        """Look up how an item is made."""
        uses, needs = _find_recipe(item)
        parts = " and ".join(f"{count} {part}" for part, count in uses.items())
        way = f"Craft it from {parts}" if uses else "Gather it"
        return f"{way}, while you hold a {needs}." if needs else f"{way}."

    @tool
    def count(self, item: str) -> str:
        """Say how many of an item you hold."""
        return str(self._inventory[item])

    @tool
    def gather(self, item: str, count: int = 1) -> str:
        """Gather a raw material."""
        return self._make(item, count, crafted=False)

    @tool
    def craft(self, item: str, count: int = 1) -> str:
        """Craft an item from what you hold."""
        return self._make(item, count, crafted=True)

    def evaluate(self, task: Task, answer: str) -> Score | None:
        if task.gold is None:
            return None
        if not isinstance(task.gold, Mapping) or not task.gold.keys() <= RECIPES.keys():
            raise InputError(
                f'A crafting task has gold like {{"torch": 2}}, not {task.gold!r:.60}.'
            )
        for item, count in task.gold.items():
            check_number(f"The count of {item}", count, 1, 10_000, whole=True)
        return Score(float(self._inventory >= Counter(task.gold)), self.observe())

    def _make(self, item: str, count: int, crafted: bool) -> str:
        uses, needs = _find_recipe(item)
        if not 1 <= count <= MAX_COUNT:
            raise ValueError(f"count is from 1 to {MAX_COUNT}.")
        cost = Counter({part: each * count for part, each in uses.items()})
        if (
            crafted != bool(uses)
            or (needs and not self._inventory[needs])
            or cost - self._inventory
        ):
            raise ValueError(f"You cannot. For each {item}: {self.recipe(item)}")
        self._inventory -= cost
        self._inventory[item] += count
        return f"You hold {self._inventory[item]} {item}."


def _find_recipe(item: str) -> CraftingRecipe:
    if item not in RECIPES:
        raise ValueError(f"The items are {', '.join(RECIPES)}.")
    return RECIPES[item]
