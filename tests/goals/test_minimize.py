"""`minimize` finds a shorter or cheaper prompt, and says truly whether it is no worse."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evograft import InputError, Output, SingleSlot, Task, evolve, reflector, scripted
from evograft.core.artifact import Artifact
from evograft.engine import resume
from evograft.engine.result import summary_rows
from evograft.models import Price
from evograft.search.cuts import list_deletions
from tests import toy
from tests.goals.worlds import WordyWorld

whole_run = pytest.mark.thorough
FILLER = "Always be polite to people."
WORDY = f"{FILLER} Handle red.\n\n- Handle green.\n- Handle blue.\n- Handle pink.\n"
SHORT = "Handle red.\n\n- Handle green.\n- Handle blue.\n"


def go(start=WORDY, **changes):
    usual = {"strategy": SingleSlot(start), "minimize": "length", "margin": 0.2}
    return toy.go(**usual | changes)


def test_passages_are_sentences_blocks_and_examples():
    text = (
        "# Rules\n\n1. Be kind, e.g. say hi. Never\nlie!\n<notes>\nfirst\n</notes>\n\n"
        "```\nOne. Two.\n```\n\n<example>\nInput: A. B.\n</example>\n短い。長いです。"
    )
    cuts = list_deletions(Artifact({"p": text}), ["p"])
    assert {each[8:-1] for each in cuts.summaries} == {
        "# Rules", "1. Be kind, e.g. say hi.", "Never lie!", "first", "``` One. Two. ```",
        "<example> Input: A. B. </example>", "短い。", "長いです。",
    }  # fmt: skip


@given(st.text("aB.- \n`", max_size=40), st.sets(st.integers(0, 9)))
def test_deletions_only_take_text_away(text, chosen):
    cuts = list_deletions(start := Artifact({"p": text}), ["p"])
    assert cuts.apply([]) == start
    rest = iter(text)
    shorter = cuts.apply(n for n in chosen if n < len(cuts.summaries))["p"]
    assert all(character in rest for character in shorter)
    assert not cuts.apply(range(len(cuts.summaries)))["p"].strip()


@whole_run
def test_a_start_with_a_full_score_loses_what_no_task_needs():
    result = go()
    assert (result.rendered, result.verdict, result.stop_reason) == (SHORT, "no_worse", "minimal")
    assert dict(summary_rows(result))["Saving"] == "49%, 87 -> 44 characters"


@whole_run
def test_protected_text_placeholders_and_must_pass_cases_stay():
    start = SingleSlot(f"{WORDY}Sign off.\nIt is {{input}}.", protect=["polite"])
    result = go(strategy=start, must_pass=[Task("pink thing", "yes")])
    assert (result.rendered, result.must_pass.withheld) == (f"{WORDY}It is {{input}}.", 1)


@whole_run
def test_of_two_sentences_that_say_the_same_the_shorter_stays():
    assert go(f"Handle red. is the rule to follow.\n{SHORT}").rendered == SHORT


@whole_run
def test_the_reflector_compresses_and_what_it_spoils_is_put_back():
    world = WordyWorld(count=120)
    result = evolve(**world.arguments(margin=0.1))
    assert result.verdict == "no_worse"
    assert world.true_score(result.rendered) == pytest.approx(1)
    assert result.saving.final < 0.6 * len("".join(world.rules))
    assert any(d.author == "compress" and d.reason == "needed" for d in result.history)


@whole_run
def test_cost_counts_replies_but_not_the_judge():
    world, judge = WordyWorld(count=100), scripted("ok " * 500, price=Price(100, 100))

    def reward(task, output):
        judge(output)
        return float(output.endswith(task.gold))

    result = evolve(**world.arguments(minimize="cost", reward=reward, margin=0.2))
    assert world.BRIEF in result.rendered
    before, after = result.request_tokens
    assert (result.verdict, result.saving.unit) == ("no_worse", "dollars")
    assert result.saving.baseline == pytest.approx((before + 5 * 2.5) / 1e6, rel=0.01)
    assert result.saving.final == pytest.approx((after + 5 * 2.5) / 1e6, rel=0.05)


@whole_run
def test_a_longer_prompt_wins_if_it_saves_an_apps_second_call():
    model = scripted("word " * 40)

    def run(text, task):
        for _ in range(1 if "Ask once." in text else 2):
            model(text)
        return toy.run(text, task)

    writer = reflector(lambda _: "<add>Ask once.</add><add>Smile a lot.</add>")
    result = go(SHORT, minimize="cost", run=run, propose=writer, max_calls=900)
    assert (result.rendered.strip(), result.verdict) == (f"{SHORT}Ask once.", "no_worse")
    assert result.saving.unit == "tokens"
    assert 0.4 < 1 - result.saving.final / result.saving.baseline < 0.5


@whole_run
def test_reported_usage_counts_and_an_unknown_cost_is_refused():
    def run(text, task):
        return Output(toy.run(text, task), usage={"tokens": len(text)})

    saving = go(minimize="cost", run=run).saving
    assert (saving.baseline, saving.final) == (len(WORDY), len(SHORT))
    with pytest.raises(InputError, match="cost cannot be minimized"):
        go(minimize="cost")


@whole_run
@pytest.mark.parametrize(("pink", "verdict"), [(0, "unclear"), (2, "unclear"), (12, "worse")])
def test_only_the_sealed_tasks_can_show_that_it_is_no_worse(pink, verdict, cli):
    sealed = [Task(f"{'pink' if n < pink else 'red'} thing {n}", "yes") for n in range(20)]
    result = go(held_out=sealed, margin=0.05, run_dir="run")
    assert (result.rendered, result.verdict) == (SHORT, verdict)
    if verdict == "unclear":
        assert "do not rule out a loss of" in dict(summary_rows(result))["Verdict"]
    said = cli("apply", "run", "--to", "new.md", status=int(bool(pink))).err
    assert ("not applied" if pink else "It may be worse") in said


@whole_run
@pytest.mark.parametrize("calls", [10, 45])
def test_a_killed_run_ends_as_a_whole_one_does(calls, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(resume.SearchRecorder, "close", lambda _: None)
        go(run_dir="run", on_event=toy.interrupt_after(calls))
    assert go(run_dir="run").rendered == SHORT
    with pytest.raises(InputError, match="had --minimize"):
        go(run_dir="run", margin=0.3)


@whole_run
def test_the_command_plans_reports_and_applies(cli, server):
    with Path("tasks.csv").open("w", newline="") as file:
        rows = [(task.prompt, task.gold) for task in toy.tasks()]
        csv.writer(file).writerows([("input", "answer"), *rows])
    Path("prompt.md").write_text(WORDY)
    server.answer = lambda p: "<no_edit/>" if "<instructions" in p else toy.answer(f"a b c {p}")
    flags = [
        "evolve",
        "tasks.csv",
        "--start",
        "prompt.md",
        "--model",
        "openai:toy",
        "--minimize",
        "length",
    ]
    assert "expect an unclear verdict. Seal more" in cli(*flags, "--dry-run").out
    result = json.loads(cli(*flags, "--margin", 0.2, "--run-dir", "run", "--json").out)
    assert (result["verdict"], result["saving"]["final"]) == ("no_worse", len(SHORT))
    assert "No worse" in Path(cli("report", "run").out.strip()).read_text()
    assert not cli("apply", "run").err
    assert Path("prompt.md").read_text() == SHORT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minimize": "lenght"}, "length"),
        ({"minimize": None}, "--margin is for --minimize"),
        ({"margin": 5}, "margin must be"),
        ({"method": "gepa"}, "no other method"),
        ({"start": ""}, "nothing to minimize"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        go(**options)


@whole_run
def test_the_saving_in_cost_is_weighted_as_the_score_is():
    def run(text, task):
        tokens = len(text) + (1_000 if task.weight > 1 else 0)
        return Output(toy.run(text, task), usage={"tokens": tokens})

    tasks = [Task(t.prompt, t.gold, weight=1 + 99 * (n % 2)) for n, t in enumerate(toy.tasks(90))]
    saving = go(tasks=tasks, run=run, minimize="cost", margin=0.5).saving
    assert saving.baseline > 950  # the plain mean is about 570
