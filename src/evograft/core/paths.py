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
_NAME_RULE = "Use ASCII letters, digits and _.+- in a path that is relative, not hidden and unused"


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, leave a name such as `~$book.xlsx` alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder(*parts: str) -> Path:
    """Return a place in the user's cache, for what is slow to make and safe to delete."""
    cache = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return cache.resolve().joinpath("evograft", *parts)


def matches_patterns(name: str, patterns: Iterable[str]) -> bool:
    """Match a name as `.gitignore` does: at any depth, and a folder matches everything in it."""
    for pattern in patterns:
        bare = pattern.removeprefix("./").removeprefix("**/").strip("/")
        if fnmatchcase(f"/{name}/", f"*/{bare}/*"):
            return True
    return False


def check_new_file(name: str, existing: Iterable[str]) -> None:
    """Reject a new file that is outside the folder, hidden, or clashes when case is ignored."""
    own, others = f"{name.lower()}/", (f"{each.lower()}/" for each in existing if each != name)
    if not _NEW_NAME.fullmatch(name) or any(o.startswith(own) or own.startswith(o) for o in others):
        raise Rejected("bad_path", f"{name!r} cannot be the name of a new file. {_NAME_RULE}")


@dataclass(frozen=True)
class FileDependency:
    """A file or folder that a call needs when it runs on another machine.

    An object lists its own in a `file_dependencies()` method. They are copied to any machine that
    lacks them, and each absolute `Path` to them then points to the copy. Of a folder, the
    `excluded` paths are left out, and if `only` is given, only those paths are copied.
    """

    root: Path
    only: tuple[Path, ...] | None = None
    excluded: tuple[Path, ...] = ()
