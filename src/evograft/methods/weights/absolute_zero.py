"""Absolute Zero: one model proposes and solves puzzles about programs, and Python checks them."""

from __future__ import annotations

import ast
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from evograft.agents.tool_runtime import ToolRuntime
from evograft.core.artifact import ADAPTER_KEY, Artifact
from evograft.core.errors import Crashed, Rejected
from evograft.core.parsing import find_last_tag, find_tags, parse_literal, parse_module, strip_fence
from evograft.core.protocols import Operator, OperatorContext
from evograft.core.settings import real
from evograft.core.steps import Step, StepOutcome
from evograft.core.text import format_count, tag_block
from evograft.methods.base import Method
from evograft.methods.seeds import seed
from evograft.methods.weights.grpo import (
    PolicyGradient,
    PolicyGradientSettings,
    PolicyGradientState,
)
from evograft.methods.weights.policy import PolicySample
from evograft.search.routine import together
from evograft.training.updates import user_message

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

EXECUTE = "execute"
SHOWN, BUFFER = 6, 1_000


@dataclass(frozen=True)
class CodePuzzle:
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


def first(kind: str) -> CodePuzzle:
    """The one that a buffer starts with."""
    cases = ("1", "2") if kind == INDUCTION else ("1",)
    return CodePuzzle(kind, "def f(x): return x", cases, cases)


def invitation(kind: str, known: Sequence[CodePuzzle]) -> str:
    """For induction, the first of `known` supplies the function."""
    if kind == INDUCTION:
        return f"{known[0].program}\n{_WANTED[kind]}"
    shown = tag_block("known", "\n".join(map(str, known)))
    return f"{shown}\nIt must differ from those, and be deterministic. {_WANTED[kind]}"


async def posed(
    kind: str, reply: str, known: Sequence[CodePuzzle], execute: Execute
) -> CodePuzzle | None:
    """None unless it is well formed, is harmless, runs, and gives the same outputs twice."""
    found = (strip_fence(each.body).strip() for each in find_tags(reply, "input"))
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
    return CodePuzzle(kind, program, inputs, outputs, hint) if steady else None


async def solver_reward(puzzle: CodePuzzle, reply: str, execute: Execute) -> float:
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
    return strip_fence(tag.body).strip() if (tag := find_last_tag(reply, name)) else ""


