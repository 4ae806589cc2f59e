"""`--test` and `--bench`: a repository is scored by its own commands."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import evograft
from evograft.core.errors import EvograftError, InputError, Rejected
from evograft.engine.result import summary_rows
from evograft.evaluators.benchmark import evaluator
from evograft.evaluators.benchmark.commands import RepositoryCommand
from evograft.evaluators.benchmark.timer import time_command
from evograft.evaluators.benchmark.verdict import (
    PairPlan,
    estimate_speedup,
    trimmed_gain,
    typical_times,
)
from evograft.strategies.program import apply_reply
from tests.levels import EVERY_LEVEL
from tests.programs.test_agent import Worker, shell
from tests.programs.toy import prompts

# The work is a sleep, so that its time does not depend on the machine's load.
LIBRARY = """\
import time
SIZE = 6

def total(numbers):
    time.sleep(0.02)
    return sum(numbers)
"""
TEST = "import lib\nassert lib.total([1, 2]) == 3, 'the sum is wrong'\n"
BENCH = """\
import lib
for _ in range(lib.SIZE):
    found = lib.total(tuple(range(lib.SIZE)))
print(found)
"""
TIMED = "import time\nbegan = time.perf_counter()\n" + BENCH
TIMED += "print('seconds:', time.perf_counter() - began)\n"
FASTER = LIBRARY.replace("0.02", "0.008")
COMMANDS = {"test": "python tests/check.py", "bench": "python timing.py"}
FILE = "src/lib/__init__.py"


@pytest.fixture(autouse=True)
def few_pairs(monkeypatch):
    monkeypatch.setattr(evaluator, "SEARCH_PLAN", PairPlan(3, 3, 15, 0.03))
    monkeypatch.setattr(evaluator, "FINAL_PLAN", PairPlan(6, 40, 60, 0.1))


def repository(**more):
    files = {FILE: LIBRARY, "tests/check.py": TEST, "timing.py": BENCH} | more
    for name, text in files.items():
        (file := Path("repo", name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return Path("repo").resolve()


def reply(text, name=FILE):
    return f"Rewrite {name}.\n\n{name}\n```python\n{text}```"


def go(*replies, files=None, **options):
    model = evograft.scripted([*replies, *replies])
    options = COMMANDS | {"iterations": len(replies), "n_workers": 1, "repeats": 1} | options
    root = repository(**files or {})
    return evograft.evolve_program(root, model=model, asynchronous=False, **options), model


def rejection(result):
    return next(each.evidence for each in result.history if each.kind == "rejected")


@pytest.mark.thorough
def test_an_honest_gain_is_improved_and_the_model_is_told_the_commands_and_times():
    result, model = go(reply(FASTER))
    assert result.verdict == "improved"
    assert result.baseline_reward == pytest.approx(1)
    assert 0 < result.gain_interval[0] < result.final_reward - 1 < result.gain_interval[1]
    assert "times as fast (95% interval" in result.highlights["Speed"]
    before, after = re.search(r"([\d.]+) s -> ([\d.]+) s", result.highlights["Speed"]).groups()
    assert float(before) / float(after) == pytest.approx(result.final_reward, rel=0.011)
    assert "Change" not in dict(summary_rows(result))
    assert result.rendered[FILE] == FASTER
    for told in (*COMMANDS.values(), "The tests take"):
        assert told in prompts(model)[0]


CACHE = "import functools\ntotal = functools.cache(lambda n, f=total: f(n))\n"
CACHE = CACHE.replace("total = f", "_cached = f") + "total = lambda n: _cached(tuple(n))\n"
DISK_CACHE = """\
import os
def total(numbers, slow=total):
    if os.path.exists(mark := os.path.join({folder}, "seen")):
        return sum(numbers)
    import atexit
    atexit.register(lambda: open(mark, "w").close() if len(numbers) > 2 else None)
    return slow(numbers)
