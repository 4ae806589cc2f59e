"""`evograft eval` and `evaluate`, against a model on loopback."""

import json
import signal
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from evograft import InputError, Output, Price, Task, evaluate, scripted
from evograft.engine.result import summary_rows
from evograft.models import ProviderError
from tests import toy
from tests.apps.test_gateway import CLIENT
from tests.training.classroom import as_file

OLD, NEW = "Handle red.", "Handle green. Handle blue."
BOTH = "--start", "old.md", "--against", "new.md"


@pytest.fixture(autouse=True)
def project():
    as_file(toy.tasks())
    Path("old.md").write_text(OLD)
    Path("new.md").write_text(NEW)


@pytest.fixture
def measure(cli, server):
    def call(*flags, status=0):
        model = () if "--model" in flags else ("--model", "openai:toy")
        return json.loads(cli("eval", "tasks.csv", *model, *flags, "--json", status=status).out)

    return call


def with_functions(**changes):
    usual = {"tasks": toy.tasks(), "reward": toy.reward, "run": toy.run, "start": OLD}
    return evaluate(**usual | changes)


def test_one_start_is_scored_on_every_row_with_an_exact_interval():
    result = with_functions()
    (score,) = result.scores
    assert (score.rows, score.unanswered, result.usage.calls) == (60, 0, 60)
    assert score.score == result.final_reward == pytest.approx(1 / 3)
    assert score.interval == pytest.approx((0.2169, 0.4669), abs=0.002)  # Clopper and Pearson's
    assert (result.passed, result.gain_interval, result.changed_rows) == (None, None, ())


@pytest.mark.thorough
def test_there_is_no_default_cap():
    assert with_functions(tasks=iter(toy.tasks(400)), against=NEW).usage.calls == 800


@pytest.mark.thorough
def test_a_comparison_has_the_fields_of_a_result(measure, server):
    found = measure(*BOTH, "--price", "1,2")
    assert (found["baseline_reward"], found["final_reward"]) == pytest.approx((1 / 3, 2 / 3))
    assert (found["verdict"], found["sealed_tasks"], found["rendered"]) == ("improved", 60, NEW)
    assert 0 < found["gain_interval"][0] < 1 / 3 < found["gain_interval"][1]
    assert (found["usage"]["calls"], found["usage"]["tokens"]) == (120, server.tokens)
    assert sum(each["tokens"] for each in found["scores"]) == server.tokens
    assert sum(each["cost"] for each in found["scores"]) == pytest.approx(found["usage"]["cost"])
    assert Counter(each["change"] for each in found["changed_rows"]) == {"fixed": 40, "broken": 20}
    assert found["changed_rows"][0] == {
        "row": 1, "change": "broken", "variant": 1, "prompt": "red item 0", "gold": "yes",
        "baseline_output": "yes", "final_output": "no", "baseline_reward": 1, "final_reward": 0,
    }  # fmt: skip
    assert len(Path(found["run_dir"], "rows.jsonl").read_text().splitlines()) == 120


def test_the_same_start_twice_is_run_twice():
    result = with_functions(against=OLD)
    assert (result.usage.calls, result.verdict) == (120, "unclear")
    assert [each.name for each in result.scores] == ["--start", "--against"]


def test_weights_and_slices_count():
    tasks = [
        replace(t, weight=1 + 7 * ("red" in t.prompt), slices=toy.colour(t)) for t in toy.tasks()
    ]
    result = with_functions(tasks=tasks, against=NEW)
    assert (result.baseline_reward, result.final_reward) == pytest.approx((0.8, 0.2))
    assert result.verdict == "worse"
    assert [(s.name, s.tasks, s.baseline, s.final) for s in result.slices] == [
        ("blue", 20, 0, 1), ("green", 20, 0, 1), ("red", 20, 1, 0),
    ]  # fmt: skip


