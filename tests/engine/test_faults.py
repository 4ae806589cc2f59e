import asyncio
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from random import Random
from urllib.error import HTTPError

import httpx2
import pytest

from evograft import (
    InputError,
    LLMAgent,
    RunStopped,
    Score,
    SingleSlot,
    Task,
    openai_compatible,
    reflector,
)
from evograft.core.retries import Retries
from evograft.engine import gateway
from tests import servers, toy
from tests.servers import ModelServer

KEY = "sk-test-0123456789abcdef"


def served(server, attempts=10):
    retries = Retries(attempts, first_wait=0.001, longest_wait=0.01)
    return openai_compatible("toy", base_url=server.url, api_key=KEY, retries=retries, timeout=1)


def through(model):
    agent = LLMAgent(model, propose=reflector(model, examples=False))
    return {"agent": agent, "run": None, "propose": None}


@pytest.mark.slow
def test_a_fifth_of_requests_failing_changes_no_decision():
    with ModelServer(toy.answer) as server:
        clean = toy.go(**through(served(server)))
    with ModelServer(toy.answer, faults=[servers.STALL], fault_rate=0.2) as server:
        faulty = toy.go(**through(served(server)))
    assert (faulty.history, faulty.final_reward) == (clean.history, 1)
    assert (faulty.usage.calls, faulty.usage.tokens) == (clean.usage.calls, server.tokens)
    assert faulty.usage.lost == len(server.requests) - server.answered > 10


def test_a_swallowed_outage_is_left_out_and_not_scored():
    with ModelServer(lambda _: "yes", fault_rate=0.3) as server:
        model = served(server, attempts=1)

        def run(text, task):
            with suppress(Exception):
                return model(task.prompt)
            return "no"

        result = toy.go(run=run)
    assert result.baseline_reward == 1
    assert result.usage.lost > 10
    assert not result.outcomes()


@pytest.mark.thorough
@pytest.mark.parametrize("fault", [servers.QUOTA, servers.FORBIDDEN])
def test_a_fatal_error_shuts_the_door_and_the_run_resumes(fault):
    with ModelServer(toy.answer, faults=[None] * 30 + [fault] * 500) as server:
        model = served(server)

        def run(text, task):
            for _ in range(3):
                with suppress(Exception):
                    return model(f"{text}\n{task.prompt}")
            return "no"

        with pytest.raises(RunStopped, match=r"quota|403") as stop:
            toy.go(run=run, run_dir="run")
        assert len(server.requests) <= 30 + 4
    assert "run_dir='run'" in stop.value.__notes__[0]
    with ModelServer(toy.answer) as server:
        model = served(server)
        assert toy.go(run=run, run_dir="run").final_reward == 1


def test_a_dead_server_stops_the_run():
    dead = ModelServer(fault_rate=1, random_faults=[servers.SERVER_ERROR])
    with dead, pytest.raises(RunStopped, match="in a row got no answer"):
        toy.go(**through(served(dead, attempts=2)))


@pytest.mark.thorough
def test_a_run_that_raises_at_random_finishes_and_says_so():
    dice = Random(0)

    def run(text, task):
        if dice.random() < 0.1:
            raise ValueError("flaky")
        return toy.run(text, task)

    result = toy.go(run=run, max_calls=400)
    assert result.rendered.count("Handle") == 3
    assert f"{result.usage.failed} calls failed" in " ".join(result.notes)


def test_a_bare_clients_connection_error_is_retried():
    faults = [ConnectionResetError()] * 3

    def run(text, task):
        with suppress(IndexError):
            raise faults.pop()
        return "yes"

    result = toy.go(run=run)
    assert (result.usage.lost, result.usage.failed, result.outcomes()) == (3, 0, {})


def from_httpx(status):
    request = httpx2.Request("GET", "http://127.0.0.1")
    return httpx2.HTTPStatusError("", request=request, response=httpx2.Response(status))


def from_urllib(status):
    return HTTPError("http://127.0.0.1", status, "", {}, None)


def in_a_group(status):
    return ExceptionGroup("", [ValueError(), from_httpx(status)])


def as_a_cause(status):
    error = RuntimeError()
    error.__cause__ = from_urllib(status)
    return error


@pytest.mark.thorough
@pytest.mark.parametrize("error", [from_httpx, from_urllib, in_a_group, as_a_cause])
def test_a_bare_clients_status_says_whose_fault_it_is(error):
    def meeting(status):
        faults = [error(status)]

        def run(text, task):
            if faults and task.prompt == "sealed":
                raise faults.pop()
            return "yes"

        return toy.go(run=run, held_out=[Task("sealed", "yes")])

    assert (meeting(503).final_reward, meeting(400).final_reward) == (1, 0)
    with pytest.raises(RunStopped):
        meeting(401)


def test_a_retry_of_one_request_does_not_hide_the_outage_of_another():
    with ModelServer(fault_rate=1) as dead, ModelServer(lambda _: "no") as shaky:
        first, second = served(dead, attempts=1), served(shaky)

        def run(text, task):
            if task.prompt != "unlucky":
                return "yes"
            with suppress(Exception):
                return first("hi")
            shaky.inject(servers.SERVER_ERROR)
            return second("hi")

        result = toy.go(run=run, held_out=[Task("unlucky", "yes"), Task("lucky", "yes")])
    assert (result.final_reward, result.sealed_tasks) == (1, 1)


