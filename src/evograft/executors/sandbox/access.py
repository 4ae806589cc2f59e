"""Which paths confined code may read and write, whichever level enforces that."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from evograft.dataloader.source import is_broad
from evograft.executors.sandbox.private import private_under

Mode = Literal["read", "write", "hidden"]
_SYSTEM = (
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
_NETWORK = (
    "etc/resolv.conf", "etc/hosts", "etc/nsswitch.conf", "etc/services", "etc/protocols",
    "etc/ssl/certs", "etc/ssl/cert.pem", "etc/pki/tls/certs", "etc/pki/ca-trust",
    "etc/ca-certificates",
)  # fmt: skip
_PROJECTS = Path("/usr/src")  # container images keep the user's project here


class Access(NamedTuple):
    """`rules` has real paths, parents first. The deepest rule decides, and no rule means hidden.

    `links` maps each path that was named through a symbolic link to its real path.
    """

    rules: dict[Path, Mode]
    links: dict[Path, Path]
    network: bool


class Confinement(NamedTuple):
    """`command` goes before the confined one, which knows its folders by the paths given here.

    `mounts` are the names in `tmp` that belong to the sandbox and not to a job.
    """

    command: list[str]
    scratch: Path
    tmp: Path
    shared_memory: Path | None = None
    environment: Mapping[str, str] = {}
    mounts: frozenset[str] = frozenset()


def mode_of(path: Path, rules: Mapping[Path, Mode]) -> Mode:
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
) -> Access:
    """Opens the system, Python and the given paths, less the secret files and runs in them.

    Without `project`, Python has its installed packages but not the user's own modules. `tools`
    are readable and `workspaces` writable, and neither are searched for secret files.
    """
    installed, own = _python()
    read = [*read, *own * project]
    readable, writable = [*installed, *tools, *read], [*write, *workspaces]
    opened = access_to(readable, write, (), network).rules
    working = [Path.cwd()] * (mode_of(Path.cwd(), opened) != "hidden")
    folders = {path.resolve() for path in (*read, *write, *working)}
    private = [path for folder in folders for path in private_under(folder, installed)]
    return access_to(readable, writable, [*hidden, *private, _PROJECTS], network)


def access_to(
    read: Iterable[Path], write: Iterable[Path], hidden: Iterable[Path], network: bool
) -> Access:
    """Opens the system and exactly these paths. One that is both opened and hidden is opened."""
    system = [found for name in _SYSTEM + _NETWORK * network for found in Path("/").glob(name)]
    readable, writable = _real([*system, *read]), _real(write)
    wanted: dict[Path, Mode] = dict.fromkeys(_real(hidden).values(), "hidden")
    wanted |= dict.fromkeys(readable.values(), "read")
    # A readable file in a readable folder must not stay read-only when that is opened to writing.
    wanted = {p: m for p, m in wanted.items() if m == "hidden"} | _without_repeats(wanted)
    rules = _without_repeats(wanted | dict.fromkeys(writable.values(), "write"))
    links = {named: real for named, real in (readable | writable).items() if named != real}
    return Access(rules, links, network)


def _without_repeats(wanted: Mapping[Path, Mode]) -> dict[Path, Mode]:
    rules: dict[Path, Mode] = {}
    for path in sorted(wanted):
        if wanted[path] != mode_of(path, rules):
            rules[path] = wanted[path]
    return rules


def _real(paths: Iterable[Path]) -> dict[Path, Path]:
    return {Path(os.path.normpath(p.absolute())): p.resolve() for p in paths if os.path.exists(p)}


def _python() -> tuple[list[Path], list[Path]]:
    """The folders of the installation, and the user's own folders on the import path."""
    original = Path(getattr(sys, "_base_executable", sys.executable)).parents[1]
    homes = [original, Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[3]]
    homes += [Path(entry) for entry in sys.path if entry.endswith("-packages")]
    installed = [home.absolute() for home in homes if not is_broad(home)]
    entries = (Path(entry).absolute() for entry in sys.path)
    standard = Path(os.__file__).parent
    own = [e for e in entries if not (e in installed or e.is_relative_to(standard) or is_broad(e))]
    return [*installed, standard], own
