"""Reads a repository for an agent to work in. Its versions hold only the files that they change."""

from __future__ import annotations

import io
import os
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path, PurePosixPath

from evograft.core.artifact import ORIGINAL, Artifact, Diff, align, digest
from evograft.core.encoding import decode_text
from evograft.core.errors import InputError, RunStopped
from evograft.core.paths import matches_patterns
from evograft.core.secrets import is_secret_file
from evograft.dataloader.source import EditableFiles, SourceSnapshot, read_files, walk_all_files

MAX_FILES, MAX_BYTES = 50_000, 500_000_000
ARCHIVE = "start.tar.gz"  # in the run's folder
_UNTRACKED = {"comment": "untracked"}  # a header of an entry in that archive


@dataclass(frozen=True)
class Repository(SourceSnapshot):
    """A folder whose `texts`, the start's artifact, hold only the digest of its `files`.

    A version adds the new text of each file that it changes, and the old one under `ORIGINAL`.
    """

    def read_editable(self, name: str) -> str | None:
        """Return a file's text at the start, or None if it may not be edited or is not text."""
        is_shown = name in self.files and name not in self.untracked
        if is_shown and not matches_patterns(name, [*self.frozen, ".*"]):
            with suppress(InputError):
                return decode_text(self.files[name][0])
        return None

    def record_edits(self, version: Artifact, texts: Mapping[str, str | None]) -> Diff:
        changes: dict[str, str | None] = {}
        for name, text in texts.items():
            is_restored = text == (old := self.read_editable(name))
            changes[name], changes[f"{ORIGINAL}/{name}"] = (
                (None, None) if is_restored else (text, old)
            )
        return Diff({key: text for key, text in changes.items() if text != version.get(key)})

    def render(self, texts: Mapping[str, str]) -> EditableFiles:
        return EditableFiles(*self._select_changed(texts))

    def stage(self, texts: Mapping[str, str], target: Path) -> None:
        source, after = self._select_changed(texts)
        source.stage(after, target)

    def _select_changed(self, texts: Mapping[str, str]) -> tuple[SourceSnapshot, Mapping[str, str]]:
        """Return a folder in which only a version's changed files are editable, and those files."""
        before, after = align(self.texts, texts)
        return SourceSnapshot(self.name, True, before, self.files, self.path, self.frozen), after

    @property
    def uneditable(self) -> list[str]:
        return [name for name in self.files if matches_patterns(name, self.frozen)]

    @property
    def uneditable_digests(self) -> dict[str, str]:
        return {}  # the start's digest covers every file

    @contextmanager
    def archived(self, run_dir: Path) -> Iterator[None]:
        """Keep the start in the run's folder, so that a resume does not depend on the user's."""
        if not (archive := run_dir / ARCHIVE).exists():
            draft = archive.with_suffix(".draft")
            try:
                with tarfile.open(draft, "w:gz", compresslevel=1) as tar:
                    for name, (data, mode) in self.files.items():
                        entry = tarfile.TarInfo(name)
                        entry.size, entry.mode = len(data), mode & 0o777
                        entry.pax_headers = _UNTRACKED if name in self.untracked else {}
                        tar.addfile(entry, io.BytesIO(data))
                draft.replace(archive)
            except OSError as error:
                raise RunStopped(f"{archive} cannot be written: {error.strerror}.") from error
        yield


def read_repository(
    path: Path, frozen: Sequence[str], excluded: Sequence[Path], run_dir: Path | None = None,
    named: Sequence[str] = (),
) -> SourceSnapshot:  # fmt: skip
    """Read a folder without what git ignores, or else its archive in a resumed `run_dir`.

    Files that match the patterns `named` count as tracked.
    """
    root, secret_files = path.resolve(), list[str]()
    if run_dir and (run_dir / ARCHIVE).exists():
        entries = [*_read_archive(run_dir / ARCHIVE)]
        files = {entry.name: (data, entry.mode) for entry, data in entries}
        untracked = {e.name for e, _ in entries if _UNTRACKED.items() <= e.pax_headers.items()}
    else:
        ignored = list_ignored(root, [*frozen, *named])
        found = walk_all_files(root, [*excluded, *ignored], hidden=True)
        files, secret_files = read_files(root, found, MAX_FILES, MAX_BYTES)
        secret_files += name_secret_files(root, ignored)
        untracked = {*filter(find_untracked(root, named), files)}
    if not files:
        raise InputError(f"{path} holds no file, other than those that git ignores.")
    contents = sorted((name, sha256(data).hexdigest()) for name, (data, _) in files.items())
    return Repository(
        root.name, True, {ORIGINAL: digest(contents)}, files, root, frozen, secret_files, untracked
    )


