"""A function as a model sees it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evograft.core.text import as_text, one_line

BRIEF_CHARS = 600


@dataclass(frozen=True)
class Tool:
    """`parameters` is a JSON schema. `use` takes the arguments as one mapping."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    use: Callable[[Mapping[str, Any]], Any]

    @property
    def spec(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    def named(self, values: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments that were given by position take their names."""
        names = [*self.parameters.get("properties", ())]
        if len(values) > len(names):
            raise ValueError(f"Too many arguments for {self}")
        return {**dict(zip(names, values, strict=False)), **named}

    def __str__(self) -> str:
        needed = self.parameters.get("required", ())
        parts = [
            f"{name}: {_kind(schema)}{'' if name in needed else ' (optional)'}"
            for name, schema in self.parameters.get("properties", {}).items()
        ]
        return f"{self.name}({', '.join(parts)}): {one_line(self.description, BRIEF_CHARS)}"


def _kind(schema: Any) -> str:
    if not isinstance(schema, Mapping):
        return "any"
    if "enum" in schema:
        return " | ".join(map(json.dumps, schema["enum"]))
    return " | ".join(map(_kind, schema.get("anyOf", ()))) or str(schema.get("type", "any"))


def result_text(value: Any) -> str:
    return "Done." if value is None else as_text(value)
