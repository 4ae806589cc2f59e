"""A start and a row's columns, together: each is sent once, and the gold fits what is shown."""

import json
from pathlib import Path

import pytest

from evograft import LLMAgent, Task, load_agent, scorer, scripted, tasks_from
from evograft.build.rows import StartFitter, StartSlots, reformat
from evograft.core.artifact import Artifact
from evograft.core.task import Rollout, Score
from evograft.dataloader import read_text
from evograft.operators.reflect import ReflectOperator, example_answer
from evograft.scoring import infer_scorer

TREES = ["amber", "birch", "cedar"]
CHOICES = [{"question": f"Tree {n}?", "choices": TREES, "answer": n} for n in (1, 0, 2)]
PASSAGE = "Meals are refunded up to forty dollars a day, if a receipt is handed in within a month. "


def fit(rows, start, is_filled_here=True):
    tasks = tasks_from(rows)
    slots = StartSlots(start, None, is_filled_here)
    return reformat(tasks, StartFitter(slots, tasks, drops_system=False, is_folder=False))


def sent(start, task):
    return "\n".join(message["content"] for message in LLMAgent.messages(start, task))


@pytest.mark.parametrize(
    ("start", "right", "wrong"),
    [
        ("{{question}}\nA. {{choices[0]}}\nB. {{choices[1]}}\nC. {{choices[2]}}", "B", "A"),
        ("{% for c in choices %}({{ 'abc'[loop.index0] }}) {{ c }}\n{% endfor %}", "birch", "C"),
        ("{% for c in choices %}{{ loop.index }}. {{ c }}\n{% endfor %}", "2", "1"),
        ("{% for c in choices %}{{ loop.index0 }}: {{ c }}\n{% endfor %}", "1", "2"),
        ("{{#choices}}- {{.}}\n{{/choices}}", "birch", "amber"),
        ("Give the index in {choices}.", "1", "2"),
        ("Pick one of {{ choices | length }}.", "B", "A"),
    ],
)
def test_the_gold_names_an_option_as_the_start_shows_it(start, right, wrong):
    tasks = fit(CHOICES, start)
    reward = scorer(infer_scorer(tasks)).for_tasks(tasks)
    assert sent(start, tasks[0]).count("birch") == 1
    assert [reward(tasks[0], reply).reward for reply in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    "start",
    [
        "{% if context %}Use the passage.{% endif %}",
        "{{#context}}Use the passage.{{/context}}",
        "It has {{ context | length }} characters.",
        "Use $context or %(context)s.",
        "{% if context %}{{ context | trim }}{% endif %}",
    ],
)
def test_a_column_that_the_start_only_names_is_still_sent(start):
    [task] = fit([{"context": PASSAGE, "question": "How much?", "answer": "40"}], start)
    assert sent(start, task).count("forty dollars") == 1


def test_a_slot_is_trusted_where_the_users_own_code_fills_it():
    rows = [{"context": PASSAGE, "question": "How much?", "answer": "40"}]
    assert fit(rows, "Use $context.", is_filled_here=False)[0].prompt == "How much?"


@pytest.mark.parametrize("cell", ["Bonjour", ""])
def test_alpacas_template_gets_the_input_column(cell):
    rows = [{"instruction": "Translate.", "input": cell, "output": "Hello"}]
    rows.append({"instruction": "Shorten.", "input": "Good day", "output": "Hi"})
    start = "Instruction: {instruction}\nInput: {input}\nResponse:"
    assert sent(start, fit(rows, start)[0]) == start.format(**rows[0])


def test_a_system_column_that_the_start_places_is_sent_once():
    rows = [{"system_prompt": f"Be kind {n}.", "question": "Why?", "answer": "so"} for n in (1, 2)]
    start = "{{ system_prompt }} Be brief."
    assert sent(start, fit(rows, start)[0]) == "Be kind 1. Be brief.\nWhy?"


def test_a_slot_for_a_chat_gets_its_last_question_and_never_its_reply():
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    start = "Chat: {messages}"
    assert sent(start, fit([{"messages": turns}], start)[0]) == "Chat: Why?"


def test_a_latex_argument_is_no_slot():
    row = {"question": "Tree?", "A": "amber", "B": "birch", "answer": "B", "solution": "Birch!"}
    start = r"End with \boxed{A} or \boxed{solution}."
    assert sent(start, fit([row], start)[0]) == f"{start}\nTree?\n\nA. amber\nB. birch"


