"""What prompt caching saves, and how near `--dry-run` comes, against a provider that is simulated.

The provider is `tests/caching_server.py`, on loopback, and bills by Anthropic's and OpenAI's rules.
Every run is the command line's, with 600 calls, a prompt of 3,000 tokens and one model in all roles.
"""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from benchmarks.capable import SKILLED, Capable
from benchmarks.quality import header, mean, parser_for, quality_of, row, seeds_of
from benchmarks.worlds import START, Spec
from tests.caching_server import CachingServer

CALLS, PROMPT_CHARS, LINE_CHARS, TASK_CHARS, RULE_CHARS = 600, 12_000, 100, 200, 120
LATENCY = 0.02  # seconds, so that requests overlap as they do with a real provider
MODELS = ("anthropic:claude-sonnet-5-6", "openai:gpt-6.1-terra", "openai:gpt-5.5")
REFLECTORS = ("appends", "edits")
_SYLLABLES = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]


def prose(random, chars):
    words = ("".join(random.choices(_SYLLABLES, k=3)) for _ in range(chars // 7))
    return " ".join(words) + "."


class LongPrompt(Capable):
    """The world `capable` with a long start. Its reflector appends, or rewrites lines anywhere."""

    def __init__(self, reflector, seed, prompt_chars=PROMPT_CHARS):
        super().__init__(Spec(reply="edit", tasks=200, mix=SKILLED, repeatable=True), seed)
        self.reflector, self._words = reflector, Random(seed)
        lines = (f"- {prose(self._words, LINE_CHARS)}" for _ in range(prompt_chars // LINE_CHARS))
        self.start = "\n".join([START, *lines])
        self.rows = [
            {"question": f"{each['question']}: {prose(self._words, TASK_CHARS)}", "answer": "1.0"}
            for each in self.rows
        ]

    def answer(self, prompt):
        """The one model: the reflector, or else the solver."""
        if found := re.search(r"<instructions>\n(.*?)\n</instructions>", prompt, re.DOTALL):
            return self._reflect(found[1], prompt) if "<case>" in prompt else "<no_edit/>"
        instructions, _, task = prompt.rpartition("Input: ")
        return self.run(instructions, SimpleNamespace(prompt=task.partition(":")[0]))

    def _reflect(self, instructions, request):
        known = "\n".join([START, *re.findall(r"Follow lesson-\w+\.", instructions)])
        cases = request[request.index("\nCase 1\n") :]
        lessons = self.model(f"{known}\n\n{cases}").removeprefix(f"```\n{known}").split("\n")[1:-1]
        lines = [line for line in instructions.split("\n") if line.startswith("- ")]
        edits = [f"<why>{prose(self._words, 400)}</why>"]
        for lesson, line in zip(lessons, self._words.sample(lines, len(lessons)), strict=True):
            rule = f"{lesson} {prose(self._words, RULE_CHARS)}"
            edits.append(
                f"<add>- {rule}</add>"
                if self.reflector == "appends"
                else f"<replace><old>{line}</old><new>{line} {rule}</new></replace>"
            )
        return "\n".join(edits)

    def write_files(self, folder):
        """Return the arguments of `evograft` that start from these files."""
        Path(folder, "start.md").write_text(self.start)
        with Path(folder, "rows.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(self.rows)
        return "evolve", "rows.csv", "--start", "start.md", "--score", "exact"
