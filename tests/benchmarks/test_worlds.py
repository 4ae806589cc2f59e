from collections import Counter

import pytest

from benchmarks.worlds import TAINT, WORLDS, World
from evograft import Task

TASK = Task("question 0")
NO_LUCK = {"p_taught": 1, "p_untaught": 0, "clutter": 0, "mix": (1, 0, 0, 0, 0)}


def test_a_tainted_start_costs_its_share_until_the_line_goes():
    world = World(WORLDS["tainted"], p_untaught=1)
    clean = world.start.replace(f"{TAINT}\n", "")
    assert world.quality(clean) == 1
    assert world.quality(world.start) == pytest.approx(1 - world.spec.taint)
    passes = sum(float(world.run(world.start, TASK)) for _ in range(2000))
    assert passes / 2000 == pytest.approx(1 - world.spec.taint, abs=0.04)


def test_tainted_proposals_delete_and_amend_lines_at_their_rates():
    world = World(WORLDS["tainted"])
    replies = [world.propose(world.start, TASK) for _ in range(2000)]
    growth = Counter(reply.count("\n") - world.start.count("\n") for reply in replies)
    assert growth[-1] / 2000 == pytest.approx(world.spec.deletes, abs=0.04)
    assert growth[0] / 2000 == pytest.approx(world.spec.amends, abs=0.04)
    assert any(TAINT not in reply for reply in replies)


def test_a_task_in_pairs_needs_both_of_its_lessons():
    world = World(WORLDS["pairs"], **NO_LUCK)
    halves = {0: [], 1: []}
    for _ in range(20):
        line = world.propose("", TASK)
        (lesson,) = world.lessons(line)
        halves[lesson.part].append(line)
    for lines in halves.values():
        assert world.run("\n".join(lines), TASK) == "0.0"
        assert world.quality("\n".join(lines)) == 0
    both = f"{halves[0][0]}\n{halves[1][0]}"
    assert world.run(both, TASK) == "1.0"
    assert world.quality(both) > 0


def test_mislabelled_tasks_reverse_the_reward_but_not_the_truth():
    world = World(WORLDS["mislabelled"], **NO_LUCK)
    tasks = [Task(row["question"]) for row in world.rows]
    taught = "\n".join(world.propose("", task) for task in tasks)
    pass_untaught = {task for task in tasks if world.run("", task) == "1.0"}
    fail_taught = {task for task in tasks if world.run(taught, task) == "0.0"}
    assert pass_untaught == fail_taught
    assert len(fail_taught) == round(world.spec.wrong_gold * len(tasks))
    assert world.quality(taught) == pytest.approx(1)
