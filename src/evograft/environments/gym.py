"""The adapter for Gymnasium."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evograft.core.chat import Tool, format_tool_result
from evograft.core.errors import InputError, missing_extra
from evograft.core.task import Score, Task, column_value
from evograft.environments.base import Environment

SEEDS = 100


class Gym(Environment):
    """A Gymnasium game as an environment. A task's `seed` column seeds it.

    Args:
        name: The game's id.
        actions: A name for each action of a discrete space.
        describe: Turns an observation into text.
        returns: The total rewards that score 0 and 1. They default to 0 and the game's threshold.
        **options: Passed to `gymnasium.make`.

    Example:
        ToolAgent(model, partial(Gym, "FrozenLake-v1", actions=["left", "down", "right", "up"]))
    """

    def __init__(
        self,
        name: str,
        *,
        actions: Sequence[str] = (),
        describe: Callable[[Any], str] | None = None,
        returns: tuple[float, float] | None = None,
        **options: Any,
    ) -> None:
        try:
            import gymnasium
        except ImportError:
            raise missing_extra("A Gymnasium environment", "gym") from None
        try:
            self._env: Any = gymnasium.make(name, **options)
        except (gymnasium.error.Error, TypeError, ImportError) as error:
            raise InputError(f"Gymnasium cannot make {name!r}. {error}") from None
        self._name, self._actions, self._describe = name, [*actions], describe
        self._space: Any = self._env.action_space
        self._discrete = isinstance(self._space, gymnasium.spaces.Discrete)
        if actions and not (self._discrete and len(actions) == getattr(self._space, "n", 0)):
            raise InputError(f"actions must give one name to each action of {self._space}.")
        self._returns = returns or (0, getattr(self._env.spec, "reward_threshold", 0) or 0)
        if self._returns[0] >= self._returns[1]:
            raise InputError(
                f"{name} does not say what a good total reward is. "
                f"Give the worst and the best: partial(Gym, {name!r}, returns=(-200, 0))."
            )

    def tasks(self) -> list[Task]:
        goal = f"Play {self._name} for the highest total reward."
        return [Task(f"{goal} This is game {n}.", fields={"seed": n}) for n in range(SEEDS)]

    def create(self, task: Task) -> None:
        seed = int(column_value(task, "seed", zlib.crc32(task.prompt.encode())))
        self._observation, self._total = self._env.reset(seed=seed)[0], 0.0

    def observe(self) -> str:
        if self._describe:
            return self._describe(self._observation)
        if self._env.render_mode == "ansi":
            return str(self._env.render())
        plain = self._env.observation_space.to_jsonable([self._observation])
        return f"Observation: {format_tool_result(plain)}"

    def tools(self) -> list[Tool]:
        shape: dict[str, Any] = {"enum": self._actions} if self._actions else {}
        if self._discrete and not shape:
            shape = {"type": "integer"}
        schema = {"type": "object", "properties": {"action": shape}, "required": ["action"]}
        return [Tool("move", f"Take one action from {self._space}.", schema, self._move)]

    def evaluate(self, task: Task, answer: str) -> Score:
        worst, best = self._returns
        scaled = min(1.0, max(0.0, (self._total - worst) / (best - worst)))
        return Score(scaled, f"The total reward was {self._total:g}.", {"return": self._total})

    def release(self) -> None:
        self._env.close()

    def _move(self, arguments: Mapping[str, Any]) -> str:
        given = arguments.get("action")
        if given in self._actions:
            given = int(self._space.start) + self._actions.index(given)
        try:
            (action,) = [given] if self._discrete else self._space.from_jsonable([given])
            allowed = self._space.contains(action)
        except (TypeError, ValueError, KeyError):
            allowed = False
        if not allowed:
            raise ValueError(f"The action must be in {self._actions or self._space}.")
        self._observation, reward, terminated, truncated, _ = self._env.step(action)
        self._total += float(reward)
        self.done = bool(terminated or truncated)
        return f"{self.observe()}\nReward: {float(reward):g}"
