"""A command that answers tasks cannot read the gold from a backup or an export."""

import gzip
import json
import lzma
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from evograft import Task
from evograft.dataloader.task_files import find_data_copies

TASKS = [Task(f'Where is "café" {n},\nR&D please?', f"street{n}") for n in range(12)]


def found(tasks=TASKS):
    here, data = Path.cwd(), Path("cases.csv").resolve()
    return {str(file.relative_to(here)) for file in find_data_copies([data], tasks, [here], [data])}


def test_copies_are_found_by_name_and_by_content():
    rows = [(task.prompt, task.gold) for task in TASKS]
    named = {"cases_old.csv", "cases.xlsx", "cases.csv.bak", "Copy of cases (1).parquet"}
    for name in (*named, "cases.csv", "cases.py", "cases.md", "showcases.csv"):
        Path(name).write_text("other")
    Path("old").mkdir()
    Path("old/dump.json").write_text(json.dumps(rows[3:8]))
    Path("few_shot.json").write_text(json.dumps(rows[:4]))
    Path("wide.txt").write_text("\n".join(map("\t".join, rows)), "utf-16")
    Path("dump.gz").write_bytes(gzip.compress(json.dumps(rows).encode()))
    Path("broken.zip").write_bytes(b"PK\3\4")
    with zipfile.ZipFile("export.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        cells = "".join(f"<si><t>{prompt.replace('&', '&amp;')}</t></si>" for prompt, _ in rows)
        book.writestr("xl/sharedStrings.xml", cells)
    with closing(sqlite3.connect("app.db")) as database, database:
        database.execute("create table rows (prompt, gold)")
        database.executemany("insert into rows values (?, ?)", rows)
    assert found() == {*named, "old/dump.json", "wide.txt", "dump.gz", "export.xlsx", "app.db"}


def test_copies_are_found_in_parquet_and_compressed_files():
    rows = [{"q": task.prompt, "a": task.gold} for task in TASKS]
    parquet.write_table(pyarrow.Table.from_pylist(rows), "export.parquet", compression="zstd")
    Path("dump.json.xz").write_bytes(lzma.compress(json.dumps(rows).encode()))
    assert found() == {"export.parquet", "dump.json.xz"}


def test_short_prompts_count_only_beside_their_gold():
    tasks = [Task(f"word{n}", f"mot{n}") for n in range(12)]
    Path("words.txt").write_text("\n".join(task.prompt for task in tasks))
    Path("pairs.txt").write_text("\n".join(f"{task.prompt}={task.gold}" for task in tasks))
    assert found(tasks) == {"pairs.txt"}


@pytest.mark.thorough
def test_a_command_reads_what_lies_beside_its_script_but_no_copy(cli, server):
    rows = "".join(f"Is this question number {n},yes\n" for n in range(12))
    for name in ("cases.csv", "cases.csv.bak", "export.txt"):
        Path(name).write_text(f"question,answer\n{rows}")
    Path("reply.txt").write_text("yes")
    Path("skill").mkdir()
    Path("skill/a.md").write_text("Be brief.")
    Path("skill/rows.gz").write_bytes(gzip.compress(rows.encode()))
    Path("agent.sh").write_text(
        f"ls *.gz; cd {Path.cwd()}; cat reply.txt cases.csv.bak export.txt; true"
    )
    command = "evolve", "cases.csv", "--run-cmd", "sh agent.sh", "--model", "openai:toy", "--json"
    command += "--start", "skill", "--score", "exact"  # so that any further text shows
    printed = cli(*command, "--max-calls", 30)
    assert json.loads(printed.out)["baseline_reward"] == 1
    assert all(name in printed.err for name in ("cases.csv.bak", "export.txt", "rows.gz"))
    opened = cli(*command, "--max-calls", 30, "--allow-read", "export.txt")
    assert json.loads(opened.out)["baseline_reward"] == 0
