"""What git ignores goes with each copy of a folder, and is neither shown nor edited."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from evograft import Artifact, FileTree, InputError, Rejected, Task

pytestmark = pytest.mark.thorough

LOG = "a customer's address"
EVOLVE = "evolve", "cases.csv", "--start", "desk", "--run-cmd", "sh app.sh", "--model", "openai:toy"
RUN = *EVOLVE, "--max-calls", 30, "--workers", 2, "--run-dir", "run"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def git(*arguments):
    subprocess.run(["git", *arguments], check=True, capture_output=True)


@pytest.fixture
def desk(server):
    rows = "".join(f"ticket {n * 7919},{'ab'[n % 2] * 3}\n" for n in range(20))
    write(
        {
            "cases.csv": f"question,answer\n{rows}",
            "desk/app.sh": "test -f logs/desk.log && echo aaa\n",
            "desk/logs/desk.log": LOG,
            "desk/.gitignore": "logs/\n",
        }
    )
    server.answer = lambda _: "<no_edit/>"


def test_an_ignored_log_is_in_the_copy_and_in_no_request(cli, server, desk):
    printed = cli(*RUN, "--json")
    assert "may be edited: app.sh.\n" in printed.err
    assert "2 other files, 1 of them because git ignores them." in printed.err
    assert 0 < json.loads(printed.out)["baseline_reward"] < 1
    assert json.loads(cli("resume", "run", "--max-calls", 60, "--json").out)["final_reward"] > 0
    shown = "".join(each.prompt for each in server.requests)
    assert "echo aaa" in shown and LOG not in shown
    assert "not measured separately" in shown


def test_a_run_that_began_with_an_ignored_file_keeps_it(cli, desk):
    Path("desk/.gitignore").write_text("")
    cli(*RUN)
    shutil.copytree("run", "twin")
    Path("desk/.gitignore").write_text("logs/\n")
    for again in (RUN, ("resume", "twin")):
        assert "may be edited: app.sh, logs/desk.log.\n" in cli(*again, "--max-calls", 40).err


@pytest.mark.parametrize(
    ("repositories", "rules"),
    [
        ([], {"a/b/app/.gitignore": "*.log"}),
        (["."], {".gitignore": "*.log"}),
        (["a/b/app"], {"a/b/app/.git/info/exclude": "logs/"}),
        (["."], {".gitignore": "app/", "a/b/app/.gitignore": "logs/"}),
        (["."], {".gitignore": "a/", "a/b/app/.gitignore": "logs/"}),
        (["."], {".gitignore": "*", "a/b/app/.gitignore": "logs/"}),
        ([".", "a/b/app/lib"], {"a/b/app/lib/.gitignore": "logs/"}),
    ],
)
def test_the_rules_are_gits_own_unless_they_ignore_the_whole_start(repositories, rules):
    write({"a/b/app/prompt.md": "Route.", "a/b/app/lib/logs/x.log": LOG})
    for each in repositories:
        git("init", each)
    write(rules)
    tree = FileTree("a/b/app")
    assert tree.initial() == {"prompt.md": "Route."}
    with tree.render(Artifact(tree.initial())).staged(Task("")) as copy:
        assert (copy / "lib/logs/x.log").read_text() == LOG
    with pytest.raises(Rejected, match="frozen"):
        tree.check(Artifact({**tree.initial(), "lib/logs/x.log": ""}))


def test_a_file_that_is_named_or_tracked_may_be_edited():
    write({"app/.gitignore": "*.md", "app/local.md": "Route.", "app/notes.md": LOG})
    with pytest.raises(InputError, match=r"--frozen '!local\.md'"):
        FileTree("app")
    with pytest.raises(InputError, match="matches no file"):
        FileTree("app", frozen="!locl.md")
    assert [*FileTree("app", frozen="!local.md").initial()] == ["local.md"]
    git("init", "app")
    git("-C", "app", "add", "-f", "local.md")
    assert [*FileTree("app").initial()] == ["local.md"]
