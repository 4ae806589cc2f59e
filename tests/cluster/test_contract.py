import pytest

from evograft.executors import Ray, Threads
from evograft.testing import ExecutorContract


class TestThreads(ExecutorContract):
    @pytest.fixture
    def executor(self):
        return Threads()


@pytest.mark.slow
class TestRay(ExecutorContract):
    @pytest.fixture
    def executor(self, nodes):
        return Ray()
