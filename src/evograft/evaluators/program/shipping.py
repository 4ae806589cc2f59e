"""Copies a user's function, with all that it refers to, for the sandbox."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from io import BytesIO
from random import Random, SystemRandom
from typing import Any

from evograft.core.errors import InputError

MAX_PICKLE_BYTES = 200_000_000


def shipped(function: Callable[..., Any]) -> bytes:
    """By value: to import the function's module in the sandbox would run the user's script."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            """A copied generator would repeat its draws, so that noise looked exact."""
            kind = type(value)
            if kind in (Random, SystemRandom):
                return kind, ()
            if kind.__module__.startswith("numpy.random") and hasattr(value, "random"):
                generator = getattr(value, "bit_generator", None)
                return (import_module("numpy.random").default_rng if generator else kind), ()
            return super().reducer_override(value)

    name = getattr(getattr(function, "func", function), "__module__", "")
    module = None if name in cloudpickle.list_registry_pickle_by_value() else sys.modules.get(name)
    if module:
        cloudpickle.register_pickle_by_value(module)
    try:
        Pickler(stream := BytesIO()).dump(function)
    except Exception as error:
        raise InputError(
            f"The evaluator has to be copied into the sandbox, but cannot be: {error}. Have it "
            "make such objects itself, or put it in a file with evaluate(path)."
        ) from None
    finally:
        if module:
            cloudpickle.unregister_pickle_by_value(module)
    if len(data := stream.getvalue()) > MAX_PICKLE_BYTES:
        raise InputError(
            f"The evaluator holds more than the limit of {MAX_PICKLE_BYTES:,} bytes. "
            "Have it read its data from a file."
        )
    return data
