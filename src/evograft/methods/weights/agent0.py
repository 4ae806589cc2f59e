"""Agent0: R-Zero with a solver that runs Python, and less weight on labels that few agree on."""

from __future__ import annotations

from dataclasses import replace
from statistics import fmean

from evograft.agents.harness import tool_file
from evograft.methods import Method, TrainExample
from evograft.methods.seeds import seed
from evograft.methods.weights.r_zero import RZero, RZeroSettings, RZeroState
from evograft.methods.weights.ttrl import MajorityVote

TOOL = "python"
REWARD_PER_CALL, MAX_REWARDED_CALLS = 0.05, 4


class Agent0(RZero):
    async def begin(self) -> None:
        await super().begin()
        tool = {tool_file(TOOL): seed("interpreter.py")}
        if not tool.items() <= self.head.artifact.items():
            self.move_head(tool, "Give the solver Python")
            await self.run_gate()  # so that the tool's gain is not credited to training

    def challenger_reward(self, vote: MajorityVote) -> float:
        calls = fmean([sum(a.tool == TOOL for a in each.actions) for each in vote.samples] or [0])
        return super().challenger_reward(vote) + REWARD_PER_CALL * min(calls, MAX_REWARDED_CALLS)

    def solver_examples(self, vote: MajorityVote) -> list[TrainExample]:
        """Scales the advantages down and widens the clip, as agreement falls from 0.8 to 0.3."""
        trust = min(max((vote.agreement - 0.3) / 0.5, 0.0), 1.0)
        scale, extra_clip = 0.5 + 0.5 * trust, 0.1 * (1 - trust)
        return [
            replace(each, advantage=scale * each.advantage, ceiling=each.ceiling + extra_clip)
            for each in super().solver_examples(vote)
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
