"""The scorer that a run chooses, and what the run reports of the replies' format."""

import json
from pathlib import Path

import pytest

from evograft import InputError, Task, evolve, scorer
from evograft.engine.resume import read_identity
from evograft.models import scripted

LABELS = ("refund", "shipping", "card_lost")


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = (f"Ticket {n * 7919} is for desk {n % 3}.,{LABELS[n % 3]}\n" for n in range(45))
    Path("rows.csv").write_text("text,label\n" + "".join(lines))
    return "rows.csv"


def run(rows, **options):
    """Evolve a model that is always right, and that is wordy until it is told to be brief."""

    def answer(prompt):
        label = LABELS[int(prompt.rpartition("desk ")[2][0])]
        return label if "Be brief." in prompt else f"**Category:** {label.replace('_', ' ')}"

    return evolve(
        rows,
        model=scripted(answer),
        propose=lambda text, task, output, reward: f"{text}\nBe brief.",
        max_calls=150,
        run_dir="run",
        **options,
    )


@pytest.mark.thorough
def test_a_model_that_is_always_right_is_not_improved(rows):
    result = run(rows)
    assert (result.baseline_reward, result.verdict) == (1, "unchanged")
    assert result.bare_format == (0, 0)


@pytest.mark.thorough
def test_exact_teaches_the_bare_label_and_every_view_says_so(rows, cli):
    result = run(rows, reward="exact")
    assert (result.baseline_reward, result.final_reward, result.bare_format) == (0, 1, (0, 1))
    assert "0% -> 100% of the replies were the bare answer" in cli("status", "run").out
    assert json.loads(cli("status", "run", "--json").out)["bare_format"] == [0, 1]
    cli("report", "run")
    assert "100% of the replies were the bare answer" in Path("run/report.html").read_text()


@pytest.mark.thorough
def test_a_run_keeps_the_scorer_that_it_began_with(rows):
    first = run(rows, reward="exact")
    assert run(rows).baseline_reward == first.baseline_reward == 0
    assert read_identity(Path("run"))["scorer"] == "exact()"


@pytest.mark.thorough
def test_the_choices_can_be_named(rows):
    with pytest.raises(InputError, match=r"'card_lost', is not among the choices.*--choices"):
        run(rows, choices="refund,shipping")
    with pytest.raises(InputError, match="--choices is for --score choice"):
        run(rows, choices=LABELS, reward="exact")
    assert run(rows, choices="refund, shipping, card_lost, other").baseline_reward == 1


@pytest.mark.parametrize("name", ["auto", "choice"])
@pytest.mark.parametrize("place", [0, 6])
def test_a_label_is_shown_by_its_commonest_spelling(name, place):
    golds = ["Travel", "Training"] * 3
    golds.insert(place, "Travel?")
    reward = scorer(name).for_tasks(Task("A claim", gold) for gold in golds)
    training, odd = Task("A course", "Training"), Task("A taxi", "Travel?")
    assert reward(training, "Travel").feedback == "Expected 'Training', found 'Travel'."
    assert reward(odd, "Training").feedback == "Expected 'Travel', found 'Training'."
    assert reward.is_bare(training, "Travel") and reward(odd, "Travel").reward == 1


def test_every_task_that_cannot_be_scored_is_named():
    tasks = [Task("a", "many"), Task("b", "2"), Task("c", "some")]
    with pytest.raises(InputError, match=r"Task 1 .*\n1 other task .*: Task 3 \('c'\)\.$"):
        scorer("number").check(tasks)
