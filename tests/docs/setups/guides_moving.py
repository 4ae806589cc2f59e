"""The OpenEvolve project is the packing of the guide to programs."""

from contextlib import contextmanager
from pathlib import Path

from tests.docs.setups.guides_programs import GRID, answer


@contextmanager
def set_up(session):
    session.server.answer = answer
    yield
    assert GRID in Path("runs/packing/best/best_program.py").read_text()
