"""DSPy, loaded when it is first needed."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from evograft.core.errors import missing_extra


@cache
def dspy() -> Any:
    if not find_spec("dspy"):
        raise missing_extra("The DSPy optimiser", "dspy")
    if not hasattr(module := import_module("dspy"), "lm15"):
        raise missing_extra("This DSPy is older than 3.5. The optimiser", "dspy")
    return module
