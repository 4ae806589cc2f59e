"""The default method.

On tasks it is `EditSearch`, with edits from a reflector or from the user's own `propose`. On a
program it is a greedy archive, which repairs children and merges improvements without a call.
"""

from __future__ import annotations

from typing import Any

from evograft.core.errors import InputError
from evograft.core.protocols import Operator
from evograft.core.steps import EXAMPLE, FUSE, REFLECT, TIDY
from evograft.methods.base import Method, MethodParts, ProgramParts, TaskProblem
from evograft.methods.programs.default import EliteArchive
from evograft.operators import ProposeOperator
from evograft.operators.ask import REFLECTOR_ROLE
from evograft.operators.reflect import (
    FewShotOperator,
    FuseOperator,
    ModelFusion,
    ReflectOperator,
    Reflector,
    TidyOperator,
    example_answer,
)
from evograft.search.edits.inherited import RetestDuel
from evograft.search.edits.policies import EditSearchPolicies, OnOverlap
from evograft.search.edits.search import EditSearch
from evograft.strategies import FileTree


def on_tasks(problem: TaskProblem) -> MethodParts:
    strategy, propose = problem.strategy, problem.propose
    chosen = dict(problem.policies)
    if "fusion" in chosen:
        chosen.setdefault("conflict", OnOverlap("fuse"))
    models: dict[str, Any] = {}
    authors: dict[str, Operator] = {"propose": ProposeOperator(strategy)}
    if isinstance(propose, Reflector):
        agent, is_folder = problem.agent, isinstance(strategy, FileTree)
        describe = agent.describe if agent and agent.has_tools else None
        reflect = ReflectOperator(problem.default_key, propose.goal, is_folder, (), describe)
        authors = {REFLECT: reflect, TIDY: TidyOperator(reflect, problem.start)}
        if propose.examples and any(map(example_answer, problem.tasks)):
            authors[EXAMPLE] = FewShotOperator(problem.default_key)
        models[REFLECTOR_ROLE] = propose.model
        chosen.setdefault("fusion", ModelFusion(propose.model))
    if problem.inherited and problem.inherited.held:
        chosen.setdefault("promotion", RetestDuel(problem.inherited.held))
    policies = EditSearchPolicies.of(chosen)
    operators = dict(authors)
    if policies.fusion is not None:
        operators[FUSE] = FuseOperator(policies.fusion.fuse)
        if model := getattr(policies.fusion, "model", None):
            models["fusion"] = model
    elif policies.conflict == OnOverlap("fuse"):
        raise InputError(
            "The conflict policy fuses, but there is no model to do it. "
            'Add policies={"fusion": ModelFusion(model)}.'
        )
    tasks = len(problem.tasks)
    search = EditSearch(
        problem.start, tasks, [*authors], policies, problem.check, problem.seed, problem.inherited
    )
    return MethodParts(search, operators, models)


METHOD = Method(
    evolves="a prompt, a list of rules, a folder or a program",
    feedback="a reward on each task, or an evaluator's metrics and errors",
    pick_when="you want the most for each call, and have no reason to pick another",
    on_tasks=on_tasks,
    on_programs=lambda _: ProgramParts(EliteArchive()),
)
