"""GRPO, and through it what every learner has: the gate, the files, resuming and replay."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.weights.grpo import by_plain_peft
from evograft import (
    InputError,
    LLMAgent,
    SingleSlot,
    Task,
    evolve,
    load_agent,
    local_model,
    scorer,
    scripted,
)
from evograft.demos import tiny_sums
from tests import toy
from tests.training.classroom import as_file, demo, orders, updates_in

slow = pytest.mark.slow


@slow
def test_the_result_is_an_adapter_that_scores_the_same_under_plain_peft(cli):
    sealed = tiny_sums.tasks()[::3]
    result = evolve(**demo("grpo"), held_out=sealed, run_dir="run")
    assert result.verdict == "improved"
    folder, number = result.write_to("mine"), scorer("number")
    assert by_plain_peft(folder, result.rendered, sealed, number, 8) == result.final_reward
    cli("apply", "run", "--to", "applied")
    assert "not an empty folder" in cli("apply", "run", "--to", "mine", status=2).err
    assert cli("show", "run").out == result.rendered
    base = local_model(tiny_sums.folder(), max_tokens=8)
    ways = [load_agent(each, base) for each in (result, "run", "mine", "applied")]
    ways.append(lambda task: LLMAgent(local_model("mine")).run(result.rendered, task))
    for answer in ways:
        assert sum(number(t, answer(t)).reward for t in sealed) / 34 == result.final_reward
    assert result.adapter.name in toy.git("run", "show", "stable:evograft.adapter")
    assert {file.suffix for file in Path("run/weights").rglob("*.*")} == {".json", ".safetensors"}
    with pytest.raises(InputError, match="local_model"):
        load_agent("mine", scripted("a"))


@slow
def test_a_sample_is_trained_on_as_it_was_written_with_its_groups_advantage():
    evolve(**demo("grpo", updates=1, batch=1, group=16, format="adding.*"), run_dir="run")
    ((update, examples),) = orders("run")
    a, b = map(int, re.findall(r"\d+", examples[0].chat[0]["content"]))
    rewards = [0.8 * e.reply.endswith(f" {a + b}") + 0.2 * ("adding" in e.reply) for e in examples]
    centre = sum(rewards) / 16
    spread = (sum((each - centre) ** 2 for each in rewards) / 15) ** 0.5
    assert len(set(rewards)) > 2
    expected = [(each - centre) / spread for each in rewards]
    assert [each.advantage for each in examples] == pytest.approx(expected, abs=1e-4)
    tokenizer = local_model(tiny_sums.folder()).template.tokenizer
    assert all(tokenizer.decode(each.tokens[:-1]) == each.reply for each in examples)
    assert (update.loss, update.beta, update.clip) == ("policy", 0.001, 0.2)


@slow
def test_an_update_that_harms_is_undone_and_old_files_go():
    good = evolve(**demo("supervised"), run_dir="good")
    given = demo("grpo", updates=6, measure_every=1, learning_rate=0.5, temperature=2)
    agent = LLMAgent(local_model(good.adapter, max_tokens=8))
    result = evolve(**given | {"agent": agent}, run_dir="run")
    assert (result.verdict, result.adapter) == ("unchanged", None)
    assert result.outcomes()["worse"] >= 4
    assert {d.parent for d in result.history if d.kind == "proposed"} == {0}
    assert len([*Path("run/weights").glob("*/")]) <= 3


@slow
def test_a_budget_ends_on_a_measured_update_and_more_of_it_goes_on_from_there():
    given = demo("grpo", updates=None, measure_every=100) | {"run_dir": "run"}
    early = evolve(**given | {"max_calls": 50})
    assert "before the first update" in early.notes[0]
    first = evolve(**given | {"max_calls": 400})
    assert "pending" not in first.outcomes()
    assert first.usage.calls <= 400
    second = evolve(**given | {"max_calls": 600})
    assert updates_in(second.history) == [*range(1, len(updates_in(second.history)) + 1)]
    assert len(second.history) > len(first.history)


@slow
def test_a_kill_during_training_loses_only_the_update_in_progress(cli):
    flags = f"evolve {as_file(tiny_sums.tasks())} --method grpo --model local:{tiny_sums.folder()}"
    flags += " --score number --lockstep --max-calls 2000 --reply-tokens 8"
    flags += " --setting updates=5 --setting epochs=40 --setting learning_rate=0.0002 --json"
    whole = json.loads(cli(*flags.split(), "--run-dir", "whole").out)
    command = [sys.executable, "-m", "evograft", *flags.split(), "--run-dir", "run"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and len(orders("run")) < 3:
            time.sleep(0.02)
        process.kill()
    before = json.loads(cli("log", "run", "--all", "--json").out)["history"]
    assert [each["edit"] for each in before] == [1]  # the second is the head, and the third is lost
    resumed = json.loads(cli("resume", "run", "--json").out)
    assert resumed["history"] == whole["history"]  # which names each adapter by its hash
    assert resumed["usage"]["calls"] == whole["usage"]["calls"]


@slow
def test_replay_reduces_forgetting_which_is_reported_for_each_earlier_run():
    def learn(name, verb, answer, epochs=20, **settings):
        tasks = [
            Task(f"What is {a} {verb} {b}?", answer(a, b)) for a in range(10) for b in range(10)
        ]
        given = demo("supervised", epochs=epochs, validation=20, measure_every=10, **settings)
        return evolve(**given | {"tasks": tasks, "reward": scorer("number")}, run_dir=name)

    assert learn("left", "plus", lambda a, _: a).final_reward > 0.6
    without = learn("without", "What", lambda _, b: b, earlier="left", replay=0)
    replayed = learn("replayed", "What", lambda _, b: b, earlier="left")
    assert without.verdict == replayed.verdict == "improved"
    assert without.forgetting["left"] > replayed.forgetting["left"] + 0.3
    third = learn("third", "is", lambda a, b: 0, epochs=1, earlier="replayed")
    assert [*third.forgetting] == ["left", "replayed"]
    assert any(note.startswith("Forgetting on left") for note in third.notes)


@slow
@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"rounds": 3}, "no rounds"),
        ({"settings": {"format": "("}}, "regular expression"),
        ({"settings": {"group": 1}}, "group must"),
        ({"settings": {"earlier": "nowhere"}}, "no run in nowhere"),
    ],
)
def test_bad_settings_are_refused(change, said):
    with pytest.raises(InputError, match=said):
        evolve(**demo("grpo") | change)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"agent": LLMAgent(scripted([]))}, "local one"),
        ({"run": toy.run, "propose": toy.propose}, "own agent"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_before_a_call(options, said):
    with pytest.raises(InputError, match=said):
        evolve(tiny_sums.tasks(), scorer("number"), method="grpo", **options)
    assert not Path(".evograft").exists()


@slow
def test_a_real_model_gains_on_sealed_tasks():
    things = {"animal": "dog cat horse cow lion tiger bear wolf fox goat sheep rabbit"}
    things["fruit"] = "apple pear plum mango peach cherry lemon grape melon banana fig lime"
    forms = "{}", "a {}", "the {}", "one big {}"
    tasks = [
        Task(form.format(name), kind)
        for kind, names in things.items()
        for name in names.split()
        for form in forms
    ]
    agent = LLMAgent(local_model("HuggingFaceTB/SmolLM2-135M-Instruct", max_tokens=3))
    start = SingleSlot("Is it an animal or a fruit? Reply with one word: animal or fruit.")
    settings = {"updates": 12, "validation": 16}
    more = {"method": "grpo", "settings": settings, "n_workers": 32, "asynchronous": False}
    assert evolve(tasks, scorer("exact"), agent=agent, strategy=start, **more).verdict == "improved"
