"""User paths, file-name patterns, and the files that a remote call depends on."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from evograft.core.errors import Rejected

_NEW_NAME = re.compile(r"\w[\w.+-]{0,99}(/\w[\w.+-]{0,99}){0,9}", re.ASCII)


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, leave a name such as `~$book.xlsx` alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def matches_patterns(name: str, patterns: Iterable[str]) -> bool:
    """As in `.gitignore`, a pattern matches at any depth, and a folder stands for all in it."""
    for pattern in patterns:
        bare = pattern.removeprefix("./").removeprefix("**/").strip("/")
        if fnmatchcase(f"/{name}/", f"*/{bare}/*"):
            return True
    return False


def check_new_file(name: str, existing: Iterable[str]) -> None:
    """It must lie inside, be no hidden file, and clash with nothing even if case is ignored."""
    own, others = f"{name.lower()}/", (f"{each.lower()}/" for each in existing if each != name)
    if not _NEW_NAME.fullmatch(name) or any(o.startswith(own) or own.startswith(o) for o in others):
        raise Rejected("bad_path", f"{name!r} cannot be the name of a new file")


@dataclass(frozen=True)
class FileDependency:
    """A file or a folder, less `apart`. If `only` is given, no more of the folder than that.

    An object names its own in a method, `travels_with()`. When it is copied to a machine that lacks
    them, they are copied too, and every absolute `Path` to them leads to the copy.
    """

    root: Path
    only: tuple[Path, ...] | None = None
    apart: tuple[Path, ...] = ()
