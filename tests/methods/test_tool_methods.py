import asyncio
import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from evograft import InputError, SingleSlot, Task, ToolAgent, evolve, reflector, scripted
from evograft.demos.simulated import find_task, last_block, next_reply
from tests.agents.stage import sent
from tests.agents.wheels import publish, use_local_index
from tests.methods.coach import fates, go, python

TASKS = [Task(f"Double {n}.", 2 * n) for n in (21, 22, 23)]
BOTH = pytest.mark.parametrize("method", ["alita", "alita-g"])


def tool(value, head="double(n: int)", opening=""):
    return python(opening, f"def {head}:", '    """Doubles a number."""', f"    return {value}")


def uses_its_tool(prompt):
    """It trusts the tool, if it has one. By itself it can double only numbers under 10."""
    number = int(re.findall(r"\d+", find_task(prompt) if "Task: " in prompt else prompt)[-1])
    if not (found := re.search(r"- (double\w*)\((n?)", prompt)):
        return str(2 * number * (number < 10))

    def script():
        return (yield f"{found[1]}({number if found[2] else ''})")

    return next_reply(script(), prompt)


@pytest.mark.thorough
def test_alita_repairs_a_tool_until_it_gives_the_gold_and_then_asks_no_more():
    guess = '<arguments>{"n": 2}</arguments><result>3</result>\n'
    author = [tool("n / 0"), guess + tool("n + 1"), tool("2 * n")]
    result, prompts, _ = go("alita", author, uses_its_tool, None, TASKS)
    assert "ZeroDivisionError" in prompts[1] and "Answer given: 22\nRight answer: 42" in prompts[2]
    assert (fates(result), len(prompts)) == (["committed"], 3)


@pytest.mark.thorough
def test_alita_never_registers_a_script_that_keeps_failing():
    result, prompts, _ = go("alita", [*[tool("n")] * 4, "NONE"], uses_its_tool, None, TASKS[:2])
    assert (fates(result), result.verdict, len(prompts)) == (["tool_failed"], "unchanged", 5)


@pytest.mark.thorough
@BOTH
def test_a_tool_that_is_right_on_its_task_but_makes_the_agent_worse_is_not_kept(method):
    tasks = [TASKS[0], Task("Double 3.", 6)]
    reply = f'<arguments>{{"n": 21}}</arguments>\n{tool(42)}'
    result, prompts, _ = go(method, reply, uses_its_tool, None, tasks, repairs=1)
    assert {*fates(result)} == {"harmful", "tool_failed"} and result.verdict == "unchanged"
    assert "Input: Double 3.\nAnswer given: 42" in prompts[-1]


def ship(method, author, **options):
    """Each task is the price of a parcel, at 7 for each kg."""
    writer = scripted(author)
    propose = reflector(writer, goal="Quote shipping.")
    with ToolAgent(scripted(uses_its_tool), tool_calls="text", propose=propose, **options) as agent:
        return evolve(
            [Task(f"Price {kg} kg.", 7 * kg) for kg in (11, 12)],
            lambda task, output: output == task.gold_text,
            agent=agent,
            strategy=SingleSlot("Be brief." if options else "The rate is 7 for each kg."),
            held_out=[Task("Price 30 kg.", 210)],
            method=method,
            settings={"repairs": 0} | ({"runs": 1} if method == "alita-g" else {}),
            max_calls=200,
        ), [request.messages[-1]["content"] for request in writer.requests]


def with_rate(text):
    """It writes the rate that a text gives, or else invents one."""
    rate = [*re.findall(r"(?:rate is|return) (\d+)", text or ""), 5][0]
    return f'<arguments>{{"n": 11}}</arguments>\n{tool(f"{rate} * n")}'


@pytest.mark.thorough
@BOTH
def test_a_tool_has_the_rates_that_the_users_instructions_give(method):
    result, prompts = ship(method, lambda p: with_rate(last_block("user_instructions", p)))
    assert (result.baseline_reward, result.final_reward) == (0, 1)
    assert all(last_block("user_goal", each) == "Quote shipping." for each in prompts)


@pytest.mark.thorough
@pytest.mark.parametrize(("method", "kind"), [("alita", "mcp"), ("alita-g", "tools")])
def test_it_searches_through_the_users_tools_before_it_writes(method, kind):
    from mcp.server import MCPServer

    def handbook(query: str) -> str:
        """Search the handbook."""
        return "The rate is 7 for each kg." if query == "rate" else ""

    def author(prompt):
        if "handbook(query: string)" in prompt and "<result_1>" not in prompt:
            return '<call name="handbook">{"query": "rate"}</call>'
        return with_rate(last_block("result_1", prompt) or last_block("tool", prompt))

    (server := MCPServer("handbook")).add_tool(handbook)
    result, _ = ship(method, author, **{kind: [server if kind == "mcp" else handbook]})
    assert (result.baseline_reward, result.final_reward) == (0, 1)


