import threading
import time
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest

from evograft import InputError, Price, RunStopped, reflector, scorer, scripted
from evograft.engine.result import read_run
from tests import toy


def through(model, requests=1):
    def run(text, task):
        return [model(f"{text}\n{task.prompt}") for _ in range(requests)][-1]

    return {"run": run, "propose": reflector(model, examples=False)}


def endless():
    dice = Random(0)
    return {"run": lambda *_: dice.choice(["yes", "no"]), "propose": lambda *_: f"{dice.random()}"}


def test_calls_are_counted_exactly_and_a_fifth_at_most_is_sealed():
    functions = {name: toy.Counted(function) for name, function in endless().items()}
    result = toy.go(**functions, tasks=toy.tasks(300), max_calls=150)
    assert result.usage.calls == sum(len(each.calls) for each in functions.values()) <= 150
    assert result.sealed_tasks * (1 + (result.verdict != "unchanged")) == 30
    assert result.stop_reason == "max_calls"
    assert (result.usage.tokens, result.usage.cost) == (None, None)


@pytest.mark.parametrize("requests", [1, 3])
def test_requests_inside_a_lambda_are_metered(requests):
    model = scripted(toy.answer, price=Price(1e6, 1e6))
    result = toy.go(**through(model, requests), max_calls=450)
    assert result.usage.calls == len(model.requests) <= 450
    assert result.usage.cost == pytest.approx(result.usage.tokens)
    assert result.final_reward == 1


def test_a_judges_requests_count():
    judge, run = scripted("Score: 5"), toy.Counted(toy.run)
    result = toy.go(reward=scorer("judge", model=judge), run=run, propose=reflector(judge))
    assert result.usage.calls == len(judge.requests) + len(run.calls) <= 200
    assert result.final_reward == 0.5


def capped_run(seed):
    """Random caps, 32 workers and replies of random length. Returns what was used and allowed."""
    dice, used, lock = Random(seed), {"max_calls": 0, "max_tokens": 0}, threading.Lock()

    def answer(prompt):
        reply = toy.answer(prompt) + " " * dice.randrange(100)
        time.sleep(dice.random() / 500)
        with lock:
            used["max_calls"] += 1
            used["max_tokens"] += -(-len(prompt) // 4) + -(-len(reply) // 4)
        return reply

    caps = {
        "max_calls": dice.randint(20, 300),
        "max_tokens": dice.randint(200, 12_000),
        "max_cost": dice.randint(200, 12_000) / 1000,
    }
    caps = dict(dice.sample(sorted(caps.items()), dice.randint(1, 3)))
    model = scripted(answer, max_tokens=40, price=Price(1000, 1000))
    try:
        usage = toy.go(
            **through(model, dice.randint(1, 3)),
            n_workers=32,
            max_seconds=3600,  # so that all 32 slots are used, even on a small budget
            run_dir=f"run{seed}",
            **{"max_calls": None, "asynchronous": bool(seed % 4)} | caps,
        ).usage
    except RunStopped as stop:
        assert "too small to buy a result" in str(stop)
        usage = read_run(Path(f"run{seed}")).usage
    assert (usage.calls, usage.tokens) == (used["max_calls"], used["max_tokens"])
    return used | {"max_cost": used["max_tokens"] / 1000}, caps


@pytest.mark.parametrize("seed", range(12))
def test_no_cap_is_ever_exceeded(seed):
    used, caps = capped_run(seed)
    assert all(used[name] <= cap for name, cap in caps.items())


@pytest.mark.slow
def test_no_cap_is_exceeded_in_200_runs():
    for seed in range(100, 300):
        test_no_cap_is_ever_exceeded(seed)


def test_a_token_cap_still_buys_a_measured_result():
    model = scripted(toy.answer, max_tokens=20)
    result = toy.go(**through(model), max_calls=None, max_tokens=5_000)
    assert (result.final_reward, result.sealed_tasks) == (1, 18)


def test_a_cap_below_one_request_is_refused_before_spending():
    model = scripted(toy.answer)
    with pytest.raises(InputError, match="max_tokens=500 is too small"):
        toy.go(**through(model), max_tokens=500)
    assert not model.requests


def test_a_cap_on_what_cannot_be_measured_stops_the_run():
    run = toy.Counted(toy.run)
    with pytest.raises(InputError, match="max_cost cannot be kept"):
        toy.go(run=run, max_cost=1.0)
    assert len(run.calls) <= 4


def test_swallowing_a_refusal_buys_no_more_calls():
    model = scripted("yes")

    def greedy(text, task):
        for _ in range(50):
            with suppress(Exception):
                model("more")
        return "yes"

    toy.go(run=greedy, max_calls=100)
    assert len(model.requests) <= 100


def test_time_ends_a_run_whose_calls_hang():
    release = threading.Event()
    result = toy.go(run=lambda *_: str(release.wait()), max_seconds=0.5)
    release.set()
    assert (result.stop_reason, result.final_reward) == ("max_seconds", None)
    assert "no score" in result.notes[0]


@pytest.mark.thorough
def test_time_leaves_room_for_the_sealed_measurement():
    result = toy.go(**endless(), max_calls=None, max_seconds=3, asynchronous=True)
    assert result.stop_reason == "max_seconds"
    assert result.sealed_tasks > 0
