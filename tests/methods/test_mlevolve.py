from collections import Counter
from random import Random

import pytest

from evograft.methods.programs.mlevolve import MlEvolveArchive, MlEvolveSettings
from tests.methods.lab import Lab, Talker, blocks, run
from tests.programs import toy


def stalling(seed, steps=120, way="max"):
    """Each step's share of the budget, choice and child, in a search that soon stops gaining."""
    sign, dice = 1 if way == "max" else -1, Random(seed)
    lab = Lab(MlEvolveArchive(MlEvolveSettings()), way=way, seed=seed)
    for step in range(steps):
        lab.population.spent = step / steps
        choice, score = lab.choose(), sign * dice.random() * 0.98**step
        before = {number: node.visits for number, node in lab.archive.tree.nodes.items()}
        yield lab, choice, lab.answer(choice, score), before


def test_a_crash_goes_to_debugging_and_three_more_end_the_chain():
    lab = Lab(MlEvolveArchive(MlEvolveSettings()))
    choices = lab.grow(None, None, None, None, 1)
    assert [each.operator for each in choices] == ["draft", "debug", "debug", "debug", "draft"]
    assert [each.parent for each in choices] == [0, 1, 2, 3, 0]
    assert (lab.archive.tree[0].visits, lab.archive.tree[0].reward) == (1, -1)


def test_a_chain_ends_at_its_fourth_failure_to_gain():
    lab = Lab(MlEvolveArchive(MlEvolveSettings()))
    operators = [each.operator for each in lab.grow(5, 4, 4, 4, 5.00005, 1)]
    assert operators == ["draft", "improve", "improve", "improve", "evolution", "draft"]
    assert lab.archive.tree[5].terminal
    assert lab.archive.tree[1].reward == 1.5 + 1  # a record, though within the margin


def test_fusion_never_precedes_half_time_and_aggregation_comes_twice_at_most():
    for seed in range(4):
        seen = [(choice.operator, lab.population.spent) for lab, choice, *_ in stalling(seed)]
        assert min(spent for name, spent in seen if name == "fusion") >= 0.5
        assert min(spent for name, spent in seen if name == "evolution") < 0.5
        assert [0.5 <= spent <= 10 / 12 for name, spent in seen if name == "aggregation"] == [1, 1]


def test_fusion_shows_other_branches_and_rewards_only_ancestors():
    rewarded = 0
    for lab, choice, child, before in stalling(0):
        tree = lab.archive.tree
        if choice.operator == "fusion":
            branches = Counter(tree[number].branch for number in choice.others)
            assert tree[child].branch not in branches
            assert (max(branches.values()), branches.total()) == (2, 5)
            visited = {n for n, node in tree.nodes.items() if node.visits != before.get(n, 0)}
            assert visited in (set(), {*tree.lineage(child)})
            rewarded += bool(visited)
    assert rewarded


@pytest.mark.parametrize(("spent", "top"), [(0.6, [4, 3, 2, 10, 9]), (0.7, [4, 3, 10])])
def test_the_leaders_respect_the_cap_on_a_branch(spent, top):
    lab = Lab(MlEvolveArchive(MlEvolveSettings()))
    lab.grow(11, 12, 13, 14, -1, -1, -1, -1, 1, 2)
    lab.population.spent = spent
    assert lab.archive.top(lab.population) == top


def test_a_minimised_metric_gives_the_same_search_as_its_negative():
    higher, lower = ([step[1].parent for step in stalling(1, way=way)] for way in ("max", "min"))
    assert higher == lower


@pytest.mark.thorough
def test_plans_and_repairs_draw_on_the_memory():
    programs = ["x = 5", "x = 2", "x = nine", "x = 9", "x = ten", "x = 10"]
    plans = (f"Plan {name}." for name in ("Ash", "Birch", "Cedar"))
    model = Talker(programs, lambda _: next(plans))
    run("mlevolve", model, 6, settings={"review": False})
    harm = model.asked("Write no code")[1].partition("# Changes that did harm")[2]
    assert harm.startswith("\nPlan: Plan Ash.")
    assert "# The plan\nPlan Ash." in model.for_code[1]
    first, second = model.asked("The current program fails")
    assert "were mended" not in first
    assert "+x = 9" in second.partition("were mended")[2]


@pytest.mark.thorough
def test_a_review_mends_a_child_before_it_runs():
    def review(prompt):
        return blocks("x = one", "x = 1") if "one" in toy.current(prompt) else "APPROVED"

    result = run("mlevolve", Talker(["x = one"], review), 1)
    assert (result.outcomes(), result.final_reward) == ({"committed": 1}, 1)


@pytest.mark.thorough
def test_an_unreadable_review_is_asked_for_once_more_and_then_shown_in_the_history():
    result = run("mlevolve", model := Talker(), 1)
    assert len(model.asked("APPROVED")) == 2
    assert any("review could not be used" in each.summary for each in result.history)


@pytest.mark.thorough
def test_a_program_that_trains_nothing_is_not_told_of_training():
    run("mlevolve", model := Talker(words=lambda _: "APPROVED"), 2)
    assert all(map(model.asked, ("a new solution", "Plan an improvement", "Review the")))
    assert not model.asked("training") + model.asked("the model")
