import re
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evograft import InputError, Score, SingleSlot
from evograft.methods.prompts.ace import SECTIONS, Playbook, PlaybookBullet
from tests import toy
from tests.agents.stage import Tally
from tests.methods import coach
from tests.methods.study import decided, go

ONLINE = {"mode": "online", "retries": 0}


def curator(bullets, reflection="<lesson>Hm.</lesson>"):
    return lambda prompt: next(bullets, "NONE") if "<add section" in prompt else reflection


def numbered(length=0):
    return (f'<add section="strategies">Tip {n}. {"x" * length}</add>' for n in count())


@pytest.mark.thorough
def test_old_bullets_survive_a_hundred_updates_that_gain_nothing():
    model, tasks = curator(numbered(300)), toy.tasks(101)
    result, _, _ = go("ace", model, 1_000, tasks=tasks, settings=ONLINE)
    bullets = Playbook.parse(result.rendered).bullets
    assert [each.text for each in bullets.values()] == [f"Tip {n}. {'x' * 300}" for n in range(101)]
    assert [*bullets] == [f"b{n}" for n in range(1, 102)]
    assert result.rendered.startswith(toy.START)
    assert result.final_reward == 0


@pytest.mark.thorough
def test_the_users_own_cap_on_size_holds():
    strategy = SingleSlot(toy.START, max_chars=500)
    result, _, _ = go("ace", curator(numbered()), strategy=strategy, settings=ONLINE)
    assert 400 < len(result.rendered) <= 500
    assert result.outcomes()["too_long"]


def test_tags_move_only_the_named_counters_of_cited_bullets():
    book = Playbook(toy.START, {f"b{n}": PlaybookBullet("other", f"Old {n}.") for n in range(1, 5)})
    model = curator(numbered(), "<helpful>b1, b4, b99</helpful><harmful>[b2]</harmful>")

    def run(text, task):
        return "yes\nUsed: b1, b2, b3" if "Used:" in text else "yes"

    result, prompts, _ = go(
        "ace",
        model,
        run=run,
        tasks=toy.tasks(2),
        strategy=SingleSlot(book.format_prompt()),
        settings=ONLINE,
    )
    counters = [(b.helpful, b.harmful) for b in Playbook.parse(result.rendered).bullets.values()]
    assert counters[:4] == [(2, 0), (0, 2), (0, 0), (0, 0)]
    assert "Answer given: yes\nRight answer: yes\nReward: 1" in prompts[0]
    assert "Old 4." not in prompts[0]
    assert "Used:" not in result.rendered


@pytest.mark.parametrize(("lesson", "rounds"), [("Hm.", 3), ("Handle red.", 1)])
def test_a_wrong_answer_is_reflected_on_and_retried_up_to_three_times(lesson, rounds):
    model = curator(iter([]), f"<lesson>{lesson}</lesson>")
    _, prompts, runs = go("ace", model, tasks=toy.tasks(1))
    assert len([text for text, _ in runs if lesson in text]) == rounds
    assert len(prompts) == rounds + 1


def test_offline_it_remembers_the_playbook_that_validated_best():
    bullets = iter(["<add>Handle red.</add>", *["NONE"] * 9, "<add>Give up.</add>"])

    def run(text, task):
        return "no" if "Give up." in text else toy.run(text, task)

    result, _, runs = go("ace", curator(bullets), run=run, settings={"window": 10, "retries": 0})
    assert "Give up." in str(runs)
    assert "Handle red." in result.rendered
    assert "Give up." not in result.rendered


def test_with_few_tasks_a_window_that_hurts_is_undone_and_learning_goes_on():
    tips = ["<add>Give up.</add>", *["NONE"] * 9, "<add>Handle red.</add>"]

    def run(text, task):
        is_right = toy.colour(task) == "blue" or toy.rule(task) in text
        return "yes" if is_right and "Give up." not in text else "no"

    options = {"run": run, "tasks": toy.tasks(20), "settings": {"retries": 0}}
    result, _, _ = go("ace", curator(iter(tips)), **options)
    assert [each.text for each in Playbook.parse(result.rendered).bullets.values()] == [
        "Handle red."
    ]
    assert "undone" in decided(result, "rejected")[0].evidence


def test_a_bullet_that_keeps_misleading_is_removed_and_stays_out():
    tips = iter(["<add>Give up.</add><add>Handle red.</add>", *["<add>Give up!</add>"] * 9])
    model = curator(tips, "<helpful>b2</helpful><harmful>b1</harmful>")
    result, prompts, _ = go("ace", model, tasks=toy.tasks(5), settings=ONLINE)
    assert [*Playbook.parse(result.rendered).bullets] == ["b2"]
    assert "Give up." in prompts[-1].partition("<removed_as_harmful>")[2]


