"""`evograft apply --branch`: writes a run's gains as commits, apart from the working tree."""

from __future__ import annotations

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from evograft.core.encoding import decode_text
from evograft.core.errors import EvograftError, InputError
from evograft.core.steps import IDEA, Decision
from evograft.core.text import one_line, truncate
from evograft.dataloader.source import choose_file_mode, rewrite_bytes, short_digest
from evograft.engine.result import SavedRun, escape_controls, summary_rows
from evograft.storage.folder import open_journal, require_git

SEARCHED_COMMITS = 200  # for the one that the run started from
EVIDENCE_CHARS = 2_000
_FINAL_ROWS = "Verdict", "Score", "Gain", "Change", "Speed", "Saving", "Must pass"


class GainCommit(NamedTuple):
    """A commit's message, and the run's version after it."""

    message: str
    texts: Mapping[str, str]

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]


def list_gains(run: SavedRun) -> list[GainCommit]:
    """Return the accepted versions that lead to the result, each with its evidence."""
    decisions = run.result.history if run.result else [entry.decision for entry in run.history]
    proposals = {each.edit: each for each in decisions if each.kind == "proposed"}
    chain: list[Decision] = []
    kept: list[Decision] | None = None  # the chain when it last ended in the result
    for each in decisions:
        if each.kind in ("committed", "reverted") and each.artifact is not None:
            versions = [run.start, *(earlier.artifact for earlier in chain)]
            # A return to an earlier version undoes what came after it.
            is_return = each.artifact in versions
            chain = chain[: versions.index(each.artifact)] if is_return else [*chain, each]
            if each.artifact == run.best:
                kept = chain
    chain = chain if kept is None else kept
    # In a population, the result need not descend from each leader.
    if chain and chain[-1].parent is not None:
        lineage = _list_ancestors(chain[-1], proposals)
        chain = [each for each in chain if each.edit in lineage]
    gains, done = [], {None, 0}
    for each in chain:
        earlier = [n for n in _list_ancestors(each, proposals) if n not in done][:0:-1]
        done.update([*earlier, each.edit])
        included = "\n".join(f"Includes #{n}: {one_line(proposals[n].summary)}" for n in earlier)
        evidence = f"Evidence from the search:\n{truncate(each.evidence, EVIDENCE_CHARS)}"
        subject = one_line(each.summary, 72) or "Improve the start"
        whole = _read_whole_summary(run, each)
        parts = subject, whole * (subject != whole), included, evidence
        gains.append(GainCommit("\n\n".join(filter(None, parts)), each.artifact or {}))
    if not gains or gains[-1].texts != run.best:
        gains.append(GainCommit("Apply the result of the run", run.best))
    rows = summary_rows(run.result) if run.result else [("Verdict", "not measured")]
    final = "\n".join(f"{title}: {text}" for title, text in rows if title in _FINAL_ROWS)
    closing = f"\n\nThe final evaluation, of the branch up to here:\n{final}"
    gains[-1] = gains[-1]._replace(message=gains[-1].message + closing)
    trailer = f"\n\nEvograft-Run: {run.run_dir.resolve().name}\n"
    return [each._replace(message=escape_controls(each.message) + trailer) for each in gains]


def _read_whole_summary(run: SavedRun, decision: Decision) -> str:
    """Return a proposal's summary, from its writer's own words if the history has cut it."""
    if not decision.summary.endswith("..."):
        return decision.summary
    with open_journal(run.run_dir) as journal:
        said = journal.query(
            f"""SELECT json_extract(outcome, '$.notes.{IDEA}') AS idea FROM steps
            WHERE json_extract(outcome, '$.diff.reason') = ? AND idea != ''""",
            decision.summary,
        )
    ideas = {idea for (idea,) in said}  # several, if replies differ only past the cut
    lines = ideas.pop().split("\n") if len(ideas) == 1 else [decision.summary]
    names = {*(decision.artifact or ())}  # a file's name stands above its code
    return "\n".join(line for line in lines if line.strip("#*`: \r") not in names).strip()


