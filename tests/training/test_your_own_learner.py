"""Learners from outside the package: the manual's, and one with a setting of its own."""

import subprocess
import sys
from dataclasses import dataclass, replace

import pytest

from evograft import InputError, LLMAgent, evolve, scorer, scripted
from evograft.demos import tiny_sums
from evograft.methods import (
    Learner,
    LearnerSettings,
    Method,
    SftSettings,
    TrainState,
    sft_update,
    together,
    whole,
)
from tests import toy
from tests.docs.pages import read_python
from tests.training.classroom import demo, orders

(RLOO,) = read_python("docs/extending/learners.md")


def define(source):
    names = {"__name__": __name__}
    exec(source, names)
    return names


@dataclass(frozen=True)
class Settings(SftSettings):
    samples: int = whole(4, high=64)


class RejectionSampling(Learner):
    @property
    def rollouts_per_update(self):
        return self.settings.batch * self.settings.samples

    async def learn(self):
        groups = [self.sample_answers(task, self.settings.samples) for task in self.next_batch()]
        correct = [each for group in await together(groups) for each in group if each.reward == 1]
        await sft_update(self, [example for each in correct for example in each.examples])


@pytest.mark.slow
def test_a_learner_with_a_setting_of_its_own_trains_through_an_interruption():
    given = demo("grpo", updates=3, batch=32, samples=2)
    method = Method(trains="always", settings=Settings, on_tasks=RejectionSampling.assembler())
    given |= {"method": method, "run_dir": "run"}
    with pytest.raises(KeyboardInterrupt):
        evolve(**given, on_event=toy.interrupt_after(60))
    assert evolve(**given).verdict == "improved"
    assert [update.loss for update, _ in orders("run")] == ["supervised"] * 3
    assert not any("guessing" in each.reply for _, batch in orders("run") for each in batch)


def test_a_learner_that_is_put_together_wrongly_is_refused_before_a_call():
    names, model = define(RLOO), scripted("2")
    method = replace(names["METHOD"], trains="if it can")
    for changes, said in [
        ({"trains": "never"}, 'trains="always"'),
        ({"settings": TrainState}, "extend LearnerSettings"),
        ({"on_tasks": names["Rloo"].assembler(TrainState)}, "extend PolicyGradientState"),
    ]:
        with pytest.raises(InputError, match=said):
            evolve(
                tiny_sums.tasks(),
                scorer("number"),
                agent=LLMAgent(model),
                method=replace(method, **changes),
            )
    assert not model.requests


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("grpo_update(self, [])", "extend PolicyGradientSettings"),
        ("self.update('sft', [None], '')", "no loss 'sft'"),
    ],
)
def test_an_update_that_cannot_be_made_says_why(call, said):
    source = RLOO.partition("class Rloo")[0]
    source += "class Mine(Learner):\n    gate, rollouts_per_update = 'off', 0\n"
    source += f"    async def learn(self): await {call}"
    names = define(source)
    parts = {"settings": LearnerSettings, "on_tasks": names["Mine"].assembler()}
    method = names["Method"](trains="if it can", **parts)
    with pytest.raises(InputError, match=said):
        evolve(tiny_sums.tasks(), scorer("number"), agent=LLMAgent(scripted("2")), method=method)


@pytest.mark.thorough
def test_defining_and_listing_learners_loads_no_torch():
    check = "from evograft.methods.registry import METHODS, get_method\n"
    check += "import sys; [*map(get_method, METHODS)]; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"{RLOO}\n{check}"], check=True)
