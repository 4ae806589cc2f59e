import asyncio
import sys

import pytest

from evograft import InputError, Task, ToolAgent, scripted
from evograft.demos import sums
from tests.agents.stage import sent
from tests.methods.coach import fates, go, python

NEED = '<need>Double n.</need><arguments>{"n": 2}</arguments><result>4</result>'
TASKS = [Task(f"Double {n}.", 2 * n) for n in (21, 21.5)]


def tool(value, head="double(n: int)"):
    return python(f"def {head}:", '    """Doubles a number."""', f"    return {value}")


def test_alita_repairs_a_tool_from_its_errors_and_reuses_it():
    author = [NEED, tool("n / 0"), tool("n + 1"), tool("2 * n"), "<reuse>double</reuse>"]
    result, prompts, _ = go("alita", author, "0", None, TASKS)
    assert "ZeroDivisionError" in prompts[2] and "It returned 3, not 4." in prompts[3]
    assert "double: Doubles a number." in prompts[4]
    assert (fates(result), len(prompts)) == (["committed"], 5)


def test_alita_never_registers_a_script_that_keeps_failing():
    result, prompts, _ = go("alita", [NEED, *[tool("n")] * 4, "NONE"], "0", None, TASKS)
    assert (fates(result), result.verdict, len(prompts)) == (["tool_failed"], "unchanged", 6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["alita", "alita-g"])
def test_a_made_tool_answers_an_independent_mcp_client(method):
    from mcp import Client, StdioServerParameters

    tasks = [task for task in sums.tasks() if "product" in task.prompt][:2]
    model = lambda prompt: sums.reply(prompt) if "What is" in prompt else "0"  # noqa: E731
    result, _, _ = go(method, sums.reply, model, None, tasks)
    server = str(result.write_to("out") / "server.py")

    async def ask():
        async with Client(StdioServerParameters(command=sys.executable, args=[server])) as client:
            (listed,) = (await client.list_tools()).tools
            return listed, await client.call_tool(listed.name, {"a": 1234, "b": 5678})

    listed, answer = asyncio.run(ask())
    assert (listed.name, listed.description) == ("product", "The product of two whole numbers.")
    assert answer.content[0].text == str(1234 * 5678)


def boxing(answer, general):
    def author(prompt):
        if "<reuse>" in prompt:
            return "<need>Double 21.</need><arguments>{}</arguments><result>42</result>"
        if "Make it general" in prompt:
            return f'<arguments>{{"n": 21}}</arguments>\n{tool(general)}'
        return tool(42, "double_21()")

    def model(prompt):
        if "Result:" in prompt:
            return answer or prompt.rpartition("Result: ")[2]
        return "double_21()" if "double_21" in prompt else "double(50)"

    return go("alita-g", author, model, None, TASKS[:1]), model


def test_alita_g_runs_three_times_and_boxes_a_tool_that_takes_new_arguments():
    (result, prompts, _), model = boxing(None, "2 * n")
    assert sum("<reuse>" in each for each in prompts) == 3
    assert [name for name in result.rendered if "/" in name] == ["tools/double.py"]
    with ToolAgent(scripted(model)) as solver:
        assert solver("Double 50.", result.rendered) == "100"


@pytest.mark.thorough
def test_alita_g_takes_nothing_from_failed_runs_or_from_a_broken_generalisation():
    assert fates(boxing("wrong", "2 * n")[0][0]) == ["run_failed"] * 3
    assert fates(boxing(None, "3 * n")[0][0]) == ["tool_failed"]


BOX = {
    "recall.json": '{"threshold": 0.4}',
    "tools/to_celsius.py": 'def to_celsius(f):\n    """Convert a temperature from Fahrenheit."""',
    "tools/days_between.py": 'def days_between(a, b):\n    """Count the days between two dates."""',
}


def test_a_threshold_needs_embeddings():
    with pytest.raises(InputError, match="`memory` extra"):
        go("alita-g", [], "", None, TASKS, threshold=0.7)


@pytest.mark.slow
def test_past_a_threshold_a_related_task_is_offered_its_tool_and_an_unrelated_one_none():
    solver = ToolAgent(scripted("Answer: ok"), tool_calls="text")
    solver("How warm is 80 degrees F, in Celsius?", BOX)
    solver("Who wrote the opera Carmen?", BOX)
    related, unrelated = sent(solver)
    assert "to_celsius" in related and "days_between" not in related
    assert "tools" not in unrelated
