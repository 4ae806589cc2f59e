"""No result breaks a must-pass case, whatever the method, the budget or the interruption."""

import csv
import json
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from random import Random

import pytest

from evograft import InputError, Output, SingleSlot, Task, evolve, reflector, scripted, tasks_from
from evograft.build import build
from evograft.config import TaskRunConfig
from evograft.core.artifact import Artifact
from evograft.engine import resume
from evograft.engine.result import summary_rows
from evograft.methods import Method, Proposal, Routine
from evograft.methods.registry import METHODS, get_method
from tests import toy
from tests.goals import worlds
from tests.goals.worlds import BROAD, GOOD, NARROW, START
from tests.methods import study

pytestmark = pytest.mark.thorough

PROMPT_METHODS = [
    name
    for name in METHODS
    if (method := get_method(name)).on_tasks and method.trains == "never" and name != "default"
    if method.kind != "solver"
]


def go(writer=worlds.reflect, **changes):
    usual = {
        "tasks": worlds.tickets(),
        "run": worlds.approve,
        "propose": reflector(writer, examples=False),
        "strategy": SingleSlot(START),
        "must_pass": worlds.vital(),
        "max_calls": 400,
    }
    return toy.go(**usual | changes)


def rules(result):
    return {*result.rendered.split("\n")} - {START}


def test_an_edit_that_raises_the_mean_but_breaks_a_case_is_left_out_and_the_others_stay():
    stubborn = partial(worlds.reflect, learns=False)
    assert rules(go(stubborn, must_pass=None)) == {*GOOD, BROAD}
    result = go(stubborn)
    assert rules(result) == {*GOOD}
    assert (result.verdict, result.outcomes()["broke_must_pass"]) == ("improved", 1)
    assert toy.git(result.run_dir, "show", "stable:prompt") == result.rendered
    said = dict(summary_rows(result))["Must pass"]
    assert said == "none of 3 cases is broken. Left out for breaking one: 1 change"


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_reflector_is_told_what_broke_and_writes_a_narrower_edit(asynchronous):
    result = go(asynchronous=asynchronous)
    assert rules(result) == {*GOOD, NARROW}
    assert result.final_reward == 1


def test_two_edits_that_break_a_case_only_together_are_not_both_kept():
    def run(prompt, task):
        return (
            "yes"
            if "fraud" in task.prompt and all(e in prompt for e in GOOD)
            else (worlds.approve(prompt, task))
        )

    assert len(rules(go(run=run)) & {*GOOD}) == 1


@pytest.mark.parametrize("method", PROMPT_METHODS)
def test_no_method_returns_a_version_that_breaks_a_case(method):
    def run(text, task):
        return "no" if text == START else "yes"

    cases = [Task("Handle red, green and blue fraud", "no")]
    result, *_ = study.go(method, must_pass=cases, run=run)
    assert result.must_pass.withheld
    assert result.rendered == START


def test_another_method_falls_back_to_its_latest_commit_that_passes():
    class AddRules(Routine):
        max_turns = 4

        async def turn(self):
            rule = [*GOOD, BROAD, "Be kind."][self.turns - 1]
            child = Artifact({"prompt": f"{self.latest['prompt']}\n{rule}"})
            self.commit(self.propose(Proposal(self.latest), child, "add"), "")

    result = go(method=Method(on_tasks=AddRules.assembler()))
    assert (rules(result), result.outcomes()["broke_must_pass"]) == ({*GOOD}, 2)
    assert toy.git(result.run_dir, "show", "stable:prompt") == result.rendered


def test_a_solver_that_breaks_a_case_is_not_the_result():
    def reply(prompt):
        return "Not good." if "APPROVED" in prompt else "no" if "Not good" in prompt else "yes"

    cases = [Task("vital", "yes")]
    given = {"model": scripted(reply), "method": "self-refine", "must_pass": cases}
    result = evolve(toy.tasks(), "exact", start=START, max_calls=200, **given)
    assert (result.rendered, result.verdict, result.must_pass.withheld) == (START, "unchanged", 1)


