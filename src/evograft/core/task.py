"""A task, the output that answers it, and the score that the output gets."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Self

from evograft.core.artifact import digest
from evograft.core.attachments import (
    Attachment,
    add_text,
    check_content,
    content_parts,
    image_urls,
    load_file,
    load_image,
    message_text,
)
from evograft.core.chat import Message
from evograft.core.errors import InputError, check_number, unknown_name
from evograft.core.serialization import from_json_data
from evograft.core.text import as_list, as_text, fit_texts, truncate
from evograft.core.workspace import OutputFiles

TRACED_CHARS = 600  # of each tool call and each result, in a trace
USER_TRACED_CHARS = 2_000  # the same, of each side of a turn with the user
MAX_MESSAGES, MAX_ATTACHMENTS = 10_000, 1_000  # in one task
MAX_WEIGHT = 1e15
SYSTEM_ROLES = ("system", "developer")
_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
_USAGE_KEYS = ("calls", "tokens", "cost")
_OPTIONAL = {"omit_if_empty": True}  # keeps what is saved for a task of plain text as it is


class RowFields(dict[str, Any]):
    """The fields of a task that was made from a row, with the parts that its text was joined from.

    `question` is the prompt column's text, `sent` has the other parts by name, and `source` lets a
    run make the task again in another format. None of them is part of the task's identity.
    """

    question: str
    sent: Mapping[str, str]
    options: Mapping[str, str]
    attached: Sequence[str]  # the columns that are sent as images
    source: Any


@dataclass(frozen=True)
class Task:
    """One problem to solve: a prompt or a chat, with any images and files.

    Args:
        prompt: The input. For a chat it is filled in with the transcript, so that code which
            reads text alone sees every turn.
        gold: The right answer, as any JSON value.
        group: Tasks that share one stay on the same side of the sealed split.
        fields: The row's columns, except the gold one.
        messages: A chat in OpenAI's shape that ends with the user's turn, in place of `prompt`.
        images: PNG, JPEG, GIF or WebP images, each as a path, bytes or a `data:` URL.
        files: The paths of other files.
        weight: How much the task counts in a score, from 0 up. Without one, it counts as 1.
        slices: Names, such as "language=de". The tasks that share one get a score of their own.

    Example:
        Task("What is the total?", gold="41.50", images=["receipt.png"])
    """

    prompt: str = ""
    gold: Any = None
    group: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    messages: Sequence[Message] = field(default=(), hash=False, kw_only=True, metadata=_OPTIONAL)
    images: Sequence[Attachment] = field(default=(), kw_only=True, metadata=_OPTIONAL)
    files: Sequence[Attachment] = field(default=(), kw_only=True, metadata=_OPTIONAL)
    weight: float | None = field(default=None, kw_only=True, repr=False, metadata=_OPTIONAL)
    slices: Sequence[str] = field(default=(), kw_only=True, repr=False, metadata=_OPTIONAL)

    if TYPE_CHECKING:  # the arguments have wider types than the attributes that they become

        def __init__(
            self,
            prompt: str = "",
            gold: Any = None,
            group: str | None = None,
            fields: Mapping[str, Any] = ...,
            *,
            messages: Sequence[Message] = (),
            images: Sequence[str | os.PathLike[str] | bytes | Attachment] = (),
            files: Sequence[str | os.PathLike[str] | Attachment] = (),
            weight: float | None = None,
            slices: Sequence[str] = (),
        ) -> None: ...

    def __post_init__(self) -> None:
        # A run identifies a task by its attributes. The class supplies those that are empty, so a
        # task of plain text has the digest that stored runs hold for it.
        attributes = vars(self)
        messages, images, files = map(attributes.pop, ("messages", "images", "files"))
        weight, slices = attributes.pop("weight"), attributes.pop("slices")
        if weight is not None:
            is_number = isinstance(weight, Real) and not isinstance(weight, bool)  # or NumPy's
            check_number("A task's weight", float(weight) if is_number else weight, 0, MAX_WEIGHT)
            attributes["weight"] = float(weight)
        if isinstance(slices, Mapping):
            slices = [f"{name}={value}" for name, value in slices.items()]
        if slices:
            attributes["slices"] = tuple(dict.fromkeys(map(str, as_list(slices))))
        if messages:
            attributes["messages"] = _checked_chat(messages)
            if self.prompt not in ("", transcript := _format_transcript(self.messages)):
                raise InputError(
                    "Give a task a prompt or messages, not both. Make the prompt the last message."
                )
            attributes["prompt"] = transcript
        if images:
            attributes["images"] = tuple(map(load_image, _checked_sources("images", images)))
        if files:
            attributes["files"] = tuple(map(load_file, _checked_sources("files", files)))
            if len({file.name for file in self.files}) < len(self.files):
                raise InputError("Two of a task's files have the same name. Rename one.")

    @property
    def gold_text(self) -> str:
        """The gold answer as a model would write it."""
        if self.gold is None or isinstance(self.gold, str):
            return self.gold or ""
        return json.dumps(self.gold, ensure_ascii=False)

    @property
    def question(self) -> str:
        """The text to be answered: that of a chat's last message, or else the prompt."""
        return message_text(self.messages[-1]) if self.messages else self.prompt

    @property
    def options(self) -> Mapping[str, str]:
        """The text of each option by its letter, if the task is from a multiple-choice row."""
        return self.fields.options if isinstance(self.fields, RowFields) else {}

    @property
    def is_plain_text(self) -> bool:
        """Whether the prompt is the whole input, with no chat, image or file."""
        return not (self.messages or self.images or self.files)

    @property
    def attachments_id(self) -> str:
        """A digest of the content of every image and file, or "" if there is none.

        It is in decimal digits, since the search for near-duplicate tasks compares numbers exactly.
        """
        contents = [*image_urls(self.messages), *(a.sha256 for a in (*self.images, *self.files))]
        return str(int(digest(contents), 16)) if contents else ""

    def to_messages(self, text: str | None = None, *, system: str = "") -> list[Message]:
        """Return the task as a chat for `Model.chat`, with its images and files in the last turn.

        Args:
            text: Replaces the text of the last turn.
            system: Instructions, which go ahead of those in the task's own system message.

        Example:
            model.chat(task.to_messages(system="Answer in one word.")).text
        """
        *chat, last = self.messages or [{"role": "user", "content": self.prompt}]
        parts = content_parts(last.get("content"))
        if text is not None and text != self.question:
            inline = [part for part in parts if part["type"] != "text"]
            last = {**last, "content": [*inline, *content_parts(text)] if inline else text}
        last = add_text(last, before="".join(file.as_text_block() for file in self.files))
        if images := self._images_beside([last]):
            parts = [image.as_image_part() for image in images]
            last = {**last, "content": [*parts, *content_parts(last["content"])]}
        if system and chat and chat[0]["role"] in SYSTEM_ROLES:
            chat[0] = add_text(chat[0], before=f"{system}\n\n")  # some servers take only one
        elif system:
            chat.insert(0, {"role": "system", "content": system})
        return [*chat, last]

    def attachments_by_name(self) -> dict[str, Attachment]:
        """Return every file and image, also those in the chat, each under a name of its own."""
        named: dict[str, Attachment] = {}
        given = {each.sha256 for each in self.images}
        inline = (e for e in map(load_image, image_urls(self.messages)) if e.sha256 not in given)
        for each in (*self.files, *self.images, *inline):
            is_taken = named.get(each.name, each) != each
            named[f"{each.sha256[:12]}-{each.name}" if is_taken else each.name] = each
        return named

    def with_prompt(self, prompt: str) -> Task:
        """Return a task that asks `prompt` in one turn, with all of this one's images and files."""
        images = [*map(load_image, image_urls(self.messages)), *self._images_beside(self.messages)]
        return replace(self, prompt=prompt, messages=(), images=images)

    def _images_beside(self, turns: Sequence[Message]) -> list[Attachment]:
        """Return those of `images` that these turns do not hold already."""
        inline = {load_image(url).sha256 for url in image_urls(turns)} if self.images else set()
        return [image for image in self.images if image.sha256 not in inline]