def test_a_prompt_file_joins_the_options_as_its_run_did(tmp_path):
    (path := tmp_path / "prompt.md").write_text(start := "Q: {{ question }}\nAnswer:")
    agent = load_agent(path, scripted(lambda prompt: prompt))
    asked = agent("Tree 1?", question="Tree 1?", choices=TREES)
    assert asked == sent(start, fit(CHOICES, start)[0])


def test_long_texts_of_any_name_are_sent_unless_they_may_be_about_the_answer():
    rows = [
        {
            "handbook": f"{n} {PASSAGE * 2}", "notes": f"{n} notes {PASSAGE * 2}",
            "question": f"Case {n}?", "why": f"{n} why {PASSAGE * 2}", "answer": f"no {n}",
            "terms": f"{n // 3} terms {PASSAGE * 2}", "support": f"{n} support {PASSAGE * 2}",
        }
        for n in range(6)
    ]  # fmt: skip
    headings = [each.partition(":")[0] for each in tasks_from(rows)[0].prompt.split("\n\n")]
    assert headings == ["Handbook", "Terms", "Case 0?"]


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        ({"text": ["Oslo", "in Oslo"], "answer_start": [3, 0]}, "Oslo"),
        ({"text": [], "answer_start": []}, "unanswerable"),
        ('["Oslo", "Oslo, Norway"]', "Oslo"),
        ({"assert": ["icontains:Haus"]}, ""),
        ("icontains:Haus", ""),
        ({"city": "Oslo"}, '{"city": "Oslo"}'),
    ],
)
def test_a_worked_example_shows_a_reply_and_not_the_golds_notation(gold, answer):
    task = Task("Where?", gold)
    assert example_answer(task, [task]) == answer


def test_a_worked_example_shows_the_whole_of_a_set():
    golds = ["red", "blue"], ["red", "pink"], ["blue", "pink"]
    tasks = [Task(f"Tags of {n}?", gold) for n, gold in enumerate(golds)]
    assert json.loads(example_answer(tasks[0], tasks)) == ["red", "blue"]


def test_the_reflector_sees_only_the_nested_fields_that_the_start_reads():
    task = Task("Where?", "Oslo", fields={"user": {"Tier": "gold", "address": "Elm Street"}})
    failure = task, Rollout(0, "ok", "Rome", Score(0))
    start = Artifact({"prompt": "Help a {{ user.tier }} customer."})
    request = ReflectOperator("prompt").request(start, {"": [failure]})
    assert "Column user.Tier: gold" in request and "Elm Street" not in request


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("and ant bee cow o'neil yak", 1),
        ("Sorted: **and, ant, bee, cow, o'neil, yak**.", 1),
        ("Here:\n1. and\n2. ant\n3. bee\n4. cow\n5. o'neil\n6. yak\n\nAnything else?", 1),
        ("We have yak cow and o'neil bee ant. So the answer is and ant bee cow o'neil yak.", 1),
        ("and ant cow bee o'neil yak", 0),
        ("and ant bee cow o'neil", 0),
        ("and ant bee cow o'neil yak zebra", 0),
    ],
)
def test_sorted_words_are_scored_by_their_order(reply, expected):
    question = "Sort the following words alphabetically: List: yak cow and o'neil bee ant"
    tasks = [Task(question, "and ant bee cow o'neil yak")]
    assert scorer(infer_scorer(tasks)).for_tasks(tasks)(tasks[0], reply).reward == expected


def test_a_short_text_with_a_terminals_colours_is_not_binary(tmp_path):
    Path(path := tmp_path / "log.txt").write_text(text := "\x1b[31mfailed\x1b[0m\x07\n\x1a")
    assert read_text(path) == text


def test_a_slot_shows_neither_an_options_mark_nor_an_images_name():
    Path("birch.gif").write_bytes(b"GIF89a\x01\x00\x01\x00\x00\x00\x00;")
    options = [{"text": each, "correct": each == "birch"} for each in TREES]
    row = {"question": "Which?", "image": "birch.gif", "options": options, "answer": "birch"}
    start = "{{ image }} {{ question }} {{ options }}"
    (turn,) = LLMAgent.messages(start, fit([row], start)[0])
    text = turn["content"][-1]["text"]
    assert "cedar" in text and "correct" not in text and ".gif" not in text
