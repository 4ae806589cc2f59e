"""Absolute Zero: one model proposes and solves puzzles about programs, and Python checks them."""

from __future__ import annotations

import ast
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from evograft.agents.tool_runtime import ToolRuntime
from evograft.core.artifact import Artifact
from evograft.core.errors import Crashed, Rejected
from evograft.core.parsing import find_last_tag, find_tags, parse_literal, parse_module, strip_fence
from evograft.core.protocols import Operator, OperatorContext
from evograft.core.steps import Step, StepOutcome
from evograft.core.text import format_count, tag_block
from evograft.methods import (
    Learner,
    Method,
    PolicyGradientSettings,
    PolicyGradientState,
    PolicySample,
    grpo_update,
    real,
    together,
)
from evograft.methods.seeds import seed
from evograft.training.updates import user_message

DEDUCTION, ABDUCTION, INDUCTION = KINDS = "deduction", "abduction", "induction"
_PROGRAM = "Reply like this: <program>def f(x): ...</program><input>literal arguments</input>"
_PROPOSE = {
    DEDUCTION: f"Invent a function whose output is hard to predict. {_PROGRAM}",
    ABDUCTION: f"Invent a function whose input is hard to recover. {_PROGRAM}",
    INDUCTION: "Choose varied inputs for this function, and a hint for someone who must guess it. "
    "Reply like this: <input>literal arguments</input><input>...</input><hint>...</hint>",
}
_SOLVE = {
    DEDUCTION: "Predict the output. Reply like this: <answer>a Python literal</answer>",
    ABDUCTION: "Recover any input that gives it. Reply like this: <answer>the arguments</answer>",
    INDUCTION: "Write the function. Reply like this: <answer>def f(x): ...</answer>",
}

EXECUTE = "execute"
RIGHT, WRONG, MALFORMED = 1.0, -0.5, -1.0  # rewards
MAX_CHARS = 4_000  # of a program, an input or an output
MAX_INPUTS, SHOWN_PUZZLES, BUFFER_SIZE = 10, 6, 1_000
MODULES = {"bisect", "collections", "functools", "heapq", "itertools", "math", "re", "string"}

Execute = Callable[[str, Sequence[str]], Awaitable[list[str] | None]]
"""Returns a program's outputs for some inputs, or None if it fails."""


@dataclass(frozen=True)
class CodePuzzle:
    """A program with its cases. For induction, half of them are shown, and the rest are tested."""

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
        return "\n".join(filter(None, [*given, _SOLVE[self.kind]]))


def _seed_buffers() -> dict[str, list[CodePuzzle]]:
    cases = {kind: ("1", "2") if kind == INDUCTION else ("1",) for kind in KINDS}
    return {kind: [CodePuzzle(kind, "def f(x): return x", it, it)] for kind, it in cases.items()}


@dataclass(frozen=True)
class AbsoluteZeroSettings(PolicyGradientSettings):
    kl: float = real(0.0, high=100)


@dataclass
class AbsoluteZeroState(PolicyGradientState):
    buffers: dict[str, list[CodePuzzle]] = field(default_factory=_seed_buffers)


class AbsoluteZero(Learner[AbsoluteZeroState]):
    gate = "select"

    def operators(self) -> dict[str, Operator]:
        return super().operators() | {EXECUTE: self._execute_step}

    @property
    def rollouts_per_update(self) -> int:
        return int(len(KINDS) * self.settings.batch * (1 + self.settings.group))

    async def learn(self) -> None:
        """Trains on six groups: the proposals and the solutions of each kind of puzzle."""
        groups = []
        for rounds in await together(map(self._play_rounds, KINDS)):
            groups.append([proposal for proposal, _ in rounds])
            groups.append([solution for _, solutions in rounds for solution in solutions])
        count = sum(map(len, self.state.buffers.values())) - len(KINDS)
        self.remark(f"The buffers hold {format_count(count, 'puzzle')} of the model's own.")
        await grpo_update(self, groups)

    async def _play_rounds(self, kind: str) -> list[tuple[PolicySample, list[PolicySample]]]:
        rounds = [self.catch_rejection(self._play_round(kind)) for _ in range(self.settings.batch)]
        return [*filter(None, await together(rounds))]

    async def _play_round(self, kind: str) -> tuple[PolicySample, list[PolicySample]]:
        """Returns one proposal and the solutions to it, each with its reward."""
        buffers, random = self.state.buffers, self.random
        pool = [*buffers[DEDUCTION], *buffers[ABDUCTION]] if kind == INDUCTION else buffers[kind]
        known = random.sample(pool, min(SHOWN_PUZZLES, len(pool)))
        chat = user_message(build_proposer_prompt(kind, known))
        if not (proposals := await self.sample_replies(chat, 1, self.adapter)):
            raise Rejected("lost", "the proposer gave no answer")
        if puzzle := await parse_puzzle(kind, proposals[0].output, known, self._execute):
            if puzzle not in buffers[kind]:
                buffers[kind] = [*buffers[kind][1 - BUFFER_SIZE :], puzzle]
            solutions = await self._solve(puzzle, self.settings.group)
            reward = proposer_reward([each.reward for each in solutions])
        else:  # the solver trains on an old puzzle instead
            solutions, reward = await self._solve(random.choice(buffers[kind]), 1), MALFORMED
        return replace(proposals[0], reward=reward), solutions

    async def _solve(self, puzzle: CodePuzzle, count: int) -> list[PolicySample]:
        samples = await self.sample_replies(user_message(puzzle.question), count, self.adapter)
        replies = [*dict.fromkeys(each.output for each in samples)]
        rewards = await together(solver_reward(puzzle, each, self._execute) for each in replies)
        return [replace(each, reward=rewards[replies.index(each.output)]) for each in samples]

    async def _execute(self, program: str, inputs: Sequence[str]) -> list[str] | None:
        step = Step(EXECUTE, Artifact({}), inputs={"program": program, "inputs": inputs})
        outputs = json.loads((await self.run_step(step)).notes[EXECUTE])
        is_valid = isinstance(outputs, list) and [*map(type, outputs)] == [str] * len(inputs)
        return outputs if is_valid else None

    async def _execute_step(self, step: Step, context: OperatorContext) -> StepOutcome:
        assert self.problem.agent
        runtime = self.problem.agent.tool_runtime
        outputs = await context.work(EXECUTE, _run_in_sandbox, runtime, step.inputs)
        return StepOutcome(notes={EXECUTE: outputs})


