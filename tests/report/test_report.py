import json
import re
from pathlib import Path

import pytest

from benchmarks.report import simulate
from evograft import Price, Score, SingleSlot, Task, evolve_program, scripted
from evograft.core.merge import format_diff
from evograft.report import split_diff, write_report
from evograft.report.history import read_origins
from evograft.search.edits.posterior import EditPosterior, RewardMean
from evograft.storage.folder import open_journal
from tests import toy
from tests.programs import toy as programs
from tests.report.runs import FILE_NAME, MARKUP, folder_with_markup, stopped, words


def test_it_opens_with_the_measured_figures_and_the_diff():
    result = toy.go()
    low, high = result.gain_interval
    assert words(result.run_dir, "score").startswith("Score 0.000 → 1.000 mean reward on 18 sealed")
    assert f"+1.000 95% interval {low:+.3f} to {high:+.3f}" in words(result.run_dir, "gain")
    assert f"Unknown {result.usage.calls} calls, tokens unknown" in words(result.run_dir, "cost")
    assert "+ Handle red." in words(result.run_dir, "change")
    assert "The result beat the start" in (page := words(result.run_dir))
    assert "unconfirmed" not in page
    duplicates = result.outcomes()["duplicate"]
    assert f"Duplicate Had been tried already. {duplicates} " in words(result.run_dir, "rejected")
    assert re.search(r"v0 The start v1 Add .* v3 Confirmed", words(result.run_dir, "ancestry"))


def test_a_known_cost_is_shown_with_what_it_leaves_out():
    model = scripted(toy.answer, price=Price(1_000, 1_000))
    result = toy.go(run=lambda rendered, task: model(f"{rendered}\n{task.prompt}"))
    cost = words(result.run_dir, "cost")
    assert f"${result.usage.cost:.2f} " in cost
    assert f"Leaves out {result.usage.unmetered} calls" in cost
    assert result.notes[0] in words(result.run_dir, "notes")


def test_sealed_outputs_stand_beside_their_own_task():
    def run(rendered, task):
        spoilt = task.prompt == "red item 0" and rendered != toy.START
        passes = task.prompt == "red item 0" or toy.run(rendered, task) == "yes"
        return f"{'yes' if passes and not spoilt else 'no'} to {task.prompt};"

    every = toy.tasks()
    result = toy.go(
        tasks=every[10:], held_out=every[:10], run=run, reward=lambda _, out: out.startswith("yes")
    )
    shown = words(result.run_dir, "tasks")
    assert "10 sealed tasks: 9 better , 1 worse and 0 the same" in shown
    found = re.findall(
        r"(Fixed|Broke) (\w+ item \d+) .*? (\w+) to (.*?);.*? (\w+) to (.*?);", shown
    )
    expected = [("Fixed", t.prompt, "no", t.prompt, "yes", t.prompt) for t in every[1:10]]
    expected.append(("Broke", "red item 0", "yes", "red item 0", "no", "red item 0"))
    assert sorted(found) == sorted(expected)


def test_an_edit_is_credited_only_with_the_tasks_that_it_fixed():
    shown = words(toy.go().run_dir, "edits")
    edits = re.split(r'#\d+ Add "Handle (\w+)', shown)[1:]
    assert sorted(edits[::2]) == sorted(toy.COLOURS)
    for colour, story in zip(edits[::2], edits[1::2], strict=True):
        assert set(re.findall(r"Fixed (\w+) item", story)) == {colour}
        assert "Estimated effect" in story and "Broke" not in story


def test_each_part_of_a_reply_is_marked_on_the_tasks_that_the_reply_was_written_for():
    def propose(*_):
        return "\n\n".join([toy.START, *(f"Handle {colour}." for colour in toy.COLOURS)])

    result = toy.go(strategy=SingleSlot(toy.START), propose=propose, n_workers=1)
    with open_journal(result.run_dir) as journal:
        origins = read_origins(journal)
    parts = [each.edit for each in result.history if each.kind == "committed"]
    assert len(parts) == 3
    assert len({(*origins[part].tasks,) for part in parts}) == 1


