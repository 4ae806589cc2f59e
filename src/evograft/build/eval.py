"""Builds an eval: each start with each model is built as for a search, and then only measured."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

from evograft.build.common import Notify, with_bounds
from evograft.build.prompt_format import ROLE_KEY, SYNTAX_KEY
from evograft.build.roles import get_provider
from evograft.build.tasks import build_task_run
from evograft.config import EvalRunConfig, TaskRunConfig, flag_name
from evograft.core.errors import InputError, ProviderError
from evograft.core.text import format_count, one_line
from evograft.engine.balance import has_weights, interleave_labels
from evograft.engine.eval import EvalScorer, EvalSearch, Variant
from evograft.engine.gateway import SOLVER_ROLES
from evograft.engine.plan import describe_plan
from evograft.engine.result_parts import EVAL
from evograft.engine.resume import model_label
from evograft.engine.run import Run
from evograft.engine.split import TaskSplit
from evograft.models import scripted

MAX_MODELS = 50
NO_CAP = 10**12  # calls, so that a variant is not given a search's default
# What was inferred for each start. It is saved, so that a resume need not read their files again.
_OF_A_START = (
    "start", "start_file", "is_folder", "prompt_role", "template", "reward", "prompt", "gold",
)  # fmt: skip
_OF_MODELS = ("model", "reflector", "judge", "model_settings", "api_base", "price", "reply_tokens")


def build_eval_run(config: EvalRunConfig, notify: Notify, load_models: bool) -> Run:
    config = with_bounds(config)
    if isinstance(config.tasks, Iterator):  # each variant reads them
        config = replace(config, tasks=[*config.tasks])
    starts, models, notify = _list_starts(config), _list_models(config), cache(notify)
    configs = [_variant_config(config, start | model) for model in models for start in starts]
    runs = [build_task_run(each, notify, load_models and not each.run_cmd) for each in configs]
    first, main = runs[0], runs[len(starts) - 1]
    variants = [*_describe_variants(configs, runs, len(starts))]
    split = TaskSplit([], first.split.sealed, first.split.groups, first.split.labels)
    rows = Random(config.seed).sample(range(len(split.sealed)), len(split.sealed))
    order = interleave_labels(split.sealed, rows, split.labels)
    caveats = [
        f"{variant.start}: {finding}"
        for variant, run in zip(variants, runs[: len(starts)], strict=False)
        for finding in run.split.findings
    ]
    plan = first.plan.replace(
        describe_plan(first.split, first.limits, first.cost_model),
        "\n".join([*_describe_plan(config, split, variants), *caveats]),
    ).replace("One unsealed task, as", "The first task, as", 1)
    runs = [_with_reward(run, runs[n % len(starts)]) for n, run in enumerate(runs)]
    runtimes = [replace(run.runtime, tasks=run.split.sealed) for run in runs]
    probed = {f"model {n}": run.models["run"] for n, run in enumerate(runs) if "run" in run.models}
    renders = {run.start.id: run.render for run in runs}
    return replace(
        first,
        split=split,
        render=lambda artifact: renders[artifact.id](artifact),
        layout=main.layout,
        search=EvalSearch([run.start for run in runs], main.start, order),
        amendments=[EvalScorer(variants, len(starts) - 1, split, config.fail_under)],
        runtime=replace(
            runtimes[0],
            models={k: v for k, v in first.runtime.models.items() if k in SOLVER_ROLES} | probed,
            resources=[*{id(e): e for each in runtimes for e in each.resources}.values()],
            variants=runtimes,
        ),
        limits=replace(first.limits, max_calls=config.max_calls),
        identity=_identity(config, runs, variants, len(starts)),
        plan=plan,
        command=config.command and {"starts": _save_starts(runs[: len(starts)]), **config.command},
        circumstances={k: v for run in runs for k, v in run.circumstances.items()},
        caveats=[*dict.fromkeys(each for run in runs for each in run.caveats), *caveats],
        cost_model=first.cost_model._replace(searches=False, by_proposals=False),
        variants=runs,
    )


def _list_starts(config: EvalRunConfig) -> list[dict[str, Any]]:
    if config.resumed:  # the journal has the whole folder of the first start alone
        return [
            {**saved, "resumed": not (number and saved["is_folder"])}
            for number, saved in enumerate(config.starts)
        ]
    if config.against is None:
        return [{}]
    if config.strategy is not None:
        raise InputError("against= is compared with start=, so leave strategy= out.")
    return [{}, {"start": config.against}]


def _save_starts(runs: Iterable[Run]) -> list[dict[str, Any]]:
    keys = {e.name: flag_name(e) for e in fields(TaskRunConfig) if e.name in _OF_A_START}
    return [{name: (run.command or {}).get(key) for name, key in keys.items()} for run in runs]


def _list_models(config: EvalRunConfig) -> list[dict[str, Any]]:
    """Return the options that differ from model to model."""
    models = [{"price": None, "model": None, **each} for each in config.per_model] or [
        {"model": model, "price": price} for model, price in pair_prices(config.model, config.price)
    ]
    if len(models) > MAX_MODELS:
        raise InputError(f"An eval is past the limit of {MAX_MODELS} models. Give fewer.")
    # As among roles, an address is for the OpenAI-compatible models if there are any.
    providers = [get_provider(each["model"]) for each in models]
    served = "openai" if "openai" in providers else providers[0]
    for each, provider in zip(models, providers, strict=True):
        if config.run_cmd and len(models) > 1:  # or the app would name the same one every time
            each["replace_model"] = True
        others = (each.get(role, getattr(config, role)) for role in ("reflector", "judge"))
        if provider != served and served not in map(get_provider, others):
            each["api_base"] = None
    return models


def pair_prices(models: Iterable[Any], prices: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Give each model its price. One price for several would make the table of costs false."""
    models, prices = [*models] or [None], [*prices]
    if prices and len(prices) != len(models):
        raise InputError(
            f"There are {format_count(len(prices), 'price')} for "
            f"{format_count(len(models), 'model')}. Give a --price for each --model, in order."
        )
    return [*zip(models, prices or [None] * len(models), strict=True)]


