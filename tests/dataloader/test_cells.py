import json
from pathlib import Path

import pytest

from evograft import InputError, Task
from evograft.dataloader import read_rows, tasks_from
from evograft.dataloader.limits import MAX_CELL_CHARS
from tests import toy

HUGE = "x" * (MAX_CELL_CHARS + 1)
FILES = {
    "a.csv": lambda: f"question,answer\nq,a\n{HUGE},a\n",
    "header.csv": lambda: f"question,{HUGE}\nq,a\n",
    "a.tsv": lambda: f"question\tanswer\nq\t{HUGE}\n",
    "a.jsonl": lambda: json.dumps({"question": HUGE, "answer": "a"}),
    "a.json": lambda: json.dumps([{"question": "q", "turns": [{"text": HUGE[::2]}] * 2}]),
}


def refusal(action):
    with pytest.raises(InputError, match="limit of 5,000,000 characters in a cell") as caught:
        action()
    return str(caught.value)


@pytest.mark.parametrize("name", FILES)
def test_a_huge_cell_is_refused_and_not_printed(name):
    Path(name).write_text(FILES[name]())
    assert len(refusal(lambda: read_rows(name))) < 300


def test_so_it_is_in_rows_and_tasks_from_python():
    assert "Row 1" in refusal(lambda: tasks_from([{"question": "q", "notes": HUGE}]))
    assert "Task 61" in refusal(lambda: toy.go(tasks=[*toy.tasks(), Task("q", HUGE)]))


def test_a_dry_run_prints_only_the_ends_of_a_long_cell(cli, server):
    rows = "".join(f"{n} {'x' * 30_000},a\n" for n in range(30))
    Path("long.csv").write_text(f"question,answer\n{rows}")
    for flags in ([], ["--json"]):
        printed = cli("evolve", "long.csv", "--model", "openai:toy", "--dry-run", *flags).out
        assert "characters cut" in printed and len(printed) < 10_000
