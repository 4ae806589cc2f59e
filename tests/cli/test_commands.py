import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from evograft import SingleSlot, Task
from tests import servers, toy

UNSTEPPED = ("evolve", "rows.csv", "--model", "openai:toy", "--max-calls", "200", "--no-examples")
EVOLVE = (*UNSTEPPED, "--lockstep")


@pytest.fixture
def server(server):
    rows = "".join(f"{task.prompt},{task.gold}\n" for task in toy.tasks())
    Path("rows.csv").write_text(f"question,answer\n{rows}")
    Path("start.md").write_text("Be safe.\nBe kind.\n")
    return server


@pytest.fixture
def finished(cli, server):
    return cli(*EVOLVE, "--start", "start.md", "--run-dir", "run")


def test_a_run_ends_with_the_diff_the_gain_the_cost_and_the_next_command(finished, server):
    assert "prompt 'question', gold 'answer', scorer 'auto'" in finished.err
    assert "committed" in finished.err
    assert "\x1b" not in finished.err + finished.out
    for expected in ("+Handle red.", "0.000 -> 1.000", "95% interval", f"{server.tokens:,} tokens"):
        assert expected in finished.out
    assert "cost unknown" in finished.out
    assert finished.out.endswith("evograft apply run\n")


def test_json_is_one_object_with_the_results_fields(cli, server):
    result = json.loads(cli(*EVOLVE, "--json", "--price", "1,1").out)
    assert (result["final_reward"], result["verdict"]) == (1, "improved")
    assert result["usage"]["cost"] == pytest.approx(server.tokens / 1e6)
    assert result["outcomes"]["committed"] == 3


def test_the_anthropic_api(cli, server):
    assert "1.000" in cli(*EVOLVE, "--model", "anthropic:toy").out


def test_reading_a_run(cli, finished):
    assert "finished" in cli("status", "run").out
    assert cli("log", "run").out.count("Estimated effect") == 3
    assert "+Handle blue." in cli("diff", "run").out
    assert cli("show", "run").out == toy.git("run", "show", "stable:prompt")
    assert json.loads(cli("show", "run", "--messages").out)[-1]["content"] == "{input}"
    for verb in ("status", "log", "diff", "show"):
        assert isinstance(json.loads(cli(verb, "run", "--json").out), dict)
    assert "no run in" in cli("status", "nowhere", status=2).err


@pytest.mark.thorough
def test_the_log_shows_rejections_when_asked(cli, server):
    server.answer = lambda prompt: "<add>Be calm.</add>" if "<case>" in prompt else "no"
    cli(*EVOLVE, "--run-dir", "run")
    assert ["duplicate" in cli("log", "run", *flag).out for flag in ((), ["--all"])] == [
        False,
        True,
    ]


def test_apply_merges_with_the_users_changes(cli, finished):
    start = Path("start.md")
    start.write_bytes(b"Be very safe.\r\nBe kind.\r\nMine.\r\n")
    assert "Would write" in cli("apply", "run", "--dry-run").out
    assert b"Handle" not in start.read_bytes()
    cli("apply", "run")
    assert start.read_bytes().startswith(b"Be very safe.\r\nBe kind.\r\nMine.\r\nHandle ")
    assert "already holds" in cli("apply", "run").out
    cli("apply", "run", "--to", "new/prompt.md")
    assert Path("new/prompt.md").read_text() == cli("show", "run").out


def test_apply_never_overwrites(cli):
    toy.go(run_dir="run", strategy=SingleSlot("Old."), tasks=toy.tasks(20, ["red"]))
    Path("prompt.md").write_text("Mine.")
    assert "nothing was written" in cli("apply", "run", "--to", "prompt.md", status=1).err
    assert Path("prompt.md").read_text() == "Mine."


@pytest.mark.thorough
def test_apply_minds_the_verdict(cli):
    toy.go(run_dir="worse", held_out=[Task(f"red other {i}", "no") for i in range(15)])
    assert "--force" in cli("apply", "worse", "--to", "a.md", status=1).err
    assert not Path("a.md").exists()
    cli("apply", "worse", "--to", "a.md", "--force")
    toy.go(run_dir="unclear", held_out=[Task("red other", "yes")])
    assert "unclear" in cli("apply", "unclear", "--to", "b.md").err


