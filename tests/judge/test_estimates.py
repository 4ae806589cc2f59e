"""The corrected interval covers the true gain, and padding is not "improved"."""

import pytest

from benchmarks.judge import KINDS, SCENARIOS, measure_sets
from evograft.core.calibration import GradedAnswer, measure_agreement
from evograft.engine.balance import compare_rewards
from evograft.engine.labelling import correct_by_calibration, correct_by_sample


def compare(pairs):
    return compare_rewards((), range(1_000), (), pairs)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["padding", "true gain", "both", "fair judge, gain"])
def test_both_corrections_cover_the_truth_and_keep_a_true_gain(name, kind):
    judged, sample, earlier = measure_sets(SCENARIOS[name], kind, 100, 200)
    assert sample[0] >= 0.93
    assert earlier[0] >= 0.93
    if name == "padding":
        assert (judged[1] > 0.9, sample[1], earlier[1]) == (True, 0, 0)
    else:
        assert sample[1] > (0.4 if name == "both" else 0.8)
        assert name == "both" or earlier[1] > 0.8


def test_labels_that_all_agree_still_widen_the_interval():
    scores = {n: (0.0, float(n % 2)) for n in range(400)}
    judged = compare(scores)
    found = correct_by_sample(judged, [], scores, {n: scores[n] for n in range(20)}, compare).gain
    assert found.mean == pytest.approx(0.5, abs=1e-4)
    assert 0 < found.low < judged.gain.low - 0.1


def test_with_every_task_labelled_the_judge_has_no_say():
    scores, labels = dict.fromkeys(range(30), (0.0, 1.0)), dict.fromkeys(range(30), (1.0, 0.0))
    assert correct_by_sample(compare(scores), [], scores, labels, compare) == compare(labels)


def test_a_gain_that_the_labelled_tasks_do_not_show_is_never_improved():
    scores = dict.fromkeys(range(1_000), (0.0, 1.0)) | {n: (n % 2, 1 - n % 2) for n in range(20)}
    labels = {n: scores[n] for n in range(20)}
    assert correct_by_sample(compare(scores), [], scores, labels, compare).gain.verdict == "unclear"


def test_earlier_labels_support_no_gain_beyond_their_lengths():
    fair = [GradedAnswer(n % 2, n % 2, 7 + n / 20) for n in range(40)]
    judged = compare({n: (0.0, float(n % 2)) for n in range(100)})
    inside, outside = (correct_by_calibration(judged, [(8, to)] * 100, fair) for to in (8.5, 10))
    assert (inside.gain.verdict, outside.gain.verdict) == ("improved", "unclear")


@pytest.mark.parametrize(
    "graded",
    [
        [GradedAnswer(1, 1, 8)] * 40,
        [GradedAnswer(n % 2, n // 2 % 2, 8) for n in range(40)],
        [GradedAnswer(1 - n % 2, n % 2, 8) for n in range(40)],
        [GradedAnswer(1, 1, 8)],
        [],
    ],
    ids=["all pass", "a judge that guesses", "a judge that is always wrong", "one", "none"],
)
def test_earlier_labels_that_do_not_vouch_for_the_judge_support_no_gain(graded):
    judged = compare({n: (0.0, float(n % 2)) for n in range(100)})
    assert correct_by_calibration(judged, [(8, 8)] * 100, graded).gain.verdict == "unclear"


def test_agreement_and_kappa_have_their_textbook_values():
    counts = {(1, 1): 20, (1, 0): 5, (0, 1): 10, (0, 0): 15}
    found = measure_agreement(
        [GradedAnswer(*k, 8) for k, n in counts.items() for _ in range(n)], ()
    )
    assert (found.agreement, found.kappa) == pytest.approx((0.7, 0.4))
    assert found.agreement_interval == pytest.approx((0.5625, 0.8090), abs=1e-4)


def test_length_that_the_labels_reward_too_is_no_bias():
    graded = [GradedAnswer(n / 40, n / 40, 6 + n / 10 + n % 3) for n in range(40)]
    assert measure_agreement(graded, ()).length_bias == pytest.approx(0, abs=1e-3)
