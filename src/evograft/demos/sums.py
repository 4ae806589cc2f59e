"""Arithmetic, with a simulated model that errs on large numbers but can write code for them."""

from __future__ import annotations

import operator
import re
from random import Random
from typing import Any

from evograft.core.task import Task
from evograft.demos.simulated import ToolScript, next_reply, python_block, tool_agent_arguments
from evograft.scoring import scorer

KINDS = {"product": ("{} * {}", operator.mul), "remainder": ("{} % {}", operator.mod)}
_ASKED = re.compile(r"What is the (product|remainder) of (\d+) and (\d+)\?")
_SETTINGS: dict[str, dict[str, Any]] = {
    "alita": {"validation": 4},
    "alita-g": {"embedder": "none", "validation": 4},
    "adas": {"generations": 2},
    "aflow": {"rounds": 3, "validation": 16},
    "sica": {"iterations": 2, "validation": 16},
    "godel-agent": {"iterations": 2},
}


def _write_tool(kind: str) -> str:
    head = f'def {kind}(a: int, b: int) -> int:\n    """The {kind} of two whole numbers."""'
    return python_block(f"{head}\n    return {KINDS[kind][0].format('a', 'b')}")


def _write_agent(prompt: str) -> str:
    """Computes only products in Python, or everything if the prompt shows such an agent."""
    lines = ['expression = world.ask(f"Write this as a Python expression. {task}")']
    if "eval(expression)" not in prompt:
        lines[:0] = ['if "product" not in task:', "    return world.act(task)"]
    return "\n    ".join(["def solve(task, world):", *lines, "return eval(expression)"])


def _answer_without_code(kind: str, a: str, b: str) -> str:
    return str(KINDS[kind][1](int(a), int(b)) + (int(a) > 99))


def _with_tools(prompt: str, kind: str, a: str, b: str) -> ToolScript:
    has_tool = f"- {kind}(" in prompt
    return (yield f"{kind}({a}, {b})") if has_tool else _answer_without_code(kind, a, b)


def reply(prompt: str) -> str:
    if "request to the programmer" in prompt:
        return "Have Python do the arithmetic."
    if "Add a comment" in prompt:
        return '<file name="notes.py">\n# It answers questions.\n</file>'
    if "<evaluate/>" in prompt:
        if "read agent.py" not in prompt:
            return '<read name="agent.py"/>'
        return f'<patch name="agent.py">\n{_write_agent("eval(expression)")}\n</patch>\n<evaluate/>'
    if '<file name="NAME">' in prompt:
        return f'<file name="agent.py">\n{_write_agent(prompt)}\n</file>'
    if "all of agent.py" in prompt:
        seen = prompt.partition("<your_design>")[0]
        idea = f"Compute {'everything' if 'eval(expression)' in seen else 'products'} in Python."
        return f"<idea>{idea}</idea><change>{idea}</change>\n{python_block(_write_agent(seen))}"
    kind, a, b = _ASKED.findall(prompt)[-1]
    if "Would a tool" in prompt:
        return "NONE" if f"\n{kind}: " in prompt else _write_tool(kind)
    if "Make it general" in prompt:
        return "DUPLICATE" if f"\n{kind}: " in prompt else "NONE"
    if "Python expression" in prompt:
        return KINDS[kind][0].format(a, b)
    if "You have these tools" in prompt:
        return next_reply(_with_tools(prompt, kind, a, b), prompt)
    return _answer_without_code(kind, a, b)


def tasks() -> list[Task]:
    random, made = Random(0), []
    for number in range(60):
        kind = [*KINDS][number % 2]
        pair = random.randint(20, 99) * (1 if number % 5 == 0 else 1_009), random.randint(11, 99)
        made.append(Task(f"What is the {kind} of {pair[0]} and {pair[1]}?", KINDS[kind][1](*pair)))
    return made


def arguments(method: str) -> dict[str, Any]:
    calls = 300 if method == "alita-g" else 800
    more = {"reward": scorer("number"), "settings": _SETTINGS.get(method), "max_calls": calls}
    return tool_agent_arguments(reply, None, tasks(), **more)
