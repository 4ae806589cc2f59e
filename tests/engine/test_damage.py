"""Run folders that are damaged, copied in part, read-only or on a full disk."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from evograft import InputError, LLMAgent, Price, RunStopped, scripted
from evograft.engine.result import read_run
from evograft.storage.journal import Journal
from tests import toy
from tests.engine import killing

LOG = Path("copy/journal.sqlite-wal")


def go(model, **changes):
    usual = {"agent": LLMAgent(model), "run": None, "propose": None, "max_calls": 100}
    return toy.go(**usual | changes)


def priced():
    return scripted(toy.answer, price=Price(1000, 1000))


@pytest.fixture
def spent():
    """Leaves in `copy` what a kill after about 50 calls would. Returns the usage until then."""
    usages = []

    def on_event(event):
        if event.usage.calls >= 50:
            subprocess.run(["cp", "-R", "run", "copy"], check=True)
            Path("copy/journal.sqlite-shm").unlink()
            usages.append(event.usage)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        go(priced(), run_dir="run", on_event=on_event, n_workers=1)
    return usages[0]


def flip_a_byte():
    data = bytearray(LOG.read_bytes())
    data[32 + 4_120 * 5 + 1_000] ^= 0xFF
    LOG.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_byte, LOG.unlink, lambda: os.truncate(LOG, 32 + 4_120)])
def test_lost_records_are_noticed_and_their_spend_still_counts(spent, damage, cli):
    damage()
    status = json.loads(cli("status", "copy", "--json").out)
    assert "lost its last records" in status["fault"]
    assert (status["usage"]["calls"], status["usage"]["tokens"]) == (spent.calls, spent.tokens)
    model, events = priced(), []
    result = go(model, run_dir="copy", on_event=events.append)
    assert result.usage.calls == spent.calls + len(model.requests) <= 100
    assert result.usage.cost == pytest.approx(result.usage.tokens / 1000)
    assert result.usage.tokens > spent.tokens
    assert "lost its last records" in events[0].message
    assert sum("lost its last records" in note for note in result.notes) == 1


@pytest.mark.parametrize("damage", [flip_a_byte, LOG.unlink])
def test_a_loss_whose_spend_cannot_be_known_is_said(spent, damage):
    damage()
    Path("copy/spend").unlink()
    assert "spent is unknown" in " ".join(go(priced(), run_dir="copy").notes)


def test_a_whole_copy_or_the_journal_of_a_stopped_run_has_lost_nothing(spent):
    Path("alone").mkdir()
    shutil.copy("run/journal.sqlite", "alone")
    for folder in ("copy", "alone"):
        assert read_run(Path(folder)).fault is None
        assert "records" not in " ".join(go(priced(), run_dir=folder).notes)


def test_a_new_run_does_not_inherit_the_spend_of_a_deleted_journal(spent):
    Path("run/journal.sqlite").unlink()
    model = priced()
    assert go(model, run_dir="run").usage.calls == len(model.requests)


READERS = """
import os, sys
from evograft.cli.app import app
from evograft.report import write_report
write_report(sys.argv[1], os.path.join(sys.argv[2], "first.html"))  # imports all that is needed
if not os.getuid():  # root may write anywhere
    os.setuid(65534)
for folder in ("run", "copy"):
    for verb in ("status --json", "log", "diff", "show", "report"):
        app([*verb.split(), folder], standalone_mode=False)
"""


@pytest.mark.thorough
def test_a_read_only_folder_is_read_with_and_without_a_log(spent):
    final = go(priced(), run_dir="run")
    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(0o777)
        for name in ("run", "copy"):
            shutil.copytree(name, Path(home, name))
            subprocess.run(["chmod", "-R", "a-w,a+rX", Path(home, name)], check=True)
        command = [sys.executable, "-c", READERS, Path("run").resolve(), Path.cwd()]
        done = subprocess.run(command, cwd=home, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert f'"calls":{final.usage.calls},' in done.stdout
        assert f'"calls":{spent.calls},' in done.stdout
        assert "</html>" in Path(home, "copy-report.html").read_text()


@pytest.mark.parametrize("value", ["'{\"cut'", "'[1]'", "CAST(x'ff22' AS TEXT)"])
@pytest.mark.parametrize(
    ("change", "readers"),
    [
        ("decisions SET decision = {} WHERE id = 1", ["status", "log", "report"]),
        ("facts SET value = {} WHERE name = 'identity'", ["status", "show"]),
        ("facts SET value = {} WHERE name = 'state'", []),
        ("steps SET step = {} WHERE outcome IS NULL", []),
    ],
)
@pytest.mark.thorough
def test_a_corrupt_row_gives_a_clear_error(change, readers, value, cli):
    with pytest.raises(KeyboardInterrupt):
        go(priced(), run_dir="run", on_event=toy.interrupt_after(25))
    with closing(sqlite3.connect("run/journal.sqlite")) as journal, journal:
        assert journal.execute(f"UPDATE {change.format(value)}").rowcount
    for verb in readers:
        assert "journal.sqlite is damaged" in cli(verb, "run", status=2).err
    with pytest.raises(InputError, match=r"journal\.sqlite is damaged"):
        go(priced(), run_dir="run")


def test_a_full_disk_is_named_by_the_run_and_by_its_status(monkeypatch, cli):
    run = Journal.execute

    def filling(journal, sql, *values):
        if len(model.requests) >= 20:  # every write now needs a page that SQLite cannot have
            run(journal, "PRAGMA max_page_count = 1")
            run(journal, "INSERT INTO facts VALUES ('filler', zeroblob(1000000))")
        return run(journal, sql, *values)

    model = priced()
    with monkeypatch.context() as patch, pytest.raises(RunStopped, match="is full"):
        patch.setattr(Journal, "execute", filling)
        go(model, run_dir="run")
    assert "is full" in cli("status", "run").out
    assert go(model, run_dir="run").sealed_tasks
    assert read_run(Path("run")).fault is None


@pytest.mark.thorough
def test_a_write_that_the_system_refuses_is_the_cause_in_the_status(tmp_path, cli):
    killing.start(tmp_path, lockstep=False, file_limit=400_000).communicate()
    assert "Check that its disk has room" in cli("status", "run").out
