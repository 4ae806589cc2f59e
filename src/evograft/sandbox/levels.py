"""The levels of confinement, and the probe that tests one before it is used."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Literal

from evograft.core.errors import InputError
from evograft.core.text import one_line
from evograft.sandbox import bubblewrap, landlock, seatbelt
from evograft.sandbox.access import AccessRules, ConfinedCommand, build_rules

_START = """\
import importlib, sys, types
package = sys.modules["_evograft_sandbox"] = types.ModuleType("_evograft_sandbox")
package.__path__ = [sys.argv.pop(1)]
importlib.import_module("_evograft_sandbox." + sys.argv.pop(1)).main()"""

Level = Literal["bubblewrap", "landlock", "seatbelt", "process"]
LEVELS = ("bubblewrap", "landlock", "seatbelt", "process")
PROBE_SECONDS = 120.0
_BY_PLATFORM: dict[str, tuple[Level, ...]] = {
    "linux": ("bubblewrap", "landlock"),
    "darwin": ("seatbelt",),
}
_FIXES = {
    "bubblewrap": "Install the package `bubblewrap`, and allow it user namespaces.",
    "landlock": "Landlock needs Linux 5.13 or later on x86-64 or ARM64, with `landlock` among its "
    "security modules (in a container, Docker 23 or later).",
    "seatbelt": "Start evograft outside any other sandbox, since Seatbelt cannot be nested.",
}
_STARTUP = Path(__file__).with_name("startup")
# Under Landlock these still seem to exist, so a program that is refused them does not do without.
_KERNEL = ("/proc", "/sys/fs/cgroup", "/sys/devices/system", "/sys/kernel/mm")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_PROBE = """\
for name in opened/plain opened/hidden outside; do (read -r line <"$1/$name" && echo "$name"); done
for name in "$2/new" "$1/opened/plain" "$1/outside" "$1/new"; do (echo changed >"$name"); done"""


def script_command(module: str, *options: str) -> list[str]:
    """The module may import only the standard library and, relatively, modules like itself."""
    return [sys.executable, *options, "-c", _START, str(Path(__file__).parent), module]


def choose_level(named: Level | None) -> Level:
    """The named level, or else the strongest that passes the probe. Never `process` unasked."""
    if named == "process":
        return named
    possible = _BY_PLATFORM.get(sys.platform, ())
    if named and named not in possible:
        raise InputError(f"This system has no sandbox level `{named}`. Leave out --sandbox.")
    causes = []
    for level in [named] if named else possible:
        if (cause := obstacle(level)) is None:
            return level
        causes.append(f"{cause} {_FIXES[level]}")
    if named:
        raise InputError(f"The sandbox level `{named}` is required, but {causes[0]}")
    raise InputError(
        "Model-written code cannot be confined here, so it was not run.\n"
        + "".join(f"- {cause}\n" for cause in causes)
        + "To run it with your own access to files and the network, pass --sandbox process, "
        'or Sandbox("process") in Python.'
    )


def confine(
    level: Level, access: AccessRules, home: Path, *, supervised: bool = False
) -> ConfinedCommand:
    """Makes `scratch` and `tmp` in the empty folder `home`, and opens them besides `access`."""
    for name in ("scratch", "tmp"):
        (home / name).mkdir()
    return _CONFINERS[level](access, home, supervised)


def obstacle(level: Level) -> str | None:
    """Why a level does not work here, or None if it does."""
    if level == "bubblewrap" and not shutil.which("bwrap"):
        return "bubblewrap is not installed."
    return _probe(level, shutil.which("bwrap"))


@cache
def _probe(level: Level, _bwrap: str | None) -> str | None:
    """A confined shell has to reach what was opened to it, and no other file of the probe's."""
    with tempfile.TemporaryDirectory(prefix="evograft-") as folder:
        root = Path(folder).resolve()
        for name in ("opened", "home"):
            (root / name).mkdir()
        files = [root / name for name in ("opened/plain", "opened/hidden", "outside")]
        for file in files:
            file.write_text("as made\n")
        access = build_rules([root / "opened"], (), [root / "opened/hidden"], network=False)
        inside = confine(level, access, root / "home")
        command = [*inside.command, "/bin/sh", "-c", _PROBE, "sh", str(root), str(inside.scratch)]
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                cwd=root / "home/scratch",
                timeout=PROBE_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"{level} cannot start here ({one_line(str(error), 300)})."
        read = done.stdout.split()
        if (root / "new").exists() or any(file.read_text() != "as made\n" for file in files):
            return f"{level} let a probe write outside its folder."
        if {"opened/hidden", "outside"} & {*read}:
            return f"{level} let a probe read outside its folder."
        if read != ["opened/plain"] or not (root / "home/scratch/new").exists():
            return f"{level} cannot start here ({one_line(done.stderr, 300)})."
    return None


def _with_landlock(access: AccessRules, home: Path, supervised: bool) -> ConfinedCommand:
    (shared := home / "shm").mkdir()
    own = home / "scratch", home / "tmp", shared
    rules = dict.fromkeys((*_KERNEL, str(_STARTUP.resolve())), "read")
    rules |= {str(path): mode for path, mode in access.rules.items()}
    rules |= dict.fromkeys((*_DEVICES, *map(str, own)), "write")
    (order := home / "rules").write_text(json.dumps({"rules": rules, "network": access.network}))
    environment = {
        "EVOGRAFT_SHARED_MEMORY": str(shared),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
        "GIT_CONFIG_NOSYSTEM": "1",  # git fails on a settings file that it can see but not read
    }
    return ConfinedCommand([*script_command("landlock", "-I", "-S"), str(order)], *own, environment)


def _unconfined(access: AccessRules, home: Path, supervised: bool) -> ConfinedCommand:
    return ConfinedCommand([], home / "scratch", home / "tmp")


def describe_gaps(level: Level) -> str:
    """What this kernel's Landlock is too old to stop, as a sentence."""
    if level != "landlock" or (version := landlock.version()) >= landlock.SOCKETS_SINCE:
        return ""
    signals = " or signals to your processes" * (version < landlock.SIGNALS_SINCE)
    return f" This kernel cannot stop connections to Unix sockets{signals}; bubblewrap can."


_CONFINERS: dict[Level, Callable[[AccessRules, Path, bool], ConfinedCommand]] = {
    "bubblewrap": bubblewrap.confine,
    "landlock": _with_landlock,
    "seatbelt": seatbelt.confine,
    "process": _unconfined,
}
