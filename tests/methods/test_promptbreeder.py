from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

from evograft import SingleSlot
from evograft.methods.prompts import promptbreeder
from evograft.methods.prompts.promptbreeder import OPERATORS
from tests import toy
from tests.methods.study import decided, go

SMALL = {"population": 6, "sample": 2, "generations": 40}


def fresh():
    numbers = count()
    return lambda prompt: (
        f"<new>{'Mutate' if 'one sentence' in prompt else 'Try'} {next(numbers)}</new>"
    )


@pytest.fixture
def populations(monkeypatch):
    """The units after each tournament."""
    seen, turn = [], promptbreeder.PromptBreeder.turn

    async def watched(self):
        await turn(self)
        if self.state.tournaments:
            seen.append([*self.state.units])

    monkeypatch.setattr(promptbreeder.PromptBreeder, "turn", watched)
    return seen


def test_all_nine_operators_are_drawn_and_the_population_keeps_its_size(populations):
    result, _, _ = go("promptbreeder", fresh(), 1_000, settings=SMALL, n_workers=1)
    authors = Counter(each.author for each in decided(result, "proposed"))
    assert authors.pop("seed") == 5
    assert (len(authors), authors.total(), result.stop_reason) == (9, 120, "finished")
    assert {len(units) for units in populations} == {6}


@pytest.mark.parametrize("number", range(1, 9))
def test_only_operators_six_and_seven_change_the_mutation_prompt(number, monkeypatch, populations):
    monkeypatch.setattr(promptbreeder, "OPERATORS", [OPERATORS[number - 1]])
    _, prompts, _ = go("promptbreeder", fresh(), settings=SMALL | {"generations": 1}, n_workers=1)
    child = max(populations[-1], key=lambda unit: unit.number).genes
    assert child.mutation.startswith("Mutate") == (number in (6, 7))
    assert prompts[-1].startswith(child.mutation) == (number in (2, 6, 7))
    assert child.prompts["prompt"].startswith("Try")


def test_a_worse_child_still_replaces_the_loser(monkeypatch, populations):
    monkeypatch.setattr(promptbreeder, "OPERATORS", OPERATORS[:1])
    replies = iter(["Handle red.", "Worse."])
    start, settings = "Handle red. Handle green.", {"population": 2, "generations": 1, "sample": 60}
    result, _, _ = go(
        "promptbreeder", lambda _: next(replies), strategy=SingleSlot(start), settings=settings
    )
    assert [unit.genes.prompts["prompt"] for unit in populations[-1]] == [start, "Worse."]
    assert [unit.fitness for unit in populations[-1]] == pytest.approx([2 / 3, 0])
    assert result.rendered == start


def test_crossover_takes_another_prompt_and_shuffles_right_workings(monkeypatch, populations):
    monkeypatch.setattr(promptbreeder, "OPERATORS", OPERATORS[8:])
    _, prompts, runs = go("promptbreeder", fresh(), run=lambda *_: "yes", settings=SMALL)
    assert len(prompts) == 5
    assert len({text for text, _ in runs if text.count("<example>") == 2}) > 30
    assert len({unit.genes.prompts for unit in populations[-1]}) < 6


def test_a_task_with_an_image_is_no_worked_example(monkeypatch):
    monkeypatch.setattr(promptbreeder, "OPERATORS", OPERATORS[8:])
    tasks = [replace(task, images=[b"GIF89a%d" % n]) for n, task in enumerate(toy.tasks(30))]
    settings = SMALL | {"generations": 3}
    _, _, runs = go("promptbreeder", fresh(), run=lambda *_: "yes", settings=settings, tasks=tasks)
    assert len(runs) > 20
    assert not any("<example>" in text for text, _ in runs)


@pytest.mark.thorough
def test_the_sizes_fit_the_budget(populations):
    go("promptbreeder", fresh(), 600, tasks=toy.tasks(200))
    assert len(populations[-1]) == 6
