"""`reflector(model)`: the usual source of proposals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.errors import InputError, Rejected
from evograft.core.protocols import Operator
from evograft.core.task import Rollout, Score, Task
from evograft.operators.edits import read_edits
from evograft.operators.examples import Example, worked_answer
from evograft.operators.reflect import Reflect, reflection_prompt


@dataclass(frozen=True)
class Reflector:
    model: Any
    goal: str = ""
    examples: bool = True

    def operators(self, home: str, tasks: Sequence[Task], files: bool) -> dict[str, Operator]:
        operators: dict[str, Operator] = {"reflect": Reflect(home, self.goal, files)}
        if self.examples and any(map(worked_answer, tasks)):
            operators["example"] = Example(home)
        return operators

    def __call__(
        self, rendered: str | Mapping[str, str], task: Task, output: str, reward: float
    ) -> str | dict[str, str] | None:
        """As a plain `propose`, for wrapping: one failure in, the whole new text out."""
        texts = {"prompt": rendered} if isinstance(rendered, str) else rendered
        artifact, failure = Artifact(texts), Rollout(0, "ok", output, Score(reward))
        prompt = reflection_prompt(artifact, [(task, failure)], (), self.goal)
        try:
            edited = artifact.apply(read_edits(artifact, self.model(prompt), [*texts][-1]))
        except Rejected:
            return None
        return edited["prompt"] if isinstance(rendered, str) else dict(edited)


def reflector(model: Any, *, goal: str | None = None, examples: bool = True) -> Reflector:
    """A `propose` that has `model` edit the artifact, given failures and their feedback.

    `goal` says what the artifact is for. With `examples`, failed tasks are also proposed as worked
    examples, and effort shifts to whichever of the two is paying.
    """
    if not callable(model):
        raise InputError(
            f"reflector takes a model, such as openai_compatible(...), not {model!r:.60}."
        )
    return Reflector(model, goal or "", examples)
