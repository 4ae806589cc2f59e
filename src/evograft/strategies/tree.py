"""The strategy for a folder, such as a skill."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from pathlib import Path, PurePosixPath
from typing import Any

from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import InputError, Rejected
from evograft.core.paths import check_new_file, matches_patterns, user_path
from evograft.core.task import Task
from evograft.core.text import as_list
from evograft.dataloader.attachments import (
    TaskFiles,
    check_attached_secrets,
    copy_attachments,
    find_attachments,
    hash_attachments,
)
from evograft.dataloader.source import (
    EditableFiles,
    SourceSnapshot,
    describe_secret_files,
    read_source,
)
from evograft.strategies.program import apply_reply
from evograft.strategies.skills import SKILL_FILE, find_skill_faults, read_front_matter
from evograft.strategies.text import MAX_CHARS, TextConstraints

_INSTRUCTION_FILES = (SKILL_FILE, "AGENTS.md", "CLAUDE.md")
SKILL_FOLDERS = {"claude": ".claude/skills", "codex": ".agents/skills"}
"""Where each coding agent looks for skills, by its command's name."""
Location = str | os.PathLike[str]


class FolderVersion(EditableFiles):
    """One version of a `FileTree`: its editable texts by file name, ready to write to disk."""

    def __init__(
        self, source: SourceSnapshot, texts: Mapping[str, str], task_files: TaskFiles
    ) -> None:
        super().__init__(source, texts)
        self._task_files = task_files

    def stage(self, scratch: Path, task: Task, agent: str = "") -> Path:
        """Write a copy under `scratch`, with the task's files. Return the folder to work in."""
        work = home = scratch / self._source.name
        if agent in SKILL_FOLDERS and SKILL_FILE in self._source.files:
            work = scratch / "work"
            home = work / SKILL_FOLDERS[agent] / self._source.name
        home.mkdir(parents=True)
        self._source.stage(self, home)
        copy_attachments(find_attachments(task, self._task_files.base), work)
        for each in (*task.files, *task.images):
            (target := work / each.name).unlink(missing_ok=True)  # an edit may have added it
            target.write_bytes(each.read_bytes())
        return work

    @contextmanager
    def staged(self, task: Task, agent: str = "") -> Iterator[Path]:
        """Yield the working folder of a temporary copy."""
        with tempfile.TemporaryDirectory(prefix="evograft-", ignore_cleanup_errors=True) as scratch:
            yield self.stage(Path(scratch), task, agent)


