"""Confinement by bubblewrap, on Linux: namespaces of its own, with only some paths mounted."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from pathlib import Path

from evograft.sandbox.access import AccessRules, ConfinedCommand, Mode, find_mode

SCRATCH, TMP, SHARED_MEMORY = Path("/scratch"), Path("/tmp"), Path("/dev/shm")
MANY = 50  # hidden entries in one folder; bubblewrap takes about 3,000 mounts in all
_APART = ("--unshare-all", "--new-session", "--cap-drop", "ALL")


def confine(access: AccessRules, home: Path, supervised: bool) -> ConfinedCommand:
    """A `supervised` command is the namespace's first process, and ends its own descendants."""
    rules = _with_fewer_mounts(access.rules)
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
    command = [shutil.which("bwrap") or "bwrap", *_APART, *["--share-net"] * access.network]
    command += ["--as-pid-1" if supervised else "--die-with-parent"]
    command += [str(word) for step in steps for word in step]
    # What the user mounted in /dev/shm must never be emptied after a job.
    private = not any(path.is_relative_to(SHARED_MEMORY) for path in rules)
    private &= find_mode(SHARED_MEMORY, rules) == "hidden"
    names = frozenset(top.name for top in tops)
    return ConfinedCommand(command, SCRATCH, TMP, SHARED_MEMORY if private else None, mounts=names)


def _with_fewer_mounts(wanted: dict[Path, Mode]) -> dict[Path, Mode]:
    """Where most of a read-only folder is hidden, hides it whole and mounts the rest again."""
    rules = dict(wanted)
    hidden = Counter(path.parent for path, mode in wanted.items() if mode == "hidden")
    for folder in sorted(folder for folder, count in hidden.items() if count > MANY):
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
