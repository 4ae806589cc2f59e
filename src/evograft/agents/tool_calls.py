"""Formats and parses tool calls in plain text, for models that have no native ones."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice, product
from typing import Any, NamedTuple

from evograft.core.chat import Tool
from evograft.core.parsing import parse_expression

LONGEST_CALL = 200_000
MOST_BRACKETS = MOST_ASIDES = 100
ANSWER = re.compile(r"^\W{0,4}(?:final )?answer\W{0,2}:\**[ \t]*", re.IGNORECASE | re.MULTILINE)
_CALL = re.compile(
    r"(?:^[ \t`]{0,8}|(\b(?:call|action)\W{0,2}:[ `*]{0,4}))([\w.-]{1,128})\(", re.I | re.MULTILINE
)
_JSON = re.compile(r'\{\s{0,20}"(?:name|arguments)"')
_WORDS = {"true": True, "false": False, "null": None}
_HOW = """\
To use one, reply with a single line like this, and wait for its result:
Call: tool_name(first="text", second=3)
When the task is done, reply:
Answer: your answer"""
_CUE = "Reply with one Call, or with your Answer."


class ParsedToolCall(NamedTuple):
    """With a `fault`, it could not be read. `end` is where it stops in a reply's text."""

    name: str
    arguments: dict[str, Any]
    fault: str = ""
    end: int | None = None


def format_tool_prompt(instructions: str, prompt: str, tools: Mapping[str, Tool]) -> str:
    manual = "\n".join(["You have these tools:", *(f"- {each}" for each in tools.values()), _HOW])
    return "\n\n".join(filter(None, [instructions, manual, f"Task: {prompt}", _CUE]))


def parse_json_call(name: str, arguments: Any, end: int | None = None) -> ParsedToolCall:
    with suppress(ValueError, RecursionError):
        found = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        json.dumps(found, allow_nan=False)
        if isinstance(found, dict):
            return ParsedToolCall(name, found, end=end)
    return ParsedToolCall(name, {}, "The arguments must be one JSON object.", end)


def parse_text_call(
    reply: str, tools: Mapping[str, Tool], strict: bool = False
) -> ParsedToolCall | None:
    """The first one, unless an answer comes before it. Small models go on to invent its result.

    `strict` is for a model with native calls, whose answer may well recount those that it made.
    """
    text = reply[:LONGEST_CALL]
    if strict and not (_CALL.match(text) or "<tool_call>" in text):
        return None
    limit = answer.start() if (answer := ANSWER.search(text)) else len(text)
    for found in _CALL.finditer(text, 0, limit):
        if found[2] in tools:
            return _as_in_python(text, found.end(), tools[found[2]])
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
    """Those ahead of a call or an answer, and the reply without them. A later one is its text."""
    asides, ahead, position = [], "", 0
    for found in islice(aside.finditer(reply, 0, LONGEST_CALL), MOST_ASIDES):
        text = ahead + reply[position : found.start()]
        if parse_text_call(text, tools) or ANSWER.search(text) or _JSON.search(text):
            break
        asides.append(found)
        ahead, position = text, found.end()
    return asides, ahead + reply[position:]


def parse_answer(reply: str) -> str:
    answer = ANSWER.split(reply, maxsplit=1)[-1].strip()
    return answer.removesuffix("**") if answer.count("**") % 2 else answer


def _as_in_python(text: str, start: int, tool: Tool) -> ParsedToolCall:
    ends = (start + each.end() for each in re.finditer(r"\)", text[start:]))
    for end, form in product(islice(ends, MOST_BRACKETS), ("f({})", "{{{}}}")):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            node = parse_expression(form.format(text[start : end - 1]))
            return parse_json_call(tool.name, json.dumps(_arguments(node, tool)), end)
    return ParsedToolCall(tool.name, {}, f"Give plain values, with text in quotes, to {tool}")


def _arguments(node: ast.expr, tool: Tool) -> dict[str, Any]:
    """Small models also write `name: value`, as in the list of tools."""
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {_value(key): _value(value) for key, value in pairs if key}
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
        raise ValueError
    named = {str(each.arg): _value(each.value) for each in node.keywords}
    return tool.named([*map(_value, node.args)], named)


def _value(node: ast.expr) -> Any:
    """A bare word is taken as text."""
    return _WORDS.get(node.id, node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)
