"""Reads code and its arguments from a reflector's reply."""

from __future__ import annotations

import re
from typing import Any

from evograft.agents.tools.calls import from_json
from evograft.agents.tools.modules import Function, functions_in, parsed, without_uses
from evograft.core.errors import Rejected
from evograft.operators.edits import LONGEST_REPLY, tagged

_FENCED = re.compile(r"^(`{3,})([^`\n]*)\n(.*?)^\1[ \t]*$", re.DOTALL | re.MULTILINE)


def code_in(reply: str) -> str:
    """The last fenced block that defines a function. Raises `Rejected` if it does not parse."""
    blocks = (str(each[3]) for each in _FENCED.finditer(reply[:LONGEST_REPLY]))
    if not (found := [code for code in blocks if re.search(r"(?m)^def ", code)]):
        raise Rejected("unreadable", "the reply holds no ```python block with a function")
    parsed(found[-1])
    return found[-1]


def function_in(reply: str) -> tuple[Function, str]:
    """The last function of a reply, and its code without any example of its use."""
    *_, function = None, *functions_in(code := code_in(reply)).values()
    if not function or not function.about:
        raise Rejected("unreadable", "the last function needs a docstring")
    return function, without_uses(code, function.name)


def arguments_in(reply: str) -> dict[str, Any]:
    if (given := from_json("", tagged(reply, "arguments") or "unreadable")).fault:
        raise Rejected("unreadable", "the reply holds no <arguments> in JSON")
    return given.arguments
