import re
from itertools import product

import pytest

from evograft import InputError, Mem0
from tests import toy
from tests.methods.study import decided, go

MODES = ["paper", "add-only"]


def model(prompt):
    """Each sentence is a fact. A new home contradicts an old one, and a new pet extends one."""
    if exchange := re.search(r"(?s)<exchange>\nuser: (.*)\n</exchange>", prompt):
        return "".join(f"<fact>{each}</fact>" for each in exchange[1].split(". "))
    if "<memories>" not in prompt:
        return "A summary."
    fact = re.search("<fact>(.*)</fact>", prompt)[1]
    if "Lives" in fact and (old := re.search(r"(\d+)\. Lives", prompt)):
        return f'<delete id="{old[1]}"/>'
    if "Has" in fact and (old := re.search(r"(\d+)\. (Has.*)", prompt)):
        return f'<update id="{old[1]}">{old[2]} and a dog</update>'
    return "<none/>" if "Dwells" in fact else "<add/>"


def texts(memory, **scope):
    return [fact.text for fact in memory.facts(**scope)]


@pytest.mark.parametrize("mode", MODES)
def test_a_repeated_fact_adds_nothing(mode):
    memory = Mem0(model, mode=mode)
    memory.add("Likes tea", user="a")
    assert [each.action for each in memory.add("likes tea!", user="a")] == ["none"]
    assert texts(memory, user="a") == ["Likes tea"]


@pytest.mark.parametrize(
    ("mode", "kept", "calls"),
    [("paper", ["Lives in Oslo"], 3), ("add-only", ["Lives in Rome", "Lives in Oslo"], 2)],
)
def test_a_contradiction_replaces_or_coexists(mode, kept, calls):
    memory = Mem0(counted := toy.Counted(model), mode=mode)
    memory.add("Lives in Rome", user="a")
    memory.add([{"role": "user", "content": "Lives in Oslo"}], user="a")
    assert (texts(memory, user="a"), len(counted.calls)) == (kept, calls)


def test_the_model_may_update_a_fact_or_leave_it_and_they_persist():
    with Mem0(model, "facts.sqlite") as memory:
        memory.add("Has a pet cat. Lives in Rome", user="a")
        first = memory.facts(user="a")[0].id
        memory.add("Has a pet dog. Dwells in Rome", user="a")
    with Mem0(model, "facts.sqlite") as memory:
        assert texts(memory, user="a") == ["Has a pet cat and a dog", "Lives in Rome"]
        assert memory.search("dog", user="a")[0].id == first
        memory.update(first, "Has no pet", user="a")
        memory.delete(memory.search("Rome", user="a")[0].id, user="a")
        assert texts(memory, user="a") == ["Has no pet"]


@pytest.mark.parametrize("mode", MODES)
def test_nothing_crosses_users(mode):
    memory = Mem0(counted := toy.Counted(model), mode=mode)
    memory.add("Lives in Rome", user="a", agent="x")
    memory.add("Lives in Oslo", user="b", agent="x")
    assert "Rome" not in str(counted.calls[1:])
    assert [each.text for each in memory.search("Lives in Rome", user="b")] == ["Lives in Oslo"]
    assert memory.search("Lives", agent="x") == memory.search("Lives", user="a", run="1") == []
    with pytest.raises(InputError, match="no fact"):
        memory.delete(memory.facts(user="a")[0].id, user="b")
    memory.forget(user="a")
    memory.add("Likes tea", user="a", agent="x")
    assert "Rome" not in counted.calls[-1][0]
    assert (texts(memory, user="a"), texts(memory, user="b")) == (["Likes tea"], ["Lives in Oslo"])


def test_extraction_sees_a_summary_and_the_last_ten_messages():
    memory = Mem0(counted := toy.Counted(model))
    for number in range(25):
        memory.add(f"word{number}", user="a")
    last = [prompt for (prompt,) in counted.calls if "<exchange>" in prompt][-1]
    assert re.findall(r"word(\d+)", last) == [str(n) for n in range(14, 25)]
    assert "A summary." in last


def test_add_only_ranking_adds_meaning_keywords_and_entities():
    memory = Mem0(model, mode="add-only", embedder=lambda texts: [[1.0, 0.0] for _ in texts])
    for fact in ["Met Ada", "Sang in a choir", "Swam", "Ran", "Slept"]:
        memory.add(fact, infer=False, user="a")
    named, worded, other = memory.search("did Ada join the choir", 3, user="a")
    assert (named.text, worded.text) == ("Met Ada", "Sang in a choir")
    assert named.score == pytest.approx((1 + named.bm25 / (named.bm25 + 10) + 0.5) / 2.5)
    assert worded.score > other.score == pytest.approx(1 / 2.5)


@pytest.mark.parametrize(
    ("scope", "said"), [({}, "user="), ({"user_id": "a"}, "user"), ({"user": None}, "must be text")]
)
def test_a_missing_or_mistaken_scope_is_refused(scope, said):
    with pytest.raises(InputError, match=said):
        Mem0(model).search("tea", **scope)


@pytest.mark.slow
def test_with_the_real_embedder_paraphrases_are_found_among_ten_thousand_facts():
    wanted = {
        "Which foods are unsafe to eat?": "Peanuts give her a severe allergic reaction",
        "What is her job?": "Works as a nurse in a hospital",
        "Does she own any animals?": "Has two cats and a parrot",
        "How does she get to the office?": "Commutes by tram every morning",
    }
    verbs = ["Bought", "Sold", "Painted", "Lost", "Repaired"]
    things = ["bicycle", "piano", "lamp", "laptop", "sofa", "camera", "kayak", "clock"]
    others = [f"{v} a {t} in {year}" for v, t, year in product(verbs, things, range(1775, 2025))]
    with Mem0(model, "facts.sqlite") as memory:
        for fact in [*others, *wanted.values()]:
            memory.add(fact, infer=False, user="a")
        for question in wanted:
            memory.add(question, infer=False, user="b")
    for mode in MODES:
        with Mem0(model, "facts.sqlite", mode=mode) as memory:
            first = [memory.search(question, user="a")[0].text for question in wanted]
            assert first[:3] == [*wanted.values()][:3]  # the model sees no link to the tram
            for question, fact in wanted.items():
                found = memory.search(question, user="a")
                found += memory.search(fact, 100, user="b")
                assert [each.tags["user"] for each in found] == ["a"] * 5 + ["b"] * 4


def learn(facts, calls=300):
    """Blue items need no fact, and one fact about all items ruins every answer."""
    left = iter(facts)

    def author(prompt):
        return "<add/>" if "<memories>" in prompt else f"<fact>{next(left, 'none')}</fact>"

    def run(text, task):
        is_right = toy.colour(task) == "blue" or toy.rule(task) in text
        return "yes" if is_right and "Skip each item." not in text else "no"

    settings = {"embedder": "none", "batch": 5}
    return go("mem0", author, calls, run=run, tasks=toy.tasks(24), settings=settings)[0]


def test_as_a_method_it_undoes_facts_that_hurt_and_keeps_those_that_help():
    result = learn(["Skip each item.", *["none"] * 9, "Handle red."])
    assert result.rendered["memories"] == "Handle red."
    assert "undone" in decided(result, "rejected")[0].evidence


@pytest.mark.thorough
@pytest.mark.parametrize("calls", [45, 300])
def test_as_a_method_it_returns_no_memory_that_it_has_not_seen_to_help(calls):
    assert learn((f"Here is item {n}." for n in range(99)), calls).verdict == "unchanged"
    assert "Handle red." in learn(["Handle red.", *map(str, range(99))], calls).rendered["memories"]
