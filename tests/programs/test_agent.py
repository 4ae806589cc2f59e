"""An agent as the proposer: evograft's own, on a model that follows a script of tool calls."""

import json
import subprocess
import tarfile
from pathlib import Path

import pytest

from evograft import InputError, evolve, evolve_program
from evograft.core.chat import Reply, ReplyUsage, ToolCall
from evograft.core.errors import ProviderError, RunStopped
from evograft.models import Model
from tests import toy
from tests.levels import CONFINED

pytestmark = pytest.mark.thorough

EVALUATOR = """\
from pathlib import Path
def evaluate(path):
    values = [int(file.read_text().split("=")[1]) for file in Path(path).glob("*.py")]
    return {"score": sum(values), "private": {"hidden": 918273}, "feedback": "Raise the values."}
"""


class Worker(Model):
    """Makes the calls that `plan(prompt)` lists, one to a turn. `results` has what they gave."""

    def __init__(self, plan):
        super().__init__("worker")
        self.plan, self.prompts, self.results, self.sent, self.fails_at = plan, [], [], 0, None

    def send(self, request):
        prompt = str(request.messages[1]["content"])
        done = [str(each["content"]) for each in request.messages if each["role"] == "tool"]
        if self.sent == self.fails_at:
            raise ProviderError("The quota is used up.", "fatal")
        self.sent += 1
        self.prompts += [prompt] * (not done)
        self.results += done[-1:]
        if len(done) == len(calls := self.plan(prompt)):
            return Reply("Raised a value. It was too low.", usage=ReplyUsage(1, 1))
        name, arguments = calls[len(done)]
        call = ToolCall(f"call_{len(done)}", name, json.dumps(arguments))
        return Reply("", "tool_calls", ReplyUsage(1, 1), tool_calls=(call,))


def shell(command):
    return "shell", {"command": command}


def raise_value(name, old=0, new=1):
    return "edit", {"path": name, "old": f"= {old}", "new": f"= {new}"}


@pytest.fixture(autouse=True)
def repository():
    files = {"a.py": "A = 0\n", "b.py": "B = 0\n", ".gitignore": "*.log\nbuild/\n"}
    files |= {
        "tests/test_a.py": "assert frozen",
        "tests/gold.txt": "IGNORED",
        "build/big.txt": "IGNORED",
        "notes.log": "IGNORED",
    }
    for name, text in files.items():
        Path("repo", name).parent.mkdir(parents=True, exist_ok=True)
        Path("repo", name).write_text(text)
    Path("judge").mkdir()
    Path("judge/evaluator.py").write_text(EVALUATOR)


def go(model, **options):
    options = {"proposer": "agent", "iterations": 1, "frozen": ["tests"], "repeats": 1} | options
    return evolve_program("repo", "judge/evaluator.py", model=model, **options)


def test_the_gains_of_agents_that_work_at_once_are_merged_and_applied(cli):
    model = Worker(lambda prompt: [raise_value("b.py" if "number 2" in prompt else "a.py")])
    result = go(model, iterations=2, n_workers=2, asynchronous=False, run_dir="run")
    assert (result.baseline_reward, result.final_reward, result.verdict) == (0, 2, "improved")
    assert dict(result.rendered) == {"a.py": "A = 1\n", "b.py": "B = 1\n"}
    assert "+B = 1" in (diff := cli("diff", "run").out)
    assert "evograft.original" not in diff + cli("show", "run").out + cli("log", "run", "--all").out
    cli("report", "run")
    assert "evograft.original" not in Path("run/report.html").read_text()
    cli("apply", "run", "--to", "repo")
    assert Path("repo/a.py").read_text() + Path("repo/b.py").read_text() == "A = 1\nB = 1\n"
    cli("apply", "run", "--to", "new")
    assert (
        Path("new/a.py").read_text() + Path("new/tests/test_a.py").read_text()
        == "A = 1\nassert frozen"
    )
    assert (result.write_to("whole") / "tests/test_a.py").read_text() == "assert frozen"


@CONFINED
def test_it_reads_the_history_but_nothing_private_and_cannot_change_it(level):
    outside = Path("judge/evaluator.py").resolve()
    look = [
        shell("cat ../history/index.md ../history/attempts/*/*; grep -r IGNORED ."),
        shell(f"echo x > ../history/index.md; cat {outside} {Path('run').resolve()}/*"),
        shell(f"ln -s {outside} link"),
        ("read", {"path": "link"}),
        ("edit", {"path": "../history/index.md", "old": "", "new": "x"}),
        ("search", {"pattern": "froz[e]n"}),
    ]
    model = Worker(lambda prompt: look if "attempt 1" in prompt else [raise_value("a.py")])
    result = go(model, iterations=2, n_workers=1, sandbox=level, run_dir="run")
    history, denied, _, linked, written, found = model.results[-6:]
    assert all(text in history for text in ("+A = 1", "score = 1", "Raise the values.", "edit("))
    assert "918273" not in str(model.results + model.prompts)
    assert "IGNORED" not in history
    assert "def evaluate" not in denied + linked
    assert "Read-only" in denied or "denied" in denied
    assert "outside the working folder" in linked
    assert "outside the working folder" in written
    assert found == "./tests/test_a.py:1:assert frozen"
    assert result.outcomes() == {"committed": 1, "no_edit": 1}


