"""Builds what a run needs in order to train: the policy, its trainer and the check of memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from evograft.agents import LLMAgent
from evograft.agents.tool_agent import ToolAgent
from evograft.config import TaskRunConfig
from evograft.core.errors import InputError, missing_extra
from evograft.core.protocols import Executor
from evograft.core.settings import parse_settings
from evograft.core.task import Task
from evograft.evaluators.commands import CommandSolver
from evograft.executors.threads import Threads
from evograft.methods.base import Method, TaskProblem
from evograft.models.open_weights import OpenWeightsModel, check_adapter
from evograft.storage.folder import AdapterStore
from evograft.training.updates import TrainerSettings, UpdateConfig

if TYPE_CHECKING:
    from evograft.methods.weights.policy import TrainablePolicy

EPISODE_TOKENS = 4_096  # assumed for an agent or an app, whose requests are not known beforehand
MEASURED_TASKS = 20  # the longest by characters, which are tokenised for the estimate of memory


def make_policy(
    config: TaskRunConfig,
    method: Method,
    settings: Any,
    named_model: Any,
    reward: Any,
    agent_identity: str,
    executor: Executor,
) -> TrainablePolicy:
    """Wrap the agent's model, or for a command `named_model`, for a method that trains it."""
    from evograft.methods.weights.policy import TrainablePolicy
    from evograft.methods.weights.replay import read_earlier_runs
    from evograft.training.policy import PolicyModel
    from evograft.training.trainer import Trainer

    if config.rounds is not None:
        raise InputError(f"{method.name} has no rounds. Give a budget, or the setting `updates`.")
    agent, trainer = config.agent, None
    is_command = isinstance(agent, CommandSolver) and method.takes_command
    if not (is_command or isinstance(agent, LLMAgent | ToolAgent)):
        raise InputError(
            f"{method.name} trains the model of evograft's own agent: give "
            "agent=LLMAgent(local_model(...)), or a ToolAgent. To train the model behind your own "
            "app, use grpo or ttrl with --run-cmd."
        )
    model, source = named_model if is_command else agent.model, getattr(settings, "earlier", "")
    if not isinstance(model, OpenWeightsModel) and (source or method.trains == "always"):
        raise InputError(
            f"{method.name} changes a model's weights, and those of {model.name} are not here. "
            "Give a local one, as --model local:NAME or local_model(NAME), or --model vllm:NAME."
        )
    earlier, adapter = read_earlier_runs(source) if source else ((), None)
    if isinstance(model, OpenWeightsModel):
        if not find_spec("peft"):
            raise missing_extra(method.name, "train")
        if adapter and not model.adapter:
            model = model.with_adapter(check_adapter(adapter))
        given = parse_settings(TrainerSettings, config.trainer_settings or {})
        if given.fsdp and model.checkpoint.precision == "4bit":
            raise InputError("A 4-bit model cannot be sharded. Leave out fsdp, or the precision.")
        trainer = Trainer(model, [each for run in earlier for each in run.examples], given)
    policy, store = PolicyModel(model), AdapterStore(config.folder)
    agent = LLMAgent(policy) if isinstance(agent, LLMAgent) else agent.using(policy)
    return TrainablePolicy(agent, model, store, earlier, agent_identity, reward, executor, trainer)


def check_training(
    config: TaskRunConfig, problem: TaskProblem, tasks: Sequence[Task], is_dry: bool
) -> list[str]:
    """Refuse training that cannot work, and return the plan's line on its memory."""
    if not (problem.trainable and (trainer := problem.trainable.trainer)):
        if config.trainer_settings:
            raise InputError("This run trains no weights. Leave --trainer-setting out.")
        return []
    from evograft.training.checks import check_memory

    model, agent = trainer.model, problem.trainable.agent

    def count_longest(texts: Iterable[str]) -> int:
        return max(map(model.count_tokens, sorted(texts, key=len)[-MEASURED_TASKS:]), default=0)

    replies = max(model.max_tokens, count_longest(task.gold_text for task in tasks))
    tokens = count_longest(task.prompt for task in tasks) + replies
    if isinstance(agent, LLMAgent):
        tokens += model.count_tokens("\n".join(problem.start.values()))
    else:  # all the steps of an episode share a pass
        window = getattr(getattr(agent, "context", None), "tokens", None)
        tokens = replies = window or tokens + EPISODE_TOKENS
    tokens, replies = (min(each, model.template.window) for each in (tokens, replies))
    rank, is_here = _get_rank(problem), isinstance(problem.trainable.executor, Threads)
    return [check_memory(trainer, rank, tokens, replies, trains_here=is_here, is_dry=is_dry)]


def list_training_resources(problem: TaskProblem) -> list[AbstractContextManager[Any]]:
    """Return what a run that trains holds open: its trainer, after any check of its server."""
    if not (problem.trainable and (trainer := problem.trainable.trainer)):
        return []
    if not trainer.model.is_remote:
        return [trainer]
    from evograft.training.checks import check_server

    folder = problem.trainable.adapters.named("probe")
    assert folder
    return [check_server(trainer.model, _get_rank(problem), folder), trainer]


def _get_rank(problem: TaskProblem) -> int:
    return getattr(problem.settings, "rank", UpdateConfig.rank)


def with_training_solver(
    config: TaskRunConfig, method: Method, tasks: Sequence[Task]
) -> TaskRunConfig:
    """If the solver is `ttt`, return the config with an agent that uses its adapters."""
    if config.solver is None:
        return config
    from evograft.methods.weights.ttt import TestTimeTraining, equip_agent

    if config.solver != "ttt" and not isinstance(config.solver, TestTimeTraining):
        return config
    if method.trains != "never":
        raise InputError(f"{method.name} has an adapter of its own, so ttt cannot be its solver.")
    solver, agent = equip_agent(config.solver, config.agent, tasks)
    return replace(config, solver=solver, agent=agent, run=agent.run)
