"""Test-time training: trains a temporary adapter for each task, on the task's demonstrations."""

from __future__ import annotations

import json
import re
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from itertools import islice, product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.memory.mem0 import FactIndex
from evograft.agents.solvers import PROMPT, SolverInput, SolverWrapper
from evograft.core.errors import InputError, missing_extra
from evograft.core.parsing import split_reasoning
from evograft.core.privacy import find_private_values
from evograft.core.serialization import dumps
from evograft.core.settings import parse_settings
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
from evograft.training.trainer import TrainBatch, Trainer
from evograft.training.updates import TrainedAdapter, TrainExample, UpdateConfig

Pair = tuple[str, str]
Train = Callable[[TrainBatch], Awaitable[TrainedAdapter]]
DEMONSTRATIONS, ADAPT, CHOOSE = "demonstrations", "adapt", "choose"
MAX_EXAMPLES, MAX_POOLED, INDEXED_CHARS = 250, 2_000, 1_000

Grid = Sequence[Sequence[int]]
SYMMETRIES = 8  # of a square: four rotations, each with and without a transposition
COLOURS = tuple(range(10))
_JSON_ROW, _TEXT_ROW = r"\[\s*+\d(?:\s*+,\s*+\d)*+\s*+\]", r"\d(?:(?:, ?| )?\d)++ *+"
_GRID = re.compile(
    rf"(?am)\[\s*+{_JSON_ROW}(?:\s*+,\s*+{_JSON_ROW})*+\s*+\]|^{_TEXT_ROW}(?:\r?\n{_TEXT_ROW})++$"
)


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
    symmetries: int = whole(SYMMETRIES, low=0, high=SYMMETRIES)


# Grids of digits, as ARC has them


def find_grid(text: str) -> Grid | None:
    """Returns the last grid in a text, as JSON or as lines of digits, if it is a rectangle."""
    if not (found := _GRID.findall(text)):
        return None
    rows = [
        [*map(int, re.findall(r"\d", row))]
        for row in re.split(r"\]" if "[" in found[-1] else "\n", found[-1])
    ]
    rows = [*filter(None, rows)]
    return rows if len({*map(len, rows)}) == 1 else None


def is_grid(text: str) -> bool:
    return bool(_GRID.fullmatch(text.strip()) and find_grid(text.strip()))


def format_grid(grid: Grid, like: str) -> str:
    """Writes a grid in the way that the grid `like` is written."""
    separator = next((each for each in (", ", ",", " ") if each in like.strip()), "")
    if "[" in like:
        return json.dumps(grid, separators=(separator or ",", ":"))
    return "\n".join(separator.join(map(str, row)) for row in grid)


@dataclass(frozen=True)
class GridTransform:
    """One of the symmetries, where 0 changes nothing, and a new number for each colour."""

    symmetry: int = 0
    colours: Sequence[int] = COLOURS

    @classmethod
    def recolouring(cls, symmetry: int, random: Random) -> GridTransform:
        """Shuffles the colours too, except 0, which is the background."""
        return cls(symmetry, (0, *random.sample(COLOURS[1:], len(COLOURS) - 1)))

    def apply(self, text: str) -> str:
        """Transforms a text that is a grid."""
        if self == GridTransform() or not (grid := find_grid(text.strip())):
            return text
        turns, transposes = divmod(self.symmetry, 2)
        grid = _rotate([*zip(*grid, strict=True)] if transposes else grid, turns)
        return format_grid([[self.colours[cell] for cell in row] for row in grid], text)

    def undo(self, grid: Grid) -> Grid:
        turns, transposes = divmod(self.symmetry, 2)
        grid = _rotate(grid, -turns % 4)
        rows = zip(*grid, strict=True) if transposes else grid
        return [[self.colours.index(cell) for cell in row] for row in rows]


def _rotate(grid: Grid, turns: int) -> Grid:
    for _ in range(turns):
        grid = [*zip(*grid[::-1], strict=True)]
    return grid


# Demonstrations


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


def _are_grids(query: str, pairs: Sequence[Pair]) -> bool:
    return bool(pairs) and all(map(is_grid, [query, *(text for pair in pairs for text in pair)]))


def _transform_pairs(pairs: Sequence[Pair], transform: GridTransform) -> list[Pair]:
    return [(transform.apply(given), transform.apply(answer)) for given, answer in pairs]


