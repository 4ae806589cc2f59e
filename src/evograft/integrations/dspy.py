"""A DSPy optimiser that evolves the instructions of each predictor."""

from __future__ import annotations

import asyncio
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from typing import Any

from evograft.api import evolve
from evograft.config import MAX_TASKS, check_function
from evograft.core.errors import InputError, RunStopped, unknown_name
from evograft.core.serialization import from_json_data
from evograft.core.task import Output, Score, Task
from evograft.core.text import one_line, truncate
from evograft.engine.gateway import describe_error, drop_if_secret
from evograft.engine.result import Result
from evograft.models.prices import Price
from evograft.models.proxy.dspy import DspyMeter, dspy
from evograft.operators.reflect import SHOWN_CHARS
from evograft.operators.reflect import reflector as make_reflector
from evograft.strategies import Components

MIN_TRACED_CHARS = 60  # of a predictor's inputs, and of its outputs, in any trace
_PLACE = "place"  # the field of a task that holds its example's index

__all__ = ["Evograft"]

_RESERVED_SETTINGS = {
    "tasks", "reward", "run", "propose", "agent", "strategy", "held_out", "executor", "solver",
    "must_pass",
}  # fmt: skip

# Without DSPy this module still imports, and `Evograft(...)` names the extra to install.
_Teleprompter: Any = import_module("dspy.teleprompt").Teleprompter if find_spec("dspy") else object


class Evograft(_Teleprompter):  # type: ignore[misc]
    """A DSPy optimiser that evolves each predictor's instructions, and measures the gain.

    After `compile`, `result` holds the scores, the verdict and the spend. The same call again
    resumes a named `run_dir`, so leave that unset if `dspy.BetterTogether` has this step twice.
    An LM's `num_retries` is kept, but evograft makes the retries.

    Args:
        metric: `metric(example, prediction)` returns a bool, a number from 0 to 1, or a
            `dspy.Prediction` with `score` and `feedback`.
        reflector: The `dspy.LM` or evograft model that writes the edits. It defaults to the
            program's own LM.
        goal: Says what the program is for.
        prices: Maps an LM's `model` to its `Price`, where none is listed.
        protect: Text that no edit may change.
        max_chars: A cap on all the instructions together.
        **settings: Those of `evolve`, such as `max_calls` and `run_dir`.

    Example:
        improved = Evograft(metric, max_calls=800).compile(program, trainset=examples)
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
        known = [
            name for name in inspect.signature(evolve).parameters if name not in _RESERVED_SETTINGS
        ]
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
        """Return a copy of `student` with the evolved instructions, marked as compiled.

        `valset` is sealed: it measures the result, and the search never sees it. Without one,
        a share of `trainset` is sealed.
        """
        self.result = None
        start = _read_instructions(student)
        program = student.deepcopy()
        capped = {cap for cap in ("max_tokens", "max_cost") if self._settings.get(cap) is not None}
        meter = DspyMeter(self._prices, capped)
        runner = DspyProgramRunner(program, self._metric, meter)
        tasks = runner.tasks("trainset", trainset)
        model = self._choose_reflector(program, meter)
        self.result = result = evolve(
            tasks,
            _recorded_score,
            run=runner.run,
            # An example for the whole program is not a worked example for any one predictor.
            propose=make_reflector(model, goal=self._goal, examples=False),
            strategy=Components(start, protect=self._protect, max_chars=self._max_chars),
            held_out=None if valset is None else runner.tasks("valset", valset),
            **self._settings,
        )
        improved = _with_instructions(program, result.rendered)
        improved._compiled = True  # DSPy's optimisers then leave it alone inside a larger program
        return improved

    def _choose_reflector(self, program: Any, meter: DspyMeter) -> Any:
        own = [dspy().settings.lm, *(predictor.lm for predictor in program.predictors())]
        model = self._reflector or next(filter(None, own), None)
        if model is None:
            raise InputError(
                "No language model is set. Call dspy.configure(lm=dspy.LM(...)) first or, if the "
                "program sets its own as it runs, pass reflector=."
            )
        return meter.as_function(model) if isinstance(model, dspy().BaseLM) else model


def _read_instructions(program: Any) -> dict[str, str]:
    if not isinstance(program, dspy().Module):
        raise InputError(f"compile takes an instance of dspy.Module, not {program!r:.60}.")
    found = {name: each.signature.instructions for name, each in program.named_predictors()}
    if not found:
        raise InputError(
            "The program has no predictor to improve. Keep each one as an attribute, and set "
            "_compiled = False on a part that was compiled before."
        )
    return found


class DspyProgramRunner:
    """Turns examples into tasks, runs the program on them, and scores its predictions.

    The metric is called inside `run`, since a prediction's objects exist only there. The journal
    then records the score with the answer, so a resume does not pay for a judge again.
    """

    def __init__(self, program: Any, metric: Callable[..., Any], meter: DspyMeter) -> None:
        self._program, self._metric, self._meter = program, metric, meter
        self._extra_arguments = _extra_metric_arguments(metric)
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

    def run(self, instructions: Mapping[str, str], task: Task) -> Output:
        example = self._examples[task.fields[_PLACE]]
        program = _with_instructions(self._program, instructions)
        with self._meter.context():
            if hasattr(type(program), "forward") or not hasattr(type(program), "aforward"):
                prediction = program(**example.inputs())
            else:
                prediction = asyncio.run(program.acall(**example.inputs()))
            trace = _format_trace(dspy().settings.trace, program)
            answer = _as_text(prediction)
            score = self._score(example, prediction, task)
        return Output(answer, trace=trace, data=score)

    def _score(self, example: Any, prediction: Any, task: Task) -> Score:
        where = f"on the example {one_line(task.prompt)!r}"
        try:
            given = self._metric(example, prediction, *self._extra_arguments)
        except Exception as error:
            said = f"The metric raised {describe_error(error)}, {where}. Fix it."
            raise RunStopped(said) from drop_if_secret(error)
        parts = given if isinstance(given, dspy().Example | Mapping) else {"score": given}
        score, component = parts.get("score"), parts.get("component")
        if score is None or not hasattr(score, "__float__") or not 0 <= float(score) <= 1:
            raise RunStopped(
                f"The metric returned {one_line(repr(given))} {where}. It must return a bool, a "
                "number from 0 to 1, or dspy.Prediction(score=..., feedback=...)."
            )
        feedback = str(parts.get("feedback") or "")
        return Score(float(score), feedback, component=str(component) if component else None)


def _with_instructions(program: Any, instructions: Mapping[str, str]) -> Any:
    copy = program.deepcopy()
    for name, predictor in copy.named_predictors():
        predictor.signature = predictor.signature.with_instructions(instructions[name])
    return copy


def _recorded_score(task: Task, output: Any) -> Score:
    """The run's reward: the score that the metric gave inside `run`."""
    return from_json_data(Score, output.data)


