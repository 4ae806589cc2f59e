"""Reads what one cell holds: a nested field, a list, a chat, images or the names of files."""

from __future__ import annotations

import base64
import io
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

from evograft.core.attachments import Attachment, load_image, message_text
from evograft.core.chat import Message
from evograft.core.errors import InputError
from evograft.core.parsing import parse_literal
from evograft.core.secrets import is_secret_file
from evograft.core.task import MAX_ATTACHMENTS

FILES_COLUMN = "files"
MAX_LITERAL_CHARS = 100_000  # Python's parser takes a hundred times the text's size in memory
IMAGE_NAME = re.compile(r"(?i)\.(png|jpe?g|gif|webp|bmp|tiff?|heic|avif)(\?\S*)?\Z")
_BASE64_IMAGE = re.compile(r"(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/=\s]{20}")
_IMAGE_BYTES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"BM", b"II*\0", b"MM\0*")
_ADJACENT_STRINGS = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)(\s++(?=['"]))?""")
_NESTED_ARRAY = re.compile(r"(?s)\barray\((\[(?:(?!array\(\[).)*?\])(?:,\s*dtype=\w+)?\)")
_ROLES = {
    **dict.fromkeys(("user", "human", "customer", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "ai", "bot", "agent"), "assistant"),
    **{role: role for role in ("system", "developer", "tool")},
}
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from"), ("content", "value", "parts", "text")
_KEPT_KEYS = ("name", "tool_calls", "tool_call_id")


def get_cell(row: Mapping[str, Any], column: str) -> Any:
    """Return a row's value in a column or a nested field such as `inputs.question`, or None."""
    if column in row:
        return row[column]
    for name, value in row.items():
        if str(column).startswith(f"{name}.") and isinstance(inner := parse_cell(value), Mapping):
            return get_cell(inner, column[len(str(name)) + 1 :])
    return None


def replace_cell(row: Mapping[str, Any], column: str, value: Any = None) -> dict[str, Any]:
    """Return a copy of a row with another value in a column or nested field. None removes it."""
    copy = dict(row)
    if column in row:
        copy[column] = value
        if value is None:
            del copy[column]
        return copy
    for name, cell in row.items():
        if str(column).startswith(f"{name}.") and isinstance(inner := parse_cell(cell), Mapping):
            copy[name] = replace_cell(inner, column[len(str(name)) + 1 :], value)
    return copy


def list_nested(row: Mapping[str, Any], depth: int = 3) -> Iterator[str]:
    """Yield the dotted name of each field inside a row's objects."""
    for name, value in row.items():
        if depth and isinstance(inner := parse_cell(value), Mapping):
            yield from (f"{name}.{key}" for key in (*inner, *list_nested(inner, depth - 1)))


def parse_cell(value: Any) -> Any:
    """Return the list or object that a cell spells, as JSON or as pandas writes it, or the cell."""
    if hasattr(value, "tolist"):  # an array, from a data frame
        return value.tolist()
    if not isinstance(value, str) or value[:1] + value[-1:] not in ("[]", "{}"):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if len(value) <= MAX_LITERAL_CHARS:
        # NumPy writes no commas, and Python would join the strings into one.
        text = _ADJACENT_STRINGS.sub(lambda found: found[1] + "," * bool(found[2]), value)
        for literal in dict.fromkeys((text, _NESTED_ARRAY.sub(r"\1", text))):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                if isinstance(found := parse_literal(literal), list | dict):
                    return found
    return value


def is_empty(value: object) -> bool:
    """Return whether a cell is blank or missing. 0, false and an empty list are valid answers."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def cell_to_text(value: object) -> str:
    if isinstance(value, dict | list | tuple | bool):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return unicodedata.normalize("NFC", str(value))


def is_chat(value: Any) -> bool:
    """Return whether a cell is a list of messages, in OpenAI's, ShareGPT's or Gemini's shape."""
    turns = parse_cell(value)
    return (
        isinstance(turns, list | tuple)
        and all(isinstance(turn, Mapping) for turn in turns)
        and any(_read_role(turn) in _ROLES and turn.keys() & _CONTENT_KEYS for turn in turns)
    )


def ends_with_reply(turns: Sequence[Mapping[str, Any]]) -> bool:
    return _ROLES.get(_read_role(turns[-1])) == "assistant"


def read_chat(value: Any, folder: Path) -> list[Message]:
    """Return a cell's messages in OpenAI's shape. Any other cell is one message from the user."""
    if not is_chat(value):
        return [{"role": "user", "content": cell_to_text(value)}]
    messages: list[Message] = []
    for turn in parse_cell(value):
        content = next((turn[key] for key in _CONTENT_KEYS if turn.get(key) is not None), None)
        if isinstance(content, list | tuple):
            content = [_read_part(part, folder) for part in content]
            content = [part for part in content if part is not None]
        elif content is not None:
            content = cell_to_text(content)
        role = _ROLES.get(_read_role(turn), _read_role(turn))
        kept = {key: turn[key] for key in _KEPT_KEYS if turn.get(key)}
        messages.append({"role": role, "content": content, **kept})
    return messages


def read_reply(message: Message) -> str:
    """Return the text of the assistant's message that is a task's gold answer."""
    if not (text := message_text(message)).strip() and message.get("tool_calls"):
        raise InputError(
            "Its last message calls a tool, and only a text can be a right answer. End the chat "
            "with the assistant's reply, or delete the row."
        )
    return text


def _read_role(turn: Mapping[str, Any]) -> str:
    return str(next((turn[key] for key in _ROLE_KEYS if turn.get(key)), "")).casefold()


def _read_part(part: Any, folder: Path) -> Any:
    """Convert a part of a message from any provider's shape. `Task` refuses an unknown one."""
    if not isinstance(part, Mapping):
        return {"type": "text", "text": cell_to_text(part)}
    if part.get("type") in ("image", "image_url", "input_image") or "text" not in part:
        keys = "image_url", "image", "source", "inline_data", "inlineData", "url", "path"
        if source := next((part[key] for key in keys if part.get(key)), None):
            image = read_image(source, folder).as_image_part()
            if isinstance(source, Mapping) and source.get("detail"):
                image["image_url"]["detail"] = source["detail"]
            return image
        return None if part.get("type") == "image" else part  # the image is in another column
    return {"type": "text", "text": part["text"]}


def list_items(value: Any) -> list[Any]:
    """Return the items of a cell that holds one value, a list, or nothing."""
    items = parse_cell(value)
    return [e for e in (items if isinstance(items, list | tuple) else [items]) if not is_empty(e)]


def image_source(item: Any) -> Any:
    """Return an image's bytes, `data:` URL, address or path, or None if the item is no image."""
    if isinstance(item, Mapping):
        keys = "bytes", "data", "url", "src", "path"
        return image_source(next((item[key] for key in keys if item.get(key)), None))
    if isinstance(item, bytes):
        return item if item.startswith(_IMAGE_BYTES) or item[8:12] == b"WEBP" else None
    if isinstance(item, str | Path):
        text = str(item).strip().removeprefix("file://")
        if _BASE64_IMAGE.match(text):
            with suppress(ValueError):
                return base64.b64decode(text)
        is_path = "\n" not in text and IMAGE_NAME.search(text[-2_000:])
        return text if is_path or text.startswith("data:image/") else None
    if hasattr(item, "getbands"):  # a Pillow image, as the `datasets` library gives
        item.convert("RGBA" if "A" in item.getbands() else "RGB").save(png := io.BytesIO(), "PNG")
        return png.getvalue()
    return None


def is_path(source: Any) -> bool:
    return isinstance(source, str) and not source.startswith(("data:", "http://", "https://"))


def locate(name: str, folder: Path) -> Path:
    """Return the path that a cell names, which may have been written on Windows."""
    return folder / name.strip().removeprefix("file://").replace("\\", "/")


def read_image(item: Any, folder: Path) -> Attachment:
    source: Any = image_source(item) or (item.get("url") if isinstance(item, Mapping) else item)
    return load_image(locate(source, folder) if is_path(source) else source)


def list_named_files(cell: object, base: Path) -> dict[str, Path]:
    """Map each name in a cell to its file. A folder gives all but hidden and secret ones."""
    found: dict[str, Path] = {}
    for name in parse_file_names(cell, base):
        if (path := locate(name, base)).is_dir():
            visible = (e for e in path.rglob("*") if "/." not in f"/{e.relative_to(path)}")
            files = filterfalse(is_secret_file, filter(Path.is_file, visible))
            inside = sorted(islice(files, MAX_ATTACHMENTS + 1))
            found |= {f"{path.name}/{file.relative_to(path)}": file for file in inside}
        else:
            is_inside = path.is_relative_to(base) and ".." not in path.parts
            found[str(path.relative_to(base)) if is_inside else path.name] = path
    return found


def names_a_file_in(cell: object, base: Path) -> bool:
    """Return whether a cell lists a file or a folder that exists, and is not a text."""
    with suppress(InputError):
        paths = [locate(name, base) for name in parse_file_names(cell, base)]
        return bool(paths) and all(path != base and path_exists(path) for path in paths)
    return False


def parse_file_names(value: object, base: Path) -> list[str]:
    if isinstance(value, str):
        text = value.strip()
        value = [text] if text and path_exists(base / text) else re.split(r"[;,\n]", text)
        with suppress(ValueError, RecursionError):
            value = json.loads(text) if text.startswith("[") else value
    if not isinstance(value, list | tuple | None) or len(value or ()) > MAX_ATTACHMENTS:
        raise InputError(
            f"The column {FILES_COLUMN!r} must list up to {MAX_ATTACHMENTS:,} names of files."
        )
    return [name for each in value or () if (name := str(each).strip())]


def path_exists(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return path.is_file() or path.is_dir()
    return False
