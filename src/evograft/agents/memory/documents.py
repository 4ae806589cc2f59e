"""Reads notes from documents, split into passages, or from another memory."""

from __future__ import annotations

import logging
import os
import re
import sqlite3
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from evograft.agents.memory.store import MAX_NOTES, MemoryDatabase
from evograft.core.errors import EvograftError, InputError
from evograft.core.paths import matches_patterns, user_path
from evograft.core.secrets import is_secret_file, redact
from evograft.core.steps import Note
from evograft.core.text import one_line
from evograft.dataloader.files import read_text
from evograft.dataloader.source import walk_all_files
from evograft.storage.folder import JOURNAL, MEMORY

# Sizes are in UTF-8 bytes, which follow tokens across scripts better than characters do.
MAX_PASSAGE_BYTES = 800
SHORT_BYTES = 200  # a shorter paragraph, such as a formula or a lead-in, is joined to the next
MAX_HEADINGS_BYTES = 300

_FENCED = r"^ {0,3}(?P<fence>```|~~~)[^`\n]*\n(?s:.*?)(?:^ {0,3}(?P=fence)|\Z)"
_HASHED = r"^(?P<hashes>#{1,6})[ \t]+(?P<hashed>\S.{0,150})$"
_UNDERLINED = r"(?P<underlined>\S.{0,150})\n(?P<rule>%s)(?P=rule){2,}[ \t]*$"
_ALONE = r"(?:\A\n?|(?<=\n\n))"
_MARKDOWN = re.compile(f"{_FENCED}|{_HASHED}|{_ALONE}{_UNDERLINED % '[=-]'}", re.MULTILINE)
_RST = re.compile(rf"{_ALONE}(?P<over>[-=~^*#+]{{3,}}\n *)?{_UNDERLINED % '[-=~^*#+]'}", re.M)
_LATEX = re.compile(
    r"\\(?P<command>chapter|(?:sub){0,2}section)\*?(?:\[[^]\n]{0,150}\])?"
    r"\{(?P<braced>(?:[^{}]|\{[^{}]{0,150}\}){1,150})\} *"
)
_HEADING = {".rst": _RST, ".tex": _LATEX} | dict.fromkeys(
    [".md", ".markdown", ".mdx", ".txt"], _MARKDOWN
)
# Where a text may be split, best first: at paragraphs, sentences, lines, words, anywhere.
_SEPARATORS = r"(?<=\n\n)", r"(?<=[.!?]\s)|(?<=\u3002)", r"(?<=\n)", r"(?<= )", r"(?s)(.{1,100})"

MAX_FILES = 20_000
MAX_BYTES = 2_000_000_000
MAX_PAGES = 5_000
_IGNORED_FILES = ("*-wal", "*-shm", "~$*", "*~", "Thumbs.db", "desktop.ini", "__MACOSX")
_UNSUPPORTED_DOCUMENTS = ".doc .docx .epub .ipynb .odt .pages .ppt .pptx .rtf .xls .xlsx"
_PICTURES = ".eps .gif .jpeg .jpg .png .svg .webp"
OnSkip = Callable[[str], object]


def read_notes(path: str | os.PathLike[str], *, on_skip: OnSkip = warnings.warn) -> list[Note]:
    """Read notes for `Memory.extend` from documents, or from another memory.

    Args:
        path: A document, a folder of documents, a memory's file, or a run that kept a memory.
        on_skip: Is called with a message for each file or page that is left out.

    Example:
        memory.extend(read_notes("handbook"))
    """
    root = user_path(path)
    if not os.fspath(path) or not os.path.exists(root):
        raise InputError(f"There is no file or folder {os.fspath(path)!r}. Check the path.")
    if os.path.exists(root / JOURNAL):
        root /= MEMORY
        if not root.exists():
            raise InputError(f"The run {path} kept no memory. Name a run that has a {MEMORY}.")
    skipped: list[str] = []
    read = _read_folder(root, skipped.append) if root.is_dir() else _read_file(root, skipped.append)
    notes = list(islice(read, MAX_NOTES + 1))
    if len(notes) > MAX_NOTES:
        raise InputError(f"{path} is past the limit of {MAX_NOTES:,} notes. Use a part of it.")
    if not notes:
        fix = " ".join(skipped[:3]) or "Name a folder of documents, or a run with a memory."
        raise InputError(f"{path} holds no notes. {fix}")
    for message in skipped:
        on_skip(message)
    return notes


def _read_folder(root: Path, skip: OnSkip) -> Iterator[Note]:
    found = (
        f
        for f in walk_all_files(root, ())
        if not matches_patterns(_relative_name(f, root), _IGNORED_FILES)
    )
    files = list(islice(found, MAX_FILES + 1))
    if len(files) > MAX_FILES or sum(file.stat().st_size for file in files) > MAX_BYTES:
        raise InputError(
            f"{root} is past the limit of {MAX_FILES:,} files or {MAX_BYTES:,} bytes. "
            "Name a folder that holds only your notes."
        )
    for entry in _find_unreadable(root):
        skip(f"{entry} is left out. It links to a folder or to nothing, or may not be opened.")
    for file in files:
        try:
            yield from _read_file(file, skip, root)
        except EvograftError as error:
            skip(str(error))


def _find_unreadable(root: Path) -> list[str]:
    """List the links and closed folders that a walk skips, though a user expects them read."""
    entries: list[str] = []
    for folder, folders, files in os.walk(root, onerror=lambda e: entries.append(e.filename)):
        folders[:] = [
            name for name in folders if not matches_patterns(name, [".*", "node_modules"])
        ]
        paths = (Path(folder, name) for name in [*folders, *files] if name[0] != ".")
        entries.extend(str(p) for p in paths if os.path.islink(p) and not os.path.isfile(p))  # noqa: PTH114
    return sorted(entries)


