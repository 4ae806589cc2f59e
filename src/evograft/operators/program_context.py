"""What a request shows beside a program: its environment, its frozen code and its faulty lines."""

from __future__ import annotations

import platform
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import groupby
from pathlib import PurePosixPath

from evograft.core.encoding import decode_text
from evograft.core.errors import InputError
from evograft.core.paths import matches_patterns
from evograft.core.secrets import redact
from evograft.dataloader.source import SourceSnapshot

FROZEN_CHARS = 24_000  # of frozen code in one request
EXCERPT_LINES = 30  # on each side of a line that a repair concerns
MAX_IMPORTS = 40

_LIBRARIES = (
    "numpy", "scipy", "pandas", "polars", "numba", "cython", "sympy", "mpmath", "gmpy2", "networkx",
    "shapely", "cvxpy", "ortools", "pulp", "cma", "scikit-learn", "statsmodels", "xgboost",
    "lightgbm", "catboost", "torch", "triton", "jax", "optax", "tensorflow", "mlx", "pillow",
)  # fmt: skip
_IMPORT = re.compile(r"^(?:from|import) +(\w+)", re.MULTILINE)
_OTHER_PYTHON = re.compile(r"/python|python\d\.\d|pypy|\b(?:uv|conda|poetry|pixi|pdm|hatch) run\b")
_CODE_FILE = re.compile(
    r".*\.(?:py[ix]?|pxd|[ch](?:pp|xx)?|cc|hh|cuh?|rs|go|java|kt|scala|cs|swift|[cm]?js|[jt]sx?|rb"
    r"|php|lua|jl|r|m|f90|zig|hs|mli?|sh|cmake|mk|proto)|makefile|cmakelists.txt|cargo.toml|go.mod"
)
_LIKE_ANSWERS = re.compile(
    r"answer|expected|solution|gold|truth|oracle|reference|label|snapshot|fixture|hidden|secret"
    r"|private|sealed|held.?out|hold.?out|(?<![a-z])(?:test)?(?:data(?:set)?|case|key)s?(?![a-z])"
)
_PYTHON_LOGIC = re.compile(r"^[ \t]*(?:(?:def|async def|class|assert|for) |print\()", re.MULTILINE)
_HUNK = re.compile(r"^\+\+\+ b/(.+)|^@@ -\S+ \+(\d+)(?:,(\d+))? @@", re.MULTILINE)
_ERROR_PLACE = re.compile(r"([\w.+-]{1,255})(?:\"?, line |:)(\d{1,9})")


def describe_environment(texts: Mapping[str, str], timeout: float, command: str = "") -> str:
    """State the time limit and, unless `command` brings its own Python, the version and libraries.

    The libraries are the common numerical ones, and those that the program imports.
    """
    limit = f"An evaluation fails after {timeout:g} seconds."
    code = [text for name, text in texts.items() if name.endswith(".py")]
    if not code or _OTHER_PYTHON.search(command.replace(sys.executable, "")):
        return limit
    own = {part.removesuffix(".py") for name in texts for part in name.split("/")}
    imported = {name for text in code for name in _IMPORT.findall(text)}
    imported -= own | sys.stdlib_module_names
    found = []
    for name in dict.fromkeys([*_LIBRARIES, *sorted(imported)[:MAX_IMPORTS]]):
        with suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    libraries = f", with {', '.join(found)}" if found else ""
    return (
        f"{limit} It runs Python {platform.python_version()}{libraries}. "
        "Import no other library, unless the program does already."
    )


def read_frozen_code(
    source: SourceSnapshot, private: Sequence[str] = (), room: float = FROZEN_CHARS
) -> dict[str, str]:
    """Return the frozen files that a model may read, shortest first, up to `room` characters.

    A frozen file may hold answers, so only source code is shown: never data, a file that is named
    like answers or matches `private`, or a Python file of constants alone.
    """
    shown = {}
    for name in sorted(source.uneditable, key=lambda name: len(source.files[name][0])):
        data, path = source.files[name][0], PurePosixPath(name.lower())
        if len(data) + len(name) > room:
            break
        if not _CODE_FILE.fullmatch(path.name):
            continue
        if not matches_patterns(name, source.frozen) or matches_patterns(name, [*private, ".*"]):
            continue
        if _LIKE_ANSWERS.search(str(path)) or (source.path and (source.path / name).is_symlink()):
            continue
        with suppress(InputError):  # it is not text
            text = decode_text(data)
            if text.strip() and (path.suffix != ".py" or _PYTHON_LOGIC.search(text)):
                shown[name], room = redact(text), room - len(data) - len(name)
    return dict(sorted(shown.items()))


def excerpt_faulty_lines(texts: Mapping[str, str], patch: str, error: str) -> dict[str, list[str]]:
    """Return, by file, the passages around the lines that `patch` changed or `error` names."""
    wanted: dict[str, set[int]] = {}
    for name, first, last in [*_list_hunks(patch), *_list_error_lines(texts, error)]:
        wanted.setdefault(name, set()).update(range(first - EXCERPT_LINES, last + EXCERPT_LINES))
    return {name: _cut_passages(texts[name], wanted[name]) for name in texts if name in wanted}


def _cut_passages(text: str, numbers: set[int]) -> list[str]:
    runs = groupby(enumerate(text.split("\n"), 1), lambda each: each[0] in numbers)
    return ["\n".join(line for _, line in run) for is_kept, run in runs if is_kept]


def _list_hunks(patch: str) -> Iterator[tuple[str, int, int]]:
    name = ""
    for file, first, length in _HUNK.findall(patch):
        name = file or name
        if first:
            yield name, int(first), int(first) + int(length or 1)


def _list_error_lines(names: Iterable[str], error: str) -> Iterator[tuple[str, int, int]]:
    for file, line in _ERROR_PLACE.findall(error):
        for name in names:
            if name.rpartition("/")[2] == file:
                yield name, int(line), int(line) + 1
