"""Each benchmark in the manual loads, and accepts its arguments.

Most take minutes or hours, and need a peer, a model or public data, so the others here run small.
"""

import argparse
import re
import runpy
import shlex
import sys

import pytest

from tests.docs.pages import ROOT, read_commands

LINES = [each.line for each in read_commands("docs/benchmarks.md")]
COMMANDS = [found[1] for line in LINES if (found := re.search(r"python -m (.*)", line))]


class Parsed(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_benchmark_accepts_its_arguments(command, monkeypatch):
    module, *arguments = shlex.split(command, comments=True)
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        raise Parsed(parse(parser))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    path = ROOT / module.replace(".", "/")
    script = path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
    assert "parse_args()" in script.read_text()  # or it would run in full
    with pytest.raises(Parsed):
        runpy.run_path(script, run_name="__main__")


def test_every_benchmark_is_in_a_block():
    outside = re.findall(r"`[^`\n]*python -m [^`\n]*`", (ROOT / "docs/benchmarks.md").read_text())
    assert outside == []