def _relative_name(file: Path, root: Path) -> str:
    return file.relative_to(root).as_posix()


def _read_file(file: Path, skip: OnSkip, root: Path | None = None) -> Iterator[Note]:
    suffix = file.suffix.lower()
    if is_secret_file(file):
        raise InputError(f"{file} is not read, since such files hold keys. Rename it if not.")
    if suffix in _UNSUPPORTED_DOCUMENTS.split():
        raise InputError(f"Cannot read {file}. Save it as PDF, Markdown or plain text.")
    if suffix in _PICTURES.split():
        raise InputError(f"Cannot read {file}. It is a picture, and only text is read.")
    if file.is_file() and _is_database(file):
        with closing(MemoryDatabase(file, write=False)) as database:
            yield from (Note(note.text, note.tags) for note in database.notes())
        return
    text = _pdf_text(file, skip) if suffix == ".pdf" else read_text(file)
    if not text.strip():
        raise InputError(f"{file} is empty.")
    source = _relative_name(file, root or file.parent)
    for passage in split_passages(redact(text), suffix):  # first: a split may cut a secret
        yield Note(passage, {"kind": "knowledge", "source": source})


def _is_database(file: Path) -> bool:
    """Ask SQLite, since opening and closing the file ourselves would drop this process's locks."""
    uri = f"{file.resolve().as_uri()}?mode=ro&immutable=1"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as db:
            return bool(db.execute("PRAGMA schema_version").fetchone()[0])
    except sqlite3.Error as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT


def _pdf_text(file: Path, skip: OnSkip) -> str:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it logs every flaw that it repairs
    try:
        with pypdf.PdfReader(file) as reader:
            if len(reader.pages) > MAX_PAGES:
                raise InputError(f"{file} is past the limit of {MAX_PAGES:,} pages. Split it.")
            pages = [page.extract_text() for page in reader.pages]
    except InputError:
        raise
    except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
        raise InputError(
            f"Cannot read {file}. It is encrypted. Save a copy that has no password."
        ) from None
    except Exception as error:  # a damaged file can raise anything
        cause = one_line(str(error), 100).rstrip(".")
        raise InputError(f"Cannot read {file} as a PDF: {cause}. Save it again.") from None
    blank = [str(number) for number, page in enumerate(pages, 1) if not page.strip()]
    if len(blank) == len(pages):
        raise InputError(f"Cannot read {file}. It has no text, like a scan. Run OCR on it first.")
    if blank:
        skip(f"{file} has no text on page {one_line(', '.join(blank))}. Run OCR on any scans.")
    return "\n".join(pages)


def split_passages(text: str, suffix: str) -> Iterator[str]:
    """Yield passages that start with their headings, whose syntax the file's `suffix` gives."""
    text = "\n".join(line.rstrip() for line in text.splitlines())
    if suffix == ".tex":
        text = re.sub(r"(?m)^[ \t]*%.*\n?", "", text).split("\\begin{document}", 1)[-1]
        text = text.replace("\\end{document}", "")
    for titles, body in _split_sections(text, _HEADING.get(suffix)):
        while len(titles) > 1 and _byte_size(" > ".join(titles)) > MAX_HEADINGS_BYTES:
            del titles[0]
        context = " > ".join(titles)
        pieces = [
            p.strip("\n").rstrip()
            for p in _split_text(body, max(SHORT_BYTES, MAX_PASSAGE_BYTES - _byte_size(context)))
        ]
        for piece in [piece for piece in pieces if piece] or [""]:
            if passage := f"{context}\n{piece}".strip("\n"):
                yield passage


def _split_sections(text: str, heading: re.Pattern[str] | None) -> Iterator[tuple[list[str], str]]:
    """Yield each section's headings and body. Skip an empty one that only holds subsections."""
    above: dict[int, str] = {}
    rules: list[str] = []
    start = 0
    for match in heading.finditer(text) if heading else ():
        if found := _level_and_title(match.groupdict(), rules):
            level, title = found
            body, start = text[start : match.start()], match.end()
            if body.strip() or level <= max(above, default=-1):
                yield list(above.values()), body
            above = {n: each for n, each in above.items() if n < level} | {level: title}
    yield list(above.values()), text[start:]


def _level_and_title(parts: dict[str, str], rules: list[str]) -> tuple[int, str] | None:
    if parts.get("hashes"):
        return len(parts["hashes"]), re.sub(r" #+$", "", parts["hashed"])
    if command := parts.get("command"):
        return command.count("sub") + (command != "chapter"), " ".join(parts["braced"].split())
    if not (rule := parts.get("rule")):
        return None  # a block of code
    if "over" not in parts:
        return 1 if rule == "=" else 2, parts["underlined"]
    if (style := rule * (2 if parts["over"] else 1)) not in rules:
        rules.append(style)  # reST ranks its styles in the order in which they appear
    return rules.index(style), parts["underlined"]


def _split_text(text: str, limit: int, depth: int = 0) -> Iterator[str]:
    piece, size = "", 0
    for part in re.split(_SEPARATORS[depth], text):
        own = _byte_size(part)
        if own > limit and depth + 1 < len(_SEPARATORS):
            yield piece
            *whole, piece = _split_text(part, limit, depth + 1)
            yield from whole
            size = _byte_size(piece)
        elif size + own > limit or (depth == 0 and size >= SHORT_BYTES):
            yield piece
            piece, size = part, own
        else:
            piece, size = piece + part, size + own
    yield piece


def _byte_size(text: str) -> int:
    return len(text.encode(errors="replace"))
