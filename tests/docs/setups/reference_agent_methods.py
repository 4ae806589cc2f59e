"""A model that cancels an order. `tests/methods` runs `World` and the coding agent in full."""

from contextlib import contextmanager


def answer(prompt):
    return "It is cancelled." if '"cancelled"' in prompt else "Call: cancel_order(101)"


@contextmanager
def set_up(session):
    session.server.answer = answer
    yield
    assert any('"cancelled"' in each.prompt for each in session.server.requests)
