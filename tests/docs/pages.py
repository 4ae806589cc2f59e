"""Reads the manual's pages into their blocks and commands."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/**/*.md")),
    ROOT / "examples/README.md",
]
FENCE = re.compile(r'(?ms)^( *)(`{3,})(\w*)(?: title="(.+?)")?\n(.*?)^\1\2$')


@dataclass(frozen=True)
class Command:
    """A line for the shell, and the lines that the page shows it to print."""

    line: str
    shown: tuple = ()


@dataclass(frozen=True)
class Block:
    """A fenced block. One with a `title` is a file of that name."""

    language: str
    title: str
    text: str

    @property
    def commands(self):
        if self.title or self.language not in ("sh", "console"):
            return []
        text = re.sub(r"\\\n *", "", self.text)
        if self.language == "sh":
            return [Command(line) for line in text.splitlines() if line and line[0] != "#"]
        sessions = [each.splitlines() for each in re.split(r"(?m)^\$ ", text)[1:]]
        return [Command(line, tuple(filter(str.strip, shown))) for line, *shown in sessions]


def parse_blocks(markdown):
    found = FENCE.findall(markdown)
    return [Block(language, title, textwrap.dedent(text)) for _, _, language, title, text in found]


def read_blocks(page):
    return parse_blocks((ROOT / page).read_text())


def read_python(page):
    return [block.text for block in read_blocks(page) if block.language == "python"]


def read_commands(page):
    return [command for block in read_blocks(page) for command in block.commands]
