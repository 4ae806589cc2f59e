"""Formats and parses tool calls in plain text, for models that have no native ones."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice, product
from typing import Any, NamedTuple

from evograft.core.chat import Tool, format_type
from evograft.core.parsing import parse_expression

MAX_REPLY_CHARS = 200_000
MAX_BRACKETS = MAX_ASIDES = 100
ANSWER = re.compile(r"^\W{0,4}(?:final )?answer\W{0,2}:\**[ \t]*", re.IGNORECASE | re.MULTILINE)
_CALL = re.compile(
    r"(?:^[ \t`]{0,8}|(\b(?:call|action)\W{0,2}:[ `*]{0,4}))([\w.-]{1,128})\(", re.I | re.MULTILINE
)
_JSON = re.compile(r'\{\s{0,20}"(?:name|arguments)"')
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_USAGE = """\
To use one, reply with a single line like this, and wait for its result:
Call: {example}
{when}, reply:
Answer: your answer"""
_WHEN_DONE, _WHEN_TALKING = "When the task is done", "To tell or ask the user something"
_CLOSING = "Reply with one Call, or with your Answer."


class ParsedToolCall(NamedTuple):
    """A call as read from a reply. `end` is its end in the text, and `fault` why it is unusable."""

    name: str
    arguments: dict[str, Any]
    fault: str = ""
    end: int | None = None


def format_tool_prompt(
    instructions: str, prompt: str, tools: Mapping[str, Tool], has_user: bool = False
) -> str:
    """Write the first message for a model that makes its calls in text."""
    usage = describe_calls(tools, has_user)
    manual = "\n".join(["You have these tools:", *(f"- {each}" for each in tools.values()), usage])
    return "\n\n".join(filter(None, [instructions, manual, f"Task: {prompt}", _CLOSING]))


def describe_calls(tools: Mapping[str, Tool], has_user: bool) -> str:
    """Return what a model that makes its calls in text is told of their form."""
    when = _WHEN_TALKING if has_user else _WHEN_DONE
    return _USAGE.format(example=_format_example(tools), when=when)


def _format_example(tools: Mapping[str, Tool]) -> str:
    """Write a call of a real tool, since small models copy a made-up name as it stands.

    The last tool is one of the user's, if there are any.
    """
    *_, tool = None, *tools.values()
    if not tool:
        return "name()"
    given = ", ".join(
        f'{name}="..."' if format_type(schema) == "string" else f"{name}=..."
        for name, schema in tool.parameters.get("properties", {}).items()
        if name in tool.parameters.get("required", ())
    )
    return f"{tool.name}({given})"


def parse_json_call(name: str, arguments: Any, end: int | None = None) -> ParsedToolCall:
    """Read a call whose arguments are a JSON object, as text or already parsed."""
    with suppress(ValueError, RecursionError):
        found = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        json.dumps(found, allow_nan=False)
        if isinstance(found, dict):
            return ParsedToolCall(name, found, end=end)
    return ParsedToolCall(name, {}, "The arguments must be one JSON object.", end)


def parse_text_call(
    reply: str, tools: Mapping[str, Tool], strict: bool = False
) -> ParsedToolCall | None:
    """Read the first call in a reply, or return None if an answer comes before any.

    The rest is ignored, since small models go on to invent the result. With `strict`, the call must
    open the reply: a model that has native calls often recounts them in its answer.
    """
    text = reply[:MAX_REPLY_CHARS]
    if strict and not (_CALL.match(text) or "<tool_call>" in text):
        return None
    limit = answer.start() if (answer := ANSWER.search(text)) else len(text)
    for found in _CALL.finditer(text, 0, limit):
        if found[2] in tools:
            return _parse_python_call(text, found.end(), tools[found[2]])
        if found[1]:
            return ParsedToolCall(found[2], {}, end=found.end())
    if opening := _JSON.search(text, 0, limit):
        with suppress(ValueError, KeyError, RecursionError):
            given, end = json.JSONDecoder().raw_decode(text, opening.start())
            if str(given["name"]) in tools:
                return parse_json_call(given["name"], given.get("arguments", {}), end)
    return None


def split_asides(
    reply: str, aside: re.Pattern[str], tools: Mapping[str, Tool]
) -> tuple[list[re.Match[str]], str]:
    """Return the matches of `aside` that precede any call or answer, and the reply without them.

    A later match is left in, since it is a part of that call or answer.
    """
    asides, ahead, position = [], "", 0
    for found in islice(aside.finditer(reply, 0, MAX_REPLY_CHARS), MAX_ASIDES):
        text = ahead + reply[position : found.start()]
        if parse_text_call(text, tools) or ANSWER.search(text) or _JSON.search(text):
            break
        asides.append(found)
        ahead, position = text, found.end()
    return asides, ahead + reply[position:]


def parse_answer(reply: str) -> str:
    """Return what follows "Answer:", or else the whole reply."""
    answer = ANSWER.split(reply, maxsplit=1)[-1].strip()
    return answer.removesuffix("**") if answer.count("**") % 2 else answer


def _parse_python_call(text: str, start: int, tool: Tool) -> ParsedToolCall:
    """Read the arguments that begin at `start`, trying each closing bracket as their end."""
    ends = (start + each.end() for each in re.finditer(r"\)", text[start:]))
    for end, form in product(islice(ends, MAX_BRACKETS), ("f({})", "{{{}}}")):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            node = parse_expression(form.format(text[start : end - 1]))
            return parse_json_call(tool.name, json.dumps(_read_arguments(node, tool)), end)
    return ParsedToolCall(tool.name, {}, f"Give plain values, with text in quotes, to {tool}")


def _read_arguments(node: ast.expr, tool: Tool) -> dict[str, Any]:
    """Read `name=value`, or `name: value`, which small models copy from the list of tools."""
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {_read_value(key): _read_value(value) for key, value in pairs if key}
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
        raise ValueError
    named = {str(each.arg): _read_value(each.value) for each in node.keywords}
    return tool.named([*map(_read_value, node.args)], named)


def _read_value(node: ast.expr) -> Any:
    """Read a literal. A bare word is taken as text."""
    if isinstance(node, ast.Name):
        return _JSON_CONSTANTS.get(node.id, node.id)
    return ast.literal_eval(node)
