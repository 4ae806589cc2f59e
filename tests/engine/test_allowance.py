"""A generous limit on replies, under a small cap on cost or tokens. The models are mocks."""

import math
import shutil
import sqlite3
import threading
import time
import zlib
from contextlib import closing
from itertools import cycle
from random import Random

import pytest

from evograft import InputError, RunStopped, Task
from evograft.core.chat import Reply, ReplyUsage
from evograft.models import Model, ProviderError, Retries
from tests import toy
from tests.reasoning import Meeting, Reasoner, go, is_reflection

pytestmark = pytest.mark.thorough
MANY = tuple(f"hue{n}" for n in range(40))  # so many rules that a small budget ends the search
SEALED = [Task(f"{MANY[n]} other {n}", "yes") for n in range(20)]


def thinking(solver, reflector, spread=0.0):
    """The tokens of reasoning are log-normal, and depend only on the prompt."""

    def thinks(prompt):
        factor = Random(zlib.crc32(prompt.encode())).lognormvariate(0, spread)
        return round(factor * (reflector if is_reflection(prompt) else solver))

    return thinks


def under(model, **changes):
    usual = {"tasks": toy.tasks(120, MANY[:12]), "held_out": SEALED, "max_calls": None}
    return go(model, **usual | {"n_workers": 8} | changes)


@pytest.mark.parametrize(
    ("cap", "spread", "settings"),
    [
        ({"max_cost": 0.5}, 0, {}),
        ({"max_cost": 0.5}, 0.7, {}),
        ({"max_tokens": 60_000}, 0, {}),
        ({"max_cost": 1.0}, 0, {"max_tokens": 100_000}),
    ],
)
def test_a_small_cap_is_spent_usefully_concurrently_and_with_a_score(cap, spread, settings):
    """One request at the model's own limit would hold two thirds of the cap, or all of it."""
    meeting = Meeting(1 if settings else 7, after=1)
    model = Reasoner(thinking(150, 5_000, spread), meeting, **settings)
    result = under(model, **cap)
    ((name, limit),) = cap.items()
    amounts = [bill.cost if name == "max_cost" else bill.tokens for bill in model.bills]
    useful = sum(each for each, bill in zip(amounts, model.bills, strict=True) if not bill.was_cut)
    assert 0.6 * limit < useful <= sum(amounts) <= limit
    assert result.usage.cost == pytest.approx(model.cost_so_far)
    assert result.sealed_tasks == 20 and result.final_reward > result.baseline_reward
    assert not meeting.barrier.broken and not result.usage.lost


@pytest.mark.parametrize("seed", range(6))
def test_no_cap_is_passed_whatever_replies_need(seed):
    dice = Random(seed)
    model = Reasoner(thinking(dice.choice([100, 300]), dice.choice([100, 9_000]), spread=2))
    caps = {"max_cost": dice.uniform(0.01, 0.6), "max_tokens": dice.randint(2_000, 80_000)}
    caps = dict(dice.sample(sorted(caps.items()), dice.randint(1, 2)))
    try:
        under(model, **caps, n_workers=dice.choice([1, 32]), asynchronous=True)
    except RunStopped as stop:
        assert "Raise" in str(stop)
    assert 0 < model.cost_so_far <= caps.get("max_cost", math.inf)
    assert sum(bill.tokens for bill in model.bills) <= caps.get("max_tokens", math.inf)


def with_one_hard_task(tokens, **changes):
    model = Reasoner(lambda prompt: tokens if "hard" in prompt else 10, lambda _: "yes")
    sealed = [*SEALED[:8], Task("hard one", "yes")]
    return model, under(model, tasks=toy.tasks(8), held_out=sealed, max_cost=0.5, **changes)


def test_a_reply_that_the_budgets_limit_cut_off_is_asked_again_and_not_scored():
    model, result = with_one_hard_task(4_000)
    assert [bill.was_cut for bill in model.bills if "hard" in bill.prompt] == [True, False]
    assert (result.final_reward, result.sealed_tasks) == (1, 9)
    assert result.usage.calls == len(model.bills)


def test_a_reply_that_never_ends_gets_a_part_of_the_budget():
    model, result = with_one_hard_task(10**9)
    assert (result.final_reward, result.sealed_tasks) == (1, 8)
    assert model.cost_so_far < 0.3


@pytest.mark.parametrize("cap", [{}, {"max_cost": 0.5}])
def test_a_resume_replays_replies_that_had_other_limits(cap):
    """The run stops after a judge's replies, so that a resume has to ask for them again."""
    tokens = 4_000 if cap else 40_000
    first, second = (Reasoner(lambda p: tokens * ("hard" in p), lambda _: "yes") for _ in "ab")

    def judging(model, fails):
        def reward(task, output):
            model(task.prompt)
            return None if fails and "hard" in task.prompt else 1

        solver = Reasoner(name="solver", answer=lambda _: "yes")
        sealed = [Task("hard one", "yes")]
        return under(solver, tasks=toy.tasks(8), held_out=sealed, reward=reward, run_dir="r", **cap)

    with pytest.raises(RunStopped, match="from 0 to 1"):
        judging(first, fails=True)
    assert [bill.was_cut for bill in first.bills if "hard" in bill.prompt] == [True, False]
    assert judging(second, fails=False).final_reward == 1
    assert not second.bills