class Rambling(Tally):
    def step(self, name, arguments):
        return f"{'Noise. ' * 70} Now at {self.add(**arguments)}."

    def evaluate(self, task, answer):
        return Score(0.5 * (answer == "ok"))


@pytest.mark.thorough
def test_of_an_agent_the_reflector_sees_the_tools_the_opening_and_every_step():
    def model(prompt):
        if prompt.count("Now at") < 9:
            return "Call: add(1)"
        return "Answer: ok" + "\nUsed: b1" * ("Used:" in prompt)

    author, tasks = curator(numbered()), Tally().tasks()[:3]
    result, prompts, asked = coach.go("ace", author, model, Rambling, tasks, retries=2)
    assert all(f"Now at {n}." in prompts[0] for n in range(1, 10))
    assert "add(amount: integer): Add to" in prompts[0]
    for shown in ("The total is 0.", "Now at 9."):  # the curator sees the retry's trace too
        assert [each.count(shown) for each in prompts[:3]] == [1, 1, 2]
    assert "not enough:\nHm." in prompts[1] and "for a reward of 0.5" in prompts[2]
    assert "Tip 0." in str(asked)
    assert "Used:" not in str(asked)
    assert result.usage.calls == len(prompts) + len(asked)


def test_an_opening_that_a_trace_would_cut_is_shown_whole():
    class Wordy(Tally):
        def observe(self):
            return f"{'Noise. ' * 99} The key is red. {'Noise. ' * 99}"

    _, prompts, _ = coach.go("ace", "NONE", "Answer: ok", Wordy, Tally().tasks()[:2], retries=0)
    assert prompts[0].count("The key is red.") == 1


@pytest.mark.parametrize("settings", [{}, {"window": 5}, {"mode": "online"}])
@pytest.mark.parametrize("calls", [70, 400])
def test_one_bad_bullet_is_not_the_result(settings, calls):
    def run(text, task):
        return "no" if "Give up." in text or toy.colour(task) == "blue" else "yes"

    model = curator(iter(["<add>Give up.</add>"]))
    result, _, _ = go("ace", model, calls, run=run, tasks=toy.tasks(24), settings=settings)
    assert decided(result, "proposed")
    assert (result.rendered, result.verdict) == (toy.START, "unchanged")


def test_online_each_window_is_scored_before_it_is_learned_from():
    result, _, _ = go("ace", tasks=toy.tasks(20), settings=ONLINE | {"window": 10, "batch": 3})
    said = [each.summary for each in decided(result, "noted")]
    assert [re.search(r"\d\.\d+ on the next \d+", each)[0] for each in said] == [
        "0.000 on the next 10",
        "1.000 on the next 10",
    ]


def test_merging_needs_an_embedder():
    with pytest.raises(InputError, match="memory"):
        go("ace", settings={"merge_at": 0.9})


@pytest.mark.slow
def test_with_merging_on_a_near_twin_joins_the_old_bullet():
    tips = ["Always round prices to two decimals.", "Always round the prices to two decimals!"]
    bullets = (f"<add>{tip}</add>" for tip in [*tips, "Cats sleep a lot."])
    model = curator(bullets, "<new>Round prices to cents.</new>")
    result, _, _ = go("ace", model, tasks=toy.tasks(3), settings=ONLINE | {"merge_at": 0.9})
    texts = {id: each.text for id, each in Playbook.parse(result.rendered).bullets.items()}
    assert texts == {"b1": "Round prices to cents.", "b2": "Cats sleep a lot."}


@given(
    st.sampled_from(["", "Be safe.", "Be safe.\n", "Be safe.\n\nAnswer {input}"]),
    st.lists(st.tuples(st.sampled_from(SECTIONS), st.text("ab[]#:</playbook>", min_size=1))),
)
def test_a_playbook_is_read_back_from_its_prompt(base, bullets):
    book = Playbook(base)
    for section, text in bullets:
        book.add(PlaybookBullet(section, text, len(text), 1))
    again = Playbook.parse(book.format_prompt())
    assert (again.bullets, again.base.strip()) == (book.bullets, base.strip())


def test_the_curator_replaces_a_wrong_bullet():
    bullets = ['<add section="strategies">Say no.</add>', '<add replaces="b1">Say yes.</add>']
    result, _, _ = go("ace", curator(iter(bullets)), tasks=toy.tasks(3), settings=ONLINE)
    assert Playbook.parse(result.rendered).bullets == {
        "b1": PlaybookBullet("strategies", "Say yes.")
    }


def test_the_curator_sees_the_calls_of_the_retry():
    def model(prompt):
        return "Call: add(7)" if "A lesson" in prompt and "add(7)" not in prompt else "Answer: ok"

    _, prompts, _ = coach.go("ace", curator(iter([])), model, tasks=Tally().tasks()[:2], retries=1)
    assert "add(amount=7) -> 7" in next(each for each in prompts if "<add section" in each)
