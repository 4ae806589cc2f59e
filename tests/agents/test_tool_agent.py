import gc
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evograft import (
    Environment,
    FileTree,
    InputError,
    RunStopped,
    SingleSlot,
    Task,
    ToolAgent,
    evolve,
    load_agent,
    reflector,
    scripted,
    tool,
)
from evograft.core.chat import Reply, ToolCall
from evograft.core.errors import ProviderError
from tests.agents.stage import Tally, agent, sent, skill

FIVE = Task("Reach 5.", 5)


def calling(*arguments):
    calls = (ToolCall(f"c{n}", "add", given) for n, given in enumerate(arguments))
    return Reply("", "tool_calls", tool_calls=tuple(calls))


def test_native_calls_are_made_in_order_and_answered_by_id():
    model = scripted([calling('{"amount": 2}', '{"amount": "3"}', "{oops"), "All done."])
    done = ToolAgent(model, Tally).solve(FIVE, "Be brief.")
    assert (done.answer, done.score.reward, done.rounds) == ("All done.", 1, 1)
    first, second = model.requests
    assert first.messages[0] == {"role": "system", "content": "Be brief."}
    assert first.tools[0]["function"]["parameters"]["required"] == ["amount"]
    results = [(each["tool_call_id"], each["content"]) for each in second.messages[3:]]
    assert results[:2] == [("c0", "2"), ("c1", "5")]
    assert "JSON object" in results[2][1]


def test_a_server_that_refuses_tools_is_sent_text_from_then_on():
    refusal = ProviderError("This model does not support tools.", "request")
    model = scripted([refusal, "Call: add(5)", "Answer: ok", "Answer: ok"])
    solver = ToolAgent(model, Tally)
    assert solver.solve(FIVE).score.reward == 1
    solver.solve(FIVE)
    assert [bool(each.tools) for each in model.requests] == [True, False, False, False]
    with pytest.raises(ProviderError):
        ToolAgent(scripted([refusal]), Tally, tool_calls="native").solve(FIVE)


@pytest.mark.parametrize(
    "reply",
    [
        "Call: add(amount=5)",
        "Call: add(amount: 5)",
        "1. I will add. Action: add(5)",
        "I will add.\n```python\nadd(5)\n```",
        "**Call:** `add(amount='5')` (that is all)",
        "Call: add(\n  amount=5,\n)\nResult: 9\nAnswer: 9",
        '<tool_call>[{"name": "add", "arguments": {"amount": 5}}]</tool_call>',
        '{"arguments": "{\\"amount\\": 5}", "name": "add"}',
    ],
)
def test_a_call_in_text_is_read_as_small_models_write_it(reply):
    solver = agent([reply, "**Final answer: five**"])
    done = solver.solve(FIVE)
    assert (done.answer, done.score.reward) == ("five", 1)
    assert "Result: 9" not in sent(solver)[1]


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("add(-1)", "only goes up"),
        ("add(amount='x')", "amount: Input should be a valid integer"),
        ("add(2 + 3)", "plain values"),
        ("add(1, 2)", "plain values"),
        ("evaluate()", "The tools are: add"),
    ],
)
def test_a_mistake_goes_back_to_the_model(call, said):
    solver = agent([f"Call: {call}", "Answer: no"])
    assert solver.solve(FIVE).actions[0].failed
    assert said in sent(solver)[1]


@given(st.text(), st.text(alphabet="add()=\"'{}[]:, \n5nameCall", max_size=40))
def test_any_text_survives_a_call_and_no_reply_breaks_the_loop(text, junk):
    def echo(text: str) -> str:
        return text

    done = agent([f"Call: echo({text!r})", "Answer: ok"], None, tools=[echo]).solve("Go.")
    assert [each.arguments for each in done.actions] == [{"text": text}] or "<think" in text
    assert len(agent(junk, max_steps=2).solve(FIVE).actions) <= 2


def test_an_episode_ends_at_its_limit_and_is_scored_as_it_stands():
    with agent("Call: add(1)", max_steps=5) as solver:
        for harness in ("", {"agent.py": "def solve(task, world): return world.act(task)"}):
            assert solver.solve(FIVE, harness).score.reward == 1
    assert len(sent(solver)) == 10


def test_an_answer_that_recounts_a_native_call_does_not_make_it_again():
    model = scripted([calling('{"amount": 5}'), "I ran this:\nadd(amount=5)"])
    assert ToolAgent(model, Tally).solve(FIVE).score.reward == 1


def test_placeholders_are_filled_with_tools_as_without():
    (solver := agent("Answer: ok"))(Task("Go.", fields={"context": "A lamp."}), "Use: {context}")
    assert "Use: A lamp." in sent(solver)[0]


def test_a_skill_is_loaded_in_stages_and_its_script_runs():
    files = {
        "skills/sums/SKILL.md": skill("sums", "Body of sums."),
        "skills/sums/references/more.md": "Small print.",
        "skills/sums/scripts/twice.py": "import sys; print(2 * int(sys.argv[1]))",
        "skills/idle/SKILL.md": skill("idle", "Body of idle."),
    }
    calls = [
        "read_skill('sums')",
        "read_skill('sums', 'references/more.md')",
        "read_skill('sums', '../idle/SKILL.md')",
        "run_skill_script('sums', 'scripts/twice.py', [21])",
    ]
    with agent([*calls, "Answer: ok"]) as solver:
        assert solver.solve(FIVE, files).actions[-1].result == "42\n"
    prompts = sent(solver)
    assert "For sums." in prompts[0] and "For idle." in prompts[0]
    assert ["Body of sums" in each for each in prompts[:2]] == [False, True]
    assert ["Small print" in each for each in prompts[1:3]] == [False, True]
    assert "Body of idle" not in prompts[-1]


