"""A router prompt that sends each input to one of several expert prompts."""

from __future__ import annotations

import re
from random import Random

from evograft.agents.wrappers import Case, Wrapper
from evograft.core.protocols import Reach
from evograft.core.text import trimmed

ROUTER = "router"
RETRIES = 3
SHOWN_CHARS = 8_000
_QUESTION = "<input>\n{}\n</input>\n\nReply with the number of one expert, from 1 to {}."
_NAMED, _NUMBER = re.compile(r"(?i)expert\W{0,3}(\d{1,3})\b"), re.compile(r"\b\d{1,3}\b")


def expert_key(index: int) -> str:
    return f"expert {index + 1}"


async def route(router: str, experts: int, text: str, reach: Reach) -> int:
    """An index. If no reply names an expert, it is drawn by chance, the same for the same input."""
    question = f"{router}\n\n{_QUESTION.format(trimmed(text, SHOWN_CHARS), experts)}"
    for _ in range(1 + RETRIES):
        reply = (await reach.model(ROUTER, [{"role": "user", "content": question}])).text
        named = _NAMED.findall(reply)[::-1] or _NUMBER.findall(reply)
        if named and 1 <= int(named[0]) <= experts:
            return int(named[0]) - 1
    return Random(text).randrange(experts)


class Routing(Wrapper):
    role = ROUTER
    needs = frozenset({ROUTER, expert_key(0)})

    @property
    def calls(self) -> int:
        return 2

    async def solve(self, case: Case) -> str:
        texts = case.artifact
        experts = sum(expert_key(n) in texts for n in range(len(texts)))
        chosen = await route(texts[ROUTER], experts, case.task.prompt, case.reach)
        return await case.attempt(instructions=texts[expert_key(chosen)])