def _extra_metric_arguments(metric: Callable[..., Any]) -> list[None]:
    """Return a None for each further argument that the metric requires, such as `trace`."""
    parameters = inspect.signature(metric).parameters.values() if callable(metric) else ()
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    further = [each.name for each in required[2:]]
    check_function("metric", metric, "example", "prediction", *further)
    return [None] * len(further)


def _format_trace(trace: Sequence[tuple[Any, Any, Any]], program: Any) -> str:
    """List the predictors' calls. Each gets equal room, so that a long one hides no other."""
    names = {id(predictor): name for name, predictor in program.named_predictors()}
    room = max(MIN_TRACED_CHARS, SHOWN_CHARS // (2 * len(trace) or 1) - MIN_TRACED_CHARS)
    return "".join(
        f"\n{names.get(id(predictor), 'A fixed predictor')} got "
        f"{truncate(_as_json(inputs), room)} and gave {truncate(_as_json(outputs), room)}"
        for predictor, inputs, outputs in trace
    )


def _as_text(value: Any) -> str:
    """Write inputs, labels or a prediction as text. A single field is given without its name."""
    if isinstance(value, dspy().Example) and len(values := [*value.values()]) < 2:
        value = values[0] if values else ""
    return value if isinstance(value, str) else _as_json(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=_to_json_value)


def _to_json_value(value: Any) -> Any:
    """Convert a value alike in every process, or a resume would find that the data had changed."""
    if isinstance(value, dspy().Example):
        return dict(value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if " at 0x" not in (text := str(value)):
        return text
    fields = getattr(value, "__dict__", {}).items()
    simple = {name: each for name, each in fields if isinstance(each, str | int | float)}
    return simple or type(value).__name__