@pytest.mark.thorough
def test_a_stopped_run_says_how_to_go_on(cli, server):
    server.inject(*[None] * 100, servers.QUOTA)
    assert "evograft resume 'my run'" in cli(*EVOLVE, "--run-dir", "my run", status=1).err
    assert "quota" in cli("status", "my run").out
    assert "unconfirmed" in cli("apply", "my run", "--to", "so-far.md", "--force").err
    assert "Handle" in Path("so-far.md").read_text()
    result = json.loads(cli("resume", "my run", "--json").out)
    assert (result["final_reward"], result["usage"]["calls"]) == (1, len(server.requests))


@pytest.mark.thorough
def test_an_extension_that_fails_leaves_the_result_standing(cli, server):
    cli(*EVOLVE, "--start", "start.md", "--run-dir", "run", "--max-calls", "100")
    shown = cli("show", "run").out
    assert (
        "used the model toy"
        in cli(
            *EVOLVE, "--start", "start.md", "--run-dir", "run", "--model", "openai:big", status=2
        ).err
    )
    assert "Its result stands" in cli("resume", "run").err
    server.inject(servers.QUOTA)
    assert "was 100, and is now 300" in cli("resume", "run", "--max-calls", "300", status=1).err
    assert re.search(r"(?s)stopped.*last measured.*0.000 -> 1.000", cli("status", "run").out)
    assert json.loads(cli("status", "run", "--json").out)["last_result"]["verdict"] == "improved"
    cli("apply", "run")
    assert Path("start.md").read_text() == shown
    assert "0.000 -> 1.000" in (again := cli("resume", "run").out)
    assert "used before" not in again


@pytest.mark.thorough
def test_leaving_out_the_caps_of_an_existing_run_does_not_lift_them(cli, server):
    command = "evolve", "rows.csv", "--model", "openai:toy", "--run-dir", "run"
    assert "could not be spent" in cli(*command, "--max-tokens", "9000").out
    paid = len(server.requests)
    cli(*command)
    assert len(server.requests) == paid


@pytest.mark.thorough
def test_resume_takes_the_price_that_was_missing(cli, server):
    assert "--price" in cli(*EVOLVE, "--max-cost", "5", "--run-dir", "run", status=2).err
    assert "improved" in cli("resume", "run", "--price", "1,1").out


@pytest.mark.thorough
def test_unanswered_attempts_are_not_called_free(cli, server):
    server.inject(servers.DROP)
    assert "If the unanswered attempts were billed" in cli(*EVOLVE, "--price", "1,1").out


