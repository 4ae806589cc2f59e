"""The strategy for a folder, and the Agent Skills format that its skills must follow."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any
from unicodedata import normalize

from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import InputError, Rejected
from evograft.core.paths import check_new_file, matches_patterns, user_path
from evograft.core.task import Output, Task
from evograft.core.text import as_list, format_count, format_list, one_line
from evograft.core.tool_descriptions import DESCRIPTIONS_FILE, check_descriptions
from evograft.core.workspace import Workspace
from evograft.dataloader.repository import find_untracked, withhold_ignored
from evograft.dataloader.source import (
    EditableFiles,
    SourceSnapshot,
    describe_secret_files,
    describe_untracked,
    read_source,
    walk_all_files,
)
from evograft.dataloader.task_files import (
    TaskFiles,
    check_attached_secrets,
    copy_attachments,
    find_attachments,
    hash_attachments,
)
from evograft.strategies.program import apply_reply
from evograft.strategies.text import MAX_CHARS, TextConstraints

SKILL_FILE = "SKILL.md"
PINS_SUFFIX = ".pins.txt"  # such a file has packages installed, so no model may write one
NAMED_FILES = 30  # in the plan

INSTRUCTION_FILES = (SKILL_FILE, "AGENTS.md", "CLAUDE.md")
SKILL_FOLDERS = {"claude": ".claude/skills", "codex": ".agents/skills"}
"""Where each coding agent looks for skills, by its command's name."""
_OWN_INSTRUCTIONS = {"claude": "CLAUDE.md", "codex": "AGENTS.md"}
Location = str | os.PathLike[str]
_MAX_FIELD_CHARS = {
    "name": 64,
    "description": 1024,
    "license": None,
    "compatibility": 500,
    "allowed-tools": None,
}
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?\n)---[ \t]*(\n|\Z)", re.DOTALL)
_FIELD_START = re.compile(r"^(?=[^\s-])", re.MULTILINE)
_EDITABLE_FIELDS = ("name", "description", "metadata")  # others may grant permissions
_NOT_INVOCABLE = re.compile(r"^user-invocable:.*\n", re.MULTILINE)
_SKILL_NAME = re.compile(r"[^\W_]+(-[^\W_]+)*")


class FolderVersion(EditableFiles):
    """One version of a `FileTree`: its editable texts by file name, ready to write to disk."""

    def __init__(
        self, source: SourceSnapshot, texts: Mapping[str, str], task_files: TaskFiles | None
    ) -> None:
        super().__init__(source, texts)
        self._task_files = task_files

    @classmethod
    def from_texts(cls, texts: Mapping[str, str]) -> FolderVersion:
        """Return a folder of these files alone, for a start that is one text."""
        name = to_skill_name(_read_skill_name(texts.get(SKILL_FILE, ""))) or "work"
        return cls(SourceSnapshot(name, True, texts), texts, None)

    def stage(self, scratch: Path, task: Task, agent: str = "") -> Path:
        """Write a copy under `scratch`, with the task's files. Return the folder to work in."""
        work = home = scratch / self._source.name
        if self._is_skill(agent):
            work = scratch / "work"
            home = work / SKILL_FOLDERS[agent] / self._skill_folder
        home.mkdir(parents=True)
        self._source.stage(self, home)
        if self._task_files:
            copy_attachments(find_attachments(task, self._task_files.base), work)
        for name, each in task.attachments_by_name().items():
            (target := work / name).unlink(missing_ok=True)  # an edit may have added it
            target.write_bytes(each.read_bytes())
        return work

    def make_workspace(self, scratch: Path, task: Task, agent: str = "") -> Workspace:
        """Stage a copy, and say what the agent `agent` needs in order to load all of it."""
        work, texts = self.stage(scratch, task, agent), self.with_frozen()
        skill = instructions = ""
        if self._is_skill(agent):
            # Claude Code calls a skill by its folder, and Codex by its `name`.
            named = _read_skill_name(texts.get(SKILL_FILE, "")) if agent == "codex" else ""
            skill = named or self._skill_folder
            file = work / SKILL_FOLDERS[agent] / self._skill_folder / SKILL_FILE
            head, rule, body = texts.get(SKILL_FILE, "").partition("\n---")
            if _NOT_INVOCABLE.search(head + "\n"):  # with it, Claude Code refuses to call the skill
                file.write_text(_NOT_INVOCABLE.sub("", head + "\n")[:-1] + rule + body, "utf-8")
        elif agent in _OWN_INSTRUCTIONS:
            instructions = "\n\n".join(
                f"# {name}\n{texts[name]}" for name in _list_unloaded(texts, [*self], agent)
            )
        return Workspace(work, agent, self._source.frozen, skill, instructions)

    def _is_skill(self, agent: str) -> bool:
        return agent in SKILL_FOLDERS and (SKILL_FILE in self or SKILL_FILE in self._source.files)

    @property
    def _skill_folder(self) -> str:
        return "-".join(self._source.name.split())  # a space would end the skill's command

    @contextmanager
    def staged(self, task: Task, agent: str = "") -> Iterator[Path]:
        """Yield the working folder of a temporary copy."""
        with tempfile.TemporaryDirectory(prefix="evograft-", ignore_cleanup_errors=True) as scratch:
            yield self.stage(Path(scratch), task, agent)


