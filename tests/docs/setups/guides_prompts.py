"""The manual's model, whose first rule for noise also covers faults that can be heard."""

from contextlib import contextmanager

from tests.docs import model

FAULTS = "The boiler is banging and smells of gas.", "The fuse box is buzzing and feels hot."
BROAD = model.MISTAKES["noise"][1]
NARROW = "Sounds from neighbours are noise. Sounds from a fault are a repair."


def answer(prompt):
    if "<case>" in prompt and "broke must-pass case" in prompt and NARROW not in prompt:
        return f"<add>{NARROW}</add>"
    if prompt.rstrip().endswith(FAULTS):
        return "noise" if BROAD in prompt else "repair"
    if "repair, payment, noise or parking" not in prompt:
        return "Thank you for your message."
    return model.answer(prompt.replace(NARROW, BROAD))


@contextmanager
def set_up(session):
    session.server.answer = answer
    yield
    assert session.names["route"]("Where can my visitors park?") == "parking"
