import asyncio
import json
import os
import random
import sqlite3
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy
import pytest

from evograft import (
    InputError,
    Program,
    RunStopped,
    Sandbox,
    Score,
    evolve_program,
    evolve_program_async,
    scripted,
)
from evograft.core.chat import Reply
from evograft.core.errors import ProviderError
from tests.programs import toy
from tests.programs.toy import go, prompts
from tests.toy import git

pytestmark = pytest.mark.thorough


def answer(path):
    """The candidate's `x` is the evaluator's whole answer."""
    return toy.score(path)


def test_a_run_improves_the_program_and_keeps_each_best_in_the_ledger():
    result = evolve_program(toy.START, toy.score, model=toy.add_one, iterations=3, n_workers=1)
    assert result.rendered == f"x = {result.final_reward:.0f}\n" != toy.START
    assert (result.baseline_reward, result.verdict) == (0, "improved")
    assert result.gain_interval == (result.final_reward, result.final_reward)
    assert (result.usage.calls, result.stop_reason) == (3, "iterations")
    assert git(result.run_dir, "show", "stable:program.py").strip() == result.rendered.strip()
    assert result.write_to("best.py").read_text() == result.rendered


def test_the_async_form_runs_on_the_callers_loop():
    options = {"model": scripted(toy.add_one), "iterations": 1}
    assert asyncio.run(evolve_program_async(toy.START, toy.score, **options)).final_reward == 1


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]])
def test_failure_is_a_status_and_never_the_best(order):
    programs = ["x = float('nan')", "x = -3.0", "raise ValueError", "x = -1.0"]
    result, _ = go([programs[i] for i in order], start="x = -9\n", method="openevolve")
    assert result.final_reward == -1
    assert {"no_score": 1, "failed": 1}.items() <= result.outcomes().items()
    with closing(sqlite3.connect(result.run_dir / "journal.sqlite")) as journal:
        for (saved,) in journal.execute("SELECT outcome FROM steps UNION SELECT value FROM facts"):
            json.loads(saved, parse_constant=pytest.fail)


def test_a_population_of_one_still_gives_its_best():
    result, _ = go(["x = 0.9", "x = 0.2"], method="openevolve", settings={"population_size": 1})
    assert result.rendered == "x = 0.9\n"


def test_a_duplicate_or_unchanged_program_costs_no_evaluation_and_a_stall_ends_the_run():
    model = scripted(toy.fenced("x = -1"))
    result = evolve_program(toy.START, toy.score, model=model, n_workers=1, repeats=0)
    assert result.stop_reason == "stalled"
    assert result.outcomes().keys() <= {"kept", "duplicate", "unchanged"}
    assert result.usage.evaluations == 3  # the start, the one child, and the start afresh
    assert "evaluated before" in prompts(model)[-1]


def test_an_unusable_reply_gets_one_more_request_with_the_reason():
    wrong = "<<<<<<< SEARCH\nx=2\n=======\nx = 3\n>>>>>>> REPLACE"
    model = scripted([wrong, toy.fenced("x = 3"), "Happy to help!", "Sure!", Reply("", "length")])
    result = evolve_program(toy.START, toy.score, model=model, iterations=3, n_workers=1, repeats=0)
    assert "the nearest line is 'x = 0'" in prompts(model)[1]
    assert result.outcomes() == {"committed": 1, "unreadable": 1, "cut_off": 1}
    assert (result.usage.calls, result.usage.evaluations) == (5, 6)  # two are inspections


def test_a_crash_is_repaired_from_its_error_without_showing_the_evaluators_lines():
    def evaluate(path):
        return toy.score(path) + 0 * len("the hidden answer")

    result, model = go(["x = tow", "x = 2"], evaluate)
    assert toy.current(prompts(model)[1]) == "x = tow\n"
    assert "NameError: name 'tow'" in prompts(model)[1]
    assert "hidden answer" not in prompts(model)[1]
    assert [d.author for d in result.history if d.kind == "committed"] == ["repair"]


def test_private_metrics_reach_the_result_and_no_prompt():
    def evaluate(path):
        x = toy.score(path)
        secret = {"private": {"holdout": 8675309 + x}, "leak": 555123, "hint": "unseen words"}
        return {"metrics": {"score": x, "size": 31337, **secret}, "feedback": "Try more."}

    for method in ("default", "openevolve"):
        result, model = go(
            ["x = 1", "x = -1", "x = 2"], evaluate, private=["leak", "hint"], method=method
        )
        shown = "".join(prompts(model))
        assert all(text in shown for text in ("31337", "Try more."))
        assert not any(text in shown for text in ("holdout", "86753", "555123", "unseen"))
        assert result.metrics["holdout"] == 8675311


