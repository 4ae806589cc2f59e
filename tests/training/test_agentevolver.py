import json
from collections import Counter
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest

from evograft import InputError, SingleSlot, ToolAgent, evolve, load_agent, scripted, tasks_from
from evograft.core.task import Action
from evograft.dataloader import read_rows
from evograft.demos import tiny_shop
from evograft.demos.simulated import next_reply
from evograft.environments.shop import Shop
from evograft.methods.weights.agentevolver import (
    SyntheticTask,
    drop_duplicates,
    parse_judge_reward,
    parse_tasks,
)
from evograft.methods.weights.synthetic_tasks import pick_varied
from tests import toy
from tests.training.classroom import demo, orders

slow = pytest.mark.slow
PROFILE = {
    "name": "a night manager",
    "entities": [
        {"name": "Order", "attrs": {"status": "where it is"}, "opts": [{"name": "cancel"}]}
    ],
    "task_preference": {"num_entities": 1, "num_opts": 2, "relation_difficulty": 1},
}


def teacher(name="teacher", reply=None):
    model = scripted(reply or tiny_shop.SimulatedShopTeacher(0), name=name)
    model.calls_tools = False
    return model


def prompts(model):
    return [request.messages[0]["content"] for request in model.requests]


def hosted_agent(prompt):
    """A hosted model, which is careful with an address, and with the rest only when advised."""
    request = next(line for line in prompt.splitlines() if line.endswith(".") and is_task(line))
    request = request.removeprefix("Task: ")
    kind = request.split()[0]
    careful = kind == "Send" or tiny_shop.LESSONS[kind] in prompt
    return next_reply(tiny_shop.handle_request(request, careful), prompt)


def is_task(line):
    return line.removeprefix("Task: ").startswith(tuple(f"{kind} " for kind in tiny_shop.LESSONS))


def wise(prompt):
    """It draws the lesson from failures too."""
    return tiny_shop.SimulatedShopTeacher(0)(prompt + "\nReward 1")


def hosted(tasks=(), **settings):
    roles = {role: teacher(role) for role in ("questioner", "judge", "attributor")}
    roles["navigator"] = teacher("navigator", wise)
    sizes = {"explorations": 4, "per_exploration": 5, "group": 2, "updates": 2, "batch": 8}
    return {
        "tasks": tasks,
        "held_out": tiny_shop.unexplored()[::3],
        "agent": ToolAgent(scripted(hosted_agent), "shop", tool_calls="text", max_steps=5),
        "strategy": SingleSlot("Do what is asked."),
        "method": "agentevolver",
        "settings": roles | sizes | {"embedder": "none", "validation": 6} | settings,
        "max_calls": 3_000,
        "asynchronous": False,
    }


@pytest.mark.thorough
def test_a_hosted_model_evolves_its_experience_and_the_tasks_feed_another_method():
    Path("profile.json").write_text(json.dumps(PROFILE))
    result = evolve(**(given := hosted(profile="profile.json")), run_dir="run")
    assert (result.verdict, result.adapter) == ("improved", None)
    assert "only its experience" in result.notes[0]
    assert set(result.rendered["experience.md"].splitlines()) <= {*tiny_shop.LESSONS.values()}
    roles = given["settings"]
    assert not roles["attributor"].requests
    assert all("Grade the attempt" in each for each in prompts(roles["judge"]))
    writing = next(each for each in prompts(roles["questioner"]) if "<exploration>" in each)
    assert all(part in writing for part in ("night manager", "has status", "one thing", "2 operat"))

    tasks, real = tasks_from(read_rows("run/tasks.jsonl")), {t.prompt for t in Shop().tasks()}
    assert len(tasks) == len({task.prompt for task in tasks} & real) > 8  # none is infeasible
    agent = ToolAgent(scripted(hosted_agent), "shop", tool_calls="text")
    assert not evolve(tasks, agent=agent, method="hermes-skills", max_calls=60).usage.failed
    equipped = load_agent("run", agent)
    equipped("Cancel order 159.")
    assert "restock" in prompts(agent.model)[-1]


@pytest.mark.thorough
def test_the_tasks_that_set_up_a_state_are_masked_and_sealed_ones_never_seen():
    own = [task for task in Shop().tasks() if "order 15" in task.prompt]
    given = hosted(own, originals=False) | {"held_out": None}
    evolve(**given)
    assert not any("order 15" in each for each in prompts(given["settings"]["questioner"]))


@pytest.mark.thorough
def test_a_sealed_task_that_was_also_made_up_is_left_out_of_the_score():
    result = evolve(**hosted(updates=1) | {"held_out": Shop().tasks()[:45]})
    (note,) = (note for note in result.notes if "made up and practised" in note)
    assert 0 < result.sealed_tasks == 45 - int(note.split()[0]) < 45


def test_with_no_task_at_all_it_learns_and_claims_no_score(cli):
    result = evolve(**hosted() | {"held_out": None}, run_dir="run")
    assert (result.final_reward, result.verdict) == (None, "unclear")
    assert "experience.md" in result.rendered
    cli("report", "run", "--output", "page.html")


