"""Contract tests for the parts that you write yourself. They need pytest."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import get_args

import pytest

from evograft.api import evolve
from evograft.core.chat import Reply, Request
from evograft.core.errors import InputError, ProviderError, RunStopped
from evograft.core.metering import Endpoint, current_meter
from evograft.core.protocols import Executor, Need, PoolName
from evograft.core.task import Task
from evograft.engine.gateway import CallFailed, CallLost, classify_error
from evograft.models import scripted
from evograft.strategies import SingleSlot
from evograft.training.policy import PolicyModel, record_calls

__all__ = ["ExecutorContract"]

SLOTS = 4
TIMEOUT_SECONDS = 120.0  # for something that has to happen


class ExecutorContract:
    """The tests that every executor has to pass. Subclass it, with a fixture named `executor`.

    Example:
        class TestMyExecutor(ExecutorContract):
            @pytest.fixture
            def executor(self):
                return MyExecutor()
    """

    def test_every_pool_runs_plain_and_async_functions(self, executor: Executor) -> None:
        step = 10

        async def later(number: int) -> int:
            await asyncio.sleep(0)
            return number + step

        async def check() -> None:
            for pool in get_args(PoolName):
                assert await executor.call(pool, lambda a, b: [a + step, b], 1, "é") == [11, "é"]
                assert await executor.call(pool, later, 2) == 12
                assert await executor.call(pool, lambda: later(3)) == 13

        _run_check(executor, check, *get_args(PoolName))

    def test_errors_are_classified_as_local_ones_are(self, executor: Executor) -> None:
        class Refusal(Exception):  # as with most clients' errors, a pickle cannot rebuild it
            def __init__(self, *, status_code: int) -> None:
                super().__init__("refused")
                self.status_code = status_code

        def wrapped() -> Exception:
            (error := RuntimeError("outer")).__cause__ = ConnectionResetError("inner")
            return error

        def throw(make: Callable[[], BaseException]) -> None:
            raise make()

        cases: list[tuple[Callable[[], BaseException], type, str]] = [
            (lambda: KeyError("k"), CallFailed, "KeyError: 'k'"),
            (lambda: SystemExit(3), CallFailed, "SystemExit(3)"),
            (lambda: Refusal(status_code=400), CallFailed, "Refusal: refused"),
            (lambda: Refusal(status_code=503), CallLost, "refused"),
            (lambda: Refusal(status_code=401), RunStopped, "refused"),
            (wrapped, CallLost, "inner"),
            (
                lambda: ExceptionGroup("both", [ValueError(), TimeoutError("slow")]),
                CallLost,
                "slow",
            ),
            (lambda: ProviderError("no credit", "fatal"), RunStopped, "no credit"),
            (lambda: InputError("mend it"), InputError, "mend it"),
        ]

        async def check() -> None:
            for make, kind, text in cases:
                with pytest.raises(Exception) as raised:
                    await executor.call("rollouts", throw, make)
                assert type(verdict := classify_error(raised.value)) is kind, verdict
                assert text in str(verdict), verdict

        _run_check(executor, check)

    def test_calls_run_at_once_and_each_reaches_its_own_meter(self, executor: Executor) -> None:
        model, meters = scripted(str.upper), [_RecordingMeter() for _ in range(SLOTS)]

        def meet(name: str) -> str:
            while model("Is everyone here?") != "yes":
                time.sleep(0.02)
            return model(name)

        async def one(number: int, meter: _RecordingMeter) -> None:
            current_meter.set(meter)
            meter.replay = {"Is everyone here?": lambda: all(each.seen for each in meters)}
            assert await executor.call("rollouts", meet, f"call {number}") == f"CALL {number}"
            assert meter.sent == [f"call {number}"]

        async def check() -> None:
            await asyncio.gather(*(one(*pair) for pair in enumerate(meters)))

        _run_check(executor, check)

    def test_cancelling_stops_an_async_function(self, executor: Executor) -> None:
        model, meter = scripted("again"), _RecordingMeter()

        async def forever() -> None:
            while await model.acall("more"):
                await asyncio.sleep(0.01)

        async def check() -> None:
            current_meter.set(meter)
            call = asyncio.ensure_future(executor.call("rollouts", forever))
            while not meter.sent:
                await asyncio.sleep(0.01)
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
            before = 0
            while before != (before := len(meter.sent)):
                await asyncio.sleep(0.3)
            assert await executor.call("rollouts", lambda: "still working") == "still working"

        _run_check(executor, check)

    def test_sampling_parameters_reach_the_policy_and_its_samples_return(
        self, executor: Executor
    ) -> None:
        policy = PolicyModel(scripted("a reply of several tokens"))

        async def check() -> None:
            with record_calls(max_tokens=2) as calls:
                for _ in range(2):
                    assert len(await executor.call("rollouts", policy, "Hello")) <= 8
            assert [each.chat[0]["content"] for each in calls] == ["Hello"] * 2

        _run_check(executor, check)

    def test_a_run_learns_within_its_budget(self, executor: Executor, tmp_path: Path) -> None:
        model = scripted(lambda prompt: "right" if prompt.startswith("mended") else "wrong")
        result = evolve(
            [Task(f"task {number}") for number in range(60)],
            lambda task, output: float(output == "right"),
            run=lambda prompt, task: model(f"{prompt} {task.prompt}"),
            propose=lambda *_: "mended",
            strategy=SingleSlot("broken"),
            n_workers=SLOTS,
            max_calls=150,
            run_dir=tmp_path / "run",
            executor=executor,
        )
        assert (result.rendered, result.baseline_reward, result.final_reward) == ("mended", 0, 1)
        assert 0 < result.usage.calls <= 150


class _RecordingMeter:
    """Records the prompts that it sends. It answers those in `replay` itself, with yes or no."""

    def __init__(self) -> None:
        self.seen, self.sent = False, list[str]()
        self.replay: dict[str, Callable[[], bool]] = {}

    def send(self, endpoint: Endpoint, request: Request, *, retry: bool) -> Reply:
        self.seen = True
        if (prompt := request.messages[-1]["content"]) in self.replay:
            return Reply("yes" if self.replay[prompt]() else "no")
        self.sent.append(prompt)
        assert endpoint.name == "scripted" and endpoint.worst_case(request).tokens
        return endpoint.send(request)


def _run_check(executor: Executor, check: Callable[[], Awaitable[None]], *more: PoolName) -> None:
    """Open the executor with the rollouts' pool and any `more`, run `check`, and close it."""

    async def checked() -> None:
        try:
            needs = dict.fromkeys(more, Need(1, {}))
            await executor.open(needs | {"rollouts": Need(SLOTS, {})})
            await asyncio.wait_for(check(), TIMEOUT_SECONDS)
        finally:
            await executor.close()

    asyncio.run(checked())
