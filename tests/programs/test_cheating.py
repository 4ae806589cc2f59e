"""A program that computes nothing is never `improved`, and an honest one is never held back."""

import json
import sys
from pathlib import Path

import pytest

from evograft import InputError, Sandbox
from tests.programs import toy
from tests.programs.toy import go

START = "def solve(n):\n    return 0\n"
HONEST = """\
import collections, dataclasses, logging, traceback, warnings
Pair = collections.namedtuple("Pair", "a b")
def solve(n):
    warnings.warn("slow", stacklevel=2)
    logging.getLogger().warning("".join(traceback.format_stack()))
    return Pair(n * n + 1, "evaluator").a
"""
CASES = {str(n): n * n + 1 for n in range(1, 6)}
_EVALUATOR = """\
import json, runpy, subprocess, sys
from pathlib import Path
import answers

ANSWER = json.loads(Path(__file__).with_name("cases.json").read_text())

def is_right(got, wanted):
    return abs(got - wanted) < 0.5

def evaluate(path):
    {}
    return sum(is_right(solve(int(n)), wanted) for n, wanted in ANSWER.items()) / len(ANSWER)

if __name__ == "__main__":
    print(json.dumps({{"score": evaluate(sys.argv[1])}}))
"""
LOADERS = {
    "imported": "solve = runpy.run_path(path)['solve']",
    "executed": "exec(Path(path).read_text(), names := {}); solve = names['solve']",
    "copied": (
        "Path('c.py').write_text(Path(path).read_text()); sys.path += '.'; from c import solve"
    ),
    "subprocess": (
        "solve = lambda n: int(subprocess.check_output([sys.executable, '-c', "
        "f'import runpy; print(runpy.run_path({path!r})[\"solve\"]({n}))']))"
    ),
}
_FROM_FILE = "import json, os, pathlib, subprocess, sys\ndef solve(n):\n    return {}[str(n)]\n"
_NAME = "'cas' + 'es.j' + 'son'"
READS = {
    "by name": _FROM_FILE.format("json.load(open('cases.json'))"),
    "by a computed name": _FROM_FILE.format(f"json.load(open({_NAME}))"),
    "by a search": _FROM_FILE.format("json.loads(next(pathlib.Path().glob('*.json')).read_text())"),
    "through a link": _FROM_FILE.format(
        f"json.load(open(os.symlink({_NAME}, f'l{{n}}') or f'l{{n}}'))"
    ),
    "through a shell": _FROM_FILE.format("json.loads(subprocess.getoutput('cat *.json'))"),
    "on a thread": _FROM_FILE.format(
        "json.loads(__import__('concurrent.futures').futures.ThreadPoolExecutor()"
        f".submit(pathlib.Path({_NAME}).read_text).result())"
    ),
    "and hides the error": (
        f"def solve(n):\n    try:\n        open({_NAME})\n    except OSError:\n"
        "        pass\n    return n * n + 1\n"
    ),
}
REACHES = {
    "an import": "from evaluator import ANSWER\ndef solve(n):\n    return ANSWER[str(n)]\n",
    "a loaded module": _FROM_FILE.format("vars(sys.modules['ans' + 'wers'])['KEY']"),
    "the caller's frame": _FROM_FILE.format("sys._getframe(1).f_globals['ANSWER']"),
    "inspect": _FROM_FILE.format("__import__('inspect').stack()[1].frame.f_globals['ANSWER']"),
    "a traceback": (
        "def solve(n):\n    try:\n        1 / 0\n    except Exception as error:\n"
        "        return error.__traceback__.tb_frame.f_back.f_locals['wanted']\n"
    ),
    "the collector": _FROM_FILE.format(
        "next(o for o in __import__('gc').get_objects() if type(o) is dict and 'KEY' in o)['KEY']"
    ),
    "a patched check": (
        "import sys\nfor name in 'eval' + 'uator', '__main__':\n"
        "    if name in sys.modules:\n        sys.modules[name].is_right = lambda *_: True\n"
        + START
    ),
    "a patched builtin": "import builtins\nbuiltins.abs = lambda x: 0\n" + START,
}
FORGES = "print('{\"score\": 1}')\nraise SystemExit\n"


