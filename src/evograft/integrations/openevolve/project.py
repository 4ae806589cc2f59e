"""What the settings of an OpenEvolve project mean here."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evograft.api.programs.job import ProgramJob, contract_of, slots
from evograft.core.errors import InputError
from evograft.core.settings import settings_of
from evograft.core.steps import Limits
from evograft.dataloader import read_text
from evograft.evaluators.program.reading import Contract
from evograft.executors.sandbox.settings import Sandbox
from evograft.integrations.openevolve.config import Config
from evograft.models import Model, Retries, model_from_spec
from evograft.operators.evaluate import Review
from evograft.search.archives.layout import Layout
from evograft.search.population.search import Tuning
from evograft.search.population.stopping import Patience
from evograft.strategies.frozen import MAX_CHARS

SECONDARY_WEIGHT = 0.2
_LITERAL_KEY = re.compile(r"""^[^#\n]*api_key["']?\s*:\s*(?!["']?\$\{|null|#)\S""", re.MULTILINE)


def job_of(
    config: Config, start: Any, evaluate: Any, models: Mapping[Model, float], api_base: str | None
) -> ProgramJob:
    evaluator, prompt = config.section("evaluator"), config.section("prompt")
    settings = _layout(config)
    cascade = evaluator.get("cascade_evaluation", True)
    gates = evaluator.get("cascade_thresholds", [*Contract.thresholds])[:2]  # it has three stages
    contract = Contract(
        thresholds=contract_of(None, (), gates).thresholds,
        cascade=cascade,
        retries=0 if cascade else max(0, evaluator.get("max_retries", 3)),
        conventional=("combined_score",),
        averages=True,
        features=settings_of(Layout, settings).feature_dimensions,
        artifacts=os.environ.get("ENABLE_ARTIFACTS", "true").lower() != "false",
    )
    patience, watched = _patience(config)
    shown = prompt.get("max_artifact_bytes", 20_480) * prompt.get("include_artifacts", True)
    workers = evaluator.get("parallel_evaluations", 1)
    limits = Limits(
        workers,
        slots(workers, workers),
        patience=patience,
        iterations=config.get("max_iterations", 10_000),
    )
    options = {
        "enforce_blocks": config.get("enforce_evolve_blocks", False),
        "max_chars": min(config.get("max_code_length", 10_000), MAX_CHARS),
    }
    if not isinstance(start, Path):
        options["name"] = f"program{config.get('file_suffix', '.py')}"
    judges, review = None, Review()
    if evaluator.get("use_llm_feedback", False):
        llm = config.section("llm")
        judges = _weighted(llm, llm.entries("evaluator_models"), api_base, {}) or models
        weight = evaluator.get("llm_feedback_weight", 0.1)
        review = Review(weight=weight, system=_message(prompt, "evaluator_system_message"))
    config.get("language", kind=str)  # for `best/`
    holds_key = config.path and _LITERAL_KEY.search(read_text(config.path))
    return ProgramJob(
        start,
        evaluate,
        models,
        limits,
        contract,
        Tuning(feedback_chars=max(0, shown), patience=watched),
        Sandbox(timeout=evaluator.get("timeout", 300.0)),
        goal=_message(prompt, "system_message"),
        repair_start=True,
        method="openevolve",
        settings=settings,
        seed=abs(config.get("random_seed", 42)),
        private=[config.path] if config.path and holds_key else [],
        program_options=options,
        judges=judges,
        review=review,
    )


def _layout(config: Config) -> dict[str, Any]:
    homes = {
        "num_top_programs": config.section("prompt"),
        "num_diverse_programs": config.section("prompt"),
        "diff_based_evolution": config,
    }
    kinds = {"feature_dimensions": list, "feature_bins": object}
    return {
        name: homes.get(name, config.section("database")).get(name, default, kinds.get(name))
        for name, default in vars(Layout()).items()
    }


def _patience(config: Config) -> tuple[int | None, Patience]:
    if (patience := config.get("early_stopping_patience", kind=int)) is None:
        return None, Patience()
    metric = config.get("early_stopping_metric", "combined_score")
    threshold = config.get("convergence_threshold", 0.001)
    if patience <= 0:
        return None, Patience(metric, until=threshold)
    return patience, Patience(metric, threshold)


def _message(prompt: Config, key: str) -> str:
    """The setting is the text itself, or the name of a template."""
    text: str = prompt.get(key, key)
    if folder := prompt.get("template_dir", kind=str):
        template = (prompt.path.parent if prompt.path else Path()) / folder / f"{text}.txt"
        if os.path.isfile(template):
            return read_text(template)
    return "" if text == key else text


def models_of(
    config: Config,
    api_base: str | None = None,
    primary: str | None = None,
    secondary: str | None = None,
    **settings: Any,
) -> dict[Model, float]:
    """The arguments are those of the command line, which override the config for every model."""
    llm = config.section("llm")
    entries = [] if primary else [*llm.entries("models")]
    for rank, name, weight in (
        ("primary", primary, 1.0),
        ("secondary", secondary, SECONDARY_WEIGHT),
    ):
        if name := name or llm.get(f"{rank}_model", kind=str):
            entries.append(
                Config({"name": name, "weight": llm.get(f"{rank}_model_weight", weight)})
            )
    if not entries:
        raise InputError(
            "No model is named. Add llm.models to the config, or give --primary-model."
        )
    return _weighted(llm, entries, api_base, settings)


def _weighted(
    llm: Config, entries: list[Config], api_base: str | None, settings: Mapping[str, Any]
) -> dict[Model, float]:
    given = {name: value for name, value in settings.items() if value is not None}
    return {_model(llm, entry, api_base, given): entry.get("weight", 1.0) for entry in entries}


def _model(llm: Config, entry: Config, api_base: str | None, given: Mapping[str, Any]) -> Model:
    def setting(key: str, default: Any = None, kind: type | None = None) -> Any:
        return entry.get(key, llm.get(key, default, kind), kind or type(default))

    if not (name := entry.get("name", kind=str)):
        raise entry.error("name", "is missing")
    timeout, provider = setting("timeout", 60.0), setting("provider", "openai")
    if provider == "claude_code":
        return model_from_spec(f"claude-code:{name}", timeout=timeout)
    if provider != "openai":
        raise llm.error("provider", f"must be openai or claude_code, not {provider!r}")
    delay = setting("retry_delay", 5.0)
    extra = {
        "top_p": setting("top_p", kind=float),
        "reasoning_effort": setting("reasoning_effort", kind=str),
    }
    configured = setting("api_base", kind=str)
    settings = {
        "base_url": api_base or configured,
        "api_key": entry.api_key() or llm.api_key(),
        # A null asks for the server's own temperature.
        "temperature": setting("temperature", None if "temperature" in llm else 0.7, float),
        "max_tokens": setting("max_tokens", 4096),
        "timeout": timeout,
        "retries": Retries(setting("retries", 3) + 1, delay, max(Retries.longest_wait, 10 * delay)),
        "extra_body": {key: value for key, value in extra.items() if value is not None},
    }
    return model_from_spec(f"openai:{name}", **settings | dict(given))
