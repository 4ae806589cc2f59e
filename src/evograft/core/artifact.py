"""The artifact, which is what evolves, and a change to it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

METHOD_KEY = "evograft.method"
"""The artifact key that names the method, and its settings, if the result is more than a prompt."""
ADAPTER_KEY = "evograft.adapter"
"""The artifact key that holds a trained adapter's name, which is the hash of its weights."""
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
"""The files of an adapter, as `peft` names them."""
INSTRUCTIONS_FILE = "AGENTS.md"
"""The file that holds the instructions in an agent's harness folder."""
ORIGINAL = "evograft.original"
"""The key that holds a repository's digest, in a version that has only its changed files.

Each of those that the start has also has its text there, under `evograft.original/NAME`.
"""


def align(*versions: Mapping[str, str]) -> list[Mapping[str, str]]:
    """Return versions of a repository as plain texts, each with the files that any has changed.

    Other artifacts hold all their texts, and are returned as they are.
    """
    if not any(ORIGINAL in each for each in versions):
        return [*versions]
    prefix = f"{ORIGINAL}/"
    old = {
        k.removeprefix(prefix): t for v in versions for k, t in v.items() if k.startswith(prefix)
    }
    return [
        {name: text for name, text in old.items() if prefix + name not in version}
        | {name: text for name, text in version.items() if not name.startswith(ORIGINAL)}
        for version in versions
    ]


def digest(value: Any) -> str:
    """Return a 16-character hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class Artifact(Mapping[str, str]):
    """One version of what evolves: an immutable mapping of key to text, sorted by key.

    >>> Artifact({"plan": "List.", "act": "Do."}).apply(Diff({"plan": None}))
    Artifact({'act': 'Do.'})
    """

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = dict(sorted(texts.items()))

    @cached_property
    def id(self) -> str:
        """The hash of the content, so equal artifacts have equal ids."""
        return digest(self._texts)

    @property
    def is_blank(self) -> bool:
        return not any(text.strip() for text in self.values())

    @property
    def size(self) -> int:
        """The number of characters in all texts."""
        return sum(map(len, self._texts.values()))

    @property
    def harness(self) -> Artifact:
        """This artifact without its trained adapter."""
        return self.apply(Diff({ADAPTER_KEY: None})) if ADAPTER_KEY in self else self

    def apply(self, diff: Diff) -> Artifact:
        """Return a new artifact with the changes in `diff`."""
        texts = {**self._texts, **diff.changes}
        return Artifact({key: text for key, text in texts.items() if text is not None})

    def __getitem__(self, key: str) -> str:
        return self._texts[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"Artifact({self._texts!r})"


@dataclass(frozen=True)
class Diff:
    """A change to an artifact. A strategy gives `changes`, and the engine fills in the rest.

    Args:
        changes: The new text of each changed key, or None to delete the key.
        reason: Why the change was proposed.
        base: The id of the artifact that it was written against.
        tasks: The indices of the tasks that it was written for.
        author: The operator that wrote it.
    """

    changes: Mapping[str, str | None]
    reason: str = ""
    base: str = ""
    tasks: tuple[int, ...] = ()
    author: str = ""
