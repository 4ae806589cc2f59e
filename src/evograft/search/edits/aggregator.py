"""Takes diffs onto the board, and carries out rulings on them."""

from __future__ import annotations

from collections.abc import Iterable, Set
from dataclasses import dataclass, field

from evograft.core.artifact import Artifact, Diff, digest
from evograft.core.errors import Rejected
from evograft.core.examples import apart
from evograft.core.merge import Change, changes
from evograft.core.steps import Decision, Kind
from evograft.core.text import one_line, trimmed
from evograft.search.edits.board import Board, Edit, Record, Ruling

REMEMBERED_REJECTIONS = 8  # shown to a reflector; more would crowd out the failures
PATCH_CHARS = 4_000

_CODE = (".py", ".sh", ".js", ".ts", ".rb", ".go", ".rs", ".c", ".cpp", ".java", ".sql")


@dataclass
class Aggregator:
    board: Board
    version: int = 0  # how many times `dev` has moved
    tried: set[str] = field(default_factory=set)  # fingerprints that may not come again
    screened_out: set[str] = field(default_factory=set)
    rejections: list[str] = field(default_factory=list)

    def admit(self, number: int, base: Artifact, on: Set[int], diff: Diff) -> Edit:
        """Merge a diff in as a pending edit, or raise `Rejected`."""
        board, after = self.board, base.apply(diff)
        found = changes(base, after)
        if not any(line.strip() for change in found for line in change.removed + change.added):
            raise Rejected("no_change", "the proposal changes nothing")
        board.check(after)
        if (fingerprint := _fingerprint(found)) in self.tried or _repeats(base, found):
            raise Rejected("duplicate", f"already tried: {_summary(found)}")
        alive = frozenset(on).intersection(board.edits)
        needs, rivals = board.weave.add(number, base, after, alive)
        self.tried.add(fingerprint)
        needs.update(*(board.edits[need].needs for need in needs))
        for rival in rivals:
            board.edits[rival].rivals.add(number)
        edit = board.edits[number] = Edit(
            number, diff.author, _summary(found), _patch(found), diff.reason, diff.tasks, alive,
            needs, rivals, fingerprint,
            adds_only=not rivals and not any(change.removed for change in found),
            removes_only=not any(change.added for change in found),
            is_example=_example(found) is not None,
        )  # fmt: skip
        board.effects.add(number, diff.tasks, after.size - base.size)
        return edit

    def carry_out(self, rulings: Iterable[Ruling]) -> list[Decision]:
        decisions: list[Decision] = []
        for ruling in rulings:
            if (edit := self.board.edits.get(ruling.edit)) is None:
                continue  # an earlier ruling took it along
            if not ruling.accept:
                decisions += self.drop(edit, ruling.reason, ruling.evidence)
            elif not edit.accepted:
                decisions += self._accept(edit, ruling.evidence)
        return decisions

    def _accept(self, edit: Edit, evidence: str) -> list[Decision]:
        board = self.board
        needed = [board.edits[number] for number in sorted(edit.needs - board.head)]
        if board.allowed(board.head | edit.needs | {edit.id}) is None:
            return self.drop(edit, "no_room", "with the accepted edits, it breaks the frozen layer")
        decisions = []
        for each in [*needed, edit]:
            each.accepted = True
            self._record(each).accepted += 1
            self.version += 1
            reason = evidence if each is edit else f"Edit {edit.id} builds on it."
            decisions.append(self._decision("committed", "committed", each, reason))
            beaten = f"Edit {each.id} changes the same lines and proved itself first."
            decisions += self.carry_out(
                [Ruling(rival, False, "outraced", beaten) for rival in sorted(each.rivals)]
            )
        return decisions

    def drop(self, edit: Edit, reason: str, evidence: str) -> list[Decision]:
        board = self.board
        fell = f"It builds on edit {edit.id}, which was dropped."
        above = reversed(board.dependants(edit.id))
        decisions = self.carry_out([Ruling(each.id, False, "orphaned", fell) for each in above])
        if edit.accepted:
            edit.accepted = False
            self._record(edit).accepted -= 1
            self.version += 1
            decisions.append(self._decision("reverted", "reverted", edit, evidence))
        else:
            decisions.append(self._decision("rejected", reason, edit, evidence))
        self._bar(edit, reason)
        del board.edits[edit.id]
        board.weave.remove(edit.id)
        board.effects.remove(edit.id)
        for rival in edit.rivals:
            board.edits[rival].rivals.discard(edit.id)
        return decisions

    def _bar(self, edit: Edit, reason: str) -> None:
        """An edit may come back if it was never judged, or was judged by a single rollout."""
        first_screen = reason == "failed_own_task" and edit.fingerprint not in self.screened_out
        if first_screen:
            self.screened_out.add(edit.fingerprint)
        if first_screen or reason in ("outraced", "orphaned"):
            self.tried.discard(edit.fingerprint)
        self.remember(f"{edit.summary} ({reason.replace('_', ' ')})")

    def remember(self, rejection: str) -> None:
        if rejection not in self.rejections:
            self.rejections = [*self.rejections, rejection][-REMEMBERED_REJECTIONS:]

    def _record(self, edit: Edit) -> Record:
        return self.board.records.setdefault(edit.author, Record())

    def _decision(self, kind: Kind, reason: str, edit: Edit, evidence: str) -> Decision:
        board = self.board
        head = None if kind == "rejected" else board.weave.compose(board.head)
        evidence = "\n".join(filter(None, [evidence, edit.why and f"Written because: {edit.why}"]))
        value = round(board.effects.edits[edit.id].value, 4)
        return Decision(
            kind, reason, edit.summary, evidence, edit.id, edit.author, value, head, edit.patch
        )


