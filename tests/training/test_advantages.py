from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evograft.methods.weights.agentevolver import step_advantages
from evograft.methods.weights.learner import group_advantages
from evograft.training.updates import TrainExample, pack_examples, unpack_examples, user_message

LABELS = [[True, False, True], [False, False]]


def test_the_published_vector_holds():
    first, second = step_advantages([1, 0], LABELS, alpha=0.1)
    assert first == pytest.approx([1.2121, 1.0707, 1.1414], abs=1e-4)
    assert second == pytest.approx([-1.1414, -1.0707], abs=1e-4)


def test_with_no_alpha_every_step_has_its_outcome():
    assert step_advantages([1, 0], LABELS, alpha=0) == [[1, 1, 1], [-1, -1]]


def test_labels_still_tell_when_the_outcomes_are_equal():
    first, second = step_advantages([0.3, 0.3], [[True], [False]], alpha=0.1)
    assert [*first, *second] == pytest.approx([0.1, -0.1])
    assert step_advantages([0.1] * 3, [[True] * 3, [True], [True]], 0.1) == [[0] * 3, [0], [0]]


def test_a_group_is_standardised_by_its_sample_deviation():
    assert group_advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


@given(st.floats(0, 1), st.integers(0, 9))
def test_equal_rewards_give_no_advantage(reward, count):
    assert group_advantages([reward] * count) == [0] * count


@given(st.lists(st.floats(0, 1), min_size=1, max_size=16))
def test_advantages_cancel_out(rewards):
    assert fmean(group_advantages(rewards)) == pytest.approx(0, abs=1e-6)


def test_an_episode_is_stored_with_each_message_once():
    said = [user_message(f"observation {number}")[0] for number in range(50)]
    examples = [TrainExample(tuple(said[:n]), "go", (1, 2), advantage=0.5) for n in range(1, 51)]
    assert pack_examples(examples)["messages"] == said
    assert unpack_examples(pack_examples(examples)) == examples
