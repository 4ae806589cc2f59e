import base64
import bz2
import datetime
import gzip
import io
import json
import lzma
import zipfile
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from evograft.core.errors import InputError
from evograft.dataloader import read_rows
from evograft.dataloader.files import holds_data, read_table

ROWS = [{"text": "Where is it?", "label": "delivery"}, {"text": "Money back", "label": "refund"}]
CSV = b"text,label\nWhere is it?,delivery\nMoney back,refund\n"
FEATURES = {"label": {"_type": "ClassLabel", "names": ["delivery", "refund"]}}
CODED = pa.table({"text": ["Where is it?", "Money back"], "label": [0, 1]})
PNG = b"\x89PNG\r\n\x1a\n pixels"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def refusal(path, **options):
    with pytest.raises(InputError) as caught:
        read_rows(path, **options)
    return str(caught.value)


def zipped(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def as_parquet(table, features=FEATURES):
    described = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(table.replace_schema_metadata(described), stream := io.BytesIO())
    return stream.getvalue()


def save_to_disk(folder, table):
    with pa.ipc.new_stream(stream := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    save(f"{folder}/data-00000-of-00001.arrow", stream.getvalue())
    save(f"{folder}/state.json", '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
    save(f"{folder}/dataset_info.json", json.dumps({"features": FEATURES}))


def ods(rows):
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    body = f'<office:spreadsheet><table:table table:name="A">{rows}</table:table>'
    content = f"<office:document-content {spaces}><office:body>{body}</office:spreadsheet>"
    return zipped(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": "<manifest/>",
            "content.xml": f"{content}</office:body></office:document-content>",
        }
    )


def ods_row(*cells, repeats=1):
    def cell(shown, value=None):
        kind = f'"float" office:value="{value}"' if value else '"string"'
        text = f"<text:p>{shown}</text:p>"
        return f"<table:table-cell office:value-type={kind}>{text}</table:table-cell>"

    inner = "".join(cell(*each) if isinstance(each, tuple) else cell(each) for each in cells)
    return f'<table:table-row table:number-rows-repeated="{repeats}">{inner}</table:table-row>'


def test_every_format_gives_the_same_rows():
    files = {
        "a.csv.gz": gzip.compress(CSV),
        "a.CSV.BZ2": bz2.compress(CSV),
        "a.jsonl.xz": lzma.compress("\n".join(map(json.dumps, ROWS)).encode()),
        "a.csv.zst": pa.compress(CSV, "zstd", asbytes=True),
        "a.zip": zipped({"d/a.csv": CSV, "README.txt": "Hi", "__MACOSX/d/._a.csv": "\0"}),
        "a.parquet": as_parquet(CODED),
        "a.ods": ods(ods_row(*ROWS[0]) + "".join(ods_row(*row.values()) for row in ROWS)),
        "a.yaml": "- text: Where is it?\n  label: delivery\n- {text: Money back, label: refund}",
        "bbh.json": json.dumps({"canary": "Do not train on this.", "examples": ROWS}),
    }
    for name, content in files.items():
        assert read_rows(save(name, content)) == ROWS, name
        assert holds_data(Path(name))
    assert not holds_data(save("prompt.txt", "Be brief, please.\nBe kind, too."))


def test_a_code_page_is_read():
    samples = {
        "cp1251": ["Где моя карта?", "Верните деньги, пожалуйста"],
        "cp932": ["カードが届きません", "返金してください"],
        "gbk": ["我的卡在哪里", "我要退款"],
        "cp1250": ["Gdzie jest moja przesyłka?", "Proszę o zwrot pieniędzy"],
        "cp1253": ["Πού είναι η κάρτα μου", "Θέλω επιστροφή χρημάτων"],
    }
    for encoding, texts in samples.items():
        path = save("a.csv", "\r\n".join(["text;n", *(f"{t};1" for t in texts)]).encode(encoding))
        assert [row["text"] for row in read_rows(path)] == texts


def test_a_damaged_or_unclear_file_is_refused_by_its_cause():
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))
    files = {
        "a.csv.gz": (gzip.compress(CSV)[:-9], "damaged"),
        "a.csv.zst": (CSV, "not a .zst file"),
        "a.zip": (zipped({"a.csv": CSV, "b.csv": CSV}), "several tables (a.csv, b.csv)"),
        "a.parquet": (as_parquet(CODED)[:-20], "damaged"),
        "b.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        "a.yaml": ("- a: 1\n b: 2", "line 2"),
        "b.yaml": (f"a0: &a0 x\n{aliases}", "10,000,000 keys and values"),
        "c.yaml": ("[" * 500 + "]" * 500, "100 levels"),
        "d.yaml": ("- !!python/name:print", "not valid YAML"),
        "e.yaml": ("tests: file://make.py:tests", "scripts are not run"),
        "g.yaml": ("- file://g.yaml\n", "loop"),
        "h.yaml": ("- vars: {q: 'file://.env'}", "holds a key"),
        "a.ods": (ods(ods_row("a", "b", repeats=10**8)), "1,000,000 rows"),
    }
    save(".env", "A=1")
    for name, (content, cause) in files.items():
        assert cause in refusal(save(name, content)), name


