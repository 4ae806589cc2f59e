"""`evolve`, `evolve_program` and their `async` forms."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from evograft.api.blocking import block_on
from evograft.api.programs.prepare import prepare_program
from evograft.api.tasks.prepare import prepare
from evograft.engine.result import Result
from evograft.engine.run import Run, execute

__all__ = ["evolve", "evolve_async", "evolve_program", "evolve_program_async"]

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])


def _entry_points(
    name: str,
    assemble: Callable[P, Run],
) -> tuple[Callable[P, Result], Callable[P, Coroutine[Any, Any, Result]]]:
    """Both take exactly the arguments of `assemble`, which are written down once."""

    def public(function: F) -> F:
        signature = inspect.signature(assemble).replace(return_annotation="Result")
        vars(function)["__signature__"] = signature
        function.__name__ = function.__qualname__ = function.__name__.replace("evolve", name)
        function.__doc__ = assemble.__doc__
        return function

    @public
    def evolve(*args: P.args, **kwargs: P.kwargs) -> Result:
        return block_on(execute(assemble(*args, **kwargs)))

    @public
    async def evolve_async(*args: P.args, **kwargs: P.kwargs) -> Result:
        return await execute(assemble(*args, **kwargs))

    return evolve, evolve_async


evolve, evolve_async = _entry_points("evolve", prepare)
evolve_program, evolve_program_async = _entry_points("evolve_program", prepare_program)
