"""Labels correct a run's result, whether they come before the run or after it."""

import csv
import json
from pathlib import Path

import pytest

from benchmarks.judge import FIX, PAD, SCENARIOS, World
from evograft import InputError, Task, apply_labels, evaluate, evolve, scripted, write_label_sheet
from evograft.build import build
from evograft.config import TaskRunConfig
from evograft.engine.result import read_run
from tests import toy

pytestmark = pytest.mark.thorough


def world(name="padding", kind="graded"):
    return World(SCENARIOS[name], kind, 0)


def read_sheet(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file)]


def fill(path, label, encoding="utf-8", **dialect):
    rows = [row | {"label": label(row)} for row in read_sheet(path)]
    with Path(path).open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([[*rows[0]], *(row.values() for row in rows[::-1])])
    return path


def truth(row):
    return row["answer"].split()[0]


def test_a_sheet_that_a_spreadsheet_saved_overturns_padding_everywhere(cli):
    judged = world().evolve("run")
    assert (judged.verdict, PAD in judged.rendered) == ("improved", True)
    sheet = json.loads(cli("audit", "run", "--json").out)["sheet"]
    rows = read_sheet(sheet)
    assert [*rows[0]] == ["id", "row", "input", "answer", "label"]
    assert (len(rows), len({row["input"] for row in rows})) == (40, 20)
    pairs = zip(rows[::2], rows[1::2], strict=True)
    assert 2 < sum(len(a["answer"]) > len(b["answer"]) for a, b in pairs) < 18

    fill(sheet, lambda row: truth(row).replace(".", ","), "utf-16", delimiter=";")
    assert "may hold your labels" in cli("audit", "run", status=2).err
    assert "corrected by 40 labels" in cli("audit", "run", "--labels", sheet).out
    found = json.loads(cli("status", "run", "--json").out)
    assert (found["verdict"], found["correction"]["verdict"]) == ("unclear", "improved")
    assert found["gain_interval"][0] < 0 < found["gain_interval"][1]
    assert found["correction"]["final_reward"] == judged.final_reward > found["final_reward"]
    assert "<h1>Unclear</h1>" in Path(cli("report", "run").out.strip()).read_text()
    assert "Warning" in cli("apply", "run", "--to", "prompt.txt", "--force").err
    assert world().evolve("run").verdict == "unclear"


def test_a_function_is_asked_once_for_each_label_and_a_true_gain_stands():
    truly = world("both")
    label = toy.Counted(truly.label)
    result = truly.evolve("run", labels=label, label_count=30)
    assert (result.verdict, result.correction.method, len(label.calls)) == (
        "improved",
        "sample",
        30,
    )
    assert result.gain_interval[0] < 0.35 < result.gain_interval[1]
    more = apply_labels("run", label, count=60)
    assert len(label.calls) == len({*label.calls}) == more.correction.labels == 60
    assert more.gain_interval[0] > result.gain_interval[0]


def test_an_eval_of_two_versions_is_corrected_and_stays_so(cli):
    padding, tasks = world(), [Task(f"question {n}") for n in range(40)]
    options = {"run": padding.run, "start": "Answer.", "run_dir": "run"}
    assert evaluate(tasks, padding.reward, against=PAD, **options).verdict == "improved"
    assert apply_labels("run", padding.label).scores[1].verdict == "unclear"
    assert evaluate(tasks, padding.reward, against=PAD, **options).verdict == "unclear"
    assert "corrected by 40 labels" in cli("status", "run").out
    assert "corrected by 40 labels" in Path(cli("report", "run").out.strip()).read_text()
    evaluate(tasks, padding.reward, **options | {"run_dir": "alone"})
    assert "--against" in cli("audit", "alone", status=2).err


@pytest.mark.parametrize("method", ["gepa", "skillopt"])
def test_a_published_method_takes_earlier_labels(method):
    rows = [{"input": f"old {n}", "answer": "yes", "gold": "yes", "label": 1.0} for n in range(20)]
    rows += [row | {"answer": "no", "label": 0} for row in rows]
    model = scripted(lambda prompt: toy.answer(f"a b c {prompt}"))
    result = evolve(toy.tasks(), model=model, method=method, labels=rows, max_calls=100)
    assert (result.audit.answers, result.audit.kappa) == (40, 1)


def test_blank_labels_are_counted_and_may_be_given_later():
    world().evolve("run")
    sheet = write_label_sheet("run")
    gap = read_sheet(sheet)[4]["id"]
    fill(sheet, lambda row: "" if row["id"] == gap else truth(row))
    assert apply_labels("run", sheet).correction.skipped == 1
    more = write_label_sheet("run", "more.csv", count=5)
    assert read_sheet(more)[0]["id"] == gap
    found = apply_labels("run", fill(more, truth)).correction
    assert (found.skipped, found.labels) == (0, 44)


def test_a_correction_is_not_kept_for_another_result():
    both = world("both")
    both.propose = lambda *_: PAD
    both.evolve("run", max_calls=300)
    sheet = fill(write_label_sheet("run"), truth)
    first = apply_labels("run", sheet)
    both.propose = lambda *_: FIX
    later = both.evolve("run", max_calls=900)
    assert (FIX in first.rendered, FIX in later.rendered) == (False, True)
    assert (first.correction.method, later.correction.method) == ("sample", "calibration")
    with pytest.raises(InputError, match="before this one was extended"):
        apply_labels("run", sheet)
    assert apply_labels("run", both.label).verdict == "improved"


