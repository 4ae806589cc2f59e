"""A playbook: bullets in sections, each with an id and two counters. It is kept in a prompt."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from evograft.operators.placing import with_line

SECTIONS = ("strategies", "facts and formulas", "answer formats", "common mistakes", "other")
ID = re.compile(r"\bb\d{1,9}\b")
_BLOCK = re.compile(r"\n*^<playbook>\n(.*?)\n</playbook>$", re.DOTALL | re.MULTILINE)
_BULLET = re.compile(r"\[(b\d{1,9})\] helpful=(\d{1,9}) harmful=(\d{1,9}) :: (.*)")


@dataclass
class Bullet:
    section: str
    text: str
    helpful: int = 0
    harmful: int = 0


@dataclass
class Playbook:
    """`base` is the prompt without it."""

    base: str
    bullets: dict[str, Bullet] = field(default_factory=dict)

    @classmethod
    def of(cls, prompt: str) -> Playbook:
        """A line that a person added to the block becomes a bullet."""
        block = _BLOCK.search(prompt)
        book, section, loose = cls(_BLOCK.sub("", prompt, 1)), SECTIONS[-1], []
        for line in filter(None, map(str.strip, block[1].split("\n") if block else ())):
            if line.startswith("## "):
                section = line[3:]
            elif (found := _BULLET.fullmatch(line)) and found[1] not in book.bullets:
                book.bullets[found[1]] = Bullet(section, found[4], int(found[2]), int(found[3]))
            else:
                loose.append(Bullet(section, found[4] if found else line))
        for bullet in loose:
            book.add(bullet)
        return book

    def add(self, bullet: Bullet) -> str:
        id = f"b{1 + max((int(each[1:]) for each in self.bullets), default=0)}"
        self.bullets[id] = bullet
        return id

    def lines(self, ids: Iterable[str]) -> str:
        return "\n".join(
            f"[{id}] helpful={bullet.helpful} harmful={bullet.harmful} :: {bullet.text}"
            for id in ids
            if (bullet := self.bullets.get(id))
        )

    def block(self) -> str:
        sections: dict[str, list[str]] = {}
        for id, bullet in self.bullets.items():
            sections.setdefault(bullet.section, []).append(id)
        body = "\n".join(f"## {name}\n{self.lines(ids)}" for name, ids in sections.items())
        return body and f"<playbook>\n{body}\n</playbook>"

    def prompt(self, *more: str) -> str:
        added = "\n\n".join(filter(None, [self.block(), *more]))
        return with_line(self.base, f"\n{added}") if added else self.base
