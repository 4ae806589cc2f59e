"""The levels of confinement (bubblewrap, Landlock, Seatbelt), and the probe that tests one."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Literal, get_args

from evograft.core.errors import InputError
from evograft.core.text import one_line
from evograft.sandbox import landlock
from evograft.sandbox.access import AccessRules, ConfinedCommand, Mode, build_rules, find_mode

_SCRIPT_LOADER = """\
import importlib, sys, types
package = sys.modules["_evograft_sandbox"] = types.ModuleType("_evograft_sandbox")
package.__path__ = [sys.argv.pop(1)]
module, function = sys.argv.pop(1).split(".")
getattr(importlib.import_module("_evograft_sandbox." + module), function)()"""

Level = Literal["bubblewrap", "landlock", "seatbelt", "process"]
LEVELS = get_args(Level)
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
_PROBE_SCRIPT = """\
for name in opened/plain opened/hidden outside; do (read -r line <"$1/$name" && echo "$name"); done
for name in "$2/new" "$1/opened/plain" "$1/outside" "$1/new"; do (echo changed >"$name"); done"""


def choose_level(named: Level | None) -> Level:
    """Return the named level, or else the strongest that passes the probe, but never `process`."""
    if named == "process":
        return named
    possible = _BY_PLATFORM.get(sys.platform, ())
    if named and named not in possible:
        raise InputError(f"This system has no sandbox level `{named}`. Leave out --sandbox.")
    causes = []
    for level in [named] if named else possible:
        if (cause := find_obstacle(level)) is None:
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
    """Create `scratch` and `tmp` in the empty folder `home`, and open them besides `access`."""
    for name in ("scratch", "tmp"):
        (home / name).mkdir()
    if level == "bubblewrap":
        return _confine_with_bubblewrap(access, home, supervised)
    if level == "landlock":
        return _confine_with_landlock(access, home)
    if level == "seatbelt":
        return _confine_with_seatbelt(access, home)
    assert level == "process"
    return ConfinedCommand([], home / "scratch", home / "tmp")


def find_obstacle(level: Level) -> str | None:
    """Return why a level does not work here, or None if it does."""
    if level == "bubblewrap" and not shutil.which("bwrap"):
        return "bubblewrap is not installed."
    return _probe(level, shutil.which("bwrap"))


@cache
def _probe(level: Level, _bwrap: str | None) -> str | None:
    """Check that a confined shell reaches the files opened to it, and no others."""
    with tempfile.TemporaryDirectory(prefix="evograft-") as folder:
        root = Path(folder).resolve()
        for name in ("opened", "home"):
            (root / name).mkdir()
        files = [root / name for name in ("opened/plain", "opened/hidden", "outside")]
        for file in files:
            file.write_text("as made\n")
        access = build_rules([root / "opened"], (), [root / "opened/hidden"], network=False)
        inside = confine(level, access, root / "home")
        shell = "/bin/sh", "-c", _PROBE_SCRIPT, "sh", str(root), str(inside.scratch)
        try:
            done = subprocess.run(
                [*inside.command, *shell],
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


def describe_gaps(level: Level) -> str:
    """Return a sentence on what this kernel's Landlock is too old to stop, or an empty string."""
    if level != "landlock" or (version := landlock.version()) >= landlock.SOCKETS_SINCE:
        return ""
    signals = " or signals to your processes" * (version < landlock.SIGNALS_SINCE)
    return f" This kernel cannot stop connections to Unix sockets{signals}; bubblewrap can."


def script_command(function: str, *options: str) -> list[str]:
    """Return the command that runs a `MODULE.FUNCTION` here, without the slow import of evograft.

    The module may import only the standard library and, relatively, modules like itself.
    """
    return [sys.executable, *options, "-c", _SCRIPT_LOADER, str(Path(__file__).parent), function]


SCRATCH, TMP, SHARED_MEMORY = Path("/scratch"), Path("/tmp"), Path("/dev/shm")
MANY_HIDDEN = 50  # entries in one folder; bubblewrap takes about 3,000 mounts in all
_BUBBLEWRAP_OPTIONS = ("--unshare-all", "--new-session", "--cap-drop", "ALL")


def _confine_with_bubblewrap(access: AccessRules, home: Path, supervised: bool) -> ConfinedCommand:
    """Confine on Linux with new namespaces, in which only the opened paths are mounted.

    A `supervised` command is the first process of its namespace, and kills its own descendants.
    """
    rules = _reduce_mounts(access.rules)
    sources = {path: path for path in rules}
    for link, real in sorted(access.links.items()):
        if find_mode(link, rules) == "hidden":
            inner = [path for path in sources if real in path.parents]
            for path in (real, *inner):
                mirror = link / path.relative_to(real)
                rules[mirror], sources[mirror] = find_mode(path, rules), path
    # A folder on the way to a mount could be renamed and replaced, unless it is a mount itself.
    tops = {TMP / path.parts[2] for path in rules if TMP in path.parents}
    empty = {top for top in tops if find_mode(top, rules) == "hidden"}
    mounts: list[tuple[str | Path, ...]] = []
    for path, mode in rules.items():
        if mode != "hidden":
            mounts.append(("--ro-bind" if mode == "read" else "--dev-bind", sources[path], path))
        elif sources[path].is_dir():
            empty.add(path)
        else:
            mounts.append(("--ro-bind", os.devnull, path))
    mounts += [("--tmpfs", path) for path in empty]
    steps: list[tuple[str | Path, ...]] = [
        ("--proc", "/proc"),
        ("--dev", "/dev"),
        ("--bind", home / "scratch", SCRATCH),
        ("--bind", home / "tmp", TMP),
        ("--tmpfs", SHARED_MEMORY),
        *sorted(mounts, key=lambda step: Path(step[-1])),
        *(("--remount-ro", str(path)) for path in (*empty, "/dev", "/proc", "/")),
    ]
    command = [
        shutil.which("bwrap") or "bwrap",
        *_BUBBLEWRAP_OPTIONS,
        *["--share-net"] * access.network,
    ]
    command += ["--as-pid-1" if supervised else "--die-with-parent"]
    command += [str(word) for step in steps for word in step]
    # What the user mounted in /dev/shm must never be emptied after a job.
    private = not any(path.is_relative_to(SHARED_MEMORY) for path in rules)
    private &= find_mode(SHARED_MEMORY, rules) == "hidden"
    names = frozenset(top.name for top in tops)
    return ConfinedCommand(command, SCRATCH, TMP, SHARED_MEMORY if private else None, mounts=names)


