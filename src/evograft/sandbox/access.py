"""Decides which paths confined code may read and write."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from evograft.core.secrets import is_secret_file
from evograft.dataloader.source import is_too_broad

Mode = Literal["read", "write", "hidden"]
_SYSTEM_PATHS = (
    "usr", "bin", "sbin", "lib", "lib32", "lib64", "nix/store", "sys/devices/system/cpu",
    "etc/alternatives", "etc/ld.so.cache", "etc/localtime", "etc/passwd", "etc/group", "etc/fonts",
    "etc/java*", "etc/R", "etc/python3*", "etc/perl", "etc/timezone", "etc/*-release",
    "etc/debian_version", "etc/mime.types", "etc/apache2/mime.types", "etc/httpd/conf/mime.types",
    "etc/matplotlibrc", "etc/ssl/openssl.cnf", "etc/pki/tls/openssl.cnf", "etc/crypto-policies",
    "opt/homebrew/[bilos]*", "home/linuxbrew/.linuxbrew/[bCilos]*",
    "opt/homebrew/Cellar", "opt/homebrew/Caskroom", "opt/local",
    "System/Library", "System/Volumes/Preboot/Cryptexes", "Library/Apple", "Library/Developer",
    "Library/Frameworks", "Library/Java", "Applications/Xcode*.app", "private/var/select",
    "private/var/db/dyld", "private/var/db/timezone",
)  # fmt: skip
_NETWORK_PATHS = (
    "etc/resolv.conf", "etc/hosts", "etc/nsswitch.conf", "etc/services", "etc/protocols",
    "etc/ssl/certs", "etc/ssl/cert.pem", "etc/pki/tls/certs", "etc/pki/ca-trust",
    "etc/ca-certificates",
)  # fmt: skip
_PROJECTS = Path("/usr/src")  # container images keep the user's project here

MAX_FOLDERS = 100_000
# Limits on the search for secret files: by name, and by content.
MAX_NAMES, MAX_FILES_READ = 50_000, 2_000
MAX_READ_BYTES, MAX_FILE_BYTES = 2**24, 2**18
_HISTORY_FOLDERS = (".git", ".hg", ".evograft")  # these hold earlier versions of data and keys
# Installed libraries are left whole, since their certificates and tests look like secret files.
_LIBRARIES = ("site-packages", "dist-packages", "node_modules", "__pycache__")
_GENERATED = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
_JOURNAL = "journal.sqlite"


class AccessRules(NamedTuple):
    """What confined code may read, write and connect to.

    `rules` has real paths, parents first. The deepest rule decides, and a path with no rule is
    hidden. `links` maps each path that was named through a symbolic link to its real path. `port`
    is a TCP port on loopback that can be reached even without `network`.
    """

    rules: dict[Path, Mode]
    links: dict[Path, Path]
    network: bool
    port: int = 0


class ConfinedCommand(NamedTuple):
    """The prefix that confines a command, and its folders as the confined command sees them.

    `mounts` are the names in `tmp` that belong to the sandbox and not to a job.
    """

    command: list[str]
    scratch: Path
    tmp: Path
    shared_memory: Path | None = None
    environment: Mapping[str, str] = {}
    mounts: frozenset[str] = frozenset()


def find_mode(path: Path, rules: Mapping[Path, Mode]) -> Mode:
    return next((rules[each] for each in (path, *path.parents) if each in rules), "hidden")


def plan_access(
    read: Sequence[Path],
    write: Sequence[Path],
    hidden: Iterable[Path],
    network: bool,
    *,
    project: bool = True,
    tools: Sequence[Path] = (),
    workspaces: Sequence[Path] = (),
) -> AccessRules:
    """Open the system, Python and the given paths, except the secret files and runs in them.

    Without `project`, Python has its installed packages but not the user's own modules. `tools` are
    readable and `workspaces` writable, and neither are searched for secret files.
    """
    installed, own = _list_python_folders()
    read = [*read, *own * project]
    readable, writable = [*installed, *tools, *read], [*write, *workspaces]
    opened = build_rules(readable, write, (), network).rules
    working = [Path.cwd()] * (find_mode(Path.cwd(), opened) != "hidden")
    folders = {path.resolve() for path in (*read, *write, *working)}
    private = [path for folder in folders for path in _find_private(folder, installed)]
    return build_rules(readable, writable, [*hidden, *private, _PROJECTS], network)


def build_rules(
    read: Iterable[Path], write: Iterable[Path], hidden: Iterable[Path], network: bool
) -> AccessRules:
    """Open the system and exactly these paths. A path that is both opened and hidden is opened."""
    system = [
        found for name in _SYSTEM_PATHS + _NETWORK_PATHS * network for found in Path("/").glob(name)
    ]
    readable, writable = _resolve_existing([*system, *read]), _resolve_existing(write)
    wanted: dict[Path, Mode] = dict.fromkeys(_resolve_existing(hidden).values(), "hidden")
    wanted |= dict.fromkeys(readable.values(), "read")
    # A readable file in a readable folder must not stay read-only when that is opened to writing.
    wanted = {p: m for p, m in wanted.items() if m == "hidden"} | _drop_redundant(wanted)
    rules = _drop_redundant(wanted | dict.fromkeys(writable.values(), "write"))
    links = {named: real for named, real in (readable | writable).items() if named != real}
    return AccessRules(rules, links, network)


def _drop_redundant(wanted: Mapping[Path, Mode]) -> dict[Path, Mode]:
    rules: dict[Path, Mode] = {}
    for path in sorted(wanted):
        if wanted[path] != find_mode(path, rules):
            rules[path] = wanted[path]
    return rules


def _resolve_existing(paths: Iterable[Path]) -> dict[Path, Path]:
    return {Path(os.path.normpath(p.absolute())): p.resolve() for p in paths if os.path.exists(p)}


def _list_python_folders() -> tuple[list[Path], list[Path]]:
    """List the folders of Python's installation, and the user's own folders on `sys.path`."""
    original = Path(getattr(sys, "_base_executable", sys.executable)).parents[1]
    homes = [original, Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[2]]
    homes += [Path(entry) for entry in sys.path if entry.endswith("-packages")]
    installed = [home.absolute() for home in homes if not is_too_broad(home)]
    entries = (Path(entry).absolute() for entry in sys.path)
    standard = Path(os.__file__).parent
    own = [
        e for e in entries if not (e in installed or e.is_relative_to(standard) or is_too_broad(e))
    ]
    return [*installed, standard], own


def list_installation(program: Path) -> Iterator[Path]:
    """Yield a program's own files, which a version manager may keep under the home folder.

    A folder such as ~/.local holds far more than the program, so it is not opened.
    """
    yield program
    while True:
        prefix = program.parents[1] if program.parent.name == "bin" else program
        is_installed = os.path.isdir(prefix / "lib") and not is_too_broad(prefix.parent)
        yield prefix if is_installed else program
        if not program.is_symlink():
            return
        program = Path(os.path.normpath(program.parent.resolve() / program.readlink()))


def is_private(path: Path) -> bool:
    """Return whether a path is a secret file, a version history or a run folder."""
    return path.name in _HISTORY_FOLDERS or os.path.exists(path / _JOURNAL) or is_secret_file(path)


def _find_private(root: Path, installed: Collection[Path]) -> Iterator[Path]:
    """Yield the secret files, version histories and run folders under `root`, nearest first.

    If `root` is itself a folder of keys, such as ~/.aws, the user meant to open what it holds.
    """
    folders = [] if root.name in _LIBRARIES or is_secret_file(root / "any") else [root]
    named = read = size = 0
    for folder in folders:
        entries = _scan_folder(folder)
        if folder != root and _JOURNAL in entries:
            yield folder
            continue
        if folder != root and (folder in installed or not _GENERATED.isdisjoint(entries)):
            continue
        for name, entry in entries.items():
            with suppress(OSError):
                is_folder, named = entry.is_dir(follow_symlinks=False), named + 1
                by_name = name in _HISTORY_FOLDERS or (
                    named <= MAX_NAMES and _has_secret_name(name)
                )
                if by_name and not os.path.exists(folder / name / "__init__.py"):
                    yield folder / name
                elif is_folder and name not in _LIBRARIES and len(folders) < MAX_FOLDERS:
                    folders.append(folder / name)
                elif read < MAX_FILES_READ and size < MAX_READ_BYTES and _is_small_file(entry):
                    found = entry.stat()
                    read, size = read + 1, size + found.st_size
                    if _holds_secret(entry.path, found.st_ctime_ns, found.st_size):
                        yield folder / name


def _is_small_file(entry: os.DirEntry[str]) -> bool:
    return entry.is_file() and entry.stat().st_size <= MAX_FILE_BYTES


def _scan_folder(folder: Path) -> dict[str, os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return {entry.name: entry for entry in found}
    except OSError:
        return {}


@lru_cache(maxsize=MAX_NAMES)
def _has_secret_name(name: str) -> bool:
    return is_secret_file(Path(os.devnull, name))  # a path with no content to read


@lru_cache(maxsize=10 * MAX_FILES_READ)
def _holds_secret(path: str, *_version: int) -> bool:
    return is_secret_file(Path(path))
