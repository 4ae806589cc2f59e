"""The methods, and the public names for writing one: see docs/extending/methods.md."""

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
    from evograft.methods.weights.learner import (
        Learner,
        LearnerSettings,
        PolicyGradientSettings,
        PolicyGradientState,
        SftSettings,
        TrainState,
        assign_advantages,
        grpo_update,
        policy_gradient_update,
        sft_update,
    )
    from evograft.methods.weights.policy import PolicySample
    from evograft.training.updates import TrainExample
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
        Learner="weights.learner",
        LearnerSettings="weights.learner",
        PolicyGradientSettings="weights.learner",
        PolicyGradientState="weights.learner",
        PolicySample="weights.learner",
        SftSettings="weights.learner",
        TrainExample="weights.learner",
        TrainState="weights.learner",
        assign_advantages="weights.learner",
        grpo_update="weights.learner",
        policy_gradient_update="weights.learner",
        sft_update="weights.learner",
    )

__all__ = [
    "AgentRoutine",
    "AgentVersion",
    "Archive",
    "Choice",
    "CodeEditor",
    "JobContext",
    "JobResult",
    "Learner",
    "LearnerSettings",
    "Method",
    "PolicyGradientSettings",
    "PolicyGradientState",
    "PolicySample",
    "ProgramParts",
    "Proposal",
    "Routine",
    "SftSettings",
    "TrainExample",
    "TrainState",
    "ValidationSplit",
    "VersionArchive",
    "assign_advantages",
    "collect_scores",
    "diff_files",
    "grpo_update",
    "job",
    "mean_score",
    "one_of",
    "parse_arguments",
    "parse_code",
    "parse_function",
    "policy_gradient_update",
    "read_tag",
    "real",
    "require_tag",
    "sft_update",
    "tag_block",
    "together",
    "total_gain",
    "whole",
]
