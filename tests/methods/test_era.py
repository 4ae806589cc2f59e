import math
from random import Random

import pytest

from evograft.methods.programs.era import EraArchive
from tests.methods.lab import Lab, Talker, run


@pytest.mark.parametrize("seed", range(5))
def test_an_increasing_rescaling_of_scores_leaves_the_choices_unchanged(seed):
    dice = Random(seed)
    scores = [dice.gauss(0, 1) for _ in range(60)]

    def parents(rescale):
        choices = Lab(EraArchive(), rescale(0)).grow(*map(rescale, scores))
        return [choice.parent for choice in choices]

    assert parents(float) == parents(lambda s: math.exp(9 * s)) == parents(lambda s: s / 1e6 - 7)
    assert parents(float) != parents(lambda s: -s)


def test_a_crash_counts_as_a_node_and_every_ancestor_gains_a_visit():
    lab = Lab(EraArchive())
    assert lab.archive.puct_scores(lab.population) == {0: 0.5 + 1 / 2}
    lab.grow(1, None)  # the start has 3 visits, its child 2, and the crash 1
    prior = math.sqrt(6) / 3
    expected = {2: 0 + prior / 2, 0: 0.5 + prior / 4, 1: 1 + prior / 3}
    assert lab.archive.puct_scores(lab.population) == pytest.approx(expected)


def test_an_interior_node_is_expanded_again():
    assert [choice.parent for choice in Lab(EraArchive()).grow(5, 1, 2, 9, 0)] == [0, 1, 1, 1, 4]


def test_it_asks_for_whole_programs_and_keeps_worse_ones():
    result = run("era", model := Talker(["x = 5", "x = -1"]), 2)
    assert result.outcomes() == {"committed": 1, "kept": 1}
    assert not model.asked("SEARCH")
    assert "score = 5" in model.prompts[1]
