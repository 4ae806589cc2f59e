"""Runs OpenEvolve projects unchanged, without OpenEvolve."""

from __future__ import annotations

import json
import os
import re
import reprlib
import shutil
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from evograft.api import block_on
from evograft.build import build
from evograft.build.program_setup import find_start
from evograft.config import ProgramRunConfig
from evograft.core.errors import EvograftError, InputError
from evograft.core.evaluation import DEFAULT_THRESHOLDS, MEAN_OBJECTIVE
from evograft.core.paths import user_path
from evograft.core.settings import parse_settings
from evograft.core.text import one_line
from evograft.dataloader import read_text
from evograft.engine.result import Result, SavedRun, read_run
from evograft.engine.run import Run, execute
from evograft.evaluators.openevolve_config import Config, LLMModelConfig, read_settings
from evograft.evaluators.results import MetricsConfig
from evograft.integrations.openevolve_prompts import (
    PromptTemplates,
    TemplateWriter,
    compile_diff_pattern,
)
from evograft.methods.programs.openevolve import OpenEvolveSettings
from evograft.models import Model, Retries, model_from_spec
from evograft.operators.program_evaluation import CodeJudgeConfig
from evograft.operators.programs import fence_language
from evograft.search.archive import GRAFT, START
from evograft.search.population import PopulationConfig
from evograft.search.stopping import PatienceConfig
from evograft.storage.folder import JOURNAL, new_run_dir
from evograft.strategies.text import MAX_CHARS

__all__ = ["Config", "EvolutionResult", "LLMModelConfig", "OpenEvolve", "run_evolution"]

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a section of keys",
}

SECONDARY_WEIGHT = 0.2
_LITERAL_KEY = re.compile(r"""^[^#\n]*api_key["']?\s*:\s*(?!["']?\$\{|null|#)\S""", re.MULTILINE)

DEFAULT = "openevolve_output"
ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config | None


@dataclass(frozen=True)
class EvolutionResult:
    """What `run_evolution` returns, under OpenEvolve's names.

    `best_score` is None if no program worked. `result` is evograft's own, with the verdict.
    """

    best_code: str
    best_score: float | None
    metrics: dict[str, float]
    output_dir: str
    result: Result


def run_evolution(
    initial_program: str | os.PathLike[str] | list[str],
    evaluator: Any,
    config: ConfigLike = None,
    iterations: int | None = None,
    output_dir: str | os.PathLike[str] | None = None,
) -> EvolutionResult:
    """Run an OpenEvolve project, and write its best program under `output_dir`.

    The program is a path, code or lines. The evaluator is a path, code or a function. `config` is
    the path of a `config.yaml`, its contents as a dict, or a `Config`:

        run_evolution("initial_program.py", "evaluator.py", "config.yaml", iterations=50)
    """
    project = OpenEvolve(initial_program, evaluator, config, output_dir)
    result = block_on(project._execute(project._build(iterations)))
    return EvolutionResult(
        result.rendered, result.final_reward, result.metrics, project.output_dir, result
    )


@dataclass(frozen=True)
class BestProgram:
    """What `OpenEvolve.run` returns, under OpenEvolve's names. `result` is evograft's own."""

    id: str
    code: str
    language: str
    parent_id: str | None
    generation: int
    iteration_found: int
    metrics: dict[str, Any]
    result: Result