def build_examples(
    instructions: str, pairs: Sequence[Pair], orders: int, random: Random, symmetries: int = 0
) -> list[TrainExample]:
    """Makes each demonstration the target in turn, with the others shuffled into its prompt.

    Grids are also put through so many `symmetries`, once as they are and once recoloured.
    """
    transforms = [*map(GridTransform, range(max(1, symmetries)))]
    transforms += [GridTransform.recolouring(each, random) for each in range(symmetries)]
    examples = []
    for _, transform, index in islice(
        product(range(orders), transforms, range(len(pairs))), MAX_EXAMPLES
    ):
        others = _transform_pairs(pairs, transform)
        given, answer = others.pop(index)
        prompt = _add_demonstrations(instructions, random.sample(others, len(others)))
        examples.append(TrainExample(tuple(LLMAgent.messages(prompt, Task(given), "user")), answer))
    return examples


class TestTimeTraining(SolverWrapper):
    """A solver that trains an adapter on a task's demonstrations, answers, and deletes the adapter.

    Call it with a task, or pass it to `evolve` as `solver`.

    Args:
        model: A `local_model`.
        **settings: Those of the method `ttt`.

    Example:
        shown = [{"input": "cold", "output": "hot"}, {"input": "up", "output": "down"}]
        TestTimeTraining(model, epochs=4)(Task("wet", fields={"demonstrations": shown}))
    """

    __test__ = False  # or pytest would take it for a class of tests
    needs = frozenset({PROMPT, DEMONSTRATIONS})

    def __init__(self, model: Any, **settings: Any) -> None:
        if not isinstance(model, LocalModel):
            raise InputError("ttt trains an adapter for each task, so it needs a local_model.")
        if not find_spec("peft"):
            raise missing_extra("ttt", "train")
        super().__init__(PolicyModel(model))
        self._settings, self._trainer = parse_settings(TttSettings, settings), Trainer(model)
        self._index = cache(lambda: FactIndex(self._settings.embedder))
        self._train: Train | None = None
        self._has_grids = True

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in vars(self._settings).items())
        return f"TestTimeTraining({given})"

    def _for_run(self, tasks: Sequence[Task], train: Train | None = None) -> TestTimeTraining:
        """Returns a copy that counts its calls for these tasks, and trains with `train`."""
        other = copy(self)
        other._train, other._has_grids = train, any(is_grid(task.prompt) for task in tasks)
        return other

    @property
    def calls(self) -> int:
        return self._settings.views * max(1, self._settings.symmetries * self._has_grids)

    @property
    def caveats(self) -> list[str]:
        note = "The result is shown demonstrations too. To see what they alone give, set epochs=0."
        return [note] if self._settings.epochs else []

    @property
    def lookups(self) -> Mapping[str, Callable[..., Any]]:
        adapt = partial(self._adapt_with, self._train) if self._train else self._adapt
        return {ADAPT: adapt, CHOOSE: self._find_neighbours}

    async def solve(self, case: SolverInput) -> str:
        settings, context, query = self._settings, case.context, case.task.prompt
        pairs = read_demonstrations(case.task)
        if not pairs and (pool := case.artifact.get(DEMONSTRATIONS)):
            pairs = await context.effect(CHOOSE, pool, query)
        symmetries = settings.symmetries * _are_grids(query, pairs)
        random = Random(seed := zlib.crc32(ascii(query).encode()))
        views = [GridTransform(n) for n in range(max(1, symmetries))] * settings.views
        outputs: list[str] = []
        with TemporaryDirectory(prefix="evograft-") as folder:
            if settings.epochs and pairs:
                await context.effect(ADAPT, folder, case.instructions, pairs, seed, symmetries)
            with use_sampling(adapter=Path(folder) if any(Path(folder).iterdir()) else None):
                for view in views:
                    shown = random.sample(pairs, len(pairs)) if outputs else pairs
                    prompt = _add_demonstrations(case.instructions, _transform_pairs(shown, view))
                    asked = replace(case, task=_transform_task(case.task, view))
                    outputs.append(await asked.attempt(instructions=prompt))
        if symmetries:
            return _vote_on_grids(outputs, views, like=pairs[0][1]) or outputs[0]
        winner, _ = majority_vote(outputs, case.task)
        return next((e for e in outputs if extract_answer(e, case.task) == winner), outputs[0])

    def _find_neighbours(self, pool: str, query: str) -> list[Pair]:
        """Returns the nearest pairs, with the very nearest last. The query itself is left out."""
        by_line, count = _parse_pool(pool), self._settings.neighbours
        found = self._index().nearest("\n".join(by_line), query, count + 1, "paper")
        lines = dict.fromkeys([*found, *[*by_line][: count + 1]])
        lines.pop(one_line(query, INDEXED_CHARS), None)
        return [by_line[line] for line in lines][:count][::-1]

    def _adapt(self, folder: str, *arguments: Any) -> None:
        """Trains an adapter in this process, and saves it in `folder`."""
        self._trainer(self._build_batch(*arguments)).save(Path(folder))

    async def _adapt_with(self, train: Train, folder: str, *arguments: Any) -> None:
        (await train(self._build_batch(*arguments))).save(Path(folder))

    def _build_batch(
        self, instructions: str, pairs: Sequence[Pair], seed: int, symmetries: int
    ) -> TrainBatch:
        given = self._settings
        config = UpdateConfig(
            "supervised", given.learning_rate, given.rank, given.epochs, given.step_batch
        )
        examples = build_examples(instructions, pairs, given.orders, Random(seed), symmetries)
        return TrainBatch(config, examples, seed)


