"""SIA: who chooses its moves, what they are shown, and what a move costs."""

import json
import re
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from benchmarks.weights import together
from evograft import LLMAgent, evolve, reflector, scripted
from evograft.demos import tiny_sums
from evograft.search.edits.search import EditSearch
from tests.training.classroom import demo, orders

pytestmark = pytest.mark.slow


def run(choices, first=tiny_sums.START, budget=700, workers=32, **settings):
    """Returns the result, the moves that were made, and the requests for the two agents."""
    replies = iter(choices)

    def teach(prompt):
        if "<move>" in prompt:
            return next(replies, "I cannot say.")
        return f"<new>{first}</new>" if "first instructions" in prompt else "No changes."

    teacher, given = scripted(teach), demo("sia", **{"round": 70, "validation": 10} | settings)
    propose = reflector(teacher, goal="Add, and give serial numbers.", examples=False)
    given |= {"agent": LLMAgent(given["agent"].model, propose=propose), "held_out_frac": 0.05}
    result = evolve(**given | {"max_calls": budget, "n_workers": workers}, run_dir="run")
    moves = re.findall(r"next move is ([\w-]+)", "\n".join(each.summary for each in result.history))
    asked = [each.messages[0]["content"] for each in teacher.requests]
    return result, moves, [each for each in asked if "Rewards of 4 samples" in each]


def test_the_meta_agent_writes_the_first_harness_and_the_feedback_agent_picks_the_moves():
    choices = ["<move>grpo</move>", "It is never right.\n<move>Supervised</move>"]
    result, moves, (meta, first, second, *_) = run(
        choices, tiny_sums.RULE, 330, learner_settings={"batch": 4, "updates": 2}
    )
    committed = next(each for each in result.history if each.kind == "committed")
    assert (committed.author, committed.artifact["prompt"]) == ("meta-agent", tiny_sums.RULE)
    assert moves[:2] == ["grpo", "supervised"]
    assert {update.loss for update, _ in orders("run")} == {"policy", "supervised"}
    for request in meta, first:
        assert "Add, and give serial" in request and tiny_sums.START in request
        assert "Right answer" in request
    assert tiny_sums.RULE in first and re.search(r"grpo: .*, so it was", second)


@pytest.mark.parametrize("copies", [False, True])
def test_a_first_harness_that_gains_nothing_or_copies_answers_is_not_committed(copies):
    answers = (f"{task.prompt} {task.gold}" for task in tiny_sums.sums_and_serial_numbers())
    first = "\n".join(answers) if copies else "Be quick."
    result, _, _ = run([], first, budget=100)
    assert result.history[not copies].kind == ("rejected" if copies else "kept")
    assert result.history[not copies].reason == ("copied_answer" if copies else "kept")
    assert result.rendered == tiny_sums.START


def test_no_version_is_validated_twice():
    settings = {"updates": 2, "batch": 128, "learning_rate": 6e-3}
    choices = ["<move>supervised</move>"] * 2 + ["<move>stop</move>"]
    result, *_ = run(choices, budget=200, learner="supervised", learner_settings=settings)
    with closing(sqlite3.connect("run/journal.sqlite")) as journal:
        steps = [json.loads(step) for (step,) in journal.execute("SELECT step FROM steps")]
    by_learner = [each for each in steps if each["tasks"] and "move" in each["note"]]
    assert all((each["tasks"][0] >= 180) == (each["operator"] == "measure") for each in by_learner)
    validated = Counter(e["tasks"][0] for e in steps if e["tasks"] and e["tasks"][0] >= 180)
    assert result.adapter
    assert [*validated.values()] == [1 + len(orders("run"))] * 10


def test_the_feedback_agent_may_end_the_run_once_a_move_has_failed():
    result, moves, (_, first, second) = run(["<move>harness</move>", "Hopeless. <move>stop</move>"])
    assert (moves, result.stop_reason) == (["default"], "finished")
    assert "- stop" in second and "- stop" not in first


def test_a_move_gets_the_runs_workers(monkeypatch):
    seen, ask = set(), EditSearch.ask
    monkeypatch.setattr(
        EditSearch, "ask", lambda self, now: seen.add(now.limits.n_workers) or ask(self, now)
    )
    run(["<move>harness</move>"], workers=3, budget=150)
    assert seen == {3}


@pytest.mark.parametrize("choices", [[], ["<move>harness</move>"] * 9])
def test_it_does_not_end_before_both_sides_have_had_a_move(choices):
    still = {"learning_rate": 1e-9, "updates": 1}
    result, moves, _ = run(choices, learner="grpo", learner_settings=still, patience=2)
    assert (moves, result.stop_reason) == (["default", "grpo"], "patience")
    assert any(each.reason == "unreadable" for each in result.history)


def test_sia_beats_each_of_its_sides_and_commits_the_pair():
    found = together.scores(0)
    both = found.pop("sia")
    assert both.final_reward > 0.25 + max(each.final_reward for each in found.values())
    last = [each for each in both.history if each.kind == "committed"][-1].artifact
    assert (tiny_sums.RULE in last["prompt"], last["evograft.adapter"]) == (True, both.adapter.name)


@pytest.mark.parametrize(
    ("harness", "learner"), [("gepa", "ttrl"), ("mem0", "supervised"), ("evoskill", "spin")]
)
def test_sia_alternates_other_methods(harness, learner):
    sides = {"harness": harness, "learner": learner, "round": 60, "patience": 2}
    sides["learner_settings"] = {"updates": 2, "measure_every": 1, "batch": 2}
    sides["harness_settings"] = {"embedder": "none"} if harness == "mem0" else {}
    result = evolve(**demo("sia", **sides) | {"max_calls": 900}, run_dir="run")
    assert orders("run")
    assert result.sealed_tasks
