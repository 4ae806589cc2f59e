"""What prompt caching saves, and how near `--dry-run` comes, against a provider that is simulated.

The provider is `tests/caching_server.py`, on loopback, and bills by Anthropic's and OpenAI's rules.
Every run is the command line's, with one model in all roles.
"""

import csv
import json
import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from benchmarks.capable import SKILLED, Capable
from benchmarks.quality import header, mean, parser_for, row, seeds_of
from benchmarks.worlds import START, Spec
from tests.caching_server import CachingServer

CALLS, PROMPT_CHARS, LINE_CHARS, TASK_CHARS, RULE_CHARS = 600, 12_000, 100, 200, 120
LATENCY = 0.02  # seconds, so that requests overlap as they do with a real provider
MODELS = ("anthropic:claude-sonnet-5-6", "openai:gpt-6.1-terra", "openai:gpt-5.5")
REFLECTORS = {"appends": 0, "edits anywhere": None, "edits the top": 30}  # lines that it may change
CONTROL = "edits anywhere", "--model-setting", "cache=false"
OTHER_RUNS = {
    "A prompt of 750 tokens": ((), {"prompt_chars": 3_000}),
    "300 tokens of reasoning in each reply": ((), {"reasoning": 300}),
    "`--method gepa`": (("--method", "gepa"), {}),
}
PROGRAM_LINES = {"short": 12, "long": 150}
PROGRAM_METHODS = (
    "default",
    "openevolve",
    "era",
    "fm-agent",
    "loongflow",
    "mlevolve",
    "asi-evolve",
)
EVALUATOR = """\
import runpy

def evaluate(path):
    return sum(value for name, value in runpy.run_path(path).items() if name.startswith("v"))
"""
_SYLLABLES = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]


def prose(random, chars):
    words = ("".join(random.choices(_SYLLABLES, k=3)) for _ in range(chars // 7))
    return " ".join(words) + "."


class LongPrompt(Capable):
    """The world `capable` with a long start. Its reflector appends, or rewrites lines."""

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
        instructions, _, task = prompt.rpartition("\n\n")
        return self.run(instructions, SimpleNamespace(prompt=task.partition(":")[0]))

    def _reflect(self, instructions, request):
        known = "\n".join([START, *re.findall(r"Follow lesson-\w+\.", instructions)])
        cases = request.partition("\nCase 1\n")[2].partition("\nPassed (")[0]
        lessons = self.model(f"{known}\n\n{cases}").removeprefix(f"```\n{known}").split("\n")[1:-1]
        lines = [line for line in instructions.split("\n") if line.startswith("- ")]
        lines = lines[: REFLECTORS[self.reflector] or None]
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


class Sum:
    """A program of many values, scored by their sum, and a coder that changes one at random."""

    def __init__(self, lines, seed):
        self._random = Random(seed)
        self.start = "".join(f"v{n} = 50  # {prose(self._random, 70)}\n" for n in range(lines))

    def answer(self, prompt):
        program, _, rest = prompt.partition("# The current program\n```python\n")[2].partition(
            "```"
        )
        if "in one fenced code block" not in rest and "<<<<<<< SEARCH" not in rest:
            return f"APPROVED. {prose(self._random, 600)}\nRating: 50"
        old = self._random.choice(program.splitlines())
        new = re.sub(r"(?<== )-?\d+", lambda n: str(int(n[0]) + self._random.randint(-9, 3)), old)
        why = prose(self._random, 150)
        if "in one fenced code block" in rest:
            return f"{why}\n```python\n{program.replace(old, new)}```"
        return f"{why}\n<<<<<<< SEARCH\n{old}\n=======\n{new} \n>>>>>>> REPLACE"

    def write_files(self, folder):
        Path(folder, "start.py").write_text(self.start)
        Path(folder, "evaluator.py").write_text(EVALUATOR)
        return "program", "start.py", "evaluator.py"


def measure(world, model, *flags, reasoning=0):
    """Make a dry run and then the run. Return both, with the provider's own accounts."""
    server = CachingServer(world.answer, latency=LATENCY, reasoning=reasoning)
    with TemporaryDirectory() as folder, server:
        command = [sys.executable, "-m", "evograft", *world.write_files(folder), *map(str, flags)]

        def evograft(*more):
            given = {"cwd": folder, "env": os.environ | server.environment, "text": True}
            line = [*command, "--model", model, "--json", *more]
            if (done := subprocess.run(line, capture_output=True, **given)).returncode:
                raise RuntimeError(done.stderr)
            return json.loads(done.stdout)

        estimate, result = evograft("--dry-run")["estimate"]["total"], evograft()
    return {
        "result": result,
        "calls": server.counts["calls"],
        "bill": server.bill,
        "uncached": server.uncached,
        "share": server.bill / server.uncached,
        "estimate": estimate["cost_with_reasoning" if reasoning else "cost"] / server.bill,
    }


def measure_prompt(reflector, model, seed, *flags, prompt_chars=PROMPT_CHARS, **server):
    world = LongPrompt(reflector, seed, prompt_chars)
    run = measure(world, model, "--max-calls", CALLS, "--seed", seed, *flags, **server)
    return run | {"quality": world.quality(run["result"]["rendered"])}


def measure_program(size, method, model, seed, *flags):
    flags += "--method", method, "--iterations", 40, "--seed", seed
    return measure(Sum(PROGRAM_LINES[size], seed), model, *flags)


def spread(runs, field):
    values = [run[field] for run in runs]
    return f"{fmean(values):.2f}" + f" ({min(values):.2f} to {max(values):.2f})" * (len(runs) > 1)


def summarise(runs):
    return f"{mean(runs, 'calls'):.0f}", spread(runs, "share"), spread(runs, "estimate")


def main():
    parser = parser_for(__doc__, seeds=3, jobs=1)
    tables = ["target", "prompts", "programs"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="of `target`")
    parser.add_argument("--methods", nargs="+", choices=PROGRAM_METHODS, default=PROGRAM_METHODS)
    options = parser.parse_args()
    seeds, columns = seeds_of(options), ("Calls", "Bill over uncached", "Dry run over bill")
    if "target" in options.tables:
        header("Model", "The reflector", *columns, "True quality")
        for model, (reflector, *flags) in product(options.models, [*zip(REFLECTORS), CONTROL]):
            runs = [measure_prompt(reflector, model, seed, *flags) for seed in seeds]
            name, quality = ", ".join([reflector, *flags[1:]]), spread(runs, "quality")
            row(model.partition(":")[2], name, *summarise(runs), quality)
    if "prompts" in options.tables:
        header("Change", *columns)
        for name, (flags, changes) in OTHER_RUNS.items():
            run = measure_prompt("edits anywhere", MODELS[0], seeds[0], *flags, **changes)
            row(name, *summarise([run]))
    if "programs" in options.tables:
        header("Method", "Program", *columns)
        for method, size in product(options.methods, PROGRAM_LINES):
            row(method, size, *summarise([measure_program(size, method, MODELS[0], seeds[0])]))


if __name__ == "__main__":
    main()