class OpenEvolve:
    """Runs a project as OpenEvolve's class of this name does. See `run_evolution` for arguments.

    Example:
        config = Config.from_yaml("config.yaml")
        best = await OpenEvolve("initial_program.py", "evaluator.py", config).run(iterations=50)
    """

    def __init__(
        self,
        initial_program_path: str | os.PathLike[str] | list[str],
        evaluation_file: Any,
        config: ConfigLike = None,
        output_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(config, str | os.PathLike | Mapping | Config | None):
            raise InputError(
                f"config must be the path of a YAML file, a dict or a Config, not {config!r:.60}."
            )
        given = initial_program_path
        given = "\n".join(given) if isinstance(given, list) else given
        path = find_start(given)
        self._start, self._evaluator, self.config = path or given, evaluation_file, config
        self.output_dir = str(user_path(output_dir or default_output(path or Path("program"))))

    async def run(
        self,
        iterations: int | None = None,
        target_score: float | None = None,
        checkpoint_path: str | os.PathLike[str] | None = None,
    ) -> BestProgram | None:
        """Return the best program, or None if none worked.

        With `checkpoint_path`, a run folder or an output folder, the `iterations` are additional.
        """
        result = await self._execute(self._build(iterations, target_score, checkpoint_path))
        if result.final_reward is None:
            return None
        info = _describe_best(self._settings, result)
        fields = {
            key: info[key] for key in ("id", "language", "parent_id", "generation", "metrics")
        }
        return BestProgram(
            **fields, code=result.rendered, iteration_found=info["iteration"], result=result
        )

    def _build(
        self,
        iterations: int | None,
        target_score: float | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Run:
        settings = _read_config(self.config)
        folder, evaluator, models = Path(self.output_dir), self._evaluator, project_models(settings)
        run_dir = find_run(user_path(checkpoint)) if checkpoint else new_run_folder(folder)
        done = count_iterations(read_run(run_dir)) if checkpoint else 0
        if isinstance(evaluator, str) and "def evaluate" in evaluator:
            file = folder / f"evaluator-{run_dir.name}" / "evaluator.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(evaluator, encoding="utf-8")
            evaluator = file
        options = {"start": self._start, "evaluate": evaluator, "model": models, "run_dir": run_dir}
        options |= {"target_score": target_score, "resumed": bool(checkpoint), "hidden": [folder]}
        options |= {} if iterations is None else {"iterations": iterations}
        whole = project_config(settings, None, **options)
        run = build(replace(whole, iterations=done + (whole.iterations or 0)))
        if warning := settings.warning():
            warnings.warn(warning.removeprefix("Warning: "), stacklevel=3)
        self._settings = settings
        return run

    async def _execute(self, run: Run) -> Result:
        write_best(Path(self.output_dir), self._settings, result := await execute(run))
        return result


def _read_config(config: ConfigLike) -> OpenEvolveConfig:
    if isinstance(config, Config):
        return OpenEvolveConfig(config.to_dict(), config.path)
    if isinstance(config, str | os.PathLike):
        return OpenEvolveConfig.read(user_path(config))
    return OpenEvolveConfig(config if isinstance(config, Mapping) else {})


class OpenEvolveConfig:
    """A `config.yaml`, or a section of one. It warns of the keys that nothing reads."""

    def __init__(
        self, values: Mapping[str, Any], path: Path | None = None, prefix: str = ""
    ) -> None:
        self.path, self._values, self._prefix = path, values, prefix
        self._read: set[str] = set()
        self._parts: dict[str, list[OpenEvolveConfig]] = {}

    @classmethod
    def read(cls, path: Path) -> OpenEvolveConfig:
        return cls(read_settings(path), path)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None, kind: type | None = None) -> Any:
        """Return a value of the default's type, or of `kind`. A null gives the default."""
        self._read.add(key)
        if (value := self._values.get(key)) is None:
            return default
        kind = kind or type(default)
        if kind is object or type(value) is kind:
            return value
        if kind in (int, float) and type(value) in (int, float, str):
            with suppress(ValueError, OverflowError):  # YAML 1.1 takes `1e-3` for text
                if (number := float(value)) == kind(number):
                    return kind(number)
        if kind is str and type(value) in (int, float):
            return str(value)
        raise self.error(key, f"must be {_KINDS[kind]}, not {reprlib.repr(value)}")

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.path or 'config'}: {self._prefix}{key} {problem}.")

    def section(self, key: str) -> OpenEvolveConfig:
        part = OpenEvolveConfig(self.get(key, {}), self.path, f"{self._prefix}{key}.")
        return self._parts.setdefault(key, [part])[0]

    def entries(self, key: str) -> list[OpenEvolveConfig]:
        if not all(isinstance(each, dict) for each in self.get(key, [])):
            raise self.error(key, "must be a list of entries such as `- name: my-model`")
        parts = [
            OpenEvolveConfig(each, self.path, f"{self._prefix}{key}.") for each in self.get(key, [])
        ]
        return self._parts.setdefault(key, parts)

    def api_key(self) -> str | None:
        """Return the key. A value of the form `${NAME}` stands for that environment variable."""
        key: str | None = self.get("api_key", kind=str)
        if not (variable := re.fullmatch(r"\$\{([^}]+)\}", key or "")):
            return key
        if variable[1] not in os.environ:
            raise self.error("api_key", f"names the variable {variable[1]}, which is not set")
        return os.environ[variable[1]]

    def _unread(self) -> Iterator[str]:
        for key, value in self._values.items():
            if key not in self._read and value is not None:
                yield f"{self._prefix}{key}"
            for part in self._parts.get(key, ()):
                yield from part._unread()

    def warning(self) -> str | None:
        unread = one_line(", ".join(dict.fromkeys(self._unread())), 1_000)
        return f"Warning: these settings have no effect here: {unread}." if unread else None


