"""Faults in the set-up of a model, which a run's first calls have to find. The models are mocks."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from evograft import (
    InputError,
    RunStopped,
    Task,
    ToolAgent,
    evolve,
    evolve_program,
    local_model,
    reflector,
    scorer,
    scripted,
)
from evograft.agents.context import ContextWindow
from evograft.demos import tiny_shop
from evograft.engine import gateway
from evograft.engine.result import read_run
from evograft.models import ProviderError
from evograft.storage.folder import open_journal
from tests import servers, toy
from tests.programs import toy as programs
from tests.reasoning import Reasoner, go, is_reflection

pytestmark = pytest.mark.thorough
RETIRED = ProviderError("404: it was retired. Check the model's name.", "fatal")


def wordy(prompt):
    """The right answer comes last, unless the model is told to be brief."""
    if is_reflection(prompt):
        return "<add>Be brief.</add>"
    return "yes" if "Be brief" in prompt else "Let me think. " * 20 + "yes"


def ends_right(task, output):
    return float(output.endswith(task.gold))


def statuses(run_dir):
    with open_journal(run_dir) as journal:
        sql = "SELECT json_extract(outcome, '$.rollouts[0].status') FROM steps"
        return {status for (status,) in journal.query(sql)} - {None}


@pytest.mark.parametrize(
    ("faulty", "said"),
    [
        ({"answer": wordy, "max_tokens": 20}, "cut off at 20 tokens.*--reply-tokens"),
        ({"thinks": 50, "max_tokens": 20}, "cut off at 20 tokens.*--reply-tokens"),
        ({"answer": lambda _: " "}, "were empty"),
        ({"thinks": 10**9}, "cut off at .*reasoning effort"),
    ],
)
def test_unusable_answers_stop_the_run_unscored_and_it_resumes_once_mended(faulty, said, tmp_path):
    model, writer = Reasoner(**faulty), scripted(wordy)
    with pytest.raises(RunStopped, match=said):
        go(model, writer, reward=ends_right, run_dir="run")
    assert len(model.bills) <= 12 and not writer.requests
    assert statuses(tmp_path / "run") == {"lost"}
    result = go(Reasoner(answer=wordy), writer, reward=ends_right, run_dir="run", max_calls=60)
    assert (result.baseline_reward, result.verdict) == (1, "unchanged")


def test_a_run_too_short_to_be_sure_still_gives_no_score_for_unusable_answers():
    model = Reasoner(answer=lambda _: "")
    with pytest.raises(RunStopped, match="were empty"):
        go(model, tasks=toy.tasks(1), held_out=[Task("other", "yes")], n_workers=1)


def test_a_budget_that_cuts_off_every_answer_is_named():
    model = Reasoner(30_000)
    with pytest.raises(RunStopped, match="Raise max_cost"):
        go(model, max_cost=0.2)
    assert len(model.bills) == 1


def test_a_few_cut_off_answers_are_the_candidates_and_get_a_note():
    model = Reasoner(lambda prompt: 50 * ("hard" in prompt), lambda _: "yes", max_tokens=20)
    result = go(model, tasks=toy.tasks(12), held_out=[Task("easy", "yes"), Task("hard", "yes")])
    assert result.final_reward == 0.5
    assert "1 wrong answer had been cut off" in " ".join(result.notes)


def test_a_limit_that_leaves_room_for_a_label_is_no_fault():
    tasks = [Task(f"item {n}", ["yess", "nope", "nope"][n % 3]) for n in range(30)]
    model = Reasoner(answer=lambda _: "yess, because", max_tokens=1)
    result = go(model, scripted("<no_edit/>"), tasks=tasks, max_calls=40)
    assert result.sealed_tasks and 0 < result.baseline_reward < 1


def test_a_reasoning_reflector_and_judge_work_by_default():
    def grade(prompt):
        return "Score: 10" if ">\nyes\n</response" in prompt else "Score: 0"

    writer, judge = Reasoner(20_000, name="writer"), Reasoner(6_000, grade, name="judge")
    result = go(Reasoner(), writer, reward=scorer("judge", model=judge), max_calls=160)
    assert result.final_reward > result.baseline_reward
    assert [bill.limit for bill in writer.bills + judge.bills if bill.was_cut] == [16, 16]


@pytest.mark.parametrize(
    ("faulty", "said"),
    [
        ({"thinks": 5_000, "max_tokens": 4_096}, "cut off at 4,096 tokens.*--reflector-setting"),
        ({"answer": lambda _: ""}, "were empty"),
    ],
)
def test_a_reflector_whose_replies_are_all_unusable_stops_the_run(faulty, said):
    writer = Reasoner(name="writer", **faulty)
    with pytest.raises(RunStopped, match=f"of writer, for `reflector`, .*{said}"):
        go(Reasoner(), writer, max_calls=2_000)
    assert len(writer.bills) <= 20


def test_a_judge_that_is_always_cut_off_stops_the_run_unscored(tmp_path):
    judge = Reasoner(500, name="judge", max_tokens=100)
    with pytest.raises(RunStopped, match=r"cut off at 100 tokens.*--judge-setting"):
        go(Reasoner(), reward=scorer("judge", model=judge), run_dir="run")
    assert statuses(tmp_path / "run") <= {"lost"}


def test_a_run_whose_proposals_were_all_unusable_says_so():
    result = go(Reasoner(), Reasoner(answer=lambda _: "Happy to help!", name="writer"), rounds=1)
    assert "No proposal that a model wrote could be used: 4 unreadable" in " ".join(result.notes)


@pytest.mark.parametrize("role", ["solver", "writer", "judge"])
def test_a_retired_name_in_any_role_costs_almost_nothing_and_can_be_corrected(role, tmp_path):
    def attempt(retired):
        answers = {"solver": toy.answer, "writer": lambda _: "OK", "judge": lambda _: "Score: 10"}
        models = {name: Reasoner(answer=each, name=name) for name, each in answers.items()}
        if retired:
            models[role] = Reasoner(name="old", refuses=lambda *_: RETIRED)
        reward = scorer("judge", model=models["judge"])
        return go(models["solver"], models["writer"], reward=reward, run_dir="run", max_calls=40)

    with pytest.raises(RunStopped, match="retired"):
        attempt(retired=True)
    assert (read_run(tmp_path / "run").usage.tokens or 0) < 30
    assert attempt(retired=False).final_reward == 1


@pytest.mark.parametrize("role", ["reflector", "judge", "summariser"])
@pytest.mark.parametrize("fault", ["retired", "cost of late is unknown"])
def test_every_role_is_checked_before_the_first_rollout(role, fault):
    solver, late = Reasoner(), Reasoner(name="late", refuses=lambda *_: RETIRED)
    late._price = late._price if fault == "retired" else None
    models = {"reflector": solver, "judge": solver, "summariser": solver, role: late}
    window = ContextWindow("clipping", 4_000, models["summariser"], recall=0)
    agent = ToolAgent(solver, context=window, propose=reflector(models["reflector"]))
    reward = scorer("judge", model=models["judge"])
    with pytest.raises((RunStopped, InputError), match=fault):
        toy.go(agent=agent, run=None, propose=None, reward=reward, max_cost=1)
    assert not solver.bills


@pytest.mark.parametrize(
    "method", ["agentevolver", pytest.param("early-experience", marks=pytest.mark.slow)]
)
def test_a_teacher_is_checked_before_the_first_rollout(method, tmp_path):
    model = Reasoner() if method == "agentevolver" else local_model(tiny_shop.folder())
    agent = ToolAgent(model, "shop", tool_calls="text")
    teacher = Reasoner(name="late", refuses=lambda *_: RETIRED)
    with pytest.raises(RunStopped, match="retired"):
        evolve(agent.tasks(), agent=agent, method=method, teacher=teacher, run_dir="run")
    assert read_run(tmp_path / "run").usage.tokens < 30


def test_only_a_model_that_is_used_late_gets_an_extra_request_and_only_once():
    solver, twin, writer = Reasoner(), Reasoner(), Reasoner(name="writer")
    go(solver, twin, max_calls=20)
    with pytest.raises(KeyboardInterrupt):
        go(solver, writer, max_calls=40, run_dir="run", on_event=toy.interrupt_after(2))
    go(solver, writer, max_calls=40, run_dir="run")
    assert [sum(b.limit == 16 for b in each.bills) for each in (solver, twin, writer)] == [0, 0, 1]


def test_a_program_writer_reasons_by_default_and_a_rare_second_one_is_checked_first():
    writer = Reasoner(20_000, lambda _: programs.fenced("x = 3"))
    result = evolve_program("x = 1", programs.score, model=writer, iterations=1, max_cost=0.5)
    assert result.outcomes() == {"committed": 1} and len(writer.bills) == 1
    old = Reasoner(name="old", refuses=lambda *_: RETIRED)
    with pytest.raises(RunStopped, match="retired"):
        evolve_program("x = 1", programs.score, model={writer: 99, old: 1}, iterations=5)


def test_the_command_refuses_a_retired_reflector_and_cut_off_answers(cli, server, tmp_path):
    rows = "".join(f"{task.prompt},yes\n" for task in toy.tasks(40))
    (tmp_path / "t.csv").write_text(f"question,answer\n{rows}")
    command = ["evolve", "t.csv", "--score", "exact", "--model", "openai:new", "--max-calls", 100]
    server.inject(servers.error(404, "The model `old` has been shut down."))
    assert "Check the model's name" in cli(*command, "--reflector", "openai:old", status=1).err
    assert [request.body["model"] for request in server.requests] == ["old"]
    server.answer = wordy
    assert "--reply-tokens" in cli(*command, "--reply-tokens", 20, status=1).err


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_the_default_timeout_waits_for_a_reply_but_not_for_a_function(on_a_thread, monkeypatch):
    """The slow reply ends only once the other call, which began after it, has been abandoned."""
    monkeypatch.setattr(gateway, "IDLE_TIMEOUT", 0.2)
    abandoned = threading.Event()

    def answer(prompt):
        if prompt == "slow":
            assert abandoned.wait(30)
            time.sleep(0.05)
        return "yes"

    model, tried = Reasoner(answer=answer), []

    def run(text, task):
        if task.prompt == "hangs":
            tried.append(task)
            abandoned.set() if len(tried) > 1 else abandoned.wait(30)
        if not on_a_thread:
            return model(task.prompt)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(model, task.prompt).result()

    sealed = [Task("slow", "yes"), Task("hangs", "yes")]
    result = toy.go(run=run, tasks=toy.tasks(2), held_out=sealed, asynchronous=True)
    assert result.sealed_tasks == 2 and len(tried) == 2
    assert sum(bill.prompt == "slow" for bill in model.bills) == 1


def test_a_timeout_that_the_user_set_ends_a_slow_reply():
    release = threading.Event()
    model = Reasoner(answer=lambda _: str(release.wait(30)))
    with pytest.raises(RunStopped, match=r"call_timeout, 0\.05 s"):
        go(model, call_timeout=0.05, n_workers=8)
    release.set()
