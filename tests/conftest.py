import os
import signal
import sys

import pytest
from hypothesis import settings

from evograft.cli.app import run
from tests import toy
from tests.servers import ModelServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    """No test writes into the checkout, or finds a real provider's settings."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_"))]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def without_the_memory_extra(request, monkeypatch):
    """A quick test downloads no model, whatever is installed."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setitem(sys.modules, "sentence_transformers", None)


@pytest.fixture
def server(monkeypatch):
    """A provider on loopback, which the environment names. Set its `answer` for another model."""
    with ModelServer(toy.answer) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def cli(monkeypatch, capsys):
    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["evograft", *map(str, arguments)])
        with pytest.raises(SystemExit) as leaving:
            run()
        printed = capsys.readouterr()
        assert leaving.value.code == status, printed.err
        return printed

    return call


def pytest_configure():
    """A background job may ignore these, and the commands under test would inherit that."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
