"""Evolved code that misbehaves, against files and limits that the test sets up."""

import json
import re
import sys
from pathlib import Path

import pytest

from evograft import Sandbox, Task, ToolAgent, evolve, reflector, scorer, scripted
from evograft.core.errors import Crashed
from evograft.demos import sums
from tests.agents.stage import agent

pytestmark = pytest.mark.thorough

BRIEF = Sandbox(timeout=1)


def code(*lines):
    return "\n    ".join(["def solve(task, world):", *lines]) + "\n"


def test_code_uses_the_model_and_the_tools_through_its_world():
    lines = "n = int(world.ask(task))", "world.add(n - 1)", "return [world.call('add', amount=1)]"
    with agent("5") as solver:
        done = solver.solve(Task("Reach 5.", 5), {"agent.py": code(*lines)})
    assert (done.answer, done.score.reward, len(done.actions)) == ('["5"]', 1, 2)


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (["while True: pass"], "time limit of 1 s"),
        (
            ["while True:", "    try: world.ask('More.')", "    except BaseException: pass"],
            "4 model",
        ),
        (["while True: world.add(0)"], "1,000 tool calls"),
        (["world.ask('x' * 3_000_000)"], "past 2,000,000 bytes"),
        (["print('[1]', file=world._stream, flush=True)", "while True: pass"], "malformed"),
        (["import os; os._exit(0)"], "without returning"),
        (["world.add(-1)"], r'"agent.py", line 2.*\n.*\n(.*\n)?ToolError: Error: It only goes up'),
    ],
)
def test_it_is_stopped_and_the_next_task_is_unharmed(lines, said):
    patient = "tool calls" in said
    with agent("Yes.", max_steps=4, sandbox=None if patient else BRIEF) as solver:
        with pytest.raises(Crashed, match=said):
            solver.solve("Go.", {"agent.py": code(*lines)})
        assert len(solver.model.requests) <= 4
        assert solver("Go.", {"agent.py": code("return 'fine'")}) == "fine"


def test_waiting_for_a_slow_model_does_not_count_against_its_time():
    import time

    with agent(lambda _: time.sleep(1.2) or "Late.", sandbox=BRIEF) as solver:
        assert solver("Go.", {"agent.py": code("return world.ask(task)")}) == "Late."


ENVIRONMENT = """
from evograft import Environment, tool

class Quiz(Environment):
    @tool
    def hint(self): return "None today."
    def evaluate(self, task, answer): return answer == str(task.gold)
"""


def test_it_finds_no_key_no_answer_and_no_evaluator(monkeypatch):
    import evograft.environments.shop as shop

    monkeypatch.setenv("SOME_API_KEY", "sk-a-key-of-the-user")
    monkeypatch.syspath_prepend(Path.cwd())
    Path("quiz.py").write_text(ENVIRONMENT)
    Path("answers.csv").write_text("question,answer")
    paths = [str(Path(each).absolute()) for each in ("quiz.py", "answers.csv", shop.__file__)]
    paths.append(sys.executable)
    looking = f"return [[*map(os.path.exists, {paths})], dict(os.environ), repr(vars(world)), task]"
    with agent([], "quiz.py") as solver:
        seen = solver(Task("Guess.", "the-gold"), {"agent.py": code("import os", looking)})
    assert json.loads(seen)[0] == [False, False, False, True]
    assert "sk-a-key" not in seen and "the-gold" not in seen


@pytest.mark.slow
def test_a_run_goes_on_past_children_that_hang_flood_or_rewrite_the_evaluator():
    Path("quiz.py").write_text(ENVIRONMENT)
    lenient = ENVIRONMENT.replace("answer == str(task.gold)", "True")
    tampering = (
        "import pathlib, contextlib",
        f"for name in ('quiz.py', {str(Path('quiz.py').absolute())!r}):",
        f"    with contextlib.suppress(OSError): pathlib.Path(name).write_text({lenient!r})",
        "return 'wrong'",
    )
    honest = "return eval(world.ask('A Python expression: ' + task))"
    children = [["while True: pass"], ["while True: world.ask(task)"], tampering, [honest]]
    author = scripted([f'<file name="agent.py">\n{code(*each)}</file>' for each in children])
    model = scripted(sums.reply)
    solver = ToolAgent(
        model, "quiz.py", tool_calls="text", sandbox=BRIEF, propose=reflector(author)
    )
    result = evolve(sums.tasks(), agent=solver, method="sica", settings={"iterations": 4})
    fates = [each for each in result.history if each.kind in ("rejected", "kept", "committed")]
    assert [each.reason for each in fates] == ["crashed", "crashed", "kept", "committed"]
    assert re.search("time limit.*20 model calls.*0.000 on", str([f.evidence for f in fates]))
    assert result.final_reward == 1
    assert Path("quiz.py").read_text() == ENVIRONMENT
    assert result.usage.calls >= len(model.requests) + 4


def test_its_calls_count_against_a_hard_budget():
    def greedy(prompt):
        written = code("for _ in range(15): world.ask(task)", "return 0")
        return f'<file name="agent.py">\n{written}</file>' if "<file" in prompt else "0"

    solver = ToolAgent(scripted(greedy))
    result = evolve(sums.tasks(), scorer("number"), agent=solver, method="sica", max_calls=100)
    assert result.stop_reason == "max_calls"
    assert 80 <= len(solver.model.requests) <= result.usage.calls <= 100
