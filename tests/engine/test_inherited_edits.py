"""Whatever the earlier run wrote and the user changed, the old edits add up to the start."""

import tempfile
from contextlib import chdir
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evograft import SingleSlot
from evograft.build import build
from evograft.config import TaskRunConfig
from evograft.engine.inheritance import INHERITANCE
from tests import toy

pytestmark = pytest.mark.thorough

THEIRS = "Mine.", "- my item", "", "# Mine", "mine, with no full stop"


@pytest.fixture(scope="module")
def earlier():
    def propose(text, task, *_):
        return f"{text}\n{toy.rule(task)}"

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        start = SingleSlot("Be safe.\n\n# Rules")
        yield toy.go(strategy=start, propose=propose, run_dir=Path(folder, "run"))


@settings(max_examples=40)
@given(data=st.data())
def test_no_line_of_the_users_is_in_an_old_edit(earlier, data):
    lines = [line for line in earlier.rendered.split("\n") if data.draw(st.integers(0, 3))]
    for line in data.draw(st.lists(st.sampled_from(THEIRS), min_size=1, max_size=4)):
        lines.insert(data.draw(st.integers(0, len(lines))), line)
    arguments = toy.arguments(strategy=SingleSlot("\n".join(lines)), from_run=earlier.run_dir)
    run = build(TaskRunConfig(**arguments))
    search = run.facts[INHERITANCE].search
    versions = [search.base, *(after for old, _, after in search.versions() if old.in_start)]
    assert versions[-1] == run.start
    assert [each for each in search.base["prompt"].split("\n") if each and each in THEIRS] == [
        each for each in lines if each and each in THEIRS
    ]
