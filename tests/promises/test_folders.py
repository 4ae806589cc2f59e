"""A run folder that one release wrote opens, whole, in every later one."""

import json
import math
import re
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from evograft.demos import tiny_sums
from evograft.storage.journal import FORMAT
from tests import toy
from tests.promises.folders import HERE, KINDS, ORIGIN
from tests.promises.killing import KILLED, Snapshot

ARCHIVES = sorted(HERE.glob("format-*/*.tar.xz"))
MIDWAY = [each for each in ARCHIVES if each.name.startswith("killed-")]
# The learner's model is not kept.
AT_REST = [each for each in ARCHIVES if each not in MIDWAY and each.name != "learner.tar.xz"]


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
    assert {f"format-{FORMAT}/{kind}" for kind in KINDS | KILLED} <= {*map(name_of, ARCHIVES)}


@pytest.mark.parametrize("archive", ARCHIVES, ids=name_of)
def test_it_reads_as_it_did_and_is_reported_and_applied(archive, cli):
    said, before = unpack(archive), Snapshot()
    if name_of(archive) == "format-1/recipe":  # it did not measure above its start
        assert said["status"]["final_reward"] <= said["status"]["baseline_reward"]
        said["status"]["next"] = ["evograft report run"]
    for verb, old in said.items():
        assert as_far_as(old, json.loads(cli(*verb.split(), "run", "--json").out)) == old
    assert said["log --all"]["history"]
    toy.git("run", "fsck", "--strict")
    cli("report", "run", "--output", "page.html")
    assert "</html>" in Path("page.html").read_text()
    cli("apply", "run", "--to", "result", "--force")
    assert Path("result").exists()
    assert vars(Snapshot()) == vars(before)


@pytest.mark.slow
@pytest.mark.parametrize("archive", AT_REST, ids=name_of)
def test_it_goes_on_from_where_it_was(archive, cli, server):
    said, before = unpack(archive), Snapshot()
    limits = said["status"]["limits"]
    server.answer = KINDS[name := archive.name.partition(".")[0]][1]
    more = ("-i", 5) if limits["iterations"] else ("--max-calls", limits["max_calls"] + 100)
    after = resumed(cli, server, before, *more)
    if name not in ("prompt", "folder", "agent"):  # these had solved every task
        assert server.requests
        assert name == "recipe" or len(after.history) > len(before.history)  # it knew every fact


@pytest.mark.slow
@pytest.mark.parametrize("archive", MIDWAY, ids=name_of)
def test_a_killed_run_goes_on_and_loses_nothing_that_it_paid_for(archive, cli, server):
    check_killed(archive, cli, server)


def check_killed(archive, cli, server):
    unpack(archive)
    before, kind = Snapshot(), KILLED[name := archive.name.partition(".")[0]]
    assert before.turns and before.open and before.committed
    assert before.paid or not kind.has_paid_reply
    server.answer = kind.answer
    if "local:" in kind.line:
        shutil.copytree(tiny_sums.folder(), "model")
    after = resumed(cli, server, before)
    assert server.requests
    assert name == "killed-sealed" or len(after.history) > len(before.history)
    assert after.facts["result"]["final_reward"] > after.facts["result"]["baseline_reward"]
    assert not before.paid & {step for _, step, *_ in after.calls[len(before.calls) :]}
    assert all('"rejection":null' in after.steps[number]["outcome"] for number in before.paid)
    if name not in ("killed-promoting", "killed-sealed", "killed-sia"):
        assert before.undecided
        for proposal in before.undecided:
            assert is_taken_up(proposal, before, after)
    return before, after


def is_taken_up(proposal, before, after):
    """It is ruled on under its number, or its lines are run again."""
    if any(each["edit"] == proposal["edit"] for each in after.history[len(before.history) :]):
        return True
    added = [line[1:] for line in proposal["patch"].splitlines() if re.match(r"\+[^+]", line)]
    later = (step["artifact"] for number, step in after.steps.items() if number not in before.steps)
    return added and any(all(line in "".join(each.values()) for line in added) for each in later)


def resumed(cli, server, before, *flags):
    """Resumes `run`, and checks what every resume owes."""
    result = json.loads(cli("resume", "run", *flags, "--json").out)
    after = Snapshot()
    assert after.format == FORMAT and not after.open
    assert after.facts["split"] == before.facts["split"]
    assert after.history[: len(before.history)] == before.history
    assert [call[3] for call in after.calls[: len(before.calls)]] == [c[3] for c in before.calls]
    calls = sum(call[3] for call in before.calls) + len(server.requests)
    assert calls <= result["usage"]["calls"] <= (after.facts["limits"]["max_calls"] or math.inf)
    assert result["final_reward"] is not None
    new = after.history[len(before.history) :]
    known = {each["edit"] for each in before.history if each["kind"] != "proposed"}
    assert all(e["edit"] not in known for e in new if e["kind"] == "proposed")
    assert_keeps_what_was_committed(before, after)
    sealed = [
        (json.dumps(step["artifact"]), *step["tasks"])
        for step in after.steps.values()
        if step["operator"] == "sealed" and step["tasks"] and '"lost"' not in step["outcome"]
    ]
    assert len(sealed) == len({*sealed})
    return after


def assert_keeps_what_was_committed(before, after):
    """It is the result, or what the next change was made to, or a higher score displaced it."""
    if not (moves := [e for e in before.history if e["kind"] in ("committed", "reverted")]):
        return
    last, new = moves[-1], after.history[len(before.history) :]
    if not (change := next((e for e in new if e["kind"] in ("committed", "reverted")), None)):
        verdict = [e for e in after.history if e["kind"] in ("promoted", "declined")][-1]
        assert verdict["kind"] == "declined" or verdict["artifact"] == last["artifact"]
    elif last["score"] is not None and change["score"] is not None:
        assert change["score"] > last["score"]
    else:
        dropped = lines(last["artifact"]) - lines(change["artifact"])
        assert all(line in change["patch"] for line in dropped)


def lines(artifact):
    return {line for text in artifact.values() for line in text.splitlines()}
