"""A DSPy optimiser that evolves the instructions of each predictor."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from evograft.api.blocking import block_on
from evograft.api.tasks.prepare import prepare
from evograft.core.errors import InputError, unknown_name
from evograft.engine.result import Result
from evograft.engine.run import execute
from evograft.integrations.dspy.library import dspy
from evograft.integrations.dspy.metering import Metering
from evograft.integrations.dspy.rollouts import Rollouts, answering, reward, with_instructions
from evograft.models.prices import Price
from evograft.operators.reflector import reflector as reflecting
from evograft.strategies import Components

__all__ = ["Evograft"]

_OURS_TO_SET = {
    "tasks", "reward", "run", "propose", "agent", "strategy", "held_out", "executor", "solver",
}  # fmt: skip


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
        known = [name for name in inspect.signature(prepare).parameters if name not in _OURS_TO_SET]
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
        metering = Metering(self._prices, capped)
        rollouts = Rollouts(program, self._metric, metering)
        run = prepare(
            rollouts.tasks("trainset", trainset),
            reward,
            run=rollouts.run,
            # A program's example is no example for any one of its predictors.
            propose=reflecting(self._author(program, metering), goal=self._goal, examples=False),
            strategy=Components(start, protect=self._protect, max_chars=self._max_chars),
            held_out=None if valset is None else rollouts.tasks("valset", valset),
            **self._settings,
        )
        world = replace(run.world, solver=answering(run.world.solver))
        self.result = result = block_on(execute(replace(run, world=world)))
        return with_instructions(program, result.rendered)

    def _author(self, program: Any, metering: Metering) -> Any:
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
