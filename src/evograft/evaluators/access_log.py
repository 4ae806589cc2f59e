"""Runs inside the sandbox: records the paths that an evaluation of the start tries to use."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from types import FrameType
from typing import Any

MAX_PATHS = 2_000
_STDLIB, _PACKAGE = str(Path(os.__file__).parent), str(Path(__file__).parents[1])
_KINDS = {"os.listdir": "read", "os.scandir": "read", "os.mkdir": "write", "open": "read"}
_KINDS |= {"subprocess.Popen": "read"}


class AccessLog:
    """Records each path with its use: `read`, `write`, `import` or `probe`.

    It also records whether the user's own code asked for it, and not a library.
    """

    def __init__(self) -> None:
        self._paths: dict[tuple[str, str], bool] = {}
        sys.addaudithook(self._on_event)
        sys.meta_path.append(self)
        # A test for a file's existence raises no audit event.
        for name in ("exists", "isfile", "isdir"):
            setattr(os.path, name, self._wrap(getattr(os.path, name)))
        for name in ("exists", "is_file", "is_dir"):
            setattr(Path, name, self._wrap(getattr(Path, name)))

    def entries(self) -> list[tuple[str, str, bool]]:
        found = [*self._paths.items()]
        return [(os.path.realpath(path), kind, own) for (path, kind), own in found]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """As the last finder, this hears only of the imports that fail."""
        for folder in sys.path if path is None else ():
            if isinstance(folder, str) and not _is_library(folder):
                for file in (name, f"{name}.py"):
                    self._record(Path(folder, file), "import")

    def _wrap(self, test: Callable[..., bool]) -> Callable[..., bool]:
        @wraps(test)
        def probe(path: Any, **options: Any) -> bool:
            if not (found := test(path, **options)):
                self._record(path, "probe")
            return found

        return probe

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if kind := _KINDS.get(event):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if event != "os.mkdir" or not os.access(arguments[0], os.F_OK):
                self._record(arguments[0], "write" if writes else kind)

    def _record(self, path: Any, kind: str) -> None:
        if not isinstance(path, str | os.PathLike) or len(self._paths) >= MAX_PATHS:
            return
        if (key := (os.fsdecode(path), kind)) in self._paths or _is_library(key[0]):
            return
        frame: FrameType | None = sys._getframe()
        while frame and _is_plumbing(file := frame.f_code.co_filename):
            if kind != "import" and "importlib._bootstrap" in file:
                return  # Python looks into every folder on its path, needed or not
            frame = frame.f_back
        if "\0" not in key[0]:
            self._paths[key] = frame is not None and not _is_library(frame.f_code.co_filename)


def _is_library(path: str) -> bool:
    return "-packages" in path or path.startswith((_STDLIB, _PACKAGE))


def _is_plumbing(file: str) -> bool:
    is_standard = file.startswith((_STDLIB, "<frozen")) and "-packages" not in file
    return is_standard or file == __file__
