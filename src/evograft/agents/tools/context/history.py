"""The templates that keep a whole episode in view, and the base of those that do not."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from evograft.agents.tools.calls import asides_in
from evograft.agents.tools.context.archive import Archive
from evograft.agents.tools.context.ruler import LONGEST_PIECE, Ruler
from evograft.agents.tools.context.turns import Opening, Turn
from evograft.agents.tools.context.window import ContextWindow
from evograft.core.chat import Message
from evograft.core.reasoning import CLOSE, OPEN
from evograft.models import Model

USUAL_ROOM = 4 * LONGEST_PIECE  # for a window with no limit
SHORTEST_ENTRY, LONGEST_ENTRY, ENTRY_LABEL = 40, 200, 10  # tokens
_THOUGHT = re.compile(rf"{OPEN}(?:(?!{OPEN}).)*?{CLOSE}\s*", re.DOTALL)


class History:
    """The linear template. `room` is the tokens that the opening leaves for all the rest."""

    guidance = ""
    least_room = 0

    def __init__(self, opening: Opening, window: ContextWindow, model: Model) -> None:
        self.opening, self.window, self.model = opening, window, model
        self.ruler = ruler = Ruler(model, window.tokens)
        self.turns: list[Turn] = []
        self.room = USUAL_ROOM
        if window.tokens:
            ruler.require(opening.messages(), opening.specs, self.least_room)
            self.room = window.tokens - ruler.request(opening.messages(), opening.specs)
        self.share = min(self.room // 4, LONGEST_PIECE)

    def heed(self, reply: str) -> str:
        """Takes in what a reply says to the template, and returns the rest."""
        return reply

    def add(self, turn: Turn) -> None:
        self.turns.append(self.cut(turn) if self.window.tokens else turn)

    def request(self, lessons: Sequence[str]) -> list[Message] | None:
        """None if it overflows.

        Lessons get only the room that is left over, so all else is as it would be without them.
        """
        self.tidy()
        shown = [message for turn in self.turns for message in turn.messages()]
        footer = self.footer()
        for number in range(len(lessons), -1, -1):
            *earlier, last = self.opening.messages(lessons[:number]) + shown
            messages = [*earlier, {**last, "content": last["content"] + footer}]
            if self.ruler.fits(messages, self.opening.specs):
                return messages
        return None

    def cut(self, turn: Turn) -> Turn:
        return replace(turn, results=tuple(self.ruler.cut(r, self.share) for r in turn.results))

    def tidy(self) -> None:
        """Makes room before a request."""

    def footer(self) -> str:
        """What changes at each step. It comes last, so that a server can cache all before it."""
        return ""

    def close(self) -> None:
        """Frees what it holds."""


class Thinking(History):
    guidance = f"Open each reply with your reasoning inside {OPEN}...{CLOSE}. It is not kept."

    def heed(self, reply: str) -> str:
        return asides_in(reply, _THOUGHT, self.opening.tools)[1]


class Forgetful(History):
    """A history that never overflows: a turn has a third of the room, and recall a quarter."""

    least_room = 128

    def __init__(self, opening: Opening, window: ContextWindow, model: Model) -> None:
        super().__init__(opening, window, model)
        self._for_recall = self.share - self.ruler.count(section("recalled", [""]))
        entry = max(self._for_recall // (window.recall or 1), min(self._for_recall, SHORTEST_ENTRY))
        self.archive = Archive(window, min(entry - ENTRY_LABEL, LONGEST_ENTRY), self.ruler.count)

    def add(self, turn: Turn) -> None:
        self.turns.append(shown := self._fitted(self.cut(turn)))
        if shown != turn:
            self.store(turn)

    def store(self, turn: Turn) -> None:
        self.archive.keep(turn.number, turn.remark)
        for action in turn.actions:
            self.archive.keep(turn.number, f"{action} -> {action.result}")

    def footer(self) -> str:
        if not self.turns:
            return ""
        latest = self.turns[-1]
        in_view = " ".join(str(latest).split())
        found = self.archive.nearest(["\n".join(latest.results), self.opening.task])
        lines = [
            f"(step {step}) {text}"
            for step, text in found
            if step != latest.number or text not in in_view
        ][: self.window.recall]
        while len(lines) > 1 and self.ruler.count("\n".join(lines)) > self._for_recall:
            lines.pop()
        return section("recalled", [self.ruler.cut(line, self._for_recall) for line in lines])

    def close(self) -> None:
        self.archive.close()

    def _fitted(self, turn: Turn) -> Turn:
        ruler, most = self.ruler, self.room // 3
        if ruler.size(turn.messages()) <= most:
            return turn
        turn = turn.turned_to_text()
        left = most - ruler.size(replace(turn, said="", results=("",)).messages())
        said = ruler.cut(turn.said, max(left // 2, left - ruler.count(turn.results[0])))
        result = ruler.cut(turn.results[0], min(self.share, left - ruler.count(said)))
        return replace(turn, said=said or "...", results=(result,))


def section(tag: str, lines: Sequence[str]) -> str:
    return "\n".join([f"\n\n<{tag}>", *lines, f"</{tag}>"]) if lines else ""
