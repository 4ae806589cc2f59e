"""The simplest agent: one request to a model for each task."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from evograft.core.task import Task
from evograft.core.text import PLACEHOLDER
from evograft.operators.reflector import Reflector, reflector


class LLMAgent:
    """Stands in for both `run` and `propose`. Without a `propose`, `model` also reflects."""

    def __init__(
        self,
        model: Callable[[str], str],
        *,
        propose: Reflector | Callable[..., object] | None = None,
    ) -> None:
        self.model = model
        self.propose = propose or reflector(model)

    def run(self, rendered: str | Mapping[str, str], task: Task) -> str:
        return self.model(self.prompt(rendered, task)).strip()

    @staticmethod
    def prompt(rendered: str | Mapping[str, str], task: Task) -> str:
        """`{input}` and `{column}` are filled in. If that does not place the input, it goes last.

        All of it is one user turn, in the form of the worked examples: small models follow that
        far better than a system prompt.
        """
        text = rendered if isinstance(rendered, str) else "\n\n".join(rendered.values())
        values = {**task.fields, "input": task.prompt}
        placed = False

        def fill(found: re.Match[str]) -> str:
            nonlocal placed
            if (name := found[1] or found[2]) not in values:
                return found[0]
            placed |= str(values[name]).strip() == task.prompt.strip()
            return str(values[name])

        text = PLACEHOLDER.sub(fill, text)
        return text if placed else f"{text.rstrip()}\n\nInput: {task.prompt}\nOutput:".lstrip()
