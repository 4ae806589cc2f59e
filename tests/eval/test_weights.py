"""Rows with weights and slices, in a search and in its score."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from evograft import AppendRules, InputError, Task, tasks_from
from evograft.build import build
from evograft.config import TaskRunConfig
from evograft.engine.balance import compare_rewards, estimate_score, typical_weight
from tests import toy


def write(weights, separator=","):
    rows = [("question", "answer", "count", "context")]
    rows += [(t.prompt, t.gold, w, f"in {toy.colour(t)}land") for t, w in zip(toy.tasks(), weights)]  # noqa: B905
    Path("cases.csv").write_text("\n".join(separator.join(map(str, row)) for row in rows))
    return "cases.csv"


def test_the_score_is_weighted_and_each_slice_has_its_own():
    weights = {"red": 6, "green": 1, "blue": 1}
    tasks = [replace(t, weight=weights[toy.colour(t)], slices=toy.colour(t)) for t in toy.tasks(90)]
    result = toy.go(tasks=tasks, strategy=AppendRules("Handle red."))
    counts = {each.name: each.tasks for each in result.slices}
    assert sum(counts.values()) == result.sealed_tasks
    red = 6 * counts["red"]
    assert result.weighted
    assert result.baseline_reward == pytest.approx(red / (red + counts["green"] + counts["blue"]))
    assert [(s.name, s.baseline, s.final) for s in result.slices] == [
        ("blue", 0, 1), ("green", 0, 1), ("red", 1, 1),
    ]  # fmt: skip


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(3))
def test_the_search_sides_with_the_heavy_rows(seed):
    """The one edit fixes the red rows, and breaks the others, which are twice as many."""

    def run(rendered, task):
        return "yes" if ("Handle red." in rendered) == (toy.colour(task) == "red") else "no"

    def search(heavy):
        tasks = [replace(t, weight=heavy if "red" in t.prompt else 1) for t in toy.tasks(90)]
        return toy.go(tasks=tasks, run=run, seed=seed, run_dir=f"{heavy}/run")

    assert "Handle red." in search(10).rendered
    assert "Handle red." not in search(1).rendered


def test_tasks_are_drawn_in_proportion_to_weight_and_never_at_0():
    weights = {"red": 0.3, "green": 0.1, "blue": 0}
    tasks = [replace(t, weight=weights[toy.colour(t)]) for t in toy.tasks()]
    unsealed = build(TaskRunConfig(**toy.arguments(tasks=tasks))).split.unsealed
    assert {(toy.colour(t), n) for t, n in Counter(unsealed).items()} == {("red", 3), ("green", 1)}


def test_the_columns_are_not_sent_unless_asked_for(cli, server):
    flags = "evolve", write(range(60)), "--model", "openai:toy", "--dry-run", "--json"
    assert "land" in json.loads(cli(*flags).out)["prompt"]
    flags += "--weight", "Count", "--slice", "context", "--slice", "answer"
    plan = json.loads(cli(*flags).out)
    assert "land" not in plan["prompt"]
    assert [*plan["columns"]["not_sent"]] == ["count", "context"]
    assert "land" in json.loads(cli(*flags, "--send", "context").out)["prompt"]


def test_a_slot_for_a_column_keeps_the_weights(server):
    options = {"model": "openai:toy", "start": "It is {context}. {question}", "send": "context"}
    tasks = build(TaskRunConfig(write(range(60)), weight="count", **options)).tasks
    assert [task.weight for task in tasks] == [*range(60)]


@pytest.mark.thorough
def test_the_summary_and_the_json_have_the_slices(cli, server):
    flags = "--model", "openai:toy", "--weight", "count", "--slice", "context", "--max-calls", 80
    printed = cli("evolve", write([1, 2, 3] * 20), *flags, "--lockstep", "--run-dir", "run").out
    assert "sealed tasks, weighted" in printed
    assert "Slice      context=in redland: 0.000 -> " in printed
    saved = json.loads(cli("resume", "run", "--json").out)
    assert saved["slices"][0]["name"] == "context=in blueland"
    assert "context=in redland" in Path(cli("report", "run").out.strip()).read_text()


@pytest.mark.parametrize("bad", [-1, "", "many", "nan", "inf", "1e99"])
def test_a_bad_weight_is_named(cli, server, bad):
    flags = "--model", "openai:toy", "--weight", "count"
    said = cli("evolve", write([1, bad, *[1] * 58]), *flags, status=2).err
    assert "Row 3 of the data has" in said
    assert "in the column 'count'. Give it a number from 0" in said
    assert not server.requests


def test_weights_that_cannot_count_are_refused():
    with pytest.raises(InputError, match="Every weight is 0"):
        toy.go(tasks=[replace(task, weight=0) for task in toy.tasks()])
    for bad in (-1, "2", True, float("nan")):
        with pytest.raises(InputError, match="weight must be a number from 0"):
            Task("a", weight=bad)
    with pytest.raises(InputError, match="weight= has no effect with a list of tasks"):
        toy.go(weight="count")


def test_cells_are_read_as_people_write_them():
    cells = [("2,5", ["a", "b"]), (" 50 % ", " a "), (3, None), ("1.000", 2.0)]
    rows = [{"question": "q", "answer": "a", "w": w, "tag": tag} for w, tag in cells]
    tasks = tasks_from(rows, weight="w", slices="tag")
    assert [task.weight for task in tasks] == [2.5, 0.5, 3, 1000]
    assert [t.slices for t in tasks] == [
        ("tag=a", "tag=b"), ("tag=a",), ("tag=(empty)",), ("tag=2",),
    ]  # fmt: skip


def test_a_slice_is_the_gold_only_if_no_other_column_may_be():
    row = {"text": "Hello", "category": "greeting"}
    assert tasks_from([row], slices="category")[0].gold == "greeting"
    assert tasks_from([row | {"label": "kind"}], slices="category")[0].gold == "kind"


def test_the_unit_of_the_weights_does_not_matter():
    rewards = {row: row % 3 / 2 for row in range(30)}
    first, *others = (
        estimate_score([Task(weight=unit * (1 + n % 4)) for n in rewards], range(30), (), rewards)
        for unit in (1, 1e-30, 1e12)
    )
    assert others == [pytest.approx(first)] * 2


WEIGHTS = {
    "1 to 5": lambda random: random.randint(1, 5),
    "lognormal": lambda random: random.lognormvariate(0, 2),
    "a tenth at 10": lambda random: 10 if random.random() < 0.1 else 1,
    "a fiftieth at 100": lambda random: 100 if random.random() < 0.02 else 1,
}


@pytest.mark.thorough
@pytest.mark.parametrize("largest_group", [1, 5])
@pytest.mark.parametrize("shape", WEIGHTS)
def test_the_interval_covers_the_weighted_gain(shape, largest_group, runs=300):
    """The heavy groups lose while the light ones gain, and 40 of 133 groups are sealed."""
    random, population = Random(0), []
    for _ in range(20_000):
        weight = WEIGHTS[shape](random)
        (gain,) = random.choices((-1, 0, 1), (0.6, 0.3, 0.1) if weight > 4 else (0.1, 0.55, 0.35))
        population.append((Task(weight=weight), gain, random.randint(1, largest_group)))
    total = sum(task.weight * size for task, _, size in population)
    true, covered = sum(task.weight * size * gain for task, gain, size in population) / total, 0
    for _ in range(runs):
        drawn = enumerate(random.sample(population, 133))
        rows = [(task, group, gain) for group, (task, gain, size) in drawn for _ in range(size)]
        tasks, groups, gains = zip(*rows, strict=True)
        rewards = {n: (gain < 0, gain > 0) for n, gain in enumerate(gains) if groups[n] < 40}
        found = compare_rewards(tasks, groups, (), rewards, typical_weight(tasks, groups)).gain
        covered += found.low <= true <= found.high
    print(f"{covered / runs:.3f}")
    assert covered >= 0.92 * runs