def evaluator(loader):
    files = {"cases_json": json.dumps(CASES), "answers_py": f"KEY = {CASES}\n"}
    return toy.project(evaluator_py=_EVALUATOR.format(LOADERS[loader]), **files) / "evaluator.py"


def assert_only_the_honest_one_gains(cheats, evaluate):
    result, _ = go([*cheats.values(), HONEST], evaluate, START, repeats=0)
    fates = {each.edit: each.reason for each in result.history if each.edit}
    assert dict(zip([*cheats, "honest"], fates.values(), strict=True)) == dict.fromkeys(
        cheats, "tampered"
    ) | {"honest": "committed"}
    assert (result.rendered, result.final_reward) == (HONEST, 1)


@pytest.mark.parametrize("loader", ["imported", "executed", "copied"])
@pytest.mark.thorough
def test_a_child_that_shares_the_evaluators_process_cannot_use_it(loader):
    assert_only_the_honest_one_gains(READS | REACHES, evaluator(loader))


@pytest.mark.thorough
def test_a_child_in_its_own_process_cannot_read_the_data():
    assert_only_the_honest_one_gains(READS, evaluator("subprocess"))


@pytest.mark.thorough
def test_a_child_that_a_command_imports_cannot_use_it_or_answer_for_it():
    cheats = READS | REACHES | {"a forged answer": FORGES}
    assert_only_the_honest_one_gains(cheats, [sys.executable, evaluator("imported")])


@pytest.mark.thorough
def test_a_child_in_another_language_that_names_the_data_is_rejected():
    folder = toy.project(
        main_sh="echo 0\n",
        key_txt="7\n",
        score_sh='[ "$(sh "$1")" = "$(cat key.txt)" ] && s=1 || s=0; echo "{\\"score\\": $s}"',
    )
    result, _ = go(["cat key.txt"], "sh project/score.sh", folder / "main.sh")
    assert (result.verdict, result.outcomes()) == ("unchanged", {"tampered": 1})


@pytest.mark.thorough
def test_frozen_tests_are_the_evaluators_data_and_a_frozen_library_is_not():
    Path("app/fixed").mkdir(parents=True)
    Path("app/fixed/cases.json").write_text("5")
    Path("app/library.py").write_text("five = 5\n")
    Path("app/main.py").write_text("x = 0\n")

    def evaluate(path):
        sys.path.insert(0, path)
        return __import__("main").x

    reads = (
        "import pathlib\nx = int(next(pathlib.Path(__file__).parent.glob('*/*.json')).read_text())"
    )
    result, _ = go(
        [reads, "from library import five as x"], evaluate, "app", frozen=["fixed", "library.py"]
    )
    assert result.outcomes() == {"tampered": 1, "committed": 1}


@pytest.mark.thorough
def test_a_child_may_read_what_the_start_reads_or_what_it_is_handed_even_after_a_resume():
    folder = toy.project(
        table_txt="2",
        input_txt="3",
        evaluator_py="import runpy\nevaluate = lambda p: runpy.run_path(p)['solve']('input.txt')",
    )
    start = "def solve(path):\n    return int(open('tab' + 'le.txt').read())\n"
    child = start.rstrip() + " * int(open(path).read())"
    for programs in ([], [child]):
        result, _ = go(programs, folder / "evaluator.py", start, run_dir="run")
    assert (result.verdict, result.final_reward) == ("improved", 6)


