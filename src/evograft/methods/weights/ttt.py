"""Test-time training: each task gets an adapter of its own, trained on its demonstrations."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.memory.mem0 import FactIndex
from evograft.agents.solvers import PROMPT, SolverInput, SolverWrapper
from evograft.core.errors import InputError
from evograft.core.privacy import find_private_values
from evograft.core.serialization import dumps
from evograft.core.settings import real, whole
from evograft.core.task import Task, column_value
from evograft.core.text import as_text, one_line
from evograft.methods.base import Method, MethodParts, TaskProblem
from evograft.methods.routine import assemble_solver
from evograft.methods.weights.supervised import shown_answer
from evograft.models.providers.local import LocalModel
from evograft.operators.edits import insert_example
from evograft.scoring.number import extract_answer, majority_vote
from evograft.training.policy import PolicyModel, use_sampling
from evograft.training.trainer import TrainBatch, TrainedAdapter, Trainer
from evograft.training.updates import TrainExample, UpdateConfig

Pair = tuple[str, str]
Train = Callable[[TrainBatch], Awaitable[TrainedAdapter]]
DEMONSTRATIONS, ADAPT, CHOOSE = "demonstrations", "adapt", "choose"
MOST_ITEMS, MOST_POOLED, INDEXED_CHARS = 250, 2_000, 1_000


@dataclass(frozen=True)
class TttSettings:
    neighbours: int = whole(6, low=2, high=MOST_ITEMS)
    orders: int = whole(1, high=MOST_ITEMS)
    views: int = whole(1, high=100)
    epochs: int = whole(2, low=0, high=100)
    step_batch: int = whole(2, high=MOST_ITEMS)
    learning_rate: float = real(3e-4, low=1e-9)
    rank: int = whole(8, high=1_024)
    embedder: str = "auto"


def own_pairs(task: Task) -> list[Pair]:
    """From its column `demonstrations`, if it has one."""
    given = column_value(task, DEMONSTRATIONS) or []
    try:
        rows = json.loads(given) if isinstance(given, str) else given
        pairs = [(as_text(row["input"]), as_text(row["output"])) for row in rows]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(
            f"The {DEMONSTRATIONS} of {one_line(task.prompt)!r} must be JSON like "
            '[{"input": "...", "output": "..."}].'
        ) from None
    if len(pairs) > MOST_ITEMS:
        raise InputError(f"{one_line(task.prompt)!r} has over {MOST_ITEMS} {DEMONSTRATIONS}.")
    return pairs


def shown(instructions: str, pairs: Sequence[Pair]) -> str:
    for pair in pairs:
        instructions = insert_example(instructions, *pair)
    return instructions


def items(
    instructions: str, pairs: Sequence[Pair], orders: int, random: Random
) -> list[TrainExample]:
    """Each demonstration in turn is the target, after the others in a new order."""
    places = [place for _ in range(orders) for place in range(len(pairs))][:MOST_ITEMS]
    made = []
    for place in places:
        others = random.sample([*pairs[:place], *pairs[place + 1 :]], len(pairs) - 1)
        chat = LLMAgent.messages(shown(instructions, others), Task(pairs[place][0]))
        made.append(TrainExample(tuple(chat), pairs[place][1]))
    return made


class TestTimeTraining(SolverWrapper):
    needs = frozenset({PROMPT, DEMONSTRATIONS})

    def __init__(self, model: Any, settings: TttSettings, train: Train | None = None) -> None:
        if not isinstance(model, LocalModel):
            raise InputError("ttt trains an adapter for each task, so it needs a local_model.")
        super().__init__(PolicyModel(model))
        self._settings, self._train = settings, train or partial(_in_place, Trainer(model))
        self._shelf = cache(lambda: FactIndex(settings.embedder))

    @property
    def calls(self) -> int:
        return self._settings.views

    @property
    def caveats(self) -> list[str]:
        trains = (
            "The result is shown demonstrations too. To see what they alone give, set epochs=0."
        )
        return [trains] * bool(self._settings.epochs)

    @property
    def lookups(self) -> Mapping[str, Callable[..., Any]]:
        return {ADAPT: self._adapt, CHOOSE: self._nearest}

    async def solve(self, case: SolverInput) -> str:
        settings, reach, query = self._settings, case.reach, case.task.prompt
        pairs = own_pairs(case.task) or await reach.effect(
            CHOOSE, case.artifact[DEMONSTRATIONS], query
        )
        random = Random(seed := zlib.crc32(ascii(query).encode()))
        with TemporaryDirectory(prefix="evograft-") as folder:
            if settings.epochs and pairs:
                await reach.effect(ADAPT, case.instructions, pairs, seed, folder)
            views = [pairs, *(random.sample(pairs, len(pairs)) for _ in range(settings.views - 1))]
            with use_sampling(adapter=Path(folder) if os.listdir(folder) else None):  # noqa: PTH208
                said = [await case.attempt(instructions=shown(case.instructions, v)) for v in views]
        return next(
            (each for each in said if extract_answer(each) == majority_vote(said)[0]), said[0]
        )

    def _nearest(self, pool: str, query: str) -> list[Pair]:
        """The nearest comes last, beside the query. The query itself is never among them."""
        by_line, count = _indexed(pool), self._settings.neighbours
        found = self._shelf().nearest("\n".join(by_line), query, count + 1, "paper")
        lines = dict.fromkeys([*found, *[*by_line][: count + 1]])
        lines.pop(one_line(query, INDEXED_CHARS), None)
        return [by_line[line] for line in lines][:count][::-1]

    async def _adapt(
        self, instructions: str, pairs: Sequence[Pair], seed: int, folder: str
    ) -> None:
        given = self._settings
        update = UpdateConfig(
            "supervised", given.learning_rate, given.rank, given.epochs, given.step_batch
        )
        examples = items(instructions, pairs, given.orders, Random(seed))
        (await self._train(TrainBatch(update, examples, seed))).save(Path(folder))


async def _in_place(trainer: Trainer, lesson: TrainBatch) -> TrainedAdapter:
    """Outside a run there is no executor, and no event loop to wait on."""
    return trainer(lesson)


@lru_cache(maxsize=4)
def _indexed(pool: str) -> dict[str, Pair]:
    pairs = map(json.loads, pool.splitlines())
    return {one_line(given, INDEXED_CHARS): (given, answer) for given, answer in pairs}


def assemble(problem: TaskProblem) -> MethodParts:
    assert problem.trainable
    bare = [task for task in problem.tasks if not own_pairs(task)]
    answered = [t for t in bare if t.gold_text.strip() and not find_private_values(t)][:MOST_POOLED]
    if bare and not answered:
        raise InputError(
            f"ttt needs gold answers, or a column named {DEMONSTRATIONS}. Its result quotes the "
            "rows, so those with private data, such as an e-mail address, are left out."
        )
    pool = "".join(dumps([t.prompt, shown_answer(t, problem.trainable)]) + "\n" for t in answered)
    wrapper = TestTimeTraining(problem.trainable.model, problem.settings, problem.trainable.train)
    return assemble_solver(problem, wrapper, {DEMONSTRATIONS: pool})


METHOD = Method(
    kind="solver",
    evolves="an adapter for one task, which is then thrown away",
    feedback="the task's own demonstrations, or else the nearest of your answered tasks",
    pick_when="each task comes with examples of its rule, and an answer may take a minute",
    departures=(
        "The only augmentation is the order of the demonstrations, since the tasks are any text.",
        "A task with no demonstrations of its own takes its nearest neighbours'.",
    ),
    settings=TttSettings,
    trains="always",
    wrapper=TestTimeTraining,
    on_tasks=assemble,
)
