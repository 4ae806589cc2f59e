"""Scores the solution.py that the agent left, by the value of the task's `check` expression."""

import json
import subprocess
import sys

case = json.load(sys.stdin)
check, gold = case["fields"]["check"], case["gold"]
# The solution runs in a process of its own, which is never given the right value.
code = f"from solution import *\nprint(repr(({check})))"
try:
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=case["folder"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=10,
        check=False,
    )
    got = ((done.stderr if done.returncode else done.stdout).strip().splitlines() or [""])[-1]
except subprocess.TimeoutExpired:
    got = "no result within 10 seconds"
print(json.dumps({"reward": int(got == gold), "feedback": f"{check} gave {got[:500]}"}))
