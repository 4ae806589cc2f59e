"""One run of one system, measured in the same way whichever it is.

No system's own scores are used. A program counts from the first request that shows it to the model,
which takes in merges, and is a few calls late for everyone. The final score is that of the program
handed back. Both are evaluated here, afterwards.
"""

import os
import subprocess
import time
from contextlib import suppress
from math import inf
from pathlib import Path
from runpy import run_path
from tempfile import TemporaryDirectory

from benchmarks.peers import OFFLINE
from benchmarks.programs.server import CoderServer
from benchmarks.programs.systems import KEY, SYSTEMS

HERE = Path(__file__).resolve().parent
PROBLEMS = {
    name: HERE / "problems" / name for name in ("packing", "placement", "ridges", "dispatch")
}
LATENCY = 0.03, 0.06


def play(system, problem, seed, calls, latency=LATENCY):
    driver, source = SYSTEMS[system], PROBLEMS[problem]
    with TemporaryDirectory() as name, CoderServer(seed, latency, calls) as server:
        folder = Path(name)
        command = driver.command(source, server.url, seed, calls, folder)
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": name,
            "OPENAI_BASE_URL": server.url,
            "OPENAI_API_KEY": KEY,
            "OMP_NUM_THREADS": "1",
            **OFFLINE,
        }
        began = time.monotonic()
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment)
        ended = time.monotonic()
        if done.returncode or not server.calls:
            raise RuntimeError(
                f"{system} on {problem}, seed {seed}: status {done.returncode} after "
                f"{server.calls} of {calls} calls.\n{done.stderr[-2000:]}"
            )
        best, evaluations = driver.outcome(done, folder)
        score = _scorer(source, folder / "candidate.py")
        final = score(best)
        return {
            "final": final,
            "records": _records(server.shown, score, final, server.calls),
            "calls": server.calls,
            "tokens_read": server.read,
            "tokens_written": server.wrote,
            "candidates": len(server.written),
            "evaluations": evaluations,
            "seconds": ended - began,
            "start_up": server.first_call - began,
        }


def _scorer(problem, path):
    evaluate = run_path(problem / "evaluator.py")["evaluate"]

    def score(program):
        path.write_text(program)
        return evaluate(str(path))["combined_score"]

    return score


def _records(shown, score, final, spent):
    """The calls and the score at each new best, which is never more than was handed back."""
    records, best = [], -inf
    for program, calls in shown.items():
        with suppress(NameError, ZeroDivisionError):  # the coder's bugs
            if (value := min(score(program), final)) > best:
                records.append((calls, best := value))
    return records if best == final else [*records, (spent, final)]
