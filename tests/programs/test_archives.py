"""The search and its archives, with no model, sandbox or clock."""

from collections import Counter
from dataclasses import replace
from itertools import count
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evograft import Artifact, Diff
from evograft.core.evaluation import Evaluation
from evograft.core.steps import (
    DECIDE,
    EVALUATE,
    RunLimits,
    RunProgress,
    SearchDone,
    Step,
    StepOutcome,
)
from evograft.engine.final_eval import SEALED
from evograft.engine.program_eval import Reevaluation
from evograft.methods.programs import asi_evolve, fm_agent, loongflow, mlevolve
from evograft.methods.programs.default import EliteArchive
from evograft.methods.programs.era import EraArchive
from evograft.methods.programs.openevolve import (
    IslandArchive,
    OpenEvolveSettings,
    code_distance,
    count_bins,
)
from evograft.search.archive import Population, PopulationMember
from evograft.search.population import PopulationConfig, PopulationSearch


def scored(score, **metrics):
    return Evaluation({"score": score, **metrics}, {"score": "max"}, 1)


class Pond:
    def __init__(self, archive):
        self.archive, self.population, self.random = archive, Population({}), Random(0)

    def add(self, score, home=0, text=None, parent=None, **metrics):
        number = len(self.population.members)
        artifact = Artifact({"p": text or f"x = {number}"})
        member = PopulationMember(
            number, artifact, parent, home=home, evaluation=scored(score, **metrics)
        )
        self.population.members[number] = member
        self.archive.admit(self.population, member, self.random)
        return number

    def parents(self, draws=2000):
        return Counter(
            self.archive.choose(self.population, self.random).parent for _ in range(draws)
        )


def islands(**layout):
    return Pond(
        IslandArchive(
            OpenEvolveSettings(**{"num_islands": 1, "feature_dimensions": ["f"]} | layout)
        )
    )


def test_a_weak_child_in_an_empty_cell_outlives_fitter_ones_without_a_cell():
    pond = islands(population_size=4)
    low, high = pond.add(0.1, f=0), pond.add(9, f=1)
    weak = pond.add(0.01, f=0.2)
    crowded = [pond.add(score, f=1) for score in (5, 6, 7)]
    assert set(pond.archive.held()) == {low, high, weak, crowded[-1]}


def test_migrants_reach_only_the_neighbours_and_only_once():
    pond = islands(num_islands=5, migration_interval=2)
    pond.add(0, f=0)
    star = pond.add(9, f=0)
    for turn in range(40):
        pond.add(0, home=turn % 5, f=0)
    homes = [n for n, island in enumerate(pond.archive.state.islands) if star in island.members]
    assert homes == [0, 1, 4]


def test_parents_are_drawn_by_score_and_uniformly_when_all_score_zero():
    for scores, shares in (([0, 0, 0, 0], [0.25] * 4), ([1, 3], [0.25, 0.75])):
        pond = islands(exploration_ratio=0, exploitation_ratio=0)
        numbers = [pond.add(score, f=0) for score in scores]
        drawn = pond.parents()
        assert [drawn[n] / 2000 for n in numbers] == pytest.approx(shares, abs=0.04)


def test_exploitation_draws_from_the_archive_of_the_fittest():
    pond = islands(archive_size=2, exploration_ratio=0, exploitation_ratio=1)
    numbers = [pond.add(score, f=0) for score in (1, 4, 2, 3)]
    assert pond.parents().keys() == {numbers[1], numbers[3]}


def test_the_published_formulas():
    assert code_distance("ab\n", "abcd") == 0.1 * 1 + 10 * 1 + 0.5 * 3
    assert count_bins(["a", "b"], 5, 100) == {"a": 10, "b": 10}
    assert count_bins(["a", "b", "c"], 2, 27) == {"a": 3, "b": 3, "c": 3}


def test_the_default_favours_the_leader_until_it_stops_gaining():
    pond = Pond(EliteArchive())
    leader = pond.add(5, text="line(1)")
    twin = pond.add(4, text="line(2.5)", parent=leader)
    idea = pond.add(1, text="curve(1)", parent=leader)
    assert pond.parents(5)[leader] >= 4
    later = pond.parents(60)
    assert later[idea] > 15
    assert not later[twin]


