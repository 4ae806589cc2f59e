"""Reads the file or folder that evolves, and writes candidates back to disk."""

from __future__ import annotations

import codecs
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path, PurePosixPath

from evograft.core.artifact import Artifact, Diff
from evograft.core.encoding import decode_text, detect_encoding
from evograft.core.errors import InputError
from evograft.core.merge import diff_lines
from evograft.core.paths import matches_patterns
from evograft.core.secrets import is_secret_file
from evograft.core.text import one_line, replace_surrogates
from evograft.dataloader.files import read_text

HOUR = 3600
MAX_FILES = 2_000
MAX_SOURCE_BYTES = 200_000_000


class FolderTooLarge(InputError):
    pass


@dataclass(frozen=True)
class SourceSnapshot:
    """A file or folder as it was read at the start of a run.

    Args:
        texts: The files that the model sees and may edit.
        files: The bytes and the mode of every file, editable or not.
        frozen: The patterns of the files that the user has frozen.
        secret_files: The files that were left out because they hold credentials.
        untracked: The `files` that no model is shown, because git does not track them.
        ignored: The text files that are not in `texts` because git ignores them.
    """

    name: str
    is_folder: bool
    texts: Mapping[str, str]
    files: Mapping[str, tuple[bytes, int]] = field(default_factory=dict)
    path: Path | None = None
    frozen: Sequence[str] = ()
    secret_files: Sequence[str] = ()
    untracked: Collection[str] = ()
    ignored: Mapping[str, str] = field(default_factory=dict)

    @property
    def notes(self) -> list[str]:
        return describe_secret_files(self.secret_files)

    @property
    def uneditable(self) -> list[str]:
        return [name for name in self.files if name not in self.texts]

    @property
    def uneditable_digests(self) -> dict[str, str]:
        return {name: short_digest(self.files[name][0]) for name in self.uneditable}

    def with_texts(self, texts: Mapping[str, str]) -> SourceSnapshot:
        """Return a snapshot whose editable files are `texts`, such as a run's recorded start."""
        files = {
            name: (
                data
                if texts.get(name) == self.texts.get(name)
                else _rewrite_or_use_utf8(data or b"", texts[name]),
                mode,
            )
            for name, (data, mode) in self.files.items()
            if name in texts or name not in self.texts
        }
        ignored = {name: text for name, text in self.ignored.items() if name not in texts}
        return replace(self, texts=texts, files=files, ignored=ignored)

    def with_ignored(self, names: Collection[str]) -> SourceSnapshot:
        """Return a snapshot in which, of the texts, just these count as ignored by git."""
        every = {**self.texts, **self.ignored}
        ordered = [name for name in {**self.files, **every} if name in every]
        return replace(
            self,
            texts={name: every[name] for name in ordered if name not in names},
            ignored={name: every[name] for name in ordered if name in names},
        )

    def read_editable(self, name: str) -> str | None:
        """Return a file's text at the start, or None if it may not be edited."""
        return self.texts.get(name)

    def record_edits(self, version: Artifact, texts: Mapping[str, str | None]) -> Diff:
        """Return the diff that gives a version's files these texts. None deletes one."""
        return Diff({name: text for name, text in texts.items() if text != version.get(name)})

    def render(self, texts: Mapping[str, str]) -> str | EditableFiles:
        return EditableFiles(self, texts) if self.is_folder else texts[self.name]

    def stage(self, texts: Mapping[str, str], target: Path) -> None:
        """Write a candidate as the file or folder `target`. Unchanged files keep their bytes.

        Changed files get the newest timestamps and binaries the oldest, so that `make` rebuilds.
        """
        for name in dict.fromkeys([*self.uneditable, *texts]):
            data, mode = self.files.get(name) or (None, choose_file_mode(texts[name]))
            if data is None or texts.get(name) != self.texts.get(name):
                data, age = _rewrite_or_use_utf8(data or b"", texts[name]), 0
            else:
                age = 2 * HOUR if b"\0" in data[:1024] else HOUR
            file = target / name if self.is_folder else target
            file.parent.mkdir(parents=True, exist_ok=True)
            write_file(file, data, mode, age=age if self.is_folder else 0)


class EditableFiles(dict[str, str]):
    """A folder's editable texts by name, which can be written out with the folder's other files."""

    def __init__(self, source: SourceSnapshot, texts: Mapping[str, str]) -> None:
        super().__init__(texts)
        self._source = source

    def with_frozen(self, *, ignored: bool = True) -> dict[str, str]:
        """Return the texts of the editable and the frozen files, and those `ignored` by git."""
        source, frozen = self._source, dict(self._source.ignored if ignored else {})
        for name in source.uneditable:
            if matches_patterns(name, source.frozen):
                with suppress(InputError):  # it is not text
                    frozen[name] = _decode_cached(source.files[name][0])
        return frozen | self

    def write_to(self, target: Path) -> None:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(
                f"{target} is not an empty folder. Name a new one, or merge with `evograft apply`."
            )
        self._source.stage(self, target)


