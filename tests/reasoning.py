"""A mock of a hosted model that reasons, and that keeps its provider's rules on `max_tokens`."""

import threading
from typing import NamedTuple

from evograft import LLMAgent, Price, reflector
from evograft.core.chat import Reply
from evograft.models import HostedModel, ProviderError, Retries
from evograft.models.base import join_messages
from tests import toy


class Bill(NamedTuple):
    prompt: str
    limit: int
    tokens: int
    cost: float
    was_cut: bool


def is_reflection(prompt):
    return "<case>" in prompt or "already tidy" in prompt


class Reasoner(HostedModel):
    """It spends `thinks(prompt)` tokens of the limit before it answers, and bills for them.

    `refuses(limit, prompt_tokens)` may return an error, or the message of a 400.
    """

    def __init__(self, thinks=0, answer=toy.answer, refuses=None, name="reasoner", **settings):
        super().__init__(name, price=Price(1, 10), retries=Retries(longest_wait=0), **settings)
        self.thinks, self.answers, self.refuses = thinks, answer, refuses
        self.bills, self.refused = [], []

    def generate(self, request):
        prompt, limit = join_messages(request), request.max_tokens
        read = len(prompt) // 4 + 1
        if self.refuses and (error := self.refuses(limit, read)):
            self.refused.append(limit)
            message = f"{self.name} answered 400: {error}"
            raise ProviderError(message, "request") if isinstance(error, str) else error
        thought = self.thinks(prompt) if callable(self.thinks) else self.thinks
        text = self.answers(prompt)
        needed = thought + -(-len(text) // 4)
        usage = self.usage(read, min(needed, limit))
        self.bills.append(Bill(prompt, limit, usage.tokens, usage.cost, needed > limit))
        if needed > limit:
            return Reply(text[: 4 * max(0, limit - thought)], "length", usage)
        return Reply(text, usage=usage)

    @property
    def cost_so_far(self):
        return sum(bill.cost for bill in self.bills)


def go(model, writer=None, **changes):
    agent = LLMAgent(model, propose=reflector(writer or model, examples=False))
    return toy.go(**{"agent": agent, "run": None, "propose": None} | changes)


class Meeting:
    """An answer that has `size` requests wait for each other, once `after` have been answered."""

    def __init__(self, size, after):
        self.barrier, self._after, self._seen = threading.Barrier(size), after, 0
        self._lock = threading.Lock()

    def __call__(self, prompt):
        with self._lock:
            self._seen += 1
            waits = 0 < self._seen - self._after <= self.barrier.parties
        if waits:
            self.barrier.wait(30)
        return toy.answer(prompt)
