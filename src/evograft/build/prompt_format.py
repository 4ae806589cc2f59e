"""Chooses a prompt's role and template syntax, and refuses a slot that cannot be filled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from evograft.agents.llm import LLMAgent, default_prompt_role
from evograft.agents.tool_agent import ToolAgent
from evograft.config import TaskRunConfig
from evograft.core.errors import InputError, unknown_name
from evograft.core.prompts import (
    PROMPT_ROLES,
    PromptFormat,
    chat_role,
    chat_to_prompt,
    is_chat_file,
)
from evograft.core.task import Task
from evograft.core.templates import SYNTAXES, RowValues, UnfilledSlot, split_path
from evograft.core.text import one_line
from evograft.engine.resume import read_identity

ROLE_KEY, SYNTAX_KEY = "--prompt-role", "--template"  # in a run's identity
# In single braces, these show the form of a reply, as in "End with `Answer: {letter}`."
_REPLY_WORDS = {
    "answer", "category", "choice", "class", "explanation", "intent", "label", "letter", "number",
    "output", "reason", "reasoning", "response", "result", "score", "value",
}  # fmt: skip


def is_sent_by_us(config: TaskRunConfig) -> bool:
    """Return whether one of evograft's agents fills the start, and not the user's own code."""
    return not (config.run or config.run_cmd) and (
        config.agent is None or isinstance(config.agent, LLMAgent | ToolAgent)
    )


def read_start_text(config: TaskRunConfig, text: str) -> tuple[str, str | None]:
    """Return the prompt that a start's file holds and, if the file is a chat, its role."""
    role, prompt = chat_role(text), chat_to_prompt(text)
    if role == "user" and prompt:  # a result, as `apply` writes it
        return prompt, role
    if not is_sent_by_us(config) or config.template == "plain" or _has_no_format(config):
        return text, None
    if prompt is None and is_chat_file(text):
        raise InputError(
            "A start that is a chat must be a JSON list of texts with these roles: system, then "
            "any pairs of user and assistant, then user. Save it in that shape."
        )
    return (text, None) if prompt is None else (prompt, role)


def choose_format(config: TaskRunConfig) -> tuple[str, str | None]:
    """Return the prompt's role, and its syntax unless that is to be detected."""
    for name, value, known in (
        ("prompt role", config.prompt_role, PROMPT_ROLES),
        ("template syntax", config.template, SYNTAXES),
    ):
        if value not in (None, *known):
            raise unknown_name(name, value, known)
    recorded = _recorded_format(config)
    role = recorded.get(ROLE_KEY) or default_prompt_role(getattr(config.agent, "model", None))
    return config.prompt_role or role, config.template or recorded.get(SYNTAX_KEY)


def format_identity(config: TaskRunConfig) -> dict[str, Any]:
    """Return the format's part of a run's identity."""
    chosen = dict(zip((ROLE_KEY, SYNTAX_KEY), choose_format(config), strict=True))
    return {} if _has_no_format(config) and chosen == _recorded_format(config) else chosen


def _has_no_format(config: TaskRunConfig) -> bool:
    recorded = read_identity(config.folder)
    return bool(recorded) and ROLE_KEY not in recorded


def _recorded_format(config: TaskRunConfig) -> Mapping[str, Any]:
    """A run that recorded no format was measured in this one, so it has to go on in it."""
    if _has_no_format(config):
        return {ROLE_KEY: "user", SYNTAX_KEY: "plain"}
    return read_identity(config.folder)


def check_slots(form: PromptFormat, tasks: Sequence[Task], gold: str | None) -> None:
    """Refuse a start that is no valid template, or that some task cannot fill."""
    template = form.template
    template.check()
    if not template.tags:
        return
    columns = [*dict.fromkeys(name for task in tasks for name in task.fields), "input"]
    slots = template.list_slots()
    known = template.find_columns(columns)
    filled = [name for name in slots if ".".join(split_path(name)) in known]
    for name in slots:
        path = split_path(name)
        is_text = " " in name or path[0] in _REPLY_WORDS or path == split_path(gold or "")
        is_typo = get_close_matches(name, map(str, columns), cutoff=0.8)
        if name not in filled and not is_text and (filled or is_typo):
            raise _no_column(f"{{{name}}}", columns, is_gold=False)
    for path, is_needed in template.variables.items():
        is_known = any(split_path(each)[: len(path)] == path for each in known)
        if is_needed and not is_known:
            is_gold = bool(gold) and split_path(gold or "") in (path, path[1:])
            raise _no_column(f"{{{{ {'.'.join(path)} }}}}", columns, is_gold)
    for number, task in enumerate(tasks, 1):
        try:
            form.fill(template.start, task)
            row = RowValues(form.slot_values(task))
            for name in filled:
                try:
                    row.find(split_path(name))
                except LookupError:
                    raise UnfilledSlot(f"it has no value for {{{name}}}") from None
        except UnfilledSlot as error:
            raise InputError(
                f"Task {number} ({one_line(task.prompt, 50)!r}) cannot fill the start: {error}. "
                "Correct the row or the template. A table's cells are text, so a template may "
                "need `| int`, or `| default('')` for a value that some rows lack."
            ) from None


def _no_column(slot: str, columns: Sequence[str], is_gold: bool) -> InputError:
    cause = "names the gold answer, which is never sent" if is_gold else "names no column"
    return InputError(
        f"The start's {slot} {cause}. It can use: {one_line(', '.join(map(str, columns)), 600)}. "
        "Correct it, or add the column. If its braces are plain text, add --template plain."
    )
