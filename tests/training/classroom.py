"""What the tests of the learners share."""

import csv
import json
import sqlite3
from contextlib import closing
from pathlib import Path

from evograft.demos import learner_arguments
from evograft.training.updates import UpdateConfig, unpack_examples


def demo(method, **settings):
    given = learner_arguments(method)
    return given | {
        "method": method,
        "settings": given["settings"] | settings,
        "asynchronous": False,
    }


def orders(run_dir):
    """Each update that the run has begun, with its examples."""
    try:
        with closing(
            sqlite3.connect(f"file:{run_dir}/journal.sqlite?mode=ro", uri=True)
        ) as journal:
            rows = journal.execute(
                """SELECT json_extract(step, '$.inputs') FROM steps
                WHERE json_extract(step, '$.operator') = 'train' ORDER BY id"""
            ).fetchall()
    except sqlite3.OperationalError:  # it has not begun
        return []
    found = [json.loads(text) for (text,) in rows]
    return [(UpdateConfig(**each["update"]), unpack_examples(each["examples"])) for each in found]


def updates_in(history):
    said = (each.summary for each in history if each.kind == "proposed")
    return [int(each.split()[1].rstrip(":")) for each in said]


def as_file(tasks, gold=True):
    with Path("tasks.csv").open("w", newline="") as file:
        rows = [("question", "answer"), *((task.prompt, task.gold) for task in tasks)]
        csv.writer(file).writerows(row[: 1 + gold] for row in rows)
    return "tasks.csv"
