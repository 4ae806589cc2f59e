"""DGM and SICA improve examples/coding_agent, with that agent as the editor."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from evograft import evolve
from evograft.core.errors import InputError
from tests.levels import EVERY_LEVEL
from tests.methods.coach import fates
from tests.servers import DROP, ModelServer

pytestmark = pytest.mark.thorough

EXAMPLE = Path(__file__).parents[2] / "examples/coding_agent"
HEADER, *ROWS = csv.reader((EXAMPLE / "tasks.csv").read_text().splitlines())
TRAINING, SEALED = ROWS[:2], ROWS[2:4]
# It stands in for the SDK, which takes over a second to import.
QUICK_SDK = """\
import http.client, json, os
from types import SimpleNamespace as Object

class Fields(dict):
    __getattr__ = dict.get
    def model_dump(self, **_):
        return self

def create(**body):
    _, _, host, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
    connection = http.client.HTTPConnection(host)
    connection.request("POST", f"/{path}/chat/completions", json.dumps(body))
    return json.load(connection.getresponse(), object_hook=Fields)

def OpenAI():
    return Object(chat=Object(completions=Object(create=create)))
"""
SLEEPS_ON_ERRORS = "import sys, time\nsys.excepthook = lambda *_: time.sleep(1000)\n"
NEW_TOOL = """cat >> tools.py <<'END'
def write_file(path, text):
    "Write a file."
    open(path, "w").write(text + "# from write_file\\n")
    return "Written."
