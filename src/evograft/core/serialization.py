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
_Decoder = Callable[[Any], Any]
_COLLECTIONS: dict[Any, Any] = {
    **{kind: kind for kind in (list, set, frozenset, tuple, deque)},
    **dict.fromkeys((abc.Sequence, abc.Collection, abc.Iterable), tuple),
    abc.MutableSequence: list,
    abc.Set: frozenset,
    abc.MutableSet: set,
}
_MAPPINGS = dict, abc.Mapping, abc.MutableMapping, OrderedDict, Counter, defaultdict
_SCALARS = str, int, float, bool, types.NoneType


def _to_json_value(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            name: getattr(value, name)
            for name, field in value.__dataclass_fields__.items()
            if field.init and ("omit_if_empty" not in field.metadata or getattr(value, name))
        }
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


_encode = json.JSONEncoder(default=_to_json_value, allow_nan=False, separators=(",", ":")).encode


def dumps(value: Any) -> str:
    """Serialise dataclasses, mappings, sets, sequences and bytes as strict JSON.

    Fields with `init=False` are left out, and so are empty ones with `omit_if_empty` in their
    metadata. A key that JSON does not allow, such as a tuple, is written as its own JSON text.
    """
    try:
        return _encode(value)
    except TypeError:
        return _encode(_stringify_keys(value))


def _stringify_keys(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, list | tuple):
        return [*map(_stringify_keys, value)]
    if not isinstance(value, dict):
        return _stringify_keys(_to_json_value(value))
    return {
        k if isinstance(k, _SCALARS) else dumps(k): _stringify_keys(v) for k, v in value.items()
    }


def loads(kind: type[T], text: str) -> T:
    """Parse the output of `dumps` as a value of type `kind`."""
    return from_json_data(kind, json.loads(text))


def from_json_data(kind: type[T], data: Any) -> T:
    """Convert parsed JSON to the type `kind` that it was dumped from."""
    return cast(T, _make_decoder(cast(Any, kind))(data))


@cache
def _make_decoder(kind: Any) -> _Decoder:
    kind = _resolve_alias(kind)
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if kind is Artifact:
        return Artifact
    if kind is bytes:
        return base64.b64decode
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind
    if _has_fields(origin):
        return _make_record_decoder(origin, arguments)
    if origin in (Union, types.UnionType):
        return _make_union_decoder(arguments)
    if origin in _MAPPINGS:
        return _make_mapping_decoder(origin, *(*arguments, Any, Any)[:2])
    if origin is tuple and arguments and arguments[-1] is not ...:
        parts = [*map(_make_decoder, arguments)]
        return lambda data: tuple(part(each) for part, each in zip(parts, data, strict=True))
    if origin in _COLLECTIONS:
        container, item = _COLLECTIONS[origin], _make_decoder(arguments[0] if arguments else Any)
        return lambda data: container(map(item, data))
    return lambda data: data


def _resolve_alias(kind: Any) -> Any:
    """Return the type behind a `NewType` or a `type` statement."""
    inner = getattr(kind, "__supertype__", None) or getattr(kind, "__value__", None)
    return kind if inner is None else _resolve_alias(inner)


def _has_fields(kind: Any) -> bool:
    is_class = isinstance(kind, type)
    return is_class and (
        dataclasses.is_dataclass(kind) or hasattr(kind, "_fields") or is_typeddict(kind)
    )


def _make_record_decoder(kind: Any, arguments: tuple[Any, ...]) -> _Decoder:
    """Make the decoder of a dataclass, named tuple or `TypedDict`, even if generic or recursive."""
    given = dict(zip(getattr(kind, "__parameters__", ()), arguments, strict=False))

    def substitute(hint: Any) -> Any:
        free = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
        return (
            hint[tuple(given.get(each, each) for each in free)] if free else given.get(hint, hint)
        )

    @cache
    def parts() -> dict[str, _Decoder]:
        hints = dict.fromkeys(getattr(kind, "_fields", ()), Any) | get_type_hints(kind)
        return {name: _make_decoder(substitute(hint)) for name, hint in hints.items()}

    def decode(data: Any) -> Any:
        found = parts()
        items = zip(found, data, strict=True) if issubclass(kind, tuple) else data.items()
        return kind(**{name: found[name](value) for name, value in items})

    return decode


def _make_mapping_decoder(origin: Any, key_kind: Any, item_kind: Any) -> _Decoder:
    key, item = _make_key_decoder(_resolve_alias(key_kind)), _make_decoder(item_kind)

    def decode(data: Any) -> Any:
        found = {key(name): item(value) for name, value in data.items()}
        if origin is defaultdict:
            return defaultdict(get_origin(item_kind) or item_kind, found)
        return origin(found) if origin in (OrderedDict, Counter) else found

    return decode


def _make_key_decoder(kind: Any) -> _Decoder:
    """Make the decoder of a mapping's keys, all of which JSON stores as text."""
    if kind in (str, int, float):
        return cast(_Decoder, kind)
    decode = _make_decoder(kind)

    def key(text: str) -> Any:
        if kind is not Any and not isinstance(kind, TypeVar):
            with suppress(ValueError):
                if not isinstance(data := json.loads(text), str) and _matches_type(kind, data):
                    return decode(data)
                if isinstance(data, str) and not _matches_type(kind, text):
                    return decode(data)
        return decode(text)

    return key


def _make_union_decoder(members: tuple[Any, ...]) -> _Decoder:
    kinds = [each for each in members if each is not types.NoneType]
    first = _make_decoder(kinds[0])
    if len(kinds) == 1:
        return lambda data: None if data is None else first(data)

    def decode(data: Any) -> Any:
        if data is None:
            return None
        matching = (_make_decoder(each) for each in kinds if _matches_type(each, data))
        return next(matching, first)(data)

    return decode


def _matches_type(kind: Any, data: Any) -> bool:
    """Return whether `data` has the outer shape that a value of type `kind` is saved with."""
    kind = _resolve_alias(kind)
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, types.UnionType):
        return any(_matches_type(each, data) for each in arguments)
    if origin is Literal:
        return data in arguments
    if not isinstance(origin, type) or origin is Any:
        return True
    if issubclass(origin, Enum):
        return any(each.value == data for each in origin)
    if dataclasses.is_dataclass(origin):
        fields = {each.name: each for each in dataclasses.fields(origin) if each.init}
        required = {name for name, each in fields.items() if "omit_if_empty" not in each.metadata}
        return isinstance(data, dict) and required <= data.keys() <= fields.keys()
    if issubclass(origin, Mapping):
        return isinstance(data, dict)
    if origin is tuple and arguments and arguments[-1] is not ...:
        return isinstance(data, list) and len(data) == len(arguments)
    if origin in _COLLECTIONS or issubclass(origin, tuple):
        return isinstance(data, list)
    shapes: dict[type, Any] = {bytes: str, float: int | float}
    return isinstance(data, shapes.get(origin, origin))
