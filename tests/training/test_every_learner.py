"""What every method that trains has to do, and what is particular to each."""

import json
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from evograft import InputError, Task, evolve, scorer
from evograft.demos import tiny_shop, tiny_sums
from evograft.environments.shop import Shop
from evograft.methods.registry import METHODS, get_method
from evograft.methods.weights.early_experience import PREDICT_RESULT
from tests.training.classroom import as_file, demo, orders

pytestmark = pytest.mark.slow
NAMES = [name for name in METHODS if get_method(name).trains != "never"]
IN_THE_SHOP = "agentevolver", "early-experience"


@pytest.mark.parametrize("name", NAMES)
def test_its_demo_trains_and_says_what_is_not_real(name, cli):
    printed = cli("demo", "--method", name, "--json", "--run-dir", "run")
    result = json.loads(printed.out)
    assert result["verdict"] == "improved"
    assert bool(result["adapter"]) == (name != "ttt")
    assert "tiny network" in printed.err
    cli("report", "run", "--output", "page.html")
    assert "tiny network" in Path("page.html").read_text()


def flags(name):
    settings = {"updates": 3, "learning_rate": 0.005}
    source = f"{as_file(tiny_sums.tasks())} --score number --model local:{tiny_sums.folder()}"
    if name in IN_THE_SHOP:
        source = f"--env shop --max-steps 4 --model local:{tiny_shop.folder()} --tool-calls text"
        settings |= {"validation": 8}
    if name == "agentevolver":
        settings |= {"explorations": 2, "pool_tasks": 2, "embedder": "none"}
    if name in ("ttt", "sia"):
        settings = {"embedder": "none"} if name == "ttt" else {"round": 40, "patience": 2}
    given = [f"--setting={key}={value}" for key, value in settings.items()]
    usual = "--reflector openai:toy --reply-tokens 32 --max-calls 3000 --run-dir run"
    return ["evolve", *f"{source} --method {name} {usual}".split(), *given]


@pytest.mark.parametrize("name", [name for name in NAMES if name != "grpo"])
def test_it_runs_from_the_command_line_through_a_kill(name, cli, server):
    def is_midway():
        if name != "ttt":
            return bool(orders("run"))
        return Path("run/ledger").exists() and json.loads(status().out)["usage"]["calls"] > 5

    def status():
        return cli("status", "run", "--json")

    teacher = tiny_shop.SimulatedShopTeacher(0) if name in IN_THE_SHOP else lambda _: tiny_sums.RULE
    server.answer = teacher
    with subprocess.Popen([sys.executable, "-m", "evograft", *flags(name)]) as process:
        while process.poll() is None and not is_midway():
            time.sleep(0.02)
        process.kill()
    assert json.loads(status().out)["state"] == "stopped"
    before = json.loads(cli("log", "run", "--all", "--json").out)["history"]
    result = json.loads(cli("resume", "run", "--json").out)
    assert json.loads(cli("log", "run", "--all", "--json").out)["history"][: len(before)] == before
    practised = sum(int(note.split()[0]) for note in result["notes"] if "practised" in note)
    assert result["sealed_tasks"] + practised >= 30
    assert result["stop_reason"] in ("finished", "patience")
    assert result["usage"]["lost"] <= 16


@pytest.mark.parametrize("name", ["self-training", "ttrl", "r-zero", "agent0", "absolute-zero"])
def test_corrupting_the_gold_changes_nothing_in_training(name):
    given = demo(name, updates=3, measure_every=1)
    if name == "self-training":
        given["settings"]["batch"] = 16
    corrupted = [replace(task, gold=19 + n % 5) for n, task in enumerate(given["tasks"])]
    true = evolve(**given, run_dir="true")
    false = evolve(**given | {"tasks": corrupted}, run_dir="false")
    assert len(orders("true")) >= 2
    assert orders("true") == orders("false")
    assert true.baseline_reward != false.baseline_reward


def test_with_no_gold_it_reports_agreement_and_says_that_it_is_not_accuracy(cli):
    usual = f"evolve {as_file(tiny_sums.tasks(), gold=False)} --model local:{tiny_sums.folder()}"
    usual += " --method self-training --max-calls 3000 --setting learning_rate=0.005"
    printed = cli(*usual.split(), "--setting=agreement=0.5", "--run-dir", "run")
    assert all(
        part in printed.out for part in ("Agreement ", "not accuracy", "Accuracy is unknown")
    )
    assert "Score " not in printed.out
    result = json.loads(cli("status", "run", "--json").out)
    assert result["measure"] == "agreement"
    assert 0 < result["baseline_reward"] < result["final_reward"]
    cli("report", "run", "--output", "page.html")
    assert "mean agreement" in Path("page.html").read_text()

    Path("held.csv").write_text("question,answer\nWhat is 1 plus 1?,2\nWhat is 2 plus 5?,7")
    labels = "--setting", "labels=adding, guessing"
    scored = json.loads(cli(*usual.split(), *labels, "--held-out", "held.csv", "--json").out)
    assert (scored["measure"], scored["sealed_tasks"]) == ("reward", 2)