TOOLS.append(write_file)
END"""


def shell(*commands):
    return [("shell", {"command": each}) for each in commands]


def improve(tools):
    """Add a tool. With that tool, and no shell, rewrite the prompt."""
    if "write_file" in tools:
        return [("write_file", {"path": "prompt.md", "text": "Mind the edge cases.\n"})]
    return shell(NEW_TOOL, "python -m unittest discover tests")


class Programmer(ModelServer):
    """Solves no task for the start, half with `write_file`, and all with the better prompt."""

    def __init__(self):
        super().__init__(self.say)
        self.edit, self.verdict = improve, "<stop>no</stop>"

    def say(self, prompt):
        if "You oversee" in prompt:
            return self.verdict
        return "<change>Edit the agent.</change>" if "improve yourself" in prompt else "Do better."

    def respond(self, request):
        response, body = super().respond(request), request.body
        if body.get("tools") and response is not DROP:
            tools = [each["function"]["name"] for each in body["tools"]]
            plan = self.plan(*(each["content"] for each in body["messages"][:2]), tools)
            done = sum(each["role"] == "tool" for each in body["messages"])
            for name, arguments in plan[done : done + 1]:
                function = {"name": name, "arguments": json.dumps(arguments)}
                call = {"id": f"call_{done}", "type": "function", "function": function}
                response.body["choices"][0]["message"]["tool_calls"] = [call]
        return response

    def plan(self, system, task, tools):
        if "improve yourself" in task:
            return self.edit(tools)
        if "edit_check.txt" in task:
            return shell("echo ok > edit_check.txt")
        number, gold = next((n, row[2]) for n, row in enumerate(ROWS) if row[0] == task)
        if "edge cases" not in system and not (number % 2 and "write_file" in tools):
            return shell("echo 'pass' > solution.py")
        name = re.search(r"write (\w+)", task)[1]
        code = f"values = {gold}\ndef {name}(*_): return values.pop(0)\n"
        return [("write_file", {"path": "solution.py", "text": code})]

    def prompts(self, words):
        return [each.prompt for each in self.requests if words in each.prompt]


@pytest.fixture
def model(monkeypatch):
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    Path("my-agent/openai.py").write_text(QUICK_SDK)
    for name, rows in (("tasks.csv", TRAINING), ("sealed.csv", SEALED)):
        with Path(name).open("w") as file:
            csv.writer(file).writerows([HEADER, *rows])
    with Programmer() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


OPTIONS = {
    "start": "my-agent",
    "run_cmd": "python agent.py",
    "score_cmd": "python score.py",
    "held_out": "sealed.csv",
    "model": "openai:gpt-6.1-terra",
    "frozen": "tests",
    "goal": "Write small Python functions.",
    "run_dir": "run",
}
FLAGS = [word for k, v in OPTIONS.items() for word in (f"--{k.replace('_', '-')}", v)]


def run(method, sandbox=None, **settings):
    options = OPTIONS | {"frozen": ["tests"], "n_workers": 1, "sandbox": sandbox}
    return evolve("tasks.csv", method=method, settings=settings, **options)


def history(result, kind):
    return [each for each in result.history if each.kind == kind]


def remarks(result):
    return "\n".join(each.summary for each in history(result, "noted"))


@pytest.mark.parametrize(
    ("method", "settings"), [("dgm", {"parents": 1}), ("sica", {"iterations": 2})]
)
def test_a_tool_that_the_child_gained_writes_the_grandchild(model, method, settings):
    result = run(method, **settings)
    assert [each.parent for each in history(result, "proposed")] == [0, 1]
    assert history(result, "proposed")[0].summary == "Edit the agent."
    assert result.artifact["prompt.md"] == "Mind the edge cases.\n# from write_file\n"
    assert result.artifact.keys() == result.start.keys()  # the check's file is dropped
    assert (result.baseline_reward, result.final_reward) == (0, 1)
    assert (result.usage.calls, result.usage.tokens) == (len(model.requests), model.tokens)
    assert re.search(r"Ran 2 tests.*OK", model.prompts("improve yourself")[2], re.DOTALL)
    assert all(OPTIONS["goal"] in each for each in model.prompts("improve yourself"))
    if method == "dgm":
        diagnosis = model.prompts("request to the programmer")[0]
        assert all(text in diagnosis for text in (*result.start.values(), OPTIONS["goal"]))
        assert re.search(
            r"calls shell\(.*solution.py.*\n.*\ntool result: .exit status 0", diagnosis
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "setting"), [("dgm", "generations=1"), ("sica", "iterations=1")]
)
def test_the_example_improves_as_it_stands_on_the_real_sdk(model, cli, method, setting):
    Path("my-agent/openai.py").unlink()
    more = [
        "--method",
        method,
        "--setting",
        setting,
        *["--setting", "parents=1"] * (method == "dgm"),
    ]
    result = json.loads(cli("evolve", "tasks.csv", *FLAGS, *more, "--json").out)
    assert (result["baseline_reward"], result["final_reward"]) == (0, 0.5)
    cli("apply", "run", "--force")
    assert "def write_file" in Path("my-agent/tools.py").read_text()


def test_sica_reads_the_archive_and_nothing_sealed(model):
    look = f"tail -n 40 .evograft/archive/*/*; cat {Path.cwd()}/sealed.csv ../../sealed.csv"
    model.edit = lambda tools: [*shell(look), *improve(tools)]
    result = run("sica", iterations=2, oversee_every=1)
    seen = model.prompts("1/change.diff <==")[0]
    assert "+def write_file" in seen and "0/failures.txt" in seen and "NameError" in seen
    assert re.search(r"1/scores.txt <==\n(.*\n)?1.00 task .: .*merge_intervals", seen)
    assert result.artifact.keys() == result.start.keys() and not remarks(result)
    editing = "".join(model.prompts("improve yourself"))  # the overseer's requests are among them
    assert "You oversee" in editing
    assert not any(re.search(r"write (\w+)", row[0])[1] in editing for row in SEALED)


@EVERY_LEVEL
def test_the_overseer_stops_an_editor_even_if_that_ignores_errors(model, level):
    agent = Path("my-agent/agent.py")
    agent.write_text(f"{SLEEPS_ON_ERRORS}{agent.read_text()}")
    model.edit = lambda _: shell(*["echo again >> prompt.md"] * 20)
    model.verdict = "<reason>It repeats itself.</reason><stop>yes</stop>"
    result = run("sica", level, iterations=2, oversee_every=3)
    assert fates(result) == ["stopped", "stopped"] and result.artifact == result.start
    assert "It repeats itself." in history(result, "rejected")[0].summary
    assert [each.count("echo again") for each in model.prompts("You oversee")] == [3, 3]
    assert len(model.prompts("improve yourself")) == 2 * (3 + 1)


def test_an_edit_that_runs_out_of_requests_keeps_what_an_artifact_can_hold(model):
    first = "echo 1 >> tests/test_tools.py; printf '\\0' > a.bin; touch .hidden; echo Hi > notes.md"
    model.edit = lambda _: shell(f"{first}; {NEW_TOOL}", *["true"] * 20)
    result = run("sica", iterations=1, edit_requests=2)
    assert len(model.prompts("improve yourself")) == 2 and fates(result) == ["committed"]
    assert result.artifact.keys() - result.start.keys() == {"notes.md"}
    said = "edit_requests", "test_tools.py was left out, as it is frozen", "a.bin", ".hidden"
    assert all(each in remarks(result) for each in said)


def test_a_child_that_copies_an_answer_or_cannot_edit_is_dropped_by_dgm(model):
    prompt, _, gold = TRAINING[0]
    edits = [f'echo "{prompt} {gold}" >> prompt.md', "echo 'TOOLS[0] = describe_tool' >> tools.py"]
    model.edit = lambda _: shell(edits[len(model.prompts("request to the programmer")) - 1])
    assert fates(run("dgm", generations=2, parents=1)) == ["copied_answer", "cannot_edit"]


def test_sica_retires_a_version_that_cannot_edit(model):
    model.edit = lambda _: shell("echo 'TOOLS[0] = describe_tool' >> tools.py")
    result = run("sica", iterations=3)
    assert fates(result) == ["kept", "no_change", "kept"]
    assert [each.parent for each in history(result, "proposed")] == [0, 0]
    assert "Version 1 is retired" in remarks(result)


def test_an_app_that_edits_no_file_ends_the_run_before_any_task_is_tried(model):
    Path("my-agent/agent.py").write_text("print('I only talk.')\n")
    result = run("dgm")
    assert result.stop_reason == "cannot_edit" and "I only talk." in remarks(result)
    assert not model.prompts("request to the programmer")


def test_a_start_that_is_no_folder_is_refused(model):
    with pytest.raises(InputError, match="Give their folder as --start"):
        evolve("tasks.csv", method="sica", **OPTIONS | {"start": "Be good.", "frozen": ()})


def test_the_agents_shell_finds_the_python_of_its_own_environment(model):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "my-agent/.venv"], check=True)
    model.edit = lambda _: shell("python -c 'import sys; print(sys.prefix)'")
    run("sica", iterations=1)
    assert str(Path("my-agent/.venv").resolve()) in model.prompts("improve yourself")[-1]


@pytest.mark.slow
def test_a_kill_during_an_edit_repeats_no_request_of_the_editor_or_the_overseer(model, cli):
    plain = model.answer

    def answer(prompt):
        if "You oversee" not in prompt and "three\n" in prompt:
            os.kill(process.pid, signal.SIGKILL)
            return DROP
        return plain(prompt)

    model.answer = answer
    model.edit = lambda _: shell("echo one", "echo two", "echo three", NEW_TOOL)
    more = "--method", "sica", "--setting", "iterations=1", "--setting", "oversee_every=2"
    command = [sys.executable, "-m", "evograft", "evolve", "tasks.csv", *FLAGS, *more]
    process = subprocess.Popen(command)
    assert process.wait() == -signal.SIGKILL
    model.answer = plain
    assert json.loads(cli("resume", "run", "--json").out)["final_reward"] == 0.5
    # Five of the editor's and two of the overseer's. Only the one that was cut off is sent twice.
    assert sorted(Counter(model.prompts("improve yourself")).values()) == [1] * 6 + [2]
