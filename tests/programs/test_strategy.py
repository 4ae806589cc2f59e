import pytest
from hypothesis import given
from hypothesis import strategies as st

from evograft import Artifact, InputError, Program, Rejected

MARKED = "import os\n# EVOLVE-BLOCK-START\nx = 1\n# EVOLVE-BLOCK-END\nprint(x)\n"


def block(old, new, name=""):
    return f"{name}\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n"


def after(source, reply, **options):
    program = Program(source, **options)
    start = Artifact(program.initial())
    program.check(child := start.apply(program.to_diff(start, reply)))
    return program.render(child)


@pytest.mark.parametrize(
    ("source", "reply", "result"),
    [
        ("x = 0", "```python\r\nx = 1\r\n```\r\n", "x = 1"),
        (
            "x = 0\n",
            "<think>```\nx = 7\n```</think>Here:\n```\nx = 1\n```\nRun:\n```sh\nls\n```",
            "x = 1\n",
        ),
        (
            "a",
            '```\nReply so:\n```json\n{"a": 1}\n```\nDone.\n```',
            'Reply so:\n```json\n{"a": 1}\n```\nDone.',
        ),
        ("a\nb", "Not this:\n```\nb\n```\nbut:\n```\na\nc\n```", "a\nc"),
        ("a", "```\nend = '</think>'\n```", "end = '</think>'"),
        ("a\nb", "```\n<<<<<<<SEARCH\na\n=======\nc\n>>>>>>>REPLACE\n```", "c\nb"),
        ("if a:\n\n  b", block("\nb", "\nc"), "if a:\n\n  c"),
        ("a", "````\n```\nb\n```\n````", "```\nb\n```"),
        ("a\nb\n", block("a", "c") + block("c\nb", "d"), "d\n"),
        ("a\nb\n", "```\n<<<<<<< SEARCH\na\n=======\n>>>>>>> REPLACE\n```", "b\n"),
        ("x = 10\nx = 1\n", block("x = 1", "x = 2"), "x = 10\nx = 2\n"),
        ("if a:\n    b\n", block("b", "if c:\n    b"), "if a:\n    if c:\n        b\n"),
        ("n += 1\n  n += 1\n", block("  n += 1", "  n += 2"), "n += 1\n  n += 2\n"),
        (MARKED, block("x = 1", "x = 2"), MARKED.replace("1", "2")),
        (MARKED, f"```\nx = 2\n```\n```\n{MARKED.replace('1', '2')}```", MARKED.replace("1", "2")),
    ],
)
def test_a_reply_is_read(source, reply, result):
    assert after(source, reply) == result


@pytest.mark.parametrize(
    ("source", "reply", "reason", "said"),
    [
        ("x = 1", block("x=2", "x = 3"), "text_not_found", "nearest line is 'x = 1'"),
        ("n += 1\nif a:\n    n += 1\n", block("n += 1", "n += 2"), "ambiguous", "more than once"),
        ("a\nb\n", block("a", "c") + block("z", "y"), "text_not_found", "'z'"),
        ("a\n", block("a", "c") + "<<<<<<< SEARCH\nc\n=======\n", "unreadable", "REPLACE"),
        ("a\n", block("", "c"), "unreadable", "empty"),
        ("a\n", "```diff\n-a\n+b\n```", "unreadable", "no edit"),
        ("a\n", "Happy to help!", "unreadable", "no edit"),
        ("a\n", "```python\nb = (", "unreadable", "no edit"),
        ("a\n", f"```\n{'b' * 30_000}\n```", "too_long", "cap"),
        (MARKED, block("import os", "import sys"), "frozen_text", "'import os' has to stay"),
        (MARKED, f"```\n{MARKED.replace('os', 'os ')}```", "frozen_text", "import os"),
        (MARKED, f"```\n{MARKED}exit()\n```", "frozen_text", "exit()"),
        (MARKED, block("# EVOLVE-BLOCK-END", "y = 1"), "frozen_text", "has no EVOLVE-BLOCK-END"),
        (MARKED, "```\nx = 2\n```", "frozen_text", "markers"),
    ],
)
def test_a_reply_is_rejected_whole(source, reply, reason, said):
    with pytest.raises(Rejected) as rejection:
        after(source, reply)
    assert rejection.value.reason == reason
    assert said in rejection.value.detail


OLD = "import math\n\ndef helper(x):\n    return x\n\ndef area(r):\n    return 3 * r * r\n"
NEW = OLD.replace("3", "math.pi")


