"""An option is declared once, and means the same in Python, on the command line and in a file."""

from __future__ import annotations

import inspect
import json
from dataclasses import dataclass
from pathlib import Path

import click
import pytest

from evograft import InputError, LLMAgent, SingleSlot, evolve, evolve_program, scorer, scripted
from evograft.build import build
from evograft.cli.app import app
from evograft.cli.flags import config_flags, saved_flags, settings_flag
from evograft.config import ProgramRunConfig, TaskRunConfig, flag_name, option
from evograft.engine.result import read_run
from evograft.environments import Shop
from evograft.integrations import mcp
from tests import toy
from tests.programs import toy as programs
from tests.training.classroom import as_file


def decisions(run_dir):
    return [(each.decision.kind, each.decision.summary) for each in read_run(Path(run_dir)).history]


@pytest.mark.parametrize(
    ("config", "function", "command"),
    [(TaskRunConfig, evolve, "evolve"), (ProgramRunConfig, evolve_program, "program")],
)
def test_every_flag_is_an_argument_with_the_same_default(config, function, command):
    parameters = inspect.signature(function).parameters
    context = app.commands[command].make_context(command, ["a", "b"][: 1 + (command == "program")])
    from_flags = config(**config.parse_flags(context.params))
    for field, declared in config.options():
        if not declared.positional:
            assert flag_name(field) in context.params
            assert getattr(from_flags, field.name) == parameters[field.name].default


def test_a_new_option_is_one_field():
    @dataclass(frozen=True, kw_only=True)
    class Extended(TaskRunConfig):
        top_k: int = option(5, "N", "Passages to fetch.", span=(1, 9), resume=True, identity="k")

    command = click.command()(config_flags(Extended)(settings_flag("config", "")(lambda **_: None)))
    resume = click.command()(config_flags(Extended, only_resumable=True)(lambda **_: None))
    Path("evograft.toml").write_text("top_k = 7")
    flags = command.make_context("new", []).params
    assert (
        Extended(**Extended.parse_flags(flags)).top_k == saved_flags(Extended, flags)["top_k"] == 7
    )
    assert resume.make_context("resume", ["--top-k", "2"]).params["top_k"] == 2
    assert "- top_k (N): Passages to fetch. Default: 5." in mcp.describe_settings(command)

    older = toy.go(run_dir="older")
    assert build(Extended(**toy.arguments(run_dir="new"))).identity["k"] == 5
    assert "k" not in build(Extended(**toy.arguments(run_dir=older.run_dir))).identity
    assert build(Extended(**toy.arguments(run_dir=older.run_dir), top_k=6)).identity["k"] == 6
    with pytest.raises(InputError, match="top_k must be a whole number from 1 to 9"):
        build(Extended(**toy.arguments(), top_k=10))


def test_python_and_the_command_make_the_same_run_on_tasks(cli, server):
    data = as_file(toy.tasks())
    flags = "--model", "openai:toy", "--max-calls", 60, "--lockstep", "--json"
    printed = json.loads(cli("evolve", data, *flags, "--run-dir", "command").out)
    requests = [*server.requests]
    result = evolve(data, model="openai:toy", max_calls=60, asynchronous=False, run_dir="python")
    assert result.rendered == printed["rendered"] != result.start["prompt"]
    assert decisions("python") == decisions("command")
    assert len(server.requests) == 2 * len(requests)


@pytest.mark.thorough
def test_python_and_the_command_make_the_same_run_of_a_program(cli, server):
    server.answer = programs.add_one
    programs.project(start_py=programs.START, evaluator_py=programs.EVALUATOR)
    files = "project/start.py", "project/evaluator.py"
    cli("program", *files, "--model", "openai:toy", "-i", 3, "--lockstep", "--run-dir", "command")
    evolve_program(*files, model="openai:toy", iterations=3, asynchronous=False, run_dir="python")
    assert decisions("python") == decisions("command") != []


def test_a_run_with_no_limit_gets_the_default_budget_or_keeps_its_own():
    assert build(TaskRunConfig(**toy.arguments(max_calls=None))).limits.max_calls == 600
    first = toy.go(max_calls=40, run_dir="run")
    again = toy.go(max_calls=None, run_dir="run")
    assert again.usage.calls == first.usage.calls <= 40


