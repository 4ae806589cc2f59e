"""A router prompt that sends each input to one of several expert prompts."""

from __future__ import annotations

import warnings
from random import Random

from evograft.agents.wrappers import Case, Wrapper
from evograft.core.errors import Rejected
from evograft.core.parsing import choice
from evograft.core.protocols import Reach
from evograft.core.reasoning import split_reasoning
from evograft.core.text import trimmed
from evograft.operators.ask import ask_for, unreadable

ROUTER = "router"
SHOWN_CHARS = 8_000
_QUESTION = "<input>\n{}\n</input>\n\nReply with the number of one expert, from 1 to {}."


def expert_key(index: int) -> str:
    return f"expert {index + 1}"


async def route(router: str, experts: int, text: str, reach: Reach) -> tuple[int, str]:
    """An expert's index and, if the router's reply stayed unreadable after one repair, why.

    The input must still be answered then, so its expert is drawn by chance, the same each time.
    """

    async def ask(*paragraphs: str) -> str:
        chat = [{"role": "user", "content": "\n\n".join(paragraphs)}]
        return split_reasoning((await reach.model(ROUTER, chat)).text)[0]

    def read(reply: str) -> int:
        if (number := choice(reply, "expert", experts)) is None:
            raise unreadable(f"single number from 1 to {experts}", reply)
        return number - 1

    question = _QUESTION.format(trimmed(text, SHOWN_CHARS), experts)
    try:
        return await ask_for(read, ask, router, question), ""
    except Rejected as fault:
        if fault.reason != "unreadable":
            raise
        return Random(text).randrange(experts), f"{fault.detail}, so an expert was drawn by chance"


class Routing(Wrapper):
    role = ROUTER
    needs = frozenset({ROUTER, expert_key(0)})

    @property
    def calls(self) -> int:
        return 2

    async def solve(self, case: Case) -> str:
        texts = case.artifact
        experts = sum(expert_key(n) in texts for n in range(len(texts)))
        chosen, fault = await route(texts[ROUTER], experts, case.task.prompt, case.reach)
        if fault:
            warnings.warn("The router named no expert, so one was drawn by chance.", stacklevel=2)
        return await case.attempt(instructions=texts[expert_key(chosen)])
