import json
import pickle
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evograft.core.errors import InputError
from evograft.core.task import Task
from evograft.scoring import SCORER_NAMES, infer_scorer, scorer

OFFLINE = [name for name in SCORER_NAMES if name != "judge"]
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)

# For each scorer: a gold answer, replies that are right, and replies that are wrong.
CASES = {
    "exact": [
        (
            "Paris",
            [" paris. ", '**"Paris"**.', "```\nParis\n```", "~~~\nParis\n~~~", "“Paris”"],
            ["Paris, France", ""],
        ),
        ("C++", ["c++"], ["C", "C#"]),
        ("5", ["5.", "<think>7</think>5", "7</think>5"], ["-5", ".5", "5!", "<think>5"]),
        ("3.5", ["3.5"], ["35", "3 5"]),
        ("__init__", ["`__init__`"], ["init"]),
        ("café", ["CAFE\u0301"], ["cafe"]),
        (["NYC", "New York"], ["new  york", "nyc"], ["York"]),
        (True, ["True"], ["1"]),
    ],
    "contains": [
        ("5", ["It is 5.", "(5)", "$5"], ["15", "5.5", "0.5", "-5", "5,000", ".5", "1/5"]),
        ("no", ["No, never", "**no**", "_no_"], ["I do not know", "casino", "no_way"]),
        ("C", ["Use C."], ["Use C++"]),
        ("can", ["I can"], ["I can't"]),
        ("東京", ["首都は東京です"], ["京都です"]),
        ("5", ["答案是5个"], ["答案是15个"]),
        ("राम", ["वह राम है"], ["रामायण"]),
    ],
    "number": [
        (4, ["4.0", "3 + 1 = 4.", "4 cm^2", "8/2", "four", "4 m2"], ["14", "-4", "4 or 5", "10-4"]),
        (
            "2 * 9 = 18\n#### 18",
            ["#### 18\nin 2 steps", r"\boxed{18} of 20", "#### 1. Add\nSo 18", "#### **$18** (2)"],
            ["18 then #### 9", "1.2.18"],
        ),
        ("1,234.5", ["$1234.50", r"1{,}234.5", "1.234,5", "1.2345e3"], ["234.5"]),
        (-5, ["\u22125", "-$5", "$-5", "x=-5"], ["5", "- 5"]),
        (0.5, ["50%", "1/2", ".5", r"\boxed{\frac{1}{2}}", "0,5"], ["5", "50", "1/0"]),
        ("50%", ["50", "0.5", r"50\%"], ["0.5%"]),
        (1.5, ["1 1/2", r"1\frac{1}{2}"], ["1/2"]),
        (0.1 + 0.2, ["0.3"], ["0.3001"]),
        (10**18, [str(10**18)], [str(10**18 + 1), "9" * 5000]),
    ],
    "choice": [
        (
            "B",
            [
                "b",
                "(b)",
                "B) Vitamin C",
                "I think B",
                "A good pick is B",
                "A is wrong, and so is C.\n**Answer:** B",
                "The answer is B because A is too small",
                "It is B, not A",
                r"A fails, so \boxed{B}",
            ],
            ["A", "B or C", "Answer: B or C", "Answer: B, C", "B) x\nC) y", "Not B", "Bee", "B/C"],
        ),
        ("(A)", ["A", "The answer is A.", "A is right"], ["A cat sat", "A and B"]),
        ("I", ["I", "Answer: I"], ["I do not know", "I'm unsure"]),
    ],
    "regex": [(r"^\d{3}-\d{2}$", ["123-45"], ["123-456", "x" + "123-45" * 3000])],
    "json": [
        (
            {"a": 1},
            ['{"a": 1.0}', '```json\n{"a": 1}\n```\nnot {"a": 2}', 'So {x}: {"a": 1} [1]'],
            ['{"a": true}', '{"a": "1"}', "{'a': 1}", '[{"a": 1}]', "[" * 5000],
        ),
        ('["x", [0]]', ['Here: ["x", [0]]'], ['"x"', '["x", [false]]', '[[0], "x"]']),
    ],
    "f1": [("the Eiffel Tower", ["Eiffel tower."], ["the", "Louvre"]), ("-5", ["-5"], ["5"])],
}


@pytest.mark.parametrize(
    ("name", "gold", "right", "wrong"), [(name, *case) for name in CASES for case in CASES[name]]
)
def test_right_and_wrong_replies(name, gold, right, wrong):
    reward = pickle.loads(pickle.dumps(scorer(name)))
    rewards = {reply: reward(Task("?", gold), reply).reward for reply in right + wrong}
    assert rewards == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


LABELS = {"choices": ["card", "card lost", "refund"]}


@pytest.mark.parametrize(
    ("name", "options", "gold", "reply", "reward", "feedback"),
    [
        ("exact", {}, "refund", "It is a refund", 0, "extra words"),
        ("exact", {}, "card_lost", "card lost", 0, "punctuation"),
        ("exact", {}, "9", "<think>9", 0, "only reasoning"),
        ("f1", {}, "red fox", "red hen", 0.5, "Missing words: 'fox'. Extra words: 'hen'"),
        ("f1", {}, ["x", "東京"], "京都", 0.5, "東京"),
        ("number", {"tolerance": 0.01}, 3.14, "3.15", 1, "Correct"),
        ("number", {"tolerance": 0.01}, 3.14, "3.16", 0, "Expected '3.14', found '3.16'"),
        ("choice", LABELS, "card lost", "This is Card Lost.", 1, "Correct"),
        ("choice", LABELS, "card", "This is card lost.", 0, "found 'card lost'"),
        ("choice", LABELS, "card", "card or refund", 0, "several"),
        ("choice", LABELS, "card", "unsure", 0, "does not give one of 3 labels"),
        ("regex", {"pattern": r"A: (\w+)"}, "yes", "A: no\nA: Yes", 1, "Correct"),
        ("regex", {"pattern": r"A: (\w+)"}, "yes", "yes", 0, "Nothing in the reply matches"),
        ("json", {}, {"a": 1, "b": 2}, '{"a": 1}', 0.5, "'b': expected '2', but it is missing"),
        ("json", {}, {"a": 1}, '{"a": 1, "b": 2}', 0.5, "'b' should not be there"),
    ],
)
def test_options_partial_credit_and_feedback(name, options, gold, reply, reward, feedback):
    score = scorer(name, **options)(Task("?", gold), reply)
    assert score.reward == reward
    assert feedback in score.feedback