def judged(evaluate, seed, iterations=8):
    """What is reported of a search in which `evaluate(program, dice)` is the evaluator."""
    search = PopulationSearch(
        Artifact({"p": "0"}), EliteArchive(), lambda _: None, PopulationConfig(), seed
    )
    finale, dice, numbers = Reevaluation(search, dict, 3, "process"), Random(seed), count(1)
    while isinstance(step := finale.ask(RunProgress(RunLimits(1, 2, iterations=iterations))), Step):
        if step.operator in (EVALUATE, SEALED):
            finale.tell(step, StepOutcome(evaluation=evaluate(int(step.artifact["p"]), dice)))
        else:
            finale.tell(step, StepOutcome(diff=Diff({"p": str(next(numbers))})))
    return finale.findings()


def near_a_gate(_, dice):
    first = dice.gauss(0.57, 0.05)
    return scored(first) if first < 0.5 else replace(scored(dice.gauss(0.9, 0.01)), stages=2)


@pytest.mark.parametrize(
    "evaluate",
    [
        lambda _, dice: scored(dice.gauss(0, 1)),
        lambda _, dice: scored(dice.randrange(2)),
        near_a_gate,
    ],
)
@pytest.mark.slow
def test_pure_noise_is_seldom_called_an_improvement(evaluate):
    verdicts = Counter(judged(evaluate, seed)["verdict"] for seed in range(150))
    assert verdicts["improved"] <= 7  # 2.5% are expected


def test_the_front_comes_back_when_the_program_that_displaced_it_fails_a_recheck():
    seen = Counter()

    def evaluate(number, _):
        seen[number] += 1
        a, b = (9, 9) if number == 3 else (number, -number)
        found = Evaluation({"a": a, "b": b}, {"a": "max", "b": "max"}, 1)
        return Evaluation(failure="failed") if number == 3 and seen[3] > 1 else found

    assert [each.number for each in judged(evaluate, 0, 3)["pareto_front"]] == [2, 1, 0]


def drive(archive, seed, restoring):
    """Steps end in a random order, and with noise, crashes, duplicates and lost calls."""

    def new():
        return PopulationSearch(
            Artifact({"p": "0\n0"}), archive(), lambda _: None, PopulationConfig(), seed
        )

    dice, search, running, told = Random(seed), new(), [], []
    progress = RunProgress(RunLimits(3, 5, iterations=25))
    while not isinstance(answer := search.ask(progress), SearchDone):
        if isinstance(answer, Step):
            running.append(answer)
            assert sum(step.operator == EVALUATE for step in running) <= 2
            assert sum(step.operator != EVALUATE for step in running) <= 3
            continue
        step = running.pop(dice.randrange(len(running)))
        values = [*map(int, step.artifact["p"].split())]
        if step.operator == EVALUATE:
            found = scored(sum(values) + dice.random())
            outcome = StepOutcome(
                evaluation=Evaluation(failure="failed") if dice.random() < 0.1 else found
            )
        else:
            values[dice.randrange(2)] += dice.randint(-3, 3)
            outcome = StepOutcome(diff=Diff({"p": "\n".join(map(str, values))}))
            if step.operator != DECIDE and dice.random() < 0.2:
                outcome = StepOutcome(rejection=dice.choice(["lost", "failed", "malformed"]))
        told += search.tell(step, outcome)
        if restoring:
            state, search = search.state(), new()
            search.restore(state)
    assert not running
    return told, search


@pytest.mark.thorough
@pytest.mark.parametrize(
    "archive",
    [
        EliteArchive,
        EraArchive,
        lambda: IslandArchive(
            OpenEvolveSettings(population_size=6, num_islands=3, migration_interval=3)
        ),
        lambda: asi_evolve.AsiEvolveArchive(asi_evolve.AsiEvolveSettings(max_size=4, manager=True)),
        lambda: asi_evolve.AsiEvolveArchive(asi_evolve.AsiEvolveSettings("islands", max_size=4)),
        lambda: mlevolve.MlEvolveArchive(mlevolve.MlEvolveSettings(drafts=2, children=1), " ".join),
        lambda: loongflow.LoongFlowArchive(loongflow.LoongFlowSettings(rounds=2, refine_from=0.5)),
        lambda: fm_agent.FmAgentArchive(
            fm_agent.FmAgentSettings(1, island_size=2, migration_interval=3)
        ),
    ],
)
@settings(max_examples=4)
@given(st.integers(0, 10**6))
def test_any_order_of_events_ends_well_and_a_restored_search_is_the_same(archive, seed):
    told, search = drive(archive, seed, restoring=False)
    again, restored = drive(archive, seed, restoring=True)
    assert (told, search.state()) == (again, restored.state())
    numbers = {decision.edit for decision in told} - {None}
    assert numbers == set(range(1, len(numbers) + 1))
    promoted = [decision.artifact for decision in told if decision.kind == "promoted"]
    assert [Artifact({"p": "0\n0"}), *promoted][-1] == search.best()