def read_source(
    path: Path, frozen: Sequence[str], excluded: Sequence[Path], beside: Sequence[str] = (),
    is_untracked: Callable[[str], bool] | None = None,
) -> SourceSnapshot:  # fmt: skip
    """Read a file or folder, leaving out the `excluded` paths and files that hold credentials.

    `beside` names the files that join a copy later, which a frozen pattern may match instead.
    """
    if not path.is_dir():
        if frozen:
            raise InputError("Only a folder has files to freeze. In one file, use evolve blocks.")
        text = read_text(path)
        return SourceSnapshot(
            path.name,
            False,
            {path.name: text},
            {path.name: _read_bytes_and_mode(path)},
            path.resolve(),
        )
    root = path.resolve()
    found = walk_all_files(root, excluded, hidden=True)
    files, secret_files = read_files(root, found, MAX_FILES, MAX_SOURCE_BYTES)
    texts: dict[str, str] = {}
    untracked = {*filter(is_untracked, files)} if is_untracked else set()
    for name in filterfalse(untracked.__contains__, files):
        if not matches_patterns(name, [*frozen, ".*"]) and not (root / name).is_symlink():
            with suppress(InputError):  # it is not text
                texts[name] = read_text(root / name)
    for pattern in frozen:
        if not any(matches_patterns(name, [pattern]) for name in [*files, *secret_files, *beside]):
            raise InputError(f"The pattern to freeze, {pattern!r}, matches no file in {path}.")
    if not texts:
        cause = f"{path} holds no text file that may be edited."
        notes = [*describe_secret_files(secret_files), *describe_untracked(untracked)]
        raise InputError(" ".join([cause, *notes]))
    return SourceSnapshot(root.name, True, texts, files, root, frozen, secret_files, untracked)


def read_files(
    root: Path, found: Iterable[Path], max_files: int, max_bytes: int
) -> tuple[dict[str, tuple[bytes, int]], list[str]]:
    """Return each file's bytes and mode, and apart from them the names of those that hold keys."""
    files: dict[str, tuple[bytes, int]] = {}
    secret_files, size = [], 0
    for file in found:
        name = file.relative_to(root).as_posix()
        if is_secret_file(file):
            secret_files.append(name)
        elif len(files) == max_files or (size := size + file.stat().st_size) > max_bytes:
            raise FolderTooLarge(
                f"{root} is past the limit of {max_files:,} files or {max_bytes:,} bytes. "
                "Keep data beside the evaluator, and name only the program's folder."
            )
        else:
            files[name] = _read_bytes_and_mode(file)
    return files, secret_files


def _read_bytes_and_mode(file: Path) -> tuple[bytes, int]:
    try:
        return file.read_bytes(), file.stat().st_mode
    except OSError as error:
        raise InputError(f"Cannot read {file}. {error.strerror}.") from None


def describe_secret_files(secret_files: Sequence[str]) -> list[str]:
    names = one_line(", ".join(secret_files), 2_000)
    return [f"Left out, since they hold keys or are named like it: {names}."] if names else []


def describe_untracked(untracked: Iterable[str], fix: str = "`git add`") -> list[str]:
    names = one_line(", ".join(sorted(untracked)), 1_000)
    said = f"Not tracked by git, so copied but neither shown nor edited ({fix} changes that)"
    return [f"{said}: {names}."] if names else []


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def choose_file_mode(text: str) -> int:
    return 0o755 if text.startswith("#!") else 0o644


def write_file(file: Path, data: bytes, mode: int, *, age: float) -> None:
    file.write_bytes(data)
    file.chmod(mode & 0o777 | 0o600)
    os.utime(file, (then := time.time() - age, then))


# Walking a folder

_IGNORED = ("__pycache__", "node_modules", "openevolve_output", ".DS_Store", ".*_cache", ".*.swp")


def walk_files(root: Path, excluded: Sequence[Path], hidden: bool = False) -> Iterator[Path]:
    """Yield the files of `walk_all_files` that hold no credentials."""
    return filterfalse(is_secret_file, walk_all_files(root, excluded, hidden))


