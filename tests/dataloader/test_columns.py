import pytest

from evograft.core.errors import InputError
from evograft.core.task import Task
from evograft.dataloader import infer_columns, tasks_from


def rows_with(columns):
    return [dict.fromkeys(columns.split(","), "x")]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("id,question,answer,category", ("question", "answer")),
        ("text,category", ("text", "category")),
        ("Input ,OUTPUT", ("Input ", "OUTPUT")),
        ("label,text", ("text", "label")),
        ("prompt,expected_output", ("prompt", "expected_output")),
        ("question,category", ("question", None)),
        ("prompt", ("prompt", None)),
        ("instruction,input,output", ("instruction", "output")),
        ("text,label,label_text", ("text", "label_text")),
        ("text,label,correct", ("text", "label")),
        ("problem,solution,final_answer", ("problem", "final_answer")),
    ],
)
def test_columns_are_inferred(columns, expected):
    assert infer_columns(rows_with(columns)) == expected


@pytest.mark.parametrize("columns", ["foo,bar", "text,message,output", "text,label,intent"])
def test_doubt_is_refused_with_the_columns_and_the_flags(columns):
    with pytest.raises(InputError, match=rf"'{columns.split(',')[-1]}'.*--prompt and --gold"):
        infer_columns(rows_with(columns))


def test_a_doubtful_gold_column_is_not_used():
    assert tasks_from(rows_with("text,label,intent"))[0].gold is None


def test_a_task_keeps_every_column_but_the_gold_one():
    rows = [{" Q": "cafe\u0301?", "A": 0, "Doc": 7}]
    assert tasks_from(rows, prompt="q", gold="a", group="doc") == [
        Task("café?", 0, "7", {" Q": "cafe\u0301?", "Doc": 7})
    ]
    assert tasks_from(rows_with("question,answer"))[0].fields.keys() == {"question"}


def test_prompts_become_text():
    tasks = tasks_from({"input": value} for value in (0, {"a": "é"}))
    assert [task.prompt for task in tasks] == ["0", '{"a": "é"}']


@pytest.mark.parametrize(
    ("rows", "names", "cause"),
    [
        (rows_with("question,answer"), {"gold": "anser"}, "Did you mean 'answer'.*'question'"),
        (rows_with("question,Gold,GOLD"), {"gold": "gold"}, "'Gold', 'GOLD'"),
        (rows_with("question"), {"prompt": "question", "gold": "question"}, "both"),
        ([*rows_with("question"), {"question": " "}], {}, "Row 2 .* 'question'"),
        ([*rows_with("question,answer"), {"question": "x"}], {}, "Row 2 .* 'answer'"),
        ([{"question": "x", "answer": float("nan")}], {}, "Row 1 .* 'answer'"),
        (
            [*rows_with("question,answer"), *[{"question": "x"}] * 13, {"answer": "Total"}],
            {},
            r"Row 2 .* 'answer'.*\n13 other rows .*: Row 3, .*, Row 12 and 3 more\.$",
        ),
        (
            [{"question": "x", "w": cell} for cell in ("", "1", "many")],
            {"weight": "w"},
            r"Row 1 .* no weight.*\n1 other row .*: Row 3\.$",
        ),
        ([], {}, "no rows"),
        ("data.csv", {}, "read_rows"),
    ],
)
def test_bad_rows_and_names_are_refused(rows, names, cause):
    with pytest.raises(InputError, match=cause):
        tasks_from(rows, **names)
