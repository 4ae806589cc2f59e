"""Our client against OpenEnv's real server, which `tests/services/install` installs."""

import json
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread

import pytest

from evograft import InputError, RunStopped, Task, ToolAgent, evaluate, scripted
from evograft.engine import gateway
from evograft.environments import OpenEnv, openenv, replayed
from tests.agents.stage import agent, sent

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
FIVE = Task("Go.", fields={"Seed": "4"})
KEY = "k3y0fTheEnv1ronment"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    variables = {
        "PYTHONPATH": str(HERE.parents[1] / ".ci/openenv"),
        "HOME": str(tmp_path_factory.mktemp("home")),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "GRADIO_ANALYTICS_ENABLED": "False",
        "FASTMCP_CHECK_FOR_UPDATES": "off",
    }
    command = [sys.executable, "-S", HERE / "openenv_server.py"]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
        port = server.stdout.readline().strip()
        assert port, "Run tests/services/install."
        yield f"http://127.0.0.1:{port}"
        server.kill()


def add(*amounts):
    return [f"Call: act(amount={each!r})" for each in amounts]


def reach(prompt):
    """A model that adds 1, and then what is missing."""
    if not (seen := re.findall(r"total: (\d+)\ntarget: (\d+)", prompt)):
        return "Be careful."
    total, target = map(int, seen[-1])
    return add(target - total if total else 1)[0]


@contextmanager
def relay(url, is_cut):
    """Pass connections on to the server, and cut those whose request `is_cut`."""

    def pump(source, sink, cuts):
        with suppress(OSError):
            while (data := source.recv(2**16)) and not cuts():
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while client := listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
                for ends in (client, server, is_cut), (server, client, bool):
                    Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("form", ["http://{}/counter", "ws://{}/counter/ws", "http://{}/counter/"])
def test_a_plain_environments_action_is_the_tool(url, form):
    solver = agent(add(-1, "many", 2, 3), form.format(url.removeprefix("http://")))
    trajectory = solver.solve(FIVE)
    assert [each.result for each in trajectory.actions] == [
        "Error: It only goes up.",
        "Error: amount: Input should be a valid integer, unable to parse string as an integer",
        "total: 2\ntarget: 5",
        "total: 5\ntarget: 5\nReward: 1",
    ]
    assert trajectory.score.reward == 1 and "target: 5" in trajectory.observation
    assert "act(amount: integer): Add an amount to the total." in sent(solver)[0]
    assert "hidden" not in sent(solver)[-1]
    with replayed(solver.environment, FIVE, trajectory.actions[:3]) as again:
        assert again.observe() == "total: 2\ntarget: 5"


def test_an_action_that_makes_the_server_hang_up_counts_against_the_agent(url):
    trajectory = agent(add(13), f"{url}/counter#returns=-1,1").solve(FIVE)
    assert trajectory.actions[0].failed and trajectory.score.reward == 0


@pytest.mark.parametrize("path", ["notes", "own"])
def test_an_mcp_environments_tools_are_listed_and_called(url, path):
    calls = ["Call: write(txt='a')", "Call: write(text='a')", "Call: write(text='b')"]
    trajectory = (solver := agent(calls, f"{url}/{path}")).solve("Go.")
    assert "write(text: string): Write a note." in sent(solver)[0]
    assert "Write two notes." in sent(solver)[0]
    assert trajectory.actions[0].failed
    assert [each.result for each in trajectory.actions[1:]] == ["a", "a b\nReward: 1"]
    assert trajectory.score.reward == 1


def test_tasks_are_the_servers_training_split_without_answers_or_else_seeds(url):
    solver = ToolAgent(scripted(reach), f"{url}/listed", tool_calls="text")
    tasks = solver.tasks()
    assert [task.prompt for task in tasks] == ["Do train 0.", "Do train 1.", "Do train 2."]
    assert "hidden" not in repr(tasks)
    assert "total: 102" in solver.solve(tasks[2]).actions[-1].result
    assert OpenEnv(f"{url}/listed#split=test").tasks()[0].fields == {"split": "test", "index": 0}
    assert [task.fields["seed"] for task in OpenEnv(f"{url}/counter").tasks()] == [*range(100)]
    with pytest.raises(InputError, match="Did you mean 'test'"):
        OpenEnv(f"{url}/listed", split="tests").tasks()


def test_rewards_outside_0_to_1_need_their_range(url):
    def score(replies, options):
        return agent(replies, f"{url}/counter#prize=10&cost=2{options}").solve(FIVE).score

    with pytest.raises(RunStopped, match=r"total reward of 8.*#returns="):
        score(add(2, 3), "")
    assert score(add(2, 3), "&returns=-10,10").reward == 0.9
    assert score(add(2, 3), "&returns=0,1").metrics == {"return": 8}
    assert score(["Answer: I give up."], "&returns=-10,10").reward == 0


