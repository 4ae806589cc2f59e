"""Converts dataclasses to JSON and back, so that a run folder holds no pickle."""

from __future__ import annotations

import base64
import dataclasses
import json
import types
from collections import Counter, OrderedDict, abc, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache
from typing import (
    Any,
    Literal,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from evograft.core.artifact import Artifact

T = TypeVar("T")
_Build = Callable[[Any], Any]
_COLLECTIONS: dict[Any, Any] = {
    **{kind: kind for kind in (list, set, frozenset, tuple, deque)},
    **dict.fromkeys((abc.Sequence, abc.Collection, abc.Iterable), tuple),
    abc.MutableSequence: list,
    abc.Set: frozenset,
    abc.MutableSet: set,
}
_MAPPINGS = dict, abc.Mapping, abc.MutableMapping, OrderedDict, Counter, defaultdict
_SCALARS = str, int, float, bool, types.NoneType


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = value.__dataclass_fields__.items()
        return {name: getattr(value, name) for name, field in fields if field.init}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        with suppress(TypeError):
            return sorted(value)
        return sorted(value, key=dumps)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, Enum):
        return value.value
    raise TypeError(f"a {type(value).__name__} cannot be saved as JSON")


_encode = json.JSONEncoder(default=_plain, allow_nan=False, separators=(",", ":")).encode


def dumps(value: Any) -> str:
    """Strict JSON for dataclasses, mappings, sets, sequences and bytes, less `init=False` fields.

    A key that JSON does not take, such as a tuple, is written as its own JSON text.
    """
    try:
        return _encode(value)
    except TypeError:
        return _encode(_with_text_keys(value))


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, list | tuple):
        return [*map(_with_text_keys, value)]
    if not isinstance(value, dict):
        return _with_text_keys(_plain(value))
    return {
        k if isinstance(k, _SCALARS) else dumps(k): _with_text_keys(v) for k, v in value.items()
    }


def loads(kind: type[T], text: str) -> T:
    return from_json_data(kind, json.loads(text))


def from_json_data(kind: type[T], data: Any) -> T:
    """Parsed JSON as the type that it was dumped from."""
    return cast(T, _builder(cast(Any, kind))(data))


@cache
def _builder(kind: Any) -> _Build:
    kind = _resolved(kind)
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if kind is Artifact:
        return Artifact
    if kind is bytes:
        return base64.b64decode
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind
    if _has_fields(origin):
        return _record_builder(origin, arguments)
    if origin in (Union, types.UnionType):
        return _union_builder(arguments)
    if origin in _MAPPINGS:
        return _mapping_builder(origin, *(*arguments, Any, Any)[:2])
    if origin is tuple and arguments and arguments[-1] is not ...:
        parts = [*map(_builder, arguments)]
        return lambda data: tuple(part(each) for part, each in zip(parts, data, strict=True))
    if origin in _COLLECTIONS:
        container, item = _COLLECTIONS[origin], _builder(arguments[0] if arguments else Any)
        return lambda data: container(map(item, data))
    return lambda data: data


def _resolved(kind: Any) -> Any:
    """What a `NewType` or a `type` statement stands for."""
    inner = getattr(kind, "__supertype__", None) or getattr(kind, "__value__", None)
    return kind if inner is None else _resolved(inner)


def _has_fields(kind: Any) -> bool:
    is_class = isinstance(kind, type)
    return is_class and (
        dataclasses.is_dataclass(kind) or hasattr(kind, "_fields") or is_typeddict(kind)
    )


def _record_builder(kind: Any, arguments: tuple[Any, ...]) -> _Build:
    """For a dataclass, a named tuple or a `TypedDict`, which may be generic or recursive."""
    given = dict(zip(getattr(kind, "__parameters__", ()), arguments, strict=False))

    def filled(hint: Any) -> Any:
        free = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
        return (
            hint[tuple(given.get(each, each) for each in free)] if free else given.get(hint, hint)
        )

    @cache
    def parts() -> dict[str, _Build]:
        hints = dict.fromkeys(getattr(kind, "_fields", ()), Any) | get_type_hints(kind)
        return {name: _builder(filled(hint)) for name, hint in hints.items()}

    def build(data: Any) -> Any:
        found = parts()
        items = zip(found, data, strict=True) if issubclass(kind, tuple) else data.items()
        return kind(**{name: found[name](value) for name, value in items})

    return build


def _mapping_builder(origin: Any, key_kind: Any, item_kind: Any) -> _Build:
    key, item = _key_builder(_resolved(key_kind)), _builder(item_kind)

    def build(data: Any) -> Any:
        found = {key(name): item(value) for name, value in data.items()}
        if origin is defaultdict:
            return defaultdict(get_origin(item_kind) or item_kind, found)
        return origin(found) if origin in (OrderedDict, Counter) else found

    return build


def _key_builder(kind: Any) -> _Build:
    """JSON has made text of every key."""
    if kind in (str, int, float):
        return cast(_Build, kind)
    build = _builder(kind)

    def key(text: str) -> Any:
        if kind is not Any and not isinstance(kind, TypeVar):
            with suppress(ValueError):
                if not isinstance(data := json.loads(text), str) and _fits(kind, data):
                    return build(data)
                if isinstance(data, str) and not _fits(kind, text):
                    return build(data)
        return build(text)

    return key


def _union_builder(members: tuple[Any, ...]) -> _Build:
    kinds = [each for each in members if each is not types.NoneType]
    first = _builder(kinds[0])
    if len(kinds) == 1:
        return lambda data: None if data is None else first(data)

    def build(data: Any) -> Any:
        if data is None:
            return None
        return next((_builder(each) for each in kinds if _fits(each, data)), first)(data)

    return build


def _fits(kind: Any, data: Any) -> bool:
    """Whether a value of this kind could have been saved as `data`, going by its outer shape."""
    kind = _resolved(kind)
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, types.UnionType):
        return any(_fits(each, data) for each in arguments)
    if origin is Literal:
        return data in arguments
    if not isinstance(origin, type) or origin is Any:
        return True
    if issubclass(origin, Enum):
        return any(each.value == data for each in origin)
    if dataclasses.is_dataclass(origin):
        names = {each.name for each in dataclasses.fields(origin) if each.init}
        return isinstance(data, dict) and data.keys() == names
    if issubclass(origin, Mapping):
        return isinstance(data, dict)
    if origin is tuple and arguments and arguments[-1] is not ...:
        return isinstance(data, list) and len(data) == len(arguments)
    if origin in _COLLECTIONS or issubclass(origin, tuple):
        return isinstance(data, list)
    shapes: dict[type, Any] = {bytes: str, float: int | float}
    return isinstance(data, shapes.get(origin, origin))
