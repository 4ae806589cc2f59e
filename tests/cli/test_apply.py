"""`apply` writes what was measured, and changes nothing else of the user's."""

import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evograft import FileTree, KeyedRules, SingleSlot, Task
from evograft.dataloader import read_text
from evograft.dataloader.source import rewrite_bytes
from evograft.report import write_report
from tests import toy

ADDED = "One.\nTwo.\nThree.\n"


def finished(strategy, change, **more):
    """A run whose only edit is `change`, which solves every task."""
    needed = [word for word in ADDED.split() if word in str(change)]
    usual = {
        "tasks": toy.tasks(30),
        "run": lambda rendered, _: "yes" if all(w in rendered for w in needed) else "no",
        "propose": lambda *_: change,
        "max_calls": 60,
        "run_dir": "run",
    }
    return toy.go(strategy=strategy, **usual | more)


def appended_to(data, added=ADDED, **more):
    (file := Path("a.txt")).write_bytes(data)
    finished(SingleSlot(start := read_text(file)), start + added, **more)
    return file


@pytest.mark.parametrize(
    ("data", "added"),
    [
        ("Будь вежлив.\r\n".encode("cp1251"), b"One.\r\nTwo.\r\nThree.\r\n"),
        ("Café — thé.\n".encode() + b"It\x92s fine.\n", ADDED.encode()),
        ("返金してください。カードが届きません。".encode("cp932") + b"\xfa\x54\n", ADDED.encode()),
        (b"a\r\nb\nc\rd\r\ne\n", ADDED.encode()),
        ("\ufeffCafé.\n".encode("utf-16-be"), ADDED.encode("utf-16-be")),
    ],
)
def test_bytes_that_the_edit_does_not_touch_stay(cli, data, added):
    file = appended_to(data)
    cli("apply", "run", "--to", file)
    assert file.read_bytes() == data + added


def test_a_run_that_kept_no_edit_has_nothing_to_apply(cli):
    Path("a.txt").write_text("Be kind.")
    finished(SingleSlot("Be kind."), "Be rude.", run=lambda *_: "no")
    assert "kept no edit, so there is nothing to apply" in cli("apply", "run", "--to", "a.txt").out


def test_a_new_line_beside_a_stray_byte_is_utf8(cli):
    file = appended_to(data := "Café — thé.\n".encode() + b"It\x92s fine.\n", "Three. À → B\n")
    cli("apply", "run", "--to", file)
    assert file.read_bytes() == data + "Three. À → B\n".encode()
    assert "already holds" in cli("apply", "run", "--to", file).out


def test_a_new_line_takes_the_code_page_of_the_file(cli):
    file = appended_to(data := "Будь вежлив.\n".encode("cp1251"), "Three. Отвечай кратко.\n")
    cli("apply", "run", "--to", file)
    assert file.read_bytes() == data + "Three. Отвечай кратко.\n".encode("cp1251")


def test_a_character_that_the_encoding_lacks_is_refused_until_the_file_is_utf8(cli):
    file = appended_to(data := "Будь вежлив.\n".encode("cp1251"), "Three. 是.\n")
    assert "UTF-8" in cli("apply", "run", "--to", file, status=1).err
    assert file.read_bytes() == data
    file.write_bytes("Будь вежлив.\n".encode())
    cli("apply", "run", "--to", file)
    assert file.read_bytes() == "Будь вежлив.\nThree. 是.\n".encode()


@given(
    st.lists(st.sampled_from(["\n", "\r\n", "\r"]), min_size=1, max_size=8),
    st.sampled_from(["utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-32-le"]),
    st.integers(0, 7),
    st.integers(0, 3),
)
def test_a_rewrite_changes_only_the_edited_line(ends, encoding, place, count):
    mark = "\ufeff" * (encoding not in ("utf-8", "cp1252"))
    old = [f"line é{number}" for number in range(len(ends))]
    place %= len(ends)
    new = [*old[:place], *["new"] * count, *old[place + 1 :], ""]
    before = [line + end for line, end in zip(old, ends, strict=True)]
    after = [*before[:place], f"new{ends[place]}" * count, *before[place + 1 :]]
    written = rewrite_bytes((mark + "".join(before)).encode(encoding), "\n".join(new))
    assert written == (mark + "".join(after)).encode(encoding)


def test_links_the_mode_and_a_neighbour_stay(cli):
    file = appended_to(b"Be safe.\n")
    file.chmod(0o640)
    os.link(file, "hard.txt")
    Path("soft.txt").symlink_to(file)
    Path(".a.txt.evograft").write_text("Mine.")
    before, names = file.stat(), {*Path().iterdir()}
    cli("apply", "run", "--to", "soft.txt")
    assert Path("hard.txt").read_text() == f"Be safe.\n{ADDED}"
    assert Path("soft.txt").is_symlink()
    assert file.stat()[:6] == before[:6]  # the mode, inode, device, links, owner and group
    assert Path(".a.txt.evograft").read_text() == "Mine."
    assert {*Path().iterdir()} == names


