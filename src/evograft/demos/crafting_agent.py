"""A simulated player of the crafting world. It can write one recipe at a time, and plan none."""

from __future__ import annotations

import re
from typing import Any

from evograft.demos.simulated import (
    ToolScript,
    find_task,
    last_block,
    next_reply,
    python_block,
    tool_agent_arguments,
)
from evograft.environments.crafting import RECIPES

BUGGY_ITEM = "table"  # the first program for it leaves out the planks


def _play(prompt: str) -> ToolScript:
    count, item = find_task(prompt).strip(".").split()[1:]
    yield f"get_{item}({count})" if f"- get_{item}(" in prompt else f"gather('{item}', {count})"
    return None


def _write_program(item: str, careless: bool) -> str:
    uses, needs = RECIPES[item]
    lines = [f'"""Get {item}."""']
    if needs:
        lines += [f'if env.count("{needs}") == "0":', f"    get_{needs}(env)"]
    # A part that is made from another part comes first, or it would consume that part.
    for part in () if careless else sorted(uses, key=[*RECIPES].index, reverse=True):
        lines.append(f"get_{part}(env, {uses[part]} * count)")
    lines.append(f'env.{"craft" if uses else "gather"}("{item}", count)')
    return "\n    ".join([f"def get_{item}(env, count: int = 1) -> None:", *lines])


def reply(prompt: str) -> str:
    if "You have these tools" in prompt:
        return next_reply(_play(prompt), prompt)
    if "<goal>..." in prompt:
        done = re.findall(r"Get 1 (\w+)", last_block("done", prompt) or "")
        return f"<goal>Get 1 {next((i for i in RECIPES if i not in done), 'wood')}.</goal>"
    item = (last_block("goal", prompt) or "").strip(".").split()[-1]
    if "<verdict>" in prompt:
        held = re.search(rf"\d {item}\b", last_block("state", prompt) or "")
        return f"<verdict>{'yes' if held else 'no'}</verdict>"
    return python_block(_write_program(item, item == BUGGY_ITEM and "<error>" not in prompt))


def arguments(method: str) -> dict[str, Any]:
    return tool_agent_arguments(
        reply, "crafting", settings={"iterations": len(RECIPES), "embedder": "none"}
    )
