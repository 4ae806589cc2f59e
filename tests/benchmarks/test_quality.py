import tempfile

import pytest

from benchmarks.ablation import ABLATIONS, without
from benchmarks.quality import measure, quality_of
from benchmarks.worlds import START


@pytest.mark.thorough
def test_a_run_is_scored_against_the_truth_and_leaves_nothing_behind(tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    # With more workers, their threads draw the world's dice in an order that varies.
    run = measure("small", 400, seed=0, asynchronous=False, n_workers=1)
    assert 200 < run["calls"] <= 400
    assert 0.5 < run["quality"] < 0.95  # the start's is 0.1
    assert run["verdict"] == "improved"
    assert run["chars"] > len(START)
    assert not [*here.iterdir(), *scratch.iterdir()]


def test_the_start_comes_back_where_every_lesson_is_ruinous():
    run = measure("small", 200, 0, {"mix": (0, 0, 0, 0, 1), "harm": 1}, asynchronous=False)
    assert (run["verdict"], run["covered"]) == ("unchanged", True)
    assert run["quality"] == pytest.approx(0.1)


@pytest.mark.parametrize("name", ABLATIONS)
def test_each_ablation_runs(name):
    assert without(name, "small", 60, seed=0)["calls"] <= 60


def test_quality_comes_with_its_standard_error():
    assert quality_of([{"quality": 0.2}, {"quality": 0.4}]) == "0.300 ± 0.100"
    assert quality_of([{"quality": 0.2}]) == "0.200"
