"""Runs a DSPy program on one example, and has its metric score the prediction."""

from __future__ import annotations

import asyncio
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from evograft.api.checks import MAX_TASKS, check_function
from evograft.core.artifact import Artifact
from evograft.core.errors import InputError, RunStopped
from evograft.core.protocols import Reach, Solver
from evograft.core.records import dumps, rebuild
from evograft.core.task import Score, Task
from evograft.core.text import one_line, trimmed
from evograft.engine.faults import describe, unless_secret
from evograft.integrations.dspy.library import dspy
from evograft.integrations.dspy.metering import Metering
from evograft.operators.reflect import SHOWN_CHARS

FEWEST_CHARS = 60  # of each side of a predictor's call, however many calls there are
_PLACE = "place"  # the field of a task that finds its example


def with_instructions(program: Any, instructions: Mapping[str, str]) -> Any:
    copy = program.deepcopy()
    for name, predictor in copy.named_predictors():
        predictor.signature = predictor.signature.with_instructions(instructions[name])
    return copy


class Rollouts:
    """The metric is called inside `run`, since only there are a prediction's objects alive.

    So the journal keeps the score with the answer, and a resume pays no judge twice.
    """

    def __init__(self, program: Any, metric: Callable[..., Any], metering: Metering) -> None:
        self._program, self._metric, self._metering = program, metric, metering
        self._unused = _unused_arguments(metric)
        self._examples: list[Any] = []

    def tasks(self, name: str, examples: Iterable[Any]) -> list[Task]:
        if not isinstance(examples, Iterable):
            raise InputError(f"{name} must be a list of dspy.Example, not {examples!r:.60}.")
        tasks = []
        for number, example in enumerate(islice(examples, MAX_TASKS + 1), 1):
            try:
                inputs, labels = example.inputs(), example.labels()
            except (AttributeError, ValueError):
                raise InputError(
                    f"Item {number} of {name} is not an example with inputs. "
                    'Make each like dspy.Example(question=..., answer=...).with_inputs("question").'
                ) from None
            place = {_PLACE: len(self._examples)}
            tasks.append(Task(_as_text(inputs), _as_text(labels) or None, fields=place))
            self._examples.append(example)
        if not tasks:
            raise InputError(f"{name} is empty. Give it at least one example.")
        return tasks

    def run(self, instructions: Mapping[str, str], task: Task) -> str:
        example = self._examples[task.fields[_PLACE]]
        program = with_instructions(self._program, instructions)
        with self._metering.context():
            if hasattr(type(program), "forward") or not hasattr(type(program), "aforward"):
                prediction = program(**example.inputs())
            else:
                prediction = asyncio.run(program.acall(**example.inputs()))
            trace = _described(dspy().settings.trace, program)
            answer = _as_text(prediction)
            score = self._score(example, prediction, task, trace)
        return dumps({"answer": answer, "score": score})

    def _score(self, example: Any, prediction: Any, task: Task, trace: str) -> Score:
        where = f"on the example {one_line(task.prompt)!r}"
        try:
            given = self._metric(example, prediction, *self._unused)
        except Exception as error:
            said = f"The metric raised {describe(error)}, {where}. Mend it."
            raise RunStopped(said) from unless_secret(error)
        parts = given if isinstance(given, dspy().Example | Mapping) else {"score": given}
        score, component = parts.get("score"), parts.get("component")
        if score is None or not hasattr(score, "__float__") or not 0 <= float(score) <= 1:
            raise RunStopped(
                f"The metric returned {one_line(repr(given))} {where}. It must return a bool, a "
                "number from 0 to 1, or dspy.Prediction(score=..., feedback=...)."
            )
        feedback = str(parts.get("feedback") or "")
        return Score(float(score), feedback, {}, trace, str(component) if component else None)


class _Answer(str):
    score: Score


def answering(solver: Solver) -> Solver:
    """Takes apart what `run` returned, so that reflectors and reports show the answer alone."""

    async def solve(artifact: Artifact, task: Task, context: Reach) -> str:
        found = json.loads(await solver(artifact, task, context))
        answer = _Answer(found["answer"])
        answer.score = rebuild(Score, found["score"])
        return answer

    return solve


def reward(task: Task, answer: Any) -> Any:
    return answer.score


def _unused_arguments(metric: Callable[..., Any]) -> list[None]:
    """None for each further argument that a metric requires: `trace`, `pred_name` and so on."""
    parameters = inspect.signature(metric).parameters.values() if callable(metric) else ()
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    further = [each.name for each in required[2:]]
    check_function("metric", metric, "example", "prediction", *further)
    return [None] * len(further)


def _described(trace: Sequence[tuple[Any, Any, Any]], program: Any) -> str:
    """Every call gets a share of what a reflector is shown, so a long one hides no other."""
    names = {id(predictor): name for name, predictor in program.named_predictors()}
    room = max(FEWEST_CHARS, SHOWN_CHARS // (2 * len(trace) or 1) - FEWEST_CHARS)
    return "".join(
        f"\n{names.get(id(predictor), 'A fixed predictor')} got "
        f"{trimmed(_as_json(inputs), room)} and gave {trimmed(_as_json(outputs), room)}"
        for predictor, inputs, outputs in trace
    )


def _as_text(value: Any) -> str:
    """A lone field needs no name."""
    if isinstance(value, dspy().Example) and len(values := [*value.values()]) < 2:
        value = values[0] if values else ""
    return value if isinstance(value, str) else _as_json(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=_plain)


def _plain(value: Any) -> Any:
    """It must be the same in every process, or a resume would find the data changed."""
    if isinstance(value, dspy().Example):
        return dict(value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if " at 0x" not in (text := str(value)):
        return text
    fields = getattr(value, "__dict__", {}).items()
    simple = {name: each for name, each in fields if isinstance(each, str | int | float)}
    return simple or type(value).__name__
