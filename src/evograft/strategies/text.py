"""Strategies for prompts and playbooks, and the constraints on an edited text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar
from unicodedata import normalize

from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import InputError, Rejected, unknown_name
from evograft.core.prompts import PLACEHOLDER
from evograft.core.text import append_lines, one_line

DEFAULT_GROWTH = 20_000  # characters that an artifact may gain unless `max_chars` says otherwise
MAX_CHARS = 1_000_000

_KEYED = re.compile(r"\s*(?:[-*]\s+)?([^:\n]{1,80}?)\s*:\s*(.*?)\s*", re.DOTALL)
NOTES = "notes"


class TextConstraints:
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


class _TextStrategy:
    """Template placeholders and the texts in `protect` survive every edit.

    `max_chars` caps the artifact's size. By default it may grow by 20,000 characters.
    """

    def __init__(
        self, start: Mapping[str, str], protect: str | Iterable[str], max_chars: int | None
    ) -> None:
        self._start, self.max_chars = dict(start), max_chars
        self._frozen = TextConstraints(start, protect, max_chars)

    @property
    def identity(self) -> str:
        """What a resume may not change."""
        return f"{type(self).__name__}({self._frozen.settings})"

    def initial(self) -> Mapping[str, str]:
        return dict(self._start)

    def check(self, artifact: Artifact) -> None:
        if strangers := [key for key in artifact if key not in self._start]:
            raise Rejected("unknown_key", str(unknown_name("part", strangers[0], self._start)))
        if len(artifact) < len(self._start):
            raise Rejected("missing_key", "a part can be emptied but not deleted")
        self._frozen.check(artifact)


class _SingleTextStrategy(_TextStrategy):
    key: ClassVar[str]

    def __init__(
        self,
        initial_value: str = "",
        *,
        protect: str | Iterable[str] = (),
        max_chars: int | None = None,
    ) -> None:
        super().__init__({self.key: initial_value}, protect, max_chars)

    def render(self, artifact: Artifact) -> str:
        return artifact[self.key]


class SingleSlot(_SingleTextStrategy):
    """One text. `propose` returns the whole new text."""

    key = "prompt"

    def to_diff(self, artifact: Artifact, reply: Any) -> Diff:
        return Diff({self.key: _text(reply)})


class AppendRules(_SingleTextStrategy):
    """A growing list of lessons under a start text. `propose` returns one new lesson."""

    key = "rules"

    def to_diff(self, artifact: Artifact, reply: Any) -> Diff:
        return Diff({self.key: append_lines(artifact[self.key], _text(reply).strip())})


class KeyedRules(_TextStrategy):
    """One rule for each topic, rendered as `topic: rule` lines.

    `propose` returns `"topic: rule"` or a mapping of topics to rules. An empty rule deletes its
    topic. Text under `notes`, where lessons with no topic go, is rendered last and bare.
    """

    def __init__(
        self,
        initial_value: Mapping[str, str] | None = None,
        *,
        protect: str | Iterable[str] = (),
        max_chars: int | None = None,
    ) -> None:
        rules = dict(initial_value or {})
        notes = rules.pop(NOTES, "")
        super().__init__({**rules, NOTES: notes}, protect, max_chars)

    def check(self, artifact: Artifact) -> None:
        self._frozen.check(artifact)

    def render(self, artifact: Artifact) -> str:
        rules = [f"{key}: {rule}" for key, rule in artifact.items() if rule and key != NOTES]
        return "\n".join(filter(None, [*rules, artifact.get(NOTES)]))

    def to_diff(self, artifact: Artifact, reply: Any) -> Diff:
        if isinstance(reply, str) and not _KEYED.fullmatch(reply):
            return Diff({NOTES: append_lines(artifact.get(NOTES, ""), reply.strip())})
        spelling = {key.casefold(): key for key in artifact}
        rules = _keyed(reply).items()
        return Diff({spelling.get(key.casefold(), key): rule or None for key, rule in rules})


class Components(_TextStrategy):
    """Several named prompts. `run` and `propose` receive a mapping of name to text.

    `propose` returns a mapping of the names that it changes, or `"name: new text"`.
    """

    def __init__(
        self,
        initial_value: Mapping[str, str],
        *,
        protect: str | Iterable[str] = (),
        max_chars: int | None = None,
    ) -> None:
        if not isinstance(initial_value, Mapping) or not initial_value:
            raise InputError(
                'Components needs named texts, such as {"plan": "...", "answer": "..."}.'
            )
        super().__init__(initial_value, protect, max_chars)

    def render(self, artifact: Artifact) -> dict[str, str]:
        return {name: artifact[name] for name in self._start}

    def to_diff(self, artifact: Artifact, reply: Any) -> Diff:
        return Diff(_keyed(reply))


def _text(reply: Any) -> str:
    if not isinstance(reply, str):
        raise Rejected("unreadable", f"a text was due, not a {type(reply).__name__}")
    return reply


def _keyed(reply: Any) -> dict[str, str]:
    if isinstance(reply, Mapping):
        return {key: _text("" if text is None else text) for key, text in reply.items()}
    if found := _KEYED.fullmatch(_text(reply)):
        return {found[1]: found[2]}
    raise Rejected("unreadable", f"`name: text` was due, not {one_line(reply)!r}")
