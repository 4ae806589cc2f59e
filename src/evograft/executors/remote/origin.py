"""The driver's machine as its workers know it: its modules, variables and files."""

from __future__ import annotations

import os
import site
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from evograft.core.secrets import known_secrets
from evograft.core.travel import Luggage
from evograft.dataloader.source import files_under, is_broad

MAX_FILES, CHUNK_BYTES = 50_000, 2**23
_PROVIDERS = "OPENAI_", "ANTHROPIC_"
_SYSTEM = [Path("/", name) for name in ("bin", "sbin", "lib", "dev", "etc", "nix")]
_SYSTEM += [Path("/usr", name) for name in ("bin", "sbin", "lib", "share", "local/bin")]


class Entry(NamedTuple):
    path: Path
    size: int
    modified: int
    mode: int


def installed() -> list[Path]:
    """What every node has of its own, though perhaps in another place. The innermost come first."""
    places = site.getuserbase() + "/lib", sys.prefix, sys.base_prefix
    return [Path(__file__).parents[2], *map(Path, places)]


def is_everywhere(path: Path) -> bool:
    """A Python in /usr does not make a project in /usr/src a part of the system."""
    if path in (wide := (Path("/usr"), Path("/usr/local"))):
        return True
    return any(path.is_relative_to(each) for each in (*_SYSTEM, *installed()) if each not in wide)


@dataclass(frozen=True)
class Origin:
    """`token` is a file that only a worker on the same machine can see.

    The user's own folders of modules come `before` or `after` the installed ones.
    """

    token: Path
    cwd: Path
    before: list[Path]
    after: list[Path]
    luggage: list[Luggage]
    installed: list[Path]
    version: str
    variables: dict[str, str] = field(repr=False)
    secrets: list[str] = field(repr=False)

    @classmethod
    def here(cls, token: Path, ship: Iterable[Path], variables: Iterable[str]) -> Origin:
        path = [each for each in (Path(entry).absolute() for entry in sys.path) if each.is_dir()]
        first = next((at for at, each in enumerate(path) if is_everywhere(each)), len(path))
        before, after = (
            [each for each in part if not is_everywhere(each) and each != installed()[0].parent]
            for part in (path[:first], path[first:])
        )
        luggage = [*map(_modules_in, dict.fromkeys([*before, *after])), *map(Luggage, ship)]
        wanted = {*variables}
        values = {k: v for k, v in os.environ.items() if k in wanted or k.startswith(_PROVIDERS)}
        return cls(
            token, Path.cwd(), before, after, luggage, installed(), version("evograft"), values,
            known_secrets(),
        )  # fmt: skip


def _modules_in(folder: Path) -> Luggage:
    """Of a folder as wide as the home, only those that have been imported."""
    files = {getattr(each, "__dict__", {}).get("__file__") for each in [*sys.modules.values()]}
    paths = (
        Path(each) for each in files if isinstance(each, str) and each.startswith(f"{folder}/")
    )
    found = {each for each in paths if not is_everywhere(each)}
    if not is_broad(folder):
        found |= {f for f in islice(files_under(folder, ()), MAX_FILES) if f.suffix == ".py"}
    return Luggage(folder, tuple(sorted(found)))


def listing(luggage: Luggage) -> list[Entry]:
    """It stops just past the limit."""
    found = ((file, file.stat()) for file in islice(_files(luggage), MAX_FILES + 1))
    return [Entry(file, it.st_size, it.st_mtime_ns, it.st_mode & 0o777) for file, it in found]


def _files(luggage: Luggage) -> Iterator[Path]:
    for path in [luggage.root] if luggage.only is None else luggage.only:
        if path.is_dir():
            yield from files_under(path, luggage.apart, hidden=True)
        elif path.is_file():
            yield path


def chunk(file: Path, offset: int) -> bytes:
    with file.open("rb") as stream:
        stream.seek(offset)
        return stream.read(CHUNK_BYTES)
