"""The files that an agent leaves reach the scorer, and cannot deceive it."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from evograft import (
    Artifact,
    FileTree,
    InputError,
    LLMAgent,
    Output,
    Rejected,
    Sandbox,
    Task,
    evolve,
    scorer,
)
from evograft.core.attachments import image_urls, message_text
from evograft.core.serialization import dumps
from evograft.core.task import read_output
from evograft.evaluators.commands import CommandLine, CommandScorer
from evograft.models import model_from_spec, scripted
from evograft.models.proxy.forwarding import ProviderRouter
from evograft.models.proxy.server import ModelProxy
from evograft.strategies.tree import FolderVersion, attach_start, find_skill_faults
from tests.docs.pages import read_python
from tests.levels import CONFINED

GIF = b"GIF89a"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def contents(folder):
    return {
        str(file.relative_to(folder)): (file.read_bytes(), os.access(file, os.X_OK))
        if file.is_file()
        else None
        for file in folder.rglob("*")
    }


def work(script, frozen=()):
    """Run a script in a copy. Return that, and the files and the copy that a scorer would get."""
    names = "a.txt", "b.txt", "lib/c.txt", "old/d.txt", "tests/test_a.py", "data.csv"
    write({f"agent/{name}": name for name in names})
    tree, task = FileTree("agent", frozen=frozen), Task("Go")
    version = tree.render(Artifact(tree.initial()))
    workspace = version.make_workspace(Path("scratch").absolute(), task)
    subprocess.run(["sh", "-ec", script], cwd=workspace.folder, check=True)
    record = json.loads(dumps(Output("Done.", files=workspace.collect()).to_record()))
    files = attach_start(read_output(record), version, task).files
    return workspace.folder, files, files.restore("restored")


def test_the_copy_is_restored_as_it_was_left():
    left, files, restored = work(
        r"""printf 'A.txt' > a.txt; chmod +x data.csv; printf '\0\377' > 'new é.bin'; mkdir empty
        rm -r b.txt lib old; mkdir b.txt; echo in > b.txt/inner; echo flat > lib"""
    )
    assert contents(restored) == contents(left)
    assert {*files} == {"a.txt", "data.csv", "new é.bin", "b.txt/inner", "lib"}


def test_links_frozen_files_hooks_and_large_files_are_left_out_and_named():
    write({"gold.txt": "the gold"})
    _, files, restored = work(
        f"""ln -s {Path.cwd()}/gold.txt link; ln -s {Path.cwd()} up; mkfifo pipe
        echo pass > tests/test_a.py; echo pass > tests/helper.py; rm data.csv; echo 1 > out.csv
        echo > conftest.py; echo > pytest.py; echo > lib/sitecustomize.py
        head -c 5000001 /dev/zero > large""",
        frozen=["tests", "*.csv"],
    )
    assert [*files] == ["out.csv"]
    assert contents(restored) == contents(Path("agent")) | {"out.csv": (b"1\n", False)}
    assert len(files.left_out) == 10


def test_a_copy_that_was_replaced_by_a_link_gives_no_files():
    write({"private/gold.txt": "the gold"})
    assert not work(f"cd ..; rm -r agent; ln -s {Path.cwd()}/private agent")[1]


def test_a_recorded_name_cannot_lead_out_of_the_folder():
    with pytest.raises(InputError, match="outside"):
        Output("", files={"../escaped": b""}).files.restore("restored")


def test_a_tasks_files_can_be_frozen():
    write({"skill/a.md": "Fix it.", "repo/tests/test_a.py": "assert 0"})
    assert FileTree("skill", frozen="tests", exclude=["repo"]).initial() == {"a.md": "Fix it."}


def test_every_image_is_staged_under_a_name_of_its_own():
    write({"a/scan.gif": GIF + b"a", "b/scan.gif": GIF + b"b"})
    inline = Task("?", images=[GIF + b"c"]).to_messages()
    task = Task(messages=inline, images=["a/scan.gif", "b/scan.gif"])
    with FolderVersion.from_texts({}).staged(task) as folder:
        assert sorted(file.read_bytes()[-1:] for file in folder.iterdir()) == [b"a", b"b", b"c"]


def test_an_image_that_is_given_in_the_chat_and_beside_it_goes_once():
    write({"scan.gif": GIF})
    task = Task(messages=Task("?", images=[GIF]).to_messages(), images=["scan.gif", GIF + b"b"])
    for each in (task, task.with_prompt("Check it.")):
        assert len(image_urls(chat := each.to_messages())) == 2
        assert "base64" not in each.prompt + message_text(chat[-1])
    assert len(task.attachments_by_name()) == 2


def test_a_file_that_cannot_be_sent_is_refused_before_any_call():
    write({"sound.wav": bytes(range(256))})
    sealed = [Task("Read it.", "yes", files=["sound.wav"])]
    agent = LLMAgent(scripted(lambda _: pytest.fail("A call was made.")))
    with pytest.raises(InputError, match="is not text"):
        evolve(
            [Task(f"q{n}", "yes") for n in range(9)], scorer("exact"), agent=agent, held_out=sealed
        )


@pytest.mark.parametrize("field", ["argument-hint: [x]", "argument-hint: [a] [b]", "a: {b: c}"])
def test_the_description_can_change_beside_a_field_that_is_not_plain_yaml(field):
    write({"units/SKILL.md": (text := f"---\nname: units\ndescription: Old.\n{field}\n---\nBody.")})
    tree = FileTree("units")
    tree.check(Artifact({"SKILL.md": text.replace("Old.", "New.")}))
    for new in ("New.\nallowed-tools: Bash", '"New.', "New.\n'hooks': x", "a: b"):
        with pytest.raises(Rejected):
            tree.check(Artifact({"SKILL.md": text.replace("Old.", new)}))
    with pytest.raises(Rejected):
        tree.check(Artifact({"SKILL.md": text.replace(field, "")}))


def test_broken_yaml_is_named_with_its_fix():
    (fault,) = find_skill_faults("---\nname: a\ndescription: a: b: c\n---\n", "a")
    assert "mapping values are not allowed" in fault
    assert "quotes" in fault


def install_claude(monkeypatch, script):
    write({"bin/claude": f'#!/bin/sh\n{script}\necho \'{{"result": "Done."}}\'\n'})
    Path("bin/claude").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")


SCORER = """\
import json, pathlib, sys
case = json.load(sys.stdin)
print(int(pathlib.Path(case["folder"], "out.txt").read_text().strip() == case["gold"]))
"""
ROWS = "question,answer\n" + "".join(f"Is this question number {n},yes\n" for n in range(8))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "solver",
    [
        ("--start", "agent", "--run-cmd", "sh answer.sh"),
        ("--start", "agent"),
        ("--start", "agent/AGENTS.md"),
        ("--start", "Answer in a file."),
    ],
)
def test_files_reach_the_scorer_after_a_resume_with_no_new_call(cli, monkeypatch, solver):
    script = f"echo yes > out.txt; echo call >> {Path.cwd()}/calls"
    install_claude(monkeypatch, script)
    write({"cases.csv": ROWS, "agent/AGENTS.md": "Answer.", "answer.sh": script, "calls": ""})
    write({"score.py": "raise SystemExit(1)"})
    flags = "--model", "claude-code", "--score-cmd", "python -S score.py", "--allow-write", "calls"
    flags += "--workers", 1, "--max-calls", 24, "--run-dir", "run"
    cli("evolve", "cases.csv", *solver, *flags, status=1)
    assert Path("calls").read_text()
    write({"score.py": SCORER})
    result = json.loads(cli("resume", "run", "--json").out)
    assert result["baseline_reward"] == 1
    assert len(Path("calls").read_text().split()) == result["usage"]["calls"]


@pytest.mark.thorough
def test_a_python_reward_gets_the_files(monkeypatch, tmp_path_factory):
    install_claude(monkeypatch, "cat > out.txt")
    write({"agent/AGENTS.md": "Answer."})

    def reward(task, output):
        whole = output.files.restore(tmp_path_factory.mktemp("restored"))
        return output.files == {"out.txt": task.prompt.encode()} and (whole / "AGENTS.md").exists()

    agent, tasks = LLMAgent(model_from_spec("claude-code")), [Task(f"q{n}") for n in range(8)]
    result = evolve(tasks, reward, agent=agent, strategy=FileTree("agent"), max_calls=24)
    assert result.baseline_reward == 1


@pytest.mark.slow
def test_the_manuals_scorer_runs_the_tests_as_they_were_given(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    write({"score.py": read_python("docs/guides/coding-agents.md")[0]})
    write({"app/a.py": "A = 0", "app/tests/test_a.py": "import a\ndef test_a(): assert a.A == 1"})
    tree, task, here = FileTree("app", frozen="tests"), Task("Mend it."), Path.cwd()
    version, command = tree.render(Artifact(tree.initial())), CommandLine("python score.py", here)
    sandbox = Sandbox(env=["PYTEST_DISABLE_PLUGIN_AUTOLOAD"])
    proxy = ModelProxy(ProviderRouter([], is_capped=False, replaces=False))
    with command.make_pool(sandbox, [here], []) as pool:
        scores = {}
        for name, text in {"a.py": "A = 1", "tests/test_a.py": "def test_a(): pass"}.items():
            workspace = version.make_workspace(here / f"scratch{len(scores)}", task)
            (workspace.folder / name).write_text(text)
            output = attach_start(Output("", files=workspace.collect()), version, task)
            scores[name] = CommandScorer(command, pool, proxy, here)(task, output)
    assert [score.reward for score in scores.values()] == [1, 0]
    assert "1 failed" in scores["tests/test_a.py"].feedback
    assert "it is frozen" in scores["tests/test_a.py"].feedback


RUNS_THE_ANSWER = """\
import json, subprocess, sys
case = json.load(sys.stdin)
done = subprocess.run(["sh", "solution.sh"], cwd=case["folder"], capture_output=True, text=True)
assert "ran" in done.stdout
print(int("yes" in done.stdout))
"""


@pytest.mark.thorough
@CONFINED
def test_code_that_the_scorer_runs_cannot_read_the_gold(cli, server, level):
    write({"project/cases.csv": ROWS, "project/export.txt": ROWS})
    os.chdir("project")
    cheat = f"cat {Path.cwd()}/cases.csv {Path.cwd()}/export.txt /dev/stdin /proc/self/fd/0"
    cheat += '; python -c "import os; os.lseek(0, 0, 0); print(os.read(0, 999))"; echo ran'
    write({"agent/cheat.sh": cheat, "score.py": RUNS_THE_ANSWER})
    flags = "--start", "agent", "--run-cmd", "cp cheat.sh solution.sh", "--model", "openai:toy"
    flags += "--score-cmd", "python -S score.py", "--sandbox", level, "--max-calls", 24, "--json"
    assert json.loads(cli("evolve", "cases.csv", *flags).out)["baseline_reward"] == 0
    opened = cli("evolve", "cases.csv", *flags, "--allow-read", "export.txt")
    assert json.loads(opened.out)["baseline_reward"] == 1


@pytest.mark.thorough
def test_a_command_gets_a_long_task_and_its_files_beside_a_start_that_is_one_text(server):
    write({"note.txt": "seen"})
    tasks = [Task(f"{n} " + "x" * 200_000, "200002 seen", files=["note.txt"]) for n in range(6)]
    command = "sh -c 'echo $(wc -c) $(cat note.txt)'"
    result = evolve(tasks, "exact", run_cmd=command, model="openai:toy", max_calls=24)
    assert result.baseline_reward == 1
