"""The replies that an app gets in a dry run, in the form that it is likely to parse."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from evograft.core.attachments import message_text
from evograft.core.chat import Message
from evograft.models.providers.wire_format import parse_response_format

PLACEHOLDER = "OK"
MAX_EXAMPLES = 20  # places in a message that are tried for an example of the reply
MAX_DEPTH = 8  # of a schema, which may refer to itself
_SCALARS = {"string": PLACEHOLDER, "integer": 1, "number": 1, "boolean": True, "null": None}


def write_placeholder(
    messages: Sequence[Message], response_format: Mapping[str, Any] | None
) -> str:
    """Return JSON if a request asks for it: to fit its schema, or else its prompt's example."""
    wanted = parse_response_format(response_format or None)
    if schema := (wanted or {}).get("json_schema", {}).get("schema"):
        return json.dumps(_fill(schema, schema, MAX_DEPTH))
    texts = map(message_text, messages)
    asking = [text[found.end() :] for text in texts if (found := re.search(r"(?i)\bjson", text))]
    for text in asking:
        for start in islice(re.finditer(r'\{\s*"|\[\s*[{"]', text), MAX_EXAMPLES):
            with suppress(ValueError, RecursionError):
                return json.dumps(json.JSONDecoder().raw_decode(text, start.start())[0])
    return "{}" if wanted or asking else PLACEHOLDER


def _fill(schema: Any, root: Mapping[str, Any], depth: int) -> Any:
    """Return a value of a schema's type, with the first choice wherever it offers several."""
    if not (depth and isinstance(schema, Mapping)):
        return None
    if "$ref" in schema:
        defined = {**root.get("definitions", {}), **root.get("$defs", {})}
        return _fill(defined.get(schema["$ref"].rpartition("/")[2], root), root, depth - 1)
    if "const" in schema or schema.get("enum"):
        return schema["const"] if "const" in schema else schema["enum"][0]
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return _fill(choices[0], root, depth - 1)
    kind = schema.get("type") or "object"
    kind = kind if isinstance(kind, str) else kind[0]
    if kind == "object":
        fields = schema.get("properties", {})
        return {name: _fill(each, root, depth - 1) for name, each in fields.items()}
    if kind == "array":
        return [] if (item := _fill(schema.get("items"), root, depth - 1)) is None else [item]
    return schema.get("minimum", _SCALARS.get(kind))
