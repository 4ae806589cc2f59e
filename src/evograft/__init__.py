"""Improve prompts and programs by measuring every edit, and report a score that is true.

`docs/reference/api.md` names the modules that are public. All the others are private.
"""

from typing import TYPE_CHECKING

from evograft.core import lazy_exports

if TYPE_CHECKING:
    from evograft.agents import LLMAgent, Reflexion, SelfRefine
    from evograft.agents.context import ContextWindow
    from evograft.agents.memory import Mem0, Memory
    from evograft.agents.skills import SkillKeeper
    from evograft.agents.tool_agent import ToolAgent
    from evograft.agents.tool_runtime import McpServer
    from evograft.agents.users import ScriptedUser, SimulatedUser
    from evograft.api import (
        evaluate,
        evaluate_async,
        evolve,
        evolve_async,
        evolve_program,
        evolve_program_async,
    )
    from evograft.auditing import apply_labels, audit, write_label_sheet
    from evograft.core.artifact import Artifact, Diff
    from evograft.core.chat import Tool
    from evograft.core.errors import EvograftError, InputError, Rejected, RunStopped
    from evograft.core.protocols import Strategy
    from evograft.core.task import Output, Score, Task
    from evograft.dataloader import tasks_from
    from evograft.engine.result import Result
    from evograft.engine.run import Event
    from evograft.environments.base import Environment, tool
    from evograft.evaluators import ml_evaluator, quant_evaluator
    from evograft.loading import load_agent
    from evograft.methods.weights.ttt import TestTimeTraining
    from evograft.models import Price, claude, local_model, openai_compatible, scripted
    from evograft.operators.reflect import ModelFusion, reflector
    from evograft.sandbox.settings import Sandbox
    from evograft.scoring import scorer
    from evograft.storage.folder import advise
    from evograft.strategies import (
        AppendRules,
        Components,
        FileTree,
        KeyedRules,
        Program,
        SingleSlot,
    )
else:
    __getattr__ = lazy_exports(
        __name__,
        AppendRules="strategies",
        Artifact="core.artifact",
        Components="strategies",
        ContextWindow="agents.context",
        Diff="core.artifact",
        Environment="environments.base",
        Event="engine.run",
        EvograftError="core.errors",
        FileTree="strategies",
        InputError="core.errors",
        KeyedRules="strategies",
        LLMAgent="agents",
        McpServer="agents.tool_runtime",
        Mem0="agents.memory",
        Memory="agents.memory",
        ModelFusion="operators.reflect",
        Output="core.task",
        Price="models",
        Program="strategies",
        Reflexion="agents",
        Rejected="core.errors",
        Result="engine.result",
        RunStopped="core.errors",
        Sandbox="sandbox.settings",
        Score="core.task",
        ScriptedUser="agents.users",
        SelfRefine="agents",
        SimulatedUser="agents.users",
        SingleSlot="strategies",
        SkillKeeper="agents.skills",
        Strategy="core.protocols",
        Task="core.task",
        TestTimeTraining="methods.weights.ttt",
        Tool="core.chat",
        ToolAgent="agents.tool_agent",
        advise="storage.folder",
        apply_labels="auditing",
        audit="auditing",
        claude="models",
        evaluate="api",
        evaluate_async="api",
        evolve="api",
        evolve_async="api",
        evolve_program="api",
        evolve_program_async="api",
        load_agent="loading",
        local_model="models",
        ml_evaluator="evaluators",
        openai_compatible="models",
        quant_evaluator="evaluators",
        reflector="operators.reflect",
        scorer="scoring",
        scripted="models",
        tasks_from="dataloader",
        tool="environments.base",
        write_label_sheet="auditing",
    )

__all__ = [
    "AppendRules",
    "Artifact",
    "Components",
    "ContextWindow",
    "Diff",
    "Environment",
    "Event",
    "EvograftError",
    "FileTree",
    "InputError",
    "KeyedRules",
    "LLMAgent",
    "McpServer",
    "Mem0",
    "Memory",
    "ModelFusion",
    "Output",
    "Price",
    "Program",
    "Reflexion",
    "Rejected",
    "Result",
    "RunStopped",
    "Sandbox",
    "Score",
    "ScriptedUser",
    "SelfRefine",
    "SimulatedUser",
    "SingleSlot",
    "SkillKeeper",
    "Strategy",
    "Task",
    "TestTimeTraining",
    "Tool",
    "ToolAgent",
    "advise",
    "apply_labels",
    "audit",
    "claude",
    "evaluate",
    "evaluate_async",
    "evolve",
    "evolve_async",
    "evolve_program",
    "evolve_program_async",
    "load_agent",
    "local_model",
    "ml_evaluator",
    "openai_compatible",
    "quant_evaluator",
    "reflector",
    "scorer",
    "scripted",
    "tasks_from",
    "tool",
    "write_label_sheet",
]
