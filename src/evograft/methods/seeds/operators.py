"""Steps to build a workflow from."""

import subprocess
import sys
from collections import Counter
from typing import Any


def generate(world: Any, prompt: str) -> str:
    """An answer, by the agent's instructions and with its tools."""
    return str(world.act(prompt))


def reason(world: Any, task: str) -> str:
    """Working, step by step."""
    return str(world.ask(f"{task}\n\nWork through this one step at a time."))


def review(world: Any, task: str, draft: str) -> str:
    """The faults of a draft."""
    return str(world.ask(f"{task}\n\nA draft answer: {draft}\n\nName its faults, if it has any."))


def revise(world: Any, task: str, draft: str, faults: str) -> str:
    """The draft, mended."""
    return generate(world, f"{task}\n\nA draft: {draft}\nIts review: {faults}\nAnswer afresh.")


def ensemble(answers: list[str]) -> str:
    """The most common answer."""
    return Counter(answer.strip() for answer in answers).most_common(1)[0][0]


def program(world: Any, task: str) -> str:
    """What a program that is written for the task prints, or its error."""
    reply = world.ask(f"{task}\n\nWrite a Python program that prints the answer and no more.")
    code = reply.split("```")[1].removeprefix("python") if "```" in reply else reply
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    return done.stdout.strip() or done.stderr[-500:]