def test_resume_extends_even_after_apply_but_not_on_changed_data(cli, finished):
    cli("apply", "run")
    assert "was 200, and is now 300" in cli("resume", "run", "--max-calls", "300").err
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace("red item 3,", "red item 3b,"))
    assert "task 4" in cli("resume", "run", status=2).err


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_saves_the_run(cli, server, how):
    server.inject(*[None] * 30, servers.STALL)
    server.answer = lambda prompt: time.sleep(0.02) or toy.answer(prompt)
    command = [sys.executable, "-m", "evograft", *UNSTEPPED, "--run-dir", "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while len(server.requests) <= 30 and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(how)
        assert "evograft resume run" in process.communicate()[1]
    assert process.returncode == 130
    server.answer = toy.answer
    assert json.loads(cli("resume", "run", "--json").out)["usage"]["calls"] == len(server.requests)


def test_a_dry_run_shows_the_plan_and_a_prompt_with_no_call(cli, server):
    printed = cli(*EVOLVE, "--dry-run", "--start", "start.md").out
    assert "36 to measure the start and the result on 18 sealed tasks" in printed
    assert re.search(r"Total +(199|200) +[\d,]+ +unknown", printed)
    assert re.search(r"Be kind.\n\n\w+ item \d+", printed)
    assert not server.requests
    assert not Path(".evograft").exists()


def test_the_log_lists_an_edit_that_is_still_untested(cli):
    def stop_at_a_proposal(event):
        if event.decision and event.decision.kind == "proposed":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        toy.go(run_dir="run", on_event=stop_at_a_proposal)
    undecided = json.loads(cli("log", "run", "--all", "--json").out)["undecided"]
    listed = cli("log", "run", "--all").out.partition("These are undecided")[2]
    assert undecided and all(each["summary"] in listed for each in undecided)
    assert "These are undecided" not in cli("log", "run").out


def test_the_plan_counts_the_judges_calls(cli, server):
    server.answer = lambda prompt: "Score: 7" if "Score: N" in prompt else toy.answer(prompt)
    printed = cli(*EVOLVE, "--score", "judge", "--max-calls", 100)
    assert "10 to measure the start and the result on 5 sealed tasks" in printed.err


def test_a_dry_run_itemises_what_a_cost_cap_buys(cli, server):
    flags = "--model", "openai:toy", "--price", "10,10", "--max-cost", "0.5", "--dry-run", "--json"
    items = json.loads(cli("evolve", "rows.csv", *flags).out)["estimate"]
    total = items.pop("total")
    assert 0.4 < total["cost"] < 0.5 - 256 * 10 / 1e6  # the least hold of one reply stays free
    assert total["tokens"] == pytest.approx(total["cost"] * 1e6 / 10, rel=0.001)
    assert total["calls"] == sum(item["calls"] for item in items.values())
    flags += "--score", "judge", "--max-cost", "1"  # enough to judge every sealed task
    judged = json.loads(cli("evolve", "rows.csv", *flags).out)["estimate"]
    assert judged["sealed"]["calls"] == 2 * items["sealed"]["calls"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("evolve", "gone.csv"), "gone.csv"),
        (("evolve", "empty.csv"), "empty.csv"),
        ((*EVOLVE, "--gold", "anwser"), "Did you mean 'answer'"),
        ((*EVOLVE, "--max-calls", "8"), "too small to buy a result"),
        ((*EVOLVE, "--max-tokens", "500"), "too small to buy a result"),
        ((*EVOLVE, "--max-cost", "5"), "max_cost cannot be kept"),
        ((*EVOLVE, "--max-tokens", "500", "--dry-run"), "too small to buy a result"),
        ((*EVOLVE, "--start", "strat.md"), "strat.md"),
        ((*EVOLVE, "--start", "My Prompts/my start.md"), "no such file"),
        ((*EVOLVE, "--model", "gpt"), "openai:NAME"),
        ((*EVOLVE, "--score", "exactly"), "Did you mean 'exact'"),
        ((*EVOLVE, "--price", "cheap"), "--price"),
    ],
)
def test_bad_input_gives_one_message_before_any_call(cli, server, arguments, message):
    Path("empty.csv").write_text("question,answer\n")
    printed = cli(*arguments, status=2)
    assert printed.err.count("Error: ") == 1
    assert message in printed.err
    assert not server.requests


def test_a_missing_key_or_git(cli, server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert "Install git" in cli(*EVOLVE, status=2).err
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert "ANTHROPIC_API_KEY" in cli(*EVOLVE, "--model", "anthropic:toy", status=2).err
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert "OPENAI_API_KEY" in cli(*EVOLVE, "--dry-run", status=2).err
    assert not server.requests


def test_a_config_file_sets_flags_and_a_flag_wins(cli, server):
    Path("evograft.toml").write_text(
        'data = "rows.csv"\nmodel = "openai:toy"\nmax-calls = 100\nstart = "start.md"\n'
        'protect = ["Be safe."]\ndry_run = true\njson = true\n',
        encoding="utf-8-sig",
    )
    plan = json.loads(cli("evolve", "--workers", "2", "--max-calls", "150").out)
    assert (plan["limits"]["max_calls"], plan["limits"]["n_workers"]) == (150, 2)
    assert plan["prompt"].startswith("Be safe.")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_cals = 5", "Did you mean 'max_calls'"),
        ("max_calls = 5.5", "whole number"),
        ("model = openai:toy", "line 1"),
        ("a = " + "[" * 100_000, "too deep"),
    ],
    ids=["key", "type", "syntax", "depth"],
)
def test_a_bad_config_file(cli, server, text, message):
    Path("evograft.toml").write_text(text)
    assert message in cli(*EVOLVE, status=2).err


def test_model_text_cannot_drive_the_terminal(cli):
    toy.go(run_dir="run", propose=lambda _, task, *__: f"{toy.rule(task)} \x1b]0;x\x07[bold]")
    for verb in ("log", "diff"):
        assert "\\x1b]0;x\\x07[bold]" in cli(verb, "run").out


def test_the_demo_is_simulated_and_real(cli):
    printed = cli("demo", "--json")
    result = json.loads(printed.out)
    assert "simulated" in printed.err
    assert (result["simulated"], result["verdict"]) == (True, "improved")
    assert toy.git(result["run_dir"], "show", "stable:prompt") == result["rendered"]