def test_the_evidence_says_plainly_what_an_estimate_rests_on():
    def evidence(on, off):
        edit = EditPosterior("reflect", 10, dict.fromkeys([4, 5]), trials=on[0] + off[0] + 3)
        edit.on, edit.off = RewardMean(*on), RewardMean(*off)
        return edit.evidence()

    untried, compared = evidence((0, 0), (0, 0)), evidence((18, 14), (5, 4))
    assert "written for 2 tasks, and had 3 trials there.\nNo trial ran it on other tasks" in untried
    assert "No trial on other tasks left it out" in evidence((2, 2), (0, 0))
    assert "0.78 in 18 trials with it, and 0.80 in 5 trials without" in compared
    assert "can disagree with the estimate" in compared


def test_a_diffs_headers_are_not_shown_as_changed_lines():
    patch = format_diff({"a.sql": "-- a/x", "b.py": "1"}, {"a.sql": "++ b/x", "b.py": "2"})
    lines = split_diff(patch, 100, 1_000)
    changed = [each.text for each in lines if each.kind != "place"]
    assert changed == ["- -- a/x", "+ ++ b/x", "- 1", "+ 2"]
    assert ("place", "@ b.py") in lines


def test_a_run_that_gains_nothing_says_so():
    result = toy.go(propose=lambda *_: "Be brief.")
    assert "No edit proved itself" in words(result.run_dir)
    assert "same as the start" in words(result.run_dir, "change")
    assert "Did not fix the task that it was written for" in words(result.run_dir, "rejected")


def test_a_stopped_run_has_no_score_and_its_best_is_unconfirmed():
    run_dir = stopped(110)
    assert "Stopped early" in words(run_dir)
    assert words(run_dir, "score") == "Score Not measured"
    assert re.match(r"The best so far, unconfirmed .*\+ Handle", words(run_dir, "change"))
    assert "stay sealed" in words(run_dir, "tasks")


def test_a_running_run_can_be_reported_from_its_first_moment():
    pages = []

    def on_event(event):
        if event.kind == "started" or (event.decision and event.decision.kind == "committed"):
            pages.append(words(event.run_dir))

    assert toy.go(on_event=on_event).verdict == "improved"
    assert "Nothing has been proposed" in pages[0] and "+ Handle" in pages[-1]
    assert all("Still running" in page and "Score Not measured" in page for page in pages)


@pytest.mark.thorough
def test_an_unfinished_extension_keeps_the_measured_result_apart():
    tasks = toy.tasks(120, colours=[f"c{n}" for n in range(12)])
    first = toy.go(tasks=tasks, run_dir="stopped", max_calls=100)
    run_dir = stopped(250, tasks=tasks, max_calls=2_000)
    assert "An extension of this run has not finished" in words(run_dir)
    assert f"→ {first.final_reward:.3f}" in words(run_dir, "score")
    assert words(run_dir, "change").count("+ Handle") == first.rendered.count("Handle")
    assert "not in the result" in words(run_dir, "edits")


@pytest.mark.thorough
def test_markup_and_file_names_stay_text():
    result = folder_with_markup()
    assert FILE_NAME in words(result.run_dir, "change")
    for source in (write_report(result.run_dir).read_text(), result._repr_html_()):
        assert "&lt;script&gt;" in source and not re.search("<(script|img)", source)


def test_a_notebook_shows_the_summary_and_the_diff():
    shown = toy.go()._repr_html_()
    assert "0.000 -&gt; 1.000 on 18 sealed tasks" in shown and "cost unknown" in shown
    assert "+Handle red." in shown


@pytest.mark.slow
def test_long_and_unprintable_texts_are_cut_and_marked():
    long = "\x1b\u202e\ud800" + "<" * 300_000
    result = toy.go(
        tasks=[Task(f"{each.prompt} {long}", long) for each in toy.tasks(30)],
        run=lambda rendered, task: toy.run(rendered, task) + long,
        reward=lambda task, output: Score(output.startswith("yes"), long),
    )
    page = write_report(result.run_dir).read_text()
    assert len(page) < 1_000_000
    assert "characters cut ..." in page and r"\x1b\u202e\ud800" in page


