"""Gives one step its access to models, the solver and the reward, through the gateway."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from evograft.core.artifact import Artifact
from evograft.core.attachments import join_as_text
from evograft.core.chat import Message, Reply
from evograft.core.errors import Rejected, RunStopped
from evograft.core.protocols import Reward
from evograft.core.secrets import redact, reject_if_secret
from evograft.core.task import Output, Rollout, Score, Task, read_output
from evograft.core.text import one_line, truncate
from evograft.engine.gateway import SOLVER_ROLES, CallFailed, Gateway, dump_reply
from evograft.engine.meter import CallMeter, StepUsage

KEPT_CHARS = 20_000  # of an output, its feedback and its trace, once it has been scored in full


class StepContext:
    def __init__(self, door: Gateway, tab: StepUsage, tasks: Sequence[Task], seed: int) -> None:
        self._door, self._tab = door, tab
        self.tasks, self.seed = tasks, seed

    async def effect(self, name: str, *arguments: Any) -> Any:
        value = await self._door.effect(self._tab, name, arguments)
        return read_output(value) if name == "run" else value

    async def model(self, role: str, messages: Sequence[Message]) -> Reply:
        model = self._door.world.models[role]
        if not hasattr(model, "chat"):  # a plain function from text to text
            return Reply(str(await self.effect(role, join_as_text(messages)) or ""))
        reply: Reply = await self.work(role, model.chat, messages)
        if role not in SOLVER_ROLES:
            reject_if_secret(reply.text)
        return reply

    async def work(self, role: str, function: Callable[..., Any], *arguments: Any) -> Any:
        meter = CallMeter(self._door.accounts, self._tab, role, None)
        return await self._door.call(self._tab, role, meter, function, *arguments)

    async def solve(self, artifact: Artifact, task: Task) -> str:
        again = _UnrecordedRunContext(self._door, self._tab, self.tasks, self.seed)
        return await self._door.world.solver(artifact, task, again)

    async def evaluate(
        self, artifact: Artifact, cases: Sequence[int], tidy: Callable[[str], str] | None = None
    ) -> tuple[Rollout, ...]:
        if len(cases) == 1:
            return (await self._rollout(artifact, cases[0], tidy),)
        return tuple(await asyncio.gather(*(self._rollout(artifact, n, tidy) for n in cases)))

    async def _rollout(
        self, artifact: Artifact, case: int, tidy: Callable[[str], str] | None
    ) -> Rollout:
        task = self.tasks[case]
        try:
            output = await self._door.world.solver(artifact, task, self)
            if tidy:
                text = tidy(output)
                output = output.with_text(text) if isinstance(output, Output) else text
            score = await self.score(task, output)
        except Rejected as fault:
            return Rollout(case, "failed" if fault.reason == "failed" else "lost", error=str(fault))
        return Rollout(case, "ok", truncate(redact(str(output)), KEPT_CHARS), score)

    async def score(self, task: Task, output: str, reward: Reward | None = None) -> Score:
        safe = redact(output)

        def where() -> str:
            return f"on the task {one_line(task.prompt)!r} and the output {one_line(safe)!r}"

        try:
            given = await self.work("reward", reward or self._door.world.reward, task, output)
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
        done = output.trace if isinstance(output, Output) else ""
        feedback, trace = (
            truncate(redact("" if t is None else str(t)), KEPT_CHARS)
            for t in (score.feedback, score.trace or done)
        )
        if safe != output:  # the feedback may quote a part of the secret, which redaction misses
            feedback = "The output holds a secret."
        return Score(float(score.reward), feedback, metrics, trace, score.component)


class _UnrecordedRunContext(StepContext):
    async def effect(self, name: str, *arguments: Any) -> Any:
        if name != "run":
            return await super().effect(name, *arguments)
        value = await self.work(name, self._door.world.effects[name], *arguments)
        return read_output(json.loads(redact(dump_reply(name, value))))
