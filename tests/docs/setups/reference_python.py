"""The first example keeps its start, and counts every token."""

from contextlib import contextmanager

from tests import toy
from tests.docs.pages import read_python


@contextmanager
def set_up(session):
    names, server = {}, session.server
    exec(read_python("docs/reference/python.md")[0], names)
    result = names["result"]
    assert result.rendered.startswith("You are a helpful assistant.")
    assert (result.usage.calls, result.usage.tokens) == (len(server.requests), server.tokens)
    assert result.final_reward == 1
    log = toy.git(result.run_dir, "log", "stable")
    assert all(f'Add "Handle {name}."\n    \n    Estimated effect' in log for name in toy.COLOURS)
    yield
    assert all(session.names[name].usage.calls for name in ("nightly", "prompt", "program"))
    assert session.names["improved"].final_reward == 1