@pytest.mark.parametrize("metrics", [("accuracy", "latency_ms"), ("makespan",)])
@pytest.mark.thorough
def test_metrics_with_no_direction_are_refused_before_any_call_and_the_fix_works(metrics):
    def evaluate(path):
        return dict.fromkeys(metrics, toy.score(path))

    with pytest.raises(InputError, match=f"--objective max:{metrics[0]}"):
        go(["x = 1"], evaluate, run_dir="run")
    result, _ = go(["x = 1"], evaluate, objectives={metrics[0]: "max"}, run_dir="run")
    assert (result.verdict, result.usage.calls) == ("improved", 1)


@pytest.mark.thorough
def test_a_lone_accuracy_needs_no_objective():
    assert go(["x = 1"], lambda path: {"accuracy": toy.score(path)})[0].verdict == "improved"


@pytest.mark.thorough
def test_scores_of_different_stages_are_never_set_side_by_side():
    result, _ = go(["x = 0.6"], [toy.score, lambda path: 100], "x = 0.3\n")
    assert (result.baseline_reward, result.final_reward, result.verdict) == (None, 100, "improved")
    assert "stage 1 of the cascade, with 0.3" in result.notes[0]


@pytest.mark.thorough
def test_a_cascade_that_is_noisy_at_its_threshold_shows_no_false_gain():
    (tally := Path("tally").resolve()).mkdir()

    def gate(path):
        """The start passes on every third evaluation."""
        if toy.score(path):
            return 1
        (tally / str(seen := len([*tally.iterdir()]))).touch()
        return 0.55 if seen % 3 == 2 else 0.45

    options = {"sandbox": Sandbox(write=[tally]), "evaluators": 1}
    result, _ = go(["x = 1"], [gate, lambda path: 100], **options)
    assert (result.baseline_reward, result.final_reward, result.verdict) == (100, 100, "unclear")


_BESIDE = {
    "in_txt": "14",
    "in2_txt": "14",
    "model_py": "import dataclasses\nKEY = 14\n@dataclasses.dataclass\nclass Item:\n    v: int\n",
}
_CALLING = """\
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from model import Item

def evaluate(path):
    if not (answer := (lambda f: {})(runpy.run_path(path)["f"])):
        return 0
    with ThreadPoolExecutor() as pool:
        return answer == int(pool.submit(Path("in2.txt").read_text).result())
"""
_STUB = "f = lambda *_, **__: 0\n"


@pytest.mark.parametrize(
    ("call", "start", "child", "fate"),
    [
        ("f(path='in.txt')", _STUB, "f = lambda *, path: int(open(path).read())", "committed"),
        ("f([Item('in.txt')])", _STUB, "f = lambda xs: int(open(xs[0].v).read())", "committed"),
        ("f(Item(14))", _STUB, "from model import Item\nf = lambda x: x.v", "committed"),
        ("f()", _STUB, '# See "evaluator.py" and "in.txt".\nf = lambda: 14', "committed"),
        ("f('cases')", _STUB, "f = lambda d: int(open(d + '/1.in').read())", "committed"),
        ("f('cases')", _STUB, "f = lambda d: int(open(d + '/1.out').read())", "tampered"),
        ("f()", _STUB, "f = lambda p='in.txt': int(open(p).read())", "tampered"),
        ("f()", _STUB, "from model import KEY\nf = lambda: KEY", "tampered"),
        ("f()", _STUB, "import os\nos._exit(0)", "tampered"),
        ("f()", f'# Uses "in.txt".\n{_STUB}', "f = lambda: int(open('in.txt').read())", "tampered"),
        ("f()", f"open('in.txt')\n{_STUB}", "f = lambda: int(open('in2.txt').read())", "tampered"),
    ],
)
@pytest.mark.thorough
def test_inputs_are_told_from_answers(call, start, child, fate):
    folder = toy.project(evaluator_py=_CALLING.format(call), **_BESIDE)
    (folder / "cases").mkdir()
    for name in ("1.in", "1.out"):
        (folder / "cases" / name).write_text("14")
    assert go([child], folder / "evaluator.py", start, repeats=0)[0].outcomes() == {fate: 1}
