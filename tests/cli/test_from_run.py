"""`evolve --from RUN` keeps an earlier run's split and edits, and tests the edits again."""

import csv
import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from evograft import InputError, SingleSlot, Task, evolve
from evograft.build import build
from evograft.config import TaskRunConfig
from evograft.engine.result import read_run
from evograft.storage.folder import open_for_writing, open_journal
from tests import toy
from tests.promises.folders import HERE, KINDS
from tests.promises.test_folders import unpack

pytestmark = pytest.mark.thorough

MORE = (*toy.COLOURS, "pink")
RULES = {f"Handle {name}." for name in toy.COLOURS}


def save(name, tasks):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *((t.prompt, t.gold) for t in tasks)])
    return name


def pink(count=30):
    return [Task(f"pink item {i}", "yes") for i in range(100, 100 + count)]


def sides(run_dir):
    with open_journal(Path(run_dir)) as journal:
        rows = journal.fact("split")
        return [{journal.task(n)["prompt"] for n in rows[side]} for side in ("unsealed", "sealed")]


def planned(**changes):
    split = build(TaskRunConfig(**toy.arguments(**changes))).split
    return [{task.prompt for task in side} for side in (split.unsealed, split.sealed)]


def outcomes(result):
    return {each.summary.split('"')[1]: each.outcome for each in result.old_edits}


def lines(text):
    return {*text.split("\n")} - {""}