def _reduce_mounts(wanted: dict[Path, Mode]) -> dict[Path, Mode]:
    """Where most of a read-only folder is hidden, hide it whole and mount the rest again."""
    rules = dict(wanted)
    hidden = Counter(path.parent for path, mode in wanted.items() if mode == "hidden")
    for folder in sorted(folder for folder, count in hidden.items() if count > MANY_HIDDEN):
        entries = [*folder.iterdir()]
        if find_mode(folder, wanted) != "read" or len(entries) > 2 * hidden[folder]:
            continue
        rules[folder] = "hidden"
        for entry in entries:
            if wanted.get(entry) == "hidden":
                del rules[entry]
            elif entry.is_symlink() and not entry.is_file():
                continue  # it would be mounted as its target, with all that is hidden in there
            elif find_mode(entry.resolve(), wanted) != "hidden":
                rules.setdefault(entry, "read")
    return rules


_STARTUP = Path(__file__).with_name("startup")
# Under Landlock these seem to exist even if refused, and programs then fail on them.
_KERNEL_PATHS = ("/proc", "/sys/fs/cgroup", "/sys/devices/system", "/sys/kernel/mm")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")


def _confine_with_landlock(access: AccessRules, home: Path) -> ConfinedCommand:
    """Confine on Linux by starting the command through `landlock.run_confined`."""
    (shared := home / "shm").mkdir()
    own = home / "scratch", home / "tmp", shared
    rules = dict.fromkeys((*_KERNEL_PATHS, str(_STARTUP.resolve())), "read")
    rules |= {str(path): mode for path, mode in access.rules.items()}
    rules |= dict.fromkeys((*_DEVICES, *map(str, own)), "write")
    (rules_file := home / "rules").write_text(
        json.dumps({"rules": rules, "network": access.network, "port": access.port})
    )
    environment = {
        "EVOGRAFT_SHARED_MEMORY": str(shared),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
        "GIT_CONFIG_NOSYSTEM": "1",  # git fails on a settings file that it can see but not read
    }
    return ConfinedCommand(
        [*script_command("landlock.run_confined", "-I", "-S"), str(rules_file)], *own, environment
    )


SEATBELT_PROGRAM = "/usr/bin/sandbox-exec"
_SEATBELT_BASE = """\
(version 1)
(deny default)
(allow process-exec process-fork)
(allow signal (target same-sandbox))
(deny process-info*)
(allow process-info* (target same-sandbox))
(allow process-info-listpids)
(allow sysctl-read (require-not (sysctl-name-prefix "kern.procargs")))
(allow ipc-posix-sem ipc-posix-shm)
(allow file-read-metadata)
(allow file-read* (literal "/") (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read* file-write-data (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
(allow system-socket (socket-domain AF_UNIX))
(allow mach-lookup
  (global-name "com.apple.system.opendirectoryd.libinfo")
  (global-name "com.apple.system.logger")
  (global-name "com.apple.logd"))"""
_SEATBELT_NETWORK = """\
(allow system-socket)
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip "*:*"))
(allow mach-lookup
  (global-name "com.apple.SecurityServer")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration")
  (global-name "com.apple.SystemConfiguration.configd")
  (global-name "com.apple.networkd")
  (global-name "com.apple.ocspd")
  (global-name "com.apple.trustd.agent"))"""
_SEATBELT_OPERATIONS = {"read": "file-read*", "write": "file-read* file-write* network*"}


def _confine_with_seatbelt(access: AccessRules, home: Path) -> ConfinedCommand:
    """Confine on macOS with a profile for `sandbox-exec`.

    Paths are passed as parameters, so that no file name can be read as part of the profile.
    """
    own: dict[Path, Mode] = {home / "scratch": "write", home / "tmp": "write"}
    rules = access.rules | own
    within = {path: f'(subpath (param "P{n}"))' for n, path in enumerate(rules)}
    lines = [_SEATBELT_BASE, *[_SEATBELT_NETWORK] * access.network]
    if access.port:
        lines.append("(allow system-socket (socket-domain AF_INET))")
        lines.append(f'(allow network-outbound (remote ip "localhost:{access.port}"))')
    for path, mode in rules.items():
        if mode != "hidden":  # exceptions in place of `deny`, so the order of rules cannot matter
            inner = [p for p, m in rules.items() if m not in (mode, "write") and path in p.parents]
            exceptions = "".join(f" (require-not {within[each]})" for each in inner)
            lines.append(
                f"(allow {_SEATBELT_OPERATIONS[mode]} (require-all {within[path]}{exceptions}))"
            )
    (profile := home / "profile.sb").write_text("\n".join(lines))
    paths = [f"-DP{n}={path}" for n, path in enumerate(rules)]
    return ConfinedCommand(
        [SEATBELT_PROGRAM, "-f", str(profile), *paths], home / "scratch", home / "tmp"
    )
