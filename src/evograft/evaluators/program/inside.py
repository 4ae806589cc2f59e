"""The part of a Python evaluator that runs inside the sandbox. Each entry point answers in JSON."""

from __future__ import annotations

import base64
import inspect
import json
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from evograft.core.task import Score
from evograft.evaluators.program import audit, shim

BYTES = "\0bytes"  # the one key of an object that stands for bytes


def answering(work: Callable[..., Any], *arguments: Any) -> str:
    auditor = audit.install(scratch := str(Path.cwd()))
    modules, environment = {*sys.modules}, dict(os.environ)
    shim.install()
    try:
        value = work(*arguments)
        if auditor:
            auditor.finish()
        # A library that was imported ahead of time would miss a change to the environment.
        imported = (
            [m for m in [*sys.modules] if m not in modules] if os.environ == environment else []
        )
        return json.dumps({"value": value, "imported": imported}, default=_plain, skipkeys=True)
    except BaseException as error:
        return json.dumps({"raised": _told(error, scratch)})


def functions_of(file: str, source: str) -> list[str]:
    """`evaluate` if it is there, and then the stages of a cascade."""
    names = vars(_module(file, source))
    stages = takewhile(names.__contains__, (f"evaluate_stage{n}" for n in count(1)))
    return [name for name in ("evaluate", *stages) if callable(names.get(name))]


def unpickles(function: bytes) -> bool:
    return callable(pickle.loads(function))


def call_file(file: str, source: str, name: str, path: str) -> Any:
    return _result(getattr(_module(file, source), name), path)


def call_function(function: bytes, path: str) -> Any:
    evaluate = pickle.loads(function)
    # `multiprocessing` finds a function by its name in its module, which was not imported here.
    names = getattr(evaluate, "__globals__", {})
    if (name := names.get("__name__")) == "__main__":
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(names)
    return _result(evaluate, path)


def _module(file: str, source: str) -> ModuleType:
    """From the text that was read when the run began, whatever has become of the file."""
    sys.path.insert(0, str(Path(file).parent))
    sys.argv = [file]
    module = ModuleType(Path(file).stem)
    module.__file__ = file
    sys.modules.setdefault(module.__name__, module)
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


def _result(function: Callable[[str], Any], path: str) -> Any:
    if inspect.iscoroutine(value := function(path)):
        import asyncio

        value = asyncio.run(value)
    if isinstance(value, Score):
        return {**value.metrics, "score": value.reward, "feedback": value.feedback}
    if isinstance(getattr(value, "metrics", None), Mapping):
        artifacts = getattr(value, "artifacts", None)
        return {**value.metrics, "artifacts": artifacts} if artifacts else value.metrics
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return {BYTES: base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # an array, or one of its numbers
        return float(value) if type(plain := value.tolist()) is type(value) else plain
    with suppress(Exception):
        return float(value)
    return str(value)


def _told(error: BaseException, scratch: str) -> str:
    """The evaluator's own lines may hold the right answers, so only their places are given."""
    lines = []
    for frame in traceback.extract_tb(error.__traceback__)[-20:]:
        if frame.filename != __file__ and not frame.filename.startswith("<frozen"):
            lines.append(f"{Path(frame.filename).name}, line {frame.lineno}, in {frame.name}\n")
            if frame.line and frame.filename.startswith(scratch + os.sep):
                lines.append(f"    {frame.line}\n")
    return "".join([*lines, *traceback.format_exception_only(error)]).strip()
