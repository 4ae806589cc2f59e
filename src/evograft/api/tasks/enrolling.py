"""What a run needs when its method trains the agent's model."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evograft.agents import LLMAgent
from evograft.agents.tools.agent import ToolAgent
from evograft.core.errors import InputError, missing_extra
from evograft.core.protocols import Executor
from evograft.ledger.weights import Weights
from evograft.methods.parts import Method
from evograft.methods.weights.earlier import read_earlier
from evograft.methods.weights.pupil import Pupil
from evograft.models.local import LocalModel
from evograft.models.local.adapters import adapter_at
from evograft.training.policy import Policy


def pupil_of(
    method: Method,
    agent: Any,
    settings: Any,
    run_dir: Path,
    environment: str,
    reward: Any,
    executor: Executor,
) -> Pupil:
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
    earlier, adapter = read_earlier(source) if source else ((), None)
    if adapter and isinstance(model, LocalModel) and not model.adapter:
        model = model.steered(adapter_at(adapter))
    policy = Policy(model)
    own = agent.using(policy) if isinstance(agent, ToolAgent) else LLMAgent(policy)
    return Pupil(own, model, Weights(run_dir), earlier, environment, reward, executor)
