import tempfile

import pytest

from tests.cluster.nodes import Nodes


@pytest.fixture(scope="session")
def _nodes(tmp_path_factory, pytestconfig):
    nodes = Nodes(tmp_path_factory.getbasetemp(), pytestconfig.cache.mkdir("any").parent)
    yield nodes
    nodes.close()


@pytest.fixture
def nodes(_nodes, monkeypatch, tmp_path_factory):
    """A head and the nodes `one` and `two`. No disk is shared, not even for temporary files."""
    for name in {"one", "two"} - {*_nodes.running}:
        _nodes.add(name)
    scratch = str(tmp_path_factory.mktemp("t"))
    for name, value in (_nodes.variables | {"TMPDIR": scratch}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tempfile, "tempdir", scratch)
    return _nodes
