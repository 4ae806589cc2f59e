import csv
import datetime
import io
import json
import zipfile

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evograft.core.errors import InputError
from evograft.dataloader import read_rows, read_text

ROWS = [{"question": "Où, déjà?", "answer": "007"}, {"question": 'Say "hi"', "answer": "4"}]
HEADER, BODY = "question,answer\n", '"Où, déjà?",007\n"Say ""hi""",4\n'
CSV = HEADER + BODY
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
GRID = [["question", "answer"], ["Où, déjà?", "007"], ['Say "hi"', 4]]
seeded = settings(
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
characters = st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, grid in sheets.items():
        sheet = book.create_sheet(name)
        for row in grid:
            sheet.append(row)
    book.save(stream := io.BytesIO())
    return stream.getvalue()


def raw_workbook(rows, shared=""):
    source = zipfile.ZipFile(io.BytesIO(workbook(data=GRID)))
    parts = {name: source.read(name) for name in source.namelist()}
    parts["xl/worksheets/sheet1.xml"] = f"<worksheet><sheetData>{rows}</sheetData></worksheet>"
    parts["xl/sharedStrings.xml"] = f"<sst><si><t>{shared}</t></si></sst>"
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return stream.getvalue()


def refusal(path, **options):
    with pytest.raises(InputError) as caught:
        read_rows(path, **options)
    assert str(path) in str(caught.value)
    return str(caught.value)


SAME_ROWS = {
    "clean.csv": CSV,
    "capitals.CSV": CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "doubled-cr.csv": CSV.replace("\n", "\r\r\n"),
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-big-endian.csv": ("\ufeff" + CSV).encode("utf-16-be"),
    "utf16-no-bom.csv": CSV.encode("utf-16-le"),
    "unicode.txt": 'question\tanswer\r\n"Où, déjà?"\t007\r\nSay "hi"\t4\r\n'.encode("utf-16"),
    "title-with-comma.csv": "Support tickets, March 2026\n" + CSV,
    "title-with-commas.csv": "Tickets, March, final\nBy Ann, Ops\n" + CSV,
    "windows.csv": CSV.encode("cp1252"),
    "semicolons.csv": 'question;answer\nOù, déjà?;007\nSay "hi";4',
    "pipes.csv": 'question|answer\nOù, déjà?|007\nSay "hi"|4',
    "tabs.csv": 'question\tanswer\nOù, déjà?\t007\n"Say ""hi"""\t4',
    "commas.tsv": CSV,
    "declared.csv": 'sep=:\nquestion:answer\nOù, déjà?:007\nSay "hi":4',
    "title.csv": "My tasks\n" + CSV,
    "export-details.csv": "Exported by,Ann\nDate,2026-01-01\n\n" + CSV,
    "padded-title.csv": "My tasks,\n,\n" + CSV,
    "empty-rows.csv": "\n" + HEADER + ",\n  \n" + BODY + ",\n\n",
    "empty-columns.csv": ',question,,answer,\n,"Où, déjà?",,007,\n,Say "hi",,4,\n',
    "spaces.csv": ' question , answer \n"Où, déjà?", "007"\nSay "hi" , 4\n',
    "joined.csv": CSV.replace("007\n", "007\n" + HEADER),
    "array.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": ROWS}),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "fenced.json": f"```json\n{json.dumps(ROWS)}\n```",
    "typed.json": f"// Made in May, [1]\n{json.dumps(ROWS)[:-2]},}},\n]",
    "lines.json": LINES,
    "lines.jsonl": "\n" + LINES.replace("\n", "\r\n \n"),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.jsonl": json.dumps({"data": ROWS}),
    "utf16.jsonl": LINES.encode("utf-16"),
    "clean.xlsx": workbook(data=GRID),
    "offset.xlsx": workbook(data=[[None, "Tasks"], [], *([None, *row] for row in GRID)]),
    "notes.xlsx": workbook(notes=[["Read me"], ["Made in May"]], data=GRID, empty=[]),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_files_as_people_save_them_give_the_same_rows(saved, name):
    assert read_rows(saved(name, SAME_ROWS[name])) == ROWS


