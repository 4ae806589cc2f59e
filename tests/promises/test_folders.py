"""A run folder that one release wrote opens, whole, in every later one."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from evograft.ledger.journal import FORMAT
from tests import toy
from tests.promises.folders import HERE, KINDS, ORIGIN

ARCHIVES = sorted(HERE.glob("format-*/*.tar.xz"))
RESUMABLE = [each for each in ARCHIVES if each.name != "learner.tar.xz"]  # its model is not kept


def name_of(archive):
    return f"{archive.parent.name}/{archive.name.partition('.')[0]}"


def unpack(archive):
    """As if it had been run here. Returns what the commands said when it was new."""
    with tarfile.open(archive) as tar:
        tar.extractall(filter="data")
    move = str(ORIGIN), str(Path.cwd())
    with closing(sqlite3.connect("run/journal.sqlite")) as journal, journal:
        journal.execute("UPDATE facts SET value = replace(value, ?, ?)", move)
    return json.loads(Path("said.json").read_text().replace(*move))


def as_far_as(old, new):
    """`new` without the fields that have been added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [*map(as_far_as, old, new)]
    return new


def test_the_present_format_has_a_folder_of_each_kind():
    assert {f"format-{FORMAT}/{kind}" for kind in KINDS} <= {*map(name_of, ARCHIVES)}


@pytest.mark.parametrize("archive", ARCHIVES, ids=name_of)
def test_it_reads_as_it_did_and_is_reported_and_applied(archive, cli):
    said = unpack(archive)
    for verb, old in said.items():
        assert as_far_as(old, json.loads(cli(*verb.split(), "run", "--json").out)) == old
    assert said["log --all"]["history"]
    toy.git("run", "fsck", "--strict")
    cli("report", "run", "--output", "page.html")
    assert "</html>" in Path("page.html").read_text()
    cli("apply", "run", "--to", "result", "--force")
    assert Path("result").exists()


@pytest.mark.slow
@pytest.mark.parametrize("archive", RESUMABLE, ids=name_of)
def test_it_goes_on_from_where_it_was(archive, cli, server):
    said = unpack(archive)
    old, limits = said["log --all"]["history"], said["status"]["limits"]
    server.answer = KINDS[archive.name.partition(".")[0]][1]
    more = ("-i", 5) if limits["iterations"] else ("--max-calls", limits["max_calls"] + 40)
    result = json.loads(cli("resume", "run", *more, "--json").out)
    assert result["usage"]["calls"] >= said["status"]["usage"]["calls"] + len(server.requests)
    assert result["final_reward"] is not None
    new = json.loads(cli("log", "run", "--all", "--json").out)["history"]
    assert as_far_as(old, new[: len(old)]) == old