def _list_unloaded(texts: Mapping[str, str], editable: Sequence[str], agent: str) -> list[str]:
    """List the files of instructions that a coding agent would not read by itself."""
    own = _OWN_INSTRUCTIONS[agent]
    (other,) = {*_OWN_INSTRUCTIONS.values()} - {own}
    if own not in texts and other not in texts:
        return [name for name in editable if name.endswith(".md")]
    if own not in texts:  # only Claude Code falls back on the other's file
        return [other] * (agent == "codex")
    is_imported = agent == "claude" and f"@{other}" in texts[own]
    is_the_same = texts.get(other, "").strip() in ("", texts[own].strip(), f"@{own}")
    return [] if is_imported or is_the_same else [other]


def attach_start(output: str, rendered: Any, task: Task) -> str:
    """Let an output's files be restored whole. The journal holds only what the agent changed."""
    if isinstance(output, Output):
        tree = rendered if isinstance(rendered, FolderVersion) else FolderVersion.from_texts({})
        stage = partial(tree.stage, task=task, agent=output.files.agent)
        output.files = replace(output.files, stage=stage)
    return output


class FileTree:
    """Evolves the text files of a folder, as in `FileTree("my-skill", frozen=["tests"])`.

    `run` receives the path of a fresh copy, with any files that the task names. `propose` receives
    a mapping of file name to text, and returns a mapping of the files that it changes, with None
    for a file to delete. Files that hold credentials are left out.

    Args:
        folder: The folder to start from.
        frozen: Patterns of the files that go with every copy, but are neither shown nor edited.
            So do the files that git ignores or does not track, unless a pattern "!GLOB" names them.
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
        _is_untracked: Callable[[str], bool] | None = None,
    ) -> None:
        self._untracked: set[str] = set()  # these are treated like the files that git ignores
        if isinstance(folder, SourceSnapshot):
            source = folder
        elif (path := user_path(folder)).is_dir():
            excluded = [*map(user_path, as_list(exclude))]
            beside = [  # the tasks' files are among these
                str(file.relative_to(each.parent))
                for each in dict.fromkeys(excluded if frozen else ())
                for file in (walk_all_files(each, ()) if each.is_dir() else [each])
            ]
            source = _read_folder(path, as_list(frozen), excluded, beside)
            is_untracked = _is_untracked or find_untracked_texts(path, as_list(frozen))
            self._untracked = {*filter(is_untracked, source.texts)}
            source = source.with_ignored({*source.ignored, *self._untracked})
        else:
            raise InputError(f"FileTree takes a folder, and {folder} is not one.")
        self._task_files = TaskFiles(user_path(task_files).resolve())
        self._protect, self.max_chars = as_list(protect), max_chars
        self._start_from(source if _recorded is None else source.with_texts(_recorded))

    def _start_from(self, source: SourceSnapshot) -> None:
        if source.ignored and not source.texts:
            raise InputError(
                f"Git ignores, or does not track, every file in {source.path} that could be "
                f"edited. Name those to edit, as in --frozen '!{next(iter(source.ignored))}'."
            )
        self._source = source
        self._constraints = TextConstraints(
            source.texts, self._protect, self.max_chars, placeholders=False
        )
        self.identity = f"FileTree({self._constraints.settings})"
        self.uneditable = source.uneditable_digests
        self.notes = source.notes
        self.names = {*source.files, *source.texts}

    def keep_editable(self, names: Collection[str]) -> FileTree:
        """Return a tree in which these files of a begun run stay editable, if git ignores them."""
        if (ignored := self._source.ignored.keys()).isdisjoint(names):
            return self
        other = copy(self)
        other._start_from(self._source.with_ignored(ignored - {*names}))
        return other

    def describe(self) -> list[str]:
        """Return the plan's lines on which of the user's files the reflector is sent."""
        source = self._source
        if not source.path:
            return []
        lines = [
            f"Files that are shown and may be edited: {format_list(source.texts, NAMED_FILES)}."
        ]
        if others := len(source.uneditable):
            count = len(source.ignored.keys() - self._untracked)
            ignored = f", {count:,} of them because git ignores them"
            lines.append(
                f"Copied, but neither shown nor edited: {format_count(others, 'other file')}"
                f"{ignored * bool(count)}."
            )
        withheld = source.ignored.keys() & self._untracked
        return [*lines, *describe_untracked(withheld, "--frozen '!FILE' or `git add`")]

    def initial(self) -> Mapping[str, str]:
        """Return the texts, with the main instructions last, where edits that name no file go."""

        def priority(name: str) -> tuple[bool, bool, int]:
            return (
                PurePosixPath(name).name in INSTRUCTION_FILES,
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

    def with_file(self, name: str, text: str) -> FileTree:
        """Return a copy whose start has this file, with `text` unless it had the file already."""
        other = copy(self)
        other._source = replace(self._source, texts={name: text, **self._source.texts})
        other._constraints = copy(self._constraints)
        other._constraints.max_chars += len(text)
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
            if text and name.endswith(PINS_SUFFIX):
                raise Rejected("frozen_file", f"{name} lists packages, and cannot be edited")
            if old is None:
                check_new_file(name, [*artifact, *source.uneditable])
            if name == DESCRIPTIONS_FILE:
                check_descriptions(old, text)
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


def find_untracked_texts(folder: Path, frozen: Sequence[str]) -> Callable[[str], bool]:
    """Return a test of whether a file is untracked, and neither instructions nor a "!GLOB"."""
    named = [each[1:] for each in frozen if each.startswith("!")]
    return find_untracked(folder, [*INSTRUCTION_FILES, *named])


def _read_folder(
    path: Path, patterns: Sequence[str], excluded: Sequence[Path], beside: Sequence[str]
) -> SourceSnapshot:
    named = [each[1:] for each in patterns if each.startswith("!")]
    source = read_source(path, [each for each in patterns if each[:1] != "!"], excluded, beside)
    for pattern in named:
        if not any(matches_patterns(name, [pattern]) for name in source.texts):
            raise InputError(
                f"The pattern '!{pattern}' matches no file in {path} that could be edited. It is "
                "for a text file that git ignores, and that is neither hidden nor frozen."
            )
    return withhold_ignored(source, named)


def _check_skill(name: str, folder: str, old: str | None, text: str | None) -> None:
    """Reject new faults in a SKILL.md. Allow the start's, as agents accept fields of their own."""
    if text is None:
        raise Rejected("invalid_skill", f"{name} cannot be deleted")
    if old is not None and _FRONT_MATTER.match(old) and read_front_matter(old) is None:
        # Agents accept more than plain YAML, so the other fields are compared as they are written.
        (old, fixed), (text, now_fixed) = map(_separate_fixed_fields, (old, text))
        if fixed != now_fixed or (text != old and read_front_matter(text) is None):
            raise Rejected(
                "invalid_skill",
                f"in the front matter of {name}, only the name, description and metadata may "
                "change, and they must be plain YAML",
            )
    known = [] if old is None else [*find_skill_faults(old, folder)]
    for fault in find_skill_faults(text, folder):
        if fault not in known:
            raise Rejected("invalid_skill", f"in {name}, {fault}")
    before, after = (read_front_matter(each or "") or {} for each in (old, text))
    for key in {*before, *after} - {*_EDITABLE_FIELDS}:
        if before.get(key) != after.get(key):
            raise Rejected("invalid_skill", f"in {name}, {key} has to stay as it is")


