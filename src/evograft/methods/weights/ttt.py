"""Test-time training: trains a temporary adapter for each task, on the task's demonstrations."""

from __future__ import annotations

import json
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
from evograft.core.task import Task, column_value
from evograft.core.text import as_text, one_line
from evograft.methods import Method, real, whole
from evograft.methods.base import MethodParts, TaskProblem
from evograft.methods.routine import assemble_solver
from evograft.methods.weights.supervised import get_gold_reply
from evograft.models.providers.local import LocalModel
from evograft.operators.edits import insert_example
from evograft.scoring.votes import extract_answer, majority_vote
from evograft.training.policy import PolicyModel, use_sampling
from evograft.training.trainer import TrainBatch, TrainedAdapter, Trainer
from evograft.training.updates import TrainExample, UpdateConfig

Pair = tuple[str, str]
Train = Callable[[TrainBatch], Awaitable[TrainedAdapter]]
DEMONSTRATIONS, ADAPT, CHOOSE = "demonstrations", "adapt", "choose"
MAX_EXAMPLES, MAX_POOLED, INDEXED_CHARS = 250, 2_000, 1_000


@dataclass(frozen=True)
class TttSettings:
    neighbours: int = whole(6, low=2, high=MAX_EXAMPLES)
    orders: int = whole(1, high=MAX_EXAMPLES)
    views: int = whole(1, high=100)
    epochs: int = whole(2, low=0, high=100)
    step_batch: int = whole(2, high=MAX_EXAMPLES)
    learning_rate: float = real(3e-4, low=1e-9)
    rank: int = whole(8, high=1_024)
    embedder: str = "auto"


def read_demonstrations(task: Task) -> list[Pair]:
    """Returns the (input, output) pairs in the task's column `demonstrations`, if any."""
    given = column_value(task, DEMONSTRATIONS) or []
    try:
        rows = json.loads(given) if isinstance(given, str) else given
        pairs = [(as_text(row["input"]), as_text(row["output"])) for row in rows]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(
            f"The {DEMONSTRATIONS} of {one_line(task.prompt)!r} must be JSON like "
            '[{"input": "...", "output": "..."}].'
        ) from None
    if len(pairs) > MAX_EXAMPLES:
        raise InputError(f"{one_line(task.prompt)!r} has over {MAX_EXAMPLES} {DEMONSTRATIONS}.")
    return pairs


def _add_demonstrations(instructions: str, pairs: Sequence[Pair]) -> str:
    for pair in pairs:
        instructions = insert_example(instructions, *pair)
    return instructions


def build_examples(
    instructions: str, pairs: Sequence[Pair], orders: int, random: Random
) -> list[TrainExample]:
    """Makes each demonstration the target in turn, with the others shuffled into its prompt."""
    examples = []
    for index in ([*range(len(pairs))] * orders)[:MAX_EXAMPLES]:
        others = random.sample([*pairs[:index], *pairs[index + 1 :]], len(pairs) - 1)
        prompt = _add_demonstrations(instructions, others)
        chat = LLMAgent.messages(prompt, Task(pairs[index][0]), "user")
        examples.append(TrainExample(tuple(chat), pairs[index][1]))
    return examples


class TestTimeTraining(SolverWrapper):
    """Answers a task with an adapter that is trained for it and then deleted."""

    needs = frozenset({PROMPT, DEMONSTRATIONS})

    def __init__(self, model: Any, settings: TttSettings, train: Train | None = None) -> None:
        if not isinstance(model, LocalModel):
            raise InputError("ttt trains an adapter for each task, so it needs a local_model.")
        super().__init__(PolicyModel(model))
        self._settings, self._train = settings, train or partial(_train_here, Trainer(model))
        self._index = cache(lambda: FactIndex(settings.embedder))

    @property
    def calls(self) -> int:
        return self._settings.views

    @property
    def caveats(self) -> list[str]:
        note = "The result is shown demonstrations too. To see what they alone give, set epochs=0."
        return [note] if self._settings.epochs else []

    @property
    def lookups(self) -> Mapping[str, Callable[..., Any]]:
        return {ADAPT: self._adapt, CHOOSE: self._find_neighbours}

    async def solve(self, case: SolverInput) -> str:
        settings, reach, query = self._settings, case.context, case.task.prompt
        pairs = read_demonstrations(case.task) or await reach.effect(
            CHOOSE, case.artifact[DEMONSTRATIONS], query
        )
        random = Random(seed := zlib.crc32(ascii(query).encode()))
        with TemporaryDirectory(prefix="evograft-") as folder:
            if settings.epochs and pairs:
                await reach.effect(ADAPT, case.instructions, pairs, seed, folder)
            views = [pairs, *(random.sample(pairs, len(pairs)) for _ in range(settings.views - 1))]
            prompts = [_add_demonstrations(case.instructions, view) for view in views]
            with use_sampling(adapter=Path(folder) if any(Path(folder).iterdir()) else None):
                outputs = [await case.attempt(instructions=prompt) for prompt in prompts]
        winner, _ = majority_vote(outputs, case.task)
        return next((e for e in outputs if extract_answer(e, case.task) == winner), outputs[0])

    def _find_neighbours(self, pool: str, query: str) -> list[Pair]:
        """Returns the nearest pairs, with the very nearest last. The query itself is left out."""
        by_line, count = _parse_pool(pool), self._settings.neighbours
        found = self._index().nearest("\n".join(by_line), query, count + 1, "paper")
        lines = dict.fromkeys([*found, *[*by_line][: count + 1]])
        lines.pop(one_line(query, INDEXED_CHARS), None)
        return [by_line[line] for line in lines][:count][::-1]

    async def _adapt(
        self, instructions: str, pairs: Sequence[Pair], seed: int, folder: str
    ) -> None:
        """Trains an adapter on `pairs`, and saves it in `folder`."""
        given = self._settings
        config = UpdateConfig(
            "supervised", given.learning_rate, given.rank, given.epochs, given.step_batch
        )
        examples = build_examples(instructions, pairs, given.orders, Random(seed))
        (await self._train(TrainBatch(config, examples, seed))).save(Path(folder))


async def _train_here(trainer: Trainer, batch: TrainBatch) -> TrainedAdapter:
    """Trains outside a run, where there is no executor and no event loop to wait on."""
    return trainer(batch)


@lru_cache(maxsize=4)
def _parse_pool(pool: str) -> dict[str, Pair]:
    pairs = map(json.loads, pool.splitlines())
    return {one_line(given, INDEXED_CHARS): (given, answer) for given, answer in pairs}


def assemble(problem: TaskProblem) -> MethodParts:
    policy = problem.trainable
    assert policy
    bare = [task for task in problem.tasks if not read_demonstrations(task)]
    quotable = (task for task in bare if not (task.attachments_id or find_private_values(task)))
    answered = [task for task in quotable if task.gold_text.strip()][:MAX_POOLED]
    if bare and not answered:
        raise InputError(
            f"ttt needs gold answers, or a column named {DEMONSTRATIONS}. Its result quotes the "
            "rows' text, so those with files or with private data, such as an e-mail address, are "
            "left out."
        )
    pool = "".join(dumps([t.prompt, get_gold_reply(t, policy.reward)]) + "\n" for t in answered)
    wrapper = TestTimeTraining(policy.model, problem.settings, policy.train)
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
