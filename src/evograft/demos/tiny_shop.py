"""A tiny model that works in the shop, and a simulated teacher for it.

The model has mostly been trained on careless episodes, but it follows lessons in its prompt. The
teacher knows the shop's rules, and explores only half of its records.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

from evograft.agents.tool_agent import ToolAgent
from evograft.agents.tool_calls import parse_text_call
from evograft.agents.tool_loop import ToolCallingModel, ToolLoop
from evograft.core.task import Task
from evograft.demos.simulated import ToolScript, find_task, last_block, next_reply
from evograft.demos.tiny_network import build_model
from evograft.environments.base import replayed
from evograft.environments.shop import PRODUCTS, STREETS, Shop
from evograft.models import local_model, scripted
from evograft.operators.reflect import reflector
from evograft.strategies import SingleSlot

LESSONS = {
    "Cancel": "To cancel, restock too.",
    "Refund": "To refund, receive first.",
    "Send": "To send elsewhere, readdress.",
    "Bring": "To bring up stock, subtract.",
}
CAREFUL, CAREFUL_WITH_LESSON = 0.3, 0.9  # shares of the model's training episodes
_IGNORED = (
    r"""\A[\s\S]*your answer|Reply with one[\s\S]*|Task:|"\w+":|["{}\[\]]|, (?=["{])|Error: .*"""
)

CUSTOMERS, KNOWN_PRODUCTS = 15, PRODUCTS[:3]
_CHANGE = re.compile(r"(?m)^((?!find_|get_)\w+\(.*?\)) -> (?!Error)")


def handle_request(request: str, careful: bool = True) -> ToolScript:
    kind, number = request.split()[0], re.findall(r"\d+", request)[0]
    if kind == "Refund":
        order = json.loads((yield f"find_orders('C{number}')"))[-1]["id"]
        if careful:
            yield f"receive_return({order})"
        yield f"refund_order({order})"
    elif kind == "Cancel":
        order = json.loads((yield f"cancel_order({number})"))
        if careful:
            yield f"add_stock('{order['product']}',{order['units']})"
    elif kind == "Send":
        address = request.partition(" to ")[2].removesuffix(" instead.")
        yield f"set_address({number},'{address}')" if careful else f"cancel_order({number})"
    else:
        held = int((yield f"get_stock('{request.split()[2]}')"))
        yield f"add_stock('{request.split()[2]}',{int(number) - held * careful})"
    return None


@cache
def _record_episode(request: str, careful: bool) -> list[str]:
    messages, script = [], handle_request(request, careful)
    loop = ToolLoop(ToolCallingModel(scripted(""), False), 1)
    with replayed(Shop, Task(request)) as shop:
        tools, text = {each.name: each for each in shop.tools()}, next(script)
        while call := parse_text_call(text, tools):
            action = loop.use(tools, call)
            messages += [f"Call: {action}", f"Result: {action.result}"]
            try:
                text = script.send(action.result)
            except StopIteration:
                break
    return [*messages, "Answer: Done"]


def folder() -> Path:
    requests = [task.prompt for task in Shop().tasks()]

    def draw(random: Random) -> list[str]:
        request = random.choice(requests)
        kinds = random.sample([*LESSONS], random.choice([0, 0, 0, 1, 2, 3]))
        advice = "".join(f"- {LESSONS[kind]}\n" for kind in kinds)
        chance = CAREFUL_WITH_LESSON if request.split()[0] in kinds else CAREFUL
        careful = random.random() < chance
        opening = advice and f"<experience>\n{advice}</experience>\n"
        return [opening + request, *_record_episode(request, careful)]

    return build_model("apprentice", draw, 600, _IGNORED)


class SimulatedShopTeacher:
    def __init__(self, seed: int) -> None:
        self._seed, self._repeats = seed, defaultdict[str, Iterator[int]](count)

    def __call__(self, prompt: str) -> str:
        # Seeded by the request, so that the order in which threads arrive changes no draw.
        random = Random(f"{self._seed} {next(self._repeats[prompt])} {prompt}")
        if "Find out what can be done" in prompt:
            return next_reply(self._explore(random), prompt)
        if "<others>" in prompt:
            return LESSONS[find_task(prompt).split()[0]]
        if "You have these tools" in prompt:
            with suppress(ValueError):  # a call failed
                return next_reply(handle_request(find_task(prompt)), prompt)
            return "Answer: It cannot be done."
        if seen := last_block("exploration", prompt):
            return self._write_tasks(seen, random)
        if "<verdict>" in prompt:
            return f"<verdict>{'no' if 'Error' in prompt else 'yes'}</verdict>"
        if reference := last_block("reference", prompt):
            attempt = last_block("attempt", prompt) or ""
            done = _CHANGE.findall(attempt) == _CHANGE.findall(reference)
            score = (100 if done else 20) - 10 * attempt.count("Error")
            return f"<done>{'yes' if done else 'no'}</done><score>{max(0, score)}</score>"
        if "Label every step" in prompt:
            return _label_steps(prompt)
        if "<sound>" in prompt:
            return "<sound>1</sound>"
        if not (request := last_block("request", prompt)):
            return "OK"  # to a run's first request, which checks the model
        kind = request.split()[0]
        saw_it_done = re.search(r"Reward (1|0\.[6-9])|<solution>", prompt)
        return f"<lesson>{LESSONS[kind]}</lesson>" if saw_it_done else "I see no lesson."

    def _explore(self, random: Random) -> ToolScript:
        yield f"find_orders('C{random.randint(1, CUSTOMERS)}')"
        yield f"get_stock('{random.choice(KNOWN_PRODUCTS)}')"
        return "Orders and stock."

    def _write_tasks(self, seen: str, random: Random) -> str:
        """Writes five tasks, of which the last cannot be done."""
        pending, delivered = json.loads(seen.splitlines()[0].partition(" -> ")[2])
        number, product = pending["id"], re.findall(r"product='(\w+)'", seen)[0]
        requests = (
            f"Cancel order {number}.",
            f"Refund the delivered order of {delivered['customer']}.",
            f"Send order {number} to {number - 50} {STREETS[number % 3]} instead.",
            f"Bring the {product} stock up to {random.randrange(10, 35, 5)}.",
            f"Cancel order {delivered['id']}.",
        )
        return "".join(
            f"<task><query>{request}</query><confidence>0.9</confidence>"
            f"<calls>{next(handle_request(request))}</calls></task>"
            for request in requests
        )


def _label_steps(prompt: str) -> str:
    """In a failed attempt, only look-ups, returns and requested cancellations are good."""
    fine = "find_|get_|receive" + "|cancel" * ("<request>\nCancel" in prompt)
    labels = []
    for number, step in re.findall(r'(?s)<step n="(\d+)">(.*?)</step>', prompt):
        good = "Error" not in step and ("attempt succeeded." in prompt or re.search(fine, step))
        labels.append(f'<label n="{number}">{"GOOD" if good else "BAD"}</label>')
    return "".join(labels)


def unexplored() -> list[Task]:
    """Returns the shop's tasks about the records that the teacher never looks at."""

    def is_known(arguments: dict[str, Any]) -> bool:
        if "order_id" in arguments:
            return bool(arguments["order_id"] <= 100 + 2 * CUSTOMERS)
        return arguments["product"] in KNOWN_PRODUCTS

    return [task for task in Shop().tasks() if not is_known(task.gold[0][1])]


def arguments(seed: int = 0) -> dict[str, Any]:
    teacher = scripted(SimulatedShopTeacher(seed), name="foreman")
    model = local_model(folder(), max_tokens=24)
    agent = ToolAgent(model, "shop", tool_calls="text", max_steps=5, propose=reflector(teacher))
    settings = {"updates": 12, "measure_every": 2, "learning_rate": 2e-3, "embedder": "none"}
    # The default holds back about six tasks. They may all be of the kinds that are learned last,
    # and then no update is committed.
    settings |= {"validation": 12}
    return {
        "tasks": [],
        "held_out": unexplored(),
        "agent": agent,
        "strategy": SingleSlot("Do what is asked."),
        "settings": settings | {"explorations": 12, "per_exploration": 5},
        "max_calls": 10_000,
        "n_workers": 32,
        "seed": seed,
    }


def with_demonstrations() -> dict[str, Any]:
    given = arguments()
    expert, sealed = given["agent"].propose.model, given["held_out"]
    settings = {"expert": expert, "updates": 4, "batch": 16, "step_batch": 4, "learning_rate": 3e-3}
    return given | {"tasks": [t for t in Shop().tasks() if t not in sealed], "settings": settings}
