"""Runs a DSPy program on one example, and has its metric score the prediction."""

from __future__ import annotations

import asyncio
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from evograft.api import evolve
from evograft.config import MAX_TASKS, check_function
from evograft.core.errors import InputError, RunStopped, unknown_name
from evograft.core.serialization import dumps, from_json_data
from evograft.core.task import Score, Task
from evograft.core.text import one_line, truncate
from evograft.engine.gateway import describe_error, drop_if_secret
from evograft.engine.result import Result
from evograft.integrations.dspy.metering import DspyMeter, dspy
from evograft.models.prices import Price
from evograft.operators.reflect import SHOWN_CHARS
from evograft.operators.reflect import reflector as reflecting
from evograft.strategies import Components

FEWEST_CHARS = 60  # of each side of a predictor's call, however many calls there are
_PLACE = "place"  # the field of a task that finds its example

__all__ = ["Evograft"]

_OURS_TO_SET = {
    "tasks", "reward", "run", "propose", "agent", "strategy", "held_out", "executor", "solver",
}  # fmt: skip


def with_instructions(program: Any, instructions: Mapping[str, str]) -> Any:
    copy = program.deepcopy()
    for name, predictor in copy.named_predictors():
        predictor.signature = predictor.signature.with_instructions(instructions[name])
    return copy


class DspyProgramRunner:
    """The metric is called inside `run`, since only there are a prediction's objects alive.

    So the journal keeps the score with the answer, and a resume pays no judge twice.
    """

    def __init__(self, program: Any, metric: Callable[..., Any], metering: DspyMeter) -> None:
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
            said = f"The metric raised {describe_error(error)}, {where}. Mend it."
            raise RunStopped(said) from drop_if_secret(error)
        parts = given if isinstance(given, dspy().Example | Mapping) else {"score": given}
        score, component = parts.get("score"), parts.get("component")
        if score is None or not hasattr(score, "__float__") or not 0 <= float(score) <= 1:
            raise RunStopped(
                f"The metric returned {one_line(repr(given))} {where}. It must return a bool, a "
                "number from 0 to 1, or dspy.Prediction(score=..., feedback=...)."
            )
        feedback = str(parts.get("feedback") or "")
        return Score(float(score), feedback, {}, trace, str(component) if component else None)


def reward(task: Task, output: Any) -> Score:
    return from_json_data(Score, output.data)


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
        f"{truncate(_as_json(inputs), room)} and gave {truncate(_as_json(outputs), room)}"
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


class Evograft:
    """`metric(example, prediction)` gives a bool, a number from 0 to 1, or `score` and `feedback`.

    `reflector` writes the edits: a `dspy.LM` or an evograft model, and by default the program's
    own LM. `prices` maps an LM's `model` to its price, where none is listed. `protect` and
    `max_chars` are those of `Components`. `settings` are those of `evolve`, such as `max_calls`
    and `run_dir`. After `compile`, `result` holds the scores, the verdict and the spend.
    """

    def __init__(
        self,
        metric: Callable[..., Any],
        *,
        reflector: Any = None,
        goal: str | None = None,
        prices: Mapping[str, Price] | None = None,
        protect: str | Iterable[str] = (),
        max_chars: int | None = None,
        **settings: Any,
    ) -> None:
        dspy()
        known = [name for name in inspect.signature(evolve).parameters if name not in _OURS_TO_SET]
        for name in settings:
            if name not in known:
                raise unknown_name("setting", name, known)
        if settings.get("method") == "ace":
            raise InputError("ace needs answers as plain text, to read their citations. Try gepa.")
        self.result: Result | None = None
        self._metric, self._reflector, self._goal, self._prices = metric, reflector, goal, prices
        self._protect, self._max_chars, self._settings = protect, max_chars, settings

    def compile(
        self, student: Any, *, trainset: Iterable[Any], valset: Iterable[Any] | None = None
    ) -> Any:
        """A copy of `student` with the evolved instructions.

        `valset` is sealed: it measures the result, and the search never sees it. Without one,
        a share of `trainset` is sealed.
        """
        self.result = None
        start = _instructions_of(student)
        program = student.deepcopy()
        capped = {cap for cap in ("max_tokens", "max_cost") if self._settings.get(cap) is not None}
        metering = DspyMeter(self._prices, capped)
        rollouts = DspyProgramRunner(program, self._metric, metering)
        self.result = result = evolve(
            rollouts.tasks("trainset", trainset),
            reward,
            run=rollouts.run,
            # A program's example is no example for any one of its predictors.
            propose=reflecting(self._author(program, metering), goal=self._goal, examples=False),
            strategy=Components(start, protect=self._protect, max_chars=self._max_chars),
            held_out=None if valset is None else rollouts.tasks("valset", valset),
            **self._settings,
        )
        return with_instructions(program, result.rendered)

    def _author(self, program: Any, metering: DspyMeter) -> Any:
        own = [dspy().settings.lm, *(predictor.lm for predictor in program.predictors())]
        author = self._reflector or next(filter(None, own), None)
        if author is None:
            raise InputError(
                "No language model is set. Call dspy.configure(lm=dspy.LM(...)) first or, if the "
                "program sets its own as it runs, pass reflector=."
            )
        return metering.as_function(author) if isinstance(author, dspy().BaseLM) else author


def _instructions_of(program: Any) -> dict[str, str]:
    if not isinstance(program, dspy().Module):
        raise InputError(f"compile takes an instance of dspy.Module, not {program!r:.60}.")
    found = {name: each.signature.instructions for name, each in program.named_predictors()}
    if not found:
        raise InputError(
            "The program has no predictor to improve. Keep each one as an attribute, and set "
            "_compiled = False on a part that was compiled before."
        )
    return found