def project_config(
    project: OpenEvolveConfig, judges_url: str | None, **given: Any
) -> ProgramRunConfig:
    """Return the config that a project's settings stand for. The options in `given` override them.

    `given` has at least `start`, `evaluate` and `model`.
    """
    evaluator, prompt = project.section("evaluator"), project.section("prompt")
    settings, (patience, watched) = _method_settings(project), _patience(project)
    cascade = evaluator.get("cascade_evaluation", True)
    thresholds = evaluator.get("cascade_thresholds", [*DEFAULT_THRESHOLDS])
    shown = prompt.get("max_artifact_bytes", 20_480) * prompt.get("include_artifacts", True)
    workers = evaluator.get("parallel_evaluations", 1)
    program_options = {
        "enforce_blocks": project.get("enforce_evolve_blocks", False),
        "max_chars": min(project.get("max_code_length", 10_000), MAX_CHARS),
    }
    if not re.fullmatch(r"[\w.+-]{1,40}", suffix := project.get("file_suffix", ".py")):
        raise project.error("file_suffix", "must be an extension, such as .cpp")
    suffix = f".{suffix.removeprefix('.')}"
    if not isinstance(given["start"], Path):
        program_options["name"] = f"program{suffix}"
    templates = _read_templates(prompt)
    writer = partial(
        TemplateWriter,
        templates=templates,
        diff_pattern=compile_diff_pattern(project.get("diff_pattern", kind=str)),
        language=project.get("language", ""),
        features=settings["feature_dimensions"],
    )
    options: dict[str, Any] = {
        "goal": _message(prompt, "system_message"),
        "method": "openevolve",
        "seed": abs(project.get("random_seed", 42)),
        "repair_start": True,
        "thresholds": thresholds[:2],  # OpenEvolve has three stages
        "timeout": evaluator.get("timeout", 300.0),
        "n_workers": workers,
        "evaluators": workers,
        "iterations": project.get("max_iterations", 10_000),
        "patience": patience,
        "program_options": program_options,
        "file_suffix": suffix * (suffix != ".py"),  # the default stands for the seed's own
        "make_writer": writer,
        "population": PopulationConfig(feedback_chars=max(0, shown), patience=watched),
        "metrics": MetricsConfig(
            cascade=cascade,
            retries=max(0, evaluator.get("max_retries", 0 if cascade else 3)),
            conventional=("combined_score",),
            averages=True,
            features=parse_settings(OpenEvolveSettings, settings).feature_dimensions,
            artifacts=os.environ.get("ENABLE_ARTIFACTS", "true").lower() != "false",
        ),
    }
    if evaluator.get("use_llm_feedback", False):
        llm = project.section("llm")
        options["judges"] = _weighted(llm, llm.entries("evaluator_models"), judges_url, {})
        options["review"] = CodeJudgeConfig(
            weight=evaluator.get("llm_feedback_weight", 0.1),
            system=_message(prompt, "evaluator_system_message"),
            template=templates.texts.get("evaluation", ""),
        )
    options |= given
    if options["method"] == "openevolve":
        options["settings"] = settings | given.get("settings", {})
    if project.path and _LITERAL_KEY.search(read_text(project.path)):
        options["hidden"] = [project.path, *given.get("hidden", ())]
    return ProgramRunConfig(**options)


def _method_settings(config: OpenEvolveConfig) -> dict[str, Any]:
    homes = {
        "num_top_programs": config.section("prompt"),
        "num_diverse_programs": config.section("prompt"),
        "diff_based_evolution": config,
    }
    kinds = {"feature_dimensions": list, "feature_bins": object}
    return {
        name: homes.get(name, config.section("database")).get(name, default, kinds.get(name))
        for name, default in vars(OpenEvolveSettings()).items()
    }


def _patience(config: OpenEvolveConfig) -> tuple[int | None, PatienceConfig]:
    if (patience := config.get("early_stopping_patience", kind=int)) is None:
        return None, PatienceConfig()
    metric = config.get("early_stopping_metric", "combined_score")
    threshold = config.get("convergence_threshold", 0.001)
    if patience <= 0:
        return None, PatienceConfig(metric, until=threshold)
    return patience, PatienceConfig(metric, threshold)


def _message(prompt: OpenEvolveConfig, key: str) -> str:
    """Return a system message, which the setting holds or names as a template."""
    text: str = prompt.get(key, key)
    if (folder := _find_templates(prompt)) and os.path.isfile(folder / f"{text}.txt"):
        return read_text(folder / f"{text}.txt")
    return "" if text == key else text