def test_self_play_needs_no_file_at_all(cli):
    usual = f"evolve --method absolute-zero --model local:{tiny_sums.folder()} --setting updates=1"
    assert "No task was given" in cli(*usual.split(), "--run-dir", "run").out
    ((update, examples),) = orders("run")
    assert update.beta == 0
    groups = {}
    for each in examples:
        asked = each.chat[0]["content"].rpartition("Reply like this")[0].rsplit("\n", 1)[-1]
        groups.setdefault(asked, []).append(each.advantage)
    assert len(groups) == 6
    assert all(sum(each) == pytest.approx(0, abs=1e-4) for each in groups.values())


def test_r_zero_trains_two_adapters_and_its_solver_only_where_it_is_unsure():
    result = evolve(**demo("r-zero", updates=2, batch=16), run_dir="run")
    (_, asking), (_, solving) = orders("run")
    assert all("question" in each.chat[0]["content"] for each in asking)
    assert sum(each.kind == "proposed" for each in result.history) == 1
    for start in range(0, len(solving), 9):
        group = solving[start : start + 9]
        assert 3 <= (winners := sum(each.advantage > 0 for each in group)) <= 7
        assert (
            max(Counter(e.reply.split()[-1] for e in group if e.advantage < 0).values()) < winners
        )


def test_agent0_runs_its_solvers_python_in_the_sandbox_and_never_trains_on_the_output():
    evolve(**demo("agent0", updates=2), run_dir="run")
    later = [each for each in orders("run")[1][1] if len(each.chat) > 1]
    assert later
    for each in later:
        expression = each.chat[1]["content"].split("'")[1]
        assert each.chat[2]["content"] == f"Result: {sum(map(int, expression.split('+')))}"
        assert "Result" not in each.reply


def test_spin_prefers_the_gold_to_the_models_own_and_starts_each_round_at_ln_2():
    result = evolve(**demo("spin", updates=2, batch=8), run_dir="run")
    losses = [each.summary.split()[-1] for each in result.history if each.kind == "proposed"]
    assert losses == ["0.6931", "0.6931"]
    update, pairs = orders("run")[1]
    assert (update.loss, update.optimiser, update.beta) == ("preference", "RMSprop", 0.1)
    assert all(each.reply.startswith("adding") and each.worse != each.reply for each in pairs)


def test_early_experience_learns_what_other_calls_lead_to_from_the_same_state():
    tasks = [task for task in Shop().tasks() if task.prompt.startswith("Refund")]
    given = demo("early-experience", updates=1, batch=6, variant="both", expert=None)
    evolve(**given | {"tasks": tasks, "held_out": None}, run_dir="run")
    (_, foreseen), (_, imitated) = orders("run")
    assert all(each.chat[-1]["content"] == PREDICT_RESULT for each in foreseen)
    refunds = [each for each in foreseen if "refund_order" in each.chat[-2]["content"]]
    assert {"refunded" in each.reply for each in refunds if len(each.chat) == 5} >= {True}
    looks = [each for each in foreseen if "find_orders" in each.chat[-2]["content"]]
    assert any('"delivered"' in each.reply for each in looks if len(each.chat) == 3)
    explained = [each for each in imitated if each.reply.startswith("To refund")]
    assert len(imitated) - len(explained) == 6 * 3
    assert explained
    assert all(each.reply.splitlines()[1].startswith("Call: re") for each in explained)


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("sia", {"settings": {"learner": "gepa"}}, "no learner 'gepa'"),
        ("sia", {"settings": {"learner_settings": {"grup": 2}}}, "group"),
        ("self-training", {"settings": {"labels": "one"}}, "two or more"),
        ("spin", {"tasks": [Task("a"), Task("b")], "reward": lambda *_: 1}, "gold answer"),
        ("ttt", {"tasks": [Task(c, 1, fields={"demonstrations": "?"}) for c in "ab"]}, "JSON like"),
        (
            "early-experience",
            {"settings": {}, "reward": scorer("exact"), "tasks": tiny_sums.tasks()},
            "demonstrations",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_a_call(name, change, said):
    with pytest.raises(InputError, match=said):
        evolve(**demo(name) | change)
    assert not Path(".evograft").exists()
