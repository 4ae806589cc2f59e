"""The file in which tools' descriptions evolve, apart from the names and schemas, which cannot.

It is one JSON object. A key is a tool's name, or `tool(parameter)`. Each stands on a line of its
own, so that edits to two descriptions are measured and merged apart.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace

from evograft.core.chat import Tool
from evograft.core.errors import Rejected
from evograft.core.tool_schemas import walk_parameters

DESCRIPTIONS_FILE = "tool_descriptions.json"
MAX_EVOLVED_CHARS = 1_024  # some providers refuse a longer description
HOW_TO_EDIT = (
    f"{DESCRIPTIONS_FILE} holds what the assistant is told about each tool, and about each "
    "parameter as tool(parameter). If a tool was misused or overlooked, correct that description, "
    "not the other instructions. Change only the texts: every key has to stay, on its own line, "
    f"in valid JSON, with at most {MAX_EVOLVED_CHARS:,} characters."
)


def list_descriptions(tool: Tool) -> dict[str, str]:
    parameters = walk_parameters(tool.parameters)
    listed = {
        f"{tool.name}({path})": str(each.get("description") or "") for path, each in parameters
    }
    return {tool.name: tool.description} | listed


def with_descriptions(tool: Tool, texts: Mapping[str, str]) -> Tool:
    """Return the tool with those of the descriptions that are its own."""
    changed = {
        k: texts[k] for k, old in list_descriptions(tool).items() if texts.get(k, old) != old
    }
    if not changed:
        return tool
    # The round trip separates parameters that share one object.
    schema = json.loads(json.dumps(tool.parameters, default=dict))
    for path, each in walk_parameters(schema):
        if (key := f"{tool.name}({path})") in changed:
            each["description"] = changed[key]
    return replace(tool, description=changed.get(tool.name, tool.description), parameters=schema)


def format_descriptions(texts: Mapping[str, str]) -> str:
    return json.dumps(texts, indent=2, ensure_ascii=False) + "\n"


def parse_descriptions(text: str) -> dict[str, str]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Rejected("syntax", f"{DESCRIPTIONS_FILE} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise Rejected("syntax", f"{DESCRIPTIONS_FILE} must map each name to a text")
    for key, value in found.items():
        if not isinstance(value, str):
            fault = f"{DESCRIPTIONS_FILE} must give {key!r:.200} a text in quotes"
            raise Rejected("syntax", fault)
    return found


def check_descriptions(old: str | None, new: str | None) -> None:
    """Raise `Rejected` unless an edit of the file changes descriptions alone."""
    try:
        before = parse_descriptions(old or "{}")
    except Rejected:  # an app's own file of this name, in another shape
        return
    after = parse_descriptions(new or "{}")
    if old is not None and (odd := sorted(before.keys() ^ after.keys())):
        fault = "has to stay" if odd[0] in before else "is no tool or parameter"
        raise Rejected("unknown_key", f"in {DESCRIPTIONS_FILE}, {odd[0]!r} {fault}")
    for key, text in after.items():
        if len(text) > (limit := _limit(before.get(key, ""))):
            raise Rejected("too_long", f"the description of {key} is past {limit:,} characters")


def _limit(original: str) -> int:
    """An original that is past the limit shows that the provider takes longer ones."""
    return MAX_EVOLVED_CHARS + len(original) * (len(original) > MAX_EVOLVED_CHARS)
