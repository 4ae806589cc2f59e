"""Dataclasses to JSON and back. A run folder holds no pickle."""

from __future__ import annotations

import base64
import dataclasses
import json
import types
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from evograft.core.artifact import Artifact

T = TypeVar("T")


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = value.__dataclass_fields__.items()
        return {name: getattr(value, name) for name, field in fields if field.init}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    raise TypeError(f"a {type(value).__name__} cannot be saved as JSON")


dumps = json.JSONEncoder(default=_plain, allow_nan=False, separators=(",", ":")).encode
"""Strict JSON for dataclasses, mappings, sets, sequences and bytes, less `init=False` fields."""


def loads(kind: type[T], text: str) -> T:
    return rebuild(kind, json.loads(text))


def rebuild(kind: type[T], data: Any) -> T:
    """Parsed JSON as the type that it was dumped from."""
    return cast(T, _builder(cast(Any, kind))(data))


@cache
def _builder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Artifact:
        return Artifact
    if kind is bytes:
        return base64.b64decode
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        parts = {name: _builder(hint) for name, hint in get_type_hints(kind).items()}
        return lambda data: kind(**{name: parts[name](value) for name, value in data.items()})
    if origin in (Union, types.UnionType):
        present = _builder(arguments[0])  # a saved union is `X | None`, or of plain values
        return lambda data: None if data is None else present(data)
    if origin in (dict, Mapping):
        key, item = arguments[0], _builder(arguments[1])
        return lambda data: {key(name): item(value) for name, value in data.items()}
    if origin in (list, set, frozenset, tuple, Sequence):
        container, item = tuple if origin is Sequence else origin, _builder(arguments[0])
        return lambda data: container(map(item, data))
    return lambda data: data
