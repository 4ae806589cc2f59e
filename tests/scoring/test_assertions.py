import pytest

from evograft import InputError, Task, scorer
from evograft.scoring import infer_scorer


def score(gold, reply):
    task = Task("?", gold, fields={"city": "Oslo"})
    return scorer(infer_scorer([task]))(task, reply)


@pytest.mark.parametrize(
    ("assertion", "right", "wrong"),
    [
        ("icontains:Haus", "das haus", "das Heim"),
        ("contains: Haus", "das Haus", "das haus"),
        ("not-icontains:sorry", "Done.", "Sorry!"),
        ("Paris", "Paris", "paris"),
        ("equals:a: b", "a: b", "b"),
        ("cost", "cost", "free"),
        ("contains-any:red, blue", "It is blue.", "It is Blue."),
        ("icontains-all:red,blue", "Red and blue", "Red"),
        ("starts-with:Dear", "Dear Sir", "My Dear"),
        (r"regex:(?<year>\d{4})$", "in 2024", "2024 it was"),
        ("is-json", '{"a": 1}', 'So {"a": 1}'),
        ("contains-json", 'So {"a": 1}', "So 1"),
        ({"type": "equals", "value": {"a": 1}}, '{ "a": 1 }', '{"a": true}'),
        ({"type": "contains", "value": 42}, "It is 42.", "It is 4."),
        ({"type": "contains-all", "value": ["a, b", "{{ city }}"]}, "a, b Oslo", "a b Oslo"),
        ({"type": "word-count", "value": {"max": 2}}, "Two words", "Three whole words"),
    ],
)
def test_an_assertion_is_applied(assertion, right, wrong):
    gold = {"assert": [assertion]}
    assert (score(gold, right).reward, score(gold, wrong).reward) == (1, 0)


def test_an_assertion_in_a_plain_gold_column_is_not_a_text_to_print():
    assert score("icontains:Haus", "das Haus").reward == 1


def test_weights_and_the_threshold_count():
    assertions = [{"type": "contains", "value": "a", "weight": 3}, "contains:b"]
    assert score({"assert": assertions}, "a").reward == 0.75
    assert score({"assert": assertions}, "a").feedback == "The reply fails: contains 'b'."
    assert score({"assert": assertions, "threshold": 0.7}, "a").reward == 1


@pytest.mark.parametrize(
    ("assertion", "cause"),
    [
        ("llm-rubric:Is polite", "'llm-rubric' is not supported"),
        ("similar(0.8):Hello", "'similar' is not supported"),
        ("javascript:output.length < 9", "'javascript' is not supported"),
        ("file://check.py", "'file' is not supported"),
        ("is-xml", "'is-xml' is not supported"),
        ("is-valid-openai-tools-call", "'is-valid-openai-tools-call' is not supported"),
        ({"type": "latency", "threshold": 9}, "'latency' is not supported"),
        ({"type": "is-json", "value": {"required": ["a"]}}, "'is-json' has a schema"),
        ({"type": "equals", "value": "a", "transform": "x"}, "'equals' has a transform"),
        ({"type": "contains"}, "'contains' has no value"),
        ("contains:{{town}}", "names no column"),
        ("regex:(", "not a valid regular expression"),
    ],
)
def test_any_other_is_refused_by_name(assertion, cause):
    with pytest.raises(InputError, match=f"Task 1 .*{cause}"):
        scorer("assert").check([Task("?", {"assert": ["contains:a", assertion]})])