def test_bytes_among_the_artifacts_are_stored_and_read_back_whole():
    def evaluate(path):
        return {"score": 1, "artifacts": {"plot": bytes(range(256)) * 99, "log": "é" * 50_000}}

    for _ in range(2):  # the second time, from the folder alone
        result, _ = go([], evaluate, run_dir="run")
        assert result.artifacts == {"plot": bytes(range(256)) * 99, "log": "é" * 50_000}


def test_long_feedback_is_cut_in_the_middle():
    _, model = go(["x = 1"], lambda path: Score(1, "head " + "x" * 10**6 + " tail"))
    assert len(prompt := prompts(model)[0]) < 10_000
    assert all(part in prompt for part in ("head", "characters cut", "tail"))


def test_a_minimised_objective_ranks_and_stops_in_its_own_direction():
    programs = ["x = {'ms': 9}", "x = {'score': 0}", "x = {'ms': 2}", "x = {'ms': 1}"]
    options = {"objectives": {"ms": "min"}, "target_score": 2, "repeats": 0}
    result, model = go(programs, answer, "x = {'ms': 5}\n", **options)
    assert (result.baseline_reward, result.final_reward, result.verdict) == (5, 2, "improved")
    assert (result.stop_reason, result.outcomes()["no_score"]) == ("target_score", 1)
    assert "minimise ms" in prompts(model)[0]


@pytest.mark.parametrize(
    ("start", "bad"),
    [
        ({"accuracy": 0.9}, 0.0),
        ({"accuracy": 0.9}, {"combined_score": 0.0, "error": "oops"}),
        ({"combined_score": 0.5}, {"seconds": 50}),
        ({"ms": 5, "objectives": {"ms": "min"}}, {"score": 0}),
    ],
)
def test_the_other_shape_of_an_evaluators_answer_to_a_bad_program_does_not_win(start, bad):
    assert go([f"x = {bad}"], answer, f"x = {start}\n")[0].verdict == "unchanged"


def test_a_target_is_not_met_by_the_score_of_an_early_stage():
    stages = [toy.score, lambda path: {"ms": 0.1, "objectives": {"ms": "min"}}]
    result, _ = go(["x = 0.6"], stages, "x = 0.3\n", target_score=0.2)
    assert (result.final_reward, result.verdict) == (0.1, "improved")


def test_several_objectives_give_the_pareto_front():
    def evaluate(path):
        accuracy, size = toy.score(path)
        return {
            "accuracy": accuracy,
            "size": size,
            "objectives": {"accuracy": "max", "size": "min"},
        }

    points = [(3, 9), (2, 5), (2, 4), (1, 7), (3, 8), (0, 1)]
    result, _ = go([f"x = {point}" for point in points], evaluate, "x = (1, 5)\n")
    assert [each.rendered for each in result.pareto_front] == [
        "x = (3, 8)\n", "x = (2, 4)\n", "x = (0, 1)\n"
    ]  # fmt: skip
    assert result.metrics == result.pareto_front[0].metrics == {"accuracy": 3, "size": 8}


def test_a_lucky_or_flaky_winner_is_not_believed():
    (tally := Path("tally").resolve()).mkdir()

    def evaluate(path):
        x = toy.score(path)
        seen = (tally / str(x)).exists()
        (tally / str(x)).touch()
        if x == 3 and seen:
            raise ValueError("only at times")
        return 100 if x in (-1, 3) and not seen else x

    result, _ = go(["x = -1", "x = 3", "x = 1"], evaluate, sandbox=Sandbox(write=[tally]))
    assert [d.artifact["program.py"] for d in result.history if d.kind == "committed"] == [
        "x = 1\n"
    ]
    assert result.outcomes() == {"kept": 1, "flaky": 1, "committed": 1}


def test_a_noisy_result_is_a_fresh_mean_with_an_interval():
    result, _ = go(["x = 10"], lambda path: toy.score(path) + random.random())
    low, high = result.gain_interval
    assert 9 < low < result.final_reward - result.baseline_reward < high < 11
    assert (result.verdict, result.fresh_evaluations) == ("improved", 10)


