"""Fitting a polynomial to the sine, with a simulated model that adjusts one coefficient."""

from __future__ import annotations

import re
from pathlib import Path
from random import Random
from typing import Any

START = """\
A = 0.5
B = 0.0
C = 0.0


def sine(x):
    return A * x + B * x**3 + C * x**5
"""
_WANTED = {"A": 1.0, "B": -1 / 6, "C": 1 / 120}
_PROGRAM = re.compile(r"# The current program\n```python\n(.*?)```", re.DOTALL)


def arguments() -> dict[str, Any]:
    """Returns the arguments of `evolve_program`."""
    random = Random(0)

    async def model(prompt: str) -> str:
        return _reply(prompt, random)

    return {
        "start": START,
        "evaluate": Path(__file__).with_name("evaluator.py"),
        "model": model,
        "goal": "Approximate the sine from 0 to 1.5 by a polynomial.",
        "embedder": None,
        "max_calls": 60,
        "n_workers": 3,
        "evaluators": 2,
        "asynchronous": False,
    }


def _reply(prompt: str, random: Random) -> str:
    """Makes a noisy guess. One in ten calls a function that does not exist."""
    program, name = _PROGRAM.findall(prompt)[-1], random.choice([*_WANTED])
    if "APPROVED" in prompt:
        return "APPROVED"
    if "Write no code" in prompt:
        return f"The term {name} is furthest off.\nRating: {random.randrange(100)}"
    if "tuned(" in program:
        return f"Drop the missing helper.\n```python\n{program.replace('tuned(', '(')}```"
    old = float(re.findall(rf"^{name} = \(?([-\d.]+)", program, re.MULTILINE)[0])
    new = f"{old + random.gauss(0.7, 0.6) * (_WANTED[name] - old):.5f}"
    new = f"tuned({new})" if random.random() < 0.1 else new
    program = re.sub(rf"^{name} = .*", f"{name} = {new}", program, flags=re.MULTILINE)
    return f"Set {name} to {new}.\n```python\n{program}```"
