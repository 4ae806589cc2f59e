"""The simplest agent: one request to a model for each task."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any
from unicodedata import normalize

from evograft.core.errors import InputError
from evograft.core.examples import apart
from evograft.core.slots import fillable
from evograft.core.task import Task
from evograft.core.text import PLACEHOLDER
from evograft.models import Model
from evograft.models.coding_agents import CodingAgent
from evograft.operators.reflector import reflector
from evograft.strategies.tree import Tree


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
        if isinstance(rendered, Tree) and isinstance(self.model, CodingAgent):
            with rendered.staged(task, self.model.command[0]) as folder:
                return self.model.working_in(folder)(task.prompt).strip()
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
        values, (instructions, examples) = _values(task), apart(text)
        if any(_places(values.get(f[1] or f[2]), task) for f in PLACEHOLDER.finditer(instructions)):
            return [{"role": "user", "content": filled(text, task)}]
        chat = []
        for prompt, answer in [*examples, (task.prompt, "")]:
            chat.append({"role": "user", "content": f"Input: {prompt}\nOutput:"})
            chat.append({"role": "assistant", "content": answer})
        if instructions:
            chat[0]["content"] = f"{filled(instructions, task)}\n\n{chat[0]['content']}"
        return chat[:-1]


def as_template(rendered: str | Mapping[str, str]) -> str:
    """Several parts, or the files of a folder, as the one text whose slots are filled."""
    if isinstance(rendered, Tree):
        rendered = {name: f"# {name}\n{text}" for name, text in rendered.items()}
    return rendered if isinstance(rendered, str) else "\n\n".join(rendered.values())


def filled(text: str, task: Task) -> str:
    values = _values(task)
    return PLACEHOLDER.sub(lambda found: values.get(found[1] or found[2], found[0]), text)


def _values(task: Task) -> dict[str, str]:
    return {name: str(value) for name, value in {**fillable(task), "input": task.prompt}.items()}


def _places(value: str | None, task: Task) -> bool:
    """A task's prompt is its column's text, normalised."""
    return value is not None and normalize("NFC", value) == normalize("NFC", task.prompt)
