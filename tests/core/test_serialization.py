from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Generic, Literal, NamedTuple, NewType, Optional, TypedDict, TypeVar

import pytest

from evograft.core.artifact import Artifact
from evograft.core.serialization import dumps, loads
from evograft.core.task import Score, Task
from evograft.methods.routine import Proposal

T = TypeVar("T")
Number = NewType("Number", int)
ONE, TWO = (Proposal(Artifact({"text": text}), n) for n, text in enumerate("ab"))


class Phase(Enum):
    EARLY = "early"
    LATE = 2


class Scored(NamedTuple):
    score: float
    proposal: Proposal


class Entry(TypedDict):
    best: Proposal


@dataclass
class Node:
    proposal: Proposal
    children: "list[Node]" = field(default_factory=list)


@dataclass
class Box(Generic[T]):
    items: list[T]
    first: T


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (list[tuple[float, Proposal]], [(0.5, ONE), (1.0, TWO)]),
        (tuple[Proposal, int, tuple[str, ...]], (ONE, 1, ("a", "b"))),
        (dict[int, list[tuple[Proposal, set[int]]]], {3: [(ONE, {1, 2})]}),
        (dict[tuple[int, str], Proposal], {(1, "a"): ONE}),
        (dict[bool, int], {False: 1, True: 2}),
        (dict[int | None, int], {None: 1, 4: 2}),
        (dict[Number, int], {4: 1}),
        (dict[Literal["1", "b"], int], {"1": 1, "b": 2}),
        (dict[Any, int], {"1": 1}),
        (dict[Phase, Phase], {Phase.EARLY: Phase.LATE, Phase.LATE: Phase.EARLY}),
        (list[None | Proposal], [None, ONE]),  # noqa: RUF036
        (list[Optional[Scored]], [Scored(0.5, ONE), None]),  # noqa: UP045
        (list[str | Proposal | Node | tuple[int, int]], ["a", ONE, Node(TWO), (1, 2)]),
        (set[Proposal], {ONE, TWO}),
        (deque[Scored], deque([Scored(1.0, TWO)])),
        (Counter[int], Counter({1: 2})),
        (defaultdict[str, list[Proposal]], defaultdict(list, a=[ONE])),
        (Entry, {"best": ONE}),
        (Node, Node(ONE, [Node(TWO)])),
        (Box[Proposal], Box([ONE], TWO)),
        (tuple, (1, "a")),
    ],
)
def test_a_state_comes_back_as_it_was_saved(kind, value):
    again = loads(kind, dumps(value))
    assert (again, type(again)) == (value, type(value))


def test_a_task_of_plain_text_is_saved_without_its_empty_attachments():
    saved = '{"prompt":"Why?","gold":"So.","group":null,"fields":{}}'
    assert dumps(Task("Why?", "So.")) == saved
    assert loads(Score | Task, saved) == Task("Why?", "So.")