@pytest.mark.parametrize(
    ("name", "good", "bad", "cause"),
    [
        ("exact", "a", None, "no gold"),
        ("f1", "a", [], "no gold"),
        ("number", 1, "about 4", "not a number"),
        ("date", "2024-03-01", "01/03/2024", "not one clear date"),
        ("number", 1, True, "not a number"),
        ("regex", "a", "(", "not a valid regular expression"),
        ("json", {}, "{a}", "not JSON"),
        ("choice", "A", "12", "not among the choices"),
    ],
)
def test_check_names_the_task_that_cannot_be_scored(name, good, bad, cause):
    with pytest.raises(InputError, match=f"Task 2 .*second.*{cause}"):
        scorer(name).check([Task("first", good), Task("second", bad)])


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("exat", {}, "Did you mean 'exact'"),
        ("number", {"tolerence": 1}, "Did you mean 'tolerance'"),
        ("exact", {"case": True}, "takes no options"),
        ("number", {"tolerance": -1}, "0 or more"),
        ("choice", {"choices": "yes,no"}, "must be a list"),
        ("regex", {"pattern": "("}, "not a valid"),
        ("judge", {}, "needs model="),
    ],
)
def test_bad_names_and_options_are_refused(name, options, cause):
    with pytest.raises(InputError, match=cause):
        scorer(name, **options)


@pytest.mark.parametrize(
    ("golds", "name"),
    [
        ([4, "-1.5", "1,000", "0"], "number"),
        (["Add them.\n#### 18"], "number"),
        (["007", "12"], "auto"),
        ([{"a": 1}, "[1]"], "json"),
        (["A", "d"], "choice"),
        (["Paris", "4", "New York"], "auto"),
        ([["a", "b"]], "auto"),
        (["icontains:Haus", "Baum"], "assert"),
        (["card has not arrived in the post yet"] * 3, "auto"),
    ],
)
def test_the_scorer_is_inferred(golds, name):
    assert infer_scorer([Task("?", gold) for gold in golds]) == name


@pytest.mark.parametrize("gold", [None, "One long sentence that could be put many ways."])
def test_doubt_asks_for_a_scorer(gold):
    with pytest.raises(InputError, match=re.escape("--score: auto, exact")):
        infer_scorer([Task("?", gold)])


PIECES = [*'01A-.,/%{}[]"\n é*', "####", r"\boxed{", "answer: ", "e9", "<think>", "</think>"]


@pytest.mark.thorough
@seeded
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_reply_gets_a_reward_and_short_feedback(reply):
    for name in OFFLINE:
        score = scorer(name)(Task("?", {"choice": "A", "date": "2024-03-01"}.get(name, "1")), reply)
        assert 0 <= score.reward <= 1
        assert 0 < len(score.feedback) < 1000


@seeded
@given(st.text(st.sampled_from("aé字5-.+*_'\" "), min_size=1).filter(str.strip))
def test_the_gold_answer_is_right(gold):
    for name in ("exact", "contains", "f1", "auto"):
        assert scorer(name)(Task("?", gold), gold).reward == 1


@seeded
@given(st.integers(), st.integers())
def test_numbers_match_only_when_equal(gold, other):
    for number in (gold, other):
        reward = scorer("number")(Task("?", gold), f"After 3 steps: {number:,}.").reward
        assert reward == (number == gold)


@seeded
@given(st.dictionaries(st.text('a{}"`'), st.none() | st.integers() | st.lists(st.text("[]`"))))
def test_json_is_found_in_prose(gold):
    assert scorer("json")(Task("?", gold), f"Here: {json.dumps(gold)} Done.").reward == 1


@pytest.mark.parametrize(
    ("name", "options", "saved"),
    [
        ("exact", {}, "exact()"),
        ("contains", {}, "contains()"),
        ("number", {}, "number(tolerance=0.0)"),
        ("near", {}, "near(tolerance=0.0)"),
        ("f1", {}, "f1()"),
        ("regex", {}, "regex(pattern=None)"),
        ("json", {}, "json()"),
        ("judge", {"model": str}, "judge(rubric=None)"),
    ],
)
def test_the_identity_is_the_one_that_released_runs_saved(name, options, saved):
    assert scorer(name, **options).identity == saved


def test_the_identity_of_a_subclass_keeps_its_whole_name():
    class MyScorer(type(scorer("exact"))):
        pass

    assert MyScorer().identity == "myscorer()"


def test_scoring_does_not_change_the_identity():
    choice = scorer("choice", choices=["yes", "no"])
    before = choice.identity
    assert choice(Task("Is it?", "yes"), "I would say yes, I think.").reward == 1
    assert choice.identity == before == "choice(choices=['yes', 'no'])"