@pytest.mark.parametrize(
    "reply",
    [
        "The area is\n```\nA = π r²\n```\nFull program:\n```python\n{}```",
        "```python\ndef area(radius):\n    return math.pi * radius**2\n```\n\n```python\n{}```",
        "```python\nreturn math.tau / 2 * r * r\n```\nSo:\n```\n{}```",
        "```python\n{}```\n```python\ndef test_area():\n    assert area(1) > 3\n```",
        "```python\n{0}```\nWith a test:\n```python\n{0}assert area(1) > 3\n```",
        f"Now:\n```python\n{OLD}```\nBetter:\n```python\n{{}}```\n```bash\npython a.py\n```",
    ],
)
def test_the_block_that_is_the_program_is_taken(reply):
    assert after(OLD, reply.format(NEW)) == NEW


def evolve_block(code, indent=""):
    lines = ["# EVOLVE-BLOCK-START", code, "# EVOLVE-BLOCK-END"]
    return "".join(f"{indent}{line}\n" for line in lines)


def test_an_evolve_block_alone_takes_its_place():
    def source(x, y):
        return f"{evolve_block(x)}def f():\n{evolve_block(y, '    ')}f()\n"

    start = source("x = 1", "y = 1")
    x, y = (f"```python\n{evolve_block(code)}```\n" for code in ("x = 2", "y = 2"))
    assert after(MARKED, x) == MARKED.replace("1", "2")
    assert after(start, y) == source("x = 1", "y = 2")
    assert after(start, f"{x}and\n{y}") == source("x = 2", "y = 2")
    assert after({"a.py": MARKED, "b.py": ""}, x)["a.py"] == MARKED.replace("1", "2")


@pytest.mark.parametrize("label", ["c.py", "**New file: `c.py`**", "Then create `c.py`:"])
def test_a_new_file_may_come_beside_an_edit(label):
    new, edit = f"{label}\n\n```python\nz\n```\n", block("x", "w", "a.py")
    for reply in (new + edit, edit + new):
        assert after({"a.py": "x\n"}, reply) == {"a.py": "w\n", "c.py": "z\n"}


@pytest.mark.parametrize("comment", ["//", "--", "  /*", "<!--", "%", ";;"])
def test_markers_follow_any_comment_sign(comment):
    source = MARKED.replace("#", comment)
    with pytest.raises(Rejected):
        after(source, block("print(x)", "pass"))
    assert "pass" in after(source, block("print(x)", "pass"), enforce_blocks=False)


def test_markers_that_do_not_pair_are_bad_input():
    with pytest.raises(InputError, match="line 2 has no EVOLVE-BLOCK-END"):
        Program("a\n# EVOLVE-BLOCK-START\nb\n")


def test_a_folder_is_edited_by_file_name_and_may_gain_files():
    files = {"a.py": "x = 1\n", "lib/b.py": "x = 1\n"}
    reply = block("x = 1", "x = 2", "**lib/b.py**") + block("", "y = 1", "File: c.py")
    assert after(files, reply) == {**files, "lib/b.py": "x = 2\n", "c.py": "y = 1\n"}
    assert after(files, "a.py\n```\nz\n```\nUse it so:\n```\nrun\n```") == {**files, "a.py": "z\n"}
    with pytest.raises(Rejected, match="more than once"):
        after(files, block("x = 1", "x = 2"))


@pytest.mark.parametrize(
    "reply",
    [
        block("x", "z", "a.py") + "a.py\n```\nz\n```",
        "a.py\n```\nz\n```\nAnd the updated b.py:\n```\nz\n```",
        "a.py\n```\nz\n```\n`a.py`\n```sh\npython a.py\n```",
    ],
)
def test_a_reply_that_is_unclear_about_one_file_changes_none(reply):
    with pytest.raises(Rejected):
        after({"a.py": "x\n", "b.py": "y\n"}, reply)


@pytest.mark.parametrize(
    "name", ["../a.py", "/etc/a.py", ".git/config", "A.py", "a.py/b", "tests/t.py"]
)
def test_a_new_file_cannot_be_anywhere(name):
    with pytest.raises(Rejected):
        after({"a.py": "x\n"}, block("", "y", name), frozen=["tests"])


LINES = st.lists(st.sampled_from(["a", " a", "b", "", "# EVOLVE-BLOCK-END", "x = 1", "import os"]))
NOISE = st.sampled_from(
    ["<<<<<<< SEARCH", "=======", ">>>>>>> REPLACE", "```", *MARKED.split("\n")]
)


@given(LINES, LINES, st.lists(NOISE))
def test_no_reply_changes_frozen_text_or_raises_anything_else(old, new, noise):
    for reply in (block("\n".join(old), "\n".join(new)), "\n".join(noise)):
        try:
            child = after(MARKED, reply)
        except Rejected:
            continue
        assert child.startswith("import os\n# EVOLVE-BLOCK-START\n")
        assert child.endswith("\n# EVOLVE-BLOCK-END\nprint(x)\n")
