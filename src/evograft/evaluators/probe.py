"""Runs inside the sandbox: traces an evaluation, to record how the evaluator uses the candidate.

Tracing is slow, so such an evaluation is never scored. Like `audit.py`, which loads it, this file
is copied into the sandbox, and has to run on older Pythons with only the standard library.
"""

from __future__ import annotations

import gc
import math
import os
import pickle
import sys
import threading
import zlib
from collections import Counter, deque
from itertools import islice
from time import perf_counter
from types import CodeType, FrameType, FunctionType, ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

MAX_TOLERANCE, TIGHT_TOLERANCE = 1e-4, 1e-9
MAX_CALLS, MAX_REPEATS = 2_000, 4  # recorded in all, and for one input
MAX_SCANS = 20  # of the variables of one function of the evaluator
MAX_VALUES, MAX_STATE = 20_000, 500  # objects that a scan for NaN visits, and a digest of state
MAX_SECONDS = 3.0  # spent on recording calls
_SEQUENCES = list, tuple, set, frozenset, deque
_RESUMABLE = 0x2A0  # the flags of generators and coroutines


def _digest(value: Any) -> int:
    try:
        return zlib.crc32(pickle.dumps(value))
    except Exception:
        return 0


def _count_items(values: Iterable[Any]) -> int:
    sized = (*_SEQUENCES, dict, str, bytes, bytearray)
    return sum(len(v) if isinstance(v, sized) else v.size if _is_array(v) else 0 for v in values)


def _sum_integers(values: Iterable[Any]) -> int:
    return sum(min(abs(value), 2**62) for value in values if type(value) is int)


def _is_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _holds_nan(values: Iterable[Any]) -> bool:
    """Look in sequences and arrays only, since a lone NaN is often a mark for "no value yet"."""
    queue = [(value, False) for value in values]
    for value, is_listed in queue:
        if isinstance(value, float):
            if is_listed and math.isnan(value):
                return True
        elif _is_array(value):
            if value.dtype.kind in "fc" and (value != value).any():
                return True
        elif isinstance(value, _SEQUENCES):
            queue += ((each, True) for each in islice(value, max(0, MAX_VALUES - len(queue))))
        elif isinstance(value, dict) and "__builtins__" not in value:
            parts = islice(value.values(), max(0, MAX_VALUES - len(queue)))
            queue += ((each, is_listed) for each in parts)
    return False