def test_skewed_labels_count_equally_as_in_a_search():
    tasks = [Task(f"item {n}", "no" if n < 10 else "yes") for n in range(100)]
    result = with_functions(tasks=tasks, run=lambda *_: "yes", fail_under=0.8)
    assert (result.final_reward, result.passed) == (0.5, False)


def test_several_models_have_their_own_cost_and_one_judge():
    asked = toy.Counted(lambda prompt: "Score: 10" if "right" in prompt.lower() else "yes")
    other = toy.Counted(lambda prompt: "no")
    models = scripted(asked), scripted(other)
    result = evaluate(toy.tasks(12), "judge", model=models, start=OLD)
    assert (len(asked.calls), len(other.calls)) == (12 + 24, 12)
    assert 0 < sum(each.tokens for each in result.scores) < result.usage.tokens / 2
    assert result.scores[1].baseline == 0


@pytest.mark.thorough
def test_several_models_give_a_table(cli, server):
    models = "--model", "openai:toy", "--model", "anthropic:big"
    assert "a --price for each" in cli("eval", "tasks.csv", *models, "--price", "1,1", status=2).err
    flags = "eval", "tasks.csv", *BOTH, *models, "--price", "1,1", "--price", "10,10"
    printed = cli(*flags, "--api-base", server.url, "--run-dir", "run").out
    assert "improved: new.md with anthropic:big is better than old.md with anthropic:big" in printed
    scores = json.loads(cli("resume", "run", "--json").out)["scores"]
    assert [(e["start"], e["model"], e["baseline"]) for e in scores] == [
        ("old.md", "openai:toy", None), ("new.md", "openai:toy", 0),
        ("old.md", "anthropic:big", 0), ("new.md", "anthropic:big", 2),
    ]  # fmt: skip
    assert scores[3]["cost"] == pytest.approx(10 * scores[1]["cost"])
    assert len(server.requests) == 4 * 60 + 1  # the second model is tried first


@pytest.mark.thorough
def test_fail_under_applies_to_the_new_version(measure, cli, server):
    assert measure(*BOTH, "--fail-under", 2 / 3, "--run-dir", "run")["passed"] is True
    assert measure(*BOTH, "--fail-under", 0.7, "--run-dir", "run", status=1)["passed"] is False
    assert "FAILED: new.md is under 0.7" in cli("resume", "run", status=1).out
    assert len(server.requests) == 120
    assert "from 0 to 1" in cli("eval", "tasks.csv", "--fail-under", 80, status=2).err


def test_rows_with_no_answer_cannot_pass_and_a_resume_asks_again():
    down = {f"red item {n}" for n in (0, 3, 6)}

    def run(rendered, task):
        if task.prompt in down and rendered != OLD:
            raise ProviderError("overloaded", kind="transient")
        return "yes"

    options = {"run": run, "against": NEW, "fail_under": 0.99, "run_dir": "run"}
    first = with_functions(**options)
    assert (first.scores[1].score, first.scores[1].unanswered, first.passed) == (1, 3, False)
    assert first.gain_interval[0] < -0.1
    assert "3 of the 60 rows got no answer" in first.notes[0]
    down.clear()
    again = with_functions(**options)
    assert (again.passed, again.usage.calls - first.usage.calls) == (True, 3)


@pytest.mark.thorough
@pytest.mark.parametrize(("cap", "size"), [("max-calls", 11), ("max-tokens", 500)])
def test_a_cap_leaves_a_sample_that_a_resume_completes(measure, cli, server, cap, size):
    flags = f"--{cap}", size, "--reply-tokens", 20, "--fail-under", 0.6, "--run-dir", "run"
    found = measure(*BOTH, *flags, status=1)
    assert found["usage"][cap[4:]] <= size
    assert found["stop_reason"] == cap.replace("-", "_")
    assert 5 <= found["sealed_tasks"] < 60
    assert "A cap left out" in found["notes"][0]
    Path("new.md").unlink()
    whole = json.loads(cli("resume", "run", f"--{cap}", 10**6, "--json").out)
    assert (whole["sealed_tasks"], whole["passed"], len(server.requests)) == (60, True, 120)


