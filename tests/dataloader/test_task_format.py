"""What a row becomes: its context, options, chat, images and files, and never its answer."""

import base64
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evograft.core.errors import InputError
from evograft.dataloader import infer_columns, tasks_from

GIF = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw==")
GIF_URL = f"data:image/gif;base64,{base64.b64encode(GIF).decode()}"
CITIES = ["Rome", "Oslo", "Bern"]
LETTERED = "Where?\n\nA. Rome\nB. Oslo\nC. Bern"


def one(row, **names):
    return tasks_from([row], **names)[0]


def turn(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    "name", ["context", "PASSAGE", "retrieved_context", "reference_document", "text", "input"]
)
def test_context_is_sent_before_the_question(name):
    task = one({"question": "Where?", name: "Ann is in Oslo.", "answer": "Oslo"})
    heading = name.replace("_", " ").capitalize()
    assert task.prompt == f"{heading}: Ann is in Oslo.\n\nWhere?"
    assert task.fields == {"question": "Where?", name: "Ann is in Oslo."}


@pytest.mark.parametrize(
    "name",
    ["explanation", "Rationale", "solution", "label_id", "answer_context", "notes", "context_id"],
)
def test_other_columns_are_not_sent_unless_named(name):
    row = {"question": "Where?", name: "It is Oslo.", "answer": "Oslo"}
    assert one(row).prompt == "Where?"
    assert "It is Oslo." in one(row, send=[name]).prompt


@pytest.mark.parametrize(
    "copy", [str.upper, "So the answer is {}.".format, lambda gold: f"city-{CITIES.index(gold)}"]
)
def test_a_context_that_copies_the_gold_is_not_sent(copy):
    rows = [{"question": "Where?", "context": copy(gold), "answer": gold} for gold in CITIES * 4]
    assert {task.prompt for task in tasks_from(rows)} == {"Where?"}


def test_a_column_can_be_withheld_but_the_gold_cannot_be_sent():
    row = {"question": "Where?", "context": "In the north.", "answer": "Oslo"}
    assert one(row, withhold="Context").prompt == "Where?"
    with pytest.raises(InputError, match="'answer' is the gold"):
        one(row, send="answer")


def test_options_are_read_as_pandas_saves_a_data_sets_arrays():
    texts, labels = (f"array({each}, dtype=object)" for each in (CITIES, [*"ABC"]))
    choices = f"{{'text': {texts},\n 'label': {labels}}}"
    assert one({"question": "Where?", "choices": choices, "answerKey": "B"}).prompt == LETTERED
    code = ["np.array([1])", "list()"]
    assert [*one({"question": "Which?", "choices": repr(code)}).options.values()] == code


def test_a_pair_of_texts_is_sent_under_both_names():
    task = one({"premise": "It rains.", "hypothesis": "It is wet.", "label": "entailment"})
    assert task.prompt == "Premise: It rains.\n\nHypothesis: It is wet."


@pytest.mark.parametrize(
    "cells",
    [
        {"A": "Rome", "B": "Oslo", "C": "Bern", "D": "", "answer": "b"},
        {"Option A": "Rome", "Option B": "Oslo", "Option C": "Bern", "Correct": "Option B"},
        {"opa": "Rome", "opb": "Oslo", "opc": "Bern", "answer": "Oslo"},
        {"choice1": "Rome", "choice2": "Oslo", "choice3": "Bern", "answer": "2"},
        {"ending0": "Rome", "ending1": "Oslo", "ending2": "Bern", "label": 1.0},
        {"choices": CITIES, "answer": "oslo"},
        {"choices": CITIES, "answer": "\uff22"},
        {"choices": json.dumps(CITIES), "answer": "(B)"},
        {"choices": repr(CITIES), "answer": "B. Oslo"},
        {"choices": "['Rome' 'Oslo'\n 'Bern']", "answer": "B"},
        {"options": "Rome | Oslo | Bern", "answer": "B"},
        {"options": "a ) Rome , b ) Oslo , c ) Bern", "correct": "b"},
        {"options": ["A)Rome", "B)Oslo", "C)Bern"], "correct": "B"},
        {"options": {"A": "Rome", "B": "Oslo", "C": "Bern"}, "answer_idx": "B", "answer": "Oslo"},
        {"choices": {"label": ["1", "2", "3"], "text": CITIES}, "answerKey": "2"},
        {"choices": [{"text": c, "correct": c == "Oslo"} for c in CITIES], "answer": "B"},
    ],
)
def test_options_are_lettered_and_the_gold_is_a_letter(cells):
    task = one({"question": "Where?", **cells})
    assert (task.prompt, task.gold) == (LETTERED, "B")
    assert task.options == dict(zip("ABC", CITIES, strict=True))


