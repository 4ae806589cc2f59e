"""The bubblewrap command: what of this machine a cell can see."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from evograft.dataloader.source import is_broad

SCRATCH, TMP = Path("/scratch"), Path("/tmp")
_APART = ("--unshare-all", "--new-session", "--as-pid-1", "--cap-drop", "ALL")
_SYSTEM = (
    "usr", "bin", "sbin", "lib", "lib32", "lib64", "nix/store", "sys/devices/system/cpu",
    "etc/alternatives", "etc/ld.so.cache", "etc/localtime", "etc/passwd", "etc/group", "etc/fonts",
    "etc/java*", "etc/R",
)  # fmt: skip
_NETWORK = (
    "etc/resolv.conf",
    "etc/hosts",
    "etc/nsswitch.conf",
    "etc/ssl/certs",
    "etc/pki/tls/certs",
)
_PRIVATE = (".env*", ".git", ".evograft", ".netrc")  # in a project's folder, these may hold keys


class Walls(NamedTuple):
    """`mounts` are the names in the cell's /tmp that belong to the walls and not to a job."""

    command: list[str]
    mounts: frozenset[str]


def walls(
    cell: Path,
    read: Sequence[Path],
    write: Sequence[Path],
    hidden: Iterable[Path],
    network: bool,
    project: bool = True,
) -> Walls:
    """Without `project`, Python sees its installed packages, but not the user's own modules."""
    python = _python(project)
    visible = _outermost([*_system(network), *python, *read])
    opened = _outermost(write)
    mounts: list[tuple[str | Path, ...]] = [("--ro-bind", path, path) for path in visible]
    mounts += [("--dev-bind", path, path) for path in opened]
    # A folder on the way to a mount could be renamed and replaced, unless it is a mount itself.
    tops = {TMP / path.parts[2] for path in (*visible, *opened) if TMP in path.parents}
    empty = {top for top in tops if not any(map(top.is_relative_to, (*visible, *opened)))}
    private = [found for path in (*read, *python) for n in _PRIVATE for found in path.glob(n)]
    needed = [*map(_plain, (*visible, *read, *write, Path(sys.prefix)))]
    private = [p for p in map(_plain, (*private, *hidden)) if not any(map(_within(p), needed))]
    masked = {
        path
        for path in _outermost(private)
        if not path.is_symlink() and any(map(path.is_relative_to, (*visible, *opened)))
    }
    mounts += [("--ro-bind", Path(os.devnull), path) for path in masked if not path.is_dir()]
    empty |= {path for path in masked if path.is_dir()}
    mounts += [("--tmpfs", path) for path in empty]
    steps: list[tuple[str | Path, ...]] = [
        ("--proc", "/proc"),
        ("--dev", "/dev"),
        ("--bind", cell / "scratch", SCRATCH),
        ("--bind", cell / "tmp", TMP),
        ("--bind", cell / "tmp", "/dev/shm"),
        *sorted(mounts, key=lambda step: Path(step[-1])),
        *(("--remount-ro", str(path)) for path in (*empty, "/dev", "/proc", "/")),
    ]
    command = [shutil.which("bwrap") or "bwrap", *_APART, *["--share-net"] * network]
    command += [str(word) for step in steps for word in step]
    return Walls(command, frozenset(top.name for top in tops))


def _within(folder: Path) -> Callable[[Path], bool]:
    return lambda path: path.is_relative_to(folder)


def _system(network: bool) -> Iterator[Path]:
    for pattern in _SYSTEM + _NETWORK * network:
        yield from Path("/").glob(pattern)


def _python(project: bool) -> list[Path]:
    imported = [entry for entry in sys.path if project or entry.endswith("-packages")]
    original = Path(getattr(sys, "_base_executable", sys.executable)).parents[1]
    homes = [
        original,
        Path(__file__).parents[3],
        *map(Path, (sys.prefix, sys.base_prefix, *imported)),
    ]
    return [home.absolute() for home in homes if not is_broad(home)]


def _outermost(paths: Iterable[Path]) -> list[Path]:
    """Both ends of each link, less what lies inside another."""
    found = {form for path in paths if path.exists() for form in (_plain(path), path.resolve())}
    return [path for path in found if found.isdisjoint(path.parents)]


def _plain(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def why_no_bubblewrap() -> str | None:
    if (program := shutil.which("bwrap")) is None:
        return "bubblewrap is not installed. On Linux, install the package `bubblewrap`."
    return _trial(program)


@cache
def _trial(program: str) -> str | None:
    """Containers and hardened kernels often refuse the namespaces that it needs."""
    command = [program, *_APART, "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "true"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return f"bubblewrap cannot start here ({done.stderr.strip()})." if done.returncode else None