def walk_all_files(root: Path, excluded: Sequence[Path], hidden: bool = False) -> Iterator[Path]:
    """Yield files breadth first, skipping virtual environments, caches and run folders.

    Files that hold credentials are included, so the caller must not pass their content on.
    """
    skipped = [*_IGNORED, *([".git", ".hg", ".evograft"] if hidden else [".*"])]
    left_out = {path.resolve() for path in excluded}
    folders = [root]
    for folder in folders:
        with suppress(PermissionError):
            for entry in sorted(folder.iterdir()):
                if matches_patterns(entry.name, skipped) or entry in left_out:
                    continue
                if entry.is_file():
                    yield entry
                elif entry.is_dir() and not entry.is_symlink() and not _is_generated(entry):
                    folders.append(entry)


def _is_generated(folder: Path) -> bool:
    markers = "pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "journal.sqlite"
    return any(os.path.lexists(folder / marker) for marker in markers)


def find_packages(root: Path, names: Iterable[str]) -> dict[str, Path]:
    """Return the `node_modules` of a folder's files, by the paths at which a copy needs them.

    The nearest one above the folder, as a monorepo has, goes beside the copy.
    """
    folders = {str(folder) for name in names for folder in PurePosixPath(name).parents}
    found = {f"{folder}/node_modules": root / folder / "node_modules" for folder in sorted(folders)}
    above = (folder / "node_modules" for folder in root.parents)
    found["../node_modules"] = next(filter(Path.is_dir, above), root.parent / "node_modules")
    return {name: path.resolve() for name, path in found.items() if path.is_dir()}


def is_too_broad(folder: Path) -> bool:
    """Return whether a folder contains the home or temporary folder, so must be opened by name."""
    wide = Path.home(), Path(tempfile.gettempdir())
    return any(each.resolve().is_relative_to(folder.resolve()) for each in wide)


# Keeping a file's encoding and line ends

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NON_ASCII = re.compile(r"([^\x00-\x7f]+)")
_LINE_END = re.compile(r"(\r\n|\r|\n)")


def rewrite_bytes(original: bytes, text: str) -> bytes:
    """Edit the bytes `original` so that they decode to `text`, changing only the edited lines.

    An unchanged line keeps its bytes and its line end. A new line takes the line end of the line
    that it replaces or follows. Raise `UnicodeEncodeError` if the encoding lacks a character.
    """
    mark, encoding = _read_encoding(original)
    pieces = _LINE_END.split(original[len(mark) :].decode(encoding))
    lines, ends = pieces[::2], pieces[1::2] or ["\n"]
    new_lines = text.split("\n")
    sources = [*range(len(lines))]  # for each new line, the old line whose line end it takes
    for start, end, added in reversed(diff_lines(lines, new_lines)):
        last = max(end - 1, 0)
        sources[start:end] = [min(start + offset, last) for offset in range(len(added))]
    breaks = [ends[min(source, len(ends) - 1)] for source in sources[:-1]]
    ended = zip(new_lines, [*breaks, ""], strict=True)
    if encoding.startswith("utf"):
        return mark + "".join(line + end for line, end in ended).encode(encoding)
    # Some code pages have two spellings of a character, so old lines are copied, not encoded.
    old = dict(zip(lines, original.splitlines(), strict=False))
    # In a UTF-8 file that a stray byte made us read in a code page, only old text is in that.
    old_text = {*_NON_ASCII.findall("\n".join(lines))} if _is_mostly_utf8(original) else None

    def encode(line: str) -> bytes:
        return b"".join(
            part.encode(encoding if old_text is None or part in old_text else "utf-8")
            for part in (_NON_ASCII.split(line) if old_text is not None else [line])
        )

    return b"".join((old.get(line) or encode(line)) + end.encode() for line, end in ended)


def _rewrite_or_use_utf8(original: bytes, text: str) -> bytes:
    """Rewrite a copy of a file, converting it to UTF-8 if its encoding lacks a character."""
    try:
        return rewrite_bytes(original, text)
    except UnicodeEncodeError:
        as_utf8 = original.decode(detect_encoding(original)).encode()
        return rewrite_bytes(as_utf8, replace_surrogates(text))


_decode_cached = lru_cache(maxsize=MAX_FILES)(decode_text)


@lru_cache(maxsize=64)
def _read_encoding(original: bytes) -> tuple[bytes, str]:
    """Return the byte-order mark, if any, and the encoding of the bytes after it."""
    encoding = detect_encoding(original)
    marks = filter(original.startswith, _BYTE_ORDER_MARKS if encoding.startswith("utf") else ())
    return (mark := next(marks, b"")), _BYTE_ORDER_MARKS.get(mark, encoding)


def _is_mostly_utf8(data: bytes) -> bool:
    characters = [c for c in data.decode(errors="surrogateescape") if not c.isascii()]
    return 2 * sum("\udc80" <= c <= "\udcff" for c in characters) <= len(characters)
