"""What an archive is: the part of a method that selects parents and admits children."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Generic, NamedTuple, TypeVar

from evograft.core.artifact import Artifact
from evograft.core.notes import Note
from evograft.core.records import dumps, loads
from evograft.search.population.members import Member, Population

State = TypeVar("State")


@dataclass(frozen=True)
class Choice:
    """The next work for a model: a child of `parent` or, on an `errand`, only notes about it.

    `others` are shown beside the parent. With `recall`, the model is also told how the parent's
    earlier children scored. With `whole`, it is asked for whole files rather than edits. `told`
    joins the step's inputs. `home` comes back with the child.
    """

    operator: str
    parent: int
    others: Sequence[int] = ()
    home: int = 0
    recall: bool = False
    whole: bool = False
    errand: bool = False
    told: Mapping[str, Any] = field(default_factory=dict)


class Graft(NamedTuple):
    """A child that takes no model call. One that is `pooled` holds whole programs, unchanged."""

    artifact: Artifact
    parent: int
    summary: str
    pooled: bool = False


Yield = Sequence[Graft | Note]
"""What an archive hands back: children to evaluate, and notes for the run's memory."""


class Archive(ABC, Generic[State]):
    """Holds members by number. All that it learns is in `state`, a dataclass of JSON values."""

    state: State

    @abstractmethod
    def choose(self, population: Population, random: Random) -> Choice | None:
        """Asked only while it holds a member that works. None waits for a step in flight."""

    @abstractmethod
    def admit(self, population: Population, member: Member, random: Random) -> Yield:
        """Told of every evaluated program: failures too, and repairs that it did not choose."""

    @abstractmethod
    def held(self) -> Collection[int]:
        """The members that it may yet use. The population forgets the others."""

    def hear(self, population: Population, choice: Choice, notes: Mapping[str, str]) -> Yield:
        """Told of each choice that left no child, its own or not. A failed one has no `notes`."""
        return ()

    def remove(self, number: int) -> None:
        """The member has failed a recheck, and its evaluation now says so."""
        return

    def conclude(self, population: Population) -> Sequence[Graft]:
        """Last children, once no more are asked for. It must not change the state."""
        return ()

    def checkpoint(self) -> str:
        return dumps(self.state)

    def restore(self, state: str) -> None:
        self.state = loads(type(self.state), state)
