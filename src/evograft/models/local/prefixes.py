"""Which tokens have their keys and values in the cache, and where."""

from __future__ import annotations

from collections import OrderedDict


class PrefixTree:
    """Gives each distinct prefix a slot, so prompts that start alike share their first slots.

    A path is the slots of one text, and holds them until it is released. The slot that has been
    idle longest is reused first. It is always a leaf, because paths are released from the tip.
    Each version of a network has a `root` of its own, below 0, since they can share nothing.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: dict[tuple[int, int], int] = {}
        self._edges: dict[int, tuple[int, int]] = {}
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def held(self) -> int:
        return len(self._holders)

    def held_prefix(self, tokens: list[int], root: int = -1) -> int:
        """How many of the leading tokens are in slots that some path holds already."""
        slot = root
        for count, token in enumerate(tokens):
            slot = self._slots.get((slot, token), root)
            if slot not in self._holders:
                return count
        return len(tokens)

    def extend(self, path: list[int], token: int, root: int = -1) -> bool:
        """Add the token's slot to the path, and say whether the slot has yet to be filled."""
        edge = path[-1] if path else root, token
        new = edge not in self._slots
        if new:
            slot = self._free_slot()
            self._slots[edge], self._edges[slot] = slot, edge
        slot = self._slots[edge]
        self._idle.pop(slot, None)
        self._holders[slot] = self._holders.get(slot, 0) + 1
        path.append(slot)
        return new

    def release(self, path: list[int]) -> None:
        for slot in reversed(path):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                del self._holders[slot]
                self._idle[slot] = None

    def _free_slot(self) -> int:
        if len(self._edges) < self.capacity:
            return len(self._edges)
        slot, _ = self._idle.popitem(last=False)
        del self._slots[self._edges[slot]]
        return slot
