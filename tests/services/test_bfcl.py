"""BFCL's real package, which the first test installs. `BFCL_ENTRIES=200` checks every entry."""

import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import psutil
import pytest

from evograft import InputError, Task, ToolAgent, scripted
from evograft.core.chat import Reply, ToolCall
from evograft.environments import BFCL, bfcl, replayed
from evograft.storage.folder import read_fact

pytestmark = pytest.mark.slow

ENTRIES = os.environ.get("BFCL_ENTRIES", "2")
LISTING = [["ls", {"a": True}]]


@pytest.fixture(autouse=True)
def installed(request, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(request.config.cache.mkdir("bfcl")))


@cache
def tasks():
    return {task.fields["id"]: task for task in BFCL("all").tasks()}


def play(name, turns, **options):
    """Make these calls, one in each reply, and return the trajectory and the model."""
    replies = []
    for turn in turns:
        replies += [Reply("", tool_calls=(ToolCall("1", f, json.dumps(a)),)) for f, a in turn]
        replies.append("Done.")
    model = scripted(replies)
    agent = ToolAgent(model, "bfcl", **{"tool_calls": "native", **options})
    return agent.solve(tasks()[f"multi_turn_{name.removeprefix('multi_turn_')}"]), model


def forks():
    workers = (p for p in psutil.Process().children() if "bfcl_worker" in str(p.cmdline()))
    return [fork for worker in workers for fork in worker.children()]


def test_gold_calls_score_1_and_damaged_ones_score_as_in_bfcls_own_runner():
    oracle = [sys.executable, "-I", "-S", Path(__file__).with_name("bfcl_oracle.py")]
    printed = subprocess.check_output([*oracle, bfcl.install(), ENTRIES], text=True)
    counts, differing = Counter(), []
    for name, kind, turns, is_valid in map(json.loads, printed.splitlines()):
        # An agent stops early by running out of steps, here just before the user's next turn.
        steps = max(1, sum(map(len, turns)) + len(turns) - 1) if kind == "early stop" else None
        reward = play(name, turns, max_steps=steps)[0].score.reward
        counts[kind, reward] += 1
        differing += [(name, kind)] * (reward != is_valid)
    print(sorted(counts.items()))
    assert differing == []
    assert counts["gold", 1] >= 4 * int(ENTRIES) and not counts["gold", 0]
    assert len({kind for kind, reward in counts if not reward}) == 6
    assert counts["extra call", 1]


def test_a_withheld_function_is_offered_in_its_turn_and_the_agent_never_sees_the_gold():
    trajectory, model = play("miss_func_1", [LISTING, [], [], [], []])
    offered = ['"name": "mv"' in json.dumps(request.tools) for request in model.requests]
    assert offered == [False, False, False, True, True, True]
    gold = "mv(source='log.txt',destination='archive')"
    assert trajectory.score.feedback.startswith("Turn 3 of 5 failed")
    assert gold in trajectory.score.feedback
    assert "destination='archive'" not in f"{model.requests} {trajectory.actions} {tasks()}"
    assert '"dict"' not in json.dumps(model.requests[0].tools)


def test_the_feedback_shows_the_state_that_differs():
    moves = [["cd", {"folder": "workspace"}], ["rm", {"file_name": "log.txt"}]]
    feedback = play("base_1", [LISTING, moves, [], []])[0].score.feedback
    assert "Turn 2 of 4 failed" in feedback and "Calls made: cd(folder='workspace')" in feedback
    assert "root is <Directory" in feedback and "and should be <Directory" in feedback


def test_no_text_from_the_model_becomes_code(tmp_path):
    code = f"open({str(tmp_path / 'written')!r},'w')"
    calls = [
        ["echo", {f"content={code},file_name": "a"}],
        ["echo", {"content": f"'+str({code})+'"}],
        ["echo", {"content": [f'\\"),{code},ls("', {f"'):{code}#": 1}]}],
        [f"{code},ls", {}],
        ["open", {"file": str(tmp_path / "written"), "mode": "w"}],
        ["_load_scenario", {"scenario": {}}],
    ]
    actions = play("base_1", [calls, [], [], []])[0].actions
    assert not (tmp_path / "written").exists()
    assert "invalid_argument_name" in actions[0].result and code in actions[1].result
    assert all("no such tool" in each.result for each in actions[3:6])


def test_episodes_of_one_entry_share_nothing_and_leave_no_process():
    def listing(number):
        made = [["touch", {"file_name": f"own{number}"}], *LISTING]
        return play("base_1", [made, [], [], []])[0].actions[1].result

    with ThreadPoolExecutor(4) as pool:
        for number, result in enumerate(pool.map(listing, range(8))):
            assert result.count("own") == 1 and f"own{number}" in result
    assert not psutil.wait_procs(forks(), timeout=10)[1]


def test_a_call_that_never_ends_scores_0_but_a_killed_process_does_not(monkeypatch):
    monkeypatch.setattr(bfcl, "CPU_SECONDS", 1)
    monkeypatch.setattr(bfcl, "_WORKER", bfcl.BfclWorker())
    score = play("base_15", [[["power", {"base": 7, "exponent": 10**9}]]])[0].score
    assert score.reward == 0 and "CPU time" in score.feedback
    with replayed(BFCL, tasks()["multi_turn_base_1"]) as environment:
        for each in forks():
            each.kill()
        with pytest.raises(ConnectionError):
            environment.step("ls", {})


def test_a_made_up_task_gets_the_entrys_state_but_not_its_user_or_score():
    agent = ToolAgent(scripted(["Call: ls()", "Answer: One."]), "bfcl", tool_calls="text")
    trajectory = agent.solve(Task("Count the folders.", fields={"id": "multi_turn_base_1"}))
    assert "workspace" in trajectory.actions[0].result
    assert (trajectory.answer, trajectory.score) == ("One.", None)
    with pytest.raises(InputError, match="a column `id`"):
        agent.solve("Count the folders.")


def test_a_wrong_category_or_a_failed_install_names_the_fix(cli, server, monkeypatch, tmp_path):
    run = "evolve", "--model", "openai:m", "--env"
    assert "Did you mean 'miss_func'" in cli(*run, "bfcl:missing_func", status=2).err
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(bfcl, "_WORKER", bfcl.BfclWorker())
    assert "pip install --no-deps bfcl-eval==" in cli(*run, "bfcl", status=2).err
    assert not server.requests and not [*(tmp_path / "evograft").iterdir()]


def test_a_run_keeps_the_versions_of_a_scenario_on_one_side(cli, server):
    server.answer = lambda prompt: "Done."
    flags = "--model", "openai:m", "--max-calls", 120, "--run-dir", "run"
    printed = cli("evolve", "--env", "bfcl:all", *flags)
    assert "up to 168 calls" in printed.err
    assert any("Calls that pass" in request.prompt for request in server.requests)
    assert not any("Calls that pass" in r.prompt for r in server.requests if "tools" in r.body)
    split, names = read_fact(Path("run"), "split", dict), [*tasks()]
    unsealed, sealed = (
        {int(names[row - 1].rpartition("_")[2]) for row in split[side]}
        for side in ("unsealed", "sealed")
    )
    assert len(sealed) > 40 and not sealed & unsealed
    for pair in {40, 43}, {107, 136}, {120, 124}:
        assert pair <= sealed or pair <= unsealed
    assert tasks()["multi_turn_base_107"].group == tasks()["multi_turn_miss_func_136"].group