def test_episodes_wait_for_the_only_session_and_are_not_mixed(url, monkeypatch):
    monkeypatch.setattr(openenv, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(gateway, "IDLE_TIMEOUT", 1)
    solver = ToolAgent(scripted(reach), f"{url}/single", tool_calls="text")
    tasks = solver.tasks()[:10]
    with ThreadPoolExecutor(5) as pool:
        ends = [each.actions[-1].result for each in pool.map(solver.solve, tasks)]
    assert ends == [f"total: {n}\ntarget: {n}\nReward: 1" for n in range(1, 11)]

    def slowly(prompt):
        time.sleep(0.1)  # the last episode waits for longer than a call may be idle
        return reach(prompt)

    result = evaluate(tasks[:8], agent=solver.using(model := scripted(slowly)))
    assert (result.final_reward, len(model.requests)) == (1, 15)
    assert "no free session" in str(result.notes)


def test_a_task_whose_connection_drops_is_left_out(url, monkeypatch):
    monkeypatch.setattr(gateway.CLIENT_RETRIES.__class__, "wait_after", lambda *_: 0)
    cuts = []

    def answer(prompt):
        cuts.extend(["next step"] * ("target: 3" in prompt))
        return reach(prompt)

    with relay(url, lambda: cuts and cuts.pop()) as address:
        solver = ToolAgent(scripted(answer), f"{address}/counter", tool_calls="text")
        result = evaluate(solver.tasks()[:6], agent=solver, n_workers=1)
    assert (result.final_reward, result.scores[0].unanswered) == (1, 1)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("http://127.0.0.1:{closed}", "cannot be reached. Start it"),
        ("{url}/elsewhere", "not a server of OpenEnv"),
        ("{url}/counter#prize=big", "could not start an episode: The prize is a number."),
        ("{url}/counter#returns=1", "the worst total reward and the best"),
        ("http://127.0.0.1:port", "http://HOST:PORT"),
        (f"http://{KEY}@127.0.0.1:{{closed}}", "USER:PASSWORD@HOST"),
    ],
)
def test_a_wrong_address_is_refused_before_anything_is_spent(url, cli, server, address, message):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = address.format(url=url, closed=unused.getsockname()[1])
        printed = cli("evolve", "--env", address, "--model", "openai:m", status=2)
    assert message in printed.err and KEY not in printed.err
    assert not server.requests and not Path(".evograft").exists()


def test_a_run_keeps_no_key_and_resumes_only_on_the_same_scale(url, cli, server):
    server.answer = reach
    address = f"{url.replace('//', f'//me:{KEY}@')}/counter?token={KEY}2"
    flags = "--model", "openai:m", "--tool-calls", "text", "--run-dir", "run", "--json"
    printed = cli("evolve", "--env", f"{address}#returns=0,1", *flags, "--max-calls", 60)
    assert json.loads(printed.out)["baseline_reward"] == 1
    assert re.search(r"#returns=0,1, .*add --env", cli("resume", "run", status=2).err)
    assert "Push" in cli("resume", "run", "--env", f"{url}/notes", status=2).err
    assert "OpenEnv" in cli("resume", "run", "--env", f"{address}#returns=0,2", status=2).err
    cli("resume", "run", "--env", f"{address}#returns=0,1", "--max-calls", 80)
    saved = b"".join(file.read_bytes() for file in Path().rglob("*") if file.is_file())
    assert KEY.encode() not in saved and KEY not in printed.out + printed.err


def test_agentevolver_makes_up_tasks_that_start_from_the_services_states(url, cli, server):
    def answer(prompt):
        if "<exploration>" in prompt:
            query = "Approach " + re.search(r"target: (\d+)", prompt)[1]
            return f"<task><query>{query}</query><confidence>1</confidence><calls>a</calls></task>"
        if "You have these tools" in prompt:
            return "Answer: Done" if "Result:" in prompt else add(1)[0]
        return "<verdict>yes</verdict><done>yes</done><score>10</score>\nNONE"

    server.answer = answer
    flags = f"--env {url}/listed --model openai:m --tool-calls text --max-calls 200".split()
    settings = [f"--setting={each}" for each in ("explorations=2", "updates=1", "originals=false")]
    cli(
        "evolve",
        *flags,
        "--method",
        "agentevolver",
        *settings,
        "--held-out-frac",
        0.3,
        "--run-dir",
        "run",
    )
    rows = [*map(json.loads, Path("run/tasks.jsonl").read_text().splitlines())]
    assert [([*row["starts_from"]], row["scorer"]) for row in rows] == [(["index"], "judge")] * 2
    assert all(row["prompt"].endswith(str(100 + row["starts_from"]["index"])) for row in rows)
    result = json.loads(cli("eval", "run/tasks.jsonl", *flags, "--json").out)
    assert result["final_reward"] == 1