def test_sealed_tasks_that_an_outage_took_are_asked_again(monkeypatch):
    monkeypatch.setattr(gateway, "CLIENT_RETRIES", Retries(attempts=1))
    held_out = [Task(f"red other {i}", "yes") for i in range(6)]

    def run(text, task):
        if task in held_out:
            raise ConnectionError
        return toy.run(text, task)

    with pytest.raises(RunStopped, match="in a row"):
        toy.go(run=run, held_out=held_out, max_calls=1_000, run_dir="run")
    result = toy.go(held_out=held_out, max_calls=1_000, run_dir="run")
    assert (result.final_reward, result.sealed_tasks) == (1, 6)


def test_a_lost_probe_is_no_pass(monkeypatch):
    monkeypatch.setattr(gateway, "CLIENT_RETRIES", Retries(attempts=1))
    tasks, faults, propose = toy.tasks(20), [ConnectionError()], toy.Counted(toy.propose)

    def run(text, task):
        if task == tasks[7] and faults:
            raise faults.pop()
        return "no" if task == tasks[7] else "yes"

    toy.go(tasks=tasks, held_out=[Task("other", "yes")], run=run, propose=propose)
    assert propose.calls


def test_a_run_that_hangs_for_good_is_stopped():
    release = threading.Event()
    run = toy.Counted(lambda *_: "no" if len(run.calls) < 5 else release.wait())
    with pytest.raises(RunStopped, match="call_timeout"):
        toy.go(run=run, call_timeout=0.2, n_workers=16, max_calls=2_000)
    release.set()


def test_a_cancellation_inside_run_is_its_own_failure():
    async def run(text, task):
        if task.prompt == "sealed":
            inner = asyncio.create_task(asyncio.sleep(9))
            inner.cancel()
            await inner
        return "yes"

    assert toy.go(run=run, held_out=[Task("sealed", "yes")]).usage.failed == 1


@pytest.mark.thorough
def test_a_task_that_never_returns_is_left_out():
    release, tasks = threading.Event(), toy.tasks(60)

    def run(text, task):
        if task in (tasks[0], tasks[-1]):
            release.wait()
        return toy.run(text, task)

    result = toy.go(
        tasks=tasks[:45], held_out=tasks[45:], run=run, call_timeout=1, asynchronous=True
    )
    release.set()
    assert (result.final_reward, result.sealed_tasks) == (1, 14)


def test_a_run_that_never_works_stops_early():
    with pytest.raises(RunStopped, match="KeyError: 'oops'"):
        toy.go(run=lambda *_: {}["oops"], max_calls=5_000)


def test_a_start_that_always_fails_can_be_mended():
    def run(text, task):
        return "yes" if "Handle" in text else {}["unparsed"]

    result = toy.go(run=run)
    assert (result.baseline_reward, result.final_reward) == (0, 1)


@pytest.mark.thorough
@pytest.mark.parametrize("bad", [float("nan"), 7, None, "1"])
def test_a_bad_reward_late_in_a_run_loses_nothing(bad):
    run = toy.Counted(toy.run)

    def reward(task, output):
        return bad if len(run.calls) > 60 else toy.reward(task, output)

    with pytest.raises(RunStopped, match="a number from 0 to 1"):
        toy.go(run=run, reward=reward, run_dir="run")
    paid = len(run.calls)
    result = toy.go(run=run, run_dir="run")
    whole = toy.go(run=(fresh := toy.Counted(toy.run)))
    assert result.history == whole.history
    assert paid < len(run.calls) == len(fresh.calls)


def test_a_run_has_to_return_text():
    with pytest.raises(InputError, match="must return text"):
        toy.go(run=lambda *_: 4, run_dir="run")
    assert toy.go(run_dir="run").final_reward == 1


def test_a_secret_is_redacted_however_it_is_spelt_or_raised(monkeypatch):
    secret = 'hunter2"\\ä-hunter2'
    monkeypatch.setenv("DATABASE_PASSWORD", secret)

    def fail(text):
        raise KeyError(text)

    with pytest.raises(RunStopped) as stop:
        toy.go(run=lambda *_: secret, reward=lambda *_: fail(secret), run_dir="run")
    assert "KeyError" in str(stop.value)
    assert "hunter2" not in "".join(traceback.format_exception(stop.value))
    assert not any(b"hunter2" in path.read_bytes() for path in Path("run").glob("journal*"))
    with pytest.raises(InputError, match="gold answer of task 61"):
        toy.go(held_out=[Task("other", secret)])


def test_secrets_reach_no_file_and_no_message(monkeypatch):
    other = "hunter2-hunter2-hunter2"
    monkeypatch.setenv("DATABASE_PASSWORD", other)
    leak = f"{KEY} {other}"
    with ModelServer(
        lambda _: f"no {leak}", faults=[None] * 40 + [servers.error(401, leak)]
    ) as server:
        model = served(server)
        with pytest.raises(RunStopped) as stop:
            toy.go(run=lambda *_: model("hi"), propose=lambda *_: f"Use {leak}", run_dir="run")
    saved = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert b"[redacted]" in saved
    for secret in (KEY, other):
        assert secret.encode() not in saved
        assert secret not in str(stop.value)
    with pytest.raises(InputError, match="secret"):
        toy.go(strategy=SingleSlot(leak))


def test_a_metric_may_be_none_but_not_text():
    def scoring(judge):
        return lambda task, output: Score(toy.reward(task, output), metrics={"judge": judge})

    with pytest.raises(RunStopped, match="must map names to numbers"):
        toy.go(reward=scoring("good"), run_dir="run")
    assert toy.go(reward=scoring(None), run_dir="run").final_reward == 1
