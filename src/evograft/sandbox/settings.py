"""What sandboxed code may use and reach."""

from __future__ import annotations

import os
import site
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from evograft.core.errors import InputError, check_number, unknown_name
from evograft.core.secrets import is_secret_name, redact
from evograft.core.text import as_list
from evograft.sandbox.levels import LEVELS, Level, choose_level, describe_gaps

_INHERITED = (
    "LANG", "LC_ALL", "LC_CTYPE", "TZ", "PYTHONPATH", "PYTHONHASHSEED", "LD_LIBRARY_PATH",
    "JAVA_HOME", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
)  # fmt: skip
Paths = Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Sandbox:
    """The limits on one job, and what is opened to it.

    `level` is the strongest that works here, unless one is named. `process` confines nothing, and
    is never chosen for you. `timeout` is in seconds. `memory_mb` is for all the job's processes
    together, and `output_mb` for what they print. `read` and `write` name paths, and `env`
    environment variables to pass on.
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
            object.__setattr__(self, name, tuple(map(_existing, as_list(getattr(self, name)))))
        object.__setattr__(self, "env", tuple(as_list(self.env)))
        for name in self.env:
            if "=" in name:
                raise InputError("Name a variable to pass to the sandbox without its value.")
            if is_secret_name(name) or redact(value := os.environ.get(name, "")) != value:
                raise InputError(f"{name} looks like a secret, and no secret enters the sandbox.")

    def chosen_level(self) -> Level:
        """Raises `InputError` if the level fails its probe, or no level passes it."""
        return choose_level(self.level)

    def describe(self) -> str:
        if (level := self.chosen_level()) == "process":
            return "Sandbox: process. Candidates can reach your files and the network."
        network = "the network is open" if self.network else "no network"
        writes = "writes only to scratch" + "".join(f" and {path}" for path in self.write)
        return f"Sandbox: {level} ({network}, no home folder, {writes}).{describe_gaps(level)}"

    def environment(self) -> dict[str, str]:
        found = {name: os.environ.get(name) for name in (*_INHERITED, *self.env)}
        python = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUSERBASE": site.getuserbase()}
        return {"PATH": search_path(), **python} | {
            name: value for name, value in found.items() if value and redact(value) == value
        }


def search_path() -> str:
    """With our interpreter first, `python` in a command means the environment that we are in."""
    return os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])


def _existing(path: str | os.PathLike[str]) -> Path:
    if not (found := Path(path).expanduser().absolute()).exists():
        raise InputError(f"The sandbox cannot open {path}: there is no such file or folder.")
    return found
