import re
from dataclasses import replace
from statistics import fmean

import pytest

from evograft import LLMAgent, evolve, load_agent, scripted
from evograft.agents.solvers import RouterSolver
from evograft.demos import prompt_tasks
from evograft.methods.prompts.eevee import balance, choose_covering, consistency, router_score
from tests import toy

A, B = {0: 1, 1: 1, 2: 0, 3: 0}, {0: 0, 1: 0, 2: 1, 3: 1}
SPLIT, MIXED = {0: 0, 1: 0, 2: 1, 3: 1}, {0: 0, 1: 1, 2: 0, 3: 1}


def test_the_parts_of_a_routers_score():
    assert balance(dict.fromkeys(range(8), 0), 4) == 0.125
    assert balance({n: n % 4 for n in range(8)}, 4) == 1
    assert (consistency(SPLIT, [A, B]), consistency(MIXED, [A, B])) == (1, 0.25)
    assert router_score(MIXED, [A, B], [A, B], 0) == pytest.approx(0.6 * 0.5 + 0.2 * 0.25 + 0.2)
    assert router_score(MIXED, [A, B], [A, B], 1) == 0.5


def test_experts_are_picked_by_what_they_newly_cover():
    strong, also, rare = {0: 1, 1: 1, 2: 1, 3: 0}, A, {0: 0, 1: 0, 2: 0, 3: 1}
    assert choose_covering([also, strong, rare], 2) == [1, 2]


@pytest.mark.parametrize(
    ("reply", "expert"),
    [("2", "B"), ("Of the 2, Expert 1.", "A"), ("Expert 1 fits; Expert 2 is for others.", "A")],
)
def test_a_route_is_read(reply, expert):
    assert routed(reply) == ({expert}, 2)


@pytest.mark.parametrize("reply", ["7", ""])
def test_an_unreadable_route_gets_one_repair_and_is_then_drawn_with_a_warning(reply):
    with pytest.warns(UserWarning, match="drawn by chance"):
        assert routed(reply) == ({"A", "B"}, 3)


def routed(reply):
    """The experts that answer twenty tasks, and the calls for each."""
    model = toy.Counted(lambda prompt: reply if "<input>" in prompt else prompt[0])
    texts = {"router": "Choose.", "expert 1": "A", "expert 2": "B"}
    return {RouterSolver(model)(f"task {n}", texts) for n in range(20)}, len(model.calls) / 20


def watched_run(change=lambda task: task):
    model = scripted(prompt_tasks.date_reply)
    arguments = prompt_tasks.date_arguments() | {"agent": LLMAgent(model), "max_calls": 900}
    tasks = [change(task) for task in arguments.pop("tasks")]
    result = evolve(tasks, **arguments, method="eevee", seed=1)
    return result, [request.messages[0]["content"] for request in model.requests]


@pytest.mark.slow
def test_labels_of_the_data_are_not_routing_targets():
    plain, prompts = watched_run()
    labelled, others = watched_run(lambda task: replace(task, fields={"domain": "zebra"}))
    assert (plain.rendered, sorted(prompts)) == (labelled.rendered, sorted(others))
    assert any("Right expert" in prompt for prompt in prompts)


@pytest.mark.thorough
def test_experts_learn_only_from_what_is_routed_to_them():
    def reply(prompt):
        """The router is fixed: each desk has its own expert."""
        if desk := re.search(r"<input>\nFor the (\w+)", prompt):
            return str([*prompt_tasks.DATE_FORMATS].index(desk[1]) + 1)
        return prompt_tasks.date_reply(prompt)

    model = scripted(reply)
    arguments = prompt_tasks.date_arguments() | {"agent": LLMAgent(model)}
    settings = {"pool_steps": 1, "steps": 0, "final_steps": 3}
    result = evolve(**arguments, method="eevee", settings=settings)
    prompts = [request.messages[0]["content"] for request in model.requests]
    later = prompts[next(n for n, prompt in enumerate(prompts) if "<input>" in prompt) :]
    shown = [set(re.findall(r"Input: For the (\w+)", each)) for each in later if "</case>" in each]
    assert len(shown) >= 2
    assert {len(each) for each in shown} == {1}
    assert result.final_reward == 1


@pytest.mark.slow
def test_on_three_conflicting_domains_it_beats_any_single_prompt():
    tasks, model = prompt_tasks.date_arguments()["tasks"], scripted(prompt_tasks.date_reply)

    def accuracy(answer):
        return fmean(answer(task) == task.gold for task in tasks)

    singles = [f"Write dates as {form}." for form in prompt_tasks.DATE_FORMATS.values()]
    ceiling = max(
        accuracy(lambda task, text=text: LLMAgent(model).run(text, task))
        for text in [*singles, "\n".join(singles)]
    )
    results = [
        evolve(**prompt_tasks.date_arguments(), method="eevee", seed=seed) for seed in range(5)
    ]
    assert ceiling == pytest.approx(1 / 3)
    assert min(accuracy(load_agent(result, model)) for result in results) > 0.6
