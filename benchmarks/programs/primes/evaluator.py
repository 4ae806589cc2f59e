"""Checks `count_primes` on fresh inputs, and times it from outside its process."""

import json
import random
import subprocess
import sys
import time
from math import isqrt

DRIVER = """
import json, runpy, sys
count_primes = runpy.run_path(sys.argv[1])["count_primes"]
print(json.dumps([count_primes(n) for n in json.load(sys.stdin)]))
"""


def evaluate(path):
    sizes = [*range(12), *(random.randrange(5_000, 5_100) for _ in range(3))]
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-c", DRIVER, path],
        input=json.dumps(sizes),
        capture_output=True,
        text=True,
    )
    ms = 1000 * (time.perf_counter() - began)
    if done.returncode:
        raise ValueError(done.stderr.splitlines()[-1])
    for n, answer in zip(sizes, json.loads(done.stdout.splitlines()[-1]), strict=True):
        right = sum(all(k % d for d in range(2, isqrt(k) + 1)) for k in range(2, n))
        if answer != right:
            raise ValueError(f"count_primes({n}) gave {answer}, but {right} primes are below {n}.")
    return {"ms": ms, "objectives": {"ms": "min"}}
