"""Defines `SelfImprovingRoutine`, the base of DGM and SICA, in which a version writes its child."""

from __future__ import annotations

from evograft.core.artifact import INSTRUCTIONS_FILE, Artifact
from evograft.core.errors import Rejected
from evograft.core.parsing import read_tag
from evograft.core.protocols import Operator
from evograft.core.text import one_line, truncate
from evograft.methods.agents import code_editor
from evograft.methods.agents.code_editor import AgentVersion, CodeEditor, VersionArchive
from evograft.methods.agents.repository_editor import SELF_EDIT, RepositoryEditor
from evograft.methods.agents.routine import AgentRoutine

DEPARTURES = (
    "Without --run-cmd, the agent is solve(task, world), and its editor is improve.py, which "
    "starts as one model call with no shell.",
    "A version that turns out unable to edit is retired.",
    *code_editor.DEPARTURES,
)
_SUMMARISE = "End your answer with <change>what you changed, in a sentence</change>."
SOURCE_CHARS, FILE_CHARS, NAMES_CHARS = 200_000, 40_000, 10_000


class SelfImprovingRoutine(AgentRoutine[VersionArchive]):
    """Evolves the user's own coding agent if the run has a command, and otherwise agent.py.

    Its settings need `validation` and `edit_requests`.
    """

    code: CodeEditor | RepositoryEditor

    def setup(self) -> None:
        if self.problem.command:
            self.code = self.make_repository_editor()
        else:
            self.code = CodeEditor(self, self_editing=True)

    def make_repository_editor(self) -> RepositoryEditor:
        return RepositoryEditor(self, self.settings.edit_requests)

    def list_archive_files(self) -> dict[str, str]:
        """Return the files that a coding agent may read while it edits itself."""
        return {}

    def operators(self) -> dict[str, Operator]:
        if isinstance(self.code, RepositoryEditor):
            return {SELF_EDIT: self.code.execute}
        return super().operators()

    async def begin(self) -> None:
        if isinstance(self.code, RepositoryEditor):
            try:
                await self.code.check_can_edit(self.start.artifact)
            except Rejected as error:
                if error.reason == "cannot_edit":
                    self.remark(f"The start cannot edit itself: {error.detail}")
                    return self.end(error.reason)
        return self.state.versions.append(await self.code.validate_root(self.settings.validation))

    async def self_edit(self, parent: AgentVersion, *paragraphs: str) -> tuple[Artifact, str]:
        """Have `parent` carry out a request on its own code. Return the child and its summary."""
        request = "\n\n".join(filter(None, [self.briefing(), *paragraphs, _SUMMARISE]))
        if isinstance(self.code, RepositoryEditor):
            child, said = await self.code.write_child(parent, request, self.list_archive_files())
        else:
            child, said = await self.code.write_child(parent, request)
        return child, read_tag(said, "change") or ""

    def format_source(self, version: AgentVersion) -> str:
        """Show a version's files. Those that the command or a failure names get the room first."""
        files, command = dict(version.artifact), self.problem.command
        if files.get(INSTRUCTIONS_FILE) == self.problem.instructions:
            del files[INSTRUCTIONS_FILE]  # the briefing shows it
        line = command.command.line if command else ""

        def priority(name: str) -> tuple[bool, bool, int, int]:
            return name not in line, name not in version.failures, name.count("/"), len(files[name])

        shown, left_out, room = [], [], SOURCE_CHARS
        for name in sorted(files, key=priority):
            block = f'<source path="{name}">\n{truncate(files[name], FILE_CHARS)}\n</source>'
            if len(block) <= room:
                shown.append(block)
                room -= len(block)
            else:
                left_out.append(name)
        names = one_line(", ".join(left_out), NAMES_CHARS)
        return "\n".join([*shown, f"Not shown, for lack of room: {names}"] if names else shown)