def test_a_second_apply_keeps_the_users_edits_of_the_first(cli):
    file = appended_to(b"Be safe.\n")
    file.write_text("Mine.\nBe safe.\n")
    cli("apply", "run", "--to", file)
    file.write_text(edited := "Mine.\nBe safe.\nTwo.\n")
    assert "your own changes" in cli("apply", "run", "--to", file).out
    assert file.read_text() == edited

    shutil.copy(file, "moved.txt")  # of which the run has no record
    assert "nothing was written" in cli("apply", "run", "--to", "moved.txt", status=1).err
    assert Path("moved.txt").read_text() == edited

    for undone in ("Mine.\nBe safe.\n", "Be safe.\n"):
        file.write_text(undone)
        cli("apply", "run", "--to", file)
        assert file.read_text() == undone + ADDED


@pytest.fixture
def folder():
    (folder := Path("app")).mkdir()
    for name in ("a.txt", "b.txt", "z.txt"):
        (folder / name).write_text(f"{name}\n")
    changes = {"a.txt": "A.\n", "b.txt": None, "new.txt": "New.\n", "z.txt": "Z.\n"}

    def needed(task):
        return [*changes.items()][int(task.prompt.split()[-1]) % 4]

    def run(copy, task):
        name, text = needed(task)
        return "yes" if contents(copy).get(name) == text else "no"

    result = toy.go(
        strategy=FileTree(folder),
        run=run,
        propose=lambda _, task, *__: dict([needed(task)]),
        run_dir="run",
    )
    assert result.final_reward == 1
    return folder


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def test_a_second_apply_keeps_what_the_user_took_back_in_a_folder(cli, folder):
    cli("apply", "run", "--to", folder)
    (folder / "new.txt").unlink()
    for name in ("b.txt", "z.txt"):
        (folder / name).write_text(f"{name}\n")
    before = contents(folder)
    cli("apply", "run", "--to", folder)
    assert contents(folder) == before


def test_a_failed_write_leaves_every_file_as_it_was(cli, folder, monkeypatch):
    def fsync(descriptor):
        if (folder / "z.txt").read_text() == "Z.\n":
            raise OSError(28, "No space left on device")

    before = contents(folder)
    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space left" in cli("apply", "run", "--to", folder, status=1).err
    assert contents(folder) == before


def evolved(cli, *more):
    rows = "".join(f"{task.prompt},{task.gold}\n" for task in toy.tasks())
    Path("rows.csv").write_text(f"question,answer\n{rows}")
    usual = "--model", "openai:toy", "--max-calls", 200, "--no-examples", "--lockstep"
    return cli("evolve", *more, *usual)


@pytest.mark.thorough
def test_a_start_that_was_deleted_is_not_made_again(cli, server):
    Path("start.md").write_text("Be safe.\n")
    evolved(cli, "rows.csv", "--start", "start.md", "--run-dir", "run")
    Path("start.md").unlink()
    assert "--to" in cli("apply", "run", status=2).err
    assert not Path("start.md").exists()


@pytest.mark.parametrize("lost", [0, 1])
def test_a_result_that_is_not_above_the_start_needs_force(cli, lost):
    sealed = [Task(f"other {n}", "no") for n in range(12)] + [Task("red other", "no")] * lost
    result = toy.go(run_dir="run", held_out=sealed)
    assert result.verdict == "unclear"
    assert "apply" not in json.loads(cli("status", "run", "--json").out)["next"][0]
    Path("a.md").write_text(toy.START)
    assert "--force" in cli("apply", "run", "--to", "a.md", status=1).err
    assert Path("a.md").read_text() == toy.START
    cli("apply", "run", "--to", "a.md", "--force")
    assert Path("a.md").read_text() == result.rendered


def test_a_result_that_has_no_score_yet_needs_force(cli):
    with pytest.raises(KeyboardInterrupt):
        toy.go(run_dir="run", on_event=toy.interrupt_after(100))
    assert "--force" in cli("apply", "run", "--to", "a.md", status=1).err
    assert not Path("a.md").exists()


def test_the_text_that_run_received_is_the_text_that_is_written(cli):
    result = finished(KeyedRules({"tone": "Be kind."}), "count: Three.")
    cli("apply", "run", "--to", "rules.txt")
    assert Path("rules.txt").read_text() == result.rendered == "count: Three.\ntone: Be kind."


@pytest.mark.thorough
def test_a_tilde_is_the_home_folder(cli, server, monkeypatch):
    monkeypatch.setenv("HOME", str(home := Path("home").absolute()))
    result = toy.go(run_dir="~/runs/a")
    assert result.write_to("~/best.txt") == home / "best.txt"
    assert write_report("~/runs/a", "~/a.html") == home / "a.html"

    (home / "start").write_text("Be safe.\n")
    (home / "rows.csv").symlink_to(Path("rows.csv").absolute())
    evolved(cli, "~/rows.csv", "--start=~/start", "--run-dir=~/runs/b")
    cli("resume", "~/runs/b")
    cli("apply", "~/runs/b")
    cli("apply", "~/runs/b", "--to=~/copy.md")
    assert "Handle" in (home / "start").read_text() == (home / "copy.md").read_text()
    assert not Path("~").exists()
