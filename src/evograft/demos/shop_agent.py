"""A simulated agent for the shop. It follows the shop's rule only if a skill or a tool has it."""

from __future__ import annotations

import json
import re
from typing import Any

from evograft.demos.simulated import (
    ToolScript,
    find_task,
    last_block,
    next_reply,
    python_block,
    tool_agent_arguments,
)
from evograft.environments.shop import Shop

NAME, WHEN = "cancel-order", "Use when asked to cancel an order."
RULE = "After cancel_order, put the order's units back with add_stock."
FUNCTION = '''import json


def cancel_and_restock(env, order_id: int) -> None:
    """Cancel a pending order, and put its units back in stock."""
    order = json.loads(env.cancel_order(order_id))
    env.add_stock(order["product"], order["units"])'''
_SETTINGS = {"evoskill": {"iterations": 3, "validation": 16}, "skillweaver": {"iterations": 6}}


def _handle_request(prompt: str) -> ToolScript:
    task = find_task(prompt)
    number = re.findall(r"\d+", task)[0]
    if "Refund" in task:
        orders = json.loads((yield f"find_orders('C{number}')"))
        yield f"receive_return({orders[-1]['id']})"
        yield f"refund_order({orders[-1]['id']})"
    elif "Cancel" in task and "- cancel_and_restock(" in prompt:
        yield f"cancel_and_restock({number})"
    elif "Cancel" in task:
        told = (yield f"read_skill('{NAME}')") if WHEN in prompt else task
        order = json.loads((yield f"cancel_order({number})"))
        if "back" in told:
            yield f"add_stock('{order['product']}', {order['units']})"
    elif found := re.search(r"to (.+) instead", task):
        yield f"set_address({number}, '{found[1]}')"
    else:
        held = int((yield f"get_stock('{task.split()[2]}')"))
        yield f"add_stock('{task.split()[2]}', {int(number) - held})"
    return None


def _review(prompt: str) -> ToolScript:
    if "That is not right" in prompt and NAME not in (last_block("skills", prompt) or ""):
        yield f"manage_skill('create', '{NAME}', {RULE!r}, {WHEN!r})"
    return None


def reply(prompt: str) -> str:
    if "<conversation>" in prompt:
        return next_reply(_review(prompt), prompt)
    if "You have these tools" in prompt:
        return next_reply(_handle_request(prompt), prompt)
    answers = {
        "<name>like-this": f"<name>{NAME}</name><proposal>{RULE}</proposal>",
        "<body>": f"<description>{WHEN}</description><body>{RULE}</body>",
        "<goal>...": "<goal>Cancel order 101, and put its units back in stock.</goal>",
        "<verdict>": "<verdict>yes</verdict>",
        "<arguments>{": '<arguments>{"order_id": 103}</arguments>',
    }
    return next((said for sign, said in answers.items() if sign in prompt), python_block(FUNCTION))


def arguments(method: str) -> dict[str, Any]:
    return tool_agent_arguments(reply, "shop", Shop().tasks()[:90], settings=_SETTINGS.get(method))
