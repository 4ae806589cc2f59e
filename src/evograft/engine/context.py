"""Gives one step its access to models, the solver and the reward, through the gateway."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.attachments import join_as_text, without_images
from evograft.core.chat import Message, Reply
from evograft.core.errors import Rejected, RunStopped
from evograft.core.protocols import Reward
from evograft.core.secrets import redact, reject_if_secret
from evograft.core.task import Output, Rollout, Score, Task, read_output
from evograft.core.text import one_line, truncate
from evograft.engine.gateway import SOLVER_ROLES, CallFailed, Gateway, dump_reply, solver_calls
from evograft.engine.meter import CallMeter, StepUsage
from evograft.storage.calls import Spend

KEPT_CHARS = 20_000  # of an output, its feedback and its trace, once it has been scored in full


class StepContext:
    """The `OperatorContext` of one step. Each call is charged to that step, and recorded."""

    def __init__(
        self, gateway: Gateway, usage: StepUsage, tasks: Sequence[Task], seed: int
    ) -> None:
        self._gateway, self._usage, self._runtime = gateway, usage, gateway.runtime.for_step(usage)
        self.tasks, self.seed = self._runtime.tasks or tasks, seed

    @property
    def solver_spend(self) -> Spend:
        """What the step's answers have cost, at the price without caching."""
        return self._usage.answered.plus(self._usage.scoring, -1)

    async def effect(self, name: str, *arguments: Any) -> Any:
        value = await self._gateway.effect(self._usage, name, arguments)
        return read_output(value) if name == "run" else value

    async def model(self, role: str, messages: Sequence[Message]) -> Reply:
        model = self._runtime.models[role]
        if role not in SOLVER_ROLES and not getattr(model, "reads_images", False):
            messages = [*map(without_images, messages)]  # it can still learn from the feedback
        if not hasattr(model, "chat"):  # a plain function from text to text
            return Reply(str(await self.effect(role, join_as_text(messages)) or ""))
        reply: Reply = await self.work(role, model.chat, messages)
        if role not in SOLVER_ROLES:
            reject_if_secret(reply.text)
        return reply

    async def work(self, role: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return await self._gateway.call_function(self._usage, role, function, *arguments)

    async def solve(self, artifact: Artifact, task: Task) -> str:
        context = _UnrecordedRunContext(self._gateway, self._usage, self.tasks, self.seed)
        return await self._runtime.solver(artifact, task, context)

    async def evaluate(
        self, artifact: Artifact, cases: Sequence[int], tidy: Callable[[str], str] | None = None
    ) -> tuple[Rollout, ...]:
        if len(cases) == 1:
            return (await self._rollout(artifact, cases[0], tidy),)
        return tuple(await asyncio.gather(*(self._rollout(artifact, n, tidy) for n in cases)))

    async def _rollout(
        self, artifact: Artifact, case: int, tidy: Callable[[str], str] | None
    ) -> Rollout:
        """Run one rollout, and leave it unscored if its fault may be the set-up's."""
        calls: list[CallMeter] = []
        token = solver_calls.set(calls)
        try:
            rollout = await self._solve_and_score(artifact, case, tidy)
        finally:
            solver_calls.reset(token)
        if not calls:
            return rollout
        setup, fault, task = self._gateway.setup, calls[-1].fault, self.tasks[case]
        if fault and rollout.status == "ok":
            is_sound = rollout.reward == 1 or setup.is_complete(
                fault, rollout.output, task, self.tasks
            )
            fault = None if is_sound else fault
        if fault and rollout.status != "lost" and not setup.trusts_solver:
            rollout = Rollout(case, "lost", error=f"the answers {fault.explain('run')}")
        if calls[-1].has_paid or not fault:  # a resume may have mended a fault that it replays
            self._usage.answers.append((fault, rollout.status != "lost"))
        return rollout

    async def _solve_and_score(
        self, artifact: Artifact, case: int, tidy: Callable[[str], str] | None
    ) -> Rollout:
        task = self.tasks[case]
        try:
            output = await self._runtime.solver(artifact, task, self)
            if tidy:
                text = tidy(output)
                output = output.with_text(text) if isinstance(output, Output) else text
            score = await self.score(task, output)
        except Rejected as fault:
            return Rollout(case, "failed" if fault.reason == "failed" else "lost", error=str(fault))
        return Rollout(case, "ok", _for_journal(output), score)

    async def score(self, task: Task, output: str, reward: Reward | None = None) -> Score:
        """Score an output, and stop the run if the reward function fails or returns nonsense."""
        redacted = redact(output)

        def where() -> str:
            return f"on the task {one_line(task.prompt)!r} and the output {one_line(redacted)!r}"

        try:
            given = await self.work("reward", reward or self._runtime.reward, task, output)
        except CallFailed as fault:
            raise RunStopped(f"`reward` raised {fault}, {where()}. Mend it.") from fault.__cause__
        score = given if isinstance(given, Score) else Score(given)
        if not hasattr(score.reward, "__float__") or not 0 <= float(score.reward) <= 1:
            raise RunStopped(
                f"`reward` returned {score.reward!r:.60} {where()}. "
                "It must return a number from 0 to 1, or a Score that holds one."
            )
        try:
            known = {str(k): v for k, v in (score.metrics or {}).items() if v is not None}
            metrics = {k: float(v) for k, v in known.items() if math.isfinite(v)}
        except (AttributeError, TypeError, OverflowError):
            raise RunStopped(
                f"`reward` returned the metrics {score.metrics!r:.60} {where()}. "
                "They must map names to numbers, or to None. Put text in `feedback`."
            ) from None
        feedback = _for_journal(score.feedback)
        if redacted != output:  # feedback may quote a part of the secret, which redaction misses
            feedback = "The output holds a secret."
        trace = _for_journal(score.trace or (output.trace if isinstance(output, Output) else ""))
        return Score(float(score.reward), feedback, metrics, trace, score.component)


class _UnrecordedRunContext(StepContext):
    """A context that does not record what `run` returns, so that a resume calls it again.

    The model requests inside `run` are still replayed. A learner needs to see them go by.
    """

    async def effect(self, name: str, *arguments: Any) -> Any:
        if name != "run":
            return await super().effect(name, *arguments)
        value = await self.work(name, self._runtime.effects[name], *arguments)
        return read_output(json.loads(redact(dump_reply(name, value))))


def _for_journal(text: object) -> str:
    return truncate(redact("" if text is None else str(text)), KEPT_CHARS)
