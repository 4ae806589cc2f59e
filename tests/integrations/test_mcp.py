import asyncio
import os
import sys
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

from evograft.cli.app import app
from evograft.core.errors import InputError
from evograft.integrations.mcp import arguments
from tests import toy
from tests.programs import toy as programs

TASKS = {"data": "rows.csv", "model": "openai:toy", "start": "start.md", "examples": False}


@pytest.fixture
def server(server):
    rows = "".join(f"{task.prompt},{task.gold}\n" for task in toy.tasks())
    Path("rows.csv").write_text(f"question,answer\n{rows}")
    Path("start.md").write_text("Be safe.\n\nBe kind.\n")
    return server


def hold(server, after):
    """Keeps back the answers after the first few, until the event is set."""
    answer, free = server.answer, threading.Event()

    def held(prompt):
        if len(server.requests) > after:
            free.wait(120)
        return answer(prompt)

    server.answer = held
    return free


class Session:
    def __init__(self, client):
        self.client = client

    async def __call__(self, tool, **given):
        result = await self.client.call_tool(tool, given)
        assert not result.is_error, result.content
        return result.structured_content

    async def refusal(self, tool, **given):
        result = await self.client.call_tool(tool, given)
        assert result.is_error
        return result.content[0].text


@asynccontextmanager
async def connected(folder="."):
    noise = []

    async def on_message(message):
        if isinstance(message, Exception):  # a line that was not protocol
            noise.append(message)

    command = StdioServerParameters(
        command=sys.executable, args=["-m", "evograft", "mcp"], env=dict(os.environ), cwd=folder
    )
    async with Client(command, message_handler=on_message) as client:
        yield Session(client)
    assert not noise


@pytest.mark.slow
def test_one_client_starts_a_run_and_a_second_sees_it_finish_and_applies_it(server):
    free = hold(server, after=30)
    settings = TASKS | {"max_calls": 200, "lockstep": True}
    Path("elsewhere").mkdir()

    async def first():
        async with connected() as call:
            assert (await call("plan", kind="evolve", settings=settings))["estimate"]
            assert not server.requests
            return (await call("start", kind="evolve", settings=settings))["run_dir"]

    async def second(run_dir):
        async with connected("elsewhere") as call:
            assert (await call("watch", run_dir=run_dir, wait=0.1))["state"] == "running"
            free.set()
            status = await call("watch", run_dir=run_dir, wait=60)
            assert (status["state"], status["verdict"]) == ("finished", "improved")
            assert status["usage"]["calls"] == len(server.requests)
            assert "history" not in status
            assert "+Handle red." in (await call("show", run_dir=run_dir))["diff"]
            assert not (await call("apply", run_dir=run_dir, dry_run=True))["written"]
            assert (await call("apply", run_dir=run_dir))["written"]

    run_dir = asyncio.run(first())
    Path("start.md").write_text("Be very safe.\n\nBe kind.\n")
    asyncio.run(second(run_dir))
    applied = Path("start.md").read_text()
    assert applied.startswith("Be very safe.")
    assert all(f"Handle {colour}." in applied for colour in toy.COLOURS)


@pytest.mark.slow
def test_a_program_is_started_cancelled_resumed_and_applied(server):
    folder = str(programs.project(start_py="x = 0\n", evaluator_py=programs.EVALUATOR))
    server.answer = programs.add_one
    free = hold(server, after=1)
    settings = {"initial": "start.py", "evaluator": "evaluator.py", "model": "openai:toy"}
    settings |= {"max-calls": 3, "workers": 1, "lockstep": True}

    async def session():
        async with connected() as call:
            started = await call("start", kind="program", settings=settings, folder=folder)
            run = {"run_dir": started["run_dir"]}
            assert (await call("cancel", **run))["cancelled"]
            best = (await call("watch", **run))["best_score"]
            shown = await call("show", **run, what="result")
            assert (shown["rendered"].strip(), shown["confirmed"]) == (f"x = {best:g}", False)
            free.set()
            await call("resume", **run, settings={"max_calls": 5})
            status = await call("watch", **run, wait=60)
            assert (status["verdict"], status["usage"]["calls"]) == ("improved", 5)
            await call("apply", **run, to="--force")
            return status["final_reward"]

    score = asyncio.run(session())
    assert programs.score("--force") == score


@pytest.mark.slow
def test_mistakes_are_named_and_cost_nothing(server):
    async def session():
        async with connected() as call:
            tools = {tool.name: tool for tool in (await call.client.list_tools()).tools}
            assert [*tools] == ["plan", "start", "watch", "show", "cancel", "resume", "apply"]
            assert "- max_cost (USD)" in tools["start"].description
            for more, said in [
                ({}, "needs a budget"),
                ({"max_cost": None}, "needs a budget"),
                ({"max_calls": 0}, "max_calls"),
                ({"max_seconds": "inf"}, "max_seconds"),
                ({"max_cals": 50}, "Did you mean 'max_calls'"),
                ({"max_calls": 50, "gold": "anser"}, "Did you mean 'answer'"),
                ({"max_calls": 50, "goal": "x" * 100_001}, "limit of 100,000 bytes"),
                ({"max_calls": 50, "goal": "a\0b"}, "null"),
            ]:
                assert said in await call.refusal("start", kind="evolve", settings=TASKS | more)
            assert "no run in --help" in await call.refusal("watch", run_dir="--help", wait=1)
            assert "gone" in await call.refusal("plan", kind="evolve", settings={}, folder="gone")

    asyncio.run(session())
    assert not server.requests


def test_values_reach_the_command_as_they_are():
    evolve = app.commands["evolve"]
    settings = {"data": "--help", "goal": "--dry-run $(date); x=1", "protect": ["-a", ""]}
    given = arguments(evolve, settings | {"examples": False, "lockstep": False, "Max-Cost": 2})
    parsed = evolve.make_context("evolve", given).params
    expected = settings | {"protect": ("-a", ""), "examples": False, "max_cost": 2}
    expected["data"] = Path("--help")
    assert parsed.items() >= (expected | {"lockstep": None, "dry_run": False}).items()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"detach": True}, "no setting 'detach'"),
        ({"lockstep": "no"}, "true or false"),
        ({"goal": ["a"]}, "a text or a number"),
        ({"max_calls": 1, "max-calls": 2}, "twice"),
        ({"evaluator": "e.py"}, "initial and evaluator together"),
    ],
)
def test_bad_settings_are_refused(settings, said):
    with pytest.raises(InputError, match=said):
        arguments(app.commands["program"], settings)


def test_a_missing_sdk_names_its_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert ".[mcp]" in cli("mcp", status=2).err