def _run_in_sandbox(runtime: ToolRuntime, inputs: Mapping[str, Any]) -> str:
    """Returns the outputs as JSON, or "null" if the program crashes or they are too long."""
    files = {"executor.py": seed("executor.py")}
    try:
        text = json.dumps(runtime.host.call(files, ("executor.py", "outputs"), (), inputs).value)
    except Crashed:
        return "null"
    return text if len(text) <= 2 * MAX_INPUTS * MAX_CHARS else "null"


def build_proposer_prompt(kind: str, known: Sequence[CodePuzzle]) -> str:
    """Asks for a new puzzle. For induction, the first of `known` supplies the function."""
    if kind == INDUCTION:
        return f"{known[0].program}\n{_PROPOSE[kind]}"
    shown = tag_block("known", "\n".join(map(str, known)))
    return f"{shown}\nIt must differ from those, and be deterministic. {_PROPOSE[kind]}"


async def parse_puzzle(
    kind: str, reply: str, known: Sequence[CodePuzzle], execute: Execute
) -> CodePuzzle | None:
    """Returns the proposed puzzle if it is well formed, runs, and gives the same outputs twice."""
    bodies = (strip_fence(each.body).strip() for each in find_tags(reply, "input"))
    inputs = [*dict.fromkeys(bodies)][: MAX_INPUTS if kind == INDUCTION else 1]
    program = known[0].program if kind == INDUCTION else _read_code(reply, "program")
    if len(inputs) < (2 if kind == INDUCTION else 1) or not _is_allowed(program):
        return None
    if not all(_is_literal(f"[{each}]") for each in inputs):
        return None
    outputs = await execute(program, inputs)
    if not (outputs and all(each != "None" and _is_literal(each) for each in outputs)):
        return None
    hint = _read_code(reply, "hint")[:MAX_CHARS] if kind == INDUCTION else ""
    is_deterministic = await execute(program, inputs) == outputs
    return CodePuzzle(kind, program, inputs, outputs, hint) if is_deterministic else None


async def solver_reward(puzzle: CodePuzzle, reply: str, execute: Execute) -> float:
    if not (answer := _read_code(reply, "answer")):
        return MALFORMED
    expected, actual = puzzle.outputs, None
    if puzzle.kind == DEDUCTION:
        actual = [answer]
    elif puzzle.kind == ABDUCTION:
        actual = await execute(puzzle.program, [answer]) if _is_literal(f"[{answer}]") else None
    elif _is_allowed(answer):
        shown = len(puzzle.inputs) // 2
        expected, actual = expected[shown:], await execute(answer, puzzle.inputs[shown:])
    return RIGHT if actual and [*map(_evaluate, actual)] == [*map(_evaluate, expected)] else WRONG


def proposer_reward(rewards: Sequence[float]) -> float:
    """Returns 1 less the share of right solutions, or 0 if there is none."""
    solved = sum(each == RIGHT for each in rewards)
    return 1 - solved / len(rewards) if solved else 0.0


def _read_code(reply: str, name: str) -> str:
    """Reads a tag without unescaping HTML entities, since a puzzle's strings may hold them."""
    return strip_fence(tag.body).strip() if (tag := find_last_tag(reply, name)) else ""


def _evaluate(literal: str) -> Any:
    """Returns the value of a Python literal, or `Ellipsis` for any other text."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return parse_literal(literal) if len(literal) <= MAX_CHARS else ...
    return ...


def _is_literal(text: str) -> bool:
    return _evaluate(text) is not ...


def _is_allowed(program: str) -> bool:
    """Checks that it defines `f` and imports only `MODULES`, which excludes clocks and randomness.

    This is no security check. The sandbox confines the program.
    """
    try:
        nodes = [*ast.walk(parse_module(program))] if len(program) <= MAX_CHARS else []
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    imported = {name.name for n in nodes if isinstance(n, ast.Import) for name in n.names}
    imported |= {str(n.module) for n in nodes if isinstance(n, ast.ImportFrom)}
    defines_f = any(isinstance(n, ast.FunctionDef) and n.name == "f" for n in nodes)
    return defines_f and imported <= MODULES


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
