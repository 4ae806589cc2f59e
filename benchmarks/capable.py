"""Worlds whose simulated reflector is a capable model, which learns from every failure it is shown.

The worlds of `worlds.py` give one lesson for one failure. A frontier model that reads twenty
failures finds most of their causes in a single reply. Here the reflector is a model, `str -> str`,
so the optimiser's own request decides what it learns:

- It finds the current prompt and the failed tasks in the request, and writes one lesson for each
  distinct cause, up to `most`. Each lesson is as fallible as the world's `mix` says.
- It obeys a request for "one edit", "one small edit", "one rule" or the like.
- It replies with the whole new prompt in a fenced block.

Pass `world.run`, `world.reward` and `reflector(world.model)`. `world.calls` is the spend.
"""

from __future__ import annotations

import math
import random
import re
from typing import Any

from benchmarks.worlds import KINDS, START, Lesson, Spec, World

PROMPT = re.compile(re.escape(START) + r"(?:\s*Follow lesson-[0-9a-f]{10}\.)*")
TASK = re.compile(r"question \d+")
ONE = re.compile(r"\b(?:one|a single) (?:small |short )?(?:edit|rule|change|line)\b", re.IGNORECASE)
SKILLED = (0.70, 0.12, 0.04, 0.07, 0.07)


class Capable(World):
    """A task quoted in the prompt, as a worked example, solves only itself."""

    most = 10

    def __init__(self, spec: Spec, seed: int = 0, **changes: Any) -> None:
        super().__init__(spec, seed, **changes)
        self._failed: set[str] = set()

    def run(self, rendered: str, task: Any) -> str:
        output = self._answer(rendered, task)
        if float(output) < (0.7 if self.spec.graded else 1.0):
            self._failed.add(task.prompt)
        return output

    def model(self, request: str) -> str:
        current = max(PROMPT.findall(request), key=len, default=START)
        taught = self._taught(self.lessons(current))
        failed = [task for task in TASK.findall(request) if task in self._failed]
        causes = {self._need[c]: c for task in failed for c in self._causes(task)}
        origins = [c for need, c in causes.items() if need not in taught] or failed[:1]
        lines = [current]
        with self._lock:
            self.proposals += 1
            for origin in origins[: 1 if ONE.search(request) else self.most]:
                token = f"lesson-{self._random.getrandbits(40):010x}"
                (kind,) = self._random.choices(KINDS, self.spec.mix)
                self._meaning[token] = frozenset({Lesson(token, kind, origin)})
                lines.append(f"Follow {token}.")
        self._wait(self.spec.propose_s)
        return "```\n" + "\n".join(lines) + "\n```"

    def lessons(self, rendered: str) -> frozenset[Lesson]:
        quoted = {Lesson(task, self._example(task), task) for task in TASK.findall(rendered)}
        return super().lessons(rendered) | quoted

    def _example(self, task: str) -> str:
        return "memorised"

    def _causes(self, task: str) -> list[str]:
        return [task]

    def _answer(self, rendered: str, task: Any) -> str:
        return super().run(rendered, task)


class Copyable(Capable):
    """Half of the conventions can be picked up from a worked example."""

    def _example(self, task: str) -> str:
        return "memorised" if self._need[task] % 2 else "convention"


class Fields(Capable):
    """Extraction with partial credit, at temperature 0. Each task has ten fields. Six of them each
    need a convention, so no single lesson makes a task pass. A harmful lesson breaks one field."""

    fields, hard = 10, 6

    def __init__(self, spec: Spec, seed: int = 0, **changes: Any) -> None:
        super().__init__(spec, seed, **changes)
        names = [f"convention {k}" for k in range(self.spec.conventions)]
        dice = random.Random(seed)
        self._wants = {task: dice.sample(names, self.hard) for task in self._need}
        self._need |= {name: k for k, name in enumerate(names)}

    def quality(self, rendered: str) -> float:
        lessons = self.lessons(rendered)
        missing = self.hard * (1 - len(self._taught(lessons)) / self.spec.conventions)
        return max(0.0, 1 - (missing + self._broken(lessons)) / self.fields)

    def _causes(self, task: str) -> list[str]:
        return self._wants[task]

    def _broken(self, lessons: frozenset[Lesson]) -> int:
        return sum(lesson.kind in ("overreach", "misleading") for lesson in lessons)

    def _answer(self, rendered: str, task: Any) -> str:
        lessons = self.lessons(rendered)
        taught = self._taught(lessons)
        missing = sum(self._need[name] not in taught for name in self._wants[task.prompt])
        with self._lock:
            self.runs += 1
        self._wait(self.spec.run_s)
        if task.prompt in TASK.findall(rendered):
            return "1.0"
        return str(max(0, self.fields - missing - self._broken(lessons)) / self.fields)


