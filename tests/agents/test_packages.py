import socket
import tarfile
from pathlib import Path

import pytest

from evograft import FileTree, Rejected, RunStopped
from evograft.agents import packages
from evograft.core.artifact import Artifact
from tests.agents.stage import agent
from tests.agents.wheels import publish, use_local_index


@pytest.fixture(autouse=True)
def index(monkeypatch):
    use_local_index(monkeypatch)


def refusal(*names):
    with pytest.raises(Rejected) as refused:
        packages.resolve_packages(names)
    assert not [*Path("cache").glob("*/*/*")]
    return refused.value.detail


@pytest.mark.parametrize(
    "name", ["-e", "--pre", "./x", "/x", "a==1", "a[b]", "a@file:x", "a b", ""]
)
def test_only_a_plain_name_reaches_pip(name):
    assert "plain name" in refusal(name)


@pytest.mark.thorough
def test_nothing_is_built_from_source_even_if_a_wheel_names_it_by_url():
    Path("raw").mkdir()
    Path("raw/pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    Path("raw/backend.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    with tarfile.open(archive := Path("wheels/raw-1.0.tar.gz").absolute(), "w:gz") as tar:
        tar.add("raw", "raw-1.0")
    publish("front", "1.0", "", f"raw @ {archive.as_uri()}")
    assert "no wheel of raw" in refusal("raw")
    assert "by its URL" in refusal("front")
    assert not Path("ran").exists()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("limit", "value", "said"),
    [("MAX_NAMED", 0, "at most 0"), ("MAX_MB", 0.01, "MB"), ("MAX_SECONDS", 0, "over 0 s")],
)
def test_an_install_has_limits(limit, value, said, monkeypatch):
    publish("large", "1.0", "#" * 20_000)
    monkeypatch.setattr(packages, limit, value)
    assert said in refusal("large")


def test_the_dependencies_have_a_limit_too():
    with pytest.raises(Rejected, match="41 packages"):
        packages.install_pins("\n".join(f"p{n}==1" for n in range(41)))


@pytest.mark.thorough
def test_offline_a_tool_whose_packages_are_missing_stops_the_agent_and_shows_no_key(monkeypatch):
    harness = {"tools/one.py": 'def one():\n    """One."""', "tools/one.pins.txt": "absent==1.0"}
    with socket.socket() as closed, agent(["one()"], None) as solver:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("PIP_INDEX_URL", f"http://hunter2@127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(RunStopped, match=r"one\.pins\.txt.*cannot be reached") as stopped:
            solver("Go.", harness)
    assert "hunter2" not in str(stopped.value)


def test_no_edit_may_list_packages_and_a_list_may_hold_no_option():
    Path("kit").mkdir()
    Path("kit/AGENTS.md").write_text("Go.")
    with pytest.raises(Rejected, match="lists packages"):
        FileTree("kit").check(Artifact({"AGENTS.md": "Go.", "tools/a.pins.txt": "b==1"}))
    with pytest.raises(Rejected, match="is not like name=="):
        packages.install_pins("a==1\n--no-binary=a")