def _checked_chat(messages: Any) -> tuple[Message, ...]:
    is_list = isinstance(messages, list | tuple)
    if not is_list or not all(isinstance(each, Mapping) for each in messages):
        raise InputError(
            'A task\'s messages must be a list like [{"role": "user", "content": "Hello"}], '
            f"not {messages!r:.60}."
        )
    if len(messages) > MAX_MESSAGES:
        raise InputError(f"A task is past the limit of {MAX_MESSAGES:,} messages. Shorten it.")
    for message in messages:
        if message.get("role") not in _ROLES:
            raise unknown_name("role of a message", message.get("role"), _ROLES)
        check_content(message)
    if messages[-1]["role"] != "user":
        raise InputError(
            "A task's chat must end with the user's message. Give the reply to it as the gold."
        )
    return tuple(map(dict, messages))


def _checked_sources(name: str, sources: Any) -> list[Any]:
    listed = [sources] if isinstance(sources, bytes) else as_list(sources)
    if len(listed) > MAX_ATTACHMENTS:
        raise InputError(f"A task is past the limit of {MAX_ATTACHMENTS:,} {name}. Give fewer.")
    return listed


def _format_transcript(messages: Sequence[Message]) -> str:
    turns = []
    for message in messages:
        pieces = [part.get("text", "[image]") for part in content_parts(message.get("content"))]
        pieces += map(as_text, message.get("tool_calls") or ())
        role = f"{message['role']}: " if len(messages) > 1 else ""
        turns.append(role + " ".join(pieces))
    return "\n\n".join(turns)