def _plain(lines: Iterable[str]) -> list[str]:
    """Lines as they read, without bullets, letter case, spacing or a closing full stop."""
    bare = (" ".join(line.casefold().split()).removeprefix("- ").rstrip(".") for line in lines)
    return [line for line in bare if line]


def _fingerprint(found: list[Change]) -> str:
    return digest([[change.key, _plain(change.removed), _plain(change.added)] for change in found])


def _repeats(base: Artifact, found: list[Change]) -> bool:
    """Whether it only adds lines that are already there. In code, that can be a real change."""
    return all(
        not change.removed
        and not change.key.endswith(_CODE)
        and set(_plain(change.added)) <= set(_plain(base.get(change.key, "").split("\n")))
        for change in found
    )


def _example(found: list[Change]) -> tuple[str, str] | None:
    """Its input and output, if all that the change does is add one worked example."""
    instructions, examples = apart("\n".join(line for change in found for line in change.added))
    alone = len(examples) == 1 and not instructions and not any(c.removed for c in found)
    return examples[0] if alone else None


def _summary(found: list[Change]) -> str:
    if len(keys := dict.fromkeys(change.key for change in found)) > 1:
        each = (f"{key}: {_summary([c for c in found if c.key == key])}" for key in keys)
        return one_line("; ".join(each), 300)
    if example := _example(found):
        return 'Add the example "{}" -> "{}"'.format(*(one_line(side, 60) for side in example))
    added = one_line(" ".join(line for change in found for line in change.added), 100)
    removed = one_line(" ".join(line for change in found for line in change.removed), 100)
    if added and removed:
        return f'Replace "{one_line(removed, 40)}" with "{added}"'
    return f'Add "{added}"' if added else f'Remove "{removed}"'


def _patch(found: list[Change]) -> str:
    lines = []
    for key, removed, added in found:
        lines += [f"@ {key}", *(f"-{line}" for line in removed), *(f"+{line}" for line in added)]
    return trimmed("\n".join(lines), PATCH_CHARS)
