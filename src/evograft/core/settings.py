"""A method's settings: a dataclass whose fields say what they accept."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import field, fields
from typing import Any, TypeVar

from evograft.core.errors import InputError, check_number, unknown_name
from evograft.core.serialization import dumps

T = TypeVar("T")
MOST_TEXTS = 1_000


def whole(default: int | None, low: int = 1, high: int = 1_000_000) -> Any:
    return field(default=default, metadata={"span": (low, high, True)})


def real(default: float | None, low: float = 0, high: float = 1) -> Any:
    return field(default=default, metadata={"span": (low, high, False)})


def one_of(default: str, *others: str) -> Any:
    return field(default=default, metadata={"names": (default, *others)})


def text_list() -> Any:
    """A list, which may be typed as one text with commas."""
    return field(default=(), metadata={"texts": True})


def nested_settings() -> Any:
    """Another method's settings."""
    return field(default_factory=dict)


def model_setting() -> Any:
    """A model, or its spec. By default it is the reflector."""
    return field(default=None, metadata={"model": True})


def parse_settings(kind: type[T], given: Mapping[str, Any]) -> T:
    if not isinstance(given, Mapping):
        raise InputError(f'settings must be like {{"name": 3}}, not {given!r:.60}.')
    known = {each.name: each for each in fields(kind)}  # type: ignore[arg-type]
    given = dict(given)
    for name, value in given.items():
        if not known:
            raise InputError(f"This method takes no settings. Remove {', '.join(given)}.")
        if name not in known:
            raise unknown_name("setting", name, known)
        rule, default = known[name].metadata, known[name].default
        if "span" in rule and not (value is None and default is None):
            check_number(name, value, *rule["span"])
        if "names" in rule and value not in rule["names"]:
            raise unknown_name(name, value, rule["names"])
        if "texts" in rule:
            given[name] = _texts(name, value)
        if "model" in rule and not (isinstance(value, str | None) or hasattr(value, "chat")):
            raise InputError(f"{name} must be a model, or like openai:NAME, not {value!r:.60}.")
        if isinstance(default, bool) and not isinstance(value, bool):
            raise InputError(f"{name} must be true or false, not {value!r:.60}.")
        if isinstance(default, str) and not isinstance(value, str):
            raise InputError(f"{name} must be text, not {value!r:.60}.")
    return kind(**given)


def same_settings(chosen: Any, given: Mapping[str, Any]) -> bool:
    """Whether `given`, with the defaults, comes to `chosen`. Models are compared by name."""

    def values(settings: Any) -> Any:
        named = (getattr(settings, each.name) for each in fields(settings))
        return json.loads(dumps([getattr(value, "name", value) for value in named]))

    try:
        return bool(values(parse_settings(type(chosen), given)) == values(chosen))
    except (TypeError, ValueError):  # they are another method's, or hold what cannot be saved
        return False


def _texts(name: str, value: Any) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or len(items) > MOST_TEXTS:
        raise InputError(f"{name} must be a list of up to {MOST_TEXTS:,}, not {value!r:.60}.")
    return tuple(filter(None, (str(each).strip() for each in items)))