def _separate_fixed_fields(text: str) -> tuple[str, list[str]]:
    """Return a front matter of the editable fields alone, and the text of each other field."""
    found = _FRONT_MATTER.match(text)
    fields = [*filter(None, _FIELD_START.split(found[1]))] if found else []
    editable = [each for each in fields if each.partition(":")[0] in _EDITABLE_FIELDS]
    return f"---\n{''.join(editable)}---\n", [each for each in fields if each not in editable]


def _read_skill_name(text: str) -> str:
    """Return the `name` of a SKILL.md, even if its other fields are not YAML."""
    found = re.search(r"^name:[ \t]*(\S+)", _separate_fixed_fields(text)[0], re.MULTILINE)
    return found[1].strip("\"'") if found else ""


def read_front_matter(text: str) -> dict[str, Any] | None:
    """Return the front matter, or None unless the format's reference validator could read it."""
    found = _FRONT_MATTER.match(text)
    fields = _parse_plain_yaml(found[1]) if found else None
    return fields if isinstance(fields, dict) else None


@lru_cache(maxsize=256)
def _parse_plain_yaml(block: str) -> dict[str, Any] | str:
    """Return the fields, or what keeps them from being read."""
    import yaml

    class UniqueKeyLoader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            if len(mapping := super().construct_mapping(node, deep)) < len(node.value):
                raise yaml.YAMLError("a key is repeated")
            return mapping

    disallowed = (
        yaml.FlowMappingStartToken,
        yaml.FlowSequenceStartToken,
        yaml.AnchorToken,
        yaml.TagToken,
    )
    if "---" in block:
        return "it holds ---"
    try:
        if any(isinstance(token, disallowed) for token in yaml.scan(block, UniqueKeyLoader)):
            return "a value starts with [, {, & or !"
        fields = yaml.load(block, UniqueKeyLoader)
    except (yaml.YAMLError, RecursionError) as error:
        return one_line(str(getattr(error, "problem", None) or error))
    return fields if isinstance(fields, dict) else "it has no fields"