SERVER = """
import os
from mcp.server import MCPServer
server = MCPServer("test", log_level="CRITICAL")

@server.tool()
def shout(text: str) -> str:
    "Say it loudly."
    return text.upper() + os.environ.get("SOME_API_KEY", "")

@server.tool()
def die() -> str:
    os._exit(1)

server.run()
"""


@pytest.mark.slow
def test_the_tools_of_an_mcp_server_are_used_and_its_death_is_not_the_agents_fault(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-not-for-servers")
    Path("server.py").write_text(SERVER)
    replies = ["shout('hi')", "shout(loud=1)", "Answer: ok", "die()"]
    with agent(replies, None, mcp=f"{sys.executable} server.py") as solver:
        right, wrong = solver.solve("Go.").actions
        with pytest.raises(ConnectionError):
            solver.solve("Go.")
    assert (right.result, right.failed, wrong.failed) == ("HI", False, True)
    assert "shout(text: string): Say it loudly." in sent(solver)[0]
    for command in ("no-such-program", f"{sys.executable} -c pass"):
        with pytest.raises(InputError, match="MCP server"):
            agent("", None, mcp=command).solve("Go.")


def learner(prompt):
    if "<why>" in prompt:
        assert "add(amount=1) -> 1" in prompt
        return "<add>Add it all at once.</add>"
    amount = re.findall(r"Reach (\d+)", prompt)[-1] if "all at once" in prompt else 1
    return "Answer: ok" if "Result:" in prompt else f"Call: add({amount})"


def test_the_default_method_improves_its_instructions_by_the_environments_score():
    solver = agent(learner)
    result = evolve(solver.tasks(), agent=solver, strategy=SingleSlot("Go."), max_calls=200)
    assert result.final_reward == 1 > result.baseline_reward
    assert result.usage.calls == len(sent(solver)) <= 200
    assert load_agent(result, solver)("Reach 7.") == "ok"
    assert "Call: add(7)" in sent(solver)[-1]


def test_a_frozen_skill_is_read_by_the_agent_and_hidden_from_the_reflector():
    Path("kit/rule").mkdir(parents=True)
    Path("kit/AGENTS.md").write_text("Go.")
    Path("kit/rule/SKILL.md").write_text(skill("rule", "Hush."))
    author = scripted("<add>More.</add>")
    solver = agent("Answer: no", propose=reflector(author))
    evolve(solver.tasks(), agent=solver, strategy=FileTree("kit", frozen=["rule"]), max_calls=30)
    assert all("For rule." in each for each in sent(solver))
    assert author.requests and "Hush" not in str(author.requests)


def test_a_fault_in_scoring_stops_the_run_and_is_never_a_score():
    class Faulty(Tally):
        def evaluate(self, task, answer):
            return 1 / 0

    with pytest.raises(RunStopped, match="`evaluate` raised ZeroDivisionError"):
        evolve(Tally().tasks(), agent=agent("Answer: ok", Faulty), max_calls=50)


class Unmade(Tally):
    def create(self, task):
        raise KeyError("size")


class Odd(Tally):
    @tool
    def paint(self, brush: Tally): ...


@pytest.mark.parametrize(
    ("environment", "options", "said"),
    [
        (Tally(), {}, "its class"),
        (dict, {}, "subclass of Environment"),
        (lambda size: Tally(), {}, "partial"),
        ("shpo", {}, "Did you mean 'shop'"),
        ("missing.py", {}, "missing.py"),
        (Environment, {}, "`evaluate`"),
        (Unmade, {}, "`create` raised KeyError"),
        (Odd, {}, "JSON types"),
        (Tally, {"tools": [Tally().add]}, "Two of the agent's tools"),
        (Tally, {"tools": [partial(json.dumps)]}, "plain function"),
        (Tally, {"max_steps": 0}, "max_steps"),
    ],
)
def test_a_set_up_that_cannot_work_is_refused_before_a_call(environment, options, said):
    with pytest.raises(InputError, match=said):
        evolve(Tally().tasks(), agent=agent([], environment, **options))
    assert not Path(".evograft").exists()


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"agent.py": "def solve(:"}, "not valid Python"),
        ({"agent.py": "x = 1"}, "must define solve"),
        ({"a/SKILL.md": "No front matter."}, "YAML"),
        ({"recall.json": "{top: 5}"}, "must be like"),
        ({"notes.txt": "Hello."}, "nothing that an agent reads"),
    ],
)
def test_a_faulty_harness_is_named(files, said):
    with pytest.raises(InputError, match=said):
        agent([]).solve(FIVE, files)


def test_episodes_in_many_threads_can_read_a_library_at_once():
    library = "def reach(env):\n" + "    env.add([[[[1]]]][0][0][0][0])\n" * 50
    solver = ToolAgent(scripted(lambda _: "Done."), Tally)

    def solve(depth):
        return solve(depth - 1) if depth else solver(FIVE, {"library.py": library})

    gc.callbacks.append(lambda *_: time.sleep(0.001))  # lets another thread in, in mid-parse
    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(solve, range(8))) == {"Done."}
    finally:
        gc.callbacks.pop()
