import math
from pathlib import Path

import pytest

from evograft.methods.programs.asi_evolve import AsiEvolveArchive, AsiEvolveSettings
from tests.methods.lab import Lab, Talker, blocks, run


def by_topic(texts):
    return [["sieve" in text, "cache" in text, 0.01] for text in texts]


@pytest.mark.thorough
@pytest.mark.parametrize("embedder", [None, by_topic])
@pytest.mark.parametrize(("topic", "found"), [("sieve", "multiples"), ("cache", "lookups")])
def test_the_analysis_of_a_parent_decides_what_is_retrieved(topic, found, embedder):
    Path("notes").mkdir()
    Path("notes/a.md").write_text("A sieve strikes out multiples.")
    Path("notes/b.txt").write_text("A cache saves repeated lookups.")
    model = Talker(words=lambda _: f"Try a {topic}.")
    run("asi-evolve", model, 1, notes="notes", embedder=embedder)
    assert [word for word in ("multiples", "lookups") if word in model.for_code[0]] == [found]


@pytest.mark.thorough
def test_a_failure_is_analysed_and_its_analysis_reaches_a_later_prompt():
    model = Talker(["x = 1 / 0"], lambda p: "Never divide." if "ZeroDivision" in p else "Fine.")
    result = run("asi-evolve", model, 2)
    assert ["Never divide." in prompt for prompt in model.for_code] == [False, True]
    assert result.final_reward == 1


def test_visits_rise_from_the_first_draw_and_give_the_published_bound():
    lab = Lab(AsiEvolveArchive(AsiEvolveSettings(sample_size=1)))
    lab.grow(4)
    assert lab.archive.state.visits == {0: 1}
    assert [choice.parent for choice in lab.grow(1, 2)] == [1, 2]  # unvisited first
    lab.on_no_child(lab.choose())
    bonus = 1.414 * math.sqrt(math.log(3))
    expected = {0: bonus, 1: 1 + bonus, 2: 0.25 + bonus, 3: math.inf}
    assert lab.archive.ucb1_scores(lab.population) == pytest.approx(expected)


def test_a_bad_diff_is_followed_by_a_call_for_a_rewrite():
    model = Talker([blocks("y = 0", "y = 1"), "x = 7"])
    assert run("asi-evolve", model, 1).final_reward == 7
    assert ["give all of it" in prompt for prompt in model.for_code] == [False, True]


def test_greedy_sampling_and_the_cap_keep_to_the_best():
    lab = Lab(AsiEvolveArchive(AsiEvolveSettings(sampling="greedy", max_size=2)))
    last = lab.grow(3, 1, None, 2, 0)[-1]
    assert (last.parent, last.others) == (1, [4])


def test_an_unreadable_rating_is_asked_for_once_more_and_then_shown_in_the_history():
    result = run("asi-evolve", model := Talker(), 2, settings={"judge": True})
    unrated = [each for each in result.history if "no usable rating" in each.summary]
    assert len(model.asked("Rating: 60")) == 2 * len(unrated) > 0


@pytest.mark.thorough
def test_the_judge_steers_but_is_no_part_of_the_score():
    def words(prompt):
        if "Write them a brief" in prompt:
            return "Aim high."
        return f"Rating: {100 * ('x = 9' in prompt.rpartition('# The current')[2])}"

    model = Talker(["x = 10", "x = 9"], words)
    settings = {"judge": True, "manager": True, "sampling": "greedy"}
    assert run("asi-evolve", model, 3, settings=settings).final_reward == 10
    assert "x = 9" in model.for_code[2].rpartition("# The current program")[2]
    assert all("Aim high." in prompt for prompt in model.for_code)
