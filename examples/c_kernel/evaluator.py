"""Check a matrix product on awkward sizes, then time it from outside its process."""

import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

DRIVER = Path(__file__).with_name("driver.c")
# Tiles and vector loops go wrong at the edges, which round sizes never reach.
ODD_SIZES = [(1, 1, 1), (3, 5, 7), (17, 1, 33), (1, 65, 9), (67, 129, 35), (131, 259, 263)]
TIMED_SIZE = (256, 512, 512)
TIMED_RUNS = 4


def evaluate_stage1(path):
    with compiled(path) as kernel:
        for size in ODD_SIZES:
            checked_run(kernel, *size)
    return {"score": 1.0}


def evaluate_stage2(path):
    with compiled(path) as kernel:
        times = [checked_run(kernel, *TIMED_SIZE) for _ in range(TIMED_RUNS)]
    return {
        "ms": min(times),  # other work on the machine only ever adds time
        "objectives": {"ms": "min"},
        "feedback": f"Exact on every size. Runs took {min(times):.1f} to {max(times):.1f} ms, "
        "including start-up, input and output.",
    }


@contextmanager
def compiled(path):
    with tempfile.TemporaryDirectory() as folder:
        kernel = Path(folder, "kernel")
        command = ["cc", "-O3", "-march=native", "-o", kernel, "-x", "c", path, DRIVER]
        done = subprocess.run(command, capture_output=True, text=True, timeout=10)
        if done.returncode:
            raise ValueError(f"The program does not compile:\n{done.stderr[:2000]}")
        yield kernel


def checked_run(kernel, n, k, m):
    """Return one run's milliseconds. Every run is checked, or a timed one could skip the work."""
    rng = np.random.default_rng()  # unseeded, so no answer can be stored in advance
    a = rng.integers(2**32, size=(n, k), dtype=np.uint32)
    b = rng.integers(2**32, size=(k, m), dtype=np.uint32)
    with tempfile.TemporaryFile() as inputs:  # feeding a pipe would add to the time
        inputs.write(a.tobytes() + b.tobytes())
        inputs.seek(0)
        command = [kernel, str(n), str(k), str(m)]
        began = time.perf_counter()
        done = subprocess.run(command, stdin=inputs, capture_output=True, timeout=5)
        ms = 1000 * (time.perf_counter() - began)

    case = f"With n={n}, k={k}, m={m}"
    expected = np.einsum("ik,kj->ij", a, b)
    if done.returncode:
        errors = done.stderr[-2000:].decode(errors="replace")
        raise ValueError(f"{case}, the program exited with {done.returncode}.\n{errors}")
    if len(done.stdout) != expected.nbytes:
        raise ValueError(f"{case}, the output is not {expected.nbytes} bytes. Print nothing.")
    wrong = np.argwhere(np.frombuffer(done.stdout, np.uint32).reshape(n, m) != expected)
    if len(wrong):
        raise ValueError(f"{case}, {len(wrong)} cells are wrong, the first at {wrong[0].tolist()}.")
    return ms