def test_a_reflector_can_be_named_beside_your_own_run(server):
    result = toy.go(propose=None, reflector="openai:toy", strategy=None, start="Be safe.")
    assert "Handle red." in result.rendered
    assert result.rendered.startswith("Be safe.")


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"model": "openai:toy"}, "model= has no effect with your own agent= or run="),
        ({"allow_network": True}, "allow_network= has no effect"),
        ({"goal": "Be brief."}, "goal= has no effect with your own agent= or propose="),
        ({"protect": ["Be"]}, "protect= has no effect with your own strategy="),
        ({"gold": "answer"}, "gold= has no effect with a list of tasks"),
        ({"run": None, "propose": None}, 'Give model="openai:NAME"'),
        ({"reward": "judge"}, "The judge needs a model"),
        ({"strategy": None, "start": "promt.md"}, "promt.md"),
        (
            {"run": None, "propose": None, "model": scripted("yes"), "reply_tokens": 5},
            "max_tokens is for a model that is named",
        ),
        (
            {"run": None, "agent": LLMAgent(scripted("yes")), "strategy": SingleSlot(), "env": "x"},
            "env= has no effect",
        ),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(changes, said):
    with pytest.raises(InputError, match=said):
        toy.go(**changes)
    assert not Path(".evograft").exists()


def test_what_only_the_commands_set_is_no_argument():
    with pytest.raises(TypeError, match=r"evolve.* 'resumed'"):
        toy.go(resumed=True)


def test_a_resume_cannot_drop_the_command_that_answered():
    recorded = {"seed": 0, "--run-cmd": "python answer.py"}
    assert TaskRunConfig().identity(recorded) == {"seed": 0, "--run-cmd": None}


@pytest.mark.thorough
def test_a_method_with_a_memory_repeats_in_lockstep(cli):
    for folder in "ab":
        cli("demo", "--method", "mlevolve", "--lockstep", "--run-dir", folder)
    assert decisions("a") == decisions("b")


def test_a_run_that_saved_the_choice_scorers_caches_resumes(monkeypatch):
    choice = scorer("choice", choices=["yes", "no"])
    saved = "choice(choices=['yes', 'no'], _labels={'yes': 'yes', 'no': 'no'}, _are_letters=False)"
    with monkeypatch.context() as patch:
        patch.setattr(type(choice), "identity", saved)
        first = toy.go(reward=choice, max_calls=40, run_dir="run")
    assert toy.go(reward=choice, max_calls=80, run_dir="run").usage.calls > first.usage.calls
    with pytest.raises(InputError, match="had scorer"):
        toy.go(reward=scorer("choice", choices=["yes", "no", "maybe"]), run_dir="run")


@pytest.mark.parametrize("given", ["*.py", ["*.py"], iter(["*.py"])])
def test_a_list_may_be_one_value_or_any_iterable(given):
    config = TaskRunConfig(frozen=given, protect=None, run_cmd=Path("answer.sh"))
    assert (config.frozen, config.protect, config.run_cmd) == (("*.py",), (), "answer.sh")


@pytest.mark.parametrize(
    ("given", "said"),
    [({"run_cmd": ["python", "a.py"]}, "must be a text"), ({"start": SingleSlot()}, "strategy=")],
)
def test_a_value_of_the_wrong_type_is_named(given, said, server):
    with pytest.raises(InputError, match=said):
        evolve(toy.tasks(), "exact", model="openai:toy", **given)


def test_an_environment_may_be_its_class(server):
    assert build(TaskRunConfig(env=Shop, model="openai:toy")).split.sealed


@pytest.mark.thorough
def test_a_scoring_command_runs_in_the_current_folder(server):
    Path("ok.txt").touch()
    Path("score.py").write_text("import os; print(int(os.path.exists('ok.txt')))")
    result = evolve(toy.tasks(20), model="openai:toy", score_cmd="python score.py", max_calls=30)
    assert result.baseline_reward == 1


def test_a_run_resumes_when_only_its_held_out_file_has_gold(cli, server):
    server.answer = lambda prompt: "Score: 7"
    Path(as_file(toy.tasks(80)[40:])).rename("held.csv")
    data = as_file(toy.tasks(40), gold=False)
    flags = "--held-out", "held.csv", "--score", "judge", "--model", "openai:toy"
    cli("evolve", data, *flags, "--max-calls", 30, "--run-dir", "run")
    cli("resume", "run")
