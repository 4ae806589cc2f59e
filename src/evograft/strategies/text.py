"""Strategies for prompts and playbooks, and the constraints on an edited text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar
from unicodedata import normalize

from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import InputError, Rejected, unknown_name
from evograft.core.templates import PLACEHOLDER
from evograft.core.text import append_lines, one_line

DEFAULT_GROWTH = 20_000  # characters that an artifact may gain unless `max_chars` says otherwise
MAX_CHARS = 1_000_000

_KEYED = re.compile(r"\s*(?:[-*]\s+)?([^:\n]{1,80}?)\s*:\s*(.*?)\s*", re.DOTALL)
NOTES = "notes"


def check_size(artifact: Artifact, max_chars: int) -> None:
    if artifact.size > max_chars:
        raise Rejected("too_long", f"{artifact.size:,} characters; the cap is {max_chars:,}")


class TextConstraints:
    """Rejects an artifact that loses a placeholder or protected text, or exceeds `max_chars`."""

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
        self._required = {
            (key, found.group()): "placeholder_lost"
            for key, text in start.items()
            for found in PLACEHOLDER.finditer(text)
            if placeholders
        }
        pieces = [protect] if isinstance(protect, str) else [*protect]
        self.settings = f"max_chars={max_chars}, protect={sorted(pieces)}"
        for piece in pieces:
            forms = (
                piece,
                normalize("NFC", piece),
                normalize("NFD", piece),
            )  # accents have two encodings
            places = [(key, form) for key, text in start.items() for form in forms if form in text]
            if not places:
                raise InputError(
                    f"The text to protect, {one_line(piece)!r}, is not in the start. "
                    "Copy it from there exactly."
                )
            self._required.update(dict.fromkeys(places, "protected_text"))

    def check(self, artifact: Artifact) -> None:
        check_size(artifact, self.max_chars)
        for (key, piece), reason in self._required.items():
            if piece not in artifact.get(key, ""):
                raise Rejected(reason, f"{one_line(piece)!r} has to stay")


class _TextStrategy:
    """The base class of strategies whose artifact is a set of named texts, with constraints."""

    def __init__(
        self, start: Mapping[str, str], protect: str | Iterable[str], max_chars: int | None
    ) -> None:
        self._start, self.max_chars = dict(start), max_chars
        self._constraints = TextConstraints(start, protect, max_chars)

    @property
    def identity(self) -> str:
        """The strategy's name and settings, which a resume must match."""
        return f"{type(self).__name__}({self._constraints.settings})"

    def initial(self) -> Mapping[str, str]:
        return dict(self._start)

    def check(self, artifact: Artifact) -> None:
        if unknown := [key for key in artifact if key not in self._start]:
            raise Rejected("unknown_key", str(unknown_name("part", unknown[0], self._start)))
        if len(artifact) < len(self._start):
            raise Rejected("missing_key", "a part can be emptied but not deleted")
        self._constraints.check(artifact)


class _SingleTextStrategy(_TextStrategy):
    """The base class of strategies whose artifact is one text, under `key`."""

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
    """Evolves one text, as in `SingleSlot("Be brief.")`. `propose` returns the whole new text.

    Args:
        initial_value: The text to start from. Its `{placeholders}` survive every edit.
        protect: Passages of that text that no edit may change.
        max_chars: The limit on its size. By default it may grow by 20,000 characters.
    """

    key = "prompt"

    def to_diff(self, artifact: Artifact, reply: Any) -> Diff:
        return Diff({self.key: _require_text(reply)})


class AppendRules(_SingleTextStrategy):
    """Evolves a list of lessons under a start text. `propose` returns one new lesson.

    It takes the same arguments as `SingleSlot`, as in `AppendRules("Label the ticket.")`.
    """

    key = "rules"

    def to_diff(self, artifact: Artifact, reply: Any) -> Diff:
        return Diff({self.key: append_lines(artifact[self.key], _require_text(reply).strip())})


class KeyedRules(_TextStrategy):
    """Evolves one rule for each topic, as in `KeyedRules({"tone": "Be brief."})`.

    The rules are rendered as `topic: rule` lines. `propose` returns `"topic: rule"` or a mapping of
    topics to rules, and an empty rule deletes its topic. Lessons with no topic go under `notes`,
    which is rendered last and without its name. `protect` and `max_chars` are as in `SingleSlot`.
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
        self._constraints.check(artifact)

    def render(self, artifact: Artifact) -> str:
        rules = [f"{key}: {rule}" for key, rule in artifact.items() if rule and key != NOTES]
        return "\n".join(filter(None, [*rules, artifact.get(NOTES)]))

    def to_diff(self, artifact: Artifact, reply: Any) -> Diff:
        if isinstance(reply, str) and not _KEYED.fullmatch(reply):
            return Diff({NOTES: append_lines(artifact.get(NOTES, ""), reply.strip())})
        existing = {key.casefold(): key for key in artifact}
        rules = _parse_keyed(reply).items()
        return Diff({existing.get(key.casefold(), key): rule or None for key, rule in rules})


class Components(_TextStrategy):
    """Evolves several named prompts, as in `Components({"plan": "List.", "act": "Do."})`.

    `run` and `propose` receive a mapping of name to text. `propose` returns a mapping of the names
    that it changes, or `"name: new text"`. `protect` and `max_chars` are as in `SingleSlot`.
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
        return Diff(_parse_keyed(reply))


def _require_text(reply: Any) -> str:
    if not isinstance(reply, str):
        raise Rejected("unreadable", f"a text was due, not a {type(reply).__name__}")
    return reply


def _parse_keyed(reply: Any) -> dict[str, str]:
    if isinstance(reply, Mapping):
        return {key: _require_text("" if text is None else text) for key, text in reply.items()}
    if found := _KEYED.fullmatch(_require_text(reply)):
        return {found[1]: found[2]}
    raise Rejected("unreadable", f"`name: text` was due, not {one_line(reply)!r}")
