"""Restates a model's reply in the exact form that the seeds improve.py and recurse.py read.

Those seeds are the agent's own files: they run in the sandbox, where they cannot import our reader,
and a stopped run resumes only if their text is the same.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from evograft.core.errors import Rejected
from evograft.core.parsing import Tag, fences, file_named, outside, tags, unclosed
from evograft.core.reasoning import split_reasoning
from evograft.executors.sandbox.host import Service
from evograft.methods.agents.code import source_in
from evograft.operators.ask import is_none, repair_request, unreadable

# Each form of reply is known by a phrase of the request that asks for it.
_FORMS = {
    '<file name="NAME"> and a line </file>.': ("file",),
    "<evaluate/> scores you on the validation tasks.": ("patch", "read", "run", "evaluate"),
}
_EMPTY = ("read", "evaluate")


class Restating:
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
            return False, restated(answer[1], names, self._files)
        except Rejected as fault:
            answer = self._ask(f"{prompt}\n\n{repair_request(answer[1], fault)}", temperature)
        try:
            return False, restated(answer[1], names, self._files)
        except Rejected as fault:
            self.fault = fault
            return False, ""


def restated(reply: str, names: tuple[str, ...], files: Collection[str]) -> str:
    """The reply's actions, one tag each. The first of `names` is the tag that writes a file."""
    reply, write = split_reasoning(reply)[0].replace("\r\n", "\n"), names[0]
    found = tags(reply, *names, empty=_EMPTY)
    prose = outside(reply, found)
    if name := unclosed(prose, *names):
        raise Rejected("unreadable", f"<{name}> is never closed")
    actions = [_action(tag) for tag in found if not tag.inline or tag.body]
    actions = actions or [*map(_action, found)]
    if not any(tag.name == write for tag in found):
        named = ((file_named(b.label, files, b.info), b.body) for b in fences(prose))
        written = [_action(Tag(write, {"name": n}, body, 0, 0)) for n, body in named if n]
        actions = written + actions
    if not actions and not is_none(reply):
        raise unreadable(f'<{write} name="...">...</{write}>', reply)
    return "\n".join(actions)


def _action(tag: Tag) -> str:
    name = next(filter(None, map(tag.attributes.get, ("name", "path", "file"))), "")
    name = name or (tag.body.strip() if tag.name == "read" else "")
    if not name and tag.name not in ("run", "evaluate"):
        raise Rejected("unreadable", f'<{tag.name}> needs name="its file"')
    opening = f'{tag.name} name="{name}"' if name else tag.name
    if tag.name in _EMPTY:
        return f"<{opening}/>"
    # A body that is already in the exact form stays byte for byte.
    is_exact = re.fullmatch(r"(?s)\n(?!\s*(?:```|~~~|<!\[))(?!.*&[lg]t;)(.*\n)?", tag.body)
    text = tag.body[1:] if is_exact else source_in(tag.body)
    return f"<{opening}>\n{text}</{tag.name}>"
