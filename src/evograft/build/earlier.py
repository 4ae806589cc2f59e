"""Reads the run that `--from` names, and works out the new run's start and its old edits."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from evograft.config import TaskRunConfig
from evograft.core.artifact import ADAPTER_KEY, INSTRUCTIONS_FILE, METHOD_KEY, Artifact
from evograft.core.errors import InputError, Rejected
from evograft.core.merge import (
    LineChange,
    apply_hunks,
    diff_as_one_edit,
    merge_artifacts,
    split_diff,
)
from evograft.core.paths import user_path
from evograft.core.steps import TIDY, Decision
from evograft.core.text import format_count
from evograft.core.tool_descriptions import DESCRIPTIONS_FILE
from evograft.engine.earlier_splits import read_splits
from evograft.engine.inheritance import Inheritance, read_inheritance, until_promoted
from evograft.engine.result import SavedRun, read_run, refuse_audit
from evograft.engine.resume import format_1_label, model_label, read_identity
from evograft.methods.registry import get_method
from evograft.search.edits.aggregator import fingerprint_changes
from evograft.search.edits.effects import LENGTH_PENALTY
from evograft.search.edits.inherited import EARLIER, InheritedEdit, InheritedEdits
from evograft.search.edits.posterior import EarlierEvidence
from evograft.storage.folder import open_journal, read_fact

# The share of an old edit's prior that is its earlier posterior. The rest is a new edit's prior.
SAME_MODEL_WEIGHT, OTHER_MODEL_WEIGHT = 0.7, 0.4
_JUDGED = ("no_gain", "reverted", "crashed", "failed_own_task")


@dataclass(frozen=True)
class _Commit:
    """One edit of the earlier result, as two versions that differ by it alone."""

    before: Artifact
    after: Artifact
    author: str = EARLIER
    evidence: EarlierEvidence | None = None
    is_own: bool = True  # the earlier run made it, and did not inherit it


def open_earlier(folder: Path, run_dir: Path | None) -> SavedRun:
    """Read the run that a new one in `run_dir` starts from, or say why it cannot."""
    run = read_run(folder)
    if run_dir and run_dir.resolve().is_relative_to(folder.resolve()):
        raise InputError(
            f"--from starts a new run, and leaves {folder} as it is. Name a folder outside it "
            "with --run-dir, or extend that run with `evograft resume`."
        )
    if run.is_eval:
        raise InputError(f"{folder} is an eval, which learns nothing. Give its prompt as --start.")
    refuse_audit(run)
    if run.state == "running":
        raise InputError(f"{folder} is still running. Wait for it, or use `evograft cancel`.")
    with open_journal(folder) as journal:
        if "held-out share" not in journal.fact("identity"):
            raise InputError(
                f"{folder} is a program's run, and --from takes a run on tasks. Write its result "
                f"with `evograft apply`, and give that to `evograft program` with --notes {folder}."
            )
    if run.best == run.start and read_fact(folder, "split", dict).get("unsealed") == []:
        raise InputError(
            f"{folder} only measured, and learned from no task, so it has nothing to hand on. "
            "Leave --from out, or name a run of `evograft evolve`."
        )
    if ADAPTER_KEY in run.best:
        raise InputError(
            f"The result of {folder} is trained weights, which have no edits to test. To train "
            f"them further, give --setting earlier={folder} in place of --from."
        )
    if METHOD_KEY in run.best:
        raise InputError(
            f"The result of {folder} is more than a prompt, so no run can start from it. Leave "
            "--from out: a run in the same project seals no row that it learned from."
        )
    return run


class SourceRun:
    """The run that a config starts from, if any. `config` has the start that this implies.

    A run that has begun has its own record of the earlier one, whose folder may be gone by now.
    """

    def __init__(self, config: TaskRunConfig) -> None:
        self.config = config
        self._run: SavedRun | None = None
        self._kept: Inheritance | None = None
        self._given = Artifact({})
        if has_begun := bool(read_identity(config.folder)):
            with open_journal(config.folder) as journal:
                self._kept = read_inheritance(journal)
        source = user_path(config.from_run) if config.from_run else None
        if source and not self._kept:
            self._read(open_earlier(source, config.folder))
        if source and has_begun and not config.resumed:
            ours = self._kept.splits[-1].created if self._kept else None
            if read_fact(source, "created", float) not in (0, ours):
                raise InputError(
                    f"{config.folder} holds a run that did not start from {source}, and --from "
                    "starts a new one. Name a new folder for it."
                )
        if self._run and not (config.model or config.agent or config.run or config.run_cmd):
            self._require_saved_command(self._run)
        if (self._run or self._kept) and config.start is None and config.strategy is None:
            self.config = replace(config, start=self._default_start())

    def _read(self, run: SavedRun) -> None:
        with open_journal(run.run_dir) as journal:
            self._run, self._inherited = run, read_inheritance(journal)
            self._splits = read_splits(journal, self._inherited.splits if self._inherited else ())
            self._posteriors = _read_posteriors(journal.fact("state"))
            self._models = (journal.fact("models") or {}).get("run", ())
            self._method = journal.fact("identity").get("method")
        self._given = self._inherited.given if self._inherited else run.start

    def _require_saved_command(self, run: SavedRun) -> None:
        """Refuse to fall back on the default model, unless that is what the earlier run did."""
        if not (self.config.command and run.command):
            raise InputError(
                f"Name the model, and the other options that {run.run_dir} had. They carry over "
                "from one command to another, but not to or from a Python call."
            )

    @property
    def given(self) -> Artifact:
        """The user's start in the earlier run. It is empty if there is no such run."""
        return self._kept.given if self._kept else self._given

    def _default_start(self) -> str:
        given = {key: text for key, text in self.given.items() if key != DESCRIPTIONS_FILE}
        is_folder = self._run and self._run.is_folder and [*given] != [INSTRUCTIONS_FILE]
        if len(given) != 1 or is_folder:
            raise InputError(
                f"{self.config.from_run} started from a folder or from several parts, which are "
                "not here. Name them with --start, or in Python with start= or strategy=."
            )
        return next(iter(given.values()))

    def inherit(self, given: Artifact, strategy: Any, model: Any) -> Inheritance | None:
        """Return what the run takes over, if the user's start is `given` and `model` answers."""
        if kept := self._kept:  # any other start is then refused, as in every resume
            return kept if given in (kept.given, kept.start) else replace(kept, start=given)
        if not (run := self._run):
            return None
        # Each strategy has its own key for a lone text. A folder's keys are its files' names.
        is_text = len(given) == len(self._given) == 1
        is_text &= not (run.is_folder and self.config.is_folder)
        names = dict(zip(self._given, given, strict=True)) if is_text else {}

        def renamed(artifact: Artifact) -> Artifact:
            return Artifact({names.get(key, key): text for key, text in artifact.items()})

        def find_fault(artifact: Artifact) -> str | None:
            try:
                if check := getattr(strategy, "check", None):
                    check(artifact)
            except Rejected as rejection:
                return str(rejection.detail)
            return None

        # A must-pass case is broken if the user's own file passes it, so that stays the baseline.
        is_unapplied = given in map(renamed, (self._given, run.start))
        start = renamed(run.best) if is_unapplied and not self.config.must_pass else given
        if start != given and (fault := find_fault(start)):
            raise InputError(
                f"The result of {run.run_dir} cannot be this run's start: {fault}. Write it out "
                "with `evograft apply`, and name that with --start."
            )
        is_known = hasattr(model, "worst_case") and bool(self._models)
        labels = (model_label(model), format_1_label(model)) if is_known else ()
        is_same = any(label in self._models for label in labels)
        weight = SAME_MODEL_WEIGHT if is_same else OTHER_MODEL_WEIGHT
        commits = [
            replace(each, before=renamed(each.before), after=renamed(each.after))
            for each in self._list_commits(run, weight)
        ]
        base, edits = _rebase(commits, start, lambda artifact: not find_fault(artifact))
        rejected = self._list_rejected(run, names) if is_same or not is_known else {}
        search = InheritedEdits(base, edits, rejected)
        source = str(run.run_dir.absolute())
        is_retested = get_method(self.config.method).name == "default" and not self.config.minimize
        return Inheritance(source, given, start, self._splits, search, is_retested)

    def _list_commits(self, run: SavedRun, weight: float) -> list[_Commit]:
        """List the edits of the earlier result: those that its history has, and then the rest.

        The rest is what another method wrote, or what a later edit has rewritten.
        """
        history = until_promoted(run.result.history) if run.result else _decisions(run)
        known: dict[int | None, _Commit] = {}
        root = self._inherited.search.base if self._inherited else run.start
        versions = self._inherited.search.versions() if self._inherited else ()
        for number, (old, before, after) in enumerate(versions, 1):
            if old.in_start:
                known[number] = _Commit(before, after, old.author, is_own=False)
        dev = run.start
        for each in history if self._method == "default" else ():
            if each.artifact is not None and each.kind in ("committed", "reverted"):
                known.pop(each.edit, None)
                if each.kind == "committed" and each.author != TIDY:
                    known[each.edit] = _Commit(dev, each.artifact, each.author)
                dev = each.artifact
        for edit, commit in known.items() if self._method == "default" else ():
            if posterior := self._posteriors.get(edit):
                known[edit] = replace(commit, evidence=EarlierEvidence(*posterior, weight))
        rest, found = _take_out([*known.values()], run.best, lambda _: True)
        hunks = split_diff(root, rest)
        parts = sorted({part for hunk in hunks for part in hunk.parts})
        steps = (apply_hunks(root, [h for h in hunks if min(h.parts) <= part]) for part in parts)
        return [*(_Commit(*pair) for pair in pairwise([root, *steps])), *found.values()]

    def _list_rejected(self, run: SavedRun, names: Mapping[str, str]) -> dict[str, str]:
        """Describe the edits that trials found useless or harmful, by their fingerprints."""
        rejected = dict(self._inherited.search.rejected) if self._inherited else {}
        history = _decisions(run) if self._method == "default" else []
        for each in {decision.edit: decision for decision in history}.values():
            if each.reason in _JUDGED and each.patch and (each.effect or 0) < LENGTH_PENALTY:
                fingerprint = fingerprint_changes([*_parse_patch(each.patch, names)])
                rejected[fingerprint] = f"{each.summary}: it did not help in an earlier run"
        return rejected


