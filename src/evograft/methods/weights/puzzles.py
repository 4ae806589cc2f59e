"""Absolute Zero's three kinds of task: how each is asked for, put to the solver and checked."""

from __future__ import annotations

import ast
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from evograft.core.parsing import last_tag, tags, unfenced
from evograft.core.syntax import literal_in, module_in
from evograft.core.text import block

DEDUCTION, ABDUCTION, INDUCTION = KINDS = "deduction", "abduction", "induction"
RIGHT, WRONG, MALFORMED = 1.0, -0.5, -1.0
LONGEST = 4_000  # characters of a program, an input or an output
MOST_INPUTS = 10
Execute = Callable[[str, Sequence[str]], Awaitable[list[str] | None]]
"""The outputs of a program for some inputs, or None if it fails."""

_HARMLESS = {"bisect", "collections", "functools", "heapq", "itertools", "math", "re", "string"}
_PROGRAM = "Reply like this: <program>def f(x): ...</program><input>literal arguments</input>"
_WANTED = {
    DEDUCTION: f"Invent a function whose output is hard to predict. {_PROGRAM}",
    ABDUCTION: f"Invent a function whose input is hard to recover. {_PROGRAM}",
    INDUCTION: "Choose varied inputs for this function, and a hint for someone who must guess it. "
    "Reply like this: <input>literal arguments</input><input>...</input><hint>...</hint>",
}
_ASKED = {
    DEDUCTION: "Predict the output. Reply like this: <answer>a Python literal</answer>",
    ABDUCTION: "Recover any input that gives it. Reply like this: <answer>the arguments</answer>",
    INDUCTION: "Write the function. Reply like this: <answer>def f(x): ...</answer>",
}


@dataclass(frozen=True)
class Puzzle:
    """For induction, the first half of the cases is shown, and the rest is the test."""

    kind: str
    program: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    hint: str = ""

    def __str__(self) -> str:
        return f"<program>{self.program}</program><input>{self.inputs[0]}</input>"

    @property
    def question(self) -> str:
        if self.kind == INDUCTION:
            cases = [*zip(self.inputs, self.outputs, strict=True)][: len(self.inputs) // 2]
            given = [*(f"f({x}) returns {y}" for x, y in cases), self.hint]
        elif self.kind == DEDUCTION:
            given = [self.program, f"It is called as f({self.inputs[0]})."]
        else:
            given = [self.program, f"It returns {self.outputs[0]}."]
        return "\n".join(filter(None, [*given, _ASKED[self.kind]]))


def first(kind: str) -> Puzzle:
    """The one that a buffer starts with."""
    cases = ("1", "2") if kind == INDUCTION else ("1",)
    return Puzzle(kind, "def f(x): return x", cases, cases)


def invitation(kind: str, known: Sequence[Puzzle]) -> str:
    """For induction, the first of `known` supplies the function."""
    if kind == INDUCTION:
        return f"{known[0].program}\n{_WANTED[kind]}"
    shown = block("known", "\n".join(map(str, known)))
    return f"{shown}\nIt must differ from those, and be deterministic. {_WANTED[kind]}"


async def posed(kind: str, reply: str, known: Sequence[Puzzle], execute: Execute) -> Puzzle | None:
    """None unless it is well formed, is harmless, runs, and gives the same outputs twice."""
    found = (unfenced(each.body).strip() for each in tags(reply, "input"))
    inputs = [*dict.fromkeys(found)][: MOST_INPUTS if kind == INDUCTION else 1]
    program = known[0].program if kind == INDUCTION else _code(reply, "program")
    if len(inputs) < 1 + (kind == INDUCTION) or not _is_harmless(program):
        return None
    if not all(_is_literal(f"[{each}]") for each in inputs):
        return None
    outputs = await execute(program, inputs)
    if not (outputs and all(each != "None" and _is_literal(each) for each in outputs)):
        return None
    hint = _code(reply, "hint")[:LONGEST] if kind == INDUCTION else ""
    steady = await execute(program, inputs) == outputs
    return Puzzle(kind, program, inputs, outputs, hint) if steady else None


async def solver_reward(puzzle: Puzzle, reply: str, execute: Execute) -> float:
    if not (answer := _code(reply, "answer")):
        return MALFORMED
    wanted, found = puzzle.outputs, None
    if puzzle.kind == DEDUCTION:
        found = [answer]
    elif puzzle.kind == ABDUCTION:
        found = await execute(puzzle.program, [answer]) if _is_literal(f"[{answer}]") else None
    elif _is_harmless(answer):
        shown = len(puzzle.inputs) // 2
        wanted, found = wanted[shown:], await execute(answer, puzzle.inputs[shown:])
    return RIGHT if found and [*map(_value, found)] == [*map(_value, wanted)] else WRONG


def proposer_reward(rewards: Sequence[float]) -> float:
    """Highest for a puzzle that is solved, but seldom."""
    solved = sum(each == RIGHT for each in rewards)
    return 1 - solved / len(rewards) if solved else 0.0


def _code(reply: str, name: str) -> str:
    """Entities stay as they are, since a puzzle's strings may hold them."""
    return unfenced(tag.body).strip() if (tag := last_tag(reply, name)) else ""


def _value(literal: str) -> Any:
    """`Ellipsis` if it is none."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return literal_in(literal) if len(literal) <= LONGEST else ...
    return ...


def _is_literal(text: str) -> bool:
    return _value(text) is not ...


def _is_harmless(program: str) -> bool:
    """It is the sandbox that keeps it harmless. This keeps out clocks and chance too."""
    try:
        nodes = [*ast.walk(module_in(program))] if len(program) <= LONGEST else []
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    modules = {name.name for n in nodes if isinstance(n, ast.Import) for name in n.names}
    modules |= {str(n.module) for n in nodes if isinstance(n, ast.ImportFrom)}
    defines = any(isinstance(n, ast.FunctionDef) and n.name == "f" for n in nodes)
    return defines and modules <= _HARMLESS