class FileTree:
    """Evolves the text files of a folder, as in `FileTree("my-skill", frozen=["tests"])`.

    `run` receives the path of a fresh copy, with any files that the task names. `propose` receives
    a mapping of file name to text, and returns a mapping of the files that it changes, with None
    for a file to delete. Files that hold credentials are left out.

    Args:
        folder: The folder to start from.
        frozen: Patterns of the files that go with every copy, but are neither shown nor edited.
        exclude: Paths to leave out altogether.
        task_files: The folder that the names in a task's `files` column are relative to.
        protect: Passages that no edit may change.
        max_chars: The limit on the editable texts. By default they may grow by 20,000 characters.
    """

    def __init__(
        self,
        folder: Location | SourceSnapshot,
        *,
        frozen: Iterable[str] = (),
        exclude: Iterable[Location] = (),
        task_files: Location = ".",
        protect: str | Iterable[str] = (),
        max_chars: int | None = None,
        _recorded: Artifact | None = None,
    ) -> None:
        if isinstance(folder, SourceSnapshot):
            source = folder
        elif (path := user_path(folder)).is_dir():
            source = read_source(path, as_list(frozen), [*map(user_path, as_list(exclude))])
        else:
            raise InputError(f"FileTree takes a folder, and {folder} is not one.")
        self._source = source if _recorded is None else source.with_texts(_recorded)
        self._task_files = TaskFiles(user_path(task_files).resolve())
        self._constraints = TextConstraints(
            self._source.texts, protect, max_chars, placeholders=False
        )
        self.identity = f"FileTree({self._constraints.settings})"
        self.max_chars = max_chars
        self.uneditable = self._source.uneditable_digests
        self.notes = self._source.notes
        self.names = {*self._source.files, *self._source.texts}

    def initial(self) -> Mapping[str, str]:
        """Return the texts, with the main instructions last, where edits that name no file go."""

        def priority(name: str) -> tuple[bool, bool, int]:
            return (
                PurePosixPath(name).name in _INSTRUCTION_FILES,
                name.endswith(".md"),
                -name.count("/"),
            )

        return {name: self._source.texts[name] for name in sorted(self._source.texts, key=priority)}

    def uncapped(self) -> FileTree:
        """Return a copy with no size limit but the user's, for methods that build a library."""
        other = copy(self)
        other._constraints = copy(self._constraints)
        other._constraints.max_chars = self.max_chars or MAX_CHARS
        return other

    def render(self, artifact: Artifact) -> FolderVersion:
        return FolderVersion(self._source, artifact, self._task_files)

    def to_diff(self, artifact: Artifact, reply: Any) -> Diff:
        if isinstance(reply, str):
            return Diff(apply_reply(artifact, reply, folder=True))
        if not isinstance(reply, Mapping) or not all(
            isinstance(name, str) and isinstance(text, str | None) for name, text in reply.items()
        ):
            raise Rejected("unreadable", "a mapping of file names to texts was due")
        return Diff(dict(reply))

    def check(self, artifact: Artifact) -> None:
        source = self._source
        self._constraints.check(artifact)
        for name in sorted({*artifact, *source.texts}):
            if (text := artifact.get(name)) == (old := source.texts.get(name)):
                continue
            if matches_patterns(name, source.frozen) or (old is None and name in source.files):
                raise Rejected("frozen_file", f"{name} is frozen")
            if old is None:
                check_new_file(name, [*artifact, *source.uneditable])
            if PurePosixPath(name).name == SKILL_FILE:
                _check_skill(name, PurePosixPath(source.name, name).parent.name, old, text)

    def check_tasks(self, tasks: Sequence[Task]) -> str:
        """Refuse missing or misplaced task files. Return a hash that a resume must match."""
        base = self._task_files.base
        named = {
            name: path for task in tasks for name, path in find_attachments(task, base).items()
        }
        self._task_files.named.update(named.values())
        hidden = [*self._source.secret_files, *check_attached_secrets(named)]
        self.notes = describe_secret_files(hidden)
        root = self._source.path or Path()
        own = [(each.name, Path(each.path)) for t in tasks for each in (*t.files, *t.images)]
        for name, path in dict.fromkeys([*named.items(), *own]):
            inside = (str(path.relative_to(root)),) if path.is_relative_to(root) else ()
            if any(
                f"{f}/".startswith(f"{n}/") for n in (name, *inside) for f in self._source.files
            ):
                raise InputError(
                    f"A task's file, {name}, is also part of the folder that evolves. "
                    "Rename or move it, or leave it out with exclude=."
                )
        return hash_attachments(named.values())


def _check_skill(name: str, folder: str, old: str | None, text: str | None) -> None:
    """Reject new faults in a SKILL.md. Allow the start's, as agents accept fields of their own."""
    if text is None:
        raise Rejected("invalid_skill", f"{name} cannot be deleted")
    known = [] if old is None else [*find_skill_faults(old, folder)]
    for fault in find_skill_faults(text, folder):
        if fault not in known:
            raise Rejected("invalid_skill", f"in {name}, {fault}")
    before, after = (read_front_matter(each or "") for each in (old, text))
    if before is None and old is not None:  # unparsed fields cannot be compared
        if text.split("\n---", 1)[0] != old.split("\n---", 1)[0] and old.startswith("---"):
            raise Rejected("invalid_skill", f"the front matter of {name} has to stay")
        return
    for key in {*(before or {}), *(after or {})} - {"name", "description", "metadata"}:
        if (before or {}).get(key) != (after or {}).get(key):  # some fields grant permissions
            raise Rejected("invalid_skill", f"in {name}, {key} has to stay as it is")
