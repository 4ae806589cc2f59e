"""A simulated model that knows one better packing, and gives it in the form that is asked for."""

from contextlib import contextmanager
from pathlib import Path

from tests.docs import model
from tests.programs.toy import current, fenced

GRID = """\
    grid = [(0.1 + i % 5 / 5, 0.1 + i // 5 / 5, 0.1 - 1e-12) for i in range(25)]
    return [*grid, (0.2, 0.2, 0.04)]"""


def rewrite_body(prompt, body, idea):
    """Replaces what follows the docstring of the program's first function."""
    program = current(prompt)
    old = program.partition("\ndef ")[2].split('"""\n', 1)[1].partition("\n\n")[0].rstrip()
    if "<<<<<<< SEARCH" in prompt:
        return f"{idea}\n<<<<<<< SEARCH\n{old}\n=======\n{body}\n>>>>>>> REPLACE"
    return f"{idea}\n{fenced(program.replace(old, body))}"


def answer(prompt):
    if "26 circles" not in prompt:
        return model.answer(prompt)
    return rewrite_body(prompt, GRID, "Use a grid of 25, and put one more circle in a gap.")


@contextmanager
def set_up(session):
    session.server.answer = answer
    yield
    assert GRID in Path("circle_packing/program.py").read_text()