def files(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture
def first(cli, server):
    """A run of the command on prompt.md, whose result has not been applied."""
    Path("prompt.md").write_text("Be safe.\n")
    flags = "--model", "openai:toy", "--no-examples", "--lockstep", "--max-calls", 200
    cli("evolve", save("a.csv", toy.tasks()), "--start", "prompt.md", *flags, "--run-dir", "first")
    assert lines(read_run(Path("first")).best["prompt"]) == {"Be safe.", *RULES}
    save("b.csv", toy.tasks() + pink())


def second(cli, *flags, source="first", run_dir="second"):
    printed = cli("evolve", *flags, "--from", source, "--run-dir", run_dir)
    return read_run(Path(run_dir)), printed


def test_new_rows_teach_a_new_edit_with_the_earlier_options(first, cli):
    before = files("first")
    run, printed = second(cli, "b.csv")
    assert run.start == read_run(Path("first")).best
    assert lines(run.best["prompt"]) == {"Be safe.", *RULES, "Handle pink."}
    assert run.result.verdict == "improved"
    assert (run.command["model"], run.limits.max_calls) == ("openai:toy", 200)
    assert "Its edits: 3 kept" in printed.out
    assert cli("log", "second").out.count('Old edit: Add "Handle') == 3
    assert {name: text for name, text in files("first").items() if name in before} == before
    cli("report", "second", "--output", "page.html")
    assert "Its edits: 3 kept" in Path("page.html").read_text()
    cli("apply", "second")
    assert lines(Path("prompt.md").read_text()) == {"Be safe.", *RULES, "Handle pink."}
    assert "already holds" in cli("apply", "second").out


@pytest.mark.parametrize("applied", [False, True])
def test_an_edit_that_harms_the_new_model_is_dropped(first, cli, server, applied):
    def answer(prompt):
        if "<case>" in prompt or "already tidy" in prompt:
            return "<no_edit/>"
        if "Handle red." in prompt and int(prompt.split()[-1]) % 2:
            return "no"
        return "yes" if "red item" in prompt else toy.answer(prompt)

    if applied:
        cli("apply", "first")
    server.answer = answer
    run, printed = second(cli, "--model", "openai:new", "--max-calls", 300)
    assert outcomes(run.result) == dict.fromkeys(RULES, "kept") | {"Handle red.": "dropped"}
    assert run.result.final_reward == 1 > run.result.baseline_reward
    assert "Dropped    #" in printed.out
    assert 'Old edit: Add "Handle red."' in cli("log", "second").out.partition("reverted")[2][:50]
    cli("apply", "second")
    assert lines(Path("prompt.md").read_text()) == {"Be safe.", *RULES} - {"Handle red."}


def test_an_edit_that_does_nothing_now_is_dropped():
    def knows_red(rendered, task):
        return "yes" if toy.colour(task) == "red" else toy.run(rendered, task)

    result = toy.go(run=knows_red, from_run=toy.go().run_dir)
    assert outcomes(result) == dict.fromkeys(RULES, "kept") | {"Handle red.": "dropped"}
    assert result.final_reward == 1


@pytest.mark.parametrize("seed", range(3))
def test_of_an_edit_that_cancels_another_only_the_first_is_dropped(seed):
    def confused(rendered, task):
        if toy.colour(task) == "blue" and "Handle red." in rendered:
            return "no"
        return "yes" if toy.colour(task) == "red" else toy.run(rendered, task)

    result = toy.go(run=confused, from_run=toy.go().run_dir, max_calls=300, seed=seed)
    assert outcomes(result) == dict.fromkeys(RULES, "kept") | {"Handle red.": "dropped"}


def test_the_users_own_lines_stay_and_a_line_they_deleted_stays_out(first, cli):
    cli("apply", "first")
    text = Path("prompt.md").read_text().replace("Handle green.", "Handle green. Or teal.")
    Path("prompt.md").write_text(text := "Be kind.\n" + text.replace("Handle red.\n", ""))
    run, _ = second(cli, save("c.csv", toy.tasks(60, ("green", "blue")) + pink()))
    assert run.start["prompt"] == text
    assert outcomes(run.result) == {"Handle blue.": "kept"}
    assert lines(run.best["prompt"]) == lines(text) | {"Handle pink."}


def test_edits_that_were_never_applied_are_tried_on_a_file_that_has_changed(first, cli, server):
    Path("prompt.md").write_text("Be very safe.\n")
    server.answer = lambda prompt: "<no_edit/>" if "<case>" in prompt else toy.answer(prompt)
    run, _ = second(cli)
    assert run.start["prompt"] == "Be very safe.\n"
    assert outcomes(run.result) == dict.fromkeys(RULES, "kept")
    cli("apply", "second")
    assert lines(Path("prompt.md").read_text()) == {"Be very safe.", *RULES}


def test_apply_keeps_what_the_user_wrote_during_the_run(first, cli):
    second(cli, "b.csv")
    Path("prompt.md").write_text("Be kind.\nBe safe.\n")
    cli("apply", "second")
    assert lines(Path("prompt.md").read_text()) == {"Be kind.", "Be safe.", "Handle pink.", *RULES}


def test_a_third_run_knows_the_first_ones_rows_and_edits_from_anywhere(first, cli):
    second(cli, save("c.csv", toy.tasks()[:30] + pink(60)))
    (trained, sealed), (trained_2, sealed_2) = sides("first"), sides("second")
    Path("away").mkdir()
    shutil.move("second", "away/moved")
    shutil.rmtree("first")
    shutil.rmtree(".evograft")
    with chdir("away"):
        data = save("d.csv", toy.tasks(120) + pink(60))
        run, _ = second(cli, data, "--seed", 5, source="moved", run_dir="third")
    unsealed_3, sealed_3 = sides("away/third")
    assert trained | trained_2 <= unsealed_3
    assert len(sealed_3 - sealed - sealed_2) == 18
    assert sealed | sealed_2 <= sealed_3
    assert outcomes(run.result) == dict.fromkeys({*RULES, "Handle pink."}, "kept")
    assert run.result.earlier_runs == 2


def test_relatives_of_rows_that_are_no_longer_in_the_file_keep_their_side():
    def text(i):
        return (
            f"red parcel alpha{'x' * i} with beta{'y' * i} never came to the gamma{'z' * i} depot"
        )

    old = [Task(text(i), "yes", fields={"customer_id": f"C{i // 2}"}) for i in range(60)]
    toy.go(tasks=old, run_dir="first", max_calls=40)
    shutil.rmtree(".evograft")
    trained, sealed = sides("first")
    relatives = {}
    for i, task in enumerate(old[::2]):
        same_customer = Task(f"blue item {i}", "yes", fields=task.fields)
        near_copy = Task(f"{task.prompt} today", "yes", fields={"customer_id": f"D{i}"})
        relatives[task.prompt] = (same_customer, near_copy)[i % 2]
    unsealed_now, sealed_now = planned(tasks=[*relatives.values(), *pink(40)], from_run="first")
    assert {relatives[each].prompt for each in trained & relatives.keys()} <= unsealed_now
    assert {relatives[each].prompt for each in sealed & relatives.keys()} <= sealed_now


def test_a_held_out_file_cannot_seal_a_trained_row_or_unseal_a_sealed_one():
    trained, sealed = sides(toy.go(max_calls=40, run_dir="first").run_dir)
    held_out = pink() + [Task(each, "yes") for each in sorted(trained)[:5]]
    assert planned(held_out=held_out, from_run="first") == [
        trained,
        sealed | {task.prompt for task in pink()},
    ]


@pytest.mark.parametrize("model", ["toy", "new"])
def test_a_rejected_edit_is_tried_again_only_under_another_model(cli, server, model):
    def answer(prompt):
        if "<case>" in prompt:
            return f"{toy.answer(prompt)}<add>Shout.</add>"
        return "no" if "Shout." in prompt and "tidy" not in prompt else toy.answer(prompt)

    def was_tried(run):
        return any(
            e.decision.kind == "proposed" and "Shout" in e.decision.patch for e in run.history
        )

    server.answer = answer
    flags = "--model", "openai:toy", "--no-examples", "--lockstep", "--max-calls", 300
    cli("evolve", save("a.csv", toy.tasks()), *flags, "--run-dir", "first")
    assert was_tried(read_run(Path("first")))
    run, _ = second(cli, save("b.csv", toy.tasks() + pink()), "--model", f"openai:{model}")
    assert was_tried(run) == (model == "new")
    assert "Shout." not in run.best["prompt"]


@pytest.mark.parametrize("upgraded", [False, True])
def test_it_resumes_when_the_earlier_folder_is_gone(upgraded):
    toy.go(run_dir="first")
    week = {"tasks": toy.tasks() + pink(), "from_run": "first"}
    whole = toy.go(**week, run_dir="whole")
    shutil.rmtree(".evograft")  # the record of that run would change the order of the tasks
    with pytest.raises(KeyboardInterrupt):
        toy.go(**week, run_dir="cut", on_event=toy.interrupt_after(50))
    shutil.rmtree("first")
    if upgraded:
        with open_for_writing(Path("cut")) as folder:
            folder.journal.set_facts(version="0", state="{}")
    resumed = toy.go(**week, run_dir="cut")
    assert (resumed.start, resumed.rendered) == (whole.start, whole.rendered)
    assert resumed.old_edits == whole.old_edits
    assert upgraded or resumed.history == whole.history


def test_the_commands_resume_it_when_the_earlier_folder_is_gone(first, cli):
    calls = second(cli, "b.csv", "--max-calls", 40)[0].usage.calls
    shutil.rmtree("first")
    assert "Its result stands" in second(cli, "b.csv")[1].err
    result = json.loads(cli("resume", "second", "--max-calls", 250, "--json").out)
    assert result["usage"]["calls"] > calls
    assert "Handle pink." in result["rendered"]
    assert [each["outcome"] for each in result["old_edits"]] == ["kept"] * 3


def test_another_method_starts_from_the_result_and_hands_on_its_edits(first, cli):
    run, printed = second(cli, "b.csv", "--method", "gepa", "--max-calls", 60)
    assert run.start == read_run(Path("first")).best
    assert sides("first")[1] <= sides("second")[1]
    assert "Its edits" not in printed.out
    third, _ = second(cli, "--method", "default", "--max-calls", 200, source="second", run_dir="c")
    assert third.start == run.best
    assert outcomes(third.result).keys() >= RULES


@pytest.mark.parametrize(
    "kind", ["prompt", "stopped", "killed-prompt", "killed-examples", "routine", "folder", "agent"]
)
def test_it_starts_from_a_run_of_format_1(kind, cli, server):
    unpack(HERE / f"format-1/{kind}.tar.xz")
    server.answer = KINDS.get(kind, KINDS["prompt"])[1]
    old, (trained, sealed) = read_run(Path("run")), sides("run")
    shutil.move("run", "elsewhere")
    run, _ = second(cli, "--seed", 9, "--max-calls", 60, source="elsewhere")
    assert run.start == old.best
    assert sides("second") == [trained, sealed]
    assert bool(run.result.old_edits) == (
        kind not in ("routine", "agent") and old.best != old.start
    )
    with open_journal(Path("elsewhere")) as journal:
        assert journal.format == 1
    if kind == "folder":
        cli("apply", "second", "--force")
        assert Path("skill/word.txt").read_text() == "yes"


@pytest.mark.parametrize(
    ("kind", "said"),
    [("program", "a program's run"), ("recipe", "more than a prompt"), ("learner", "weights")],
)
def test_a_run_with_no_edits_to_start_from_is_refused(kind, said, cli):
    unpack(HERE / f"format-1/{kind}.tar.xz")
    assert said in cli("evolve", "--from", "run", status=2).err


def test_a_wrong_folder_is_refused_before_anything_is_written():
    toy.go(run_dir="first", max_calls=40)
    toy.go(run_dir="other", max_calls=40)
    for changes, said in [
        ({"from_run": "frist"}, "There is no run in frist"),
        ({"run_dir": "first"}, "extend that run with `evograft resume`"),
        ({"run_dir": "first/new"}, "Name a folder outside it"),
        ({"run_dir": "other"}, "did not start from first"),
        ({"run": None, "propose": None}, "Name the model"),
    ]:
        with pytest.raises(InputError, match=said):
            toy.go(**{"from_run": "first", "run_dir": "new"} | changes)
    with (
        open_for_writing(Path("first")) as folder,
        pytest.raises(InputError, match="is still running"),
    ):
        folder.journal.set_facts(finished=False)
        toy.go(from_run="first", run_dir="new")
    assert not Path("new").exists()


def test_python_needs_no_start_and_a_protected_old_edit_stays(server):
    earlier = toy.go()
    result = evolve(pink(60), model="openai:toy", from_run=earlier.run_dir, max_calls=40)
    assert result.start["prompt"] == earlier.rendered
    strategy = SingleSlot(earlier.rendered, protect="Handle red.")
    arguments = {"strategy": strategy, "propose": lambda text, *_: f"{text}\nHandle pink."}
    result = toy.go(tasks=pink(60), from_run=earlier.run_dir, **arguments)
    assert lines(result.rendered) == {"Be safe.", "Handle red.", "Handle pink."}


def test_a_new_scorer_or_budget_replaces_the_saved_one(cli, server):
    flags = "--model", "openai:toy", "--choices", "yes,no", "--run-dir", "first"
    cli("evolve", save("a.csv", toy.tasks(30)), *flags)
    run, _ = second(cli, "--score", "contains", "--max-tokens", 500_000)
    assert (run.command["score"], run.limits.max_calls) == ("contains", None)


def test_an_unapplied_edit_cannot_break_a_case_that_the_users_file_passes(first, cli):
    save("vital.csv", [Task("red fraud 1", "no")])
    second(cli, "--must-pass", "vital.csv")
    cli("apply", "second")
    assert lines(Path("prompt.md").read_text()) == {"Be safe.", *RULES} - {"Handle red."}


def test_a_run_after_one_that_minimized_learns_from_new_rows(first, cli):
    second(cli, "--minimize", "length")
    third, _ = second(cli, "b.csv", source="second", run_dir="third")
    assert "Handle pink." in lines(third.best["prompt"])
