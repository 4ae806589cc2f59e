"""The simulated coder on loopback, and the record of what it was shown and what it wrote."""

import time
from random import Random
from threading import Lock

from benchmarks.programs.coder import CHATTER, programs_in, reply_to
from tests.servers import ModelServer, Response


class CoderServer(ModelServer):
    """The nth call of every run with one seed has the same luck and the same delay.

    Some systems can cap only their iterations, so past `budget` calls it only chats, for free.
    """

    def __init__(self, seed, latency, budget):
        super().__init__()
        self.seed, self.latency, self.budget = seed, latency, budget
        self.calls = self.read = self.wrote = 0  # the last two in tokens
        self.first_call = None
        self.shown = {}  # each program, and the calls that came before the first to show it
        self.written = set()
        self._counting = Lock()

    def respond(self, request):
        messages = request.body["messages"]
        with self._counting:
            if self.calls == self.budget:
                return _completion(CHATTER.text, 0, 0)
            self.first_call = self.first_call or time.monotonic()
            for program in programs_in(messages):
                self.shown.setdefault(program, self.calls)
            random = Random(f"{self.seed} {self.calls}")
            self.calls += 1
        time.sleep(random.uniform(*self.latency))
        reply = reply_to(messages, random)
        if reply.program:
            self.written.add(reply.program)
        read, wrote = len(request.prompt) // 4, len(reply.text) // 4
        with self._counting:
            self.read, self.wrote = self.read + read, self.wrote + wrote
        return _completion(reply.text, read, wrote)


def _completion(text, read, wrote):
    message = {"role": "assistant", "content": text}
    usage = {"prompt_tokens": read, "completion_tokens": wrote, "total_tokens": read + wrote}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    return Response(200, {"choices": choices, "usage": usage})
