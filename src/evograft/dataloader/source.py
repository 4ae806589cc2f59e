"""Reads the file or folder that evolves, and writes candidates back to disk."""

from __future__ import annotations

import codecs
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path

from evograft.core.errors import InputError
from evograft.core.merge import diff_lines
from evograft.core.paths import matches_patterns
from evograft.core.secrets import is_secret_file
from evograft.core.text import one_line
from evograft.dataloader.files import decoded, read_text

HOUR = 3600
MAX_FILES = 2_000
MAX_SOURCE_BYTES = 200_000_000
_LITTER = ("__pycache__", "node_modules", "openevolve_output", ".DS_Store", ".*_cache", ".*.swp")

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_LINE_END = re.compile(r"(\r\n|\r|\n)")
_NON_ASCII = re.compile(r"([^\x00-\x7f]+)")


@dataclass(frozen=True)
class SourceSnapshot:
    """`files` holds the bytes and mode of each file. The model sees and edits only `texts`."""

    name: str
    is_folder: bool
    texts: Mapping[str, str]
    files: Mapping[str, tuple[bytes, int]] = field(default_factory=dict)
    path: Path | None = None
    frozen: Sequence[str] = ()
    secret_files: Sequence[str] = ()  # they were left out

    @property
    def notes(self) -> list[str]:
        return left_out_notes(self.secret_files)

    @property
    def uneditable(self) -> list[str]:
        return [name for name in self.files if name not in self.texts]

    @property
    def uneditable_digests(self) -> dict[str, str]:
        return {
            name: hashlib.sha256(self.files[name][0]).hexdigest()[:16] for name in self.uneditable
        }

    def with_texts(self, texts: Mapping[str, str]) -> SourceSnapshot:
        files = {
            name: (
                data
                if texts.get(name) == self.texts.get(name)
                else rewritten_or_utf8(data or b"", texts[name]),
                mode,
            )
            for name, (data, mode) in self.files.items()
            if name in texts or name not in self.texts
        }
        return replace(self, texts=texts, files=files)

    def render(self, texts: Mapping[str, str]) -> str | EditableFiles:
        return EditableFiles(self, texts) if self.is_folder else texts[self.name]

    def stage(self, texts: Mapping[str, str], target: Path) -> None:
        """Write a candidate as the file or folder `target`. What it left alone is byte for byte.

        Changed files are the newest and binaries the oldest, so that `make` builds them again.
        """
        for name in dict.fromkeys([*self.uneditable, *texts]):
            data, mode = self.files.get(name) or (None, choose_file_mode(texts[name]))
            if data is None or texts.get(name) != self.texts.get(name):
                data, age = rewritten_or_utf8(data or b"", texts[name]), 0
            else:
                age = 2 * HOUR if b"\0" in data[:1024] else HOUR
            file = target / name if self.is_folder else target
            file.parent.mkdir(parents=True, exist_ok=True)
            write_file(file, data, mode, age=age if self.is_folder else 0)


def left_out_notes(secret_files: Sequence[str]) -> list[str]:
    names = one_line(", ".join(secret_files), 2_000)
    return [f"Left out, since they hold keys or are named like it: {names}."] if names else []


def choose_file_mode(text: str) -> int:
    return 0o755 if text.startswith("#!") else 0o644


def write_file(file: Path, data: bytes, mode: int, *, age: float) -> None:
    file.write_bytes(data)
    file.chmod(mode & 0o777 | 0o600)
    os.utime(file, (then := time.time() - age, then))


class EditableFiles(dict[str, str]):
    """A folder's editable texts by name, which can be written out with all its other files."""

    def __init__(self, source: SourceSnapshot, texts: Mapping[str, str]) -> None:
        super().__init__(texts)
        self._source = source

    def with_frozen(self) -> dict[str, str]:
        source = self._source
        held = (name for name in source.uneditable if matches_patterns(name, source.frozen))
        return {n: source.files[n][0].decode("utf-8-sig", "replace") for n in held} | self

    def write_to(self, target: Path) -> None:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(
                f"{target} is not an empty folder. Name a new one, or merge with `evograft apply`."
            )
        self._source.stage(self, target)