def column_value(task: Task, column: str, default: Any = None) -> Any:
    """Return the task's value in a column, ignoring the case and padding of its header."""
    wanted = column.strip().casefold()
    return next((v for k, v in task.fields.items() if str(k).strip().casefold() == wanted), default)


@dataclass(frozen=True)
class Score:
    """A reward from 0 to 1, with what a reflector needs to learn from it.

    Args:
        reward: The value that the search raises.
        feedback: Says what was wrong. The reflector is shown it.
        metrics: Other numbers to report, by name.
        trace: Says how the output was reached. It defaults to the trace of the `Output`.
        component: Names the part of the artifact that the feedback is about.

    Example:
        Score(0.0, "The total leaves out the tax.")
    """

    reward: float
    feedback: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)
    trace: str = ""
    component: str | None = None

    def __float__(self) -> float:
        return float(self.reward)


@dataclass(frozen=True)
class Rollout:
    """One scored attempt at the task whose index is `task`.

    A `failed` attempt is the candidate's fault, and gets the worst reward. A `lost` one is the
    infrastructure's fault, and is left out of every estimate.
    """

    task: int
    status: Literal["ok", "failed", "lost"]
    output: str = ""
    score: Score | None = None
    error: str = ""

    @property
    def reward(self) -> float:
        return self.score.reward if self.score else 0.0


