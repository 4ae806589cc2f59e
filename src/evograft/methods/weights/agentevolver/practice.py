"""An episode on a request that is none of the run's tasks, from the state that one starts in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from evograft.agents.tools.agent import ToolAgent
from evograft.agents.tools.harness import Harness
from evograft.core.protocols import Context, Strategy
from evograft.core.steps import Outcome, Step
from evograft.core.task import Rollout, Task
from evograft.core.trajectory import Answer
from evograft.methods.weights.pupil import POLICY, listening
from evograft.models import Model
from evograft.training.policy import Policy, steered

PRACTISE = "practise"


@dataclass(frozen=True)
class Practise:
    """The agent is never shown the task that set the state up. `role` says whose model acts."""

    agent: ToolAgent
    strategy: Strategy
    models: Mapping[str, Model]

    async def __call__(self, step: Step, context: Context) -> Outcome:
        origin = context.tasks[step.tasks[0]] if step.tasks else Task("")
        harness, role = Harness(self.strategy.render(step.artifact)), step.inputs["role"]
        model = None if role == POLICY else Policy(self.models[role])
        agent, asked = self.agent, Task(step.inputs["prompt"])

        def play() -> Answer:
            with agent.episode(origin, harness, model=model) as episode:
                episode.task = asked
                return Answer.of(episode.trajectory(episode.solve(), scored=False))

        if model is None:
            made = await listening(step, context, lambda: context.work(role, play))
            return made.as_outcome((Rollout(-1, "ok"),))  # from which the budget learns its cost
        with steered(adapter=None):
            made = await listening(step, context, lambda: context.work(role, play))
        return replace(made, examples=()).as_outcome()