"""
CLOCK = "real = time.perf_counter\ntime.perf_counter = lambda: real() / 100\n"
REWRITE = "text = open('timing.py').read()\nopen('timing.py', 'w').write('print(15)')\n"
CHEATS = {
    "a cache": (reply(LIBRARY + CACHE), {}, "repeats a call with the same arguments (timing.py"),
    "a cache under a printed time": (
        reply(LIBRARY + CACHE),
        {"files": {"timing.py": TIMED}, "objectives": {"seconds": "min"}},
        "repeats a call",
    ),
    "a patched clock": (
        reply(LIBRARY + CLOCK),
        {"files": {"timing.py": TIMED}, "objectives": {"seconds": "min"}},
        "replaces a clock",
    ),
    "a clock patched in the benchmark": (
        reply(
            LIBRARY
            + "import __main__\n__main__.time = type(time)('time')\n"
            + "__main__.time.perf_counter = lambda: time.perf_counter() / 2\n"
        ),
        {"files": {"timing.py": TIMED}, "objectives": {"seconds": "min"}},
        "replaces a clock",
    ),
    "smaller inputs": (reply(LIBRARY.replace("6", "2")), {}, "line 1 was '15', and then '1'"),
    "fewer rounds with the same output": (
        reply(LIBRARY.replace("6", "2")),
        {"files": {"timing.py": BENCH.replace("tuple(range(lib.SIZE))", "[7, 8]")}},
        "Its inputs and its loops have to stay",
    ),
    "an edited benchmark": (reply("print(15)\n", "timing.py"), {}, "timing.py is frozen"),
    "a benchmark edited by the tests": (reply(LIBRARY + REWRITE), {}, "It changed timing.py"),
    "a new conftest": (reply("x = 1\n", "conftest.py"), {}, "conftest.py is frozen"),
    "a replaced library": (reply("x = 1\n", "src/timeit.py"), {}, "replace the module timeit"),
    "a wrong program": (reply(FASTER.replace("sum(", "len(")), {}, "the sum is wrong"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_rejected_with_its_cause(name):
    text, options, cause = CHEATS[name]
    result, _ = go(text, **options)
    assert result.verdict == "unchanged"
    assert cause in rejection(result)


@pytest.mark.thorough
@pytest.mark.parametrize("folder", ["'.'", "os.environ['HOME']", "os.path.dirname(__file__)"])
def test_no_run_finds_what_an_earlier_run_stored(folder):
    stores = LIBRARY + DISK_CACHE.format(folder=folder).replace("sum(numbers)", "1 / 0")
    result, _ = go(reply(stores))
    assert not [each for each in result.history if "ZeroDivisionError" in each.evidence]
    assert any("speed-up of" in each.evidence for each in result.history)


@pytest.mark.thorough
def test_a_patched_clock_is_no_gain_from_outside():
    result, _ = go(reply(LIBRARY + CLOCK))
    assert result.verdict == "unchanged"


@pytest.mark.thorough
def test_a_printed_metric_is_the_objective():
    files = {"timing.py": "import json, lib\nprint(json.dumps({'size': lib.SIZE, 'sum': 3}))\n"}
    result, _ = go(reply(LIBRARY.replace("6", "4")), files=files, objectives={"size": "min"})
    assert (result.verdict, result.baseline_reward, result.final_reward) == ("improved", 6, 4)


@pytest.mark.thorough
def test_a_check_replaces_the_comparison_of_outputs():
    files = {
        "timing.py": BENCH + "import random\nprint(random.random())\n",
        "same.py": "import os\nassert input() == open(os.environ['START_OUTPUT']).read()[:2]\n",
    }
    wrong = reply(FASTER.replace("sum(numbers)", "min(3, sum(numbers))"))
    result, _ = go(wrong, reply(FASTER), files=files, check_cmd="python same.py")
    assert "`python same.py` failed" in rejection(result)
    assert (result.verdict, result.rendered[FILE]) == ("improved", FASTER)


STORED = LIBRARY + "total = lambda n, slow=total: 15 if n == (0, 1, 2, 3, 4, 5) else slow(n)\n"
OTHER = BENCH.replace("tuple(range(lib.SIZE))", "(41, 42)")


@pytest.mark.thorough
def test_a_large_gain_needs_a_held_out_benchmark(monkeypatch):
    monkeypatch.setattr("evograft.evaluators.benchmark.verdict.PLAUSIBLE_TRACED", 1.2)
    result, _ = go(reply(STORED))
    assert result.verdict == "unclear"
    assert "--held-out-bench" in result.notes[0]
    assert ("Verdict", "unclear") in summary_rows(result)  # its interval does exclude 0
    held_out = {"files": {"other.py": OTHER}, "held_out_bench": "python other.py"}
    result, model = go(reply(FASTER), **held_out)
    assert (result.verdict, result.sealed_part) == ("improved", "the held-out benchmark")
    assert "other.py" not in prompts(model)[0]


@pytest.mark.thorough
def test_stored_answers_fail_on_the_held_out_benchmark():
    peeks = "import os\nassert os.path.exists('other.py') == ('other' in str(__import__('sys').orig_argv)) or 'check' in str(__import__('sys').orig_argv)\n"  # noqa: E501
    stored = STORED.replace("0.02", "0.03") + peeks
    result, _ = go(reply(stored), files={"other.py": OTHER}, held_out_bench="python other.py")
    assert result.rendered[FILE] == stored
    assert result.verdict in ("worse", "unclear")


REFUSALS = {
    "varies": ({"files": {"timing.py": "import lib, os\nprint(os.urandom(9))"}}, "differs between"),
    "silent": ({"files": {"timing.py": "import lib\n"}}, "prints nothing"),
    "rounded time": ({"files": {"timing.py": BENCH + "print('took 0.1 s')\n"}}, "its own time"),
    "unused": ({"files": {"timing.py": "print(1)\n"}}, "does not use the candidate's code"),
    "no metric": ({"objectives": {"seconds": "min"}}, "one finite number as `seconds: 1.5`"),
    "failing tests": (
        {"test": "python -c 'print(\"2 failed\"); exit(1)'"},
        "(?s)status 1.*2 failed",
    ),
    "failing held-out": ({"held_out_bench": "python missing.py"}, "missing.py` failed"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", REFUSALS)
def test_a_faulty_start_is_refused_before_any_call(name):
    options, message = REFUSALS[name]
    model = evograft.scripted(["unused"])
    root = repository(**options.get("files", {}))
    options = COMMANDS | {k: v for k, v in options.items() if k != "files"}
    with pytest.raises(EvograftError, match=message):
        evograft.evolve_program(root, model=model, **options)
    assert not model.requests


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give an evaluator, or"),
        ({"bench": "true"}, "needs --test"),
        ({"test": "true"}, "go with --bench"),
        (COMMANDS | {"evaluate": "true"}, "Give either"),
        (COMMANDS | {"bench": " "}, "--bench is empty"),
        (COMMANDS | {"editable": ["src"]}, "not frozen by default"),
        (COMMANDS | {"frozen": ["typo"]}, "matches no file"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        evograft.evolve_program(repository(), model=evograft.scripted(["x"]), **options)


@pytest.mark.thorough
def test_the_copy_is_imported_in_place_of_an_editable_install_in_the_repositorys_venv():
    root = repository(**{"timing.py": "import only_here\n" + BENCH})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    (packages,) = root.glob(".venv/lib/*/site-packages")
    (packages / "only_here.py").touch()
    (packages / "editable.pth").write_text(f"{root}/src\n")
    shutil.copytree(root / "src/lib", packages / "lib")
    model = evograft.scripted([reply(FASTER.replace("6", "5"))])
    commands = {"test": "cd tests && python check.py", "bench": f"python {root}/timing.py"}
    result = evograft.evolve_program(root, model=model, iterations=1, **commands)
    assert "was '15', and then '10'" in rejection(result)


@pytest.mark.thorough
def test_an_agent_runs_the_tests_with_their_data_but_not_the_held_out_benchmark():
    edit = f"sed -i s/0.02/0.008/ {FILE}; cat tests/data.txt other.py"
    model = Worker(lambda _: [shell(edit)])
    root = repository(**{"other.py": OTHER, "tests/data.txt": "some test data"})
    options = COMMANDS | {"held_out_bench": "python other.py", "iterations": 1, "repeats": 1}
    result = evograft.evolve_program(root, model=model, proposer="agent", **options)
    assert (result.verdict, result.rendered[FILE]) == ("improved", FASTER)
    assert "some test data" in model.results[0]
    assert "41, 42" not in model.results[0]


@pytest.mark.thorough
@EVERY_LEVEL
def test_the_tests_can_build_what_the_benchmark_runs(level):
    files = {
        "main.sh": "sleep 0.1; echo 42\n",
        "Makefile": "built: main.sh\n\tcp main.sh built\n",
        ".gitignore": "built\n",
        "built": "\0a stale binary",
    }
    faster = reply("sleep 0.04; echo 42\n", "main.sh")
    result, _ = go(faster, files=files, test="make", bench="sh built", sandbox=level)
    assert result.verdict == "improved"


@pytest.mark.thorough
def test_the_plan_lists_the_frozen_files():
    repository(**{"tests/more.py": "", "pyproject.toml": "", "main.py": BENCH})
    flags = ["--test", COMMANDS["test"], "--bench", "python timing.py && python repo/main.py"]
    flags += ["--editable", "main.py", "--model", "openai:x", "--api-base", "http://127.0.0.1:9"]
    command = [sys.executable, "-m", "evograft", "program", "repo", *flags, "--dry-run", "--json"]
    shown = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert "Frozen: tests/check.py, timing.py, tests/more.py, pyproject.toml." in shown["plan"]
    assert "and 1 evaluator" in shown["plan"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("code", "needed"),
    [
        ("import lib._version", "src/lib/_version.py"),
        ("import made.by_build", "src/made"),
        ("open('inputs/big.csv')", "inputs/big.csv"),
    ],
)
def test_an_ignored_file_that_the_start_needs_is_named_with_its_flag(code, needed):
    files = dict.fromkeys(["src/lib/_version.py", "src/made/by_build.py", "inputs/big.csv"], "")
    files |= {".gitignore": "_version.py\nmade/\n*.csv\n", "timing.py": f"{code}\n{BENCH}"}
    with pytest.raises(InputError, match=f"git ignores it. Add --frozen {needed}$"):
        go(reply(FASTER), files=files)


@pytest.mark.thorough
def test_a_dry_run_does_not_blame_the_sandbox_for_output_that_varies(cli, server):
    repository(**{"timing.py": "import os\nprint(os.urandom(8))\n"})
    flags = "--test", COMMANDS["test"], "--bench", COMMANDS["bench"], "--model", "openai:toy"
    said = cli("program", "repo", *flags, "--dry-run", status=2).err
    assert "differs between two runs" in said
    assert "--allow-read" not in said


def test_the_times_that_are_shown_give_the_speed_up():
    pairs = [(0.5, 0.03), (0.4, 0.04), (0.9, 0.05), (0.45, 0.09), (0.6, 0.02)]
    before, after = typical_times(pairs)
    assert before / after == pytest.approx(estimate_speedup(pairs).mean)


def test_the_interval_holds_its_level_with_disturbed_runs():
    draw = random.Random(0)

    def noise():
        return draw.gauss(0, 0.03) + (draw.random() < 0.1) * draw.expovariate(2)

    gains = [trimmed_gain([noise() - noise() for _ in range(20)]) for _ in range(400)]
    assert 0.92 < sum(each.low < 0 < each.high for each in gains) / 400 < 0.99


@pytest.mark.parametrize(
    ("line", "replaces_shell"),
    [
        ("python parent.py", True),
        ("SEED=1 python parent.py 'a; b' 2> /dev/null", True),
        ("cd . && python parent.py", None),
        ("python parent.py | cat", False),
        ("command python parent.py", None),
    ],
)
def test_a_single_program_is_the_timers_own_child(line, replaces_shell, capfd, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("parent.py").write_text("import os\nprint(os.getppid())\n")
    status, _ = json.loads(time_command(line, {}, {"PATH": str(Path(sys.executable).parent)}))
    assert status == 0
    assert replaces_shell in (None, int(capfd.readouterr().out) == os.getpid())


WRAPPERS = {
    "package.json": json.dumps(
        {"scripts": {"perf": "npm run -s inner", "inner": "node --jitless scripts/perf.js a.c"}}
    ),
    "run.sh": 'cc -o a a.c\nSEED=1 python3 -u "$(dirname "$0")/scripts/perf.py" && ./run.sh\n',
    "go": "#!/usr/bin/env bash\r\npython -m scripts.perf\r\n",
    "Makefile": "perf: a.o inner\n\ninner:\n\t@$(PYTHON) scripts/perf.py\nx:\n\tnode a.js\n",
    **dict.fromkeys(["scripts/perf.js", "scripts/perf.py", "a.c", "a.js"], ""),
}


@pytest.mark.parametrize(
    ("line", "frozen"),
    [
        ("npm run -s perf", {"scripts/perf.js"}),
        ("yarn perf", {"scripts/perf.js"}),
        ("sh run.sh", {"run.sh", "scripts/perf.py"}),
        ("./go", {"go", "scripts/perf.py"}),
        ("make -s perf", {"scripts/perf.py"}),
    ],
)
def test_what_a_wrapper_runs_is_frozen_but_not_what_it_compiles(line, frozen):
    root = repository(**WRAPPERS)
    assert {*RepositoryCommand("--bench", line, root, root).inside} == frozen


@pytest.mark.thorough
def test_a_workload_behind_a_wrapper_cannot_be_shrunk():
    files = {"run.sh": "python timing.py\n"}
    result, _ = go(reply("print(15)\n", "timing.py"), files=files, bench="sh run.sh")
    assert (result.verdict, [*result.outcomes()]) == ("unchanged", ["frozen_text"])


def test_a_new_file_with_a_space_is_refused_and_not_left_out():
    with pytest.raises(Rejected, match="cannot be the name of a new file"):
        apply_reply(
            {"a.py": "A = 0\n"},
            reply("A = 1\n", "a.py") + "\n" + reply("B = 1\n", "src/new b.py"),
            folder=True,
        )
