from typing import Any


def solve(task: str, world: Any) -> Any:
    return world.act(task)
