"""Each slot is replaceable, and the default ones handle real edits."""

from random import Random

import pytest

from evograft import InputError, ModelFusion, SingleSlot, Task, reflector, scripted
from evograft.search import Head, MaxLag, OnOverlap, Pooled, Ruling
from tests import toy


def rewriting(text, task, output, reward):
    """Every edit changes the one line, so concurrent ones overlap."""
    return f"{text} {toy.rule(task)}"


def overlapping(**changes):
    usual = {"strategy": SingleSlot(toy.START), "propose": rewriting}
    return toy.go(**usual | {"max_calls": 500} | changes)


def test_overlapping_edits_race_and_the_rest_build_on_the_winner():
    result = overlapping()
    assert result.final_reward == 1
    assert "\n" not in result.rendered
    assert result.outcomes()["outraced"] > 0


@pytest.mark.thorough
def test_many_workers_do_not_flood_a_race_with_rollouts():
    few, many = (overlapping(n_workers=workers, max_calls=3000) for workers in (8, 64))
    assert few.final_reward == many.final_reward == 1
    assert many.usage.calls < 3 * few.usage.calls


def test_a_conflict_policy_can_drop():
    assert "conflict" in overlapping(policies={"conflict": OnOverlap("drop")}).outcomes()


def test_a_model_fuses_overlaps():
    def fuse(prompt):
        rules = [f"Handle {name}." for name in toy.COLOURS if name in prompt]
        return f"<merged>{toy.START} {' '.join(rules)}</merged>"

    model = scripted(fuse)
    result = overlapping(policies={"fusion": ModelFusion(model)}, rounds=1)
    assert result.outcomes()["fused"] == len(model.requests) > 0
    assert "fuse" in {each.author for each in result.history if each.kind == "committed"}
    assert result.rendered.count("Handle") >= 2


def test_fusing_without_a_model_is_refused():
    with pytest.raises(InputError, match="no model"):
        overlapping(policies={"conflict": OnOverlap("fuse")})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pooled(reuse=0), "reuse must be a whole number from 1"),
        (lambda: MaxLag(-1), "lag must be a whole number from 0"),
        (lambda: MaxLag(1, "verfy"), "Did you mean 'verify'"),
        (lambda: OnOverlap("merge"), "Choose from: 'race'"),
    ],
)
def test_a_bad_setting_of_a_policy_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


class AcceptAll:
    def trial(self, board):
        return None

    def observe(self, board, trial, rollout):
        return []

    def review(self, board, final):
        return [Ruling(edit.id, True, evidence="On trust.") for edit in board.pending]


def test_an_acceptance_of_the_users_own():
    result = toy.go(policies={"acceptance": AcceptAll(), "selection": Head()})
    assert (result.final_reward, result.stop_reason) == (1, "solved")
    assert toy.git(result.run_dir, "log", "stable").count("On trust.") == 3


@pytest.mark.parametrize(
    ("policy", "evidence"),
    [(MaxLag(), None), (MaxLag(0), "moved"), (MaxLag(0, "verify"), "passes")],
)
def test_stale_diffs_are_handled_by_policy(policy, evidence):
    result = toy.go(
        propose=lambda _, task, *__: f"{toy.rule(task)} ({task.prompt[-2:]})",
        policies={"acceptance": AcceptAll(), "staleness": policy},
    )
    stale = [each.summary for each in result.history if each.reason == "stale"]
    assert bool(stale) == bool(evidence)
    assert all(evidence in summary for summary in stale)
    assert result.final_reward == 1


def test_sampler_selection_and_proposal_of_the_users_own():
    class First:
        def sample(self, board, candidates):
            return candidates[0]

        def select(self, board):
            return []

        def choose(self, board, operators):
            return operators[0]

    model = scripted(toy.answer)
    policies = dict.fromkeys(("task_sampler", "selection", "proposal"), First())
    result = toy.go(policies=policies, propose=reflector(model), rounds=3)
    requests = [request.messages[0]["content"] for request in model.requests]
    reflections = [request for request in requests if "<case>" in request]
    assert len(reflections) == 12
    assert all(f"<instructions>\n{toy.START}\n</instructions>" in each for each in reflections)
    assert {each.author for each in result.history} <= {"reflect", ""}
    assert result.verdict == "improved"


def test_without_promotion_the_start_is_the_result():
    class Never:
        def pairs(self, board):
            return 2

        def confirms(self, board, gains, final):
            return False

    result = toy.go(policies={"promotion": Never()})
    assert (result.verdict, result.rendered) == ("unchanged", toy.START)
    assert result.gain_interval == (0, 0)
    assert "Handle" in toy.git(result.run_dir, "show", "dev:rules")
    assert toy.git(result.run_dir, "show", "stable:rules") == toy.START


@pytest.mark.thorough
def test_a_harmful_line_of_the_start_is_removed():
    dice = Random(0)

    def propose(text, task, output, reward):
        lines = text.split("\n")
        lines.remove(dice.choice(lines))
        return "\n".join(lines)

    def run(text, task):
        return (
            "yes"
            if dice.random() < 0.1 + 0.3 * ("Good" in text) + 0.5 * ("Bad" not in text)
            else "no"
        )

    start = SingleSlot("Good.\nBad.\nPlain.")
    result = toy.go(strategy=start, run=run, propose=propose, n_workers=1, max_calls=600)
    assert "Good" in result.rendered
    assert "Bad" not in result.rendered


