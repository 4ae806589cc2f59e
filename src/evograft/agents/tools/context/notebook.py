"""The memory template: the last turn, and notes that the agent keeps for itself."""

from __future__ import annotations

import re

from evograft.agents.tools.calls import asides_in
from evograft.agents.tools.context.history import Forgetful, section
from evograft.agents.tools.context.turns import Opening
from evograft.agents.tools.context.window import ContextWindow
from evograft.models import Model

MOST_NOTES = 200
_EDIT = re.compile(
    r"^[ \t*]{0,8}(?:<notes>((?s:(?!<notes>).)*?)</notes>|note:\**(.*))\s*", re.I | re.M
)


class Notebook(Forgetful):
    guidance = (
        "You see only your last step and your notes. Before a call, add a note on a line that "
        'starts "Note:", or replace them all with <notes>...</notes>.'
    )

    def __init__(self, opening: Opening, window: ContextWindow, model: Model) -> None:
        super().__init__(opening, window, model)
        self._notes: dict[str, int] = {}  # each with the step that wrote it, oldest first

    def heed(self, reply: str) -> str:
        edits, rest = asides_in(reply, _EDIT, self.opening.tools)
        for edit in edits:
            rewritten, added = edit.groups()
            written = (added if rewritten is None else rewritten).split("\n")
            lines = [*filter(None, map(str.strip, written))]
            if rewritten is not None:
                for note in [each for each in self._notes if each not in lines]:
                    self._retire(note)
            for line in lines[:MOST_NOTES]:
                self._write(line)
        return rest

    def tidy(self) -> None:
        while len(self.turns) > 1:
            self.store(self.turns.pop(0))

    def footer(self) -> str:
        return super().footer() + section("notes", [*self._notes])

    def _write(self, line: str) -> None:
        step = self.turns[-1].number + 1 if self.turns else 1
        note = self.ruler.cut(line, self.share - self.ruler.count(section("notes", [""])))
        if note != line:
            self.archive.keep(step, line)
        self._notes[note] = self._notes.pop(note, step)
        while len(self._notes) > MOST_NOTES or self._size() > self.share:
            self._retire(next(iter(self._notes)))

    def _size(self) -> int:
        return self.ruler.count(section("notes", [*self._notes]))

    def _retire(self, note: str) -> None:
        self.archive.keep(self._notes.pop(note), note)
