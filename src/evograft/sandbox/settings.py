"""The limits on sandboxed code, and what is opened to it."""

from __future__ import annotations

import os
import site
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from evograft.core.errors import InputError, check_number, unknown_name
from evograft.core.paths import user_path
from evograft.core.secrets import is_secret_name, redact
from evograft.core.text import as_list
from evograft.sandbox.levels import LEVELS, Level, choose_level, describe_gaps

_INHERITED_VARIABLES = (
    "LANG", "LC_ALL", "LC_CTYPE", "TZ", "PYTHONPATH", "PYTHONHASHSEED", "LD_LIBRARY_PATH",
    "JAVA_HOME", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
)  # fmt: skip
Paths = Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Sandbox:
    """The limits on one job in the sandbox, and what is opened to it.

    Args:
        level: By default, the strongest that works here. `process` confines nothing, and is
            never chosen for you.
        timeout: The time limit, in seconds.
        memory_mb: The memory limit, for all of the job's processes together.
        output_mb: The limit on what the job prints and returns.
        read: Paths that the job may read.
        write: Paths that the job may write.
        network: Whether the job may use the network.
        env: The names of environment variables to pass on. A secret is refused.

    Example:
        sandbox = Sandbox(timeout=60, memory_mb=2048, read=["data"])
    """

    level: Level | None = None
    timeout: float = 300.0
    memory_mb: float = 4096
    output_mb: float = 16
    read: Paths = ()
    write: Paths = ()
    network: bool = False
    env: Iterable[str] = ()

    def __post_init__(self) -> None:
        if self.level not in (None, *LEVELS):
            raise unknown_name("sandbox level", self.level, LEVELS)
        check_number("timeout", self.timeout, 0.001, 1e7)
        check_number("memory_mb", self.memory_mb, 32, 1e8)
        check_number("output_mb", self.output_mb, 0.001, 1024)
        for name in ("read", "write"):
            object.__setattr__(self, name, tuple(map(_check_exists, as_list(getattr(self, name)))))
        object.__setattr__(self, "env", tuple(as_list(self.env)))
        for name in self.env:
            if "=" in name:
                raise InputError("Name a variable to pass to the sandbox without its value.")
            if is_secret_name(name) or redact(value := os.environ.get(name, "")) != value:
                raise InputError(f"{name} looks like a secret, and no secret enters the sandbox.")

    def chosen_level(self) -> Level:
        """Return the level to use. Raise `InputError` if it fails its probe, or all of them do."""
        return choose_level(self.level)

    def describe(self) -> str:
        if (level := self.chosen_level()) == "process":
            return "Sandbox: process. Candidates can reach your files and the network."
        network = "the network is open" if self.network else "no network"
        writes = "writes only to scratch" + "".join(f" and {path}" for path in self.write)
        return f"Sandbox: {level} ({network}, no home folder, {writes}).{describe_gaps(level)}"

    def environment(self) -> dict[str, str]:
        """Return a job's environment variables, none of which holds a secret."""
        found = {name: os.environ.get(name) for name in (*_INHERITED_VARIABLES, *self.env)}
        python = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUSERBASE": site.getuserbase()}
        return {"PATH": search_path(), **python} | {
            name: value for name, value in found.items() if value and redact(value) == value
        }


def search_path() -> str:
    """Return PATH with our interpreter first, so that `python` means this environment's."""
    return os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])


def _check_exists(path: str | os.PathLike[str]) -> Path:
    if not (found := user_path(path).absolute()).exists():
        raise InputError(f"The sandbox cannot open {path}: there is no such file or folder.")
    return found
