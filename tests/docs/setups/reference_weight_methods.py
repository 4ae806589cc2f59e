"""The page's profile is one that AgentEvolver reads."""

from contextlib import contextmanager

from evograft.methods.weights.synthetic_tasks import read_profile


@contextmanager
def set_up(session):
    yield
    assert "allows cancel" in str(read_profile("profile.json"))