def read_source(path: Path, frozen: Sequence[str], apart: Sequence[Path]) -> SourceSnapshot:
    """`apart` are paths that are no part of the program, even if they lie in its folder."""
    if not path.is_dir():
        if frozen:
            raise InputError("Only a folder has files to freeze. In one file, use evolve blocks.")
        text = read_text(path)
        return SourceSnapshot(
            path.name, False, {path.name: text}, {path.name: _held(path)}, path.resolve()
        )
    root, size = path.resolve(), 0
    texts: dict[str, str] = {}
    files: dict[str, tuple[bytes, int]] = {}
    secret_files = []
    for file in walk_all_files(root, apart, hidden=True):
        if is_secret_file(file):
            secret_files.append(file.relative_to(root).as_posix())
            continue
        if len(files) == MAX_FILES or (size := size + file.stat().st_size) > MAX_SOURCE_BYTES:
            raise InputError(
                f"{path} is past the limit of {MAX_FILES:,} files or {MAX_SOURCE_BYTES:,} bytes. "
                "Keep data beside the evaluator, and name only the program's folder."
            )
        files[name := file.relative_to(root).as_posix()] = _held(file)
        if not matches_patterns(name, [*frozen, ".*"]) and not file.is_symlink():
            with suppress(InputError):  # it is not text
                texts[name] = read_text(file)
    for pattern in frozen:
        if not any(matches_patterns(name, [pattern]) for name in [*files, *secret_files]):
            raise InputError(f"The pattern to freeze, {pattern!r}, matches no file in {path}.")
    if not texts:
        cause = f"{path} holds no text file that may be edited."
        raise InputError(" ".join([cause, *left_out_notes(secret_files)]))
    return SourceSnapshot(root.name, True, texts, files, root, frozen, secret_files)


def walk_files(root: Path, apart: Sequence[Path], hidden: bool = False) -> Iterator[Path]:
    """Nearest first, less environments, caches, run folders and the files that hold keys."""
    return filterfalse(is_secret_file, walk_all_files(root, apart, hidden))


def walk_all_files(root: Path, apart: Sequence[Path], hidden: bool = False) -> Iterator[Path]:
    """With the files that hold keys, for a caller that names those and reads none of them."""
    skipped = [*_LITTER, *([".git", ".hg", ".evograft"] if hidden else [".*"])]
    left_out = {path.resolve() for path in apart}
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


def is_too_broad(folder: Path) -> bool:
    """Whether a folder holds too much to be opened without being named."""
    wide = Path.home(), Path(tempfile.gettempdir())
    return any(each.resolve().is_relative_to(folder.resolve()) for each in wide)


def _is_generated(folder: Path) -> bool:
    signs = "pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "journal.sqlite"
    return any(os.path.lexists(folder / sign) for sign in signs)


def _held(file: Path) -> tuple[bytes, int]:
    try:
        return file.read_bytes(), file.stat().st_mode
    except OSError as error:
        raise InputError(f"Cannot read {file}. {error.strerror}.") from None


def rewrite_bytes(original: bytes, text: str) -> bytes:
    """Return `original` edited so that it reads as `text`.

    A line that stays keeps its bytes and its line end, and a new line takes the end of the line
    that it replaces or follows. Raises `UnicodeEncodeError` if the encoding lacks a character.
    """
    mark, encoding = _encoding(original)
    pieces = _LINE_END.split(original[len(mark) :].decode(encoding))
    lines, ends = pieces[::2], pieces[1::2] or ["\n"]
    new_lines = text.split("\n")
    sources = [*range(len(lines))]  # for each new line, the old one whose end it takes
    for start, end, added in reversed(diff_lines(lines, new_lines)):
        last = max(end - 1, 0)
        sources[start:end] = [min(start + offset, last) for offset in range(len(added))]
    breaks = [ends[min(source, len(ends) - 1)] for source in sources[:-1]]
    whole = "".join(line + end for line, end in zip(new_lines, [*breaks, ""], strict=True))
    if encoding == "cp1252" and _is_mostly_utf8(original):
        return _beside_stray_bytes(whole, original)
    return mark + whole.encode(encoding)


def rewritten_or_utf8(original: bytes, text: str) -> bytes:
    """For a copy, which may change its encoding if the edit needs that."""
    try:
        return rewrite_bytes(original, text)
    except UnicodeEncodeError:
        as_utf8 = str(decoded(original)).encode() if original else b""
        return rewrite_bytes(as_utf8, text.encode(errors="replace").decode())


@lru_cache(maxsize=64)
def _encoding(original: bytes) -> tuple[bytes, str]:
    """The byte-order mark, if any, and the encoding that the rest is read in."""
    if not original:
        return b"", "utf-8"
    encoding = decoded(original).encoding
    mark = next(filter(original.startswith, _MARKS), b"") if encoding != "cp1252" else b""
    return mark, _MARKS.get(mark, encoding)


def _is_mostly_utf8(data: bytes) -> bool:
    characters = [c for c in data.decode(errors="surrogateescape") if not c.isascii()]
    return 2 * sum("\udc80" <= c <= "\udcff" for c in characters) <= len(characters)


def _beside_stray_bytes(text: str, original: bytes) -> bytes:
    """UTF-8 with a stray byte is read as Windows-1252. Old text stays, and new text is UTF-8."""
    old = {*_NON_ASCII.findall(original.decode("cp1252"))}
    return b"".join(p.encode("cp1252" if p in old else "utf-8") for p in _NON_ASCII.split(text))