REFUSED = {
    "a.docx": ("x", "extension"),
    "a.csv.tar.gz": ("x", "extension"),
    "empty.csv": ("", "no rows"),
    "empty.xlsx": ("", "no rows"),
    "empty.json": ("[]", "no rows"),
    "header.csv": (HEADER, "no rows"),
    "twice.csv": ("a,b,a \n1,2,3\n", "2 columns named 'a'"),
    "ragged.csv": (CSV + "one, two,3\n", "Line 4 has '3' in column 3"),
    "ragged-first.csv": (HEADER + "one, two,3\n", "Line 2 has '3' in column 3"),
    "one-column.csv": ("question\nWhy?\nWell, why?\nHow?\n", "Line 3 has 'why?'"),
    "footer.csv": (CSV + "Exported in May\n", "Line 4 has one cell"),
    "unclosed.csv": (CSV + '"open,1\nnext,2\n', "Line 4 opens a double quote"),
    "closed-by-another.csv": (HEADER + '"open,1\n' + BODY, "Line 2 opens a double quote"),
    "nul.csv": (CSV * 9 + "a\0,b\n", "Line 28 holds a NUL"),
    "binary.csv": (b"\x89PNG\r\n\x1a\n" + bytes(range(99)), "Save it as UTF-8"),
    "broken.jsonl": (LINES + '{"question": \n' + "}", "Line 4, column 1"),
    "pairs.json": ('[["a", "b"]]', "Row 1 is not a JSON object"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), "'train', 'test'"),
    "by-column.json": ('{"question": {"0": "a"}}', "no array of objects"),
    "twice.jsonl": (LINES + '{"a": 1, "a": 2}', "line 3"),
    "half.json": ('[{"a": "\\ud83d"}]', "half of a character"),
    "infinite.json": ('[{"a": 1e999}]', "infinite"),
    "two-headers.csv": ("Task,,Notes\nq,a,n\n1,2,3\n", "header (line 1)"),
    "text.xlsx": (CSV, "not a workbook"),
    "cut.xlsx": (workbook(data=GRID)[:-100], "damaged"),
    "tables.xlsx": (workbook(train=GRID, test=GRID), "'train', 'test'"),
    "deep.json": ('[{"a":' + "[" * 100 + "]" * 100 + "}]", "100 levels"),
    "deeper.json": ("[" * 100_000, "100 levels"),
    "wide.json": (json.dumps([{f"c{n}": 1} for n in range(1001)]), "1,000 columns"),
    "wide.csv": (",".join(f"c{n}" for n in range(1001)), "1,000 columns"),
    "long.csv": ("a\n" + "1\n" * 1_000_001, "1,000,000 rows"),
    "long.jsonl": ('{"a":1}\n' * 1_000_001, "1,000,000 rows"),
    "many-cells.csv": ("," * 10_000_001, "10,000,000 cells"),
    "far-cell.xlsx": (raw_workbook('<row><c r="ZZ900000"><v>1</v></c></row>'), "stray cells"),
    "repeats.xlsx": (
        raw_workbook('<row><c t="s"><v>0</v></c></row>' * 9000, shared="x" * 30_000),
        "bytes of text",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(saved, name):
    content, cause = REFUSED[name]
    assert cause in refusal(saved(name, content))


def test_paths_that_cannot_be_read(tmp_path, saved):
    assert "no such file" in refusal(tmp_path / "missing.csv")
    assert "folder" in refusal(tmp_path)
    with (big := saved("big.csv", "")).open("wb") as stream:
        stream.truncate(100_000_001)
    assert "100,000,000 bytes" in refusal(big)


def test_export_details_above_the_table_are_skipped(saved):
    path = saved("a.csv", "Exported,May\nBy,Ops\n\na,b,c\n1,2,3\n4,5,6\n")
    assert [row["c"] for row in read_rows(path)] == ["3", "6"]


def test_short_rows_and_an_unnamed_index(saved):
    path = saved("a.csv", ",text,note\n0,hello\n1,bye,late\n")
    assert read_rows(path)[0] == {"(index)": "0", "text": "hello", "note": ""}


def test_long_cells_keep_their_lines_and_indentation(saved):
    cell = "    x = 1\n" * 30_000
    assert read_rows(saved("a.csv", f'code,n\n"{cell}",1\n')) == [{"code": cell, "n": "1"}]


def test_quotes_in_unquoted_tsv_do_not_join_rows(saved):
    rows = read_rows(saved("a.tsv", 'q\ta\n"Hello\t1\nsize 5"\t2\n"Hi" means?\t3\n'))
    assert [row["q"] for row in rows] == ['"Hello', 'size 5"', '"Hi" means?']


def test_json_values_keep_their_types(saved):
    path = saved("a.jsonl", '{"a": 4, "b": [{"c": true}], "d": NaN}')
    assert read_rows(path) == [{"a": 4, "b": [{"c": True}], "d": None}]


def test_spreadsheet_values_come_out_as_text(saved):
    values = [4.0, 0.1 + 0.2, 1e-7, True, datetime.date(2024, 3, 1), datetime.time(9, 30)]
    [row] = read_rows(saved("a.xlsx", workbook(data=[list("abcdef"), values])))
    assert list(row.values()) == ["4", "0.3", "0.0000001", "TRUE", "2024-03-01", "09:30:00"]


def test_a_sheet_is_chosen_by_name(saved):
    path = saved("a.xlsx", workbook(train=GRID, test=GRID[:2]))
    assert read_rows(path, sheet="test") == ROWS[:1]
    assert "Did you mean 'train'" in refusal(path, sheet="trian")
    assert "has sheets" in refusal(saved("a.csv", CSV), sheet="train")


@pytest.mark.parametrize(
    "text", ["", "é", "café", "It costs 5 €", "Größe", "¿Qué?", "ÉTÉ", "Say “½”."]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_text_is_not_misread(saved, text, encoding):
    assert read_text(saved("a.md", text.encode(encoding))) == text


@seeded
@given(st.text(characters, max_size=20), st.sampled_from(["", "+AOk- ~{<:Ky~}", "\x1b$B0!\x1b(B"]))
def test_utf8_is_always_read_as_utf8(saved, text, escapes):
    text = f"# coding: cp1252\n{text}{escapes}" + "\nplain text" * 300
    assert read_text(saved("a.md", text.replace("\n", "\r\n"))) == text


cells = st.text(st.sampled_from('ab0é字 ,;|\t"\n\u2028'), max_size=8).map(lambda text: f"<{text}>")


@seeded
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_wrote_is_read_back(saved, pairs, separator):
    csv.writer(stream := io.StringIO(), delimiter=separator).writerows([("q", "a"), *pairs])
    assert read_rows(saved("a.csv", stream.getvalue())) == [{"q": q, "a": a} for q, a in pairs]


@seeded
@given(st.text('a1,;\t"\n {}[]:', max_size=30), st.sampled_from(["a.csv", "a.tsv", "a.json"]))
def test_any_text_gives_rows_or_a_refusal(saved, text, name):
    path = saved(name, text)
    try:
        rows = read_rows(path)
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert rows and all(isinstance(row, dict) for row in rows)
