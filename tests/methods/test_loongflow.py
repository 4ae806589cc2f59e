import math
import re

import pytest

from evograft.methods.programs import loongflow
from evograft.methods.programs.loongflow import LoongFlowArchive, LoongFlowSettings, SolutionRecord
from tests.methods.lab import Lab, Talker, run
from tests.programs import toy


def test_the_executor_receives_the_plan():
    model = Talker(words=lambda prompt: "Double it." if "Outline" in prompt else "It worked.")
    assert run("loongflow", model, 1).final_reward == 1
    assert "# The plan\nDouble it." in model.for_code[0]


@pytest.mark.thorough
def test_a_planner_can_look_up_the_reflections_of_ancestors():
    def words(prompt):
        if "Outline" not in prompt:
            return f"Lesson of {toy.current(prompt).strip()}."
        number = re.search(r"which is solution (\d+)", prompt)[1]
        return "Go on." if "\nancestors" in prompt else f"LOOK UP: ancestors {number}"

    run("loongflow", model := Talker(words=words), 8, settings={"target": 2})
    answers = [prompt.partition("\nancestors")[2] for prompt in model.asked("Outline")]
    assert any("Reflection: Improvement. Lesson of x = 1." in each for each in answers)


@pytest.mark.parametrize(
    ("score", "said"), [(0.7, "code 1:\np\n```\nx = 1\n```"), (None, "-x = 0\n+x = 1")]
)
def test_a_planner_can_look_up_code_even_of_a_solution_that_failed(score, said):
    lab = Lab(LoongFlowArchive(LoongFlowSettings()), 0.5)
    lab.on_no_child(rounds_of(lab, [score])[1])
    lab.population.room = None
    lab.on_no_child(lab.choose(), plan="LOOK UP: code 1\nLook up: code of solution 7")
    answer = lab.choose().told["lineage"]
    assert said in answer and "code 7: there is no solution" in answer


def rounds_of(lab, scores):
    """The operators that can be at work together, in each round up to the summary."""
    lab.on_no_child(lab.choose(), plan="A plan.")
    lab.population.room, rounds = 0, []  # no other cycle begins
    while not (batch := [*iter(lab.choose, None)])[0].errand:
        rounds.append([choice.operator for choice in batch])
        for choice in batch:
            lab.answer(choice, scores.pop(0))
    return rounds, batch[0]


def test_failing_rounds_grow_and_the_best_candidate_is_kept():
    lab = Lab(LoongFlowArchive(LoongFlowSettings(rounds=3)), 0.5)
    rounds, summary = rounds_of(lab, [0.1, None, 0.2, 0.3, 0.4, 0.1])
    assert [*map(len, rounds)] == [1, 2, 3]
    assert (summary.parent, summary.told["label"]) == (5, "Regression")
    lab.on_no_child(summary)
    assert set(lab.archive.held()) == {0, 5}


def test_the_rounds_end_once_the_parent_is_beaten():
    rounds, summary = rounds_of(
        Lab(LoongFlowArchive(LoongFlowSettings(rounds=3)), 0.5), [0.1, 0.6, 0.2]
    )
    assert ([*map(len, rounds)], summary.told["label"]) == ([1, 2], "Improvement")


@pytest.mark.parametrize(("parent", "refinements"), [(0.899, 0), (0.9, 2)])
def test_the_mode_switches_at_the_threshold(parent, refinements):
    rounds, _ = rounds_of(Lab(LoongFlowArchive(LoongFlowSettings()), parent), [None, 0.1, 0.2])
    assert rounds == [["execute"], *[["refine"]] * refinements]


@pytest.mark.parametrize(("score", "weight"), [(0.7, 1 + 3 * 0.2 * 0.75 + 2.1), (0, 0.05)])
def test_a_child_has_the_published_weight(score, weight):
    lab = Lab(LoongFlowArchive(LoongFlowSettings()), 0.5)
    lab.population.spent = 0.25
    lab.on_no_child(rounds_of(lab, [score])[1])
    assert lab.archive.state.solutions[1].weight == pytest.approx(weight)


def test_selection_follows_the_published_formulas():
    pool = [SolutionRecord(None, "", 0.9, 2), SolutionRecord(None, "", 0.3, 5)]
    for diversity, temperature in ((0, 0.6), (0.5, 1), (1, 1.8)):
        expected = [2, 5 * math.exp(-0.6 / temperature)]
        assert loongflow.boltzmann_weights(pool, diversity) == pytest.approx(expected)
    assert loongflow.code_diversity(["ab", "ab\nc"]) == pytest.approx(0.4 / 2 + 0.3 / 2 + 0.3 / 2)
    steps = [loongflow.exploration_rate([n * step for n in range(5)]) for step in (0.02, 0.005, 0)]
    assert steps == [0.2, 0.4, 0.8]
