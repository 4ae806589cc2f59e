"""Each benchmark in the manual loads, and accepts its arguments.

Most take minutes or hours, and need a peer, a model or public data, so the others here run small.
"""

import re
import shlex
import subprocess
import sys

import pytest

from tests.docs.pages import ROOT, read_commands

LINES = [each.line for each in read_commands("docs/benchmarks.md")]
COMMANDS = [found[1] for line in LINES if (found := re.search(r"python -m (.*)", line))]

STOP_ONCE_PARSED = """
import argparse, runpy, sys
parse = argparse.ArgumentParser.parse_args
argparse.ArgumentParser.parse_args = lambda parser: (parse(parser), sys.exit(42))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_benchmark_accepts_its_arguments(command):
    arguments = sys.executable, "-c", STOP_ONCE_PARSED, *shlex.split(command, comments=True)
    assert subprocess.run(arguments, cwd=ROOT, timeout=120).returncode == 42


def test_every_benchmark_is_in_a_block():
    outside = re.findall(r"`[^`\n]*python -m [^`\n]*`", (ROOT / "docs/benchmarks.md").read_text())
    assert outside == []
