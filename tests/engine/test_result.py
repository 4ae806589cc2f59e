"""What a result says about its size, the rows that it quotes and the labels in doubt."""

import json
from dataclasses import replace

import pytest

from evograft import LLMAgent, SingleSlot, Task, scripted
from evograft.api import block_on
from evograft.build import build
from evograft.cli.execute import ProgressDisplay
from evograft.config import TaskRunConfig
from evograft.core.errors import Rejected
from evograft.core.prompts import format_example
from evograft.core.steps import Decision
from evograft.engine.final_eval import SEALED
from evograft.engine.grouping import count_quoted_rows
from evograft.engine.result import format_stop_reason, summary_rows
from evograft.engine.run import execute
from tests import toy
from tests.report.runs import MARKUP, words


@pytest.mark.thorough
def test_request_tokens_are_those_of_the_sealed_requests_without_the_judges(cli):
    model, judge, used = scripted(toy.answer), scripted("fine"), {}
    tasks = toy.tasks()

    def run(prompt, task):
        reply = model.chat([{"role": "user", "content": f"{prompt}\n{task.prompt}"}])
        if task in tasks[:9]:
            used.setdefault(prompt, []).append(reply.usage.input_tokens)
        return reply.text

    def reward(task, output):
        judge("Is this right? " * 200)
        return toy.reward(task, output)

    result = toy.go(tasks=tasks[9:], held_out=tasks[:9], run=run, reward=reward, max_calls=400)
    before, after = (round(sum(used[side]) / 9) for side in (toy.START, result.rendered))
    assert result.request_tokens == (before, after)
    assert before < after
    said = f"{before} -> {after} input tokens per request"
    assert said in cli("status", result.run_dir).out
    assert said in words(result.run_dir, "highlights")
    assert f"{after} input tokens" in result._repr_html_()
    fields = json.loads(cli("status", result.run_dir, "--json").out)
    assert fields["request_tokens"] == [before, after]


@pytest.mark.parametrize("method", ["gepa", "self-refine"])
def test_other_methods_have_request_tokens(method):
    agent = {"agent": LLMAgent(scripted(toy.answer)), "run": None, "propose": None}
    result = toy.go(**agent, strategy=SingleSlot(toy.START), method=method, max_calls=150)
    assert min(result.request_tokens) > 0


def test_unmetered_calls_give_characters():
    result = toy.go()
    rows = dict(summary_rows(result))
    assert result.request_tokens is None
    assert rows["Size"] == f"{result.start.size} -> {result.artifact.size} characters"
    assert (result.quoted_rows, result.suspect_labels) == (0, ())
    assert not {"Quotes", "Labels"} & rows.keys()


def test_a_result_says_how_many_rows_it_quotes():
    result = toy.go(propose=lambda _, task, *__: f"{toy.rule(task)} Think of {task.prompt}.")
    assert result.quoted_rows == result.rendered.count("Think of") > 0
    said = f"{result.quoted_rows} rows of your data"
    assert said in dict(summary_rows(result))["Quotes"]
    assert said in words(result.run_dir, "highlights")


@pytest.mark.parametrize(
    ("added", "count"),
    [
        ("Answer refund for a double charge.", 0),
        (format_example("refund", "billing"), 1),
        ("As in “where is  my PARCEL”, say shipping.", 1),
        ("12 + 7 is 19, and item 12 is red.", 1),
        (json.dumps(['Café\n"closed" today', "x"]), 1),
        ("比如我的包裹在哪里就是物流", 1),
        ("Old row here", 0),
    ],
)
def test_what_counts_as_a_quoted_row(added, count):
    inputs = "refund", "Where is my parcel?", "where is my parcel?", "12 + 7", "12 - 7", "item 1"
    inputs += 'Café\n"closed" today', "我的包裹在哪里", "Old row here", ""
    start = {"prompt": "See: Old row here."}
    result = {"prompt": f"{start['prompt']}\n{added}"}
    assert count_quoted_rows(start, result, map(Task, inputs)) == count


def doubting(run, doubted):
    """The run, with a search that doubts one of these unsealed tasks at each of its first steps."""
    tell, pending = run.search.tell, [*enumerate(doubted)]

    def telling(step, outcome):
        decisions = [*tell(step, outcome)]
        if pending and step.operator != SEALED:
            turn, task = pending.pop(0)
            reason, tags = f"Reason {turn}. {MARKUP}", {"task": str(task)}
            decisions.append(
                Decision("noted", "suspect_label", "It should be no", reason, tags=tags)
            )
        return decisions

    run.search.tell = telling
    return run


def test_suspect_labels_name_the_users_rows_everywhere(cli, capsys):
    run, learned = doubting(build(TaskRunConfig(**toy.arguments())), [4, 0, 4, 1, 2]), []
    on_event = ProgressDisplay(show_plan=False)
    runtime = replace(run.runtime, learn=learned.extend)
    result = block_on(execute(replace(run, on_event=on_event, runtime=runtime)))
    progress = capsys.readouterr().err
    rows = {task: toy.tasks().index(run.split.unsealed[task]) + 1 for task in (4, 0, 1, 2)}
    assert [each.row for each in result.suspect_labels] == sorted(rows.values())
    twice = next(each for each in result.suspect_labels if each.row == rows[4])
    assert (twice.prompt, twice.gold) == (run.split.unsealed[4].prompt, "yes")
    assert twice.reason.startswith("Reason 2.")
    assert not learned
    assert "suspect_label" not in result.outcomes()

    line = f"noted     Suspect label in row {rows[4]}: It should be no"
    assert line in progress
    assert line in (log := cli("log", result.run_dir).out)
    assert "Reason 2." in log
    status, first = cli("status", result.run_dir).out, result.suspect_labels[0]
    assert "4 rows. The sealed score still uses the labels as given." in status
    assert f"{first.prompt!r} has the gold 'yes': Reason" in status
    assert "and 1 more" in status
    fields = json.loads(cli("status", result.run_dir, "--json").out)
    assert fields["suspect_labels"][0] == vars(first)
    shown = words(result.run_dir, "labels")
    assert f"Row {rows[4]} {twice.prompt} Gold: yes Reason 2. {MARKUP}" in shown
    assert f"Row {first.row}" in result._repr_html_()
    assert "<script>" not in result._repr_html_()


def test_stop_reasons_are_sentences():
    assert "full reward" in format_stop_reason("solved")
    assert format_stop_reason("exhausted") == "the failures that remain got no edit that helps"


@pytest.mark.parametrize(
    ("fate", "said"),
    [
        ("private_data", "Private data Quotes personal data"),
        ("no_edit", "No edit The reflector saw nothing"),
        ("never_heard_of", "Never heard of"),
    ],
)
def test_any_fate_is_shown_in_words(fate, said, cli):
    class Refusing(SingleSlot):
        def to_diff(self, artifact, reply):
            raise Rejected(fate, "Why not")

    result = toy.go(strategy=Refusing(toy.START), rounds=1)
    assert said in words(result.run_dir, "rejected")
    assert f"Why not ({fate.replace('_', ' ')})" in cli("log", result.run_dir, "--all").out
    assert fate.replace("_", " ") in cli("status", result.run_dir).out
