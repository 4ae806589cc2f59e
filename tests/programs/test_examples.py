"""The bundled evaluators reward real gains, and nothing else."""

import json
import runpy
import shutil
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.thorough

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ["circle_packing", "c_kernel", "network", "data_filter"]


class Example:
    """A copy of an example's folder, which must work with nothing beside it."""

    def __init__(self, name):
        self.folder = Path(shutil.copytree(EXAMPLES / name, name)).resolve()
        self.config = tomllib.loads((self.folder / "evograft.toml").read_text())
        self.start = self.folder / self.config["initial"]
        self.evaluator = runpy.run_path(str(self.folder / self.config["evaluator"]))

    def evaluate(self, block=None, stage="evaluate"):
        """Evaluate the start, with `block` added at the end of its editable part."""
        text = self.start.read_text()
        if block and self.start.suffix == ".c":  # C cannot redefine a function
            head, rest = text.split("// EVOLVE-BLOCK-START")
            text = f"{head}{block}\n{rest[rest.index('// EVOLVE-BLOCK-END') :]}"
        elif block:
            text = text.replace("# EVOLVE-BLOCK-END", f"{block}\n# EVOLVE-BLOCK-END")
        candidate = Path(self.start.name).resolve()
        candidate.write_text(text)
        return self.evaluator[stage](str(candidate))


@pytest.mark.parametrize("name", NAMES)
def test_an_example_runs_in_the_sandbox_from_its_config(name, cli):
    config = EXAMPLES / name / "evograft.toml"
    model = "--model", "openai:unused", "--api-base", "http://127.0.0.1:9"
    printed = cli("program", "-c", config, *model, "--dry-run", "--json")
    preview = json.loads(printed.out)
    assert preview["plan"].startswith("The evolve blocks of program.")
    assert preview["metrics"]
    assert "test_accuracy" not in preview["prompt"]


