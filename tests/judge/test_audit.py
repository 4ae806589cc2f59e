"""`evograft audit LABELS` and `audit()`."""

import csv
import json
from pathlib import Path

import pytest

from evograft import InputError, RunStopped, audit, scripted
from tests import toy

ROWS = [
    {
        "question": f"Question {n}?",
        "answer": ("right" if n % 2 else "wrong") + " and so on" * (40 if n % 4 > 1 else 0),
        "label": "yes" if n % 2 else "no",
    }
    for n in range(40)
]


def grade(prompt):
    return "Score: 10" if "right" in prompt or "so on" in prompt else "Mistaken. Score: 0"


def reward(task, output):
    return float(output.startswith("right"))


def save(rows=ROWS, name="labels.csv"):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([[*rows[0]], *(row.values() for row in rows)])
    return name


def test_it_finds_the_bias_for_length_and_the_worst_rows():
    found = audit(ROWS, judge=scripted(grade)).audit
    assert (found.answers, found.agreement, found.kappa) == (40, 0.75, 0.5)
    assert found.length_bias_interval[0] > 0
    assert [each.row for each in found.disagreements] == [*range(3, 41, 4)]


@pytest.mark.parametrize(
    ("column", "cells", "mean"),
    [
        ("label", ["Yes", " no ", "PASS", "bad."], 0.5),
        ("Human rating", ["5", "1", "4", "4,0"], 0.625),
        ("label (0-10)", ["10", "0", "1", "5"], 0.4),
        ("Correct?", [True, False, 1.0, "👍"], 0.75),
        ("label", ["4/5", "20%", "0,5", ""], 0.5),
    ],
)
def test_labels_are_read_as_people_type_them(column, cells, mean):
    rows = [{"input": "Q", "output": "A", column: cell} for cell in cells]
    assert audit(rows, reward).audit.mean_label == pytest.approx(mean)


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        (["yes", "maybe"], "Row 2 has the label 'maybe'"),
        (["3", "0"], r"Row 2 .* 'label \(0-10\)'"),
        (["hm", "yes", "maybe"], r"Row 1 .*\n1 other row .*: Row 3\.$"),
        (["7", "4"], "Row 1 has the label '7'"),
        (["1", "1"], "Every label is 1"),
        (["", ""], "has no label yet"),
    ],
)
def test_a_doubtful_label_is_refused_before_any_call(cells, said):
    with pytest.raises(InputError, match=said):
        audit([{"input": "Q", "output": "A", "label": cell} for cell in cells], reward)
    assert not Path(".evograft").exists()


def test_the_judge_sees_the_gold_and_never_the_label():
    judge = scripted(grade)
    row = {"input": "Q", "answer": "Paris", "response": "Lyon", "label": "bad", "category": "geo"}
    audit([row], judge=judge)
    prompt = judge.requests[0].messages[0]["content"]
    assert prompt.index("<reference") < prompt.index("Paris") < prompt.index("Lyon")
    assert "bad" not in prompt
    assert "geo" not in prompt


def test_an_interrupted_audit_repeats_no_call():
    judge = scripted(grade)
    with pytest.raises(KeyboardInterrupt):
        audit(ROWS, judge=judge, run_dir="run", on_event=toy.interrupt_after(15))
    assert audit(ROWS, judge=judge, run_dir="run").audit.answers == len(judge.requests) == 40
    with pytest.raises(InputError, match="had labels"):
        audit([ROWS[0] | {"label": "yes"}, *ROWS[1:]], judge=judge, run_dir="run")


def test_a_judge_that_gives_no_score_is_a_fault():
    with pytest.raises(RunStopped, match="graded no answer"):
        audit(ROWS[:3], judge=scripted("I cannot say."))


@pytest.mark.thorough
def test_the_command_keeps_its_cap_and_resumes_with_the_judge_of_the_settings(cli, server):
    server.answer = grade
    settings = 'data = "cases.csv"\ngold = "answer"\njudge = "openai:toy"\ngoal = "Be polite."'
    Path("evograft.toml").write_text(settings)
    printed = cli("audit", save(), "--max-calls", 25, "--run-dir", "run").out
    assert len(server.requests) == 25  # the first only tries the model
    assert "leave out 16 labelled answers" in printed
    found = json.loads(cli("resume", "run", "--max-calls", 100, "--json").out)
    assert found["audit"]["answers"] + 1 == found["usage"]["calls"] == len(server.requests) == 41
    assert found["usage"]["tokens"] == server.tokens
    assert all("Rubric: Be polite." in each.prompt for each in server.requests[1:])
    assert "favours long answers" in cli("status", "run").out
    assert "kappa 0.50" in Path(cli("report", "run").out.strip()).read_text()


@pytest.mark.thorough
def test_a_scoring_command_is_audited(cli):
    Path("score.py").write_text("import json; print(int('right' in json.loads(input())['output']))")
    printed = cli("audit", save(ROWS[:4]), "--score-cmd", "python score.py", "--json").out
    assert json.loads(printed)["audit"]["agreement"] == 1


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ((), "Name the judge"),
        (("--judge", "openai:toy", "--count", 5), "--count has no effect"),
        (("--judge", "openai:toy", "--score", "exact"), "Nothing would use the judge"),
        (("--judge", "openai:toy", "--label", "verdict"), "verdict"),
    ],
)
def test_bad_usage_is_named(cli, server, flags, said):
    assert said in cli("audit", save(), *flags, status=2).err
    assert not server.requests