def test_a_nested_question_with_its_options():
    listed = [{"label": label, "text": city} for label, city in zip("ABC", CITIES, strict=True)]
    task = one({"question": {"stem": "Where?", "choices": listed}, "answerKey": "B"})
    assert (task.prompt, task.gold) == (LETTERED, "B")


@settings(max_examples=25)
@given(st.lists(st.integers(0, 2), max_size=6), st.integers(0, 1), st.sampled_from([int, str]))
def test_the_column_shows_whether_places_count_from_0_or_1(places, base, kind):
    places = [*places, 0, 2]
    rows = [{"question": "?", "choices": CITIES, "answer": kind(n + base)} for n in places]
    assert [task.gold for task in tasks_from(rows)] == ["ABC"[n] for n in places]


@pytest.mark.parametrize(
    ("choices", "golds", "flags"),
    [
        (CITIES, [1, 2], "index0 or --gold-is index1"),
        (["2", "0", "1"], ["0", "2"], "text or --gold-is index0"),
    ],
)
def test_an_ambiguous_gold_is_asked_about(choices, golds, flags):
    rows = [{"question": "?", "choices": choices, "answer": gold} for gold in golds]
    with pytest.raises(InputError, match=flags):
        tasks_from(rows)
    assert tasks_from(rows, gold_is="index0")[1].gold == "C"


@pytest.mark.parametrize("gold", ["A, C", "AC", [2, 0], ["Rome", "Bern"]])
def test_several_right_options(gold):
    assert one({"question": "?", "choices": CITIES, "answer": gold}).gold == "A, C"


def test_a_gold_that_names_no_option_is_refused_by_its_row():
    rows = [{"question": "?", "choices": CITIES, "answer": gold} for gold in "ABE"]
    with pytest.raises(InputError, match=r"Row 3 .*'E', names none of its 3 options"):
        tasks_from(rows)


def test_columns_a_and_b_that_are_no_options_are_sent_by_name():
    task = one({"question": "Add them.", "a": "20", "b": "30", "answer": "50"})
    assert (task.prompt, task.gold) == ("A: 20\n\nB: 30\n\nAdd them.", "50")


def test_distractors_are_mixed_with_the_right_answer():
    rows = [
        {"question": "?", "correct_answer": f"x{n}", "distractor1": "y", "distractor2": "z"}
        for n in range(20)
    ]
    tasks = tasks_from(rows)
    assert [task.options[task.gold] for task in tasks] == [f"x{n}" for n in range(20)]
    assert {task.gold for task in tasks} == {*"ABC"}


CHAT = [turn("system", "Be brief."), turn("user", "Hi"), turn("assistant", "Yes?")]
CHAT += [turn("user", "Where?")]
REPLY = turn("assistant", "Oslo")
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*CHAT, REPLY | {"weight": 1}]},
        {"messages": [*CHAT, REPLY], "category": "travel"},
        {"chat": json.dumps([*CHAT, REPLY])},
        {"prompt": repr(CHAT), "answer": "Oslo"},
        {"messages": [*CHAT, turn("assistant", "Rome")], "expected": "Oslo"},
        {"input": CHAT, "ideal": "Oslo"},
        {"prompt": CHAT, "completion": [REPLY]},
        {"input": {"messages": CHAT}, "preferred_output": [REPLY]},
        {"system": "Be brief.", "messages": [*CHAT[1:], REPLY]},
        {
            "conversations": [
                {"from": SPEAKERS[m["role"]], "value": m["content"]} for m in [*CHAT, REPLY]
            ]
        },
    ],
)
def test_a_chat_is_sent_as_turns_and_its_last_reply_is_the_gold(row):
    task = one(row)
    assert (task.to_messages(), task.gold) == (CHAT, "Oslo")
    assert "Oslo" not in repr(dict(task.fields))


def test_a_chat_that_ends_with_a_tool_call_is_refused():
    call = {"role": "assistant", "tool_calls": [{"id": "1"}]}
    with pytest.raises(InputError, match=r"Row 1 .* calls a tool"):
        one({"messages": [*CHAT, call]})


def test_alpaca_sends_the_instruction_and_any_input():
    rows = [
        {"instruction": "Translate.", "input": "Haus", "output": "house"},
        {"instruction": "Name a city.", "input": "", "output": "Oslo"},
    ]
    assert [task.prompt for task in tasks_from(rows)] == [
        "Input: Haus\n\nTranslate.",
        "Name a city.",
    ]