RESPOND = "respond"
_USER_TURN = re.compile(rf"^({RESPOND}\(message=.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Action:
    """One call of a tool. If it `failed`, `result` says why.

    A reply to the user is a call of `respond`, with its `message`. The user's answer is the result.
    """

    tool: str
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    result: str = ""
    failed: bool = False

    def __str__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"{self.tool}({given})"


@dataclass(frozen=True)
class Trajectory:
    """What a `ToolAgent` did on one task.

    `score` is the environment's, if it gave one. `rounds` counts the replies that called tools.
    `observation` is what the environment showed at the start, cut to the size of a trace.
    """

    answer: str
    actions: tuple[Action, ...] = ()
    score: Score | None = None
    rounds: int = 0
    observation: str = field(default="", metadata=_OPTIONAL)


class Output(str):
    """The text that `run` returns, together with how it was reached and what that cost.

    It is a `str`, so every scorer takes it. A run records all of it, and gives it to the reward.

    Args:
        text: The answer.
        trace: The steps that led to the answer, as text or any JSON value. The reflector sees it.
        data: Any JSON value, for the reward alone.
        usage: The `calls`, `tokens` and `cost` (US dollars) of the requests that did not go
            through an evograft model. They count in the result and against the caps.
        files: The files that were written, as bytes by relative name. A coding agent and
            `--run-cmd` fill this in, and `files.restore(folder)` rebuilds their whole copy.

    Example:
        Output("Paris", trace="search('capital of France') -> 3 hits", usage={"tokens": 812})
    """

    trace: str
    data: Any
    usage: Mapping[str, Any]
    files: OutputFiles

    def __new__(
        cls,
        text: str,
        *,
        trace: Any = "",
        data: Any = None,
        usage: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> Self:
        if not isinstance(text, str):
            raise InputError(f"An Output's text must be a str, not {text!r:.60}. Put it in data=.")
        output = super().__new__(cls, text)
        output.trace = as_text(trace) if trace else ""
        output.data = data
        output.usage = {} if usage is None else _checked_usage(usage)
        output.files = _checked_files({} if files is None else files)
        return output

    @property
    def text(self) -> str:
        """The answer, as a plain `str`."""
        return str(self)

    @property
    def trajectory(self) -> Trajectory | None:
        """What a `ToolAgent` did, if one gave this output."""
        return self.data if isinstance(self.data, Trajectory) else None

    @classmethod
    def from_trajectory(cls, trajectory: Trajectory, text: str | None = None) -> Self:
        """Return a `ToolAgent`'s output, whose trace lists its tool calls."""
        text = trajectory.answer if text is None else text
        opening = f"At the start: {trajectory.observation}\n" if trajectory.observation else ""
        return cls(text, trace=opening + format_actions(trajectory.actions), data=trajectory)

    def with_text(self, text: str) -> Output:
        """Return a copy that has another text."""
        return Output(text, trace=self.trace, data=self.data, usage=self.usage, files=self.files)

    def to_record(self) -> Any:
        """Return what the journal stores. A trajectory alone is enough to rebuild its output."""
        plain = Output.from_trajectory(self.trajectory) if self.trajectory else None
        if self == plain and vars(self) == vars(plain):
            return self.trajectory
        record = {"text": self.text, "trace": self.trace, "data": self.data, "usage": self.usage}
        return record | ({"files": files} if (files := self.files.to_record()) else {})


def read_output(record: Any) -> Any:
    """Rebuild what `run` returned from the journal's JSON, as any release has stored it."""
    if isinstance(record, dict):
        if "text" in record:
            given: Any = record | {"files": OutputFiles.from_record(record.get("files", {}))}
            return Output(**given)
        return Output.from_trajectory(from_json_data(Trajectory, record))
    if isinstance(record, str) and record.startswith('{"answer":'):
        with suppress(ValueError, RecursionError):
            match json.loads(record):  # earlier releases of the DSPy optimiser stored this text
                case {"answer": str(text), "score": dict(score), **rest}:
                    if not rest and score.keys() == vars(Score(0)).keys():
                        return Output(text, trace=score["trace"], data=score)
    return record


def _checked_files(files: Any) -> OutputFiles:
    if isinstance(files, OutputFiles):
        return files
    if not isinstance(files, Mapping) or not all(
        isinstance(name, str) and isinstance(data, bytes) for name, data in files.items()
    ):
        raise InputError(f'An Output\'s files must be like {{"a.txt": b"..."}}, not {files!r:.60}.')
    return OutputFiles(dict(files))


def _checked_usage(usage: Any) -> dict[str, Any]:
    if not isinstance(usage, Mapping):
        raise InputError(
            'An Output\'s usage must be like {"calls": 2, "tokens": 812, "cost": 0.004}, '
            f"not {usage!r:.60}."
        )
    known = {name: value for name, value in usage.items() if value is not None}
    for name, value in known.items():
        if name not in _USAGE_KEYS:
            raise unknown_name("key of an Output's usage", name, _USAGE_KEYS)
        lowest = 1 if name == "calls" else 0
        check_number(f"The {name} of an Output's usage", value, lowest, 10**12, name != "cost")
    return known


def format_actions(actions: Iterable[Action], limit: int = TRACED_CHARS) -> str:
    """Write tool calls and their results as a trace, one call to a line."""
    lines = []
    for each in actions:
        size = max(limit, USER_TRACED_CHARS * (each.tool == RESPOND))
        line = f"{truncate(str(each), size)} -> {truncate(each.result, size)}"
        lines.append(line.replace("\n", " ") if each.tool == RESPOND else line)
    return "\n".join(lines)


def truncate_trace(trace: str, limit: int) -> str:
    """Shorten a trace between its turns with the user, since those say what the task was."""
    parts = _USER_TURN.split(trace)
    if len(parts) == 1 or len(trace) <= limit:
        return truncate(trace, limit)
    parts[1::2] = fit_texts(parts[1::2], limit, TRACED_CHARS)
    parts[::2] = fit_texts(parts[::2], max(limit - sum(map(len, parts[1::2])), limit // 2))
    return "".join(parts)