def _list_ancestors(
    decision: Decision, proposals: Mapping[int | None, Decision]
) -> list[int | None]:
    """Return the numbers of a proposal and of those that it was made from, the latest first."""
    numbers = [decision.edit]
    while (parent := decision.parent) in proposals and parent not in (None, *numbers):
        numbers.append(parent)
        decision = proposals[parent]
    return numbers


class UserRepository:
    """The git repository that holds `target`. Only objects and one new branch are written."""

    def __init__(self, target: Path) -> None:
        self._target = target = target.resolve()
        self.root = target if target.is_dir() else target.parent
        # Inside a hook, these would point to another repository or to the user's index.
        located = "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"
        self._environment = {k: v for k, v in os.environ.items() if k not in located}
        self._environment["GIT_LITERAL_PATHSPECS"] = "1"
        if not target.exists() or not (top := self._ask("rev-parse", "--show-toplevel")):
            raise InputError(
                f"{target} is not in a git repository. Name its place in one with --to, or leave "
                "out --branch to change the files."
            )
        self.root = Path(top).resolve()
        if not (head := self._ask("rev-parse", "--verify", "--quiet", "HEAD^{commit}")):
            raise InputError(f"{self.root} has no commit yet. Commit the start first.")
        self.head, self._tree = head, self._read_tree(head)

    def _git(self, *arguments: str, stdin: bytes = b"", **variables: str) -> bytes:
        settings = "-c", "core.fsmonitor=false", "-c", "core.splitIndex=false"
        done = subprocess.run(
            [require_git(), *settings, *arguments],
            cwd=self.root, input=stdin, env=self._environment | variables, capture_output=True,
        )  # fmt: skip
        if done.returncode:
            said = one_line(done.stderr.decode(errors="replace"), 500)
            raise EvograftError(f"git {arguments[0]} failed, so no branch was made: {said}")
        return done.stdout

    def _write(self, *arguments: str, **more: Any) -> str:
        """Run a command that writes an object, and return the object's id."""
        return self._git(*arguments, **more).decode().strip()

    def _ask(self, *arguments: str) -> str | None:
        require_git()
        with suppress(EvograftError):
            return os.fsdecode(self._git(*arguments)).removesuffix("\n")
        return None

    def _read_tree(self, commit: str, *paths: str) -> dict[str, tuple[str, str]]:
        """Return the mode and the object of each file."""
        listing = os.fsdecode(self._git("ls-tree", "-r", "-z", commit, "--", *paths))
        entries = (entry.split("\t", 1) for entry in listing.split("\0")[:-1])
        return {path: (about.split()[0], about.split()[2]) for about, path in entries}

    def _path(self, key: str) -> str:
        file = self._target / key if self._target.is_dir() else self._target
        return file.relative_to(self.root).as_posix()

    def _holds(self, tree: Mapping[str, tuple[str, str]], path: str, text: str | None) -> bool:
        if path not in tree or text is None:
            return path not in tree and text is None
        with suppress(InputError):  # it is not text
            return decode_text(self._git("cat-file", "blob", tree[path][1])) == text
        return False

    def require_new_branch(self, name: str) -> None:
        if name != self._ask("check-ref-format", "--branch", name):
            raise InputError(f"{name!r} cannot be the name of a git branch. Give another.")
        if self._ask("show-ref", "--verify", f"refs/heads/{name}"):
            raise InputError(f"The branch {name} exists, and is left as it is. Give a new name.")

    def require_start(self, start: Mapping[str, str | None]) -> None:
        """Refuse a HEAD in which an edited file is not as the run found it. None is no file."""
        texts = {self._path(key): text for key, text in start.items()}
        stale = [path for path, text in texts.items() if not self._holds(self._tree, path, text)]
        if not stale:
            return
        names = one_line(", ".join(stale), 300)
        changes = self._git("rev-list", f"-{SEARCHED_COMMITS}", self.head, "--", *stale).split()
        for before in (f"{change.decode()}^" for change in changes):
            if commit := self._ask("rev-parse", "--verify", "--quiet", "--short", before):
                tree = self._read_tree(commit, *texts)
                if all(self._holds(tree, path, text) for path, text in texts.items()):
                    raise EvograftError(
                        f"HEAD has moved on since the run began, and has changed {names}. Check "
                        f"out {commit} and apply again, or leave out --branch to merge the result "
                        "into your files."
                    )
        raise EvograftError(
            f"The run started from a version of {names} that is not committed on this branch. "
            "Commit that version first, or leave out --branch to merge the result into your files."
        )

    def find_changed(
        self, files: Mapping[str, tuple[bytes, int]], digests: Mapping[str, str]
    ) -> tuple[list[str], list[str]]:
        """Return the start's files that HEAD has with other contents, and those that it lacks.

        `digests` are of the files as the run had them, which `files` may no longer be.
        """

        def is_same(data: bytes, mode: str, blob: str) -> bool:
            function = hashlib.sha1 if len(blob) == 40 else hashlib.sha256
            forms = data, data.replace(b"\r\n", b"\n")
            is_link = mode == "120000"
            return is_link or any(
                function(b"blob %d\0%s" % (len(each), each)).hexdigest() == blob for each in forms
            )

        def is_as_measured(name: str, mode: str, blob: str) -> bool:
            data = files[name][0]
            if name not in digests or digests[name] == short_digest(data):
                return is_same(data, mode, blob)
            return digests[name] == short_digest(self._git("cat-file", "blob", blob))

        paths = {self._path(name): name for name in files}
        listed = self._git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        absent = {*os.fsdecode(listed).split("\0")} - self._tree.keys()
        held = (path for path in paths if path in self._tree)
        changed = [path for path in held if not is_as_measured(paths[path], *self._tree[path])]
        return changed, sorted(absent & {*paths})

    def write_branch(
        self, name: str, start: Mapping[str, str], gains: Sequence[GainCommit]
    ) -> None:
        commit, before, variables = self.head, start, dict[str, Any]()
        for role in ("AUTHOR", "COMMITTER"):
            if not self._ask("var", f"GIT_{role}_IDENT"):
                variables |= {f"GIT_{role}_NAME": "evograft", f"GIT_{role}_EMAIL": ""}
        with tempfile.TemporaryDirectory(prefix="evograft-") as folder:
            variables["GIT_INDEX_FILE"] = str(Path(folder, "index"))
            self._git("read-tree", commit, **variables)
            for message, after in gains:
                keys = sorted(k for k in {*before, *after} if before.get(k) != after.get(k))
                entries = b"".join(self._write_entry(key, after.get(key)) for key in keys)
                self._git("update-index", "-z", "--index-info", stdin=entries, **variables)
                tree, text = self._write("write-tree", **variables), message.encode()
                commit = self._write("commit-tree", "-p", commit, tree, stdin=text, **variables)
                before = after
        self._git("branch", "--no-track", name, commit)

    def _write_entry(self, key: str, text: str | None) -> bytes:
        """Store a file with HEAD's encoding, line ends and mode. Return its line for the index."""
        mode, blob = self._tree.get(path := self._path(key), ("", ""))
        if text is None:
            return os.fsencode(f"0 {'0' * len(self.head)}\t{path}\0")
        try:
            data = rewrite_bytes(self._git("cat-file", "blob", blob) if blob else b"", text)
        except UnicodeEncodeError as error:
            raise EvograftError(
                f"The result has the character {error.object[error.start]!r}, which the encoding "
                f"of {path} lacks, so no branch was made. Commit it as UTF-8, and apply again."
            ) from None
        blob = self._write("hash-object", "-w", "--stdin", "--no-filters", stdin=data)
        return os.fsencode(f"{mode or f'100{choose_file_mode(text):o}'} {blob}\t{path}\0")
