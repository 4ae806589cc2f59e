"""`LLMAgent`, which makes one request for each task, and the layout of that request."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unicodedata import normalize

from evograft.core.artifact import METHOD_KEY
from evograft.core.errors import InputError
from evograft.core.prompts import (
    PLACEHOLDER,
    PromptLayout,
    find_placeholders,
    get_fillable_fields,
    split_examples,
)
from evograft.core.task import Task
from evograft.models import Model
from evograft.models.providers.coding_agents import CodingAgent
from evograft.operators.reflect import reflector
from evograft.strategies.tree import FolderVersion

_NOTATION = re.compile(r"(\\[A-Za-z]+|[\^$])\Z")  # as before the braces of \boxed{x} or ${HOME}


class LLMAgent:
    """Stands in for both `run` and `propose`. Without a `propose`, `model` also reflects."""

    def __init__(self, model: Model, *, propose: Callable[..., Any] | None = None) -> None:
        if not isinstance(model, Model):
            raise InputError(
                f"LLMAgent takes a model, such as openai_compatible(...), not {model!r:.60}. "
                "For a function of your own, pass run= and propose= to evolve."
            )
        self.model = model
        self.propose = propose or reflector(model)

    def run(self, rendered: str | Mapping[str, str], task: Task) -> str:
        if isinstance(rendered, FolderVersion) and isinstance(self.model, CodingAgent):
            with rendered.staged(task, self.model.command[0]) as folder:
                return self.model.with_folder(folder)(task.prompt).strip()
        return self.model.answer(self.messages(rendered, task)).strip()

    @staticmethod
    def messages(rendered: str | Mapping[str, str], task: Task) -> list[dict[str, str]]:
        """The chat that is sent for a task.

        `{input}` and `{column}` are filled in. If that places the input, the text is sent as one
        message. Otherwise each worked example becomes a turn of its own before the task's, and the
        instructions open the first. Small models follow that far better than examples inside one
        message, or instructions in a system prompt.
        """
        text = as_template(rendered)
        values, (instructions, examples) = _values(task), split_examples(text)
        if any(_places(values.get(f[1] or f[2]), task) for f in PLACEHOLDER.finditer(instructions)):
            return [{"role": "user", "content": fill_slots(text, task)}]
        chat = []
        for prompt, answer in [*examples, (task.prompt, "")]:
            chat.append({"role": "user", "content": f"Input: {prompt}\nOutput:"})
            chat.append({"role": "assistant", "content": answer})
        if instructions:
            chat[0]["content"] = f"{fill_slots(instructions, task)}\n\n{chat[0]['content']}"
        return chat[:-1]


def as_template(rendered: str | Mapping[str, str]) -> str:
    """Several parts, or the files of a folder, as the one text whose slots are filled."""
    if isinstance(rendered, FolderVersion):
        rendered = {name: f"# {name}\n{text}" for name, text in rendered.items()}
    return rendered if isinstance(rendered, str) else "\n\n".join(rendered.values())


def fill_slots(text: str, task: Task) -> str:
    values = _values(task)
    return PLACEHOLDER.sub(lambda found: values.get(found[1] or found[2], found[0]), text)


def _values(task: Task) -> dict[str, str]:
    return {
        name: str(value)
        for name, value in {**get_fillable_fields(task), "input": task.prompt}.items()
    }


def _places(value: str | None, task: Task) -> bool:
    """A task's prompt is its column's text, normalised."""
    return value is not None and normalize("NFC", value) == normalize("NFC", task.prompt)


def measured_layout(
    agent: Any, solver: Any, tasks: Sequence[Task], rendered: Any
) -> PromptLayout | None:
    """Return how `agent` puts `rendered` to its model, or None if the user's own code does that."""
    if not hasattr(agent, "model") or not isinstance(rendered, str | Mapping):
        return None
    texts = [rendered] if isinstance(rendered, str) else [*map(str, rendered.values())]
    columns = {name for task in tasks for name in task.fields} - {"input"}
    slots = {name for text in texts for name in find_placeholders(split_examples(text)[0])}
    fields = tuple(sorted(slots & columns))
    inputs = tuple(name for name in fields if all(_is_input(task, name) for task in tasks))
    layout = PromptLayout((), fields, inputs, solver and type(solver).__name__)
    in_a_folder = isinstance(rendered, FolderVersion) and isinstance(agent.model, CodingAgent)
    is_recipe = not isinstance(rendered, str) and METHOD_KEY in rendered
    if getattr(type(agent), "run", None) is not LLMAgent.run or in_a_folder or is_recipe:
        return layout
    slot = f"{{{inputs[0] if inputs else 'input'}}}"
    chat = agent.messages(rendered, Task(slot, fields=dict.fromkeys(inputs, slot)))
    return replace(layout, messages=tuple(chat))


def assumed_layout(texts: Iterable[str]) -> PromptLayout:
    """For a file, which does not say what its run's columns were: every slot is taken for one."""
    names: set[str] = set()
    for text in texts:
        notation_ends = -1
        for found in PLACEHOLDER.finditer(split_examples(text)[0]):
            before = found.string[max(0, found.start() - 40) : found.start()]
            if _NOTATION.search(before) or found.start() == notation_ends:
                notation_ends = found.end()
            else:
                names.add(found[1] or found[2])
    return PromptLayout(fields=tuple(sorted(names - {"input"})))


def with_fields(task: Task, layout: PromptLayout, given: Mapping[str, Any]) -> Task:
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
