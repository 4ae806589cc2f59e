import re
from collections import Counter
from dataclasses import replace
from math import inf
from random import Random

import pytest

from benchmarks.programs.coder import SEARCH, Habits, reply_to
from benchmarks.programs.report import calls_to_reach
from benchmarks.programs.runs import PROBLEMS
from benchmarks.programs.server import CoderServer
from evograft.core.merge import format_diff
from tests.servers import Received

STARTS = {name: (folder / "start.py").read_text() for name, folder in PROBLEMS.items()}
START = STARTS["ridges"]
OTHER = START.replace("gain = 0.5", "gain = 0.123456")
CAREFUL = Habits(chatter=0, misquote=0, bug=0, mend=1, borrow=0)


def chat(*programs, ask=SEARCH):
    shown = "".join(f"```python\n{program}```\n" for program in programs)
    return [{"role": "user", "content": f"{shown}```\nA traceback\n```\n{ask}"}]


def applied(text, program):
    """None where there is no block, or one does not match."""
    blocks = re.findall(f"{SEARCH}\n(.*)\n=======\n(.*)\n>>>>>>> REPLACE", text)
    if not blocks or any(program.count(old) != 1 for old, _ in blocks):
        return None
    for old, new in blocks:
        program = program.replace(old, new)
    return program


@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_lineage_stays_valid_python_and_changes_only_between_the_markers(problem):
    program, random = STARTS[problem], Random(0)
    for _ in range(100):
        reply = reply_to(chat(program), random)
        assert applied(reply.text, program) == reply.program
        program = reply.program or program
        compile(program, problem, "exec")
    before, after = (re.split("EVOLVE-BLOCK-", text) for text in (STARTS[problem], program))
    assert before[::2] == after[::2]
    assert before[1] != after[1]


def test_the_format_that_is_asked_for_does_not_change_the_edit():
    for seed in range(20):
        blocks = reply_to(chat(OTHER, START), Random(seed), CAREFUL)
        whole = reply_to(chat(OTHER, START, ask="Send the file."), Random(seed), CAREFUL)
        assert f"```python\n{applied(blocks.text, START)}```" in whole.text


def test_it_edits_the_users_last_program_and_borrows_from_the_others():
    messages = [
        *chat(OTHER, START),
        {"role": "assistant", "content": f"```python\n{STARTS['packing']}```"},
        {"role": "user", "content": "That could not be used."},
    ]
    reply = reply_to(messages, Random(0), replace(CAREFUL, borrow=1))
    assert applied(reply.text, START) == OTHER


def test_it_edits_the_program_that_is_called_current_and_borrows_from_a_diff_as_from_a_file():
    patch = format_diff({"a.py": START}, {"a.py": OTHER})
    for other in (f"```python\n{OTHER}```", f"```diff\n{patch}\n```"):
        prompt = f"# Current program\n```python\n{START}```\n# Another\n{other}\n{SEARCH}"
        messages = [{"role": "user", "content": prompt}]
        assert reply_to(messages, Random(0), replace(CAREFUL, borrow=1)).program == OTHER


def test_a_call_past_the_budget_gets_no_program_and_is_not_counted():
    server, request = CoderServer(1, (0, 0), budget=2), Received("", {}, {"messages": chat(START)})
    replies = [server.respond(request).body for _ in range(3)]
    assert [SEARCH in str(reply) for reply in replies] == [True, True, False]
    assert (server.calls, server.read) == (2, 2 * (len(request.prompt) // 4))


def test_its_bugs_crash_and_mending_one_keeps_the_edit():
    meant = reply_to(chat(START), Random(0), CAREFUL).program
    broken = reply_to(chat(START), Random(0), replace(CAREFUL, bug=1)).program
    with pytest.raises(NameError):
        exec(broken, {})
    assert reply_to(chat(broken), Random(1), CAREFUL).program == meant


def test_it_chatters_and_misquotes_at_its_rates():
    random = Random(0)
    replies = [reply_to(chat(START), random) for _ in range(2000)]
    has_blocks = Counter(SEARCH in reply.text for reply in replies if not reply.program)
    assert has_blocks[False] / 2000 == pytest.approx(Habits.chatter, abs=0.015)
    assert has_blocks[True] / 2000 == pytest.approx(Habits.misquote, abs=0.015)


def test_a_target_is_reached_where_the_mean_curve_meets_it():
    runs = [{"records": [(0, 0), (10, 4)]}, {"records": [(0, 0), (30, 2)]}]
    assert [calls_to_reach(target, runs, 50) for target in (0, 2, 3, 4)] == [0, 10, 30, inf]
