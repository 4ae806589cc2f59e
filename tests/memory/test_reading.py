from pathlib import Path

import pypdf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pypdf.generic import ContentStream, DictionaryObject, NameObject

from evograft.agents.memory import Memory, documents, read_notes
from evograft.core.errors import InputError
from evograft.core.steps import Note
from evograft.storage.folder import MEMORY


def write(name, text):
    (file := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def write_pdf(name, *pages, password=None):
    writer = pypdf.PdfWriter()
    for text in pages:
        page, content = writer.add_blank_page(600, 800), ContentStream(None, None)
        font = {NameObject("/Subtype"): NameObject("/Type1")}
        font[NameObject("/BaseFont")] = NameObject("/Helvetica")
        fonts = DictionaryObject({NameObject("/F"): DictionaryObject(font)})
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
        content.set_data(f"BT /F 12 Tf 50 700 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    if password:
        writer.encrypt(password)
    writer.write(name)


def passages(name, text):
    return [note.text for note in read_notes(write(name, text))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.md", "# Packing\n## Start\nUse a grid.\n## End ##\n\nPolish.\n# Be quick"),
        ("a.txt", "Packing\n===\n\nStart\n---\nUse a grid.\n\nEnd\n---\nPolish.\n\nBe quick\n==="),
        (
            "a.rst",
            "===\nPacking\n===\n\nStart\n~~~\nUse a grid.\n\nEnd\n~~~\nPolish.\n\n"
            "===\nBe quick\n===\n",
        ),
        (
            "a.tex",
            "\\usepackage{x}\n\\begin{document}\n\\section{Packing}\n\\subsection*{Start} Use a "
            "grid.\n% \\section{Old}\n\\subsection[E]{End}\nPolish.\n\\section{Be quick}\n"
            "\\end{document}",
        ),
    ],
)
def test_a_passage_keeps_its_headings(name, text):
    wanted = ["Packing > Start\nUse a grid.", "Packing > End\nPolish.", "Be quick"]
    assert passages(name, text) == wanted


def test_a_comment_in_code_is_no_heading():
    code = "# set up\nx = 1"
    assert passages("a.py", code) == [code]
    assert passages("a.md", f"# Use\n```\n{code}\n```") == [f"Use\n```\n{code}\n```"]


def test_cuts_fall_between_paragraphs_and_then_between_sentences():
    short, long = ("A few words. " * 20).strip(), "Here is one more sentence. " * 50
    first, second, *rest = passages("a.md", f"Note:\n\n{short}\n\n{short}\n\n{long}")
    assert (first, second, len(rest)) == (f"Note:\n\n{short}", short, 2)
    assert all(passage.startswith("Here") and passage.endswith(".") for passage in rest)


@settings(max_examples=40)
@given(st.lists(st.sampled_from(["a word ", "end. ", "\n", "\n\n", "字" * 300, "x" * 900])))
def test_passages_are_small_and_lose_nothing(parts):
    body = "Start " + "".join(parts)
    found = passages("a.md", f"# Title\n{body}")
    assert all(len(passage.encode()) <= 800 for passage in found)
    kept = "".join(passage.removeprefix("Title\n") for passage in found)
    assert "".join(kept.split()) == "".join(body.split())


def test_a_folder_is_read_and_what_is_left_out_is_named():
    write("notes/deep/tip.md", "Use a grid.")
    write_pdf("notes/paper.pdf", "Polish with SLSQP.", "")
    write_pdf("notes/scan.pdf", "")
    write_pdf("notes/locked.pdf", "Hidden.", password="word")
    for name in ".env", ".git/config", "__pycache__/a.txt", "~$a.docx", "a.docx", "prod.env":
        write(f"notes/{name}", "KEY=1")
    write("notes/torn.pdf", "%PDF-1.4")
    write("notes/model.bin", "\0\1\2")
    Path("notes/keys.txt").symlink_to(".env")
    Path("notes/gone.md").symlink_to("nowhere")
    skipped = []
    assert read_notes("notes", on_skip=skipped.append) == [
        Note("Polish with SLSQP.", {"kind": "knowledge", "source": "paper.pdf"}),
        Note("Use a grid.", {"kind": "knowledge", "source": "deep/tip.md"}),
    ]
    causes = {
        "gone.md": "links",
        "a.docx": "Save it as PDF",
        "keys.txt": "keys",
        "locked.pdf": "encrypted",
        "model.bin": "not plain text",
        "paper.pdf": "page 2",
        "prod.env": "keys",
        "scan.pdf": "OCR",
        "torn.pdf": "as a PDF",
    }
    for message, (name, cause) in zip(skipped, causes.items(), strict=True):
        assert name in message and cause in message


def test_by_default_a_skipped_file_is_a_warning():
    write("notes/a.md", "Use a grid.")
    write("notes/b.docx", "PK")
    with pytest.warns(UserWarning, match=r"b\.docx"):
        read_notes("notes")


def test_a_memory_is_carried_from_a_run_that_is_going():
    write("run/journal.sqlite", "")
    write("run/best.py", "x = 1")
    with Memory(f"run/{MEMORY}") as memory:
        memory.add("Use a grid.", kind="lesson")
        wanted = [Note("Use a grid.", {"kind": "lesson"})]
        assert read_notes("run") == read_notes(f"run/{MEMORY}") == wanted
        memory.add("Polish.")
    assert len(read_notes(Path(f"run/{MEMORY}").rename("kept"))) == 2


@pytest.mark.parametrize(
    ("file", "path", "message"),
    [
        ("a.md", "b.md", "no file or folder"),
        ("a.md", "", "no file or folder"),
        ("run/journal.sqlite", "run", "kept no memory"),
        ("notes/.hidden", "notes", "holds no notes"),
        ("notes/a.docx", "notes", "holds no notes.*Save it as PDF"),
        (".env", ".env", "keys"),
    ],
)
def test_a_path_with_no_notes_is_refused(file, path, message):
    write(file, "text")
    with pytest.raises(InputError, match=message):
        read_notes(path)


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_BYTES", "MAX_NOTES"])
def test_a_folder_past_a_limit_is_refused(limit, monkeypatch):
    monkeypatch.setattr(documents, limit, 1)
    write("notes/a.md", "One.")
    write("notes/b.md", "Two.")
    with pytest.raises(InputError, match="past the limit"):
        read_notes("notes")
