"""AgentEvolver: make up tasks, practise them with and without experience, and credit each step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any, TypeVar

from evograft.agents.tools.experience import without_experience
from evograft.agents.tools.harness import EXPERIENCE, RETRIEVAL, Retrieval
from evograft.core.artifact import Artifact, Diff
from evograft.core.errors import InputError, Rejected
from evograft.core.protocols import Operator
from evograft.core.records import dumps
from evograft.core.settings import a_model, real, whole
from evograft.core.steps import Step
from evograft.core.text import counted
from evograft.engine.finale import Epilogue
from evograft.methods.parts import Method, Problem
from evograft.methods.weights.agentevolver import reviews
from evograft.methods.weights.agentevolver.practice import PRACTISE, Practise
from evograft.methods.weights.agentevolver.profile import read_profile
from evograft.methods.weights.agentevolver.questioning import (
    QUESTIONER,
    Invented,
    Questioning,
    as_rows,
    is_new,
)
from evograft.methods.weights.grpo import PolicyCourse, PolicySettings, Reinforcing
from evograft.methods.weights.pupil import ATTEMPT, POLICY, Attempt
from evograft.search.turns import Work, together
from evograft.training.advantages import step_advantages
from evograft.training.updates import Example

T = TypeVar("T")
Case = int | Invented  # one of the run's tasks, or one that was made up
TASKS = "tasks.jsonl"
WAVE = 4  # explorations at once. Later ones are told what these came to.
QUESTIONING_SHARE = 1 / 3  # of the budget
VALIDATION_SHARE, MOST_VALIDATION = 0.2, 32
RECALLED, MOST_LESSONS, NEGATIVE_CAP = 3, 1_000, 3.0


@dataclass(frozen=True)
class Settings(PolicySettings):
    temperature: float = real(0.9, low=0.01, high=2)
    epochs: int = whole(2, high=100)
    clip_high: float = real(0.28, high=10)

    questioning: bool = True
    questioner: Any = a_model()  # noqa: RUF009 (it makes a field)
    judge: Any = a_model()  # noqa: RUF009
    profile: str = ""
    explorations: int = whole(16, high=1_000)
    per_exploration: int = whole(4, high=20)
    originals: bool = True
    ratio: float | None = real(None, high=1_000)

    navigating: bool = True
    navigator: Any = a_model()  # noqa: RUF009
    pool_tasks: int = whole(8, low=0)
    pool_every: int | None = whole(None)
    embedder: str = "auto"
    guided: float = real(0.5)
    keep_experience: float = real(0.0)
    boosted_clip: float = real(0.6, high=10)

    attributing: bool = True
    attributor: Any = a_model()  # noqa: RUF009
    alpha: float = real(0.1, high=10)
    attribute_for: int = whole(100)


@dataclass
class _State(PolicyCourse):
    invented: list[Invented] = field(default_factory=list)
    held_back: int = 0  # the first so many are for validation
    lessons: list[str] = field(default_factory=list)


class AgentEvolver(Reinforcing[_State]):
    def __init__(self, problem: Problem, state: _State) -> None:
        super().__init__(problem, state)
        settings, self._profile = self.settings, read_profile(self.settings.profile)
        self._given = bool(problem.tasks) and settings.originals
        if not (problem.agent and problem.agent.has_tools):
            raise InputError(
                "agentevolver learns in an environment. Give it one: --env, or "
                "agent=ToolAgent(model, environment)."
            )
        if not (settings.questioning or self._given):
            raise InputError("With questioning off, agentevolver needs tasks of yours to train on.")
        if not (settings.navigating or self.pupil.can_train):
            raise InputError("This model's weights cannot change, so navigating must stay on.")
        roles = QUESTIONER, reviews.JUDGE, reviews.NAVIGATOR, reviews.ATTRIBUTOR
        self._models = {role: self.model_for(role) for role in roles}

    def models(self) -> dict[str, Any]:
        return super().models() | self._models

    def operators(self) -> dict[str, Operator]:
        assert self.problem.agent
        return super().operators() | {
            PRACTISE: Practise(self.problem.agent, self.problem.strategy, self._models)
        }

    @property
    def appetite(self) -> int:
        return 2 * super().appetite  # with the questions about them

    @property
    def gated(self) -> bool:
        return True

    async def begin(self) -> None:
        state, settings = self.state, self.settings
        if self._given:
            self.set_aside(settings.validation)
        if settings.questioning:
            await self._question()
        if not self._cases:
            return self.end("stalled")
        await self.settle_in()
        state.lessons = self.start.artifact.get(EXPERIENCE, "").splitlines()
        if settings.navigating and self.pupil.can_train:
            cases = self.random.sample(self._cases, min(settings.pool_tasks, len(self._cases)))
            await self._gather_lessons(cases, await together(self._group(c, 0) for c in cases))
        return None

    async def learn(self) -> None:
        state, settings, every = self.state, self.settings, self._cases
        cases = [every[n] for n in state.deck.deal(settings.batch, range(len(every)), self.random)]
        if not self.pupil.can_train:
            state.lessons = self.head.artifact.get(EXPERIENCE, "").splitlines()
        guided = round(settings.group * settings.guided) * settings.navigating
        groups = await together(self._group(case, guided) for case in cases)
        if not self.pupil.can_train:
            if not (added := await self._gather_lessons(cases, groups)):
                raise Rejected("no_change", "there was no new lesson")
            return self.advance(self._pool, f"Add {counted(added, 'lesson')}")
        examples = await together(map(self._credited, cases, groups))
        period = settings.navigating and settings.pool_every
        if period and not self.standing.turns % period:
            await self._gather_lessons(cases, groups)
        return await self.reinforce(_joined(examples), _joined(groups), cap=NEGATIVE_CAP)

    # Self-questioning

    async def _question(self) -> None:
        state, settings, budget = self.state, self.settings, self.left
        origins = cycle(self.random.sample(self.training, len(self.training)) or [None])
        for done in range(0, settings.explorations, WAVE):
            if budget and self.left is not None and self.left < (1 - QUESTIONING_SHARE) * budget:
                break
            wave = islice(origins, min(WAVE, settings.explorations - done))
            state.invented += await Questioning(self, self._profile).invent(wave, state.invented)
        self.random.shuffle(state.invented)
        state.practised = [each.query for each in state.invented]
        self.remark(f"Made up {counted(len(state.invented), 'task')} that could be done.")
        if not self._given:
            usual = min(MOST_VALIDATION, max(1, round(VALIDATION_SHARE * len(state.invented))))
            state.held_back = min(settings.validation or usual, len(state.invented))

    @property
    def _cases(self) -> list[Case]:
        state, ratio = self.state, self.settings.ratio
        if not self._given:
            return [*(state.invented[state.held_back :] or state.invented)]
        most = None if ratio is None else int(ratio * len(self.training))
        return [*self.training, *state.invented[:most]]

    async def examine(self, artifact: Artifact) -> dict[int, float]:
        if self._given:
            return await self.validate(artifact)
        cases = self.state.invented[: self.state.held_back]
        found = await together(self._scored(case, [artifact], None) for case in cases)
        return {number: each[0].reward for number, each in enumerate(found) if each}

    async def _scored(
        self, case: Case, artifacts: Iterable[Artifact], temperature: float | None
    ) -> list[Attempt]:
        if isinstance(case, int):
            inputs: dict[str, Any] = {"temperature": temperature, "scored": True}
            return await self.gather([Step(ATTEMPT, a, (case,), inputs=inputs) for a in artifacts])
        inputs = {"temperature": temperature, "role": POLICY, "prompt": case.query}
        tasks = () if case.origin is None else (case.origin,)
        group = await self.gather([Step(PRACTISE, a, tasks, inputs=inputs) for a in artifacts])
        rewards = await _once_each(
            group, reviews.told, lambda each: self.trying(reviews.judged(self, case, each))
        )
        pairs = zip(group, rewards, strict=True)
        return [replace(each, reward=reward) for each, reward in pairs if reward is not None]

    # Self-navigating

    @property
    def _pool(self) -> dict[str, str | None]:
        rule = dumps(Retrieval(RECALLED, None, self.settings.embedder))
        lessons = "".join(f"{lesson}\n" for lesson in self.state.lessons)
        return {EXPERIENCE: lessons, RETRIEVAL: f"{rule}\n"} if lessons else {}

    async def _group(self, case: Case, guided: int) -> list[Attempt]:
        head, size = self.head.artifact, self.settings.group
        alone, helped = head.apply(Diff({EXPERIENCE: None})), head.apply(Diff(self._pool))
        artifacts = self.random.sample([helped, alone], size, counts=[guided, size - guided])
        return await self._scored(case, artifacts, self.settings.temperature)

    async def _gather_lessons(self, cases: Sequence[Case], groups: Sequence[list[Attempt]]) -> int:
        pool, held = self.state.lessons, len(self.state.lessons)
        asked = (
            self.trying(reviews.lessons_from(self, self._request(case), group))
            for case, group in zip(cases, groups, strict=True)
            if group
        )
        for lesson in _joined(filter(None, await together(asked))):
            if len(pool) < MOST_LESSONS and is_new(lesson, pool):
                pool.append(lesson)
        return len(pool) - held

    def _stripped(self, example: Example) -> Example:
        """It is then further from the policy that is trained, so it may be lifted further."""
        first, *rest = example.chat
        chat = ({**first, "content": without_experience(first["content"])}, *rest)
        boosted = replace(example, chat=chat, ceiling=self.settings.boosted_clip)
        return example if chat == example.chat else boosted

    # Self-attributing

    async def _credited(self, case: Case, group: list[Attempt]) -> list[Example]:
        settings, group = self.settings, [each for each in group if each.examples]
        examples = self.weighed(group)
        if settings.attributing and group and self.state.updates < settings.attribute_for:
            labels = await _once_each(
                group,
                lambda each: dumps([[example.reply for example in each.examples], each.reward]),
                lambda each: reviews.labelled(self, self._request(case), each),
            )
            found = step_advantages([each.reward for each in group], labels, settings.alpha)
            pairs = zip(examples, _joined(found), strict=True)
            examples = [replace(example, advantage=advantage) for example, advantage in pairs]
        self.remember_best([replace(a, examples=[*map(self._stripped, a.examples)]) for a in group])
        examples = [replace(each, ceiling=settings.clip_high) for each in examples]
        keeps = self.random.random() < settings.keep_experience
        return examples if keeps else [*map(self._stripped, examples)]

    def _request(self, case: Case) -> str:
        return self.problem.tasks[case].prompt if isinstance(case, int) else case.query

    def epilogue(self) -> Epilogue:
        found, invented = super().epilogue(), self.state.invented
        rows, lessons = as_rows(invented, self.problem.tasks), self._pool.get(EXPERIENCE)
        files = {name: text for name, text in ((TASKS, rows), (EXPERIENCE, lessons)) if text}
        notes = [*found.notes]
        if not self.pupil.can_train:
            notes.append("This model's weights cannot change, so only its experience has evolved.")
        if self.settings.questioning and self.standing.begun and not invented:
            notes.append("No task could be made up. Give a stronger questioner, or a profile.")
        return replace(found, notes=notes, files={**found.files, **files})


async def _once_each(
    attempts: Sequence[Attempt], key: Callable[[Attempt], str], ask: Callable[[Attempt], Work[T]]
) -> list[T]:
    """Attempts that are the same cost one question, and cannot get unlike answers."""
    distinct = {key(each): each for each in attempts}
    answers = dict(zip(distinct, await together(map(ask, distinct.values())), strict=True))
    return [answers[key(each)] for each in attempts]


def _joined(lists: Iterable[Iterable[T]]) -> list[T]:
    return [item for each in lists for item in each]


METHOD = Method(
    kind="learner",
    evolves="an agent's adapter or, on a hosted model, its pool of experience",
    feedback="a judge's score on tasks that it made up, and a label for each step",
    pick_when="you have an environment and few or no tasks, and a strong model to act as teacher",
    departures=(
        "It trains an adapter, with two steps on each batch so that the clipping takes effect.",
        "The judge's bands are kept in code, and attempts that are the same are judged once.",
        "Of the options for step rewards, only alpha is offered. There is no decay.",
        "The pool is refreshed between updates, not in the background.",
        "Environments are Python classes in this process, not an HTTP service.",
    ),
    settings=Settings,
    trains="if it can",
    needs_tasks=False,
    on_agents=AgentEvolver.assembler(_State),
)
