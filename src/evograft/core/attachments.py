"""The images and files of a task, and the parts of a chat message that carry them."""

from __future__ import annotations

import base64
import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from evograft.core.chat import Message
from evograft.core.encoding import decode_text
from evograft.core.errors import InputError
from evograft.core.paths import user_path
from evograft.core.secrets import is_secret_file

MAX_IMAGE_BYTES = 20_000_000
MAX_FILE_BYTES = 100_000_000
_IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}
_DATA_URL = re.compile(r"data:(image/[\w.+-]{1,40});base64,")


@dataclass(frozen=True)
class Attachment:
    """An image or a file of a task, identified by the SHA-256 of its content.

    One that was given as a path is read when it is used, so that a data set's images need not fit
    in memory. `media_type` is set for images alone.
    """

    name: str
    sha256: str
    media_type: str = ""
    path: str = field(default="", compare=False, repr=False)
    content: bytes = field(default=b"", compare=False, repr=False)

    def read_bytes(self) -> bytes:
        """Return the content, or raise `InputError` if the file is no longer what it was."""
        if not self.path:
            return self.content
        content = _read_file(self.path, MAX_FILE_BYTES)
        if _sha256(content) != self.sha256:
            raise InputError(f"{self.path} has changed since its task was made. Put it back.")
        return content

    def as_image_part(self) -> dict[str, Any]:
        """Return an image as a part of a message, in OpenAI's shape."""
        url = f"data:{self.media_type};base64,{base64.b64encode(self.read_bytes()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    def as_text_block(self) -> str:
        """Return a text file between tags that name it, for a message."""
        content = self.read_bytes()
        with suppress(InputError):
            return f'<file name="{self.name}">\n{decode_text(content)}\n</file>\n\n'
        raise InputError(
            f"The task's file {self.name} is not text, so it cannot be put in a message. "
            "Give a picture in images=, convert the file to text, or read it in your own `run`."
        )

    def __str__(self) -> str:
        """Name the attachment as a run's task digest does, so this format may not change."""
        return f"{self.name} {self.sha256}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the content in place of the path, which a worker's machine may not have."""
        return Attachment, (self.name, self.sha256, self.media_type, "", self.read_bytes())


def load_image(source: Any) -> Attachment:
    """Make an attachment from an image's path, its bytes or its `data:` URL."""
    if isinstance(source, Attachment):
        return source
    path = ""
    if isinstance(source, bytes):
        content = source
    elif isinstance(source, str) and source.startswith(("data:", "http://", "https://")):
        _, encoded = split_data_url(source)
        try:
            content = base64.b64decode(encoded)
        except ValueError:
            raise InputError(f"The image {source!r:.60} is not valid base64.") from None
    else:
        path = _absolute_path(source, "An image must be a path, bytes or a data: URL")
        content = _read_file(path, MAX_IMAGE_BYTES)
    if len(content) > MAX_IMAGE_BYTES:
        raise InputError(f"An image is past the limit of {MAX_IMAGE_BYTES:,} bytes. Shrink it.")
    if not (media_type := _detect_media_type(content)):
        raise InputError(f"{path or 'An image'} is not a PNG, JPEG, GIF or WebP image. Convert it.")
    sha256 = _sha256(content)
    name = Path(path).name or f"{sha256[:12]}.{media_type.removeprefix('image/')}"
    return Attachment(name, sha256, media_type, path, b"" if path else content)


def as_image_url(content: bytes) -> str | None:
    """Return a `data:` URL if the bytes are an image that models take, and otherwise None."""
    media_type = _detect_media_type(content)
    return media_type and f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _detect_media_type(content: bytes) -> str | None:
    return next((kind for kind, head in _IMAGE_SIGNATURES.items() if re.match(head, content)), None)


def load_file(source: Any) -> Attachment:
    """Make an attachment from a file's path."""
    if isinstance(source, Attachment):
        return source
    path = _absolute_path(source, "A task's file must be a path")
    sha256, file = _sha256(_read_file(path, MAX_FILE_BYTES)), Path(path)
    if is_secret_file(file):
        raise InputError(
            f"{path} holds a key, or is named like a file that does. It would reach the model. "
            "Rename it, or leave it out of the task."
        )
    return Attachment(file.name, sha256, path=path)


def _absolute_path(source: Any, expected: str) -> str:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{expected}, not {source!r:.60}.")
    return str(user_path(source).absolute())


def _read_file(path: str, limit: int) -> bytes:
    if not os.path.isfile(path):
        raise InputError(f"A task names {path!r:.200}, which is not a file. Check the path.")
    try:
        with Path(path).open("rb") as stream:
            content = stream.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > limit:
        raise InputError(f"{path} is past the limit of {limit:,} bytes. Use a smaller one.")
    return content


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def split_data_url(url: Any) -> tuple[str, str]:
    """Return the media type and the base64 text of an image's `data:` URL."""
    if not isinstance(url, str) or not (found := _DATA_URL.match(url)):
        raise InputError(
            f"An image's URL must be like data:image/png;base64,..., not {url!r:.60}. What an "
            "address holds can change, so download the image first."
        )
    return found[1], url[found.end() :]


def content_parts(content: Any) -> list[Mapping[str, Any]]:
    """Return a message's content, which may be text or None, as a list of parts."""
    if isinstance(content, list | tuple):
        return [*content]
    return [{"type": "text", "text": str(content)}] if content else []


def message_text(message: Message) -> str:
    """Return the text of a message, without its images."""
    return "".join(part.get("text", "") for part in content_parts(message.get("content")))


def check_content(message: Message) -> None:
    """Refuse a message that holds anything but text, or images from the user."""
    for part in content_parts(message.get("content")):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "image_url" and message["role"] == "user":
            image = part.get("image_url")
            split_data_url(image.get("url") if isinstance(image, Mapping) else None)
        elif kind != "text" or not isinstance(part.get("text"), str):
            # Other parts have no bound on their tokens that a budget could rely on.
            raise InputError(
                "A message's content must be text, or a list of text parts. A user's message may "
                "also have image_url parts."
            )


def image_urls(messages: Iterable[Message]) -> list[str]:
    """List the URL of each image in a chat."""
    parts = (part for message in messages for part in content_parts(message.get("content")))
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def without_images(message: Message) -> Message:
    return {**message, "content": message_text(message)} if image_urls([message]) else message


def add_text(message: Message, before: str = "", after: str = "") -> Message:
    """Return the message with text added around its content, which may be a list of parts."""
    if isinstance(content := message.get("content") or "", str):
        return {**message, "content": before + content + after}
    return {**message, "content": [*content_parts(before), *content, *content_parts(after)]}


def join_as_text(messages: Sequence[Message]) -> str:
    """Join a chat into one text, for a model that takes no more. Refuse one with images.

    Each turn of a dialogue is labelled with its role. Worked examples have labels of their own.
    """
    if image_urls(messages):
        raise InputError(
            "A model that is a plain function from text to text cannot be sent images. Give a "
            "model such as openai_compatible(...) or claude(...)."
        )
    turns = [(message["role"], message_text(message)) for message in messages]
    is_dialogue = any(
        role == "assistant" and not asked.endswith("\nOutput:")
        for (_, asked), (role, _) in pairwise([("", ""), *turns])
    )
    return "\n\n".join(f"{role}: {text}" if is_dialogue else text for role, text in turns)
