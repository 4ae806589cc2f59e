import pytest

from evograft.demos.tiny import network


@pytest.fixture(scope="session")
def demo_home(tmp_path_factory, worker_id):
    own = tmp_path_factory.getbasetemp()
    return (own if worker_id == "master" else own.parent) / "demos"


@pytest.fixture(autouse=True)
def with_each_tiny_model_built_once(demo_home, monkeypatch):
    monkeypatch.setattr(network, "HOME", demo_home)