class Clashing(Capable):
    """A harmful lesson leaves most tasks alone, and breaks all those of one other convention."""

    def _taught(self, lessons: frozenset[Lesson]) -> set[int]:
        harmful = (each.token for each in lessons if each.kind in ("overreach", "misleading"))
        broken = {int(token[-6:], 16) % self.spec.conventions for token in harmful}
        return super()._taught(lessons) - broken


class Uneven(Capable):
    """Graded and at temperature 0. Tasks differ from each other far more than a lesson adds."""

    def _answer(self, rendered: str, task: Any) -> str:
        with self._lock:
            self.runs += 1
        self._wait(self.spec.run_s)
        own = random.Random(f"{self._salt} {task.prompt}").uniform(-0.25, 0.25)
        return str(round(self._expected(self.lessons(rendered), task.prompt) + own, 4))


class Imitating(Capable):
    """A small model that labels, at temperature 0: it reflects badly and learns from examples.

    Examples of a label help its tasks, less with each one, and draw a few from the next label.
    """

    def quality(self, rendered: str) -> float:
        chances = (self._right(self.lessons(rendered), k) for k in range(self.spec.conventions))
        return sum(share * chance for share, chance in zip(self._share, chances, strict=True))

    def _expected(self, lessons: frozenset[Lesson], prompt: str) -> float:
        return self._right(lessons, self._need[prompt])

    def _right(self, lessons: frozenset[Lesson], label: int) -> float:
        shown = [self._need[each.origin] for each in lessons if each.kind == "memorised"]
        rivals = shown.count((label + 1) % self.spec.conventions)
        logit = random.Random(f"{self._salt} {label}").gauss(0.4, 1.5)
        logit += 2.2 * math.sqrt(shown.count(label)) - 0.5 * math.sqrt(rivals)
        logit += label in self._taught(lessons)
        return self._chance(1 / (1 + math.exp(-logit)), lessons)


CAPABLE = {
    "capable": (Capable, Spec(reply="edit", tasks=200, mix=SKILLED)),
    "copyable": (Copyable, Spec(reply="edit", tasks=200, mix=SKILLED)),
    "fields": (Fields, Spec(reply="edit", tasks=110, conventions=10, mix=SKILLED)),
    "few": (Capable, Spec(reply="edit", tasks=60, conventions=6, mix=SKILLED, repeatable=True)),
    "rubric": (
        Capable,
        Spec(
            reply="edit",
            tasks=120,
            conventions=8,
            mix=SKILLED,
            graded=True,
            p_untaught=0.4,
            p_taught=0.9,
        ),
    ),
    "strong": (Capable, Spec(reply="edit", tasks=200, conventions=5, p_untaught=0.75, mix=SKILLED)),
    "many": (
        Capable,
        Spec(reply="edit", tasks=2000, conventions=200, harm=0.01, clutter=0.0002, mix=SKILLED),
    ),
    "clashing": (Clashing, Spec(reply="edit", tasks=200, harm=0, mix=SKILLED, repeatable=True)),
    "uneven": (
        Uneven,
        Spec(reply="edit", tasks=120, conventions=8, p_untaught=0.45, p_taught=0.7, mix=SKILLED),
    ),
    "imitating": (
        Imitating,
        Spec(
            reply="edit",
            tasks=160,
            conventions=8,
            skew=0,
            p_untaught=0,
            harm=0.04,
            mix=(0.1, 0.6, 0.0, 0.0, 0.3),
            repeatable=True,
        ),
    ),
}
