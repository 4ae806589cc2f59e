"""Runs for the report's tests, and their pages as text."""

import html
import re
from pathlib import Path

import pytest

from evograft import FileTree, Score, Task
from evograft.report import write_report
from tests import toy

MARKUP = '</div></style><img src="missing.png"><script>document.title = "ran"</script>{{ 7 * 7 }}'
FILE_NAME = '<img src=x onerror="alert(1)">.md'


def words(run_dir, part=None):
    """What the page says, or the section or tile with this id."""
    page = write_report(run_dir).read_text().partition("<body>")[2]
    if part:
        page = re.search(rf'<(\w+)[^<>]* id="{part}">(.*?)</\1>', page, re.DOTALL)[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def stopped(calls, **changes):
    with pytest.raises(KeyboardInterrupt):
        toy.go(run_dir="stopped", on_event=toy.interrupt_after(calls), **changes)
    return Path("stopped")


def folder_with_markup():
    """Markup is in a file's name and text, and in the tasks, answers, outputs and feedback."""
    Path("notes").mkdir()
    Path("notes", FILE_NAME).write_text(f"start {MARKUP}\n")

    def run(folder, task):
        return f"{toy.run(Path(folder, FILE_NAME).read_text(), task)} output {MARKUP}"

    def propose(files, task, output, reward):
        return {FILE_NAME: f"{files[FILE_NAME]}{toy.rule(task)} edit {MARKUP}\n"}

    return toy.go(
        tasks=[Task(f"{each.prompt} task {MARKUP}", f"gold {MARKUP}") for each in toy.tasks()],
        reward=lambda task, output: Score(output.startswith("yes"), f"feedback {MARKUP}"),
        run=run,
        propose=propose,
        strategy=FileTree("notes"),
    )
