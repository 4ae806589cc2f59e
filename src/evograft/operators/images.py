"""Shows a reflector the images of the cases that its prompt describes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from evograft.core.attachments import Attachment, image_urls
from evograft.core.chat import Message
from evograft.core.task import Task

MAX_IMAGES, MAX_BYTES = 20, 15_000_000  # in one request: providers refuse more, or shrink them
_MARKER = re.compile(r"\[image (\d{1,4}) of task (\d{1,9})\]")


def mark_images(task: Task, number: int) -> str:
    """Return a marker for each image of the task with this index, for `with_images` to find."""
    count = len(_list_images(task)) if task.images or image_urls(task.messages) else 0
    return ", ".join(f"[image {place} of task {number}]" for place in range(1, count + 1))


def with_images(prompt: str, tasks: Sequence[Task]) -> Message:
    """Return a prompt as the user's message, with each image right after its marker."""
    parts: list[Mapping[str, Any]] = []
    shown: set[str] = set()
    size = end = 0
    for marker in _MARKER.finditer(prompt):
        place, number = int(marker[1]), int(marker[2])
        if len(shown) == MAX_IMAGES or number >= len(tasks) or marker[0] in shown:
            continue
        for image in _list_images(tasks[number])[place - 1 : place]:
            if (size := size + len(image.read_bytes())) <= MAX_BYTES:
                parts += [
                    {"type": "text", "text": prompt[end : marker.end()]},
                    image.as_image_part(),
                ]
                shown.add(marker[0])
                end = marker.end()
    if parts and prompt[end:].strip():
        parts.append({"type": "text", "text": prompt[end:]})
    return {"role": "user", "content": parts or prompt}


def _list_images(task: Task) -> list[Attachment]:
    return [each for each in task.attachments_by_name().values() if each.media_type]
