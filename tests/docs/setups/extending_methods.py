"""The page's package is installed, and each of its three methods finds a gain."""

import re
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

from evograft.demos.simulated import last_block
from tests.docs import model
from tests.methods.as_a_user import install_method

CODE = 'def multiply(a: int, b: int) -> int:\n    """Multiply two numbers."""\n    return a * b'


def answer(prompt):
    """It rewrites a prompt with the rules that it lacks, and multiplies only with a tool."""
    if "whole new text" in prompt:
        rules = re.findall("<add>(.*?)</add>", model.reflect_on_messages(prompt))
        return "<new>{}</new>".format("\n".join([last_block("instructions", prompt), *rules]))
    if "Write a Python function" in prompt:
        return f'```python\n{CODE}\n```\n<arguments>{{"a": 2, "b": 3}}</arguments>'
    if not (asked := re.search(r"(\d+) times (\d+)", prompt)):
        return model.answer(prompt)
    if found := re.search(r"Result: (\d+)", prompt):
        return f"Answer: {found[1]}"
    return f"Call: multiply({asked[1]}, {asked[2]})" if "multiply(" in prompt else "A million."


@contextmanager
def set_up(session):
    def install(_):
        project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
        ((name, target),) = project["entry-points"]["evograft.methods"].items()
        install_method(session.monkeypatch, name, target, Path("climb.py").read_text())

    session.server.answer, session.handlers["^pip install"] = answer, install
    yield
    sys.modules.pop("climb", None)
    result = session.names["result"]
    assert (result.baseline_reward, result.final_reward, result.verdict) == (0, 1, "improved")
    assert "tools/multiply.py" in result.rendered
    assert session.names["best"].final_reward == 2
