"""Reads, writes and validates skills in the Agent Skills format."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any
from unicodedata import normalize

from evograft.core.text import one_line

SKILL_FILE = "SKILL.md"
_MAX_FIELD_CHARS = {
    "name": 64,
    "description": 1024,
    "license": None,
    "compatibility": 500,
    "allowed-tools": None,
}
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?\n)---[ \t]*(\n|\Z)", re.DOTALL)
_SKILL_NAME = re.compile(r"[^\W_]+(-[^\W_]+)*")


def read_front_matter(text: str) -> dict[str, Any] | None:
    """Return the front matter, or None unless the format's reference validator could read it."""
    found = _FRONT_MATTER.match(text)
    return _parse_plain_yaml(found[1]) if found and "---" not in found[1] else None


@lru_cache(maxsize=256)
def _parse_plain_yaml(block: str) -> dict[str, Any] | None:
    import yaml

    class UniqueKeyLoader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            if len(mapping := super().construct_mapping(node, deep)) < len(node.value):
                raise yaml.YAMLError("a key is repeated")
            return mapping

    disallowed = (
        yaml.FlowMappingStartToken,
        yaml.FlowSequenceStartToken,
        yaml.AnchorToken,
        yaml.TagToken,
    )
    try:
        if any(isinstance(token, disallowed) for token in yaml.scan(block, UniqueKeyLoader)):
            return None
        fields = yaml.load(block, UniqueKeyLoader)
    except (yaml.YAMLError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


def to_skill_name(text: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", normalize("NFKD", text).lower()))[:64].strip("-")


def format_skill(fields: Mapping[str, Any], body: str) -> str:
    import yaml

    summary = re.sub("-{3,}", "-", one_line(fields["description"], 1024))
    front = yaml.safe_dump(
        {**fields, "description": summary}, sort_keys=False, allow_unicode=True, width=2000
    )
    return f"---\n{front}---\n\n{body.strip()}\n"


def find_skill_faults(text: str, folder: str) -> Iterator[str]:
    """Yield each rule that a SKILL.md, in a folder of this name, breaks."""
    if (fields := read_front_matter(text)) is None:
        yield "it must open with plain YAML between two lines of ---"
        return
    for key, value in fields.items():
        if key == "metadata":
            if not isinstance(value, dict) or not all(isinstance(v, str) for v in value.values()):
                yield "metadata must map names to texts"
        elif key not in _MAX_FIELD_CHARS:
            yield f"{key} is not a field of a skill"
        elif not isinstance(value, str) or not value.strip():
            yield f"{key} must be text"
        elif (limit := _MAX_FIELD_CHARS[key]) and len(value) > limit:
            yield f"{key} is limited to {limit} characters"
    yield from (f"{key} is missing" for key in ("name", "description") if key not in fields)
    name = normalize("NFKC", str(fields.get("name", "")).strip())
    if not _SKILL_NAME.fullmatch(name) or name != name.lower():
        yield "name takes lower-case letters, digits and single hyphens"
    if name != normalize("NFKC", folder):
        yield f"name must be that of its folder, {folder}"
