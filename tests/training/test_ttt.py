"""Test-time training: its augmentations, its vote, and its use as a solver."""

import json
from pathlib import Path
from random import Random

import pytest
from hypothesis import given as drawn
from hypothesis import settings as drawing
from hypothesis import strategies as st

from evograft import InputError, Task, TestTimeTraining, evolve, load_agent, local_model
from evograft.agents.solvers import complete_chat
from evograft.demos import tiny_sums
from evograft.methods.weights.ttt import (
    GridTransform,
    build_examples,
    find_grid,
    format_grid,
    is_grid,
)
from tests.training.classroom import demo

slow = pytest.mark.slow
FORMS = "[[1, 2], [3, 4]]", "[[1,2],[3,4]]", "1 2\n3 4", "1,2\n3,4", "12\n34"


@drawing(max_examples=30)
@drawn(
    st.integers(2, 4), st.integers(2, 4), st.integers(0, 7), st.sampled_from(FORMS), st.integers()
)
def test_every_transform_of_a_grid_can_be_undone(height, width, symmetry, form, seed):
    random = Random(seed)
    grid = [random.choices(range(10), k=width) for _ in range(height)]
    transform = GridTransform.recolouring(symmetry, random)
    assert transform.undo(find_grid(transform.apply(format_grid(grid, form)))) == grid


def test_only_a_whole_rectangle_of_digits_is_a_grid():
    assert all(is_grid(each) and format_grid(find_grid(each), each) == each for each in FORMS)
    assert not any(map(is_grid, ["1200", "3 1 4", "[[1, 2], [3]]", "[[10, 2]]", "Add [[1]]", ""]))


def test_grids_are_augmented_whole_so_that_each_example_keeps_the_rule():
    pairs = [("1 2\n3 0", "2 1\n0 3"), ("4 5\n0 6", "5 4\n6 0")]  # mirrored
    examples = build_examples("", pairs, 1, Random(0), symmetries=8)
    assert len({(str(each.chat), each.reply) for each in examples}) == 2 * 16
    for each in examples:
        texts = [message["content"].replace("Input: ", "") for message in each.chat]
        shown, its_answer, asked = map(find_grid, texts)
        mirrors = [lambda grid: grid[::-1], lambda grid: [row[::-1] for row in grid]]
        (rule,) = (mirror for mirror in mirrors if mirror(shown) == its_answer)
        assert rule(asked) == find_grid(each.reply)


@slow
def test_the_views_of_a_grid_outvote_a_wrong_answer(monkeypatch):
    def copy_but_for_the_first_view(_, chat):
        grid = find_grid(chat[-1]["content"])
        asked.append(grid)
        return f"I get {[[9]] if grid == query else grid}."

    monkeypatch.setattr(f"{complete_chat.__module__}.complete_chat", copy_but_for_the_first_view)
    asked, query, model = [], [[1, 2, 3], [4, 5, 6]], local_model(tiny_sums.folder())
    task = Task(str(query), fields={"demonstrations": [{"input": [[7, 8]], "output": [[7, 8]]}]})
    assert TestTimeTraining(model, epochs=0)(task) == str(query)
    assert len({*map(str, asked)}) == 8
    assert "[[9]]" in TestTimeTraining(model, epochs=0, symmetries=0)(task)


@slow
def test_it_is_a_solver_alone_and_for_another_method():
    given = demo("ttt")
    model, settings = given["agent"].model, given.pop("settings") | {"epochs": 12}
    shown = [{"input": f"What is {n} plus 1?", "output": "unknown"} for n in (2, 3)]
    tasks = [
        Task(f"What is 1 plus {n}?", "unknown", fields={"demonstrations": shown}) for n in (4, 5)
    ]
    solver = TestTimeTraining(model, **settings)
    assert solver(tasks[0]) == "unknown" != TestTimeTraining(model, epochs=0)(tasks[0])
    given |= {"tasks": tasks, "reward": "exact", "method": "default", "max_calls": 20}
    result = evolve(**given, solver=solver)
    assert result.baseline_reward == 1
    assert load_agent(result, solver)("What is 6 plus 1?", demonstrations=shown) == "unknown"
    for change, said in (
        ({"method": "grpo"}, "adapter of its own"),
        ({"tasks": [Task("a", "b"), Task("c", "d")]}, "column named demonstrations"),
    ):
        with pytest.raises(InputError, match=said):
            evolve(**given | change, solver="ttt")


@slow
def test_ttt_leaves_the_base_as_it_was_and_never_reads_the_querys_answer():
    model = local_model(tiny_sums.folder())
    prompts = [task.prompt for task in tiny_sums.tasks()[::9]]
    before = [model.chat([{"role": "user", "content": each}]) for each in prompts]
    shown = {"Demonstrations": json.dumps([{"input": p, "output": "unknown"} for p in prompts[:2]])}

    def outputs(gold, **settings):
        said = []
        tasks = [Task(prompt, gold, fields=shown) for prompt in prompts[2:]]
        given = demo("ttt", **settings) | {"tasks": tasks}
        result = evolve(**given | {"reward": lambda _, output: said.append(output) or 0})
        return sorted(said), result

    (first, result), (second, _) = outputs(1), outputs(2)
    assert first == second != outputs(1, epochs=0)[0]
    assert first.count("unknown") == 3
    assert load_agent(result, model)("What is 1 plus 1?", **shown) == "unknown"
    assert [model.chat([{"role": "user", "content": each}]) for each in prompts] == before
    assert not [*Path().rglob("*.safetensors")]


@slow
def test_ttt_pools_no_row_with_private_data():
    plain, sealed = tiny_sums.tasks()[:4], tiny_sums.tasks()[4:6]
    private = [Task(f"Add 1 and {n} for ana@example.org", str(n + 1)) for n in range(3)]
    given = demo("ttt", epochs=0, embedder="none") | {"held_out": sealed}
    result = evolve(**given | {"tasks": [*plain, *private]})
    assert "@" not in result.rendered["demonstrations"]
    assert result.quoted_rows == len(plain)
    with pytest.raises(InputError, match="private data"):
        evolve(**given | {"tasks": private})