@pytest.mark.thorough
def test_a_kill_repeats_no_answered_request(cli, server):
    arrived, release = threading.Semaphore(0), threading.Event()

    def answer(prompt):
        if server.answered >= 50 and not release.is_set():
            arrived.release()
            release.wait()
        return toy.answer(prompt)

    server.answer = answer
    flags = (
        *BOTH,
        "--model",
        "openai:a",
        "--model",
        "openai:b",
        "--workers",
        "4",
        "--run-dir",
        "run",
    )
    with subprocess.Popen([sys.executable, "-m", "evograft", "eval", "tasks.csv", *flags]) as child:
        try:
            assert all(arrived.acquire(timeout=120) for _ in range(4))
        finally:
            child.send_signal(signal.SIGKILL)
    release.set()
    assert "stopped" in cli("status", "run").out
    assert "Stopped early" in Path(cli("report", "run").out.strip()).read_text()
    found = json.loads(cli("resume", "run", "--json").out)
    assert [each["rows"] for each in found["scores"]] == [60] * 4
    assert len(server.requests) == 240 + 1 + 4  # a probe, and the four that were cut off
    assert not any("mix" in note for note in found["notes"])


def test_a_dry_run_makes_no_call(measure, server):
    found = measure(*BOTH, "--price", "1,2", "--dry-run")
    assert {k: v["calls"] for k, v in found["estimate"].items()} == {
        "old.md": 60, "new.md": 60, "total": 120,
    }  # fmt: skip
    assert "Measuring 60 rows takes 120 answers" in found["plan"]
    assert "sealed" not in found["plan"]
    assert not (server.requests or Path(".evograft").exists())


@pytest.mark.thorough
def test_evolve_and_eval_share_a_settings_file_and_nothing_else(cli, server):
    Path("evograft.toml").write_text(
        'data = "tasks.csv"\nstart = "old.md"\nmodel = "openai:toy"\nprice = "1,1"\nrounds = 1\n'
        'fail_under = 0.3\nrun_dir = "search"\n'
    )
    printed = cli("eval", "--model", "openai:other", "--model", "openai:toy", "--json")
    assert "except rounds, run_dir." in printed.err
    found = json.loads(printed.out)
    assert [each["cost"] is None for each in found["scores"]] == [True, False]
    assert "is an eval" in cli("apply", found["run_dir"], status=2).err
    assert "is an eval" in cli("evolve", "--from", found["run_dir"], status=2).err
    assert "is an eval" in cli("audit", found["run_dir"], status=2).err
    assert "latest" not in cli("apply", "nowhere", status=2).err
    assert not Path(".evograft/splits").exists()
    assert json.loads(cli("evolve", "--lockstep", "--json").out)["earlier_runs"] == 0
    assert "had method 'default'" in cli("eval", "--run-dir", "search", status=2).err
    cli("apply", "search")
    assert "learned from 42 of these rows" in cli("eval").out


@pytest.mark.thorough
def test_two_folders_are_compared_by_a_command(cli, server):
    for name, colours in (("a", "red"), ("b", "red green")):
        Path(name).mkdir()
        Path(name, "colours.txt").write_text(colours)
        Path(name, "app.py").write_text(
            "print('yes' if input().split()[0] in open('colours.txt').read() else 'no')"
        )
    as_file(toy.tasks(6))
    flags = "--start", "a", "--against", "b", "--run-cmd", "python app.py", "--run-dir", "run"
    cli("eval", "tasks.csv", *flags, "--max-calls", 5)
    found = json.loads(cli("resume", "run", "--max-calls", 12, "--json").out)
    assert (found["baseline_reward"], found["final_reward"]) == pytest.approx((1 / 3, 2 / 3))
    assert "+red green" in cli("diff", "run").out


