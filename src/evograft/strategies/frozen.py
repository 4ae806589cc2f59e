"""What no edit may do to a text: lose a placeholder, touch protected text or outgrow the cap."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from unicodedata import normalize

from evograft.core.artifact import Artifact
from evograft.core.errors import InputError, Rejected
from evograft.core.text import PLACEHOLDER, one_line

DEFAULT_GROWTH = 20_000  # characters that an artifact may gain unless `max_chars` says otherwise
MAX_CHARS = 1_000_000


class Frozen:
    def __init__(
        self,
        start: Mapping[str, str],
        protect: str | Iterable[str],
        max_chars: int | None,
        placeholders: bool = True,
    ) -> None:
        for key, text in start.items():
            if not isinstance(key, str) or not key or not isinstance(text, str):
                raise InputError(f"The start must map names to texts, but {key!r} is {text!r:.60}.")
        size = Artifact(start).size
        self.max_chars = min(size + DEFAULT_GROWTH, MAX_CHARS) if max_chars is None else max_chars
        if max(size, self.max_chars) > MAX_CHARS:
            raise InputError(
                f"An artifact is limited to {MAX_CHARS:,} characters. Use a smaller one."
            )
        if size > self.max_chars:
            raise InputError(
                f"The start has {size:,} characters, more than max_chars={self.max_chars:,}. "
                "Shorten it or raise max_chars."
            )
        self._kept = {
            (key, found.group()): "placeholder_lost"
            for key, text in start.items()
            for found in PLACEHOLDER.finditer(text)
            if placeholders
        }
        pieces = [protect] if isinstance(protect, str) else [*protect]
        self.settings = f"max_chars={max_chars}, protect={sorted(pieces)}"
        for piece in pieces:
            forms = piece, normalize("NFC", piece), normalize("NFD", piece)  # accents vary
            places = [(key, form) for key, text in start.items() for form in forms if form in text]
            if not places:
                raise InputError(
                    f"The text to protect, {one_line(piece)!r}, is not in the start. "
                    "Copy it from there exactly."
                )
            self._kept.update(dict.fromkeys(places, "protected_text"))

    def check(self, artifact: Artifact) -> None:
        if artifact.size > self.max_chars:
            raise Rejected(
                "too_long", f"{artifact.size:,} characters; the cap is {self.max_chars:,}"
            )
        for (key, piece), reason in self._kept.items():
            if piece not in artifact.get(key, ""):
                raise Rejected(reason, f"{one_line(piece)!r} has to stay")