def test_requests_that_a_kill_leaves_charged_are_a_small_part_of_the_cap():
    model = Reasoner(thinking(60, 300))
    with pytest.raises(KeyboardInterrupt):
        under(model, max_cost=0.2, run_dir="run", on_event=toy.interrupt_after(40))
    holds = [bill.limit * 10 / 1e6 for bill in model.bills if not is_reflection(bill.prompt)]
    assert sum(holds[-8:]) < 0.2 * 0.2
    with sqlite3.connect("run/journal.sqlite") as journal:
        sql = "UPDATE calls SET status = 'open', cost = ? WHERE status = 'answered' AND id > ?"
        (last,) = journal.execute("SELECT max(id) FROM calls").fetchone()
        assert journal.execute(sql, (holds[-1], last - 16)).rowcount >= 5
    journal.close()
    result = under(model, max_cost=0.2, run_dir="run")
    assert result.sealed_tasks == 20 and result.final_reward > 0


def test_a_run_killed_with_its_whole_budget_held_still_gets_a_score():
    """The run is copied, as a kill would leave it, while eight sealed requests fill the cap."""
    meeting = Meeting(8, after=0)
    meeting.barrier = threading.Barrier(8, lambda: shutil.copytree("run", "killed"))

    def answer(prompt):
        return (meeting if "other" in prompt and not is_reflection(prompt) else toy.answer)(prompt)

    model = Reasoner(answer=answer, max_tokens=1_000)
    under(model, max_cost=1, run_dir="run", tasks=toy.tasks(24))
    with closing(sqlite3.connect("killed/journal.sqlite")) as journal:
        (cap,) = journal.execute("SELECT total(cost) + 1e-6 FROM calls").fetchone()
    result = under(Reasoner(max_tokens=1_000), max_cost=cap, run_dir="killed", tasks=toy.tasks(24))
    assert result.usage.lost == 8 and "If the unanswered attempts were billed" in str(result.notes)
    assert result.sealed_tasks == 20 and result.usage.cost <= cap


def test_a_cap_that_cannot_pay_for_one_reflection_is_an_error_and_can_be_raised():
    model = Reasoner(thinking(0, 3_000))
    with pytest.raises(RunStopped, match=r"max_cost=0.03 is too small.* to reasoner .*\$0\.0"):
        under(model, max_cost=0.03, run_dir="run")
    assert model.cost_so_far <= 0.03
    assert under(model, max_cost=0.2, run_dir="run").final_reward > 0


@pytest.mark.parametrize(("cap", "limit"), [(0.01, None), (0.01, 300), (0.06, 4_096)])
def test_a_cap_that_buys_rollouts_but_no_proposal_is_an_error(cap, limit):
    model = Reasoner(thinking(50, 200), max_tokens=limit)
    with pytest.raises(RunStopped, match=f"with no proposal. max_cost={cap} is too small"):
        under(model, max_cost=cap)
    assert model.bills and not any("other" in bill.prompt for bill in model.bills)


def test_a_cap_below_the_smallest_request_is_refused_before_spending():
    model = Reasoner()
    with pytest.raises(InputError, match=r"to reasoner may use up to \$0.00"):
        under(model, max_cost=0.001)
    assert not model.bills


def test_a_call_that_is_yet_to_be_refused_does_not_count_as_spending():
    model, delays = Reasoner(), cycle([0, 0.05])

    def run(_, task):
        time.sleep(next(delays))
        return model(task.prompt)

    with pytest.raises(InputError, match="too small to buy a result"):
        toy.go(run=run, max_cost=1e-6, asynchronous=True)
    assert not model.bills


def test_a_lowered_limit_stays_above_claudes_thinking_budget():
    message = "`max_tokens` must be greater than `thinking.budget_tokens`."
    model = Reasoner(answer=lambda _: "yes", refuses=lambda n, _: n <= 3_000 and message)
    result = under(model, tasks=toy.tasks(8), max_cost=0.2)
    assert model.refused and (result.final_reward, result.usage.failed) == (1, 0)


class Agent(Model):
    """It needs `needs(prompt)` dollars, and gives up at half of what it is granted."""

    def __init__(self, needs):
        super().__init__("agent", retries=Retries(longest_wait=0))
        self.needs, self.bills, self.granted = needs, [], []

    def worst_case(self, request):
        return ReplyUsage(cost=math.inf)

    def send(self, request):
        needed = self.needs(request.messages[-1]["content"])
        self.granted.append(request.max_cost)
        self.bills.append(cost := min(needed, (request.max_cost or math.inf) / 2))
        if cost < needed:
            raise ProviderError("It reached its budget.", usage=ReplyUsage(9, 9, cost))
        return Reply("yes", usage=ReplyUsage(9, 9, cost))


def test_an_agent_is_told_what_it_may_spend_and_an_aborted_call_is_charged_its_bill():
    agent = Agent(lambda prompt: 0.05 if "other 7" in prompt else 0.01)
    result = under(agent, tasks=toy.tasks(8), max_cost=1.0)
    assert result.usage.cost == pytest.approx(sum(agent.bills))
    assert (result.sealed_tasks, result.final_reward, result.usage.lost) == (20, 1, 1)
    assert max(agent.granted) <= 0.25
    free = Agent(lambda _: 0.01)
    assert under(free, tasks=toy.tasks(8), max_calls=100).usage.cost == pytest.approx(
        sum(free.bills)
    )
    assert set(free.granted) == {None}
