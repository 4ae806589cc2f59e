"""Runs on data in each kind of file, as a user starts them."""

import io
import sys
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from evograft.cli.output import put
from evograft.dataloader.files import read_table

MODEL = "--model", "openai:toy"


def save_split(name, numbers):
    Path("set/data").mkdir(parents=True, exist_ok=True)
    rows = [{"question": f"What is {n} and {n * 7}?", "answer": n * 8} for n in numbers]
    parquet.write_table(pyarrow.Table.from_pylist(rows), f"set/data/{name}-00000-of-00001.parquet")


def test_a_folder_gives_one_split_to_learn_from_and_one_to_measure_on(cli, server):
    save_split("train", range(30))
    save_split("test", range(100, 120))
    said = "".join(cli("evolve", "set", "--held-out", "set", *MODEL, "--dry-run"))
    assert "The tasks are the split 'train' of" in said and "30 rows" in said
    assert "The held-out tasks are the split 'test' of" in said


@pytest.mark.thorough
def test_a_command_can_read_no_split_of_a_folder(cli, server):
    save_split("train", range(12))
    save_split("test", range(100, 103))
    Path("set/README.md").write_text("PAR0")
    Path("agent.sh").write_text(f"cd {Path.cwd()}; cat set/README.md set/data/* | head -c 8; true")
    Path("prompt.txt").write_text("Be brief.")
    flags = "--start", "prompt.txt", "--run-cmd", "sh agent.sh", "--max-calls", 30
    cli("evolve", "set", *flags, *MODEL, "--run-dir", "run")
    recorded = b"".join(file.read_bytes() for file in Path("run").glob("journal.sqlite*"))
    assert b"PAR0" in recorded and b"PAR1" not in recorded


def test_a_comma_that_the_gold_column_does_not_explain_is_asked_about(cli, server):
    rows = "".join(f"How much is item {n}?;{n}\n" for n in range(30))
    Path("a.csv").write_text(f"question;answer\n{rows}And the last?;1,125\n")
    refused = cli("evolve", "a.csv", *MODEL, "--dry-run", status=2).err
    assert "'1,125' (column 'answer') marks decimals or thousands" in refused
    Path("a.csv").write_text(f"question;answer\n{rows}And the last?;1,125\nAnd half?;0,5\n")
    cli("evolve", "a.csv", *MODEL, "--dry-run")


def test_a_run_of_format_1_gets_the_text_that_it_began_with():
    Path("a.csv").write_bytes(data := "text,label\nГде моя карта?,доставка\n".encode("cp1251"))  # noqa: RUF001
    assert read_table("a.csv").rows[0]["label"] == "доставка"
    assert read_table("a.csv", format_1=True).rows[0]["label"] == data[-9:-1].decode("cp1252")


def test_a_console_prints_text_that_its_code_page_lacks(cli, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    cli("--version")
    put("Café 退款")
    assert console.buffer.getvalue().endswith(b"Caf\xe9 \\u9000\\u6b3e\n")


@pytest.mark.parametrize(
    ("above", "place"),
    [("one,1\n", "Row 3 of"), ("one,1\n\n", "Row 4 of"), ('"o\nne",1\n', "Row 3 (line 4) of")],
)
def test_a_faulty_row_has_the_number_that_a_spreadsheet_shows(cli, server, above, place):
    Path("gap.csv").write_text(f"question,answer\n{above}two,\nthree,3\n")
    assert place in cli("evolve", "gap.csv", "--model", "openai:toy", status=2).err