def _transform_task(task: Task, transform: GridTransform) -> Task:
    """Transforms the prompt, and any column that holds it, since a slot may name that."""
    if (prompt := transform.apply(task.prompt)) == task.prompt:
        return task
    same = {name: prompt for name, cell in task.fields.items() if as_text(cell) == task.prompt}
    return replace(task, prompt=prompt, messages=(), fields={**task.fields, **same})


def _vote_on_grids(outputs: Sequence[str], views: Sequence[GridTransform], like: str) -> str:
    """Undoes each view, and returns the commonest grid, or "". A tie goes to the earliest view."""
    grids = (find_grid(split_reasoning(each)[0].strip()) for each in outputs)
    undone = (view.undo(grid) for view, grid in zip(views, grids, strict=True) if grid)
    votes = Counter(format_grid(grid, like) for grid in undone)
    return max(votes, key=votes.__getitem__, default="")


@lru_cache(maxsize=4)
def _parse_pool(pool: str) -> dict[str, Pair]:
    pairs = map(json.loads, pool.splitlines())
    return {one_line(given, INDEXED_CHARS): (given, answer) for given, answer in pairs}


def make_solver(model: Any, settings: TttSettings) -> TestTimeTraining:
    return TestTimeTraining(model, **vars(settings))


def equip_agent(
    solver: Any, agent: Any, tasks: Sequence[Task]
) -> tuple[TestTimeTraining, LLMAgent]:
    """Returns another method's solver, and a copy of its agent that uses the solver's adapters."""
    if not isinstance(agent, LLMAgent):
        raise InputError("The solver ttt needs a model with no tools: --model local:NAME.")
    solver = TestTimeTraining(agent.model) if isinstance(solver, str) else solver
    if not isinstance(agent.model, LocalModel) or agent.model.name != solver.model.name:
        raise InputError("Give TestTimeTraining the local_model that answers the tasks.")
    if not any([*map(read_demonstrations, tasks)]):
        raise InputError(f"As a solver, ttt needs a column named {DEMONSTRATIONS}. Add one.")
    equipped = copy(agent)
    equipped.model = PolicyModel(agent.model)
    return solver._for_run(tasks), equipped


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
    wrapper = make_solver(policy.model, problem.settings)._for_run(problem.tasks, policy.train)
    return assemble_solver(problem, wrapper, {DEMONSTRATIONS: pool})


METHOD = Method(
    kind="solver",
    evolves="an adapter for one task, which is then thrown away",
    feedback="the task's own demonstrations, or else the nearest of your answered tasks",
    pick_when="each task comes with examples of its rule, and an answer may take a minute",
    departures=(
        "Grids are rotated, reflected and recoloured. For other text, only the order changes.",
        "There is one vote over all the views, and not a second over each view's best.",
        "A task with no demonstrations of its own takes its nearest neighbours'.",
    ),
    settings=TttSettings,
    trains="always",
    wrapper=make_solver,
    on_tasks=assemble,
)