@pytest.mark.thorough
def test_a_small_file_may_not_unpack_past_the_limit():
    assert "once unpacked" in refusal(save("a.csv.gz", gzip.compress(b"a" * 10**6) * 101))
    repeated = pa.DictionaryArray.from_arrays([0] * 300, ["x" * 10**6])
    assert "once unpacked" in refusal(save("a.parquet", as_parquet(pa.table({"a": repeated}))))


def test_parquet_values_become_those_of_json():
    table = pa.table(
        {
            "label": [-1],
            "tags": [[1, 0]],
            "image": [{"bytes": PNG, "path": "a.png"}],
            "linked": [{"bytes": None, "path": "b.png"}],
            "day": [datetime.datetime(2024, 3, 1)],
            "price": [Decimal("1.50")],
            "share": pa.array([0.1], "float32"),
            "gap": [float("nan")],
        }
    )
    features = FEATURES | {"tags": {"_type": "List", "feature": FEATURES["label"]}}
    [row] = read_rows(save("a.parquet", as_parquet(table, features)))
    image = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    tags = ["refund", "delivery"]
    assert [*row.values()] == [None, tags, image, "b.png", "2024-03-01", "1.50", 0.1, None]


def test_a_saved_data_set_gives_its_training_split_or_the_one_asked_for():
    save_to_disk("d/train", CODED)
    save_to_disk("d/test", CODED[1:])
    save("d/dataset_dict.json", '{"splits": ["train", "test"]}')
    assert read_rows("d") == read_rows("d/train") == ROWS
    assert read_rows("d", sheet="test") == read_table("d", held_out=True).rows == ROWS[1:]
    assert {file.parent.name for file in read_table("d").files} == {"train", "test"}
    assert "Did you mean 'test'" in refusal("d", sheet="tset")


def test_a_cloned_data_set_joins_its_shards_and_asks_for_a_config():
    for config in ("en", "de"):
        save(f"d/{config}/train-00000-of-00002.parquet", as_parquet(CODED[:1]))
        save(f"d/{config}/train-00001-of-00002.parquet", as_parquet(CODED[1:]))
        save(f"d/{config}/test-00000-of-00001.parquet", as_parquet(CODED[1:]))
    assert "'de/test', 'de/train', 'en/test'" in refusal("d")
    assert read_rows("d/en") == read_rows("d", sheet="en") == ROWS
    assert read_rows("d", sheet="de/test") == ROWS[1:]


