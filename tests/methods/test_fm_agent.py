from itertools import count
from statistics import fmean

import pytest

from evograft import Artifact, Diff, advise
from evograft.core.evaluation import Evaluation
from evograft.core.steps import EVALUATE, RunLimits, RunProgress, Step, StepOutcome
from evograft.methods.programs.fm_agent import FmAgentArchive, FmAgentSettings
from evograft.search.population import PopulationConfig, PopulationSearch
from tests.methods.lab import Lab, Talker, run

FAMILIES = [
    "for cell in grid: place(cell, {})",
    "while heat > {}: heat = anneal(heat)",
    "return solver.minimise(cost, tolerance={})",
    "tree = split(points)[{}]; walk(tree)",
]


@pytest.mark.thorough
def test_distinct_cold_start_prompts_precede_mutation():
    run("fm-agent", model := Talker(), 10, settings={"seeds": 2, "judge_weight": 0})
    assert ["Write a new solution" in prompt for prompt in model.for_code] == [1] * 8 + [0] * 2
    assert len(set(model.for_code[:8])) == 8


def test_planted_families_separate_into_islands():
    lab = Lab(FmAgentArchive(FmAgentSettings()))
    family = [0, 0, 1, 2, 3, 1, 3, 0, 2, 2, 1, 3]
    for score, each in enumerate(family, 1):
        lab.answer(lab.next_child(), score, FAMILIES[each].format(score))
    lab.next_child()
    found = [[family[n - 1] for n in island if n] for island in lab.archive.state.islands]
    assert sorted(found) == [[each] * 3 for each in range(4)]


@pytest.mark.thorough
def test_collapsing_diversity_raises_exploration():
    def share_outside_the_elite(program):
        lab = Lab(FmAgentArchive(FmAgentSettings(islands=1, elites=1)))
        for score in range(1, 13):
            number = lab.answer(lab.next_child(), score, program(score))
            lab.population[number].notes["idea"] = program(score)
        return fmean(lab.next_child().parent != 12 for _ in range(200))

    assert share_outside_the_elite(lambda n: f"name{n}") < 0.15
    assert share_outside_the_elite(lambda n: f"{' '.join(FAMILIES)} {n}") > 0.5


def test_a_slow_evaluation_does_not_block_generation():
    search = PopulationSearch(
        Artifact({"p": "0"}), FmAgentArchive(FmAgentSettings()), bool, PopulationConfig(0), 0
    )
    progress, numbers = RunProgress(RunLimits(3, 4, iterations=50)), count(1)
    found = Evaluation({"score": 0}, {"score": "max"}, 1)
    search.tell(search.ask(progress), StepOutcome(evaluation=found, seconds=60))
    operators = []
    while isinstance(step := search.ask(progress), Step):
        operators.append(step.operator)
        if step.operator != EVALUATE:  # which never ends
            search.tell(step, StepOutcome(diff=Diff({"p": str(next(numbers))}), seconds=1))
    assert operators == ["seed", EVALUATE, "seed", "seed", "seed"]


def test_advice_reaches_every_later_prompt():
    talker = Talker()

    def model(prompt):
        if len(talker.prompts) == 2:
            advise("run", "Use primes.")
        return talker(prompt)

    run("fm-agent", model, 3, run_dir="run")
    heard = ["Use primes." in prompt for prompt in talker.prompts]
    assert heard == [False] * 3 + [True] * (len(heard) - 3) and heard[-1]


def test_a_rating_reorders_close_programs_and_leaders_migrate():
    lab = Lab(FmAgentArchive(FmAgentSettings(seeds=1, islands=2, migration_interval=1)))
    lab.grow(100, 99, 1, 2)
    for number, rating in ((1, "0.1"), (2, "0.9")):
        lab.population[number].notes["rating"] = rating
    assert lab.archive.rank_by_mixed_score(lab.population)[:2] == [2, 1]
    lab.grow(0)
    assert all(1 in island for island in lab.archive.state.islands)
