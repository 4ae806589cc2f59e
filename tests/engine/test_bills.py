"""Caps on tokens and cost, against servers that bill too much or drop connections."""

import threading
import time
import zlib
from collections import Counter

import pytest

from evograft import LLMAgent, Price, Task
from evograft.core.chat import Reply
from evograft.models import Model, ProviderError, Retries
from evograft.models.base import join_messages
from evograft.models.prices import TokenCounts, price_tokens
from tests import toy

PRICE = Price(1, 10)


class Provider(Model):
    """It bills `hidden(number)` more tokens for a request, and drops the share `drops` of them."""

    def __init__(self, max_tokens, hidden=lambda number: 0, drops=0.0, wait=0.0):
        super().__init__("provider", max_tokens=max_tokens, retries=Retries(longest_wait=0))
        self.hidden, self.drops, self.wait = hidden, drops, wait
        self.sent, self.bills, self.before_a_bill = Counter(), [], 0
        self._lock = threading.Lock()

    def worst_case(self, request):
        return price_tokens(TokenCounts(len(join_messages(request)), self.max_tokens), PRICE)

    def send(self, request):
        prompt = join_messages(request)
        text = toy.answer(prompt)
        with self._lock:
            self.sent[prompt] += 1
            self.before_a_bill += not self.bills
            dropped = zlib.crc32(f"{self.sent[prompt]}{prompt}".encode()) % 100 < 100 * self.drops
        time.sleep(self.wait)
        with self._lock:
            tokens = TokenCounts(len(prompt) // 4, len(text) // 4 + self.hidden(len(self.bills)))
            self.bills.append(usage := price_tokens(tokens, PRICE))
        if dropped:
            raise ProviderError("The connection was dropped.", maybe_billed=True)
        return Reply(text, usage=usage)

    @property
    def cost(self):
        return sum(bill.cost for bill in self.bills)


def go(model, **changes):
    usual = {"agent": LLMAgent(model), "run": None, "propose": None, "max_calls": None}
    return toy.go(**usual | changes)


@pytest.mark.parametrize("cap", [{"max_cost": 0.25}, {"max_tokens": 25_000}])
def test_a_cap_holds_against_a_server_that_bills_past_max_tokens(cap):
    model = Provider(100, lambda _: 3_000, wait=0.02)
    result = go(model, **cap, n_workers=32, asynchronous=True)
    assert model.before_a_bill == 1
    assert result.usage.cost == pytest.approx(model.cost)
    assert model.cost <= 0.25 and result.usage.tokens <= 25_000
    said = " ".join(result.notes)
    assert "billed past the limit" in said
    assert "raise" not in said.lower()


def test_holds_learn_from_a_later_bill_and_remember_it_after_a_resume():
    model = Provider(100, lambda number: 3_000 * (number >= 10))
    with pytest.raises(KeyboardInterrupt):
        go(model, max_cost=1.0, run_dir="run", on_event=toy.interrupt_after(20))
    model.hidden = lambda number: 3_000 * (number % 2)
    go(model, max_cost=1.0, run_dir="run", n_workers=32)
    assert 0.5 < model.cost <= 1


def test_an_excess_that_could_not_be_foreseen_is_reported():
    model = Provider(100, lambda _: 30_000)
    result = go(model, max_cost=0.25, n_workers=32, asynchronous=True)
    assert len(model.bills) == 1
    said = " ".join(result.notes)
    assert f"${model.cost - 0.25:.4f} over max_cost" in said
    assert "raise" not in said.lower()


@pytest.mark.thorough
def test_an_honest_server_gets_every_worker_after_its_first_bill():
    met, model = threading.Barrier(4), Provider(100)
    send, waited = model.send, []

    def meeting(request):
        if model.bills and len(waited) < 4:
            waited.append(request)
            met.wait(60)
        return send(request)

    model.send = meeting
    result = go(model, max_cost=5.0, n_workers=8, asynchronous=True, max_calls=2_000)
    assert not met.broken and not result.usage.lost
    assert "billed" not in " ".join(result.notes)


@pytest.mark.parametrize("cap", [{"max_cost": 0.25}, {"max_cost": 1.0}, {"max_tokens": 80_000}])
@pytest.mark.thorough
def test_the_reserve_holds_when_connections_drop(cap):
    model = Provider(4_096, drops=0.07)
    held_out = [Task(f"{toy.COLOURS[i % 3]} other {i}", "yes") for i in range(64)]
    result = go(model, **cap, held_out=held_out, n_workers=8)
    assert result.usage.lost >= 5
    assert result.sealed_tasks == 64
    assert model.cost <= cap.get("max_cost", 1)
    assert sum(bill.tokens for bill in model.bills) <= cap.get("max_tokens", 10**9)