class Probe:
    """Records the calls into the candidate, NaN that reaches the evaluator, and its tolerances.

    `owner` says whose a file is, and `log` takes each observation. With `strict`, the evaluator's
    tolerances are tightened, and nothing else is recorded.
    """

    def __init__(self, owner: Callable[[str], str], log: Callable[..., None], strict: bool) -> None:
        self._find_owner, self._log, self._strict = owner, log, strict
        self._evaluator_file: str | None = None
        self._busy: set[int] = set()  # the threads that are inside the candidate
        self._counts: Counter[Any] = Counter()
        self._calls, self._seconds = 0, 0.0
        self._shortened: list[Any] = []  # inputs that the last call removed items from
        self._tolerances: set[float] = set()
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def add_evaluator(self, function: Any) -> None:
        """Take note of the evaluator's function, whose file the sandbox may lack."""
        if type(function := getattr(function, "func", function)) is FunctionType:
            self._evaluator_file = function.__code__.co_filename
            self._visit_function(function)
            self._visit_tolerances(function.__globals__)

    def _owner(self, filename: str) -> str:
        return self._find_owner(filename) or "evaluator" * (filename == self._evaluator_file)

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        if threading.get_ident() in self._busy:
            return None
        code = frame.f_code
        owner = self._owner(code.co_filename)
        if owner == "candidate" and self._strict:
            sys.settrace(None)
        elif owner == "candidate":
            return self._trace_candidate(frame)
        elif owner and (code.co_name == "<module>" or self._counts[code] < MAX_SCANS):
            if not self._counts:
                self._log("evaluator", True)
            self._counts[code] += 1
            frame.f_trace_lines = code.co_name == "<module>"
            return self._trace_evaluator
        return None

    def _trace_evaluator(self, frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code.co_name == "<module>" and (self._strict or event == "return"):
            self._visit_tolerances(frame.f_globals)
        if event == "return" and _holds_nan([*frame.f_locals.values()]):
            self._log("nan", True)
        return self._trace_evaluator

    def _trace_candidate(self, frame: FrameType) -> Any:
        code, thread, frame.f_trace_lines = frame.f_code, threading.get_ident(), False
        is_function = code.co_flags & 1 and not code.co_flags & _RESUMABLE
        has_room = self._calls < MAX_CALLS and self._seconds < MAX_SECONDS
        record = self._begin_call(frame) if is_function and has_room else None
        self._busy.add(thread)

        def on_event(_: FrameType, event: str, value: Any) -> Any:
            if event == "return":
                self._busy.discard(thread)
                if record:
                    record(value)
            return on_event

        return on_event

    def _begin_call(self, frame: FrameType) -> Callable[[Any], None] | None:
        """Return the function that records this call, given its result."""
        entered = perf_counter()
        name, names, given = frame.f_code.co_name, frame.f_globals, frame.f_locals
        arguments = [given[key] for key in frame.f_code.co_varnames if key in given]
        defaults = getattr(names.get(name), "__defaults__", None) or ()
        arguments = [each for each in arguments if not any(each is own for own in defaults)]
        key, items = _digest(arguments), _count_items(arguments)
        sizes = [_count_items([each]) for each in arguments]
        self._counts[name, key] += 1
        if self._counts[name, key] > MAX_REPEATS:
            self._seconds += perf_counter() - entered
            return None
        self._calls += 1
        is_reused = any(each is old for each in arguments for old in self._shortened)
        state, began = self._digest_state(names), perf_counter()

        def record(result: Any) -> None:
            ended = perf_counter()
            if _holds_nan([result]):
                self._log("nan", True)
            size = items or _sum_integers(arguments)
            # A program may use up its input, if it answers for all of it and is not given it again.
            is_short = isinstance(result, (*_SEQUENCES, type(None))) and len(result or ()) < items
            self._shortened = [a for n, a in enumerate(arguments) if _count_items([a]) < sizes[n]]
            cut = is_reused or (is_short and bool(self._shortened))
            stored = state != self._digest_state(names)
            memoised = hasattr(names.get(name), "cache_info")
            answer = 0 if result is None else _digest(result)
            call = name, os.getpid(), key, size, cut, ended - began, stored, memoised
            self._log("call", [*call, answer])  # the fields of `ObservedCall`
            self._seconds += began - entered + perf_counter() - ended

        return record

    def _digest_state(self, names: dict[str, Any]) -> int:
        """Hash the identities and sizes of what the candidate's module keeps between calls."""
        queue = [value for name, value in names.items() if not name.startswith("__")]
        seen, marks = {id(names)}, []
        for value in queue:
            if id(value) in seen or isinstance(value, (ModuleType, CodeType)):
                continue
            seen.add(id(value))
            parts: Iterable[Any] = ()
            if isinstance(value, FunctionType):
                if value.__globals__ is names:
                    parts = value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)
            elif isinstance(value, (dict, *_SEQUENCES)):
                parts = value.values() if isinstance(value, dict) else value
            elif type(value).__name__ == "_lru_cache_wrapper":
                marks.append(value.cache_info().currsize)
            elif type(value).__name__ == "cell":
                parts = gc.get_referents(value)
            elif getattr(value, "__module__", None) == names.get("__name__", ""):
                parts = [*getattr(value, "__dict__", {}).values()]
            marks += id(value), _count_items([value])
            queue += islice(parts, max(0, min(20, MAX_STATE - len(queue))))
        return hash(tuple(marks))

    def _visit_tolerances(self, names: dict[str, Any]) -> None:
        """Log the tolerances in a module of the evaluator and, if `strict`, tighten them."""
        for name, value in [*names.items()]:
            if type(value) is float:
                names[name] = self._tighten(value)
            own = isinstance(value, type) and value.__module__ == names.get("__name__")
            for each in vars(value).values() if own else [value]:
                self._visit_function(getattr(each, "__func__", each) if own else each)

    def _visit_function(self, function: Any) -> None:
        if type(function) is FunctionType and self._owner(function.__code__.co_filename):
            function.__code__ = self._tighten(function.__code__)
            function.__defaults__ = self._tighten(function.__defaults__)

    def _tighten(self, value: Any) -> Any:
        """Treat `1e-6` as a tolerance, and also `1.000001`, to which Python folds `1 + 1e-6`."""
        if type(value) is CodeType:
            return value.replace(co_consts=self._tighten(value.co_consts))
        if type(value) is tuple:
            return tuple(map(self._tighten, value))
        if type(value) is not float or not abs(value) < 1e4:
            return value
        offset = value - round(value, 2)
        tolerance = float(f"{abs(offset):.0e}")
        is_round = math.isclose(tolerance, abs(offset), rel_tol=1e-3)
        if not (is_round and TIGHT_TOLERANCE < tolerance <= MAX_TOLERANCE):
            return value
        if tolerance not in self._tolerances:
            self._tolerances.add(tolerance)
            self._log("tolerance", tolerance)
        return round(value, 2) + math.copysign(TIGHT_TOLERANCE, offset) if self._strict else value
