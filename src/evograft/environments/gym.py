"""The adapter for Gymnasium."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evograft.core.chat import Tool, format_tool_result
from evograft.core.errors import InputError, missing_extra
from evograft.core.task import Score, Task, column_value
from evograft.environments.base import Environment

SEEDS = 100
UNLIMITED_GAME_STEPS = 200  # for a game that sets no limit of its own
_HIGHLIGHT = re.compile(r"\x1b\[4\dm(?:\x1b\[[\d;]*m)*(.)")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LAKE = (
    "0 is left, 1 down, 2 right and 3 up, but the ice may carry you sideways. You are in brackets. "
    "Reach G, and avoid each H."
)
_CLIFF = "0 is up, 1 right, 2 down and 3 left. You are x. Reach T quickly, and avoid each C."
_CAR = "You see the car's position and speed. Rock it up the hill on the right."
_RULES = {
    "Acrobot": "0, 1 and 2 apply a torque of -1, 0 and 1. You see the cosine and sine of two "
    "joints' angles, then their speeds. Swing the tip above the bar quickly.",
    "Blackjack": "0 sticks and 1 hits. You see your sum, the dealer's card and 1 for a usable ace.",
    "CartPole": "0 pushes left and 1 right. You see the cart's position and speed, and the pole's "
    "angle and its speed. Keep the pole up.",
    "CliffWalking": _CLIFF,
    "CliffWalkingSlippery": f"{_CLIFF} You may slip sideways.",
    "FrozenLake": _LAKE,
    "FrozenLake8x8": _LAKE,
    "MountainCar": f"0 accelerates left, 1 coasts and 2 accelerates right. {_CAR}",
    "MountainCarContinuous": f"It is the force to the right, in a list. {_CAR}",
    "Pendulum": "It is a torque, in a list. You see the cosine and sine of the angle from upright, "
    "and its speed. Hold the pendulum upright.",
    "Taxi": "0 is south, 1 north, 2 east, 3 west, 4 picks up and 5 drops off. The taxi is in "
    "brackets, and cannot cross a |.",
}
# The total rewards of poor and of good play, where a game gives no threshold above 0.
_RETURNS = {
    "Acrobot": (-500, -100),
    "Blackjack": (-1, 1),
    "CliffWalking": (-200, -13),
    "CliffWalkingSlippery": (-200, -13),
    "MountainCar": (-200, -110),
    "Pendulum": (-1200, -150),
}


class Gym(Environment):
    """A Gymnasium game as an environment. A task's `seed` column seeds it.

    Args:
        name: The game's id.
        actions: A name for each action of a discrete space.
        describe: Turns an observation into text.
        returns: The total rewards that score 0 and 1. They default to 0 and the game's threshold,
            or to our own for those of Gymnasium's games that have none.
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
            if "ansi" in self._env.metadata.get("render_modes", ()) and not self._env.render_mode:
                self._env.close()
                options["render_mode"] = "ansi"
                self._env = gymnasium.make(name, **options)
        except (gymnasium.error.Error, TypeError, ImportError) as error:
            raise InputError(f"Gymnasium cannot make {name!r}. {error}") from None
        self._name, self._actions, self._describe = name, [*actions], describe
        self._space: Any = self._env.action_space
        self._discrete = isinstance(self._space, gymnasium.spaces.Discrete)
        if actions and not (self._discrete and len(actions) == getattr(self._space, "n", 0)):
            raise InputError(f"actions must give one name to each action of {self._space}.")
        spec = self._env.spec
        self._game = "" if spec.namespace else spec.name
        self._returns = returns or _RETURNS.get(self._game) or (0, spec.reward_threshold or 0)
        if self._returns[0] < 0:  # such a game scores only if it is played to its end
            self.max_steps = spec.max_episode_steps or UNLIMITED_GAME_STEPS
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
            board = _COLOUR.sub("", _HIGHLIGHT.sub(r"[\1]", str(self._env.render()))).strip()
            return f"{board}\n{self._describe_fare()}" if self._game == "Taxi" else board
        plain = self._env.observation_space.to_jsonable([self._observation])
        return f"Observation: {format_tool_result(plain)}"

    def tools(self) -> list[Tool]:
        shape: dict[str, Any] = {"enum": self._actions} if self._actions else {}
        if self._discrete and not shape:
            shape = {"type": "integer"}
        schema = {"type": "object", "properties": {"action": shape}, "required": ["action"]}
        about = f"Take one action from {self._space}. {_RULES.get(self._game, '')}".strip()
        return [Tool("move", about, schema, self._move)]

    def evaluate(self, task: Task, answer: str) -> Score:
        worst, best = self._returns
        scaled = min(1.0, max(0.0, (self._total - worst) / (best - worst)))
        said, metrics = f"The total reward was {self._total:g}.", {"return": self._total}
        if worst < 0 and not self.done:  # or, where moves cost, the best play would be to stop
            return Score(0, f"The game was not played to its end. {said}", metrics)
        return Score(scaled, said, metrics)

    def release(self) -> None:
        self._env.close()

    def _describe_fare(self) -> str:
        """Say in words what Taxi's map shows only in colour."""
        *_, passenger, destination = self._env.unwrapped.decode(self._observation)
        where = [*(f"at {stop}" for stop in "RGYB"), "in the taxi"][passenger]
        return f"The passenger is {where}, and is going to {'RGYB'[destination]}."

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
