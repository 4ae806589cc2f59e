"""Tools that come from JSON schemas and MCP servers, and the evolution of their descriptions."""

import json
import re
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from evograft import (
    Environment,
    InputError,
    McpServer,
    Task,
    Tool,
    ToolAgent,
    evolve,
    reflector,
    scripted,
    tool,
)
from evograft.core.artifact import Artifact
from evograft.core.errors import Rejected
from evograft.strategies import FileTree
from tests.agents.stage import agent, sent

FILE = "tool_descriptions.json"
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 1, "description": "How many."}},
    "required": ["n"],
    "additionalProperties": False,
}
NAMED = {"name": "twice", "description": "Double it."}


@pytest.mark.parametrize(
    "definition",
    [
        {"type": "function", "function": NAMED | {"parameters": SCHEMA}},
        {"type": "function", **NAMED, "parameters": SCHEMA, "strict": True},
        NAMED | {"input_schema": SCHEMA},
        NAMED | {"inputSchema": SCHEMA},
    ],
)
def test_a_schema_in_any_providers_shape_makes_a_tool_that_checks_its_arguments(definition):
    twice = Tool.from_schema(definition, lambda n: 2 * n)
    listing = type("Listing", (Environment,), {"tools": lambda self: [twice]})
    replies = ["twice(2)", "twice('3')", "twice(0)", "twice('x')", "twice(m=1)", "Answer: ok"]
    for ours in (agent(replies, None, tools=[twice]), agent(replies, listing)):
        results = [each.result for each in ours.solve("Go.").actions]
        assert results[:3] == ["4", "6", "Error: n: 0 is less than the minimum of 1"]
        assert "not of type 'integer'" in results[3] and "'n' is a required" in results[4]
        assert "- twice(n: integer): Double it. [n: How many.]" in sent(ours)[0]


def test_a_faulty_schema_is_refused_with_its_cause():
    with pytest.raises(InputError, match=r"twice are no valid JSON schema. type: 'dict'"):
        Tool.from_schema(NAMED | {"parameters": {"type": "dict"}}, print)
    with pytest.raises(InputError, match="schema is like"):
        Tool.from_schema(SCHEMA, print)
    with pytest.raises(InputError, match=r"Tool\.from_schema"):
        agent("", None, tools=[NAMED])
    with pytest.raises(InputError, match=r"Tool\.from_schema"):
        agent("", type("Bare", (Environment,), {"tools": lambda self: [NAMED]})).solve("Go.")


