"""Records the lines that a Python benchmark runs, with their times and the arguments they pass.

It is staged as `sitecustomize` for the repository's own Python, so it imports nothing of evograft.
"""

from __future__ import annotations

import atexit
import builtins
import hashlib
import io
import json
import os
import pickle
import sys
import time
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

RULES = "rules.json"
MAX_LINES = 100_000  # later ones are only counted
MAX_HASHING_SECONDS = 10.0
_RESUMABLE = 0x20 | 0x80 | 0x200  # the flags of generators and coroutines
_wall, _cpu = time.perf_counter, time.process_time
Binding = tuple[dict[str, Any], str, Any]


def _list_functions(names: dict[str, Any]) -> list[Binding]:
    found = [*names.items()]
    return [(names, k, v) for k, v in found if callable(v) or isinstance(v, ModuleType)]


class _ArgumentPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        """Name what cannot be pickled, but is often held by an object that can."""
        if isinstance(value, ModuleType) or type(value).__module__ == "_thread":
            return type(value).__name__
        return getattr(value, "__qualname__", None) if callable(value) else None


class BenchmarkTracer:
    """Traces the benchmark's own frames. What the program runs counts towards the calling line."""

    def __init__(self, root: str, benchmark: list[str], hashes: bool) -> None:
        self._root, self._benchmark = root + os.sep, {*benchmark, "<string>", "<timeit-src>"}
        self._hashing_left = MAX_HASHING_SECONDS * hashes
        self._lines: list[list[Any]] = []  # place, arguments, processor time, elapsed time
        self._count, self._inside, self._patched = 0, False, False
        self._since = _cpu(), _wall()
        self._shared = [*_list_functions(vars(time)), (vars(builtins), "print", print)]
        self._shared.append((sys.modules, "time", time))
        self._watched: list[Binding] = []
        self._globals: dict[str, Any] = {}  # of the benchmark's latest line

    def on_call(self, frame: FrameType, *_: Any) -> Any:
        if self._inside:
            return None
        if (file := frame.f_code.co_filename) in self._benchmark or file.startswith(self._root):
            file = os.path.normpath(file)
        if file in self._benchmark:
            # Libraries build code from strings too, and `python -c` has it in `__main__`.
            is_own = file != "<string>" or frame.f_globals.get("__name__") == "__main__"
            return self._on_line if is_own else None
        if not file.startswith(self._root):
            return None
        self._inside, frame.f_trace_lines = True, False
        if 0 < self._count <= MAX_LINES:
            self._add_time()
            self._lines[-1][1] += self._hash_call(frame)
            self._watched = _list_functions(self._globals)
            self._since = _cpu(), _wall()
        return self._on_return

    def _on_return(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._inside = False
            self._add_time()
            bindings, self._watched = (*self._shared, *self._watched), []
            self._patched |= any(names.get(name) is not old for names, name, old in bindings)
            self._since = _cpu(), _wall()
        return self._on_return

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            self._add_time()
            self._count, self._globals = self._count + 1, frame.f_globals
            if self._count <= MAX_LINES:
                place = f"{frame.f_code.co_filename.rpartition(os.sep)[2]}, line {frame.f_lineno}"
                self._lines.append([place, "", 0.0, 0.0])
                self._since = _cpu(), _wall()
        return self._on_line

    def _add_time(self) -> None:
        if 0 < self._count <= MAX_LINES:
            self._lines[-1][2] += _cpu() - self._since[0]
            self._lines[-1][3] += _wall() - self._since[1]

    def _hash_call(self, frame: FrameType) -> str:
        """Return a digest of a call's function and arguments, or `?` if they are not known."""
        if self._hashing_left <= 0 or frame.f_code.co_flags & _RESUMABLE:
            return "?"
        began, code, stream = _wall(), frame.f_code, io.BytesIO()
        try:
            _ArgumentPickler(stream).dump([code.co_filename, code.co_name, dict(frame.f_locals)])
            return hashlib.sha256(stream.getvalue()).hexdigest()[:12]
        except Exception:
            return "?"
        finally:
            self._hashing_left -= _wall() - began

    def save(self, file: Path) -> None:
        sys.settrace(None)
        self._add_time()
        file.write_text(json.dumps([self._count, self._patched, self._lines]))


def _start(folder: Path) -> None:
    sys.path.remove(str(folder))
    if (shadowed := PathFinder.find_spec("sitecustomize")) and shadowed.loader:
        shadowed.loader.exec_module(module_from_spec(shadowed))
    tracer = BenchmarkTracer(**json.loads((folder / RULES).read_text()))
    atexit.register(tracer.save, folder / f"{os.getpid()}.trace")
    sys.settrace(tracer.on_call)


if __name__ == "sitecustomize":
    _start(Path(__file__).parent)