def _read_archive(archive: Path) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    size = 0
    try:
        with tarfile.open(archive, "r|gz") as tar:
            for entry in tar:
                name, size = PurePosixPath(entry.name), size + entry.size
                stream = tar.extractfile(entry) if entry.isfile() else None
                # The run folder may come from someone else.
                if not stream or name.is_absolute() or ".." in name.parts or size > MAX_BYTES:
                    raise tarfile.TarError(f"it has the entry {entry.name!r:.100}")
                yield entry, stream.read()
    except (OSError, EOFError, tarfile.TarError) as error:
        raise InputError(
            f"{archive} is damaged: {error}. Delete it, and the start's own folder is read instead."
        ) from None


def list_ignored(root: Path, kept: Sequence[str] = ()) -> list[Path]:
    """Return the untracked files and folders that git ignores, except for the patterns `kept`."""
    options = "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
    if (names := _run_git(root, *options)) in (None, ["./"]):  # or an outer repository ignores all
        with _temporary_git(root) as git:
            names = _run_git(root, *git, *options)
    ignored = []
    for name in names or ():
        if not matches_patterns(name, kept):
            has_kept = any(each.removeprefix("./").startswith(name) for each in kept)
            inner = walk_all_files(root / name, (), hidden=True) if has_kept else [root / name]
            ignored += [f for f in inner if not matches_patterns(str(f.relative_to(root)), kept)]
    return ignored


def withhold_ignored(source: SourceSnapshot, named: Sequence[str] = ()) -> SourceSnapshot:
    """Return a folder in which what git ignores is not editable, except for the patterns `named`.

    Logs and local settings are such files. They stay in the folder, since an app may need them.
    """
    if not (root := source.path) or not shutil.which("git"):  # a run says that it needs git
        return source
    folders = {root / folder for name in source.texts for folder in PurePosixPath(name).parents}
    # Git does not look into a submodule, or any other repository inside its own.
    roots = {root, *(folder for folder in folders if os.path.lexists(folder / ".git"))}
    ignored = {path for each in roots for path in list_ignored(each)}
    return source.with_ignored(
        {
            name
            for name in source.texts
            if not ignored.isdisjoint([root / name, *(root / name).parents])
            and not matches_patterns(name, named)
        }
    )


def name_secret_files(root: Path, paths: Iterable[Path]) -> list[str]:
    """Return the names in `root` of those `paths` that are files of credentials."""
    return [p.relative_to(root).as_posix() for p in paths if p.is_file() and is_secret_file(p)]


def find_untracked(root: Path, named: Sequence[str] = ()) -> Callable[[str], bool]:
    """Return a test of whether a file is neither tracked by git nor matched by `named`.

    Such a file may be private. If git tracks nothing in `root` but hidden files, tracking says
    nothing about what belongs there, and no file passes the test.
    """
    can_ask = root.is_dir() and shutil.which("git")
    listed = _run_git(root, "ls-files", "-z", "--recurse-submodules") if can_ask else None
    tracked = {*(listed or ())}
    is_in_use = any(not matches_patterns(name, [".*"]) for name in tracked)
    return lambda name: is_in_use and name not in tracked and not matches_patterns(name, named)


def find_ignored(files: Mapping[str, tuple[bytes, int]], names: Collection[str]) -> set[str]:
    """Return those of the new `names` that the `.gitignore` files among `files` match."""
    rules = [name for name in files if PurePosixPath(name).name == ".gitignore"]
    if not (rules and names):
        return set()
    with tempfile.TemporaryDirectory(prefix="evograft-") as folder:
        for name in rules:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(files[name][0])
        with _temporary_git(Path(folder)) as git:
            asked = "check-ignore", "-z", "--stdin"
            return {*(_run_git(Path(folder), *git, *asked, stdin="\0".join(names)) or ())}


@contextmanager
def _temporary_git(root: Path) -> Iterator[tuple[str, str]]:
    """Yield the options with which git takes a plain folder for a repository."""
    with tempfile.TemporaryDirectory(prefix="evograft-") as folder:
        _run_git(root, "init", "--quiet", "--bare", "--template=", folder)
        yield f"--git-dir={folder}", f"--work-tree={root}"


def _run_git(folder: Path, *arguments: str, stdin: str = "") -> list[str] | None:
    """Return the names that git prints, or None if it fails. It runs no program of the folder's."""
    done = subprocess.run(
        ["git", "-c", "core.fsmonitor=false", *arguments],
        cwd=folder,
        input=os.fsencode(stdin),
        env={name: value for name, value in os.environ.items() if not name.startswith("GIT_")},
        capture_output=True,
    )
    return None if done.returncode else os.fsdecode(done.stdout).split("\0")[:-1]