def describe_inheritance(inheritance: Inheritance | None) -> Iterator[str]:
    """Yield the plan's lines on the earlier run."""
    if not inheritance:
        return
    edits, start = inheritance.search.edits, "the start as it is now"
    if inheritance.start != inheritance.given:
        start = "the earlier result, since the start that was given does not hold it yet"
    yield f"From {inheritance.source}. The baseline is {start}."
    if inheritance.is_retested:
        lacking = sum(not each.in_start for each in edits)
        tested = f"Tested again: {format_count(len(edits), 'old edit')}"
        yield f"{tested}, of which the start lacks {lacking}." if lacking else f"{tested}."
        if rejected := len(inheritance.search.rejected):
            yield f"Not tried again: {format_count(rejected, 'edit')} that did not help."


def _decisions(run: SavedRun) -> list[Decision]:
    return [entry.decision for entry in run.history]


def _read_posteriors(state: str | None) -> dict[int | None, tuple[list[float], list[float]]]:
    """Return each edit's last saved posterior. Another method or release may have saved none."""
    with suppress(ValueError, LookupError, TypeError):
        saved = json.loads(state or "")
        while "search" in saved:  # each wrapper holds the state of the search inside it
            saved = json.loads(saved["search"])
        edits = saved["aggregator"]["board"]["effects"]
        return {int(n): (each["kinds"], each["broad"]) for n, each in edits["edits"].items()}
    return {}