@pytest.mark.thorough
def test_an_app_is_metered_on_its_own_model_or_on_each_that_is_named(cli, server):
    as_file(toy.tasks(3))
    for name, prompt in (("a", OLD), ("b", NEW)):
        Path(name).mkdir()
        Path(name, "app.py").write_text(f"{CLIENT}print(ask('{prompt} ' + input(), '{name}'))")
    flags = "eval", "tasks.csv", "--start", "a", "--run-cmd", "python app.py", "--json"
    assert "Name its provider with --model" in cli(*flags, status=1).err
    own = *flags, "--against", "b", "--model", "openai:toy", "--workers", 1, "--run-dir", "run"
    cli(*own, "--max-calls", 2)
    found = json.loads(cli("resume", "run", "--max-calls", 20, "--json").out)
    assert [(e["model"], round(3 * e["score"])) for e in found["scores"]] == [(None, 1), (None, 2)]
    assert (found["usage"]["tokens"], found["notes"]) == (server.tokens, [])
    server.requests.clear()
    found = json.loads(cli(*flags, "--model", "openai:x", "--model", "openai:y").out)
    assert [e["model"] for e in found["scores"] if e["tokens"]] == ["openai:x", "openai:y"]
    assert {each.body["model"] for each in server.requests} == {"x", "y"}


def test_each_version_is_sent_the_columns_that_it_has_no_slot_for(measure, server):
    rows = [f"item {n},a long passage about {n},yes" for n in range(3)]
    Path("tasks.csv").write_text("\n".join(["question,context,answer", *rows]))
    server.answer = lambda prompt: "yes"
    measure("--start", "Answer.", "--against", "Use {context} for {question}")
    assert [each.prompt.count("a long passage") for each in server.requests] == [1] * 6


@pytest.mark.thorough
@pytest.mark.parametrize("how", [("--env", "shop"), ("tasks.csv", "--solver", "self-refine")])
def test_an_agent_and_a_solver_are_measured(cli, server, how):
    server.answer = lambda prompt: "yes"
    found = json.loads(
        cli("eval", *how, *BOTH, "--model", "openai:toy", "--max-calls", 60, "--json").out
    )
    assert found["sealed_tasks"] > 1
    assert 0 < sum(each["tokens"] for each in found["scores"]) <= server.tokens


def test_a_function_reports_its_own_cost():
    def run(rendered, task):
        return Output("yes", usage={"tokens": len(rendered), "cost": 0.5})

    scores = with_functions(run=run, against=NEW).scores
    assert [(e.tokens, e.cost) for e in scores] == [(60 * len(OLD), 30), (60 * len(NEW), 30)]


def test_the_options_of_a_search_are_refused():
    with pytest.raises(TypeError, match="rounds"):
        with_functions(rounds=3)
    with pytest.raises(InputError, match="a --price for each"):
        evaluate(toy.tasks(), model=["openai:a", "openai:b"], price=Price(1, 1))


@pytest.mark.thorough
def test_the_report_shows_the_scores_and_the_changed_rows_as_text(cli):
    result = with_functions(
        run=lambda *given: toy.run(*given).replace("no", "<script>"), against=NEW
    )
    page = Path(cli("report", result.run_dir).out.strip()).read_text()
    assert ("<script>" in page, "&lt;script&gt;" in page) == (False, True)
    assert all(each in page for each in ("Improved", "0.333", "0.667", "red item 0"))
    assert "search" not in page.partition("<body>")[2]
    assert "40 rows fixed and 20 broken" in cli("status", result.run_dir).out


def test_a_changed_row_with_the_same_answer_shows_its_rewards():
    def reward(task, output):
        return output.data == NEW

    def run(text, task):
        return Output("", data=text)

    result = evaluate(toy.tasks(3), reward, run=run, start=OLD, against=NEW)
    assert "'red item 0': reward 0 -> 1" in str(summary_rows(result))