def test_an_instruction_that_every_row_shares_is_the_system_message():
    rows = [{"instruction": "Translate.", "input": word, "output": "x"} for word in ("Haus", "Hut")]
    assert tasks_from(rows)[0].to_messages() == [turn("system", "Translate."), turn("user", "Haus")]


def test_a_column_with_the_whole_example_is_not_sent():
    row = {"instruction": "Translate.", "input": "Haus", "output": "house"}
    assert "house" not in one(row | {"text": "Translate.\nHaus\n### Response:\nhouse"}).prompt


@pytest.mark.parametrize(
    "cells",
    [
        {"image": "scans\\a.gif"},
        {"receipt": "scans/a.gif"},
        {"files": "scans/a.gif"},
        {"images": '["scans/a.gif"]'},
        {"image": GIF},
        {"image": {"bytes": GIF, "path": "gone.gif"}},
        {"image": GIF_URL},
        {"image": GIF_URL.partition(",")[2]},
    ],
)
def test_an_image_is_sent_as_one(cells):
    Path("data/scans").mkdir(parents=True)
    Path("data/scans/a.gif").write_bytes(GIF)
    task = one({"question": "Total?", **cells, "answer": "4"}, folder="data")
    assert task.to_messages()[0]["content"] == [
        {"type": "image_url", "image_url": {"url": GIF_URL}},
        {"type": "text", "text": "Total?"},
    ]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": GIF_URL}},
        {"type": "image_url", "image_url": {"url": "a.gif"}},
        {"type": "input_image", "image_url": GIF_URL},
        {"type": "image", "source": {"type": "base64", "data": GIF_URL.partition(",")[2]}},
    ],
)
def test_an_image_in_a_message_stays_one(part):
    Path("a.gif").write_bytes(GIF)
    task = one({"messages": [turn("user", [part]), REPLY]})
    assert task.messages[0]["content"] == [{"type": "image_url", "image_url": {"url": GIF_URL}}]


def test_an_image_alone_is_a_task():
    task = one({"image": GIF, "label": "cat"})
    assert (task.prompt, task.gold, task.images[0].read_bytes()) == ("", "cat", GIF)


def test_files_are_attached_and_a_missing_one_is_refused():
    Path("policy.txt").write_text("Up to $40.")
    rows = [{"question": "May we?", "files": name} for name in ("policy.txt", "lost.txt")]
    assert "Up to $40." in tasks_from(rows[:1])[0].to_messages()[0]["content"]
    with pytest.raises(InputError, match=r"Row 2 .*lost\.txt"):
        tasks_from(rows)
    with pytest.raises(InputError, match=r"Row 1 .*lost\.png"):
        one({"question": "What?", "image": "lost.png"})


def test_nested_fields_are_inferred_or_named_and_the_gold_stays_out():
    row = {"inputs": {"question": "Where?", "tier": "gold"}, "outputs": {"answer": "Oslo"}}
    for names in ({}, {"prompt": "Inputs.Question", "gold": "outputs.answer"}):
        task = one(row, **names)
        assert (task.prompt, task.gold) == ("Tier: gold\n\nWhere?", "Oslo")
        assert "Oslo" not in repr(dict(task.fields))


def test_promptfoo_tests_become_tasks():
    check = {"type": "icontains", "value": "{{expected}}"}
    variables = {"language": "German", "phrase": "the old house", "expected": "Haus"}
    task = one({"description": "A noun.", "vars": variables, "assert": [check]})
    assert (task.prompt, task.gold) == (
        "Language: German\n\nPhrase: the old house",
        {"assert": [check]},
    )
    assert task.fields["expected"] == "Haus"

    task = one(
        {"text": "house", "__expected1": "icontains:Haus", "__expected2": "", "__metric": "m"}
    )
    assert (task.prompt, task.gold) == ("house", {"assert": ["icontains:Haus"]})


@pytest.mark.parametrize("reference", ["{}", "1000{}", "TCK-2024-00{}"])
def test_a_reference_number_is_not_the_gold(reference):
    rows = [{"Reference": reference.format(n), "Message": "Hi", "Category": "x"} for n in range(9)]
    assert infer_columns(rows) == ("Message", "Category")


def test_a_reference_is_the_gold_or_a_question():
    assert infer_columns([{"question": "2 + 2?", "reference": "4"}])[1] == "reference"
    for row in (
        {"Reference": "TCK-1001", "Message": "Hi", "Priority": "low"},
        {"Reference": "Sorry to hear it.", "Message": "Hi", "Category": "refund"},
    ):
        with pytest.raises(InputError, match="which column is the gold"):
            infer_columns([row])
