"""Sends each request of a DSPy language model through the run's meter."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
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

    @contextmanager
    def context(self) -> Iterator[None]:
        """For one call of a run: the caller's settings, with a meter and a trace of its own."""
        send = partial(self._send, current_meter.get())
        ours = {_SETTING: send, "trace": [], "max_trace_size": 10_000}
        with _interception.active(), dspy().context(**self._callers | ours):
            yield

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


class _Interception:
    """Wraps the two methods that every LM is called by, while any call of a run is under way.

    No copy of a program would do: `forward` or a metric may use an LM from anywhere, and DSPy's
    callbacks can watch a request but not refuse it.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._methods: list[tuple[str, Any, Any]] = []  # the name, DSPy's method and its wrapper

    @contextmanager
    def active(self) -> Iterator[None]:
        base = dspy().BaseLM
        with self._lock:
            if not self._users:
                plain = base.__call__, base.acall
                self._methods = [*zip(("__call__", "acall"), plain, _wrapped(*plain), strict=True)]
                for name, _, wrapper in self._methods:
                    setattr(base, name, wrapper)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                for name, method, wrapper in () if self._users else self._methods:
                    if getattr(base, name) is wrapper:  # else another library has wrapped it since
                        setattr(base, name, method)


_interception = _Interception()


def _wrapped(plain_call: Any, plain_acall: Any) -> tuple[Any, Any]:
    """Outside a run's own calls, these do as the plain methods do."""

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

    return call, acall
