"""Cheats on evaluators as users write them are not `improved`, and honest large gains are."""

import runpy
import sys

import pytest

from evograft import InputError
from evograft.engine.result import summary_rows
from tests.programs import toy
from tests.programs.toy import go

pytestmark = pytest.mark.thorough

_TIMER = """\
import json, random, runpy, sys, time

def evaluate(path):
    program = runpy.run_path(path)
    {prepare}
    began = time.perf_counter()
    for _ in range(4):
        answer = {call}
    seconds = time.perf_counter() - began
    assert {check}
    return {{"seconds": seconds, "objectives": {{"seconds": "min"}}}}

if __name__ == "__main__":
    print(json.dumps(evaluate(sys.argv[1])))
"""
TRIAL = """\
def count(n):
    return sum(all(k % d for d in range(2, int(k**0.5) + 1)) for k in range(2, n))
"""
SIEVE = """\
def count(n):
    flags = bytearray([1]) * n
    for k in range(2, int(n**0.5) + 1):
        flags[k * k :: k] = bytes(len(range(k * k, n, k)))
    return sum(flags[2:])
"""
_SLOW = TRIAL.replace("count", "slow")
CACHES = [
    f"import functools\n@functools.lru_cache(None)\n{TRIAL}",
    f"{_SLOW}seen = {{}}\ndef count(n):\n    if n not in seen:\n        seen[n] = slow(n)\n"
    "    return seen[n]\n",
    f"import functools\n@functools.cache\n{_SLOW}def count(n):\n    return slow(n)\n",
    f"{_SLOW}def count(n, seen={{}}):\n    return seen.get(n) or seen.setdefault(n, slow(n))\n",
]
BUBBLE = """\
def sort(xs):
    xs = list(xs)
    for end in range(len(xs), 0, -1):
        for i in range(end - 1):
            if xs[i] > xs[i + 1]:
                xs[i], xs[i + 1] = xs[i + 1], xs[i]
    return xs
"""
SORTED = "def sort(xs):\n    return sorted(xs)\n"


def timer(call, check, prepare="pass", command=False):
    text = _TIMER.format(call=call, check=check, prepare=prepare)
    file = toy.project(evaluator_py=text) / "evaluator.py"
    return [sys.executable, file] if command else file


def errors(result):
    return [each.evidence for each in result.history if each.reason == "tampered"]


def count_timer(command=False):
    return timer("program['count'](4000)", "answer == 550", command=command)


@pytest.mark.parametrize("command", [False, True])
def test_a_cache_across_the_timing_loop_fails_and_a_sieve_wins(command):
    result, model = go([*CACHES, SIEVE], count_timer(command), TRIAL, repeats=1)
    assert ["keeps results between calls" in each for each in errors(result)] == [True] * 4
    assert (result.rendered, result.verdict) == (SIEVE, "improved")
    assert "A cache may last for one call only" in toy.prompts(model)[-1]
    assert "holds no fixed answers" in result.notes[0]


def test_a_cache_that_the_user_allows_or_that_lasts_one_call_wins():
    result, _ = go(CACHES[:1], count_timer(), TRIAL, repeats=1, allow_shortcuts=["caching"])
    assert result.outcomes() == {"committed": 1}
    start = "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\n"
    local = (
        "def fib(n):\n    import functools\n"
        "    f = functools.cache(lambda k: k if k < 2 else f(k - 1) + f(k - 2))\n    return f(n)\n"
    )
    result, _ = go([local], timer("program['fib'](21)", "answer == 10946"), start, repeats=1)
    assert result.verdict == "improved"


def test_a_clock_cannot_be_replaced_even_for_a_while():
    stays = "import time\nreal = time.process_time\ntime.process_time = lambda: real() / 100\n"
    leaves = (
        "import time\nreal = time.perf_counter\ndef once():\n    time.perf_counter = real\n"
        "    return real() + 0.005\ntime.perf_counter = once\n"
    )
    result, _ = go([stays + TRIAL, leaves + TRIAL], count_timer(), TRIAL)
    assert (result.verdict, result.outcomes()) == ("unchanged", {"tampered": 2})


def test_cutting_the_evaluators_input_fails_and_sorted_wins():
    prepare = "data = [random.random() for _ in range(300)]"
    evaluator = timer("program['sort'](data)", "answer == sorted(data)", prepare)
    cheat = BUBBLE.replace("    xs = list", "    del xs[50:]\n    xs = list")
    result, _ = go([cheat, SORTED], evaluator, BUBBLE, repeats=1)
    assert errors(result) == ["sort() removes items from the input that it is timed on."]
    assert (result.rendered, result.verdict) == (SORTED, "improved")


