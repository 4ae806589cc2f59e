from itertools import count

import pytest

from evograft import InputError, Reflexion, Score, SelfRefine, Task, load_agent, scripted
from tests import toy
from tests.methods.study import TEACHER, go


def prompts_of(model):
    return [request.messages[-1]["content"] for request in model.requests]


def test_the_revision_is_asked_with_the_critique_and_is_taken_as_it_is():
    model = scripted(["Good draft", "Too short.", "Worse draft", "Fine now.\nAPPROVED"])
    assert SelfRefine(model)("Write a haiku.", "Be brief.") == "Worse draft"
    assert all(text in prompts_of(model)[2] for text in ("Too short.", "Good draft", "haiku"))


@pytest.mark.parametrize(
    ("critique", "calls"),
    [("APPROVED", 2), ("**Approved.**", 2), ("NOT APPROVED", 9), ("Not APPROVED: wrong sum.", 9)],
)
def test_approval_ends_it_and_otherwise_four_rounds_do(critique, calls):
    model = scripted(lambda prompt: critique if "<task>" in prompt else "A draft")
    SelfRefine(model)("Write a haiku.")
    assert len(model.requests) == calls


def test_self_refine_consults_no_reward_and_no_gold():
    reward, sealed = toy.Counted(toy.reward), [Task("red thing", "GOLDEN")]
    _, prompts, runs = go(
        "self-refine", lambda _: "Redo it.", held_out=sealed, reward=lambda t, o: reward(t, o)
    )
    assert (len(prompts), len(runs), len(reward.calls)) == (4, 6, 2)
    assert "GOLDEN" not in str(prompts) + str([text for text, _ in runs])


def learner():
    numbers = count(1)
    return scripted(lambda prompt: f"L{next(numbers)}" if "<attempt>" in prompt else "An answer")


def test_success_leaves_no_lesson():
    assert Reflexion(model := learner(), check=lambda task, output: True)("Task") == "An answer"
    assert len(model.requests) == 1


def test_the_fifth_attempt_sees_lessons_two_to_four_and_the_next_task_none():
    solver = Reflexion(model := learner(), check=lambda task, output: Score(0, "A test failed."))
    solver("First")
    solver("Second")
    prompts = prompts_of(model)
    assert [f"L{n}" in prompts[8] for n in range(1, 5)] == [False, True, True, True]
    assert "A test failed." in prompts[1]
    assert prompts[9] == "Input: Second\nOutput:"


def test_in_a_run_reflexion_sees_no_feedback_and_the_result_says_what_it_was_told():
    def reward(task, output):
        return Score(toy.reward(task, output), "The answer is yes.")

    result, prompts, _ = go("reflexion", reward=reward)
    assert (result.baseline_reward, result.final_reward) == (0, 1)
    assert "yes" not in str(prompts)
    assert "was told whether each attempt passed" in result.notes[0]
    with pytest.raises(InputError, match="check="):
        load_agent(result, learner())("red thing")


@pytest.mark.parametrize("method", ["default", "gepa", "mem0"])
def test_a_solver_goes_under_a_search_and_its_calls_count(method):
    critic = toy.Counted(lambda prompt: "APPROVED")
    result, prompts, runs = go(method, TEACHER, 600, solver=SelfRefine(critic), held_out=None)
    assert len(runs) - 4 <= len(critic.calls) <= len(runs)
    assert len(runs) + len(critic.calls) + len(prompts) == result.usage.calls <= 600
    assert result.verdict == "improved"
    assert "SelfRefine(rounds=4)" in result.notes[0]


def test_a_run_that_only_measures_spends_its_budget_and_cuts_no_task_short():
    sealed = toy.tasks(200)[60:]
    result, _, runs = go("self-refine", lambda _: "Redo it.", 205, held_out=sealed)
    assert (result.sealed_tasks, result.usage.calls, len(runs)) == (20, 200, 120)
    assert not result.notes
