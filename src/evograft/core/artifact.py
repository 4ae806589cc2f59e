"""The thing that evolves, and a change to it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

METHOD_KEY = "evograft.method"
"""The key, in a result that is more than a prompt, of the method that uses it and its settings."""
ADAPTER_KEY = "evograft.adapter"
"""The key of a trained adapter's name, which is the hash of its weights."""
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
"""The files of an adapter, as `peft` names them."""
INSTRUCTIONS_FILE = "AGENTS.md"
"""The file of an agent's instructions, in the folder that equips it."""


def digest(value: Any) -> str:
    """A short name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class Artifact(Mapping[str, str]):
    """An immutable map of key to text, in key order, named by its content."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = dict(sorted(texts.items()))

    @cached_property
    def id(self) -> str:
        return digest(self._texts)

    @property
    def size(self) -> int:
        return sum(map(len, self._texts.values()))

    @property
    def harness(self) -> Artifact:
        """All but the weights."""
        return self.apply(Diff({ADAPTER_KEY: None})) if ADAPTER_KEY in self else self

    def apply(self, diff: Diff) -> Artifact:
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
    """The new text of each changed key, or None to delete it.

    The other fields are its evidence, which the engine fills in: the id of the version that it
    was written against, the tasks that it was written for, and the operator that wrote it.
    """

    changes: Mapping[str, str | None]
    reason: str = ""
    base: str = ""
    tasks: tuple[int, ...] = ()
    author: str = ""
