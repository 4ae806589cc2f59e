"""A tiny clerk for the shop. It has mostly seen careless work, but it heeds advice."""

from __future__ import annotations

import json
import re
from functools import cache
from pathlib import Path
from random import Random

from evograft.agents.tools.calls import call_in
from evograft.agents.tools.loop import Conversation, Speaker
from evograft.core.task import Task
from evograft.demos.acting import Plan
from evograft.demos.tiny.network import built
from evograft.environments import Shop, replayed
from evograft.models import scripted

LESSONS = {
    "Cancel": "To cancel, restock too.",
    "Refund": "To refund, receive first.",
    "Send": "To send elsewhere, readdress.",
    "Bring": "To bring up stock, subtract.",
}
CAREFUL, WHEN_ADVISED = 0.3, 0.9
_UNREAD = (
    r"""\A[\s\S]*your answer|Reply with one[\s\S]*|Task:|"\w+":|["{}\[\]]|, (?=["{])|Error: .*"""
)


def serve(request: str, careful: bool = True) -> Plan:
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
def _episode(request: str, careful: bool) -> list[str]:
    said, plan, talk = [], serve(request, careful), Conversation(Speaker(scripted(""), False), 1)
    with replayed(Shop, Task(request)) as shop:
        tools, move = {each.name: each for each in shop.tools()}, next(plan)
        while call := call_in(move, tools):
            action = talk.use(tools, call)
            said += [f"Call: {action}", f"Result: {action.result}"]
            try:
                move = plan.send(action.result)
            except StopIteration:
                break
    return [*said, "Answer: Done"]


def folder() -> Path:
    requests = [task.prompt for task in Shop().tasks()]

    def draw(random: Random) -> list[str]:
        request = random.choice(requests)
        kinds = random.sample([*LESSONS], random.choice([0, 0, 0, 1, 2, 3]))
        advice = "".join(f"- {LESSONS[kind]}\n" for kind in kinds)
        careful = random.random() < (WHEN_ADVISED if request.split()[0] in kinds else CAREFUL)
        opening = advice and f"<experience>\n{advice}</experience>\n"
        return [opening + request, *_episode(request, careful)]

    return built("apprentice", draw, 600, _UNREAD)