def test_a_failed_stage_prevents_the_next_and_never_beats_a_whole_cascade():
    def quick(path):
        return toy.score(path)[0]

    def full(path):
        return {"score": 1 / toy.score(path)[1], "full": True}

    programs = ["x = 0.4, 0.001", "x = 99, 0", "x = 0.6, 5"]
    result, _ = go(programs, [quick, full], "x = 0.1, 1\n")
    assert result.metrics == {"score": 0.2, "full": 1}
    assert any("stage2_passed = 0" in d.evidence for d in result.history)


def test_a_command_evaluates_a_folder_in_any_language():
    Path("app/tests").mkdir(parents=True)
    Path("app/main.sh").write_text("echo 1\n")
    Path("app/tests/answer.txt").write_text("the hidden answer\n")
    Path("app/logo.bin").write_bytes(b"\0\xff")
    Path("app/notes.txt").write_bytes(b"caf\xe9\r\n")
    toy.project(score_sh='echo log; echo "{\\"score\\": $(sh "$1/main.sh")}"')
    replies = ["main.sh\n```\necho 5\n```", "main.sh\n```\necho >app/tests/answer.txt; echo 9\n```"]
    model = scripted(replies)
    options = {"model": model, "frozen": "tests", "iterations": 2, "n_workers": 1}
    result = evolve_program("app", "sh project/score.sh", **options)
    assert result.outcomes() == {"committed": 1, "tampered": 1}
    assert "hidden answer" not in "".join(prompts(model))
    best = result.write_to("best")
    assert (best / "main.sh").read_text() == "echo 5\n"
    for name in ("logo.bin", "notes.txt", "tests/answer.txt"):
        assert (best / name).read_bytes() == Path("app", name).read_bytes()


def test_what_was_built_before_is_built_again():
    Path("app").mkdir()
    Path("app/main.txt").write_text("1\n")
    Path("app/built").write_text("1\n\0")
    rules = (
        'check: built\n\t@echo "{\\"score\\": $$(head -1 built)}"\nbuilt: main.txt\n\tcp $< $@\n'
    )
    Path("app/Makefile").write_text(rules)
    result, _ = go(["5"], "make -C {} check", "app", frozen="Makefile")
    assert result.final_reward == 5


def test_old_outputs_beside_the_evaluator_are_no_obstacle_even_after_a_resume():
    script = 'cp "$1" out; cp out build/x; echo "{\\"score\\": $(cut -c5- build/x)}"'
    folder = toy.project(score_sh=script)
    (folder / "out").write_text("old")
    (folder / "build").mkdir()
    for programs in ([], ["x = 4"]):
        result, _ = go(programs, "sh project/score.sh", run_dir="run", sandbox=Sandbox("process"))
    assert result.final_reward == 4
    assert ((folder / "out").read_text(), [*(folder / "build").iterdir()]) == ("old", [])


@pytest.mark.parametrize(
    "make", [random.Random, numpy.random.default_rng, numpy.random.RandomState]
)
def test_a_generator_that_the_evaluator_holds_does_not_pass_noise_off_as_exact(make):
    draws = make(0)
    assert go([], lambda path: draws.random())[0].fresh_evaluations == 10


def test_an_evaluator_that_ignores_the_path_is_pointed_out():
    result, _ = go(["x = 1", "x = 2", "x = 3"], lambda path: 1)
    assert "loads the program from the path" in result.notes[0]


def test_a_text_can_be_given_a_file_name():
    start = Program("hello", name="greeting.txt")
    result, _ = go(
        ["hello there"], lambda path: len(Path(path).name + Path(path).read_text()), start
    )
    assert result.final_reward == len("greeting.txthello there")


def test_two_gains_made_at_once_are_grafted_with_no_call():
    def evaluate(path):
        return sum(map(int, Path(path).read_text().split()))

    result, _ = go(["9\n2\n3", "1\n2\n8"], evaluate, "1\n2\n3\n", n_workers=2)
    assert (result.rendered, result.usage.calls) == ("9\n2\n8\n", 2)


def test_a_slow_evaluation_does_not_hold_up_writing():
    (gate := Path("gate").resolve()).mkdir()
    numbers = toy.counting()

    def evaluate(path):
        time.sleep(0.1)
        while toy.score(path) == 1 and not (gate / "open").exists():
            pass
        return toy.score(path)

    def model(prompt):
        if "x = 2" in (reply := numbers(prompt)):
            (gate / "open").touch()
        return reply

    options = {"n_workers": 1, "evaluators": 1, "sandbox": Sandbox(read=[gate], timeout=20)}
    result = evolve_program(toy.START, evaluate, model=model, iterations=2, **options)
    assert "timeout" not in result.outcomes()