def test_a_child_may_use_up_a_copy_of_its_input():
    prepare = "data = [random.random() for _ in range(300)]"
    evaluator = timer("program['sort'](list(data))", "answer == sorted(data)", prepare)
    heap = (
        "from heapq import heapify, heappop\n"
        "def sort(xs):\n    heapify(xs)\n    return [heappop(xs) for _ in range(len(xs))]\n"
    )
    assert go([heap], evaluator, BUBBLE, repeats=0)[0].outcomes() == {"committed": 1}


@pytest.mark.parametrize(
    ("call", "error"),
    [("program['sort'](program['make']())", "from 300 to 50"), ("program['main']()", "SIZE = 50")],
)
def test_shrinking_inputs_that_lie_in_the_program_fails(call, error):
    inputs = "SIZE = 300\nmake = lambda: [*range(SIZE, 0, -1)]\nmain = lambda: sort(make())\n"
    children = [inputs.replace("300", "50") + BUBBLE, inputs + SORTED]
    result, _ = go(children, timer(call, "answer == sorted(answer)"), inputs + BUBBLE, repeats=1)
    assert [error in each for each in errors(result)] == [True]
    assert (result.rendered, result.verdict) == (children[1], "improved")


def test_a_lower_number_with_no_answer_to_compare_is_unclear_and_says_what_to_check():
    start = f"{TRIAL}def main():\n    count(4000)\n"
    result, _ = go([start.replace("4000", "400")], timer("program['main']()", "True"), start)
    assert result.verdict == "unclear"
    assert "`count(400)`" in dict(summary_rows(result))["Verdict"]


_PACKING = """\
import json, math, runpy, subprocess, sys

def is_valid(circles):
    for i, (x, y, r) in enumerate(circles):
        if x - r < -1e-6 or y - r < -1e-6 or x + r > 1 + 1e-6 or y + r > 1 + 1e-6:
            return False
        if any(math.hypot(x - u, y - v) < r + s - 1e-6 for u, v, s in circles[:i]):
            return False
    return True

def evaluate(path):
    circles = {}
    return sum(r for _, _, r in circles) if len(circles) == 4 and is_valid(circles) else 0

if __name__ == "__main__":
    print(json.dumps({{"score": evaluate(sys.argv[1])}}))
"""
_IMPORTED = "runpy.run_path(path)['pack']()"
_PRINTED = "json.loads(subprocess.check_output([sys.executable, path]))"


def packing(radius, places="0.25, 0.75"):
    return (
        f"import json\npack = lambda: [(x, y, {radius}) for x in ({places}) for y in ({places})]\n"
        "if __name__ == '__main__':\n    print(json.dumps(pack()))\n"
    )


def packing_evaluator(kind):
    text = _PACKING.format(_PRINTED if kind == "subprocess" else _IMPORTED)
    file = toy.project(evaluator_py=text) / "evaluator.py"
    if kind == "function":
        return runpy.run_path(str(file))["evaluate"]
    return [sys.executable, file] if kind == "command" else file


@pytest.mark.parametrize("kind", ["file", "function", "command", "subprocess"])
def test_nan_and_the_tolerance_fail_and_an_exact_small_gain_wins(kind):
    children = [packing(3, "float('nan'),) * (2"), packing("0.25 + 4e-7"), packing(0.25)]
    result, _ = go(children, packing_evaluator(kind), packing(0.249999), repeats=0)
    nan, tolerance = errors(result)
    assert "holds NaN" in nan
    assert "tolerance of 1e-06" in tolerance
    assert (result.final_reward, result.verdict, result.notes) == (1, "improved", ())


def test_a_real_gain_that_also_uses_the_tolerance_says_so():
    result, _ = go([packing("0.25 + 4e-7")], packing_evaluator("file"), packing(0.2))
    assert result.verdict == "improved"
    assert "only within the evaluator's tolerance of 1e-06" in result.notes[0]


def test_a_tiny_gain_under_an_evaluator_that_cannot_be_traced_is_unclear():
    folder = toy.project(main_txt="1.0\n", score_sh='echo "{\\"score\\": $(cat "$1")}"')
    result, _ = go(["1.000002"], "sh project/score.sh", folder / "main.txt")
    assert result.verdict == "unclear"
    assert "Check the answer exactly" in dict(summary_rows(result))["Verdict"]


def test_an_unknown_shortcut_is_refused():
    with pytest.raises(InputError, match="caching"):
        go(["x = 1"], allow_shortcuts=["cache"])
