"""What a run needs when its method trains the agent's model."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.tool_agent import ToolAgent
from evograft.core.errors import InputError, missing_extra
from evograft.core.protocols import Executor
from evograft.methods.base import Method
from evograft.methods.weights.policy import TrainablePolicy
from evograft.methods.weights.replay import read_earlier_runs
from evograft.models.providers.local import LocalModel, check_adapter
from evograft.storage.folder import AdapterStore
from evograft.training.policy import PolicyModel


def pupil_of(
    method: Method,
    agent: Any,
    settings: Any,
    run_dir: Path,
    environment: str,
    reward: Any,
    executor: Executor,
) -> TrainablePolicy:
    if not isinstance(agent, LLMAgent | ToolAgent):
        raise InputError(
            f"{method.name} trains the model of evograft's own agent, so it cannot use a run "
            "function or --run-cmd. Give agent=LLMAgent(local_model(...)), or a ToolAgent."
        )
    model, source = agent.model, getattr(settings, "earlier", "")
    if isinstance(model, LocalModel):
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        if not (find_spec("peft") and find_spec("trl")):
            raise missing_extra(method.name, "train")
    elif source or method.trains == "always":
        raise InputError(
            f"{method.name} changes a model's weights, and those of {model.name} are not here. "
            "Give a local one: --model local:NAME, or local_model(NAME)."
        )
    earlier, adapter = read_earlier_runs(source) if source else ((), None)
    if adapter and isinstance(model, LocalModel) and not model.adapter:
        model = model.with_adapter(check_adapter(adapter))
    policy = PolicyModel(model)
    own = agent.using(policy) if isinstance(agent, ToolAgent) else LLMAgent(policy)
    return TrainablePolicy(
        own, model, AdapterStore(run_dir), earlier, environment, reward, executor
    )
