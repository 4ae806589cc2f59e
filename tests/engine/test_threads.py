"""Requests from the threads that a user's function starts are counted and capped."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from types import ModuleType, SimpleNamespace

import pytest

from evograft import LLMAgent, Price, RunStopped, Task, scorer, scripted
from evograft.core.metering import references_model
from evograft.models import ProviderError, unmetered
from tests import toy


@pytest.fixture
def pool():
    with ThreadPoolExecutor(6) as pool:
        yield pool


def in_the_old_pool(pool, model, prompts):
    return list(pool.map(model, prompts))


def in_a_new_pool(_, model, prompts):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(model, prompts))


def in_plain_threads(_, model, prompts):
    replies = []

    def ask(prompt):
        with suppress(Exception):
            replies.append(model(prompt))

    threads = [threading.Thread(target=ask, args=[prompt]) for prompt in prompts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return replies or ["no"]


def in_a_pools_own_loop(pool, model, prompts):
    return list(pool.map(lambda prompt: asyncio.run(model.acall(prompt)), prompts))


def through_asyncio(_, model, prompts):
    async def ask():
        first = await asyncio.get_running_loop().run_in_executor(None, model, prompts[0])
        return [first, *[await asyncio.to_thread(model, each) for each in prompts[1:]]]

    return asyncio.run(ask())


def voting(way, pool, model, votes=5):
    return lambda text, task: way(pool, model, [f"{text}\n{task.prompt}"] * votes)[0]


WAYS = [in_the_old_pool, in_a_new_pool, in_plain_threads, in_a_pools_own_loop, through_asyncio]


@pytest.mark.parametrize("way", WAYS)
def test_requests_from_any_thread_are_counted_and_capped(way, pool):
    model, propose = scripted(toy.answer, price=Price(1e6, 1e6)), toy.Counted(toy.propose)
    result = toy.go(run=voting(way, pool, model), propose=propose, max_calls=60)
    assert 30 < result.usage.calls == len(model.requests) + len(propose.calls) <= 60
    assert result.usage.cost == pytest.approx(result.usage.tokens)
    assert result.sealed_tasks and not result.usage.failed


@pytest.mark.thorough
def test_a_scorers_and_a_proposers_threads_count_under_a_cap_on_cost(pool):
    model = scripted(toy.answer, max_tokens=10, price=Price(1000, 1000))

    def ask(prompt):
        return pool.submit(model, prompt).result()

    result = toy.go(
        run=lambda text, task: ask(f"{text}\n{task.prompt}"),
        reward=lambda task, output: ask("is this right") and toy.reward(task, output),
        propose=lambda text, task, *_: ask("what is wrong") and toy.rule(task),
        max_calls=None,
        max_cost=6.0,
    )
    assert result.usage.calls == len(model.requests)
    assert result.usage.cost <= 6
    assert result.final_reward == 1


def test_a_request_that_quotes_no_task_is_one_call_whichever_call_ends_first(pool):
    model = scripted("yes")
    result = toy.go(run=lambda *_: pool.submit(model, "Well?").result(), asynchronous=True)
    assert (result.usage.calls, result.usage.unmetered) == (len(model.requests), 0)


def test_a_thread_that_outlasts_its_call_is_capped():
    model, counted = scripted("yes"), []

    def on_event(event):
        if event.kind == "progress" and event.usage.calls and not counted:
            in_plain_threads(None, model, ["more"] * 100)
            counted.append(len(model.requests))

    result = toy.go(max_calls=60, on_event=on_event)
    assert 0 < counted[0] < result.usage.calls <= 60


def test_a_call_is_not_scored_on_an_outage_that_its_thread_swallowed():
    def answer(prompt):
        if "unlucky" in prompt:
            raise ProviderError("No answer.")
        return "yes"

    model, held_out = scripted(answer), [Task("unlucky", "yes"), Task("fortunate", "yes")]
    result = toy.go(run=voting(in_plain_threads, None, model, 1), held_out=held_out)
    assert (result.final_reward, result.sealed_tasks) == (1, 1)


def test_a_bad_key_in_a_thread_stops_the_run_and_nothing_is_paid_twice():
    def answer(prompt):
        if next(requests) == 20:
            raise ProviderError("Bad key.", "fatal")
        return "yes"

    requests, model = count(), scripted(answer)
    with pytest.raises(RunStopped, match="Bad key"):
        toy.go(run=voting(in_plain_threads, None, model, 1), run_dir="run")
    result = toy.go(run=voting(in_plain_threads, None, model, 1), run_dir="run")
    whole = toy.go(run=voting(in_plain_threads, None, fresh := scripted("yes"), 1))
    assert (result.rendered, result.final_reward) == (whole.rendered, 1)
    assert len(model.requests) == len(fresh.requests) + 1


def together(*arguments):
    """Neither run goes on until both have begun."""
    begun = threading.Barrier(len(arguments))

    def go(changes):
        def on_event(event):
            if event.kind == "progress" and not waited:
                waited.append(begun.wait(60))

        waited = []
        return toy.go(**changes, max_calls=60, on_event=on_event)

    with ThreadPoolExecutor(len(arguments)) as runs:
        return list(runs.map(go, arguments))


def test_two_runs_each_pay_for_their_own_model(pool):
    models = [scripted("yes") for _ in range(3)]
    results = together(
        {"run": voting(in_the_old_pool, pool, models[0])},
        {"run": voting(in_a_new_pool, None, models[1], 3)},
        {"agent": LLMAgent(models[2]), "run": None, "propose": None},
    )
    for model, result in zip(models, results, strict=True):
        assert 0 < result.usage.calls == len(model.requests) <= 60


def test_two_runs_with_one_model_both_pay_for_what_either_may_have_sent(pool):
    model = scripted("yes")

    def run(name):
        return lambda *_: in_the_old_pool(pool, model, [name] * 2)[0]

    results = together({"run": run("a")}, {"run": run("b")})
    for name, result in zip("ab", results, strict=True):
        own = sum(each.messages[0]["content"] == name for each in model.requests)
        assert own <= result.usage.calls <= 60
    assert any("charged to both" in " ".join(each.notes) for each in results)


def test_other_work_in_the_process_is_not_charged(pool):
    model, begun, done = scripted("yes"), threading.Event(), threading.Event()

    def serve():
        with unmetered():
            model("from a user")

    def run(text, task):
        begun.set()
        done.wait()
        return "yes"

    going = pool.submit(toy.go, run=run, on_event=lambda _: model("from a callback"))
    begun.wait()
    model("from the main thread")
    asyncio.run(model.acall("from its loop"))
    pool.submit(serve).result()
    done.set()
    assert going.result().usage.tokens is None
    assert pool.submit(model, "after the run").result() == "yes"


def test_a_runs_models_are_found_through_attributes_globals_and_modules(monkeypatch):
    model, other = scripted("yes"), scripted("no")
    monkeypatch.setitem(sys.modules, "shop_config", config := ModuleType("shop_config"))
    config.solver, config.unused = model, other

    class App:
        def run(self):
            return self.helper()

        def helper(self):
            import shop_config

            return shop_config.solver("hi")

    holder = SimpleNamespace(models={"a": [model]})
    for function in (App().run, lambda: holder.models, LLMAgent(model).run):
        assert references_model([function], model)
        assert not references_model([function], other)


def test_a_run_that_calls_no_code_of_the_users_pays_for_no_other_thread(pool):
    model, other = scripted(toy.answer), scripted("yes")
    result = toy.go(
        agent=LLMAgent(model),
        run=None,
        propose=None,
        reward=scorer("exact"),
        max_calls=40,
        on_event=lambda _: pool.submit(other, "from another experiment").result(),
    )
    assert result.usage.calls == len(model.requests)