def to_skill_name(text: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", normalize("NFKD", text).lower()))[:64].strip("-")


def format_skill(fields: Mapping[str, Any], body: str) -> str:
    import yaml

    summary = re.sub("-{3,}", "-", one_line(fields["description"], 1024))
    front = yaml.safe_dump(
        {**fields, "description": summary}, sort_keys=False, allow_unicode=True, width=2000
    )
    return f"---\n{front}---\n\n{body.strip()}\n"


def find_skill_faults(text: str, folder: str) -> Iterator[str]:
    """Yield each rule that a SKILL.md, in a folder of this name, breaks."""
    if not (found := _FRONT_MATTER.match(text)):
        yield "it must open with plain YAML between two lines of ---"
        return
    if isinstance(fields := _parse_plain_yaml(found[1]), str):
        yield f"the front matter is not plain YAML ({fields}): put such values in quotes"
        return
    for key, value in fields.items():
        if key == "metadata":
            if not isinstance(value, dict) or not all(isinstance(v, str) for v in value.values()):
                yield "metadata must map names to texts"
        elif key not in _MAX_FIELD_CHARS:
            yield f"{key} is not a field of a skill"
        elif not isinstance(value, str) or not value.strip():
            yield f"{key} must be text"
        elif (limit := _MAX_FIELD_CHARS[key]) and len(value) > limit:
            yield f"{key} is limited to {limit} characters"
    yield from (f"{key} is missing" for key in ("name", "description") if key not in fields)
    name = normalize("NFKC", str(fields.get("name", "")).strip())
    if not _SKILL_NAME.fullmatch(name) or name != name.lower():
        yield "name takes lower-case letters, digits and single hyphens"
    if name != normalize("NFKC", folder):
        yield f"name must be that of its folder, {folder}"
