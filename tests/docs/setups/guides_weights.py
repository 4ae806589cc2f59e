"""The page trains a real model, whose adapter then answers with a label."""

from contextlib import contextmanager

from tests.docs.model import LABELS
from tests.methods.as_a_user import run_in_this_process


@contextmanager
def set_up(session):
    session.handlers["^evograft "] = run_in_this_process
    yield
    assert session.names["label"] in LABELS.values()
    assert session.names["opposite"]
    assert not session.server.requests
