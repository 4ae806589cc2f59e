import fcntl
import gc
import inspect
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from evograft.cli.app import run
from evograft.core.artifact import digest
from tests import toy
from tests.servers import ModelServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

PROVIDER_PREFIXES = (
    "ANTHROPIC_", "AWS_", "AZURE_", "CLOUD_ML_", "GEMINI_", "GOOGLE_", "OLLAMA_", "OPENAI_",
    "OPENROUTER_", "VERTEX_", "MLFLOW_", "OTEL_", "VLLM_",
)  # fmt: skip


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    """No test writes into the checkout, or finds a real provider's settings."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(PROVIDER_PREFIXES)]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
    # With these, the clouds' SDKs ask no metadata server for credentials.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "no-credentials.json"))


@pytest.fixture(autouse=True)
def without_the_memory_extra(request, monkeypatch):
    """A quick test downloads no model, whatever is installed."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setitem(sys.modules, "sentence_transformers", None)


@pytest.fixture(autouse=True)
def with_each_tiny_model_built_once(request, monkeypatch):
    """That takes minutes, so pytest's cache keeps them until their code changes."""
    if not request.node.get_closest_marker("slow"):
        return
    from evograft.demos import tiny_network, tiny_shop, tiny_sums

    code = "".join(inspect.getsource(each) for each in (tiny_sums, tiny_shop, tiny_network))
    home = request.config.cache.mkdir(f"tiny-{digest(code)}")

    def build_model(name, *recipe):
        with (home / name).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return tiny_network.build_model(name, *recipe)

    monkeypatch.setattr(tiny_network, "HOME", home)
    for module in (tiny_sums, tiny_shop):
        monkeypatch.setattr(module, "build_model", build_model)


@pytest.fixture
def server(monkeypatch):
    """A provider on loopback, which the environment names. Set its `answer` for another model."""
    with ModelServer(toy.answer) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def session(server, monkeypatch, tmp_path_factory):
    """A reader of the manual, in a folder that holds `examples/`."""
    from tests.docs import model
    from tests.docs.pages import ROOT
    from tests.docs.session import Session
    from tests.rows_server import RowsServer

    shutil.copytree(ROOT / "examples", "examples")
    server.answer = model.answer
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with RowsServer([{"question": t.prompt, "answer": t.gold} for t in toy.tasks(50)]) as hub:
        monkeypatch.setenv("HF_DATASETS_SERVER", hub.url)
        yield Session(server, monkeypatch, tmp_path_factory.mktemp("shell"))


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


def pytest_runtest_setup():
    """Collecting garbage during a test is slow if every library has to be searched."""
    gc.collect()
    gc.freeze()


def pytest_configure():
    """A background job may ignore these, and the commands under test would inherit that."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