def test_its_proposal_has_new_and_deleted_files_but_no_frozen_or_ignored_one(cli):
    command = "rm b.py; echo 'C = 5' > c.py; echo x | tee run.log .hidden tests/test_a.py"
    result = go(Worker(lambda _: [shell(f"{command}; printf '\\0\\1' > a.out")]), run_dir="run")
    assert (dict(result.rendered), result.final_reward) == ({"c.py": "C = 5\n"}, 5)
    cli("apply", "run", "--to", "repo")
    assert sorted(each.name for each in Path("repo").glob("*.py")) == ["a.py", "c.py"]


def test_a_resume_replays_its_turns_although_its_commands_print_other_things():
    model = Worker(lambda _: [shell("date +%N; echo 'B = 2' > b.py"), raise_value("a.py")])
    model.fails_at = 2
    with pytest.raises(RunStopped, match="quota"):
        go(model, run_dir="run")
    model.fails_at = None
    assert (go(model, run_dir="run").final_reward, model.sent) == (3, 3)


def test_edits_that_were_made_before_the_budget_ended_are_measured():
    model = Worker(lambda _: [raise_value("a.py"), *[shell("true")] * 30])
    result = go(model, max_calls=5, iterations=None)
    assert (result.final_reward, model.sent, len(model.prompts)) == (1, 5, 1)


def test_a_run_is_extended_from_its_own_start_after_the_result_was_applied(cli, server):
    asked = json.dumps({"name": "edit", "arguments": raise_value("a.py")[1]})
    call = f"<tool_call>{asked}</tool_call>"
    server.answer = lambda prompt: "Done." if "a.py" in prompt else call
    flags = "--model", "openai:m", "--proposer", "agent", "--run-dir", "run", "--json"
    estimate = json.loads(cli("program", "repo", "judge/evaluator.py", *flags, "--dry-run").out)
    assert (estimate["estimate"]["total"]["calls"], server.requests) == (12 * 15, [])
    cli("program", "repo", "judge/evaluator.py", *flags, "-i", 1)
    cli("apply", "run")
    result = json.loads(cli("resume", "run", "-i", 2, "--json").out)
    assert (result["baseline_reward"], result["final_reward"]) == (0, 1)
    assert "notes.log" not in tarfile.open("run/start.tar.gz").getnames()  # noqa: SIM115


def test_a_folder_too_large_for_one_request_gets_an_agent_and_a_small_journal():
    for number in range(2_100):
        Path(f"repo/tests/{number}.txt").write_text(f"{number} " * 200)
    subprocess.run(["git", "init", "-q", "repo"], check=True)
    subprocess.run(["git", "-C", "repo", "add", "."], check=True)
    subprocess.run(["git", "-C", "repo", "add", "-f", "notes.log"], check=True)
    model = Worker(lambda _: [shell("ls"), raise_value("a.py")])
    result = go(model, proposer=None, frozen=(), run_dir="run")
    assert result.final_reward == 1
    assert model.results[0].split() == ["a.py", "b.py", "notes.log", "tests"]  # as git has them
    assert Path("run/journal.sqlite").stat().st_size < 300_000


def test_on_tasks_it_reads_whole_failures_and_no_sealed_task():
    rules = "".join(f"Handle {name}.\\n" for name in toy.COLOURS)
    calls = [shell("cat ../history/*.md ../history/rollouts/* | grep -h '^Input'")]
    model = Worker(lambda _: [*calls, shell(f"printf '\\n{rules}' >> prompt.md")])
    sealed = [toy.Task(f"red sealed {n}", "yes") for n in range(20)]
    options = {"run": toy.run, "start": "Be safe.", "held_out": sealed, "max_calls": 200}
    result = evolve(toy.tasks(), "exact", reflector=model, proposer="agent", **options)
    assert (result.verdict, result.final_reward) == ("improved", 1)
    assert result.rendered.startswith("Be safe.")
    assert " item " in model.results[0]
    assert "sealed" not in str(model.results)


def test_with_a_benchmark_its_commands_import_the_copy():
    Path("repo/src/pkg").mkdir(parents=True)
    Path("repo/src/pkg/__init__.py").write_text("SIZE = 0\n")
    Path("repo/bench.py").write_text("import pkg\nprint('size:', pkg.SIZE)\n")
    model = Worker(lambda _: [raise_value("src/pkg/__init__.py"), shell("python bench.py")])
    options = {"test": "true", "bench": "python bench.py", "objectives": {"size": "max"}}
    result = evolve_program("repo", model=model, proposer="agent", iterations=1, **options)
    assert (model.results[-1], result.final_reward) == ("size: 1", 1)
    assert "Changes to these are not kept: bench.py, tests," in model.prompts[0]
    assert "Cargo.toml" not in model.prompts[0]


def test_a_function_cannot_be_an_agent():
    with pytest.raises(InputError, match="not a function"):
        go(lambda prompt: "no")
