"""The methods, and the public names for writing one: see docs/writing-a-method.md."""

from typing import TYPE_CHECKING

from evograft.core import lazy_exports
from evograft.core.parsing import read_tag
from evograft.core.settings import one_of, real, whole
from evograft.core.text import tag_block
from evograft.methods.base import Method, ProgramParts
from evograft.operators.ask import require_tag
from evograft.search.archive import Archive, Choice
from evograft.search.routine import together

if TYPE_CHECKING:
    from evograft.methods.agents.code_editor import AgentVersion, CodeEditor, VersionArchive
    from evograft.methods.agents.routine import (
        AgentRoutine,
        JobContext,
        JobResult,
        diff_files,
        job,
        parse_arguments,
        parse_code,
        parse_function,
    )
    from evograft.methods.routine import (
        Proposal,
        Routine,
        ValidationSplit,
        collect_scores,
        mean_score,
        total_gain,
    )
else:
    __getattr__ = lazy_exports(
        __name__,
        Proposal="routine",
        Routine="routine",
        ValidationSplit="routine",
        collect_scores="routine",
        mean_score="routine",
        total_gain="routine",
        AgentRoutine="agents.routine",
        JobContext="agents.routine",
        JobResult="agents.routine",
        diff_files="agents.routine",
        job="agents.routine",
        parse_arguments="agents.routine",
        parse_code="agents.routine",
        parse_function="agents.routine",
        AgentVersion="agents.code_editor",
        CodeEditor="agents.code_editor",
        VersionArchive="agents.code_editor",
    )

__all__ = [
    "AgentRoutine",
    "AgentVersion",
    "Archive",
    "Choice",
    "CodeEditor",
    "JobContext",
    "JobResult",
    "Method",
    "ProgramParts",
    "Proposal",
    "Routine",
    "ValidationSplit",
    "VersionArchive",
    "collect_scores",
    "diff_files",
    "job",
    "mean_score",
    "one_of",
    "parse_arguments",
    "parse_code",
    "parse_function",
    "read_tag",
    "real",
    "require_tag",
    "tag_block",
    "together",
    "total_gain",
    "whole",
]
