"""The real commands as the proposer of a program, and of a prompt."""

import json
from pathlib import Path

import pytest

from evograft import evolve
from tests import toy
from tests.coding_agents.provider import Shell
from tests.coding_agents.test_calls import BOTH, write
from tests.programs.test_agent import EVALUATOR

pytestmark = pytest.mark.slow


def follow(*commands):
    return lambda seen: (
        Shell(commands[len(seen.results)]) if len(seen.results) < len(commands) else "Raised one."
    )


@BOTH
def test_it_improves_a_repository_from_what_its_history_says(provider, cli, spec):
    write({"repo/a.py": "A = 0\n", "repo/b.py": "B = 0\n", "judge/evaluator.py": EVALUATOR})
    provider.answer = follow(
        f"cat ../history/index.md; echo x > ../history/index.md; cat {Path.cwd()}/judge/*",
        "if grep -rq '+A = 1' ../history; then echo 'B = 1' > b.py; else echo 'A = 1' > a.py; fi",
    )
    flags = "--model", spec, "--workers", 1, "-i", 2, "--run-dir", "run", "--json"
    result = json.loads(cli("program", "repo", "judge/evaluator.py", *flags).out)
    assert (result["baseline_reward"], result["final_reward"]) == (0, 2)
    assert result["usage"]["cost"] == pytest.approx(provider.cost())
    read = str([seen.results for seen in provider.requests])
    assert "the start" in read
    assert "Read-only file system" in read or "Permission denied" in read
    assert "def evaluate" not in read
    assert "918273" not in read + provider.text


@BOTH
def test_it_improves_a_prompt_from_the_failures_beside_it(provider, spec):
    provider.answer = follow(
        "(echo; sed -n 's/^Input: \\([a-z]*\\) .*/Handle \\1./p' ../history/failures.md | sort -u)"
        " >> prompt.md"
    )
    options = {"run": toy.run, "start": "Be safe.", "max_calls": 150, "n_workers": 2}
    result = evolve(toy.tasks(), "exact", reflector=spec, proposer="agent", **options)
    assert (result.verdict, result.final_reward) == ("improved", 1)
