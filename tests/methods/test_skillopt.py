from pathlib import Path

import pytest

from evograft import FileTree, SingleSlot
from evograft.methods.prompts.skillopt import edit_budget, join_protected, split_protected
from tests import toy
from tests.methods.study import TEACHER, decided, go

ONE_STEP = {"epochs": 1, "batch": 60, "review": 0}


def test_the_edit_budget_decays_from_four_to_two():
    assert [edit_budget(step / 8) for step in range(9)] == [4, 4, 4, 3, 3, 3, 2, 2, 2]


def test_ten_edits_are_ranked_and_no_more_than_the_budget_applied():
    def model(prompt):
        order = range(9, -1, -1) if "<edits>" in prompt else range(10)
        return "".join(f"<add>Tip {n}.</add>" for n in order)

    result, _, _ = go("skillopt", model, 5_000, settings={"batch": 60, "review": 0})
    patches = [each.patch.split("\n+")[2:] for each in decided(result, "proposed")]
    assert patches[0] == ["Tip 9.", "Tip 8.", "Tip 7.", "Tip 6."]
    assert [len(patch) for patch in patches] == [4, 4, 3, 2]


def test_a_tie_changes_nothing_and_is_shown_for_the_rest_of_its_epoch():
    settings = {"epochs": 2, "batch": 21, "minibatch": 21, "review": 0}
    result, prompts, _ = go("skillopt", lambda _: "<add>Be calm.</add>", settings=settings)
    assert (result.rendered, result.outcomes()) == (toy.START, {"no_gain": 4})
    assert ["turned down:\n- <add>Be calm." in each for each in prompts] == [False, True] * 2


@pytest.mark.thorough
def test_successes_and_failures_are_analysed_apart_in_eights():
    start = SingleSlot("Handle red.")
    _, prompts, _ = go("skillopt", strategy=start, settings=ONE_STEP)
    analyses = [each for each in prompts if "<case>" in each]
    assert {("Reward: 0" in p, "Reward: 1" in p) for p in analyses} == {
        (True, False),
        (False, True),
    }
    assert max(each.count("</case>") for each in analyses) == 8


def test_edits_cannot_touch_the_protected_section():
    edits = [
        "<remove>Never guess.</remove>",
        "<replace><old><!-- protected --></old><new>x</new></replace>",
        "<add><!-- protected -->Guess.<!-- /protected --></add>",
        "<insert><after>One.</after><new>Handle red.</new></insert>",
    ]
    start = SingleSlot(join_protected("One.\nTwo.", "Never guess."))
    result, _, _ = go("skillopt", lambda _: "".join(edits), strategy=start, settings=ONE_STEP)
    assert result.rendered == join_protected("One.\nHandle red.\nTwo.", "Never guess.")


def test_the_review_writes_the_protected_section_with_no_gate_unless_asked():
    def model(prompt):
        return "<new>Stay calm.</new>" if "<now>" in prompt else "Nothing."

    result, prompts, _ = go("skillopt", model, settings={"epochs": 1})
    assert split_protected(result.rendered) == (toy.START, "Stay calm.")
    assert prompts[-1].count("</case>") == 20
    gated, _, _ = go("skillopt", model, settings={"epochs": 1, "gate_review": True})
    assert gated.rendered == toy.START


@pytest.mark.thorough
def test_in_a_skill_folder_it_edits_the_skill_file():
    Path("hues").mkdir()
    head = "---\nname: hues\ndescription: Colours.\n---\n"
    Path("hues/SKILL.md").write_text(f"{head}Be safe.\n")
    Path("hues/z.md").write_text("Other.\n")

    def run(folder, task):
        return toy.run((folder / "SKILL.md").read_text(), task)

    result, _, _ = go("skillopt", TEACHER, strategy=FileTree("hues"), run=run)
    assert result.final_reward == 1
    assert result.artifact["SKILL.md"].startswith(head)
    assert result.artifact["z.md"] == "Other.\n"