@pytest.mark.thorough
def test_long_diffs_and_lists_are_cut_and_marked():
    filler = "".join(f"\n {n % 10}" for n in range(4_000))
    result = toy.go(
        tasks=toy.tasks(120, colours=["red"]),
        strategy=SingleSlot(toy.START),
        propose=lambda text, task, *_: f"{text}\n{toy.rule(task)}{filler}",
        max_calls=400,
    )
    assert "1,003 more lines cut" in words(result.run_dir, "change")
    assert f"Not shown: {result.sealed_tasks - 20} more" in words(result.run_dir, "tasks")


@pytest.mark.thorough
def test_a_program_shows_its_line_its_archive_and_its_failures():
    written = ["x = 3", "x = 9", "x = 2", f"raise ValueError({MARKUP!r})"]
    result, _ = programs.go(written, objectives={"score": "max"})
    assert words(result.run_dir, "score").startswith("Score 0 → 9 score, higher is better")
    assert "- x = 0 + x = 9" in words(result.run_dir, "change")
    assert re.search(r"#2 Write `x = 9` in \S+ 9 \+6", words(result.run_dir, "edits"))
    assert "x = 2" not in words(result.run_dir, "edits")
    assert re.search(r"holds .* #2 Write `x = 9`.* #1 Write", words(result.run_dir, "archive"))
    assert f"ValueError: {MARKUP}" in words(result.run_dir, "rejected")


@pytest.mark.slow
def test_islands_are_drawn_and_a_running_program_is_unconfirmed():
    pages = []

    def on_event(event):
        if event.kind == "started" or (event.decision and event.decision.kind == "committed"):
            pages.append(words(event.run_dir))

    result = evolve_program(
        programs.START,
        programs.score,
        model=scripted(programs.counting()),
        method="openevolve",
        settings={"num_islands": 2, "diff_based_evolution": False},
        iterations=4,
        on_event=on_event,
    )
    assert all("Score Not measured" in page for page in pages)
    assert "may since have dropped some" in pages[-1]
    assert re.search("Island 2: .* Across: complexity", words(result.run_dir, "archive"))


@pytest.mark.slow
def test_a_repaired_start_and_a_front_of_two_objectives():
    def evaluate(path):
        x = programs.score(path)
        return {"error": 10 - x, "size": x}

    options = {"objectives": {"error": "min", "size": "min"}, "repair_start": True}
    result, _ = programs.go(["x = 2", "x = 7"], evaluate, start="x = oops\n", **options)
    assert words(result.run_dir, "score").startswith("Score none → 3 error, lower is better")
    assert words(result.run_dir, "gain") == "Change No figure"
    assert "The start failed" in words(result.run_dir, "notes")
    assert words(result.run_dir, "front").endswith("#2 3 7 #1 8 2")


def test_the_command_prints_the_path(cli):
    run_dir = toy.go().run_dir
    assert cli("report", run_dir).out == f"{run_dir}/report.html\n"
    printed = json.loads(cli("report", run_dir, "--output", "out/a.html", "--json").out)
    assert "Handle red." in Path(printed["report"]).read_text()


def test_the_command_refuses_what_would_lose_work(cli):
    run_dir = toy.go().run_dir
    journal = run_dir / "journal.sqlite"
    assert "only an .html file" in cli("report", run_dir, "--output", journal, status=2).err
    assert "cannot be written" in cli("report", run_dir, "--output", ".", status=2).err
    assert "no run in nowhere" in cli("report", "nowhere", status=2).err
    assert not Path("nowhere").exists() and "Improved" in words(run_dir)


@pytest.mark.slow
def test_the_report_of_4_000_long_calls_is_under_a_megabyte():
    result = simulate(Path("run"), calls=4_000)
    assert result.usage.calls > 3_000 and result.verdict == "improved"
    assert write_report(result.run_dir).stat().st_size < 1_000_000
