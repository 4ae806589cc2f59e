"""Environments on OpenEnv's own server, each under a path. It prints its port."""

import socket

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core import env_server as openenv
from pydantic import field_validator


class Push(openenv.Action):
    """Add an amount to the total."""

    amount: int

    @field_validator("amount")
    @classmethod
    def is_lucky(cls, amount):
        if amount == 13:
            raise ValueError("unlucky")
        return amount


class Seen(openenv.Observation):
    total: int
    target: int


class Counter(openenv.Environment):
    """Reach the target. `prize` is the reward for that, and `cost` is taken for any other step."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = openenv.State()

    def reset(self, seed=None, index=None, prize=1, cost=0):
        if not isinstance(prize, int):
            raise ValueError("The prize is a number.")
        self.total, self.prize, self.cost = 0, prize, cost
        self.target = seed % 10 + 1 if index is None else 100 + index
        return Seen(total=0, target=self.target, metadata={"solution": "hidden"})

    def step(self, action):
        if action.amount < 0:
            raise ValueError("It only goes up.")
        self.total += action.amount
        won = self.total == self.target
        reward = self.prize if won else -self.cost
        return Seen(total=self.total, target=self.target, reward=reward, done=won)


class Listed(Counter):
    def list_splits(self):
        return ["train", "test"]

    def list_tasks(self, split):
        return [{"question": f"Do {split} {n}.", "answer": "hidden"} for n in range(3)]


class Notes(openenv.MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = openenv.State()

    def __init__(self):
        tools = FastMCP("notes")

        @tools.tool
        def write(text: str) -> str:
            """Write a note."""
            self.notes.append(text)
            return " ".join(self.notes)

        super().__init__(tools)

    def reset(self, **_):
        self.notes = []
        return openenv.Observation(metadata={"goal": "Write two notes."})

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        observation.reward = observation.done = len(self.notes) == 2
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError


class OwnCall(openenv.CallToolAction):
    pass


app = FastAPI()
for path, (kind, action, observation, sessions) in {
    "counter": (Counter, Push, Seen, 64),
    "single": (Counter, Push, Seen, 1),
    "listed": (Listed, Push, Seen, 64),
    "notes": (Notes, openenv.CallToolAction, openenv.CallToolObservation, 64),
    "own": (Notes, OwnCall, openenv.CallToolObservation, 64),
}.items():
    app.mount(f"/{path}", openenv.create_app(kind, action, observation, None, sessions))

listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
