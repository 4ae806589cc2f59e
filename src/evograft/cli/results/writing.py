"""Changes the user's files: all of them, or none."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from evograft.core.errors import EvograftError
from evograft.dataloader.rewriting import rewritten
from evograft.dataloader.source import mode_for


def contents_for(file: Path, text: str) -> bytes:
    """Return the bytes that make `file` read as `text`, with every other byte as it is now."""
    try:
        return rewritten(file.read_bytes() if file.exists() else b"", text)
    except UnicodeEncodeError as error:
        raise EvograftError(
            f"The result has the character {error.object[error.start]!r}, which the encoding of "
            f"{file} lacks, so nothing was written. Save the file as UTF-8, and apply again."
        ) from None


def write_all(texts: Mapping[Path, str | None]) -> None:
    """Write each text, or delete the file for None. After an error, the files are as they were.

    A file is written in place, since a replacement would lose its owner, its hard links and its
    access list. Until all are written, a copy of each lies beside it, in case of a crash.
    """
    contents = {file: contents_for(file, text) for file, text in texts.items() if text is not None}
    copies: list[Path] = []
    with ExitStack() as undo:
        for file, text in texts.items():
            if text is None:
                copies.append(copy := _name_for_copy(file, undo))
                file.replace(copy)
                undo.callback(copy.replace, file)
            elif file.exists():
                copies.append(copy := _name_for_copy(file, undo))
                _overwrite(copy, old := file.read_bytes())
                file.open("r+b").close()  # if that is refused, there is nothing to undo
                undo.push(partial(_restore, file, old, copy))
                _overwrite(file, contents[file])
            else:
                _create(file, contents[file], mode_for(text), undo)
        undo.pop_all()
    for copy in copies:
        copy.unlink()


def _name_for_copy(file: Path, undo: ExitStack) -> Path:
    descriptor, name = tempfile.mkstemp(".orig", f".{file.name[:50]}.", file.parent)
    os.close(descriptor)
    undo.callback(Path(name).unlink, missing_ok=True)
    return Path(name)


def _overwrite(file: Path, data: bytes) -> None:
    with file.open("r+b") as stream:  # not truncated first, so the old bytes still fit a full disk
        stream.write(data)
        stream.truncate()
        os.fsync(stream.fileno())


def _restore(file: Path, old: bytes, copy: Path, *_: object) -> None:
    try:
        _overwrite(file, old)
    except OSError as error:
        kept = copy.rename(copy.with_suffix(".kept"))
        raise EvograftError(
            f"{file} could not be written: {error.strerror}. What it held is in {kept}."
        ) from error


def _create(file: Path, data: bytes, mode: int, undo: ExitStack) -> None:
    for folder in reversed([each for each in file.parents if not each.exists()]):
        folder.mkdir()
        undo.callback(folder.rmdir)
    real = file.resolve()  # a link may lead to a file that does not exist yet
    real.touch(mode, exist_ok=False)
    undo.callback(real.unlink)
    _overwrite(real, data)