def _find_templates(prompt: OpenEvolveConfig) -> Path | None:
    """Return `template_dir`, which is relative to the config or else to the working folder."""
    if not (name := prompt.get("template_dir", kind=str)):
        return None
    places = [(prompt.path.parent if prompt.path else Path()) / name, Path(name)]
    if not (folder := next(filter(os.path.isdir, places), None)):
        raise prompt.error("template_dir", f"names {places[0]}, which is not a folder")
    return folder


def _read_templates(prompt: OpenEvolveConfig) -> PromptTemplates:
    if not (folder := _find_templates(prompt)):
        return PromptTemplates()
    variations = prompt.get("template_variations", {})
    if not all(isinstance(each, list) and each for each in variations.values()):
        raise prompt.error("template_variations", "must give a list of texts for each name")
    if not prompt.get("use_template_stochasticity", True):
        variations = {name: texts[:1] for name, texts in variations.items()}
    return PromptTemplates.read(folder, variations)


def project_models(
    config: OpenEvolveConfig,
    api_base: str | None = None,
    primary: str | None = None,
    secondary: str | None = None,
    **settings: Any,
) -> dict[Model, float]:
    """Return the project's models with their weights. The other arguments override the config."""
    llm = config.section("llm")
    entries = [] if primary else [*llm.entries("models")]
    for rank, name, weight in (
        ("primary", primary, 1.0),
        ("secondary", secondary, SECONDARY_WEIGHT),
    ):
        if name := name or llm.get(f"{rank}_model", kind=str):
            entries.append(
                OpenEvolveConfig({"name": name, "weight": llm.get(f"{rank}_model_weight", weight)})
            )
    if not entries:
        raise InputError(
            "No model is named. Add llm.models to the config, or give --primary-model."
        )
    return _weighted(llm, entries, api_base, settings)


def _weighted(
    llm: OpenEvolveConfig,
    entries: list[OpenEvolveConfig],
    api_base: str | None,
    settings: Mapping[str, Any],
) -> dict[Model, float]:
    given = {name: value for name, value in settings.items() if value is not None}
    return {_model(llm, entry, api_base, given): entry.get("weight", 1.0) for entry in entries}


def _model(
    llm: OpenEvolveConfig, entry: OpenEvolveConfig, api_base: str | None, given: Mapping[str, Any]
) -> Model:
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


def default_output(start: Path) -> Path:
    return start.parent / DEFAULT


def new_run_folder(output: Path) -> Path:
    return output / f"run-{new_run_dir().name}"


def find_run(checkpoint: Path) -> Path:
    """Return the run that a checkpoint names. An output folder stands for its latest run."""
    journals = checkpoint.glob(f"run-*/{JOURNAL}")
    latest = max(journals, key=lambda journal: journal.stat().st_mtime_ns, default=None)
    return latest.parent if latest else checkpoint


def count_iterations(run: SavedRun) -> int:
    decisions = (entry.decision for entry in run.history)
    return len({d.edit for d in decisions if d.edit is not None and d.author != GRAFT})


def _describe_best(config: OpenEvolveConfig | None, result: Result) -> dict[str, Any]:
    history = read_run(result.run_dir).history
    born = {e.decision.edit: e for e in history if e.decision.kind == "proposed"}
    wins = [decision for decision in result.history if decision.kind == "committed"]
    line = [wins[-1].edit or START if wins else START]
    while line[-1] != START:
        line.append(born[line[-1]].decision.parent or START)
    name = next(iter(result.start))
    said = {**result.final.remarks, **result.metrics} if result.final else {}
    return {
        "id": str(line[0]),
        "generation": len(line) - 1,
        "iteration": line[0],
        "timestamp": born.get(line[0], history[0]).time if history else time.time(),
        "parent_id": str(line[1]) if line[1:] else None,
        "metrics": {name: value for name, value in said.items() if name != MEAN_OBJECTIVE},
        "language": (config and config.get("language", kind=str)) or fence_language(name),
        "saved_at": time.time(),
    }


def write_best(output: Path, config: OpenEvolveConfig | None, result: Result) -> None:
    best, info, name = output / "best", _describe_best(config, result), next(iter(result.start))
    try:
        if isinstance(result.rendered, str):
            result.write_to(best / f"best_program{Path(name).suffix}")
        else:
            shutil.rmtree(best / "best_program", ignore_errors=True)
            result.write_to(best / "best_program")
        (best / "best_program_info.json").write_text(json.dumps(info, indent=2) + "\n")
    except OSError as error:
        raise EvograftError(
            f"{best} could not be written: {error.strerror}. The result is in {result.run_dir}."
        ) from error