def _variant_config(config: EvalRunConfig, own: Mapping[str, Any]) -> TaskRunConfig:
    """Each has a command, even in Python, since that records what was inferred for it."""
    options = {each.name: getattr(config, each.name) for each in fields(TaskRunConfig)}
    options |= {
        "measures_only": True,
        "max_calls": NO_CAP,
        "command": {EVAL: True, **(config.command or {})},
    }
    if (config.run or config.agent) and not config.reflector:
        options["propose"] = _propose_nothing
    variant = TaskRunConfig(**{**options, **own})
    if variant.run_cmd and variant.reward != "judge" and not variant.changed(*_OF_MODELS):
        # The default model's answers would say nothing of an app, and a script needs none.
        return replace(variant, model=scripted(_ask_for_a_model, name="no model (see --model)"))
    return variant


def _ask_for_a_model(prompt: str) -> str:
    raise ProviderError("The command calls a model. Name its provider with --model.", "fatal")


def _propose_nothing(*_: Any) -> None:
    return None


def _with_reward(run: Run, scored_like: Run) -> Run:
    """Score every model alike. By default, each would be its own judge."""
    return replace(run, runtime=replace(run.runtime, reward=scored_like.runtime.reward))


def _describe_variants(
    configs: list[TaskRunConfig], runs: list[Run], starts: int
) -> Iterator[Variant]:
    """Compare `against` with the start on the same model, and a model with the first one."""
    names = [*map(_name_start, configs[:starts], runs)]
    if len({*names}) < starts:
        names = ["--start", "--against"]
    models = [*map(_name_model, configs[::starts], runs[::starts])]
    if len({*models}) < len(models):
        models = [f"{model or 'model'} #{number}" for number, model in enumerate(models, 1)]
    for number in range(len(runs)):
        model, side = models[number // starts], number % starts
        name = names[side]
        if len(runs) > starts:
            name = f"{name} with {model}" if starts > 1 else str(model)
        baseline = number - 1 if side else 0 if number else None
        yield Variant(name, names[side], model, baseline, side == starts - 1)


def _name_model(config: TaskRunConfig, run: Run) -> str | None:
    if config.run_cmd and not config.replace_model:
        return None  # the app names its own
    named = isinstance(config.model, str)
    return config.model if named else getattr(config.model or run.models.get("run"), "name", None)


def _name_start(config: TaskRunConfig, run: Run) -> str:
    if file := config.start_file or (run.command or {}).get("start_file"):
        path = Path(file)
        return str(path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path.name)
    text = one_line(" ".join(run.start.values()), 30)
    return repr(text) if text else "the start"


def _describe_plan(
    config: EvalRunConfig, split: TaskSplit, variants: list[Variant]
) -> Iterator[str]:
    rows, groups = len(split.sealed), len({*split.groups})
    grouped = f", in {format_count(groups, 'independent group')}," * (groups < rows)
    names = one_line(", ".join(each.name for each in variants), 600)
    answers = format_count(rows * len(variants), "answer")
    yield f"Measuring {format_count(rows, 'row')}{grouped} takes {answers}, from {names}."
    if config.max_calls is not None and config.max_calls < rows * len(variants):
        yield f"max_calls is {config.max_calls:,}, so only a random sample will be measured."
    if has_weights(split.sealed):
        yield "Scores are weighted."
    if split.labels:
        yield "The labels are skewed, so each has the same weight, and a score of its own."


def _identity(
    config: EvalRunConfig, runs: list[Run], variants: list[Variant], starts: int
) -> dict[str, Any]:
    """The format is the one that was given, since each variant infers its own from that."""
    identity = {**runs[0].identity, ROLE_KEY: config.prompt_role, SYNTAX_KEY: config.template}
    labels = [
        model_label(run.models["run"]) if "run" in run.models else variant.model
        for run, variant in zip(runs[::starts], variants[::starts], strict=True)
    ]
    return identity | {
        "method": EVAL,
        "against": runs[1].start if starts > 1 else None,
        "models": labels if len(runs) > starts else None,  # one model is checked as in any run
        "prompt roles": [run.identity[ROLE_KEY] for run in runs],
    }
