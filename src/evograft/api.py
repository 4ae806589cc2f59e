"""`evolve`, `evolve_program`, `evaluate` and their `async` forms."""

from __future__ import annotations

import asyncio
import inspect
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import fields
from typing import Any, ParamSpec, TypeVar

from evograft.build import build
from evograft.config import EvalRunConfig, ProgramRunConfig, TaskRunConfig
from evograft.core.threads import run_in_thread
from evograft.engine.result import Result
from evograft.engine.run import execute

__all__ = [
    "evaluate",
    "evaluate_async",
    "evolve",
    "evolve_async",
    "evolve_program",
    "evolve_program_async",
]

P = ParamSpec("P")
T = TypeVar("T")

_EVOLVE = """Improve an artifact on `tasks`, and measure the gain on tasks that were held out.

The arguments are the options of `evograft evolve`, and `docs/reference/python.md` describes them.
Name the files and the model, or give objects of your own:

    evolve("tickets.csv", start="prompt.md", model="openai:gpt-6.1-terra", max_cost=2)
    evolve(tasks, reward, run=run, propose=propose, max_calls=200)

`run(rendered, task)` gives an output, `reward(task, output)` scores it from 0 to 1, and
`propose(rendered, task, output, reward)` answers a failure with a change. Each may be `async`.
`agent` stands in for `run` and `propose`, and its environment for `reward`. Naming an existing
`run_dir` resumes it.
"""
_EVOLVE_PROGRAM = """Improve a text, file or folder against an evaluator, which runs in the sandbox.

The arguments are the options of `evograft program`, and `docs/guides/programs.md` describes them:

    evolve_program("solver.py", "evaluator.py", model="openai:gpt-6.1-terra", iterations=50)

`evaluate` is a function of a path, a Python file with `evaluate(path)`, or a command that prints
JSON. `model` may map several models to their weights. The start and the winner are evaluated
afresh at the end. Naming an existing `run_dir` resumes it.
"""
_EVALUATE = """Measure a start on every task, or compare it `against` another, with no search.

The arguments are the options of `evograft eval`, and `docs/guides/eval.md` describes them:

    evaluate("tickets.csv", start="old.md", against="new.md", model="openai:gpt-6.1-terra")
    evaluate(tasks, reward, run=run, start="Be brief.", fail_under=0.9).passed

`model` may be a list. The result's `scores` has an entry for each start with each model. Naming an
existing `run_dir` resumes it.
"""


def _entry_points(
    name: str, doc: str, config: Callable[P, TaskRunConfig | ProgramRunConfig], *unused: str
) -> tuple[Callable[P, Result], Callable[P, Coroutine[Any, Any, Result]]]:
    """Return a blocking and an `async` function that take the public fields of a config."""
    hidden = {each.name for each in fields(config) if "internal" in each.metadata}  # type: ignore[arg-type]
    hidden.update(unused)
    public = [p for p in inspect.signature(config).parameters.values() if p.name not in hidden]
    signature = inspect.Signature(public, return_annotation="Result")

    def configure(*args: P.args, **kwargs: P.kwargs) -> TaskRunConfig | ProgramRunConfig:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}() {error}") from None
        return config(*args, **kwargs)

    def blocking(*args: P.args, **kwargs: P.kwargs) -> Result:
        return block_on(execute(build(configure(*args, **kwargs))))

    async def awaitable(*args: P.args, **kwargs: P.kwargs) -> Result:
        return await execute(build(configure(*args, **kwargs)))

    for function, suffix in ((blocking, ""), (awaitable, "_async")):
        vars(function)["__signature__"], function.__doc__ = signature, doc
        function.__name__ = function.__qualname__ = name + suffix
    return blocking, awaitable


evolve, evolve_async = _entry_points("evolve", _EVOLVE, TaskRunConfig)
evolve_program, evolve_program_async = _entry_points(
    "evolve_program", _EVOLVE_PROGRAM, ProgramRunConfig
)
evaluate, evaluate_async = _entry_points(
    "evaluate", _EVALUATE, EvalRunConfig, "propose", "policies", "label_count",
    *{e.name for e, _ in TaskRunConfig.options()} - {e.name for e, _ in EvalRunConfig.options()},
)  # fmt: skip


def block_on(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on an event loop of its own, even if the caller is inside another.

    Ctrl-C and SIGTERM cancel it, and wait for it to save.
    """
    started: Future[asyncio.Task[T]] = Future()
    notes: list[str] = []

    async def main() -> T:
        started.set_result(task := asyncio.ensure_future(watched()))
        return await task

    async def watched() -> T:
        try:
            return await work
        except asyncio.CancelledError as cancelled:
            notes.extend(getattr(cancelled, "__notes__", ()))
            raise

    with _terminate_as_interrupt():
        done = run_in_thread(lambda: asyncio.run(main()))
        try:
            return done.result()
        except KeyboardInterrupt as interrupt:
            task = started.result()
            with suppress(RuntimeError):  # the loop has closed already
                task.get_loop().call_soon_threadsafe(task.cancel)
            done.exception()
            for note in notes:
                interrupt.add_note(note)
            raise


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    ours = threading.current_thread() is threading.main_thread()
    ours = ours and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
