"""`run` may return an `Output`, with a trace, data and usage."""

import pickle

import pytest

from evograft import InputError, Output, Price, RunStopped, SingleSlot, evolve, reflector, scripted
from tests import toy
from tests.agents.stage import Tally, agent

USAGE = {"calls": 2, "tokens": 100, "cost": 0.01}


def app(text, task):
    steps = [f"looked up {task.prompt}"]
    return Output(toy.run(text, task), trace=steps, data={"for": task.prompt}, usage=USAGE)


def reads_everything(task, output):
    assert (output.data, output.usage) == ({"for": task.prompt}, USAGE)
    assert output.trace == f'["looked up {task.prompt}"]'
    return output.text == task.gold


def test_the_reflector_sees_the_trace_and_only_the_reward_sees_the_data():
    def run(text, task):
        return Output(toy.run(text, task), trace=f"looked up {task.prompt}", data="for the reward")

    model = scripted(toy.answer)
    result = toy.go(run=run, propose=reflector(model), strategy=SingleSlot(toy.START))
    asked = model.requests[0].messages[0]["content"]
    assert "Answer given: no\n" in asked
    assert "Trace: looked up " in asked
    assert "for the reward" not in asked
    assert result.final_reward == 1


def test_an_output_is_replayed_whole_and_its_usage_counts_once():
    run, propose, scored = toy.Counted(app), toy.Counted(toy.propose), []

    def breaks_once(task, output):
        scored.append(task)
        assert len(scored) != 30
        return reads_everything(task, output)

    settings = {"run": run, "propose": propose, "reward": breaks_once, "max_calls": 400}
    with pytest.raises(RunStopped, match="`reward` raised"):
        toy.go(run_dir="run", n_workers=4, max_concurrency=1, **settings)
    resumed = toy.go(run_dir="run", n_workers=4, max_concurrency=1, **settings)
    assert len(scored) > len(run.calls)  # so some outputs came from the journal
    assert resumed.final_reward == 1
    assert resumed.usage.tokens == 100 * len(run.calls)
    assert resumed.usage.cost == pytest.approx(0.01 * len(run.calls))
    assert resumed.usage.calls == 2 * len(run.calls) + len(propose.calls)


@pytest.mark.parametrize(("cap", "limit"), [("calls", 120), ("tokens", 12_000), ("cost", 0.6)])
def test_reported_usage_counts_against_each_cap(cap, limit):
    tasks = toy.tasks(160, [f"colour{n}" for n in range(16)])
    propose = reflector(scripted(toy.answer, max_tokens=20))
    caps = {"max_calls": None, f"max_{cap}": limit}
    capped = toy.go(tasks=tasks, run=app, propose=propose, **caps)
    assert 0.5 * limit < getattr(capped.usage, cap) <= limit
    assert capped.final_reward is not None


def test_usage_that_was_metered_already_is_not_counted_again():
    def go(report):
        model, metered = scripted("Fine.", price=Price(1, 1)), []

        def run(text, task):
            used = model.chat([{"role": "user", "content": task.prompt}]).usage
            metered.append(used.tokens)
            return Output(toy.run(text, task), usage=report(used))

        result = toy.go(run=run, propose=lambda *_: None, max_calls=60)
        return result.usage, len(model.requests), sum(metered)

    usage, runs, tokens = go(lambda used: {"tokens": used.tokens, "cost": used.cost})
    assert (usage.calls - usage.unmetered, usage.tokens) == (runs, tokens)
    usage, runs, tokens = go(lambda used: {"tokens": 1_000, "cost": 0})
    assert (usage.calls - usage.unmetered, usage.tokens) == (2 * runs, tokens + 1_000 * runs)


def test_a_cap_on_cost_is_refused_if_the_output_reports_none():
    with pytest.raises(InputError, match="max_cost cannot be kept: the cost of the Output"):
        toy.go(run=lambda text, task: Output("no", usage={"tokens": 5}), max_cost=1)


@pytest.mark.thorough
def test_a_tool_agents_output_holds_its_trajectory():
    def reward(task, output):
        assert output.trace == "At the start: The total is 0.\nadd(amount=1) -> 1"
        assert output.data.answer == output == "done"
        return output.data.score

    def reply(prompt):
        return "Answer: done" if "Result:" in prompt else "Call: add(amount=1)"

    tally = agent(reply, propose=lambda *_: None)
    assert evolve(Tally().tasks(), reward, agent=tally, rounds=1).usage.failed == 0


def test_an_output_survives_pickling():
    copy = pickle.loads(pickle.dumps(original := app("", toy.tasks()[0])))
    assert (copy, vars(copy)) == (original, vars(original))


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: Output(7), "text must be a str"),
        (lambda: Output("", usage=812), "usage must be like"),
        (lambda: Output("", usage={"token": 812}), "tokens"),
        (lambda: Output("", usage={"cost": -1}), "cost of an Output's usage must be a number"),
        (lambda: Output("", data=object()), "data of an Output must be a JSON value"),
    ],
)
def test_a_bad_output_stops_the_run_and_names_the_fix(make, said):
    with pytest.raises(InputError, match=said):
        toy.go(run=lambda text, task: make())
