from collections import Counter
from itertools import count
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evograft import Artifact, Components, Score, SingleSlot
from evograft.methods.prompts.gepa import count_wins, merge_components, sample_by_wins
from tests import toy
from tests.methods.study import decided, go


def test_candidates_are_drawn_by_their_wins_and_a_dominated_one_never():
    rows, random = [dict(enumerate(row)) for row in [(1, 1, 0), (0, 0, 1), (1, 0, 0)]], Random(0)
    counts = Counter(sample_by_wins(rows, random) for _ in range(3000))
    assert [counts[n] / 3000 for n in range(3)] == pytest.approx([2 / 3, 1 / 3, 0], abs=0.03)
    assert count_wins(rows) == {0: 2, 1: 1}


@given(st.lists(st.lists(st.sampled_from([0, 0.5, 1]), min_size=4, max_size=4), min_size=1))
def test_the_frontier_covers_every_best_score_and_needs_each_member(table):
    kept = count_wins([dict(enumerate(row)) for row in table])

    def best(rows):
        return [max((table[n][task] for n in rows), default=-1) for task in range(4)]

    assert best(kept) == best(range(len(table)))
    assert all(best(kept.keys() - {n}) != best(kept) for n in kept)


def test_a_tie_on_the_minibatch_is_not_validated():
    numbers = count()
    result, prompts, runs = go("gepa", lambda _: f"<new>Be safe {next(numbers)}.</new>", 100)
    tried = Counter(text for text, _ in runs if text != toy.START)
    assert len(prompts) > 5
    assert max(tried.values()) == 3
    assert result.verdict == "unchanged"


def test_feedback_and_traces_reach_the_reflector_and_a_perfect_minibatch_does_not():
    def reward(task, output):
        return Score(toy.reward(task, output), "Mind the hue.", trace="step one")

    result, prompts, _ = go("gepa", reward=reward, max_calls=2_000)
    assert all("Mind the hue." in p and "step one" in p and "Reward: 0" in p for p in prompts)
    assert all(toy.rule(task) in result.rendered for task in toy.tasks(3))
    assert result.stop_reason == "solved"


@pytest.mark.thorough
def test_parents_other_than_the_best_are_used():
    """Each rewrite forgets the rule before it, so every specialist stays on the frontier."""

    def model(prompt):
        cases = [case for case in prompt.split("<case>")[1:] if "Reward: 0" in case]
        return f"<new>Handle {cases[0].split()[1]}.</new>"

    result, prompts, _ = go("gepa", model, 600)
    parents = {prompt.split("\n")[1] for prompt in prompts[-15:]}
    assert parents == {f"Handle {colour}." for colour in toy.COLOURS}
    assert result.rendered in parents


def test_of_siblings_in_flight_only_the_first_to_pass_is_validated():
    numbers = count()
    tasks = toy.tasks(60, ("red",))
    result, prompts, runs = go(
        "gepa",
        lambda _: f"<new>Handle red. Take {next(numbers)}.</new>",
        tasks=tasks,
        asynchronous=False,
        n_workers=64,
        max_concurrency=64,
    )
    tried = Counter(text for text, _ in runs if text != toy.START)
    assert len(prompts) > 1
    assert [text for text, times in tried.items() if times > 3] == [result.rendered]
    assert {each.reason for each in decided(result, "rejected")} == {"stale"}


def test_components_are_rewritten_in_rotation():
    strategy = Components({"plan": "Plan.", "act": "Act."})
    _, prompts, _ = go("gepa", lambda _: "<new>Hm.</new>", 80, strategy=strategy, n_workers=1)
    assert [prompt.split('"')[1] for prompt in prompts[:4]] == ["plan", "act", "plan", "act"]


def test_a_merge_takes_each_part_from_whoever_changed_it():
    base = Artifact({"a": "0", "b": "0", "c": "0"})
    better, other = (
        Artifact({"a": "1", "b": "0", "c": "1"}),
        Artifact({"a": "0", "b": "2", "c": "2"}),
    )
    assert dict(merge_components(base, better, other)) == {"a": "1", "b": "2", "c": "1"}


@pytest.mark.parametrize("merges", [0, 5])
def test_two_branches_are_merged_only_if_asked(merges):
    first = {"x": "Handle red.", "y": "Handle green."}

    def model(prompt):
        part = "x" if 'part="x"' in prompt else "y"
        return f"<new>{first.pop(part, 'Hm.')}</new>"

    result, _, _ = go(
        "gepa",
        model,
        strategy=Components({"x": "X.", "y": "Y."}),
        tasks=toy.tasks(60, ("red", "green")),
        settings={"merges": merges, "minibatch": 10, "in_flight": 2},
        n_workers=64,
        max_concurrency=64,
    )
    assert (result.rendered == {"x": "Handle red.", "y": "Handle green."}) == bool(merges)
    assert ("merge" in [each.author for each in decided(result, "committed")]) == bool(merges)


def test_a_plain_propose_function_serves_in_place_of_a_model():
    assert toy.go(method="gepa", max_calls=400).final_reward == 1


def test_a_rewrite_that_loses_a_placeholder_is_asked_for_again():
    def model(prompt):
        return "```\nHandle red. {input}\n```" if "has to stay" in prompt else "Handle red."

    result, _, _ = go("gepa", model, strategy=SingleSlot("Answer {input}"))
    assert result.rendered == "Handle red. {input}"
