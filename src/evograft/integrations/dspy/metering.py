"""Sends each request of a DSPy language model through the run's meter."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial, wraps
from typing import Any

from evograft.core.chat import Meter, current_meter
from evograft.core.errors import InputError
from evograft.integrations.dspy.endpoint import Exchange
from evograft.integrations.dspy.library import dspy
from evograft.models.prices import Price

# One of DSPy's settings: those reach the threads of `dspy.Parallel`, and context variables do not.
_SETTING = "evograft_send"


class Metering:
    """`capped` names the run's caps on tokens and cost."""

    def __init__(self, prices: Mapping[str, Price] | None, capped: Collection[str]) -> None:
        prices = prices or {}
        if not isinstance(prices, Mapping) or not all(type(p) is Price for p in prices.values()):
            raise InputError(
                f'prices must be like {{"openai/NAME": Price(0.5, 2.0)}}, not {prices!r:.60}.'
            )
        self._prices, self._capped = prices, capped
        self._callers = dict(dspy().settings.copy())
        _intercept()

    def context(self) -> AbstractContextManager[None]:
        """For one call of a run: the caller's settings, with a meter and a trace of its own."""
        send = partial(self._send, current_meter.get())
        ours = {_SETTING: send, "trace": [], "max_trace_size": 10_000}
        inside: AbstractContextManager[None] = dspy().context(**self._callers | ours)
        return inside

    def as_function(self, lm: Any) -> Callable[[str], str]:
        def ask(prompt: str) -> str:
            with self.context():
                output = lm(prompt, n=1)[0]
            return str((output.get("text") if isinstance(output, dict) else output) or "")

        return ask

    def _send(
        self, meter: Meter | None, call: Callable[..., Any], lm: Any, prompt: Any, options: Any
    ) -> Any:
        def unmetered(copy: Any, **chosen: Any) -> Any:
            """The cache is passed by: a reply from it would pass one sample off as two."""
            current_meter.set(None)
            with dspy().context(**{_SETTING: None}, disable_history=False, max_history_size=1):
                return call(copy, prompt, **options | chosen | {"cache": False})

        def once(**chosen: Any) -> Any:
            def attempt(copy: Any) -> Any:
                return contextvars.copy_context().run(unmetered, copy, **chosen)

            price = self._prices.get(lm.model)
            token = current_meter.set(meter)
            try:
                return Exchange(lm, prompt, options, attempt, price, self._capped).result()
            finally:
                current_meter.reset(token)

        if not isinstance(prompt, str):
            return once()
        samples = (lm.kwargs | options).get("n") or 1
        return [output for _ in range(samples) for output in once(n=1)]


@cache
def _intercept() -> None:
    """Wraps the two methods that every LM is called by. Outside a run, they do as before.

    No copy of a program would do: `forward` or a metric may use an LM from anywhere, and DSPy's
    callbacks can watch a request but not refuse it.
    """
    base = dspy().BaseLM
    plain_call, plain_acall = base.__call__, base.acall

    @wraps(plain_call)
    def call(lm: Any, prompt: Any = None, **options: Any) -> Any:
        if send := dspy().settings.get(_SETTING):
            return send(plain_call, lm, prompt, options)
        return plain_call(lm, prompt, **options)

    @wraps(plain_acall)
    async def acall(lm: Any, prompt: Any = None, **options: Any) -> Any:
        if dspy().settings.get(_SETTING):
            return await asyncio.to_thread(call, lm, prompt, **options)
        return await plain_acall(lm, prompt, **options)

    base.__call__, base.acall = call, acall