def test_promptfoo_tests_get_their_defaults_and_files():
    save("more/a.yaml", "- vars: {q: 'file://q.txt'}\n  options: {disableDefaultAsserts: true}")
    save("more/q.txt", "Why?\n")
    save("b.csv", "q,__expected\nHow?,icontains:so\n")
    config = """
    providers: [{id: echo}]
    assertionTemplates: {brief: {type: not-contains, value: sorry}}
    defaultTest:
      vars: {tone: dry}
      assert: [{$ref: '#/assertionTemplates/brief'}]
    tests:
      - vars: {q: 007, tone: no}
        assert: [{type: equals, value: 12:30}]
      - file://more/*.yaml
      - file://b.csv
    """
    table = read_table(save("promptfooconfig.yaml", config))
    brief = {"type": "not-contains", "value": "sorry"}
    assert table.rows == [
        {
            "vars": {"tone": "no", "q": "007"},
            "assert": [brief, {"type": "equals", "value": "12:30"}],
        },
        {"vars": {"tone": "dry", "q": "Why?"}, "options": {"disableDefaultAsserts": True}},
        {"tone": "dry", "q": "How?", "__expected": "icontains:so", "assert": [brief]},
    ]
    assert [file.name for file in table.files] == ["promptfooconfig.yaml", "a.yaml", "b.csv"]


def test_mmlu_has_no_header():
    rows = read_rows(save("law_test.csv", '"Which, if any?",1,2,2,4,C\nAnd now?,a,b,c,d,A\n'))
    assert [*rows[0]] == ["question", *"ABCD", "answer"]
    assert [*rows[0].values()] == ["Which, if any?", *"1224C"]
    assert len(rows) == 2


def test_squad_gives_a_row_for_each_question():
    asked = [{"id": "1", "question": "Where?", "answers": [{"text": "Oslo", "answer_start": 3}]}]
    asked += [{"id": "2", "question": "When?", "answers": [], "is_impossible": True}]
    data = [{"title": "Norway", "paragraphs": [{"context": "In Oslo.", "qas": asked}]}]
    first, second = read_rows(save("dev.json", json.dumps({"version": "v2.0", "data": data})))
    answers = {"text": ["Oslo"], "answer_start": [3]}
    assert [*first.values()] == ["1", "Norway", "In Oslo.", "Where?", answers]
    assert (second["context"], second["answers"]["text"]) == ("In Oslo.", [])


def test_a_title_with_a_comma_is_skipped_whatever_the_columns_are_named():
    for header, line in (("x,y", "1,2"), ("Datum,A,B", "2024-01-02,1,2"), ("wort,art", "Haus,N")):
        body = f"{header}\n" + f"{line}\n" * 3
        assert read_rows(save("a.csv", f"Export, May 2026\n{body}")) == read_rows(
            save("b.csv", body)
        )
    assert [*read_rows(save("a.csv", "q, a\nfoo,unknown\nb,1\nc,2\n"))[0]] == ["q", "a"]


def test_a_cell_is_read_as_it_is_shown():
    cells = [(10 / 3, "0.00"), (2134, "00000"), (0.125, "0%"), (1234.5, '#,##0.00\\ "€"')]
    cells += [(21340001, "00000\\-0000"), (10 / 4, "General")]
    sheet = (book := openpyxl.Workbook()).active
    sheet.append([*"abcdef"])
    for column, (value, code) in enumerate(cells, 1):
        sheet.cell(2, column, value).number_format = code
    book.save("a.xlsx")
    shown = ["3.33", "02134", "13%", "1234.50", "02134-0001", "2.5"]
    assert [*read_rows("a.xlsx")[0].values()] == shown
    stored = read_table("a.xlsx", numbers="stored").rows[0]
    assert (stored["a"], stored["b"]) == ("3.33333333333333", "02134")
    row = ods_row(("3,33", 10 / 3), ("02134", 2134), ("1.234,50 €", 1234.5))
    [row] = read_rows(save("a.ods", ods(ods_row(*"abc") + row)))
    assert [*row.values()] == ["3.33", "02134", "1234.50"]
