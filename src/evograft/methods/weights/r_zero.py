"""R-Zero: a challenger learns to ask what the solver is unsure of, and the solver to agree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

from evograft.core.errors import Rejected, missing_extra
from evograft.core.parsing import read_tag
from evograft.core.settings import real, whole
from evograft.core.text import format_count, tag_block
from evograft.methods.base import Method, TaskProblem
from evograft.methods.weights.grpo import (
    PolicyGradient,
    PolicyGradientSettings,
    PolicyGradientState,
)
from evograft.methods.weights.policy import PolicySample
from evograft.methods.weights.ttrl import by_majority
from evograft.search.routine import together
from evograft.training.updates import TrainExample, user_message

MALFORMED, ALIKE = -1.0, 0.5
SHOWN, SHOWN_CHARS = 3, 1_000
CHALLENGE = (
    "Set one new, hard question that has a single short answer. "
    "Reply like this: <question>the question</question>"
)


@dataclass(frozen=True)
class RZeroSettings(PolicyGradientSettings):
    batch: int = whole(8, low=2, high=512)
    group: int = whole(9, low=2, high=1_024)
    votes: int = whole(10, low=2, high=1_024)
    challenger_updates: int = whole(1, low=0)
    solver_updates: int = whole(3)
    least_agreement: float = real(0.3)
    most_agreement: float = real(0.8)


@dataclass
class RZeroState(PolicyGradientState):
    challenger: str | None = None


class MajorityVote(NamedTuple):
    """The solver's samples for one question, each rewarded for agreeing with the majority."""

    samples: list[PolicySample]
    agreement: float


def crowding(questions: Sequence[str]) -> list[float]:
    """For each, the share of them all that is in its cluster, by the distance 1 - BLEU."""
    from sacrebleu import BLEU
    from scipy.cluster.hierarchy import fcluster, linkage

    if len(questions) < 2:
        return [1.0] * len(questions)
    bleu = BLEU(effective_order=True).sentence_score
    pairs = combinations(questions, 2)
    distances = [max(0, 1 - (bleu(a, [b]).score + bleu(b, [a]).score) / 200) for a, b in pairs]
    clusters = fcluster(linkage(distances, "average"), ALIKE, "distance").tolist()
    sizes = Counter(clusters)
    return [sizes[each] / len(questions) for each in clusters]


class RZero(PolicyGradient[RZeroState]):
    gold = "chooses"

    def __init__(self, problem: TaskProblem, state: RZeroState) -> None:
        super().__init__(problem, state)
        self.refuse_tools()
        if not (find_spec("sacrebleu") and find_spec("scipy")):
            raise missing_extra(problem.method, "train")

    @property
    def appetite(self) -> int:
        return int(self.settings.batch * (1 + self.settings.votes))

    @property
    def in_use(self) -> list[str | None]:
        return [*super().in_use, self.state.challenger]

    async def learn(self) -> None:
        settings = self.settings
        cycle = settings.challenger_updates + settings.solver_updates
        if (self.standing.turns - 1) % cycle < settings.challenger_updates:
            await self._train_the_challenger()
        else:
            await self._train_the_solver()

    def worth(self, poll: MajorityVote) -> float:
        """To the challenger."""
        return min(poll.agreement, 1 - poll.agreement)

    def lesson(self, poll: MajorityVote) -> list[TrainExample]:
        """For the solver."""
        return self.weighed(poll.samples)

    async def _train_the_challenger(self) -> None:
        replies, questions = await self._challenges()
        polls = await together(self._poll(each, self.settings.votes) for each in questions)
        crowds = crowding([asked or r.output for asked, r in zip(questions, replies, strict=True)])
        rewarded = [
            replace(reply, reward=(self.worth(poll) if asked else MALFORMED) - crowd)
            for reply, asked, poll, crowd in zip(replies, questions, polls, crowds, strict=True)
        ]
        examples = self.weighed(rewarded)
        if not any(each.advantage for each in examples):
            raise Rejected("no_signal", "no question of the challenger's beat another")
        made = await self.fit(self.state.challenger, self.gradient(), examples)
        self.state.challenger, reward = made["name"], fmean(each.reward for each in rewarded)
        self.remark(f"The challenger learned, at a mean reward of {reward:.3f}.")

    async def _train_the_solver(self) -> None:
        settings, (_, questions) = self.settings, await self._challenges()
        asked = dict.fromkeys(filter(None, questions))
        polls = await together(self._poll(each, settings.group) for each in asked)
        low, high = settings.least_agreement, settings.most_agreement
        if not (kept := [poll for poll in polls if poll.samples and low <= poll.agreement <= high]):
            raise Rejected(
                "no_signal", f"none of {format_count(len(asked), 'question')} was in reach"
            )
        for poll in kept:
            self.remember_best(poll.samples)
        examples = [example for poll in kept for example in self.lesson(poll)]
        await self.reinforce(examples, [each for poll in kept for each in poll.samples])

    async def _challenges(self) -> tuple[list[PolicySample], list[str]]:
        """The replies, and the question in each, which is empty if it is malformed."""
        shown = self.random.sample(self.training, min(SHOWN, len(self.training)))
        like = (tag_block("like", self.problem.tasks[n].prompt, SHOWN_CHARS) for n in shown)
        chat = user_message("\n\n".join(filter(None, [self.problem.goal, *like, CHALLENGE])))
        replies = await self.replies(chat, self.settings.batch, self.state.challenger)
        questions = [(read_tag(each.output, "question") or "").strip() for each in replies]
        self.state.practised += [each for each in questions if each]
        return replies, questions

    async def _poll(self, question: str, count: int) -> MajorityVote:
        samples = await self.attempts(question, count * bool(question), self.settings.temperature)
        return MajorityVote(*by_majority(samples))


METHOD = Method(
    kind="learner",
    evolves="the adapters of a challenger and of a solver, which is the result",
    feedback="how far the solver's samples agree, on questions that the challenger makes up",
    pick_when="you have no training data, and a model of a few billion parameters",
    departures=(
        "The challenger is shown your goal and three of your inputs, so it is not tied to maths.",
        "Each side trains for a few updates in turn, on fresh questions.",
        "The solver trains on the samples that made its label, and does not sample again.",
    ),
    settings=RZeroSettings,
    trains="always",
    needs_tasks=False,
    needs_gold=False,
    on_tasks=RZero.assembler(RZeroState),
)