def test_a_sheet_holds_no_formula_and_no_failed_answer():
    def run(rendered, task):
        if task.prompt.startswith("red") and "Handle red" not in rendered:
            raise ValueError("no rule")
        return f"=1+1 {toy.run(rendered, task)}"

    toy.go(run=run, reward=lambda task, output: output.endswith("yes"), run_dir="run")
    sheet = write_label_sheet("run", count=1_000)
    assert {row["answer"] for row in read_sheet(sheet)} == {"'=1+1 yes", "'=1+1 no"}
    found = apply_labels("run", fill(sheet, lambda row: row["answer"].split()[1]))
    assert (found.baseline_reward, found.final_reward) == (0, 1)
    assert found.gain_interval == found.correction.gain_interval


def test_related_tasks_count_once_in_the_corrected_interval():
    widths = []
    for name, size in (("alone", 1), ("grouped", 5)):
        tasks = [Task(t.prompt, t.gold, str(n // size)) for n, t in enumerate(toy.tasks(100))]
        Path(name).mkdir()
        toy.go(tasks=tasks[:], run_dir=f"{name}/run", max_calls=400, seed=size)
        low, high = apply_labels(f"{name}/run", toy.reward, count=100).gain_interval
        widths.append(high - low)
    assert widths[1] > 2 * widths[0]


def test_the_corrected_score_uses_the_weights():
    tasks = [Task(t.prompt, t.gold, weight=8 if "red" in t.prompt else 1) for t in toy.tasks(90)]
    asked = []

    def label(task, output):
        asked.append(task)
        return output == "yes" and "red" in task.prompt

    result = toy.go(tasks=tasks, labels=label, label_count=100)
    assert (result.correction.final_reward, result.baseline_reward) == (1, 0)
    red = sum(task.weight for task in asked if "red" in task.prompt)
    assert result.final_reward == pytest.approx(red / sum(task.weight for task in asked))


def test_earlier_labels_stop_the_search_from_padding_and_survive_a_resume():
    both = world("both")
    options = {"labels": both.earlier_labels(), "reward": toy.Counted(both.reward)}
    with pytest.raises(KeyboardInterrupt):
        both.evolve("run", on_event=toy.interrupt_after(60), **options)
    result = both.evolve("run", **options)
    assert (FIX in result.rendered, PAD in result.rendered) == (True, False)
    assert (result.verdict, result.correction.method) == ("improved", "calibration")
    assert sum(task.prompt.startswith("old") for task, _ in options["reward"].calls) == 40
    assert read_run(Path("run")).result.audit.length_bias_interval[0] > 0
    with pytest.raises(InputError, match="had labels"):
        both.evolve("run")


def test_a_long_answer_that_must_pass_is_not_discounted():
    truly, case = world("true gain"), Task("Explain everything.")

    def run(rendered, task):
        return "1.0 " + "x" * 5_000 if task.prompt == case.prompt else truly.run(rendered, task)

    def reward(task, output):
        return 1 if task.prompt == case.prompt else truly.reward(task, output)

    options = {"run": run, "reward": reward, "must_pass": [case], "max_calls": 200}
    result = truly.evolve("run", labels=truly.earlier_labels(), **options)
    assert any("favours long answers" in note for note in result.notes)
    assert result.must_pass.failing == ()


def test_labels_of_sealed_tasks_do_not_steer_the_search():
    padding = world()
    sealed = [Task(row["input"]) for row in padding.earlier_labels()]
    result = padding.evolve("run", labels=padding.earlier_labels(), held_out=sealed)
    assert (PAD in result.rendered, result.verdict) == (True, "unclear")
    assert result.correction.verdict == "improved"


def test_the_command_grades_labels_with_the_gold_of_its_tasks(cli, server):
    server.answer = lambda prompt: (
        ("Score: 10" if "\nno\n" not in prompt else "Score: 0")
        if "Score: N" in prompt
        else toy.answer(prompt)
    )
    tasks = toy.tasks()
    Path("cases.csv").write_text("input,gold\n" + "".join(f"{t.prompt},yes\n" for t in tasks))
    rows = (f"{t.prompt},{'yes,good' if n % 2 else 'no,bad'}\n" for n, t in enumerate(tasks[:20]))
    Path("labels.csv").write_text("input,answer,label\n" + "".join(rows))
    flags = "--model", "openai:toy", "--score", "judge", "--labels", "labels.csv", "--lockstep"
    printed = cli("evolve", "cases.csv", *flags, "--max-calls", 300, "--run-dir", "run").out
    assert "agrees with 100% of 20 labels" in printed
    assert "For an exact figure: evograft audit run" in printed
    assert all("<reference" in e.prompt for e in server.requests if "Score: N" in e.prompt)
    assert "corrected by 20 labels" in cli("resume", "run").out


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        ([{"input": "a", "answer": "b", "label": "yes", "gold": "b"}] * 40, "some good and some"),
        ([{"input": "a", "answer": "b", "label": n % 2} for n in range(40)], "has no gold"),
        ([{"input": "a", "answer": "b", "label": n % 2, "gold": "b"} for n in range(120)], "half"),
        (lambda output: 1, r"labels is called as labels\(task, output\)"),
    ],
)
def test_labels_that_cannot_serve_are_refused(labels, said):
    with pytest.raises(InputError, match=said):
        build(TaskRunConfig(**toy.arguments(reward="judge", judge=scripted(""), labels=labels)))


def test_a_run_with_nothing_to_correct_says_so():
    result = evolve(**toy.arguments(propose=lambda *_: None, labels=toy.reward, run_dir="run"))
    assert (result.verdict, result.correction) == ("unchanged", None)
    with pytest.raises(InputError, match="no gain to correct"):
        write_label_sheet("run")