@pytest.mark.parametrize("seed", range(3))
def test_a_line_that_does_no_harm_is_not_deleted(seed):
    def propose(text, task, output, reward):
        return (
            text.replace("Be safe.\n", "")
            if task.prompt[-1] in "012"
            else f"{text}\n{toy.rule(task)}"
        )

    result = toy.go(strategy=SingleSlot("Be safe.\nBe brief."), propose=propose, seed=seed)
    assert 'Remove "Be safe."' in {each.summary for each in result.history}
    assert result.rendered.startswith("Be safe.")
    assert result.verdict == "improved"


@pytest.mark.thorough
def test_an_accepted_edit_that_stops_paying_is_reverted():
    def run(text, task):
        number = int(task.prompt.split()[-1])
        if "Sharp." in text:
            return "no" if "Blunt." in text and number % 2 else "yes"
        return "yes" if "Blunt." in text and number % 2 else "no"

    def propose(text, task, *_):
        due = "Sharp." if "committed" in kinds else "Blunt."
        if due == "Blunt." and run(due, task) == "no":
            return None
        return f"Filler {len(run.calls)}." if due in text else due

    def note(event):
        kinds.add(event.decision and event.decision.kind)

    run, kinds, tasks = toy.Counted(run), set(), toy.tasks(100)
    result = toy.go(
        run=run, propose=propose, n_workers=1, max_calls=900, tasks=tasks, on_event=note
    )
    assert [d.kind for d in result.history if d.summary == 'Add "Blunt."'] == [
        "proposed",
        "committed",
        "reverted",
    ]
    assert result.final_reward == 1


def test_rounds_are_proposals_per_worker():
    dice = Random(0)
    propose = toy.Counted(lambda *_: f"Filler {dice.random()}")
    result = toy.go(propose=propose, rounds=5, max_calls=None)
    assert (len(propose.calls), result.stop_reason, result.verdict) == (20, "rounds", "unchanged")


@pytest.mark.parametrize("seed", range(5))
def test_a_short_run_keeps_an_edit_that_fixes_few_tasks(seed):
    def run(text, task):
        return toy.run(text, task) if toy.colour(task) == "red" else "yes"

    tasks = toy.tasks(60, ["red", *"abcd"])
    result = toy.go(tasks=tasks, run=run, rounds=2, n_workers=2, max_calls=None, seed=seed)
    assert "Handle red." in result.rendered


@pytest.mark.parametrize("seed", range(4))
def test_with_few_tasks_an_edit_that_fixes_only_its_own_is_kept(seed):
    held_out = [Task(f"{name} other", "yes") for name in toy.COLOURS]
    result = toy.go(tasks=toy.tasks(5), held_out=held_out, rounds=3, max_calls=None, seed=seed)
    assert result.final_reward == 1


def test_many_workers_do_not_spend_a_small_budget_on_proposals_alone():
    assert "Handle" in toy.go(max_calls=40, n_workers=32).rendered


def test_a_solved_run_leaves_the_rest_of_its_budget():
    result = toy.go(max_calls=4_000)
    assert (result.final_reward, result.stop_reason) == (1, "solved")
    assert result.usage.calls < 1_000


def test_patience():
    dice = Random(0)
    result = toy.go(propose=lambda *_: f"Filler {dice.random()}", patience=2, max_calls=5_000)
    assert result.stop_reason == "patience"
    assert result.usage.calls < 150


def test_target_reward_stops_once_dev_reaches_it():
    dice = Random(0)

    def run(text, task):
        return toy.run(text, task) if dice.random() < 0.95 else "no"

    def propose(text, task, *_):
        return f"{toy.rule(task)} {dice.random()}"

    result = toy.go(run=run, propose=propose, target_reward=0.8, max_calls=5_000, n_workers=1)
    assert result.stop_reason == "target_reward"
    assert result.final_reward >= 0.8
    assert result.usage.calls < 600


def test_the_one_failing_task_is_found_and_a_perfect_start_stops():
    tasks, held_out, propose = toy.tasks(20), [Task("red other", "yes")], toy.Counted(toy.propose)
    toy.go(
        tasks=tasks,
        held_out=held_out,
        propose=propose,
        run=lambda _, t: "no" if t == tasks[7] else "yes",
    )
    assert {call[1] for call in propose.calls} == {tasks[7]}
    result = toy.go(tasks=tasks, held_out=held_out, run=lambda *_: "yes")
    assert (result.stop_reason, result.verdict) == ("solved", "unchanged")
    assert result.usage.calls < 30


@pytest.mark.parametrize(("limits", "narrow"), [({}, True), ({"max_seconds": 3600}, False)])
def test_a_small_budget_is_not_spent_all_at_once_unless_time_is_limited(limits, narrow):
    events = []
    toy.go(n_workers=64, max_calls=300, on_event=events.append, **limits)
    searching = [event.in_flight for event in events if event.usage.calls < 100]
    assert (max(searching) <= 12) == narrow
