"""The default method.

On tasks it is `EditSearch`, fed by a reflector or by the user's own `propose`. On a program it is a
greedy archive, with repairs and with grafts that cost no call.
"""

from __future__ import annotations

from typing import Any

from evograft.core.errors import InputError
from evograft.core.protocols import Operator
from evograft.core.steps import FUSE
from evograft.methods.base import Method, MethodParts, ProgramParts, ProgramProblem, TaskProblem
from evograft.methods.programs.default import EliteArchive
from evograft.operators.ask import REFLECTOR_ROLE
from evograft.operators.basic import ProposeOperator
from evograft.operators.reflect import FuseOperator, ModelFusion, ReflectOperator, Reflector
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
        reflect = ReflectOperator(problem.home, propose.goal, isinstance(strategy, FileTree))
        authors = propose.operators(reflect, problem.start, problem.tasks)
        models[REFLECTOR_ROLE] = propose.model
        chosen.setdefault("fusion", ModelFusion(propose.model))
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
    search = EditSearch(problem.start, tasks, [*authors], policies, problem.check, problem.seed)
    return MethodParts(search, operators, models)


def on_programs(_: ProgramProblem) -> ProgramParts:
    return ProgramParts(EliteArchive())


METHOD = Method(
    evolves="a prompt, a list of rules, a folder or a program",
    feedback="a reward on each task, or an evaluator's metrics and errors",
    pick_when="you want the most for each call, and have no reason to pick another",
    on_tasks=on_tasks,
    on_programs=on_programs,
)
