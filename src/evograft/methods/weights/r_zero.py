"""R-Zero: a challenger learns to ask what the solver is unsure of, and the solver to agree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import combinations
from statistics import fmean

from evograft.core.errors import Rejected, missing_extra
from evograft.core.parsing import read_tag
from evograft.core.task import Task
from evograft.core.text import format_count, tag_block
from evograft.methods import (
    Learner,
    Method,
    PolicyGradientSettings,
    PolicyGradientState,
    PolicySample,
    TrainExample,
    assign_advantages,
    policy_gradient_update,
    real,
    together,
    whole,
)
from evograft.methods.weights.learner import get_best_examples
from evograft.methods.weights.ttrl import MajorityVote, reward_majority
from evograft.training.updates import user_message

CHALLENGE = (
    "Set one new, hard question that has a single short answer. "
    "Reply like this: <question>the question</question>"
)
MARK_ANSWER = r"Reply like this when you are done: any working, then the answer alone in \boxed{}."
MALFORMED_REWARD = -1.0
CLUSTER_DISTANCE = 0.5
SHOWN_TASKS, SHOWN_CHARS = 3, 1_000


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
    challenger: str | None = None  # its adapter. The head's is the solver's.

    def other_adapters(self) -> list[str | None]:
        return [self.reference, self.challenger]


class RZero(Learner[RZeroState]):
    gate = "select"

    def check_problem(self) -> None:
        self.refuse_tools()
        if not (find_spec("sacrebleu") and find_spec("scipy")):
            raise missing_extra(self.problem.method, "train")

    @property
    def rollouts_per_update(self) -> int:
        return int(self.settings.batch * (1 + self.settings.votes))

    async def learn(self) -> None:
        settings = self.settings
        cycle = settings.challenger_updates + settings.solver_updates
        if (self.turns - 1) % cycle < settings.challenger_updates:
            await self._train_challenger()
        else:
            await self._train_solver()

    def challenger_reward(self, vote: MajorityVote) -> float:
        return min(vote.agreement, 1 - vote.agreement)

    def solver_examples(self, vote: MajorityVote) -> list[TrainExample]:
        return assign_advantages(vote.samples, self.settings.clip)

    async def _train_challenger(self) -> None:
        settings, state = self.settings, self.state
        replies, questions = await self._sample_questions()
        votes = await together(self._vote(each, settings.votes) for each in questions)
        texts = [each or reply.output for each, reply in zip(questions, replies, strict=True)]
        penalties = repetition_penalties(texts)
        rewards = [
            (self.challenger_reward(vote) if question else MALFORMED_REWARD) - penalty
            for question, vote, penalty in zip(questions, votes, penalties, strict=True)
        ]
        group = [replace(reply, reward=r) for reply, r in zip(replies, rewards, strict=True)]
        examples = assign_advantages(group, settings.clip)
        if not any(each.advantage for each in examples):
            raise Rejected("no_signal", "no question of the challenger's beat another")
        state.challenger, _ = await self.train_adapter(
            state.challenger, "policy", examples, **settings.loss_options()
        )
        self.remark(f"The challenger learned, at a mean reward of {fmean(rewards):.3f}.")

    async def _train_solver(self) -> None:
        settings, (_, questions) = self.settings, await self._sample_questions()
        distinct = dict.fromkeys(filter(None, questions))
        votes = await together(self._vote(each, settings.group) for each in distinct)
        low, high = settings.least_agreement, settings.most_agreement
        decided = (vote for vote in votes if vote.samples and not vote.is_tied)
        if not (kept := [vote for vote in decided if low <= vote.agreement <= high]):
            count = format_count(len(distinct), "question")
            raise Rejected("no_signal", f"none of {count} was in reach")
        for vote in kept:
            self.add_to_replay(get_best_examples(vote.samples))
        examples = [example for vote in kept for example in self.solver_examples(vote)]
        await policy_gradient_update(self, examples, [s for vote in kept for s in vote.samples])

    async def _sample_questions(self) -> tuple[list[PolicySample], list[str]]:
        """Returns the challenger's replies, and the question in each, or "" if it has none."""
        settings, state = self.settings, self.state
        shown = self.sample(SHOWN_TASKS)
        blocks = (tag_block("like", self.problem.tasks[n].prompt, SHOWN_CHARS) for n in shown)
        chat = user_message("\n\n".join(filter(None, [self.problem.goal, *blocks, CHALLENGE])))
        replies = await self.sample_replies(chat, settings.batch, state.challenger)
        questions = [(read_tag(each.output, "question") or "").strip() for each in replies]
        state.practised += filter(None, questions)
        return replies, questions

    async def _vote(self, question: str, count: int) -> MajorityVote:
        """Asks for a marked answer, since different phrasings of one answer would disagree."""
        samples = await self.sample_answers(f"{question}\n\n{MARK_ANSWER}", count * bool(question))
        return reward_majority(samples, Task(question))


def repetition_penalties(questions: Sequence[str]) -> list[float]:
    """Returns the share of all questions in each one's cluster, by the distance 1 - BLEU."""
    from sacrebleu import BLEU
    from scipy.cluster.hierarchy import fcluster, linkage

    if len(questions) < 2:
        return [1.0] * len(questions)
    bleu = BLEU(effective_order=True).sentence_score
    pairs = combinations(questions, 2)
    distances = [max(0, 1 - (bleu(a, [b]).score + bleu(b, [a]).score) / 200) for a, b in pairs]
    clusters = fcluster(linkage(distances, "average"), CLUSTER_DISTANCE, "distance").tolist()
    sizes = Counter(clusters)
    return [sizes[each] / len(questions) for each in clusters]


METHOD = Method(
    kind="learner",
    evolves="the adapters of a challenger and of a solver, which is the result",
    feedback="how far the solver's samples agree, on questions that the challenger makes up",
    pick_when="you have no training data, and a model of a few billion parameters",
    departures=(
        "The challenger is shown your goal and three of your inputs, so it is not tied to maths.",
        "Each side trains for a few updates in turn, on fresh questions.",
        "The solver trains on the samples that made its label, and does not sample again.",
        "A question whose vote is tied is left out, since its label would be arbitrary.",
    ),
    settings=RZeroSettings,
    trains="always",
    needs_tasks=False,
    needs_gold=False,
    on_tasks=RZero.assembler(RZeroState),
)
