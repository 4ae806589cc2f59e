"""Programs that are scored case by case, and programs that start from nothing."""

import json
import re
import sys
from pathlib import Path

import pytest

import evograft
from evograft import InputError, RunStopped
from evograft.engine.result import summary_rows
from evograft.evaluators.cases import split_cases
from tests.programs import toy
from tests.programs.toy import go

pytestmark = pytest.mark.thorough

ROWS = [{"n": n, "square": n * n} for n in range(1001, 1031)]
START, RIGHT = "f = lambda n: 0\n", "f = lambda n: n * n\n"
EVALUATOR = """\
import json, runpy, sys

def evaluate(path, case):
    got = runpy.run_path(path)["f"](int(case["n"]))
    error = abs(got - int(case["square"]))
    return {"error": error, "objectives": {"error": "min"}, "feedback": f"got {got}"}

if __name__ == "__main__":
    print(json.dumps(evaluate(sys.argv[1], json.load(sys.stdin))))
"""


def project(rows=ROWS):
    table = "n,square\n" + "".join(f"{row['n']},{row['square']}\n" for row in rows)
    folder = toy.project(evaluator_py=EVALUATOR, cases_csv=table)
    return folder / "evaluator.py", folder / "cases.csv"


def numbers(cases):
    return {int(json.loads(case)["n"]) for case in cases}


@pytest.mark.parametrize("command", [False, True])
def test_the_model_sees_the_worst_cases_and_the_verdict_is_on_sealed_ones(command):
    evaluator, file = project(ROWS[:12])
    evaluate = [sys.executable, "-S", evaluator] if command else evaluator
    result, model = go([RIGHT], evaluate, START, cases=file, repeats=0)
    split = split_cases(file, 0)
    quoted = [int(n) for n in re.findall(r'"n": "(\d+)"', toy.prompts(model)[0])]
    assert quoted == sorted(numbers(split.shown), reverse=True)
    baseline = sum(n * n for n in numbers(split.sealed_cases)) / 6
    assert (result.baseline_reward, result.final_reward) == (pytest.approx(baseline), 0)
    assert (result.verdict, result.sealed_part) == ("improved", "6 sealed cases")
    assert result.gain_interval[0] <= -baseline < result.gain_interval[1] < 0


def test_a_table_of_the_shown_answers_is_rejected_and_no_child_finds_the_file():
    evaluator, file = project()
    table = {n: n * n for n in numbers(split_cases(file, 0).shown)}
    reads = f"import os\nassert os.stat({str(file)!r}).st_size > 100\n{RIGHT}"
    result, _ = go([f"f = lambda n: {table}.get(n, 0)", reads], evaluator, START, cases=file)
    assert result.verdict == "unchanged"
    assert result.outcomes() == {"tampered": 1, "failed": 1}


def test_a_gain_on_unsealed_cases_alone_is_not_improved():
    table = {n: n * n for n in numbers(split_cases(ROWS[:12], 0).unsealed)}
    result, _ = go([f"f = lambda n: {table}.get(n, 0)"], project()[0], START, cases=ROWS[:12])
    assert (result.outcomes(), result.verdict) == ({"committed": 1}, "unclear")


def test_an_error_on_a_held_back_case_does_not_quote_it():
    (n, *_) = numbers(split_cases(ROWS[:12], 0).held_back)
    child = f"def f(n):\n    assert n != {n - 1} + 1, n\n    return 0"
    _, model = go([child, RIGHT], project()[0], START, cases=ROWS[:12], repeats=0)
    assert "a case that is not shown" in toy.prompts(model)[1]
    assert str(n) not in toy.prompts(model)[1]


def test_the_split_ignores_order_and_duplicates():
    first, second = split_cases(ROWS, 0), split_cases([*ROWS[::-1], ROWS[0]], 0)
    assert (first.identity, second.duplicates) == (second.identity, 1)


@pytest.mark.parametrize(
    ("cases", "message"),
    [(ROWS[:5], "5 different cases"), ([{1}] * 20, "as JSON"), (3, "a file or a list")],
)
def test_unusable_cases_are_refused(cases, message):
    with pytest.raises(InputError, match=message):
        go([RIGHT], project()[0], START, cases=cases)


def test_a_resume_refuses_other_cases():
    go([], project()[0], START, cases=ROWS[:12], run_dir="run")
    with pytest.raises(InputError, match="cases"):
        go([RIGHT], project()[0], START, cases=ROWS[1:13], run_dir="run")


@pytest.mark.parametrize("start", ["", "solver.py"])
def test_a_run_from_nothing_writes_a_whole_program_and_claims_no_gain(start):
    result, model = go(["y = 1", "x = 2"], start=start, goal="Set x high.")
    assert (result.verdict, result.baseline_reward, result.final_reward) == ("no_baseline", None, 2)
    assert (result.rendered, result.gain_interval, result.notes) == ("x = 2\n", None, ())
    assert "no baseline" in dict(summary_rows(result))["Verdict"]
    assert "no program yet" in toy.prompts(model)[0]
    assert "SEARCH" not in toy.prompts(model)[0]


def test_a_run_from_nothing_has_a_dry_run(cli):
    evaluator, file = project()
    flags = ["--cases", file, "--goal", "Square n.", "--dry-run"]
    printed = cli("program", "solver.py", evaluator, *flags)
    assert "Write solver.py from nothing" in printed.out


@pytest.mark.parametrize("method", ["openevolve", "era"])
def test_other_methods_start_from_nothing_too(method):
    result, _ = go(["x = 1", "x = 2"], start="", goal="Set x high.", method=method)
    assert (result.verdict, result.final_reward) == ("no_baseline", 2)


def test_a_run_from_nothing_is_scored_on_sealed_cases():
    result, _ = go([RIGHT], project()[0], "", cases=ROWS[:12], goal="Square n.", repeats=0)
    assert (result.verdict, result.final_reward, result.sealed_tasks) == ("no_baseline", 0, 6)


def test_a_run_from_nothing_needs_a_goal_a_direction_and_no_typo():
    with pytest.raises(InputError, match="--goal"):
        go(["x = 1"], start="")
    Path("solver.py").write_text("x = 0\n")
    with pytest.raises(InputError, match=r"Did you mean solver\.py"):
        go(["x = 1"], start="solvr.py", goal="Set x.")
    with pytest.raises(RunStopped, match="--objective"):
        evograft.evolve_program(
            "", lambda path: {"ms": 1}, model=lambda _: toy.fenced("x = 1"), goal="Set x."
        )