def importing(package):
    code = tool(f"{package}.FACTOR * n * n // n", opening=f"import {package}")
    return f'<packages>{package}</packages><arguments>{{"n": 21}}</arguments>\n{code}'


@pytest.mark.parametrize(
    ("reply", "settings", "said"),
    [
        (importing("twice"), {}, "packages=common,twice"),
        (importing("numpy"), {"packages": "none"}, "numpy is not allowed"),
        (importing("pytest").partition("</packages>")[2], {}, "imports pytest"),
    ],
    ids=["not common", "none", "only in the user's environment"],
)
def test_a_package_that_is_not_allowed_or_not_named_is_refused(reply, settings, said, monkeypatch):
    use_local_index(monkeypatch)
    result, _, _ = go("alita", reply, "0", None, TASKS[:1], repairs=0, **settings)
    assert said in f"{result.notes} {result.history}" and not Path("cache").exists()


@pytest.mark.slow
@BOTH
def test_a_tools_packages_are_its_own_and_the_same_elsewhere_and_in_its_server(method, monkeypatch):
    from mcp import Client, StdioServerParameters

    use_local_index(monkeypatch)
    publish("twice", "1.0", "from two import FACTOR", "two")
    publish("two", "1.0", "FACTOR = 2")
    settings = {"packages": "twice,nowhere", **({"runs": 1} if method == "alita-g" else {})}
    author = [importing("nowhere")] * (method == "alita") + [importing("twice")] * 2
    result, prompts, _ = go(method, author, uses_its_tool, None, TASKS[:2], **settings)
    assert result.rendered["tools/double.pins.txt"] == "twice==1.0\ntwo==1.0\n"
    assert not importlib.util.find_spec("twice")
    folder = result.write_to("out")
    publish("two", "2.0", "FACTOR = 3")
    if method == "alita":
        assert "no wheel of nowhere" in prompts[1] and "nowhere could not" in str(result.notes)
        shutil.rmtree("cache")
        with ToolAgent(scripted(uses_its_tool), tool_calls="text") as elsewhere:
            assert elsewhere("Double 50.", folder) == "100"

    # As the docs say, but with this environment's `mcp`, and with evograft made unimportable.
    install = (
        "-m pip install --no-deps --only-binary :all: -r tools/requirements.txt --prefix ../served"
    )
    subprocess.run([sys.executable, *install.split()], cwd=folder, check=True)
    (site,) = Path("served").absolute().glob("**/site-packages")
    (site / "evograft.py").write_text("raise ImportError")
    server = StdioServerParameters(
        command=sys.executable, args=[str(folder / "server.py")], env={"PYTHONPATH": str(site)}
    )

    async def ask():
        async with Client(server) as client:
            (listed,) = (await client.list_tools()).tools
            return listed, *[await client.call_tool(listed.name, {"n": n}) for n in (1234, 0)]

    listed, answer, failed = asyncio.run(ask())
    assert (listed.name, listed.description) == ("double", "Doubles a number.")
    assert answer.content[0].text == "2468" and "ZeroDivisionError" in failed.content[0].text


def test_the_packages_setting_takes_only_names():
    with pytest.raises(InputError, match="setting packages"):
        go("alita", [], "", None, TASKS, packages="numpy>=2")


def boxing(specific, general):
    def author(prompt):
        if "Make it general" in prompt:
            return f'<arguments>{{"n": 21}}</arguments>\n{tool(general)}'
        return tool(specific, "double_21()")

    return go("alita-g", author, uses_its_tool, None, TASKS[:1], repairs=0)


@pytest.mark.thorough
def test_alita_g_runs_three_times_and_boxes_a_tool_that_takes_new_arguments():
    result, prompts, _ = boxing(42, "2 * n")
    assert sum("Would a tool" in each for each in prompts) == 3
    assert [name for name in result.rendered if re.match(r"tools/.*py", name)] == [
        "tools/double.py"
    ]
    with ToolAgent(scripted(uses_its_tool), tool_calls="text") as solver:
        assert solver("Double 50.", result.rendered) == "100"


@pytest.mark.thorough
def test_alita_g_takes_nothing_from_failed_runs_or_from_a_broken_generalisation():
    assert fates(boxing(41, "2 * n")[0]) == ["tool_failed"] * 3
    assert fates(boxing(42, "3 * n")[0]) == ["tool_failed"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("reply", "is_kept"),
    [("It is general. NONE", True), (tool("2 * n"), True), ("DUPLICATE", False)],
    ids=["says so", "repeats it", "duplicate"],
)
def test_alita_g_boxes_a_tool_that_is_already_general_with_no_further_trial(reply, is_kept):
    author = [tool("2 * n"), reply]
    result, _, asked = go("alita-g", author, uses_its_tool, None, TASKS[:1], runs=1)
    assert ("tools/double.py" in result.artifact) == is_kept
    assert sum("Double 21." in each for each in asked) == 1 + 2  # with no tool, and with it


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
