"""Agent0: R-Zero with a solver that runs Python, and less trust in labels that few agree on."""

from __future__ import annotations

from dataclasses import replace
from statistics import fmean

from evograft.agents.harness import tool_file
from evograft.methods.base import Method
from evograft.methods.seeds import seed
from evograft.methods.weights.r_zero import MajorityVote, RZero, RZeroSettings, RZeroState
from evograft.training.updates import TrainExample

TOOL = "python"
FOR_A_CALL, MOST_CALLS = 0.05, 4


def trust(agreement: float) -> float:
    return min(max((agreement - 0.3) / 0.5, 0.0), 1.0)


class Agent0(RZero):
    async def begin(self) -> None:
        await super().begin()
        tool = {tool_file(TOOL): seed("interpreter.py")}
        if not tool.items() <= self.head.artifact.items():
            self.advance(tool, "Give the solver Python")
            await self.gate()  # so that what the tool gives is not put down to training

    def worth(self, poll: MajorityVote) -> float:
        calls = fmean([sum(a.tool == TOOL for a in each.actions) for each in poll.samples] or [0])
        return super().worth(poll) + FOR_A_CALL * min(calls, MOST_CALLS)

    def lesson(self, poll: MajorityVote) -> list[TrainExample]:
        weight = trust(poll.agreement)
        scale, room = 0.5 + 0.5 * weight, 0.1 * (1 - weight)
        return [
            replace(each, advantage=scale * each.advantage, ceiling=each.ceiling + room)
            for each in super().lesson(poll)
        ]


METHOD = Method(
    kind="learner",
    evolves="the adapter of a solver that runs Python, against a writer of tasks",
    feedback="agreement among the solver's samples, and its use of the tool",
    pick_when="you would pick r-zero, and the questions are of a kind that code can settle",
    departures=(
        "The writer is paid for the solver's real calls, not for marks in its own text.",
        "Python is a tool, called like any other, and keeps no state between calls.",
        "It has the departures of r-zero too.",
    ),
    settings=RZeroSettings,
    trains="always",
    needs_tasks=False,
    needs_gold=False,
    on_agents=Agent0.assembler(RZeroState),
)
