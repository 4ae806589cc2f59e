"""What a request for a program tells the model."""

import platform
import re
import runpy
import time
from os.path import commonprefix
from pathlib import Path

import numpy
import pytest

from benchmarks.caching import MODELS, measure
from evograft import Sandbox, evolve_program, scripted
from evograft.operators.programs import FROZEN_CHARS, describe_environment
from tests.programs import toy
from tests.programs.toy import go, prompts

pytestmark = pytest.mark.thorough


def filler(name, lines):
    return "".join(f"{name}_{n} = {n}  # a line that no edit touches\n" for n in range(lines))


def edit(old, new, idea="Raise x."):
    return f"{idea}\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE"


def score_main(path):
    return runpy.run_path(f"{path}/main.py")["x"]


def folder(files):
    for name, text in files.items():
        (path := Path("project", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return Path("project")


def run(start, replies, evaluate=score_main, **options):
    model = scripted(replies)
    options = {"iterations": len(replies), "n_workers": 1, "asynchronous": False} | options
    return evolve_program(start, evaluate, model=model, repeats=0, **options), prompts(model)


def test_a_repair_shows_the_idea_the_diff_and_only_the_lines_at_fault():
    helper = "def half(n):\n    return 1 / n\n"
    main = f"{filler('a', 900)}{helper}{filler('b', 900)}x = 0\n{filler('c', 900)}"
    files = {"main.py": main, "other.py": filler("d", 900), "lib.h": "int frozen_header;"}
    replies = [edit("x = 0", "x = half(0)", "Use the reciprocal."), edit("x = half(0)", "x = 2")]
    result, (first, repair) = run(folder(files), replies, frozen=["lib.h"])
    assert len(first) > 150_000 > 15 * len(repair)
    for part in ("Use the reciprocal.", "-x = 0\n+x = half(0)", helper, "ZeroDivisionError"):
        assert part in repair
    assert "frozen_header" not in repair
    assert result.rendered["main.py"] == main.replace("\nx = 0\n", "\nx = 2\n")


def test_a_request_gives_the_run_time_the_limit_python_and_the_libraries():
    def slow(path):
        time.sleep(0.2)
        return toy.score(path)

    _, model = go(["x = 1"], slow, sandbox=Sandbox(timeout=77), asynchronous=True, repeats=0)
    (prompt,) = prompts(model)
    assert float(re.search(r"took about (\S+) s", prompt)[1]) >= 0.2
    for part in ("77 seconds", f"Python {platform.python_version()}", f"numpy {numpy.__version__}"):
        assert part in prompt


def test_only_a_python_that_will_run_the_program_is_described():
    texts = {"main.py": "import pytest\nimport missing_library\n"}
    assert f"pytest {pytest.__version__}" in describe_environment(texts, 5, "python score.py")
    assert "missing_library" not in describe_environment(texts, 5)
    assert "Python" not in describe_environment(texts, 5, "env/bin/python score.py")
    assert "Python" not in describe_environment({"main.c": "int x;"}, 5)


def test_lockstep_runs_send_the_same_requests():
    first, second = (prompts(go(["x = 1", "x = tow", "x = 2"], repeats=0)[1]) for _ in range(2))
    assert first == second
    assert "took about" not in "".join(first)


def test_frozen_code_is_shown_and_what_may_hold_answers_is_not():
    code = "def check():\n    return '{}'\n"
    shown = ["fixed/test_main.py", "fixed/api.h", "fixed/Makefile"]
    unseen = ["1.out", "rows.json", "expected.py", "hidden_tests/a.py", ".a.py", "mine.py"]
    files = {name: code.format(f"<{name}>") for name in [*shown, *(f"fixed/{n}" for n in unseen)]}
    files |= {"fixed/table.py": "T = ['<table>']", "fixed/long.c": "<long>" * FROZEN_CHARS}
    start = folder({"main.py": toy.START, **files})
    Path("outside.py").write_text(code.format("<link>"))
    (start / "fixed/link.py").symlink_to(Path("outside.py").resolve())
    replies = ["fixed/api.h\n```c\nint x;\n```"] * 2
    result, sent = run(start, replies, frozen=["fixed"], private=["mine.py"], iterations=1)
    assert sorted(re.findall(r"<([\w./]+)>", sent[0])) == sorted(shown)
    assert result.outcomes() == {"frozen_text": 1}


def test_a_file_is_added_in_the_way_that_the_request_says():
    reply = edit("x = 0", "x = 1") + "\nnew/part.py\n```python\ny = 1\n```"
    result, (prompt,) = run(folder({"main.py": toy.START}), [reply])
    assert "To add a file, put its path alone on a line" in prompt
    assert result.rendered["new/part.py"] == "y = 1\n"
    marked = f"# EVOLVE-BLOCK-START\n{toy.START}# EVOLVE-BLOCK-END\n"
    assert "To add" not in run(folder({"main.py": marked}), [edit("x = 0", "x = 1")])[1][0]


def test_the_files_that_no_edit_changed_come_before_all_that_changes():
    files = {"main.py": toy.START, "z.py": filler("z", 200), "api.h": filler("h", 50)}
    replies = [edit(f"x = {n}", f"x = {n + 1}") for n in range(4)]
    _, sent = run(folder(files), replies, frozen=["api.h"])
    shared = commonprefix(sent[1:])  # noqa: RUF071
    assert files["z.py"] in shared
    assert files["api.h"] in shared


def test_a_near_identical_program_is_sent_as_a_diff():
    start = filler("a", 60) + toy.START
    replies = [edit("x = 0", "x = 1 + 1"), edit("x = 1 + 1", "x = 3 * 1"), edit("x = 3 * 1", "x=4")]
    _, sent = run(start, replies, toy.score)
    assert sent[-1].count("# Another program") == 2
    assert "-x = 3 * 1\n+x = 0" in sent[-1]
    assert len(sent[-1]) < 1.4 * len(sent[0])


class LargeFolder:
    """A folder of 100 KB, and a coder that edits one small file of it."""

    def write_files(self, home):
        Path(home, "project").mkdir()
        Path(home, "project/main.py").write_text(toy.START)
        for name in "abcdefgh":
            Path(home, f"project/{name}.py").write_text(filler(name, 300))
        Path(home, "score.py").write_text(toy.EVALUATOR.replace("(path)[", '(path + "/main.py")['))
        return "program", "project", "score.py"

    def answer(self, prompt):
        x = int(re.search(r"^x = (\d+)", prompt, re.MULTILINE)[1])
        return edit(f"x = {x}", f"x = {x + 1}")


def test_a_large_folder_is_cached_and_the_dry_run_is_near_its_bill():
    found = measure(LargeFolder(), MODELS[0], "--iterations", 20, "--workers", 1, "--lockstep")
    assert found["share"] < 0.3
    assert 0.5 < found["estimate"] < 2
