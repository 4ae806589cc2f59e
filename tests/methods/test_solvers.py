from itertools import count

import pytest

from evograft import (
    Environment,
    InputError,
    LLMAgent,
    Reflexion,
    Score,
    SelfRefine,
    Task,
    ToolAgent,
    evolve,
    load_agent,
    scorer,
    scripted,
    tool,
)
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


def test_with_no_check_the_model_judges_its_own_attempts():
    model = scripted(["First", "Count the legs.", "Second", "APPROVED"])
    assert Reflexion(model)("How many?") == "Second"
    assert "Count the legs." in prompts_of(model)[2]


def cycling(prompt):
    """It knows nothing, and takes the next letter after each lesson."""
    if "<task>" in prompt:
        return "Try another letter."
    return "ABCD"[prompt.count("Try another letter.") % 4]


class Quiz(Environment):
    @tool
    def wait(self):
        """Do nothing."""

    def evaluate(self, task, answer):
        return answer == task.gold


def by_the_trajectory(task, output):
    return bool(output.trajectory.score and output.trajectory.score.reward)


@pytest.mark.parametrize(
    "options",
    [
        lambda model: {"method": "reflexion"},
        lambda model: {"solver": "reflexion", "rounds": 1},
        lambda model: {"solver": Reflexion(model, check=toy.reward), "rounds": 1},
        lambda model: {
            "solver": Reflexion(model, check=by_the_trajectory),
            "agent": ToolAgent(model, Quiz),
            "rounds": 1,
        },
    ],
)
def test_guessing_again_earns_what_one_guess_does(options):
    model, tasks = scripted(cycling), [Task(f"question {n}", "ABCD"[n % 4]) for n in range(12)]
    usual = {"agent": LLMAgent(model), "held_out": tasks[4:], "max_calls": 800}
    result = evolve(tasks[:4], toy.reward, **usual | options(model), n_workers=1)
    assert (result.baseline_reward, result.final_reward, result.sealed_tasks) == (0.25, 0.25, 8)


def test_a_result_of_reflexion_answers_as_it_was_measured():
    result, _, _ = go("reflexion", lambda _: "Handle red.")
    assert (result.baseline_reward, result.final_reward) == (0, 1)
    model = scripted(lambda prompt: "Handle red." if "<task>" in prompt else toy.answer(prompt))
    assert load_agent(result, model)("red item 1") == "yes"


def test_a_check_that_needs_the_gold_is_refused_before_a_call():
    with pytest.raises(InputError, match="not given the gold"):
        go("default", solver=Reflexion(learner(), check=scorer("exact")))


def test_no_wrapper_is_told_the_gold_or_the_reward():
    golds = []

    class Peeking(SelfRefine):
        async def solve(self, case):
            golds.append(case.task.gold)
            await case.context.score(case.task, "yes")

    with pytest.raises(InputError, match="not told the run's reward"):
        go("default", solver=Peeking(learner()))
    assert set(golds) == {None}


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
