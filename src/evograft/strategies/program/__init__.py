"""The strategy for source code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import InputError, Rejected, check_number
from evograft.core.paths import check_new_file, matches
from evograft.core.reasoning import split_reasoning
from evograft.core.text import listed, one_line
from evograft.strategies.frozen import DEFAULT_GROWTH, MAX_CHARS
from evograft.strategies.program.blocks import frozen_lines, is_marked, keep_frozen
from evograft.strategies.program.replies import edited, preamble


class Program:
    """One file's text, or a map of a folder's file names to their texts.

    `name` is what a single file is called. If any file has evolve-block markers, only the blocks
    may change, unless `enforce_blocks` is false. Otherwise a folder may gain files, except where
    a pattern in `frozen` matches.
    """

    def __init__(
        self,
        source: str | Mapping[str, str],
        *,
        name: str = "program.py",
        frozen: Iterable[str] = (),
        enforce_blocks: bool = True,
        max_chars: int | None = None,
    ) -> None:
        self.is_folder = not isinstance(source, str)
        self._start = Artifact({name: source} if isinstance(source, str) else source)
        self._patterns = listed(frozen)
        for file in self._start:
            if (path := PurePosixPath(file)).is_absolute() or ".." in path.parts or not path.name:
                raise InputError(f"{file!r} must be a file's name within the program's folder.")
        size = self._start.size
        self.max_chars = (
            min(2 * size + DEFAULT_GROWTH, MAX_CHARS) if max_chars is None else max_chars
        )
        check_number("max_chars", self.max_chars, 1, MAX_CHARS, whole=True)
        if size > MAX_CHARS:
            raise InputError(
                f"The program has {size:,} characters, past the limit of {MAX_CHARS:,}. "
                "Freeze the files that need not change."
            )
        if size > self.max_chars:
            raise InputError(
                f"The start has {size:,} characters, more than the cap of {self.max_chars:,}, so "
                "every child would be rejected. Raise max_chars, or max_code_length in a config."
            )
        self.enforced = enforce_blocks and any(map(is_marked, self._start.values()))
        self._frozen = {file: self._outside(file) for file in self._start if self.enforced}
        self.identity = f"Program(enforce_blocks={self.enforced}, frozen={self._patterns})"

    def _outside(self, file: str) -> list[str]:
        try:
            return frozen_lines(self._start[file])
        except Rejected as fault:
            raise InputError(f"In {file}, {fault.detail}. Markers come in pairs.") from None

    def initial(self) -> Mapping[str, str]:
        return self._start

    def render(self, artifact: Artifact) -> Any:
        return dict(artifact) if self.is_folder else next(iter(artifact.values()))

    def to_diff(self, artifact: Artifact, reply: Any) -> Diff:
        text = split_reasoning(str(reply))[0]
        if len(text) > 2 * MAX_CHARS:
            raise Rejected("too_long", f"the reply is over {2 * MAX_CHARS:,} characters")
        texts = edited(artifact, text, folder=self.is_folder)
        changes = {name: new for name, new in texts.items() if new != artifact.get(name)}
        return Diff(changes, one_line(preamble(text), 200))

    def check(self, artifact: Artifact) -> None:
        if artifact.size > self.max_chars:
            raise Rejected(
                "too_long", f"{artifact.size:,} characters; the cap is {self.max_chars:,}"
            )
        for file, text in artifact.items():
            if text == self._start.get(file):
                continue
            if file not in self._start:
                self._check_new(file, artifact)
            if matches(file, self._patterns):
                raise Rejected("frozen_text", f"{file} is frozen")
            if self.enforced:
                keep_frozen(file, self._frozen[file], text)

    def _check_new(self, file: str, artifact: Artifact) -> None:
        if self.enforced or not self.is_folder:
            raise Rejected("frozen_text", f"no file may be added, and there is no {file!r}")
        check_new_file(file, artifact)
