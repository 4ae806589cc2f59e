"""Whole runs with the real commands, which both answer the tasks and write the edits."""

import json

import pytest

from tests.coding_agents.provider import obey
from tests.coding_agents.test_calls import BOTH, skill, write

pytestmark = pytest.mark.slow

HINT = "Nothing was saved, since --save is missing."
SCRIPT = f"""\
total=$(awk '{{ sum += $1 }} END {{ print sum }}' in/*.txt)
if [ "$1" = --save ]; then echo "$total" > total.txt; else echo "{HINT}"; fi
"""
SCORER = """\
import json, pathlib, sys
case = json.load(sys.stdin)
file = pathlib.Path(case["folder"], "total.txt")
print(int(file.exists() and file.read_text().strip() == str(case["gold"])))
"""
COMMAND = "Run: `sh SKILL/scripts/add.sh`"


def answer(seen):
    """As a solver, obey the skill. As a reflector, learn only from what a trace shows."""
    if seen.tools:
        return obey(seen)
    if not any(HINT in line for line in seen.text.splitlines() if line.startswith("Trace: ")):
        return "I see no cause."
    new = COMMAND.replace(".sh", ".sh --save")
    return f'<replace part="SKILL.md"><old>{COMMAND}</old><new>{new}</new></replace>'


@pytest.fixture
def evolve(provider, cli):
    provider.answer = answer
    rows = [f"Add up list {n} into total.txt,{7 * n + 100},in/{n}.txt\n" for n in range(12)]
    write({f"in/{n}.txt": f"{7 * n}\n100\n" for n in range(12)})
    write({"cases.csv": "".join(["question,answer,files\n", *rows]), "score.py": SCORER})
    write({"adder/SKILL.md": skill(COMMAND), "adder/scripts/add.sh": SCRIPT})
    command = "evolve cases.csv --start adder --workers 2 --lockstep --run-dir run --json"
    given = *command.split(), "--score-cmd", "python -S score.py"
    return lambda *flags, **how: cli(*given, *flags, **how)


@BOTH
def test_a_skill_with_a_script_improves_at_the_estimated_cost(evolve, provider, spec):
    flags, provider.caches = ("--model", spec, "--max-calls", 30), True
    estimate = json.loads(evolve(*flags, "--dry-run").out)["estimate"]["total"]
    assert not provider.requests
    result = json.loads(evolve(*flags).out)
    assert (result["baseline_reward"], result["final_reward"]) == (0, 1)
    assert result["usage"]["cost"] == pytest.approx(provider.cost())
    assert any(tokens.cache_read for _, tokens in provider.bills)
    print(f"{spec}: estimated ${estimate['cost']:.2f}, billed ${provider.cost():.2f}")
    assert 0.5 <= estimate["cost"] / provider.cost() <= 2


def test_an_agent_that_works_and_says_nothing_is_scored(evolve, provider):
    provider.answer = lambda seen: "" if (said := answer(seen)) == "Done." else said
    result = json.loads(evolve("--model", "codex", "--max-calls", 30).out)
    assert (result["baseline_reward"], result["final_reward"]) == (0, 1)


@pytest.mark.parametrize(
    ("spec", "cap"), [("claude-code:sonnet", 0.6), ("codex:gpt-6.1-terra", 0.3)]
)
def test_max_cost_holds(evolve, provider, spec, cap):
    assert "too small" in evolve("--model", spec, "--max-cost", cap / 20, status=2).err
    planned = json.loads(evolve("--model", spec, "--max-cost", cap, "--dry-run").out)
    assert cap / 2 < planned["estimate"]["total"]["cost"] <= cap
    result = json.loads(evolve("--model", spec, "--max-cost", cap).out)
    assert result["stop_reason"] == "max_cost"
    assert cap / 2 < provider.cost() <= cap
    assert result["usage"]["cost"] == pytest.approx(provider.cost())
