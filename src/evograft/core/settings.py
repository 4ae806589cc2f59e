"""Declares and validates a method's settings, which are the fields of a dataclass."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import field, fields
from typing import Any, TypeVar

from evograft.core.errors import InputError, check_number, unknown_name
from evograft.core.serialization import dumps

T = TypeVar("T")
MAX_LIST_ITEMS = 1_000


def whole(default: int | None, low: int = 1, high: int = 1_000_000) -> Any:
    """Declare an integer setting from `low` to `high`, as in `rounds: int = whole(4, high=20)`."""
    return field(default=default, metadata={"span": (low, high, True)})


def real(default: float | None, low: float = 0, high: float = 1) -> Any:
    """Declare a real setting from `low` to `high`, as in `threshold: float = real(0.4)`."""
    return field(default=default, metadata={"span": (low, high, False)})


def one_of(default: str, *others: str) -> Any:
    """Declare a setting with a choice of names, as in `mode: str = one_of("fast", "full")`."""
    return field(default=default, metadata={"names": (default, *others)})


def text_list(*default: str) -> Any:
    """Declare a setting that takes a list of texts, or one text with commas."""
    return field(default=default, metadata={"texts": True})


def nested_settings() -> Any:
    """Declare a setting that holds another method's settings."""
    return field(default_factory=dict)


def model_setting() -> Any:
    """Declare a setting that takes a model or its spec. The default, None, means the reflector."""
    return field(default=None, metadata={"model": True})


def parse_settings(kind: type[T], given: Mapping[str, Any]) -> T:
    """Validate the user's settings, and build the dataclass `kind` from them."""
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
            given[name] = _parse_text_list(name, value)
        if "model" in rule and not (isinstance(value, str | None) or hasattr(value, "chat")):
            raise InputError(f"{name} must be a model, or like openai:NAME, not {value!r:.60}.")
        if isinstance(default, bool) and not isinstance(value, bool):
            raise InputError(f"{name} must be true or false, not {value!r:.60}.")
        if isinstance(default, str) and not isinstance(value, str):
            raise InputError(f"{name} must be text, not {value!r:.60}.")
    return kind(**given)


def same_settings(chosen: Any, given: Mapping[str, Any]) -> bool:
    """Return whether `given`, with the defaults, equals `chosen`. Models are compared by name."""

    def values(settings: Any) -> Any:
        named = (getattr(settings, each.name) for each in fields(settings))
        return json.loads(dumps([getattr(value, "name", value) for value in named]))

    try:
        return bool(values(parse_settings(type(chosen), given)) == values(chosen))
    except (TypeError, ValueError):  # another method's settings, or values that cannot be saved
        return False


def _parse_text_list(name: str, value: Any) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or len(items) > MAX_LIST_ITEMS:
        raise InputError(f"{name} must be a list of up to {MAX_LIST_ITEMS:,}, not {value!r:.60}.")
    return tuple(filter(None, (str(each).strip() for each in items)))
