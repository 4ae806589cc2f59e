"""Picks Python code and its arguments out of a reflector's reply."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from evograft.agents.tools.calls import from_json
from evograft.agents.tools.modules import Function, functions_in, parsed, without_uses
from evograft.core.errors import Rejected
from evograft.core.parsing import fences, json_object, tagged, unescaped, unfenced
from evograft.operators.ask import unreadable

_DEFINITION = re.compile(r"(?m)^def (?!test_|test\(|main\()(\w+)")


def code_in(reply: str, name: str = "") -> str:
    """The last fenced block that defines the function `name`, or else a documented function.

    Tests and examples of use are passed over. Raises `Rejected` if the block does not parse.
    """
    blocks = [f"{each.body}\n" for each in fences(reply)]
    if not (found := [code for code in blocks if re.search(r"(?m)^def ", code)]):
        raise unreadable("```python block with a function", reply)

    def rank(code: str) -> tuple[bool, bool, bool]:
        names = _DEFINITION.findall(code)
        is_quoted = any(code in other and code != other for other in found)
        return name in names, bool(names), not is_quoted if name else '"""' in code

    parsed(code := max(reversed(found), key=rank))
    return code


def function_in(reply: str) -> tuple[Function, str]:
    """The last function of a reply, and its code without any example of its use."""
    *_, function = None, *functions_in(code := code_in(reply)).values()
    if not function or not function.about:
        raise Rejected("unreadable", "the last function needs a docstring")
    return function, without_uses(code, function.name)


def arguments_in(reply: str) -> dict[str, Any]:
    """The JSON object in <arguments> or, if there is no such tag, in a block marked as JSON."""
    text = tagged(reply, "arguments")
    if text is None:
        text = next((each.body for each in fences(reply) if each.language == "json"), reply)
        text = text if text.lstrip().startswith("{") else ""
    if (found := json_object(text)) is None or (given := from_json("", found)).fault:
        raise unreadable("<arguments> in JSON", reply)
    return given.arguments


def source_in(body: str) -> str:
    """The Python in a tag's body, without a fence around it or XML escapes."""
    code = unfenced(body).strip("\n").rstrip()
    with suppress(Rejected):
        parsed(code)
        return f"{code}\n"
    return unfenced(unescaped(code)).strip("\n").rstrip() + "\n"
