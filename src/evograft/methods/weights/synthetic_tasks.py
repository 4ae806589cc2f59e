"""The tasks that AgentEvolver makes up: their profile, and how they are read and exported."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from evograft.core.chat import format_tool_result
from evograft.core.errors import InputError
from evograft.core.parsing import find_tags, parse_rating, read_tag, strip_fence
from evograft.core.task import Action, Task
from evograft.core.text import one_line, split_words
from evograft.dataloader import read_text
from evograft.environments.base import SCORER, STARTS_FROM, EnvironmentFactory, replayed
from evograft.methods.routine import is_new
from evograft.operators.ask import is_empty_answer, unreadable_error

MAX_PROFILE_CHARS, QUERY_CHARS = 100_000, 2_000
_DIFFICULTIES = {
    1: "Each concerns one thing, or one of its attributes.",
    2: "Each concerns several things, whose operations do not depend on each other.",
    3: "In each, later operations should depend on what earlier ones found.",
}


@dataclass(frozen=True)
class SyntheticTask:
    """A task that the questioner wrote."""

    query: str
    reference: str  # calls that carry it out, which the judge is shown
    confidence: float = 1.0
    origin: int | None = None  # the user's task whose initial state it starts from
    calls: Sequence[Any] = ()  # those of the episode that verified it
    columns: Sequence[str] | None = None  # the origin's that its state depends on, if known
    needs_judge: bool = True  # whether the environment's `evaluate` cannot score it

    def to_task(self, start: Task | Mapping[str, Any]) -> Task:
        scorer = "judge" if self.needs_judge else "environment"
        return Task(self.query, self.calls, fields={STARTS_FROM: start, SCORER: scorer})

    def export(self, origin: Task) -> Task:
        """Returns the task as another run reads it, with only what it needs of its origin."""
        cells = _list_cells(origin)
        return self.to_task(cells if self.columns is None else {n: cells[n] for n in self.columns})

    def format_row(self, origin: Task) -> str:
        task = self.export(origin)
        row = {"prompt": task.prompt, "answer": task.gold, **task.fields}
        return json.dumps(row, ensure_ascii=False, default=str) + "\n"


def _list_cells(task: Task) -> dict[str, Any]:
    return {"gold": task.gold, "prompt": task.prompt} | {str(n): v for n, v in task.fields.items()}


def find_start_columns(maker: EnvironmentFactory, task: SyntheticTask, origin: Task) -> list[str]:
    """Returns the origin's columns without which the task's calls give other results.

    The rest, such as the origin's labels, are not true of this task.
    """

    def replay(start: Mapping[str, Any]) -> list[str] | None:
        with suppress(Exception), replayed(maker, task.to_task(start)) as environment:
            seen, own = [str(environment.observe())], {each.name for each in environment.tools()}
            results = (environment.step(*call) for call in task.calls if call[0] in own)
            return [*seen, *map(format_tool_result, results)]
        return None

    needed = _list_cells(origin)
    if wanted := replay(needed):
        for name in [*needed]:
            if replay(others := {n: cell for n, cell in needed.items() if n != name}) == wanted:
                needed = others
    return [*needed]


def can_evaluate(maker: EnvironmentFactory, task: Task, said: str) -> bool:
    """Whether `evaluate` gives the task's calls full marks, and gives less for doing nothing.

    It does not if it reads labels, or looks up the origin's goal by its id.
    """

    def evaluate(calls: Sequence[Any], answer: str) -> float:
        with replayed(maker, task, [Action(*call) for call in calls]) as environment:
            return float(environment.evaluate(task, answer))  # type: ignore[arg-type]

    with suppress(Exception):  # also if it gave None
        return evaluate(task.gold, said) == 1 > evaluate((), "")
    return False


def parse_tasks(reply: str) -> list[SyntheticTask]:
    """Drops incomplete tasks, and raises `Rejected` if that leaves none."""
    drafts = []
    for task in find_tags(reply, "task"):
        query = read_tag(task.body, "query") or ""
        calls = strip_fence(read_tag(task.body, "calls") or "").strip()
        confidence = parse_rating(read_tag(task.body, "confidence") or "", 1)
        if query.strip() and calls and confidence is not None:
            drafts.append(SyntheticTask(one_line(query, QUERY_CHARS), calls, confidence))
    if not drafts and not is_empty_answer(reply):
        raise unreadable_error("<task> with <query>, <calls> and a <confidence> from 0 to 1", reply)
    return drafts


def drop_duplicates(
    drafts: Iterable[SyntheticTask], known: Iterable[SyntheticTask]
) -> list[SyntheticTask]:
    """Drops drafts that are like a known task, or like a draft with a higher confidence."""
    queries, kept = [each.query for each in known], []
    for draft in sorted(drafts, key=lambda each: -each.confidence):
        if is_new(draft.query, queries):
            queries.append(draft.query)
            kept.append(draft)
    return kept


def pick_varied(texts: Iterable[str], count: int) -> list[int]:
    """Returns the indexes of texts, each of which is the least like any picked before it.

    A small random sample often misses a whole kind of task, and then no lesson covers that kind.
    """
    words = [set(split_words(text)) for text in texts]
    nearest, picked = dict.fromkeys(range(len(words)), 0.0), list[int]()
    while nearest and len(picked) < count:
        picked.append(new := min(nearest, key=nearest.__getitem__))
        del nearest[new]
        for other, known in nearest.items():
            shared, every = words[other] & words[new], words[other] | words[new]
            nearest[other] = max(known, len(shared) / max(1, len(every)))
    return picked


# The `profile` setting


class _StrictSchema(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ProfileOperation(_StrictSchema):
    name: str
    description: str = ""


class ProfileEntity(ProfileOperation):
    attrs: dict[str, str] = {}
    opts: list[ProfileOperation] = []


class TaskPreference(_StrictSchema):
    num_entities: int = Field(default=2, ge=1, le=100)
    num_opts: int = Field(default=3, ge=1, le=100)
    relation_difficulty: Literal[1, 2, 3] = 3

    def __str__(self) -> str:
        size = f"Aim for about {self.num_entities} things and {self.num_opts} operations in each."
        return f"{size} {_DIFFICULTIES[self.relation_difficulty]}"


class EnvironmentProfile(_StrictSchema):
    """Says who uses an environment, what is in it, and which tasks to generate."""

    name: str = "someone who works with these tools"
    background: str = ""
    entities: list[ProfileEntity] = []
    task_preference: TaskPreference = TaskPreference()

    def __str__(self) -> str:
        lines = [f"The user is {self.name}. {self.background}".strip()]
        for entity in self.entities:
            lines.append(f"{entity.name}: {entity.description}")
            lines += [f"- has {name}: {about}" for name, about in entity.attrs.items()]
            lines += [f"- allows {each.name}: {each.description}" for each in entity.opts]
        return "\n".join(lines)


def read_profile(path: str) -> EnvironmentProfile:
    if not path:
        return EnvironmentProfile()
    if len(text := read_text(path)) > MAX_PROFILE_CHARS:
        limit = f"{MAX_PROFILE_CHARS:,} characters"
        raise InputError(f"{path} is past the limit of {limit} for a profile.")
    try:
        return EnvironmentProfile.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        cause = one_line(f"{where}: {first['msg']}" if where else first["msg"], 300)
        raise InputError(f"{path} is not a profile. {cause}. Fix it.") from None
