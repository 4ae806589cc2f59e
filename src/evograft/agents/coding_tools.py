"""The tools with which evograft's own agent works in a folder: shell, search, read and edit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from evograft.core.encoding import decode_text
from evograft.core.errors import InputError
from evograft.core.text import truncate
from evograft.dataloader.source import choose_file_mode, rewrite_bytes
from evograft.sandbox.pool import SandboxProcess

OUTPUT_CHARS = 12_000  # of one result, since every later request repeats it
READ_LINES = 300
MAX_FILE_BYTES = 20_000_000


class CodingTools:
    """Works in `folder`, which lies in the scratch of `process`, and may also read `readable`.

    Commands run in the sandbox. Files are opened from outside it, between commands, when no process
    is left that could swap one for a link.
    """

    def __init__(
        self, process: SandboxProcess, folder: Path, readable: Path, environment: Mapping[str, str]
    ) -> None:
        self._process, self._folder, self._readable = process, folder, readable
        self._inside = process.inside / folder.relative_to(process.scratch)
        self._environment = environment

    @property
    def functions(self) -> list[Callable[..., str]]:
        return [self.shell, self.search, self.read, self.edit]

    # The model is shown the docstrings below.

    def shell(self, command: str) -> str:
        """Run a command in a new shell in the working folder. Past 12,000 characters, the middle
        of its output is cut."""
        return self._run(["sh", "-c", f"exec 2>&1; {command}"]) or "It printed nothing."

    def search(self, pattern: str, path: str = ".") -> str:
        """List the lines that match an extended regular expression, in a file or a folder."""
        found = self._run(["grep", "-rnIE", "-e", pattern, "--", path], passes=(0, 1))
        return found or "No line matches."

    def read(self, path: str, first_line: int = 1, last_line: int | None = None) -> str:
        """Show a file with line numbers, or up to 300 of its lines."""
        lines = self._read_text(self._locate(path, self._readable)).split("\n")
        first = max(1, first_line)
        last = min(len(lines), last_line or len(lines), first + READ_LINES - 1)
        shown = "\n".join(f"{number}\t{lines[number - 1]}" for number in range(first, last + 1))
        more = f"\nIt has {len(lines):,} lines." * (last < len(lines))
        return truncate(shown, 2 * OUTPUT_CHARS) + more

    def edit(self, path: str, old: str, new: str) -> str:
        """Replace `old`, which must occur once in a file, with `new`. If `old` is empty, write
        `new` as the whole file."""
        file = self._locate(path)
        text = self._read_text(file) if old or file.exists() else None
        if old and text is not None and (count := text.count(old)) != 1:
            raise ValueError(f"That text occurs {count} times in {path}. Nothing was changed.")
        edited = text.replace(old, new) if old and text else new
        try:
            if text is None:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.touch(choose_file_mode(new))
            file.write_bytes(rewrite_bytes(file.read_bytes(), edited))
        except (OSError, UnicodeError) as error:
            raise ValueError(f"{path} cannot be written: {type(error).__name__}.") from None
        return f"Wrote {path}."

    def _run(self, words: Sequence[str], passes: Sequence[int] = (0,)) -> str:
        result = self._process.run(words, folder=self._inside, environment=self._environment)
        is_fine = any(result.why in ("", f"It exited with status {each}.") for each in passes)
        printed = truncate(f"{result.stdout}{result.stderr}".strip(), OUTPUT_CHARS)
        return printed if is_fine else f"{printed}\n{result.why}".strip()

    def _locate(self, path: str, *also: Path) -> Path:
        named = self._inside / path
        if named.is_relative_to(self._process.inside):
            named = self._process.scratch / named.relative_to(self._process.inside)
        if not any(map(named.resolve().is_relative_to, (self._folder, *also))):
            raise ValueError(f"{path} is outside the working folder.")
        return named.resolve()

    def _read_text(self, file: Path) -> str:
        if not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"{file.name} is not a file, or has over {MAX_FILE_BYTES:,} bytes.")
        try:
            return decode_text(file.read_bytes())
        except InputError as error:
            raise ValueError(str(error)) from None