def test_a_reference_in_a_schema_is_not_downloaded(server):
    schema = {"properties": {"n": {"$ref": f"{server.url}/n.json"}}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("urllib.request.urlopen", lambda *_: pytest.fail("It was fetched."))
        assert Tool.from_schema(NAMED | {"parameters": schema}, lambda n: n).use({"n": 1}) == 1


def pay(amount: int) -> str:
    """Pay a bill."""
    return f"Paid ${amount / 100:g}"


def balance() -> int:
    """Look up the balance."""
    return 0


class Bank(Environment):
    @tool
    def pay(self, amount: int) -> str:
        """Pay a bill."""
        return pay(amount)

    @tool
    def balance(self) -> int:
        """Look up the balance."""
        return 0


def mcp_bank():
    from mcp.server import MCPServer

    server = MCPServer("bank", log_level="CRITICAL")
    server.tool()(pay), server.tool()(balance)
    return server


@contextmanager
def served_over_http():
    import uvicorn

    web = uvicorn.Server(uvicorn.Config(mcp_bank().streamable_http_app(), log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=web.run, args=([listener],))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            web.should_exit = web.force_exit = True
            thread.join()


@pytest.mark.thorough
def test_an_mcp_server_is_used_over_http_by_an_agent_and_by_an_environment():
    class Remote(Environment):
        def create(self, task):
            self.server = McpServer(url)

        def tools(self):
            return self.server.tools()

        def release(self):
            self.server.close()

    replies = ["pay(250)", "pay('much')", "Answer: ok"]
    with served_over_http() as url:
        for ours in (agent(replies, None, tools=[McpServer(url)]), agent(replies, Remote)):
            with ours:
                results = [each.result for each in ours.solve("Go.").actions]
            assert results == ["Paid $2.5", "Error: amount: 'much' is not of type 'integer'"]
    with pytest.raises(InputError, match="could not be used"):
        agent(replies, None, mcp=url).solve("Go.")


def payer(prompt):
    """It takes the unit from the tool's description, and reads no instructions."""
    if paid := re.findall("Result: (.*)", prompt):
        return f"Answer: {paid[0]}"
    in_cents = "cents" in re.findall(r"(?m)^- pay\(.*", prompt)[0]
    return f"pay({int(re.findall(r'Task: Pay .([0-9]+)', prompt)[0]) * (100 if in_cents else 1)})"


def author(prompt):
    """It first tries to rename a parameter, and also edits the line above its fix."""
    old, new = '"pay(amount)": ""', '"pay(amount)": "In cents."'
    if "could not be used" not in prompt:
        new = '"pay(cents)": ""'
    if "whole new text" not in prompt:
        idle = f'<replace part="{FILE}"><old>a bill.</old><new>one bill.</new></replace>'
        edit = idle + f'<replace part="{FILE}"><old>{old}</old><new>{new}</new></replace>'
        return edit if old in prompt else "<add>Amounts are in cents.</add>"
    shown = re.findall(r"(?s)<instructions[^>]*>\n(.*?)\n</instructions>", prompt)[0]
    return f"<new>{shown.replace(old, new) if old in shown else 'Amounts are in cents.'}</new>"


BILLS = [Task(f"Pay ${n} now.", f"Paid ${n}") for n in range(2, 32)]


def run(method, given, **options):
    ours = ToolAgent(
        scripted(payer), tool_calls="text", propose=reflector(scripted(author)), **given
    )
    usual = {"start": "Pay.", "max_calls": 300, "asynchronous": False, "n_workers": 2}
    return ours, evolve(BILLS, "exact", agent=ours, method=method, **usual | options)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("method", "source"),
    [("default", "methods"), ("default", "mcp"), ("gepa", "functions"), ("gepa", "mcp")],
)
def test_a_failure_that_only_a_description_can_fix_is_fixed_in_a_plain_file(method, source):
    sources = {"methods": {"environment": Bank}, "functions": {"tools": [pay, balance]}}
    ours, result = run(method, sources.get(source) or {"mcp": mcp_bank()}, evolve_descriptions=True)
    assert (result.baseline_reward, result.final_reward) == (0, 1)
    assert "Tidy them" not in str(ours.propose.model.requests)
    texts = json.loads((result.write_to("out") / FILE).read_text())
    assert [*texts] == ["pay", "pay(amount)", "balance"] and texts["pay(amount)"] == "In cents."
    proposed = [each for each in result.history if each.kind == "proposed"]
    assert method == "gepa" or len(proposed) == 2  # an edit for each description
    with ours:
        assert ours("Pay $70.", Path("out")) == "Paid $70"


@pytest.mark.thorough
def test_without_the_descriptions_that_failure_stays():
    assert run("default", {"environment": Bank}, max_calls=100)[1].final_reward == 0


def test_a_description_changes_nothing_else_in_what_a_native_model_is_sent():
    item = {"type": "object", "properties": {"id": (shared := {"type": "string"})}}
    schema = {"properties": {"items": {"type": "array", "items": item}, "to": shared}}
    order = Tool.from_schema({"name": "order", "parameters": schema}, print)
    texts = {"order": "Buy.", "order(items.id)": "A SKU.", "order(new)": "x", "other": "y"}
    ours = agent("ok", None, tools=[order], tool_calls="native")
    ours.solve("Go.", {FILE: json.dumps(texts)})
    (spec,) = (each["function"] for each in ours.model.requests[0].tools)
    assert (
        spec["parameters"]["properties"]["items"]["items"]["properties"]["id"].pop("description")
        == "A SKU."
    )
    assert spec == {"name": "order", "description": "Buy.", "parameters": schema}


@pytest.mark.thorough
def test_descriptions_evolve_from_the_command_line_and_are_applied_to_the_start(cli, server):
    server.answer = lambda prompt: (
        (author if "<case>" in prompt else payer)(prompt) if "Pay" in prompt else "ok"
    )
    Path("bank.py").write_text("from tests.agents.test_tool_schemas import Bank\n")
    Path("bills.json").write_text(
        json.dumps([{"input": t.prompt, "answer": t.gold} for t in BILLS])
    )
    Path("kit").mkdir()
    Path("kit/AGENTS.md").write_text("Pay.\n")
    flags = "bills.json --env bank.py:Bank --model openai:toy --tool-calls text --score exact"
    cli(
        "evolve",
        *flags.split(),
        "--evolve-descriptions",
        "--start=kit",
        "--max-calls=100",
        "--run-dir=run",
    )
    assert json.loads(cli("resume", "run", "--json").out)["final_reward"] == 1
    later = cli(
        "evolve", "--from=run", "--start=kit", "--max-calls=30", "--run-dir=later", "--json"
    )
    assert json.loads(later.out)["baseline_reward"] == 1
    cli("apply", "run")
    assert json.loads(Path("kit", FILE).read_text())["pay(amount)"] == "In cents."


@pytest.mark.parametrize("value", [None, 12, {"description": "In cents."}])
def test_a_description_that_is_no_text_is_refused_by_its_key(value):
    texts = {"pay": "Pay.", "pay(amount)": value}
    with pytest.raises(InputError, match=r"give 'pay\(amount\)' a text"):
        agent("ok", Bank).solve("Go.", {FILE: json.dumps(texts)})


def test_an_apps_own_file_of_that_name_is_edited_like_any_other(tmp_path):
    (tmp_path / FILE).write_text('[{"name": "pay", "description": "Pay."}]')
    FileTree(tmp_path).check(edited := Artifact({FILE: '[{"name": "pay", "description": "Go."}]'}))
    (tmp_path / FILE).write_text('{"pay": "Pay."}')
    with pytest.raises(Rejected):
        FileTree(tmp_path).check(edited)
