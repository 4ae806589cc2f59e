"""Parses Python code, arguments and file edits from a model's reply.

Restates a model's reply in the exact form that the seeds improve.py and recurse.py read.

Those seeds are the agent's own files: they run in the sandbox, where they cannot import our reader,
and a stopped run resumes only if their text is the same.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from evograft.agents.harness import FunctionInfo, parse_functions, parse_statements, remove_uses
from evograft.agents.tool_calls import parse_json_call
from evograft.core.errors import Rejected
from evograft.core.parsing import (
    XmlTag,
    find_fences,
    find_tags,
    find_unclosed_tag,
    read_file_name,
    read_json_object,
    read_tag,
    remove_tags,
    split_reasoning,
    strip_fence,
    unescape_xml,
)
from evograft.operators.ask import is_empty_answer, repair_request, unreadable_error
from evograft.sandbox.host import Service

_DEFINITION = re.compile(r"(?m)^def (?!test_|test\(|main\()(\w+)")

# Each form of reply is known by a phrase of the request that asks for it.
_FORMS = {
    '<file name="NAME"> and a line </file>.': ("file",),
    "<evaluate/> scores you on the validation tasks.": ("patch", "read", "run", "evaluate"),
}
_EMPTY = ("read", "evaluate")


def parse_code(reply: str, name: str = "") -> str:
    """The last fenced block that defines the function `name`, or else a documented function.

    Tests and examples of use are passed over. Raises `Rejected` if the block does not parse.
    """
    blocks = [f"{each.body}\n" for each in find_fences(reply)]
    if not (found := [code for code in blocks if re.search(r"(?m)^def ", code)]):
        raise unreadable_error("```python block with a function", reply)

    def rank(code: str) -> tuple[bool, bool, bool]:
        names = _DEFINITION.findall(code)
        is_quoted = any(code in other and code != other for other in found)
        return name in names, bool(names), not is_quoted if name else '"""' in code

    parse_statements(code := max(reversed(found), key=rank))
    return code


def parse_function(reply: str) -> tuple[FunctionInfo, str]:
    """The last function of a reply, and its code without any example of its use."""
    *_, function = None, *parse_functions(code := parse_code(reply)).values()
    if not function or not function.about:
        raise Rejected("unreadable", "the last function needs a docstring")
    return function, remove_uses(code, function.name)


def parse_arguments(reply: str) -> dict[str, Any]:
    """The JSON object in <arguments> or, if there is no such tag, in a block marked as JSON."""
    text = read_tag(reply, "arguments")
    if text is None:
        text = next((each.body for each in find_fences(reply) if each.language == "json"), reply)
        text = text if text.lstrip().startswith("{") else ""
    if (found := read_json_object(text)) is None or (given := parse_json_call("", found)).fault:
        raise unreadable_error("<arguments> in JSON", reply)
    return given.arguments


def clean_source(body: str) -> str:
    """The Python in a tag's body, without a fence around it or XML escapes."""
    code = strip_fence(body).strip("\n").rstrip()
    with suppress(Rejected):
        parse_statements(code)
        return f"{code}\n"
    return strip_fence(unescape_xml(code)).strip("\n").rstrip() + "\n"


class ReplyNormalizer:
    """Stands in for `world.ask`. `fault` is set if a reply stays unreadable after one repair."""

    def __init__(self, ask: Service, files: Collection[str]) -> None:
        self._ask, self._files = ask, files
        self.fault: Rejected | None = None

    def __call__(self, prompt: str, temperature: float | None) -> tuple[bool, str]:
        answer = self._ask(prompt, temperature)
        names = next((names for end, names in _FORMS.items() if str(prompt).endswith(end)), None)
        if names is None:  # the agent has changed its request, and reads the reply its own way
            return answer
        try:
            return False, normalize_reply(answer[1], names, self._files)
        except Rejected as fault:
            answer = self._ask(f"{prompt}\n\n{repair_request(answer[1], fault)}", temperature)
        try:
            return False, normalize_reply(answer[1], names, self._files)
        except Rejected as fault:
            self.fault = fault
            return False, ""


def normalize_reply(reply: str, names: tuple[str, ...], files: Collection[str]) -> str:
    """The reply's actions, one tag each. The first of `names` is the tag that writes a file."""
    reply, write = split_reasoning(reply)[0].replace("\r\n", "\n"), names[0]
    found = find_tags(reply, *names, empty=_EMPTY)
    prose = remove_tags(reply, found)
    if name := find_unclosed_tag(prose, *names):
        raise Rejected("unreadable", f"<{name}> is never closed")
    actions = [_action(tag) for tag in found if not tag.inline or tag.body]
    actions = actions or [*map(_action, found)]
    if not any(tag.name == write for tag in found):
        named = ((read_file_name(b.label, files, b.info), b.body) for b in find_fences(prose))
        written = [_action(XmlTag(write, {"name": n}, body, 0, 0)) for n, body in named if n]
        actions = written + actions
    if not actions and not is_empty_answer(reply):
        raise unreadable_error(f'<{write} name="...">...</{write}>', reply)
    return "\n".join(actions)


def _action(tag: XmlTag) -> str:
    name = next(filter(None, map(tag.attributes.get, ("name", "path", "file"))), "")
    name = name or (tag.body.strip() if tag.name == "read" else "")
    if not name and tag.name not in ("run", "evaluate"):
        raise Rejected("unreadable", f'<{tag.name}> needs name="its file"')
    opening = f'{tag.name} name="{name}"' if name else tag.name
    if tag.name in _EMPTY:
        return f"<{opening}/>"
    # A body that is already in the exact form stays byte for byte.
    is_exact = re.fullmatch(r"(?s)\n(?!\s*(?:```|~~~|<!\[))(?!.*&[lg]t;)(.*\n)?", tag.body)
    text = tag.body[1:] if is_exact else clean_source(tag.body)
    return f"<{opening}>\n{text}</{tag.name}>"