@pytest.mark.thorough
def test_an_interrupted_run_ends_as_a_whole_one_does():
    def given():
        steady = teacher(
            "questioner", lambda prompt: tiny_shop.SimulatedShopTeacher(len(prompt))(prompt)
        )
        return hosted(questioner=steady, updates=1)

    whole = evolve(**given())
    for calls in (8, 60):
        with pytest.raises(KeyboardInterrupt):
            evolve(**given(), run_dir="run", on_event=toy.interrupt_after(calls))
    assert evolve(**given(), run_dir="run").history == whole.history


def test_a_questioner_that_rambles_ends_the_run_with_the_cause():
    result = evolve(**hosted(questioner=teacher("q", "Call: get_stock('mug')")))
    assert any("No task could be made up" in note for note in result.notes)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"questioning": False}, "needs tasks"),
        ({"navigating": False}, "must stay on"),
        ({"judge": 3}, "judge must be a model"),
        ({"profile": "hard.json"}, "relation_difficulty"),
    ],
)
def test_what_cannot_work_is_refused(settings, said):
    Path("hard.json").write_text('{"task_preference": {"relation_difficulty": 4}}')
    with pytest.raises(InputError, match=said):
        evolve(**hosted(**settings))


def test_incomplete_drafts_are_dropped_and_of_two_alike_the_surer_stays():
    def task(query, confidence, calls="go()"):
        parts = f"<query>{query}</query><confidence>{confidence}</confidence>"
        return f"<task>{parts}<calls>{calls}</calls></task>"

    reply = task("a b c d", 0.5) + task("A b c d e", 0.9) + task("a b c", 0.7) + task("x y", 1)
    reply += task("no calls", 1, "") + task("unsure", "high") + task("too sure", 7) + task("", 1)
    kept = drop_duplicates(parse_tasks(reply), [SyntheticTask("y x", "go()")])
    assert [each.query for each in kept] == ["A b c d e", "a b c"]


@pytest.mark.parametrize(
    ("done", "score", "repeats", "reward"),
    [
        ("yes", 85, 1, 0.85),
        ("yes", 50, 1, 0.6),
        ("no", 50, 1, 0.4),
        ("no", 0, 1, 0),
        ("yes", 140, 2, 1),
        ("yes", 90, 3, 0.2),
    ],
)
def test_the_judges_bands_are_kept(done, score, repeats, reward):
    actions = [Action("go", {}, "Error: no", failed=True)] * repeats
    assert parse_judge_reward(f"<done>{done}</done><score>{score}</score>", actions) == reward


def test_the_first_lessons_come_from_every_kind_of_task():
    prompts = [task.prompt for task in Shop().tasks()]
    for seed in range(5):
        Random(seed).shuffle(prompts)
        assert {prompts[n].split()[0] for n in pick_varied(prompts, 4)} == {*tiny_shop.LESSONS}


@slow
def test_a_users_turn_is_read_and_never_trained_on():
    class Chatty(Shop):
        replies = ("Thanks, that is all.",)

        def respond(self, message):
            reply, self.replies = [*self.replies, None][0], ()
            return reply

    given = demo("agentevolver", updates=1, questioning=False, pool_tasks=0, validation=1)
    usual = given["agent"]
    agent = ToolAgent(usual.model, Chatty, tool_calls="text", max_steps=5, propose=usual.propose)
    evolve(**given | {"agent": agent, "tasks": Shop().tasks()[:6], "held_out": None}, run_dir="run")
    ((_, examples),) = orders("run")
    assert any("Thanks" in each.chat[-1]["content"] for each in examples)
    assert not any("Thanks" in each.reply for each in examples)


def first_update(**settings):
    name = str(len([*Path().iterdir()]))
    sizes = {"updates": 1, "explorations": 4, "pool_tasks": 12, "validation": None}
    given = demo("agentevolver", **sizes, **settings)
    evolve(**given | {"held_out": None}, run_dir=name)
    ((update, examples),) = orders(name)
    return update, examples, [each for each in examples if len(each.chat) == 1]


@slow
def test_half_of_a_group_is_guided_then_stripped_and_boosted():
    update, examples, openings = first_update()
    assert Counter(each.ceiling for each in openings) == {0.6: 16, 0.28: 16}
    assert len({each.chat[0]["content"] for each in openings}) == 4
    assert not any("experience" in str(each.chat) for each in examples)
    assert (update.clip, update.cap) == (0.2, 3)
    _, _, kept = first_update(keep_experience=1, guided=0.25)
    assert sum("<experience>" in each.chat[0]["content"] for each in kept) == 8
    assert {each.ceiling for each in kept} == {0.28}


@slow
def test_only_attributing_tells_the_steps_of_an_episode_apart():
    def varies(examples):
        pairs = pairwise(examples)
        return any(len(b.chat) > 1 and a.advantage != b.advantage for a, b in pairs)

    assert varies(first_update(navigating=False)[1])
    assert not varies(first_update(navigating=False, alpha=0)[1])
    _, plain, _ = first_update(navigating=False, attributing=False)
    assert not varies(plain)
    assert {each.ceiling for each in plain} == {0.28}