def _parse_patch(patch: str, names: Mapping[str, str]) -> Iterator[LineChange]:
    for block in f"\n{patch}".split("\n@ ")[1:]:
        key, *lines = block.split("\n")
        removed, added = (tuple(x[1:] for x in lines if x[:1] == sign) for sign in "-+")
        yield LineChange(names.get(key, key), removed, added)


def _take_out(
    commits: Sequence[_Commit], artifact: Artifact, is_valid: Callable[[Artifact], bool]
) -> tuple[Artifact, dict[int, _Commit]]:
    """Undo the commits that `artifact` still holds, and return what is left.

    Those commits are returned by their places, each as a step on the way back to `artifact`.
    """
    found = {}
    for place, commit in reversed([*enumerate(commits)]):
        without = merge_artifacts(commit.after, artifact, commit.before)
        if without != artifact and is_valid(without):
            found[place], artifact = replace(commit, before=without, after=artifact), without
    return artifact, dict(reversed(found.items()))


def _rebase(
    commits: Sequence[_Commit], start: Artifact, is_valid: Callable[[Artifact], bool]
) -> tuple[Artifact, list[InheritedEdit]]:
    """Return the start without the old edits, and those edits.

    A line that the user wrote or changed is in no edit, so it cannot be dropped. If the start
    holds some of a run's edits, the user took the others out, and they stay out. If it holds none,
    that result was never applied, and its edits are proposed again.
    """
    base, found = _take_out(commits, start, is_valid)
    edits = [
        InheritedEdit(diff_as_one_edit(each.before, each.after), each.author, each.evidence)
        for each in found.values()
    ]
    if not any(each.is_own for each in found.values()):
        for commit in (each for each in commits if each.is_own or not found):
            after = merge_artifacts(commit.before, start, commit.after)
            if after != start and is_valid(after):
                hunks = diff_as_one_edit(start, after)
                edits.append(InheritedEdit(hunks, commit.author, commit.evidence, in_start=False))
                start = after
    return base, edits
