"""Finds the layout that a run measures, and gives a task the fields that this layout needs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unicodedata import normalize

from evograft.agents.llm import LLMAgent
from evograft.core.artifact import RECIPE
from evograft.core.errors import InputError
from evograft.core.examples import apart
from evograft.core.layout import Layout
from evograft.core.slots import placeholders
from evograft.core.task import Task
from evograft.core.text import PLACEHOLDER
from evograft.models.coding_agents import CodingAgent
from evograft.strategies.tree import Tree

_NOTATION = re.compile(r"(\\[A-Za-z]+|[\^$])\Z")  # as before the braces of \boxed{x} or ${HOME}


def measured_layout(agent: Any, solver: Any, tasks: Sequence[Task], rendered: Any) -> Layout | None:
    """Return how `agent` puts `rendered` to its model, or None if the user's own code does that."""
    if not hasattr(agent, "model") or not isinstance(rendered, str | Mapping):
        return None
    texts = [rendered] if isinstance(rendered, str) else [*map(str, rendered.values())]
    columns = {name for task in tasks for name in task.fields} - {"input"}
    slots = {name for text in texts for name in placeholders(apart(text)[0])}
    fields = tuple(sorted(slots & columns))
    inputs = tuple(name for name in fields if all(_is_input(task, name) for task in tasks))
    layout = Layout((), fields, inputs, solver and type(solver).__name__)
    in_a_folder = isinstance(rendered, Tree) and isinstance(agent.model, CodingAgent)
    is_recipe = not isinstance(rendered, str) and RECIPE in rendered
    if getattr(type(agent), "run", None) is not LLMAgent.run or in_a_folder or is_recipe:
        return layout
    slot = f"{{{inputs[0] if inputs else 'input'}}}"
    chat = agent.messages(rendered, Task(slot, fields=dict.fromkeys(inputs, slot)))
    return replace(layout, messages=tuple(chat))


def assumed_layout(texts: Iterable[str]) -> Layout:
    """For a file, which does not say what its run's columns were: every slot is taken for one."""
    names: set[str] = set()
    for text in texts:
        notation_ends = -1
        for found in PLACEHOLDER.finditer(apart(text)[0]):
            before = found.string[max(0, found.start() - 40) : found.start()]
            if _NOTATION.search(before) or found.start() == notation_ends:
                notation_ends = found.end()
            else:
                names.add(found[1] or found[2])
    return Layout(fields=tuple(sorted(names - {"input"})))


def with_fields(task: Task, layout: Layout, given: Mapping[str, Any]) -> Task:
    """Return the task with the `given` fields, or raise an error that names the missing ones."""
    fields = {**task.fields, **given, **dict.fromkeys(layout.input_fields, task.prompt)}
    if missing := [name for name in layout.fields if name not in fields]:
        slots = ", ".join(f"{{{name}}}" for name in missing)
        example = ", ".join(f"{name}=..." for name in missing)
        raise InputError(
            f"The prompt has no value for {slots}. Pass each by name, as in "
            f"agent(text, {example}). If one is plain text and no column, load the run's folder "
            "instead of the file."
        )
    return replace(task, fields=fields)


def _is_input(task: Task, name: str) -> bool:
    return normalize("NFC", str(task.fields.get(name))) == normalize("NFC", task.prompt)
