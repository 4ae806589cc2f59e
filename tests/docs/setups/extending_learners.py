"""The page's learner is installed, and trains with its own advantages."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.methods.as_a_user import install_method, run_in_this_process
from tests.training.classroom import orders


@contextmanager
def set_up(session):
    def install_and_run(line):
        install_method(session.monkeypatch, "rloo", "rloo:METHOD", Path("rloo.py").read_text())
        return run_in_this_process(line)

    session.handlers["^evograft demo"] = install_and_run
    yield
    assert [*Path("runs/rloo/weights").glob("*/adapter_model.safetensors")]
    _, examples = orders("runs/rloo")[0]
    sevenths = [7 * each.advantage for each in examples]  # each is compared with 7 others
    assert any(sevenths)
    assert sevenths == pytest.approx([*map(round, sevenths)])