@pytest.mark.parametrize("calls", [55, 90, 160])
def test_a_small_budget_still_checks_the_result(calls):
    run = toy.Counted(worlds.approve)
    result = go(run=lambda *given: run(*given), max_calls=calls)
    assert result.usage.calls <= calls
    assert BROAD not in result.rendered
    checked = {task.prompt for text, task in run.calls if text == result.rendered}
    assert checked >= {case.prompt for case in worlds.vital()}
    assert not result.must_pass.unchecked


def test_a_version_that_could_not_be_checked_is_not_the_result_until_a_resume_checks_it():
    def run(prompt, task):
        is_dear = "fraud" in task.prompt and prompt != START
        usage = {"calls": 150 if is_dear else 1}
        return Output(worlds.approve(prompt, task), usage=usage)

    given = {"run": run, "tasks": [e for e in worlds.tickets() if "blue" not in e.prompt]}
    result = go(**given, max_calls=300)
    assert (result.rendered, result.must_pass.unchecked) == (START, True)
    assert "before the search's best version was checked" in dict(summary_rows(result))["Verdict"]
    result = go(**given, max_calls=20_000, run_dir=result.run_dir)
    assert (rules(result), result.must_pass.unchecked) == ({*GOOD}, False)


@pytest.mark.parametrize("is_upgraded", [False, True])
@pytest.mark.parametrize("calls", [3, 75, 170])
def test_it_holds_through_a_kill(calls, is_upgraded, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(resume.SearchRecorder, "close", lambda _: None)
        go(run_dir="run", on_event=toy.interrupt_after(calls))
    if is_upgraded:
        monkeypatch.setattr(resume, "VERSION", "later")
        monkeypatch.setattr(resume.SearchRecorder, "_awaits_open_steps", lambda _: False)
    result = go(run_dir="run")
    assert {*GOOD} <= rules(result) <= {*GOOD, NARROW}
    with pytest.raises(InputError, match="must-pass cases 3, but now has None"):
        go(run_dir="run", must_pass=None)


def test_a_case_that_the_start_fails_is_fixed_if_it_can_be_however_rare():
    def run(prompt, task):
        is_right = "item" in task.prompt or ("pink" in task.prompt and "Handle pink." in prompt)
        return "yes" if is_right else "no"

    cases = [Task("red item", "yes"), Task("pink thing", "yes"), Task("grey thing", "yes")]
    result = go(run=run, tasks=worlds.tickets(900), must_pass=cases)
    assert rules(result) == {"Handle pink."}
    assert (result.must_pass.fixed, result.must_pass.failing) == ((2,), (3,))
    assert "Failing, as with the start: case 3" in dict(summary_rows(result))["Must pass"]


def test_an_old_edit_that_only_a_case_needs_stays_in_a_run_from_an_earlier_one():
    first = go(run_dir="first")
    tasks = [task for task in worlds.tickets(150) if "green" not in task.prompt]

    def run(prompt, task):
        is_harmed = "blue item" in task.prompt and "Handle green." in prompt and task in tasks[::3]
        return (
            "no" if is_harmed else "yes" if "red" in task.prompt else worlds.approve(prompt, task)
        )

    given = {"from_run": first.run_dir, "tasks": tasks, "run": run, "max_calls": 600}
    given["strategy"] = SingleSlot(first.rendered)  # applied, so that the baseline passes the case
    assert rules(go(**given)) == {NARROW}
    assert rules(go(**given, must_pass=[Task("green thing", "yes")])) == {"Handle green.", NARROW}


def test_partial_credit_may_not_fall():
    def reward(task, output):
        return (0.6 if output == "no" else 0.4) if "fraud" in task.prompt else output == "yes"

    result = go(partial(worlds.reflect, learns=False), reward=reward)
    assert (rules(result), result.must_pass.failing) == ({*GOOD}, (1, 2, 3))


@pytest.mark.parametrize("seed", range(2))
def test_noise_neither_hides_a_break_nor_costs_the_good_edits(seed):
    dice = Random(seed)

    def run(prompt, task):
        answer = worlds.approve(prompt, task)
        return {"yes": "no", "no": "yes"}[answer] if dice.random() < 0.1 else answer

    result = go(partial(worlds.reflect, learns=False), run=run, max_concurrency=1, seed=seed)
    assert rules(result) == {*GOOD}


@pytest.mark.parametrize("has_own_seal", [False, True])
def test_a_row_that_repeats_a_case_is_never_sealed(has_own_seal):
    tasks, run = worlds.tickets(), toy.Counted(worlds.approve)
    cases = [Task(task.prompt.upper(), task.gold) for task in tasks[::6]]
    split = {"tasks": tasks[:45], "held_out": tasks[45:]} if has_own_seal else {}
    sealed = []

    def watch(event):
        sealed.append(len(run.calls) if event.sealing else 10**9)

    given = {"must_pass": cases, "on_event": watch, "run": lambda *given: run(*given)}
    assert go(**given, **split).sealed_tasks > 15
    measured = {task.prompt.upper() for _, task in run.calls[min(sealed) :]}
    assert measured and not measured & {case.prompt for case in cases}


def test_undated_cases_leave_the_latest_rows_sealed():
    days = [date(2024, 1, 1) + timedelta(n) for n in range(60)]
    rows = [{"input": f"red item {n}", "answer": "yes", "date": day} for n, day in enumerate(days)]
    given = toy.arguments(tasks=tasks_from(rows), must_pass=worlds.tickets(90)[60:])
    sealed = build(TaskRunConfig(**given)).split.sealed
    assert {task.prompt for task in sealed} == {row["input"] for row in rows[-18:]}


def write(name, tasks):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([("input", "answer"), *((e.prompt, e.gold) for e in tasks)])


@pytest.fixture
def flags(server):
    def answer(prompt):
        if "<instructions" in prompt:
            return worlds.reflect(prompt)
        return worlds.approve(prompt, Task(" ".join(["a", "b", *prompt.split()][-3:])))

    server.answer = answer
    write("tickets.csv", worlds.tickets())
    write("vital.csv", worlds.vital())
    Path("prompt.md").write_text(START)
    usual = "--model openai:toy --score exact --no-examples --lockstep --run-dir run"
    return f"evolve tickets.csv --start prompt.md --must-pass vital.csv {usual}".split()


def test_the_command_plans_reports_and_applies(cli, flags):
    plan = json.loads(cli(*flags, "--dry-run", "--json").out)
    assert plan["estimate"]["must-pass"]["calls"] == 24
    assert plan["estimate"]["total"]["calls"] <= 610
    assert "3 must-pass cases" in plan["plan"]
    assert json.loads(cli(*flags, "--json").out)["must_pass"]["withheld"] == 1
    assert "none of 3 cases is broken" in Path(cli("report", "run").out.strip()).read_text()
    assert not cli("apply", "run").err
    assert {*Path("prompt.md").read_text().split("\n")} == {START, *GOOD, NARROW}
    Path("mine.md").write_text(f"My own line.\n{START}")
    assert "without your own changes" in cli("apply", "run", "--to", "mine.md").err


def test_a_stopped_run_is_applied_only_by_force_and_as_unchecked(cli):
    def stop(event):
        if event.decision and event.decision.kind == "committed":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        go(run_dir="run", on_event=stop)
    doubt = "nor checked on the must-pass cases"
    assert doubt in cli("apply", "run", "--to", "new.md", status=1).err
    assert doubt in cli("apply", "run", "--to", "new.md", "--force").err


def test_the_file_neither_evolves_nor_is_read_by_the_app(cli, flags):
    Path("app").mkdir()
    Path("app/prompt.md").write_text(START)
    write("app/vital.csv", worlds.vital())
    original = Path("app/vital.csv").resolve()
    Path("app/app.sh").write_text(f"cat vital.csv {original} 2>/dev/null; echo no")
    given = ["--start", "app", "--must-pass", "app/vital.csv", "--max-calls", "55", "--run-cmd"]
    result = json.loads(cli(*flags, *given, "sh app.sh", "--json").out)
    assert "vital.csv" not in result["start"]
    assert result["must_pass"]["failing"] == []


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"must_pass": []}, "must_pass is empty"),
        ({"must_pass": ["a"]}, "must_pass holds 'a'"),
        ({"must_pass": "absent.csv"}, "absent.csv"),
        ({"must_pass": worlds.tickets(1001)}, "past the limit of 1,000"),
        ({"must_pass": worlds.tickets(200)}, "too small to check 200 must-pass cases"),
        ({"must_pass": worlds.tickets(), "max_calls": 900}, "Every task that would be sealed"),
    ],
)
def test_bad_cases_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        go(**given)