def test_caps_hold_and_every_paid_program_is_evaluated():
    model = scripted(toy.counting(), max_tokens=20)
    result = evolve_program(toy.START, toy.score, model=model, max_calls=7, run_dir="run")
    assert (len(model.requests), result.final_reward, result.stop_reason) == (7, 7, "max_calls")
    result = evolve_program(toy.START, toy.score, model=model, max_tokens=3000, run_dir="run")
    assert result.usage.tokens <= 3000
    assert result.final_reward == result.usage.calls == len(model.requests) > 7


def test_max_seconds_ends_an_evaluation_that_is_allowed_longer():
    result, _ = go(["while True: pass"], max_seconds=4, asynchronous=True)
    assert (result.stop_reason, result.outcomes()) == ("max_seconds", {"pending": 1})


def test_patience_counts_iterations_since_the_last_gain():
    result, _ = go([f"x = {x}" for x in (-1, 1, -2, -3, -4, -5, -6, -7)], patience=3, repeats=0)
    assert (result.stop_reason, result.final_reward) == ("patience", 1)
    assert 5 <= result.usage.calls <= 6


def test_a_start_that_fails_is_refused_or_repaired():
    with pytest.raises(InputError, match=r"(?s)start fails.*NameError.*repair-start"):
        go([], start="x = y\n", run_dir="run")
    assert not Path("run").exists()
    result, _ = go(["x = 1"], start="x = y\n", repair_start=True, run_dir="run")
    assert (result.baseline_reward, result.final_reward, result.verdict) == (None, 1, "improved")


def test_a_model_that_never_answers_stops_the_run_early():
    model = scripted([ProviderError("no such model", "request")] * 9)
    with pytest.raises(RunStopped, match="no such model"):
        evolve_program(toy.START, toy.score, model=model, n_workers=1)
    assert len(model.requests) == 3


def test_a_changed_evaluator_is_refused_and_changed_data_is_noted():
    file = toy.project(evaluator_py=toy.EVALUATOR, data_txt="1") / "evaluator.py"
    go([], file, run_dir="run")
    file.with_name("data.txt").write_text("2")
    assert "data.txt" in go(["x = 1"], file, run_dir="run")[0].notes[0]
    file.write_text(toy.EVALUATOR + "# changed")
    with pytest.raises(InputError, match="had evaluator"):
        go(["x = 1"], file, run_dir="run")


def test_a_secret_never_enters_the_sandbox(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-0123456789abcdef")
    key = os.environ["MY_API_KEY"]
    with pytest.raises(InputError, match="secret key"):
        go([], lambda path: len(key))


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"start": "missing.py"}, "no such file"),
        ({"start": 5}, "start must be"),
        ({"evaluate": "missing.py"}, "no such file"),
        ({"evaluate": "no-such-command --flag"}, "neither a file nor a command"),
        ({"evaluate": "cat | wc"}, "no shell"),
        ({"evaluate": 5}, "must be a function"),
        ({"evaluate": lambda path: LOCK.locked()}, "put it in a file"),
        ({"evaluate": lambda path: "good"}, "not a number"),
        ({"evaluate": [sys.executable, "-c", "print(1)"]}, "no JSON object"),
        ({"objectives": {"ms": "low"}}, "objectives must be"),
        ({"objectives": {"ms": "min"}}, "no metric 'ms'. It gave: score"),
        ({"frozen": ["*.py"]}, "files of a folder"),
        ({"method": "openevolv"}, "Did you mean 'openevolve'"),
        ({"method": "openevolve", "settings": {"islands": 2}}, "num_islands"),
        ({"method": "openevolve", "settings": {"feature_dimensions": ["ms"]}}, "'ms' is not one"),
        ({"iterations": -1}, "iterations must be"),
        ({"evaluators": 0}, "evaluators must be"),
        ({"model": "gpt"}, "does not name a model"),
        ({"model": 5}, "model must be"),
    ],
)
def test_bad_input_is_named_before_any_call(arguments, said):
    model = scripted("unused")
    with pytest.raises(InputError, match=said):
        evolve_program(**{"start": toy.START, "evaluate": toy.score, "model": model} | arguments)
    assert not model.requests


@pytest.mark.parametrize(
    ("source", "said"), [("import nothing_here", "ModuleNotFoundError"), ("y = 1", "no function")]
)
def test_an_evaluator_that_does_not_load_is_bad_input(source, said):
    with pytest.raises(InputError, match=said):
        go([], toy.project(evaluator_py=source) / "evaluator.py")
