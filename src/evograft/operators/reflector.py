"""`reflector(model)`: the usual source of proposals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.errors import InputError, Rejected
from evograft.core.protocols import Operator
from evograft.core.steps import EXAMPLE, REFLECT, TIDY
from evograft.core.task import Rollout, Score, Task
from evograft.operators.examples import Example, worked_answer
from evograft.operators.reflect import Reflect, Tidy


@dataclass(frozen=True)
class Reflector:
    model: Any
    goal: str = ""
    examples: bool = True

    def operators(
        self, reflect: Reflect, start: Artifact, tasks: Sequence[Task]
    ) -> dict[str, Operator]:
        operators: dict[str, Operator] = {REFLECT: reflect, TIDY: Tidy(reflect, start)}
        if self.examples and any(map(worked_answer, tasks)):
            operators[EXAMPLE] = Example(reflect.home)
        return operators

    def __call__(
        self, rendered: str | Mapping[str, str], task: Task, output: str, reward: float
    ) -> str | dict[str, str] | None:
        """As a plain `propose`, for wrapping: one failure in, the whole new text out."""
        texts = {"prompt": rendered} if isinstance(rendered, str) else rendered
        artifact, failure = Artifact(texts), Rollout(0, "ok", output, Score(reward))
        reflect = Reflect([*texts][-1], self.goal)
        reply = self.model(reflect.request(artifact, {"": [(task, failure)]}))
        try:
            edited = artifact.apply(reflect.read(artifact, reply, reflect.home))
        except Rejected:
            return None
        return edited["prompt"] if isinstance(rendered, str) else dict(edited)


def reflector(model: Any, *, goal: str | None = None, examples: bool = True) -> Reflector:
    """A `propose` that has `model` edit the artifact, given failures and their feedback.

    `goal` says what the artifact is for. With `examples`, failed tasks are proposed as worked
    examples when the model's own edits do not pay.
    """
    if not callable(model):
        raise InputError(
            f"reflector takes a model, such as openai_compatible(...), not {model!r:.60}."
        )
    return Reflector(model, goal or "", examples)