def _value(literal: str) -> Any:
    """`Ellipsis` if it is none."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return parse_literal(literal) if len(literal) <= LONGEST else ...
    return ...


def _is_literal(text: str) -> bool:
    return _value(text) is not ...


def _is_harmless(program: str) -> bool:
    """It is the sandbox that keeps it harmless. This keeps out clocks and chance too."""
    try:
        nodes = [*ast.walk(parse_module(program))] if len(program) <= LONGEST else []
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    modules = {name.name for n in nodes if isinstance(n, ast.Import) for name in n.names}
    modules |= {str(n.module) for n in nodes if isinstance(n, ast.ImportFrom)}
    defines = any(isinstance(n, ast.FunctionDef) and n.name == "f" for n in nodes)
    return defines and modules <= _HARMLESS


@dataclass(frozen=True)
class AbsoluteZeroSettings(PolicyGradientSettings):
    kl: float = real(0.0, high=100)


@dataclass
class AbsoluteZeroState(PolicyGradientState):
    buffers: dict[str, list[CodePuzzle]] = field(
        default_factory=lambda: {kind: [first(kind)] for kind in KINDS}
    )


class AbsoluteZero(PolicyGradient[AbsoluteZeroState]):
    gold = "chooses"

    def operators(self) -> dict[str, Operator]:
        return super().operators() | {EXECUTE: self._in_the_sandbox}

    @property
    def appetite(self) -> int:
        return int(len(KINDS) * self.settings.batch * (1 + self.settings.group))

    async def learn(self) -> None:
        """Each kind and role is a group of its own, six in all."""
        groups = []
        for rounds in await together(map(self._play, KINDS)):
            groups.append([proposal for proposal, _ in rounds])
            groups.append([solution for _, solutions in rounds for solution in solutions])
        held = sum(map(len, self.state.buffers.values())) - len(KINDS)
        self.remark(f"The buffers hold {format_count(held, 'puzzle')} of the model's own.")
        await self.reinforce_groups(groups)

    async def _play(self, kind: str) -> list[tuple[PolicySample, list[PolicySample]]]:
        rounds = [self.catch_rejection(self._round(kind)) for _ in range(self.settings.batch)]
        return [*filter(None, await together(rounds))]

    async def _round(self, kind: str) -> tuple[PolicySample, list[PolicySample]]:
        buffers, random = self.state.buffers, self.random
        pool = [*buffers[KINDS[0]], *buffers[KINDS[1]]] if kind == INDUCTION else buffers[kind]
        known = random.sample(pool, min(SHOWN, len(pool)))
        if not (said := await self._say(invitation(kind, known), 1)):
            raise Rejected("lost", "the proposer gave no answer")
        if puzzle := await posed(kind, said[0].output, known, self._execute):
            if puzzle not in buffers[kind]:
                buffers[kind] = [*buffers[kind][1 - BUFFER :], puzzle]
            solutions = await self._solutions(puzzle, self.settings.group)
            reward = proposer_reward([each.reward for each in solutions])
        else:  # the solver still has an old one to learn from
            solutions = await self._solutions(random.choice(buffers[kind]), 1)
            reward = MALFORMED
        return replace(said[0], reward=reward), solutions

    async def _solutions(self, puzzle: CodePuzzle, count: int) -> list[PolicySample]:
        samples = await self._say(puzzle.question, count)
        replies = [*dict.fromkeys(each.output for each in samples)]
        found = await together(solver_reward(puzzle, r, self._execute) for r in replies)
        return [replace(each, reward=found[replies.index(each.output)]) for each in samples]

    async def _say(self, prompt: str, count: int) -> list[PolicySample]:
        return await self.replies(user_message(prompt), count, self.head.artifact.get(ADAPTER_KEY))

    async def _execute(self, program: str, inputs: Sequence[str]) -> list[str] | None:
        step = Step(EXECUTE, Artifact({}), inputs={"program": program, "inputs": inputs})
        found = json.loads((await self.do(step)).notes[EXECUTE])
        is_whole = isinstance(found, list) and [*map(type, found)] == [str] * len(inputs)
        return found if is_whole else None

    async def _in_the_sandbox(self, step: Step, context: OperatorContext) -> StepOutcome:
        assert self.problem.agent
        tool_runtime = self.problem.agent.tool_runtime
        return StepOutcome(
            notes={EXECUTE: await context.work(EXECUTE, _run, tool_runtime, step.inputs)}
        )


def _run(tool_runtime: ToolRuntime, inputs: Mapping[str, Any]) -> str:
    files = {"executor.py": seed("executor.py")}
    try:
        text = json.dumps(
            tool_runtime.host.call(files, ("executor.py", "outputs"), (), inputs).value
        )
    except Crashed:
        return "null"
    return text if len(text) <= 2 * MOST_INPUTS * LONGEST else "null"


METHOD = Method(
    kind="learner",
    evolves="a LoRA adapter that both sets and solves puzzles about programs",
    feedback="what the programs return in the sandbox, with no data at all",
    pick_when="you want better reasoning about code, and have a coding model of several billions",
    departures=(
        "The solver learns from the attempts that measure each new puzzle, at no more cost.",
        "Your tasks only choose among its versions and score the result.",
        "A program may import only a few modules of the standard library.",
    ),
    settings=AbsoluteZeroSettings,
    trains="always",
    needs_tasks=False,
    needs_gold=False,
    on_agents=AbsoluteZero.assembler(AbsoluteZeroState),
)
