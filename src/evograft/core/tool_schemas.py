"""Reads a tool's JSON schema in each provider's shape, and checks arguments against it."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from evograft.core.errors import InputError
from evograft.core.text import one_line

SHOWN_FAULTS = 5
_PARAMETER_KEYS = "parameters", "input_schema", "inputSchema"  # OpenAI's, Anthropic's and MCP's


def read_tool_schema(given: Any) -> tuple[str, str, Mapping[str, Any]]:
    """Return a tool's name, its description and the schema of its arguments."""
    found = given.model_dump() if hasattr(given, "model_dump") else given  # an SDK's object
    found = found.get("function", found) if isinstance(found, Mapping) else None
    if not isinstance(found, Mapping) or not isinstance(name := found.get("name"), str) or not name:
        raise InputError(
            'A tool\'s schema is like {"name": ..., "description": ..., "parameters": {...}}, '
            f"not {given!r:.60}."
        )
    parameters = next(filter(None, map(found.get, _PARAMETER_KEYS)), None)
    parameters = parameters or {"type": "object", "properties": {}}
    if isinstance(fault := _make_validator(json.dumps(parameters, default=dict)), str):
        raise InputError(f"The parameters of the tool {name} are no valid JSON schema. {fault}")
    return name, str(found.get("description") or ""), parameters


def check_tool_function(name: str, function: Any) -> None:
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise InputError(f"The tool {name} needs a plain function, not {function!r:.60}.")


def check_arguments(
    schema: Mapping[str, Any], arguments: Mapping[str, Any], convert: bool = True
) -> dict[str, Any]:
    """Return the arguments, or raise `ValueError` with their faults. An invalid schema takes any.

    With `convert`, "3" is taken for 3 and 3 for "3", as it is for a tool that has type hints.
    """
    from referencing.exceptions import Unresolvable

    given = dict(arguments)
    if isinstance(validator := _make_validator(json.dumps(schema, default=dict)), str):
        return given
    for name, wanted in schema.get("properties", {}).items() if convert else ():
        if name in given and isinstance(wanted, Mapping):
            given[name] = _convert(given[name], wanted.get("type"))
    with suppress(Unresolvable):
        if errors := [*islice(validator.iter_errors(given), SHOWN_FAULTS)]:
            raise ValueError("; ".join(map(_describe_error, errors)))
    return given


def walk_parameters(schema: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each parameter's dotted path and schema, also inside objects and lists of them."""
    if isinstance(schema, Mapping):
        yield from walk_parameters(schema.get("items"), prefix)
        for name, each in (schema.get("properties") or {}).items():
            if isinstance(each, Mapping):
                yield prefix + name, each
                yield from walk_parameters(each, f"{prefix}{name}.")


def _convert(value: Any, kind: Any) -> Any:
    if kind == "string" and type(value) in (int, float):
        return str(value)
    if kind in ("integer", "number", "boolean") and isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower(), parse_constant=str)
    return int(value) if kind == "integer" and type(value) is float and value % 1 == 0 else value


@lru_cache(maxsize=1_024)
def _make_validator(text: str) -> Any:
    """Return the validator of a schema in JSON, or a text that says why it is invalid."""
    from jsonschema import Draft7Validator, SchemaError, validators
    from referencing import Registry

    if not isinstance(schema := json.loads(text), dict):
        return "Give an object."
    # Draft 7 reads a list of `items`, which later drafts refuse, and nearly all else as they do.
    kind = validators.validator_for(schema, Draft7Validator)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        return _describe_error(error)
    return kind(schema, registry=Registry())  # without one, it would download a `$ref`


def _describe_error(error: Any) -> str:
    place = ".".join(map(str, error.absolute_path))
    return f"{place}: " * bool(place) + one_line(error.message, 500)