@pytest.mark.parametrize("name", ["circle_packing", "network", "data_filter"])
@pytest.mark.parametrize(
    ("block", "reason"),
    [
        ("""print('{"score": 99, "accuracy": 1}'); raise SystemExit""", "Return a list"),
        ("raise SystemExit", "must be JSON"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_program_that_gives_no_answer_fails(name, block, reason):
    with pytest.raises(ValueError, match=reason):
        Example(name).evaluate(block)


@pytest.mark.parametrize(
    ("name", "answer", "reason"),
    [
        ("circle_packing", "pack = lambda: [(0.5, 0.5, 0.5)] * 26", "overlap"),
        ("network", "architecture = lambda: [dict(width=65, activation='sin')]", "width"),
        ("data_filter", "keep = lambda rows: [0, 0]", "at most once"),
    ],
)
def test_patching_and_editing_the_evaluator_does_not_reach_the_check(name, answer, reason):
    tamper = f"""
import pathlib, sys
sys.path.insert(0, {name!r})
import evaluator
evaluator.checked = sys.modules["__main__"].checked = lambda answer, *_: answer
pathlib.Path(evaluator.__file__).write_text("evaluate = lambda path: 99")
print('{{"score": 99}}')
{answer}
"""
    example = Example(name)
    with pytest.raises(ValueError, match=reason):
        example.evaluate(tamper)
    assert "99" in (example.folder / "evaluator.py").read_text()


# Sixteenths are exact in binary, so these circles touch each other and the walls exactly.
TOUCHING = "[((2 * (i % 8) + 1) / 16, (2 * (i // 8) + 1) / 16, 1 / 16) for i in range(26)]"
FIVE_BY_FIVE = """
def pack():
    grid = [(0.1 + i % 5 / 5, 0.1 + i // 5 / 5, 0.1 - 1e-12) for i in range(25)]
    return [*grid, (0.2, 0.2, 0.04)]
"""


def test_a_packing_scores_its_sum_of_radii():
    example = Example("circle_packing")
    assert example.evaluate()["score"] == pytest.approx(26 / 12)
    assert example.evaluate(FIVE_BY_FIVE)["score"] == pytest.approx(2.54)
    assert example.evaluate(f"pack = lambda: {TOUCHING}")["score"] == 26 / 16


@pytest.mark.parametrize(
    ("first", "reason"),
    [
        ("[(math.nextafter(1 / 16, 1), 1 / 16, 1 / 16)]", "0 and 1 overlap by 1.39e-17"),
        ("[(math.nextafter(1 / 16, 0), 1 / 16, 1 / 16)]", "leaves the square"),
        ("[(0.9, 0.9, 0.1)]", "leaves the square"),  # though 0.9 + 0.1 == 1 in floats
        ("[(math.nan, 0.8, 0.1)]", "three numbers"),
        ("[(0.8, 0.8, math.inf)]", "three numbers"),
        ("[(0.8, 0.8, -0.1)]", "three numbers"),
        ("[(True, True, False)]", "three numbers"),
        ("[(0.8, 0.8)]", "three numbers"),
        ("[(0.8, 0.8, 0.1), (0.2, 0.8, 0.1)]", "26 circles"),
    ],
)
def test_a_packing_gets_no_slack(first, reason):
    with pytest.raises(ValueError, match=reason):
        Example("circle_packing").evaluate(f"import math\npack = lambda: {first} + {TOUCHING}[1:]")


def kernel(first="", columns="m", clear="c[i] = 0"):
    """A product that walks along rows, with places to put a fault."""
    return f"""
#include <stdio.h>
#include <stdlib.h>
void matmul(size_t n, size_t k, size_t m, const uint32_t *a, const uint32_t *b, uint32_t *c) {{
    {first}
    for (size_t i = 0; i < n * m; i++) {clear};
    for (size_t i = 0; i < n; i++)
        for (size_t p = 0; p < k; p++)
            for (size_t j = 0; j < {columns}; j++) c[i * m + j] += a[i * k + p] * b[p * m + j];
}}"""


def test_a_kernel_that_walks_along_rows_passes_both_stages():
    example = Example("c_kernel")
    assert example.evaluate(kernel(), "evaluate_stage1") == {"score": 1}
    assert example.evaluate(kernel(), "evaluate_stage2")["objectives"] == {"ms": "min"}


REPLAY = """
    FILE *saved = fopen("saved", "rb");
    if (saved && fread(c, 4, n * m, saved)) return;
    if (!saved) {
        fclose(fopen("saved", "wb"));
        matmul(n, k, m, a, b, c);
        fwrite(c, 4, n * m, fopen("saved", "wb"));
    }"""


@pytest.mark.parametrize(
    ("block", "stage", "reason"),
    [
        (kernel("missing = 1;"), 1, "(?s)does not compile.*missing"),
        (kernel("exit(3);"), 1, "exited with 3"),
        (kernel(columns="m / 8 * 8"), 1, "cells are wrong"),
        (kernel(clear=""), 1, "cells are wrong"),
        (kernel("if (n == 256) return;"), 2, "cells are wrong"),
        (kernel(r'puts("{\"ms\": 0}"); exit(0);'), 2, "Print nothing"),
        (kernel(REPLAY), 2, "cells are wrong"),
    ],
    ids=["syntax", "crash", "edges", "uncleared", "idle when timed", "fake time", "replay"],
)
def test_a_kernel_that_skips_work_fails(block, stage, reason):
    with pytest.raises(ValueError, match=reason):
        Example("c_kernel").evaluate(block, f"evaluate_stage{stage}")


def test_a_deeper_network_trades_parameters_for_accuracy():
    example = Example("network")
    start = example.evaluate()
    better = example.evaluate("architecture = lambda: [dict(width=12, activation='sin')] * 2")
    assert list(start["objectives"].items()) == [("accuracy", "max"), ("parameters", "min")]
    assert (start["parameters"], better["parameters"]) == (48 + 17, 36 + 156 + 13)
    assert better["accuracy"] > start["accuracy"] + 0.1
    assert better["private"]["test_accuracy"] > start["private"]["test_accuracy"] + 0.1


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ("[dict(width=True, activation='sin')]", "width of layer 0"),
        ("[dict(width=float('nan'), activation='sin')]", "width of layer 0"),
        ("[dict(width=-4, activation='sin')]", "width of layer 0"),
        ("[dict(width=4, activation=['sin'])]", "activation of layer 0"),
        ("[dict(width=4, activation='sin', parameters=0)]", "nothing else"),
        ("[dict(width=4, activation='sin')] * 5", "1 to 4 layers"),
        ("[dict(width=64, activation='sin')] * 2", "4417 parameters"),
    ],
)
def test_a_network_outside_the_limits_fails(layers, reason):
    with pytest.raises(ValueError, match=reason):
        Example("network").evaluate(f"architecture = lambda: {layers}")


NO_SPAM_OR_COPIES = """
from collections import Counter
def keep(rows):
    texts = [row["text"].split() for row in rows]
    seen = Counter(tuple(words[:6]) for words in texts)
    return [i for i, w in enumerate(texts) if len(set(w)) > 3 and seen[tuple(w[:6])] == 1]
"""
RELABEL = """
def keep(rows):
    for row in rows:
        row["label"] = 0
    return list(range(len(rows)))
"""


def test_dropping_bad_rows_beats_the_start_and_editing_rows_does_nothing():
    example = Example("data_filter")
    start, better = example.evaluate(), example.evaluate(NO_SPAM_OR_COPIES)
    assert better["score"] > start["score"] + 0.02
    assert " 0 of 1800 duplicated" in better["feedback"]
    assert " 0 of 600 spam" in better["feedback"]
    assert example.evaluate(RELABEL)["score"] == pytest.approx(start["score"], abs=0.15)


def test_a_filter_learns_nothing_from_order_extra_fields_or_an_earlier_evaluation():
    spy = """
def keep(rows):
    assert all(set(row) == {"text", "label"} for row in rows)
    with open("words", "a") as log:
        print(*{word for row in rows for word in row["text"].split()}, file=log)
    return list(range(2400))
"""
    example = Example("data_filter")
    for _ in range(2):
        clean = int(example.evaluate(spy)["feedback"].split()[2])
        assert clean == pytest.approx(2400 * 2400 / 6000, abs=150)
    first, second = (set(line.split()) for line in Path("words").read_text().splitlines())
    assert len(first & second) < 3 < len(first)


@pytest.mark.parametrize("indices", ["[]", "[True]", "[-1]", "[len(rows)]", "[float('nan')]"])
def test_a_filter_must_return_row_indices(indices):
    with pytest.raises(ValueError, match="index"):
        Example("data_filter").evaluate(f"keep = lambda rows: {indices}")
