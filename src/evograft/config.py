"""Every option of a run, declared once.

The arguments of `evolve` and `evolve_program`, the commands' flags, the keys of `evograft.toml`,
the MCP server's settings, what `evograft resume` may change and what a resumed run has to keep are
all derived from these fields. To add an option, add a field and read it in `build/`.
"""

from __future__ import annotations

import inspect
import json
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, MISSING, Field, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from evograft.core.errors import UNBOUNDED, InputError, check_number
from evograft.core.evaluation import DEFAULT_THRESHOLDS, Direction
from evograft.core.paths import user_path
from evograft.core.text import as_list

if TYPE_CHECKING:
    from evograft.agents.solvers import SolverWrapper
    from evograft.core.protocols import Executor, Strategy
    from evograft.core.task import Task
    from evograft.engine.run import Event
    from evograft.evaluators.results import MetricsConfig
    from evograft.methods.base import Method
    from evograft.models import Price
    from evograft.operators.program_evaluation import CodeJudgeConfig
    from evograft.sandbox.settings import Sandbox
    from evograft.search.population import PopulationConfig
    from evograft.strategies.program import Program

PathLike = str | os.PathLike[str]

DEFAULT_CALLS = 600  # for a run on tasks that is given no limit
DEFAULT_ITERATIONS = 100  # the same for a program
DEFAULT_LABELS = 40  # sealed answers that the user is asked to label
DEFAULT_MODEL = "local:HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_START = "You are a helpful assistant."
SETTINGS_FILE = "evograft.toml"
MAX_TASKS = 1_000_000
MAX_WORKERS = 1_024
MODEL_SPECS = (
    "The model, as PROVIDER:NAME, claude-code or codex. The providers are openai, anthropic, "
    "gemini, openrouter, ollama, azure, bedrock, vertex, local, vllm and any that you install."
)
_MODEL_HELP = f"{MODEL_SPECS} Default: {DEFAULT_MODEL}."
_COUNT, _AMOUNT = (1, UNBOUNDED), (1e-9, UNBOUNDED)


@dataclass(frozen=True)
class Option:
    """How one field of a config appears on the command line, and what it accepts."""

    metavar: str
    help: str  # it may end with "Default: ...", where the field's own default does not say
    flag: str = ""  # if it is not the field's name; a short form may follow, as in "iterations -i"
    parse: Callable[[Any], Any] | None = None  # from the flag's value to the field's
    span: tuple[float, float] | None = None  # the least and the greatest number
    positional: bool = False
    repeatable: bool = False
    path: bool = False  # relative to `evograft.toml`, and saved as an absolute path
    resume: bool = False  # `evograft resume` may change it
    identity: str = ""  # the name under which a resumed run has to keep its value


def option(default: Any, metavar: str, help: str, **details: Any) -> Any:
    """Declare a field that is also a flag. `details` are the other fields of `Option`."""
    return field(default=default, metadata={"option": Option(metavar, help, **details)})


def internal(default: Any) -> Any:
    """Declare a field that the commands and integrations set, and `evolve` does not accept."""
    return field(default=default, metadata={"internal": True})


def flag_name(each: Field[Any]) -> str:
    """Return a field's key in `evograft.toml` and in a saved command."""
    named = each.metadata["option"].flag if "option" in each.metadata else ""
    return named.split()[0] if named else each.name


def value_type(each: Field[Any]) -> type:
    """Return the type of a flag's values, from the first alternative of the field's annotation."""
    name = str(each.type).split(" | ")[0].removeprefix("Sequence[").removesuffix("]")
    return {"bool": bool, "int": int, "float": float}.get(name, str)


def check_function(name: str, function: Any, *parameters: str) -> None:
    """Raise `InputError` unless `function` can be called with those positional arguments."""
    call = f"{name}({', '.join(parameters)})"
    if not callable(function):
        raise InputError(f"{name} must be a function, {call}, not {function!r:.60}.")
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError as error:
        raise InputError(f"{name} is called as {call}, which it cannot take: {error}.") from None
    except ValueError:
        return  # some built-in functions have no signature


def parse_assignments(given: Iterable[str]) -> dict[str, Any]:
    """Read `NAME=VALUE` pairs. A value is read as TOML or JSON, or else as the text that it is."""
    import tomllib

    settings: dict[str, Any] = {}
    for each in given:
        name, equals, value = map(str.strip, each.partition("="))
        if not equals:
            raise InputError(f"A setting is NAME=VALUE, like rounds=3, not {each!r:.60}.")
        found = value
        with suppress(ValueError, RecursionError):
            found = json.loads(value) if value.startswith(("{", "[")) else value
        with suppress(ValueError, RecursionError):
            found = tomllib.loads(f"value = {value}")["value"]
        settings[name.replace("-", "_")] = found
    return settings


def parse_price(text: str) -> Price:
    from evograft.models import Price

    try:
        rates = [*map(float, text.split(","))]
    except ValueError:
        rates = []
    if not 2 <= len(rates) <= 4:
        raise InputError(
            f"--price takes dollars per million input and output tokens, like 0.5,2, not {text!r}. "
            "The prices of cache reads and writes may follow."
        )
    return Price(*rates)


def role_settings(role: str) -> Any:
    """Declare the settings of a role's model, which are passed to its provider."""

    def parse(given: Iterable[str]) -> dict[str, Any]:
        if "api_key" in (settings := parse_assignments(given)):
            raise InputError(
                f"The {role}'s key would be saved with the command. Export it, and name the "
                "variable: api_key_env=NAME."
            )
        return settings

    about = "base_url, api_key_env, price, temperature or reasoning_effort"
    return option(
        None, "NAME=VALUE", f"A setting of --{role}, such as {about}.",
        flag=f"{role}_setting", parse=parse, repeatable=True, resume=True,
    )  # fmt: skip


def _parse_objectives(given: Sequence[str]) -> dict[str, str]:
    objectives = {}
    for text in given:
        direction, _, name = text.partition(":")
        if direction not in ("max", "min") or not name:
            raise InputError(f"--objective is like max:accuracy or min:seconds, not {text!r}.")
        objectives[name] = direction
    return objectives


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The options of every run. `TaskRunConfig` and `ProgramRunConfig` add those of each kind."""

    goal: str = option(
        "", "TEXT", "What the prompt or program is for, in a sentence. It is also a judge's rubric."
    )
    frozen: Iterable[str] = option(
        (), "GLOB", "Files of a folder that may not be edited, as in .gitignore.", repeatable=True
    )

    # Models
    model: Any = option(None, "SPEC", _MODEL_HELP)
    model_settings: Mapping[str, Any] | None = role_settings("model")
    reflector: Any = option(
        None, "SPEC", "The model that writes the edits. Default: --model.", resume=True
    )
    reflector_settings: Mapping[str, Any] | None = role_settings("reflector")
    api_base: str | None = option(
        None, "URL", "The address of the server for the OpenAI-compatible models.", resume=True
    )
    reply_tokens: int | None = option(
        None, "N",
        "The most tokens in one reply of --model. Default: a limit that adapts, or 256 or fewer "
        "for a local model.",
        resume=True,
    )  # fmt: skip
    price: Price | None = option(
        None, "IN,OUT",
        "What --model costs, in US dollars per million input and output tokens. The prices of "
        "cache reads and writes may follow.",
        parse=parse_price, resume=True,
    )  # fmt: skip

    # Limits
    max_calls: int | None = option(
        None, "N",
        f"The most calls for the whole run. Default: {DEFAULT_CALLS} for evolve, if it has no "
        "other limit.",
        span=_COUNT, resume=True,
    )  # fmt: skip
    max_tokens: int | None = option(
        None, "N", "The most tokens for the whole run.", span=_COUNT, resume=True
    )
    max_cost: float | None = option(
        None, "USD", "The most US dollars for the whole run.", span=_AMOUNT, resume=True
    )
    max_seconds: float | None = option(
        None, "S", "The most seconds for the whole run.", span=_AMOUNT, resume=True
    )
    patience: int | None = option(
        None, "N", "Stop after N rounds, or N iterations of a program, with no gain.",
        span=_COUNT, resume=True,
    )  # fmt: skip
    call_timeout: float | None = option(
        None, "S",
        "The seconds after which a call is abandoned. Default: 600 with no model request in "
        "progress.",
        span=_AMOUNT, resume=True,
    )  # fmt: skip

    # The search
    method: str | Method = option(
        "default", "NAME", "The method, of those that `evograft methods` lists."
    )
    settings: Mapping[str, Any] | None = option(
        None, "NAME=VALUE", "A setting of the method. `evograft methods NAME` lists them.",
        flag="setting", parse=parse_assignments, repeatable=True,
    )  # fmt: skip
    proposer: str | None = option(
        None, "KIND",
        "What writes an edit: model, in one reply, or agent, which works on a copy with tools. "
        "Default: model, or agent for a large program.",
        identity="proposer",
    )  # fmt: skip
    proposer_steps: int = option(
        40, "N", "The most model calls of evograft's own agent for one proposal.",
        span=(1, 1_000), resume=True,
    )  # fmt: skip
    seed: int = option(
        0, "N", "The random seed of the split and the search.", span=(0, 2**64), identity="seed"
    )
    asynchronous: bool = option(
        True, "", "Work in batches, so that the run can be repeated. It is slower.",
        flag="lockstep", parse=operator.not_,
    )  # fmt: skip

    # The sandbox. The options after `sandbox` override the fields of a `Sandbox` given there.
    sandbox: Sandbox | str | None = option(
        None, "LEVEL",
        "How code is confined: bubblewrap, landlock, seatbelt, or process for not at all. "
        "Default: the strongest that works here.",
    )  # fmt: skip
    timeout: float | None = option(
        None, "S",
        "The seconds for one job in the sandbox. Default: 300, or 30 for an agent's code.",
        resume=True,
    )  # fmt: skip
    memory: float | None = option(
        None, "MB", "The memory for one job in the sandbox. Default: 4096.", resume=True
    )
    allow_read: Sequence[PathLike] = option(
        (), "PATH", "Let the sandbox read this path.", repeatable=True, path=True, resume=True
    )
    allow_write: Sequence[PathLike] = option(
        (), "PATH", "Let the sandbox write to this path.", repeatable=True, path=True, resume=True
    )
    allow_network: bool = option(False, "", "Let the sandbox use the network.")
    pass_env: Sequence[str] = option(
        (), "NAME", "Pass an environment variable to the sandbox.", repeatable=True, resume=True
    )

    # Where it runs
    executor: str | Executor = option(
        "threads", "NAME", "Where calls run: threads, or ray.", resume=True
    )
    pool: Sequence[str] = option(
        (), "POOL.NAME=N", "A setting of one of Ray's pools, such as evaluations.cpus=4.",
        repeatable=True, resume=True,
    )  # fmt: skip
    ship: Sequence[PathLike] = option(
        (), "PATH", "A file or folder to copy to the nodes of a Ray cluster.",
        repeatable=True, path=True, resume=True,
    )  # fmt: skip
    run_dir: PathLike | None = None
    on_event: Callable[[Event], None] | None = None

    command: Mapping[str, Any] | None = internal(None)  # the flags to save for `evograft resume`
    resumed: bool = internal(False)  # the start is then the saved one: its file may have changed
    demo_caveat: str = internal("")  # says what is simulated; a demo's split is not recorded

    def __post_init__(self) -> None:
        """Accept a list as one value, any iterable or None, and a command or a file as a path."""
        for each, declared in self.options():
            value = getattr(self, each.name)
            if declared.repeatable and not declared.parse:
                value = each.default if value is None else tuple(as_list(value))
            elif str(each.type) == "str | None" and isinstance(value, os.PathLike):
                value = os.fspath(value)
            object.__setattr__(self, each.name, value)

    @classmethod
    def options(cls) -> Iterator[tuple[Field[Any], Option]]:
        """Yield each field that is also a flag."""
        return (
            (each, each.metadata["option"]) for each in fields(cls) if "option" in each.metadata
        )

    @classmethod
    def parse_flags(cls, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments that a command's flags stand for, leaving out those not given."""
        arguments = {}
        for each in fields(cls):
            value = flags.get(flag_name(each)) if each.metadata else None
            is_empty = value in (None, (), []) or (value == "" and each.default == ())
            if is_empty or (value is False and each.default is not None):
                continue
            parse = each.metadata["option"].parse if "option" in each.metadata else None
            arguments[each.name] = parse(value) if parse else value
        return arguments

    def changed(self, *names: str) -> list[str]:
        """Return those of the named options that are not at their defaults."""
        defaults = {each.name: each.default for each in fields(self)}
        return [name for name in names if getattr(self, name) != defaults[name]]

    def check(self) -> None:
        """Raise `InputError` for a number out of its span, or a value of the wrong type."""
        for each, declared in self.options():
            if (value := getattr(self, each.name)) is None and each.default is None:
                continue
            if declared.span:
                check_number(each.name, value, *declared.span, whole=value_type(each) is int)
            if value_type(each) is bool and value not in (True, False):
                raise InputError(f"{each.name} must be True or False, not {value!r:.60}.")
            is_text = isinstance(value, str) or (each.name == "env" and callable(value))
            if each.type == "str | None" and not is_text:
                raise InputError(f"{each.name} must be a text, not {value!r:.60}.")

    def identity(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values that a resumed run has to keep, given those that it has recorded.

        A run that was saved before an option existed counts as having used its default.
        """
        return {
            declared.identity: getattr(self, each.name)
            for each, declared in self.options()
            if declared.identity
            and (not recorded or declared.identity in recorded or self.changed(each.name))
        }

    def with_inferred(self, **values: Any) -> Self:
        """Return a copy with values that were worked out, which the saved command keeps too."""
        keys = {each.name: flag_name(each) for each in fields(self)}
        saved = {keys[name]: value for name, value in values.items()}
        return replace(self, **values, command=self.command and {**self.command, **saved})

    @property
    def folder(self) -> Path:
        """The run's folder. `build` chooses one first, if none was given."""
        return user_path(self.run_dir or "")


@dataclass(frozen=True)
class TaskRunConfig(RunConfig):
    """The options of `evolve` and `evograft evolve`."""

    tasks: Iterable[Task] | PathLike = option(
        (),
        "DATA",
        "A file of tasks, or a Hugging Face folder.",
        flag="data",
        positional=True,
        path=True,
    )
    reward: Callable[[Task, str], Any] | str | None = option(
        None, "NAME",
        "The scorer: auto, exact, contains, number, near, f1, choice, math, date, set, assert, "
        "regex, json or judge. Default: inferred from the gold.",
        flag="score",
    )  # fmt: skip
    _: KW_ONLY

    # Your own functions and objects, in place of those that the options below would make
    run: Any = None
    propose: Any = None
    agent: Any = None
    strategy: Strategy | None = None
    policies: Mapping[str, Any] | None = None

    # Tasks
    prompt: str | None = option(None, "COL", "The column of inputs. Default: inferred.")
    gold: str | None = option(None, "COL", "The column of right answers. Default: inferred.")
    send: Sequence[str] = option(
        (), "COL", "Send this column to the model too. --dry-run lists those that are sent.",
        repeatable=True,
    )  # fmt: skip
    withhold: Sequence[str] = option(
        (), "COL", "Do not send this column to the model.", repeatable=True
    )
    gold_is: str | None = option(
        None, "KIND",
        "How the gold of a multiple-choice task names its option: label, text, index0 or index1. "
        "Default: inferred.",
    )  # fmt: skip
    group: str | None = option(
        None, "COL",
        "Rows with the same value in this column are sealed together. `none` turns that off. "
        "Default: inferred.",
    )  # fmt: skip
    weight: str | None = option(None, "COL", "The column that says how much each row counts.")
    slices: Sequence[str] = option(
        (), "COL", "Report a score for each value of this column.", flag="slice", repeatable=True
    )
    sheet: str | None = option(
        None, "NAME", "The sheet of a workbook, or the split of a Hugging Face folder."
    )
    held_out: Iterable[Task] | PathLike | None = option(
        None, "FILE", "A file of tasks to seal, in place of a share of DATA.", path=True
    )
    held_out_frac: float = option(
        0.3, "SHARE", "The share of the tasks to seal, for the final score."
    )

    # Goals beyond the mean
    must_pass: Iterable[Task] | PathLike | None = option(
        None, "FILE", "A file of tasks that the result may not break.", path=True
    )
    minimize: str | None = option(
        None, "length|cost", "Look for the shortest or the cheapest version that scores no worse."
    )
    margin: float = option(
        0.05, "X", "With --minimize, the loss of score that still counts as no worse.",
        span=(0.001, 0.5),
    )  # fmt: skip

    # What evolves, and how it is used
    start: PathLike | None = option(
        None, "TEXT|FILE|FOLDER", f'What to improve. Default: "{DEFAULT_START}"'
    )
    from_run: PathLike | None = option(
        None, "RUN", "Start from an earlier run, with its split, its edits and its options.",
        flag="from", path=True,
    )  # fmt: skip
    protect: Sequence[str] = option((), "TEXT", "Text that no edit may touch.", repeatable=True)
    template: str | None = option(
        None, "SYNTAX",
        "The syntax of the start's slots: jinja, mustache, format or plain. Default: detected.",
    )  # fmt: skip
    prompt_role: str | None = option(
        None, "ROLE",
        "Send the prompt as the system or the user message. Default: system, or user for a local "
        "model.",
    )  # fmt: skip
    examples: bool | None = option(
        None, "",
        "Whether failed rows may become worked examples. Use --no-examples if the prompt must not "
        "quote your data. Default: yes, except for an app or an agent.",
    )  # fmt: skip
    solver: str | SolverWrapper | None = option(
        None, "NAME", "Answer every task with self-refine, reflexion or ttt."
    )
    run_cmd: str | None = option(
        None, "CMD",
        "The command of your app. It runs in a copy of the start, reads a task on standard input "
        "and prints the answer.",
        identity="--run-cmd",
    )  # fmt: skip
    replace_model: bool = option(
        False, "", "Answer the requests of --run-cmd with --model, whichever model they name.",
        identity="--replace-model",
    )  # fmt: skip
    choices: Sequence[str] = option(
        (), "A,B,...", "Every label or letter that a reply may pick. It implies `--score choice`.",
        repeatable=True,
    )  # fmt: skip
    score_cmd: str | None = option(
        None, "CMD",
        "Your own scorer: a command that reads a task, its answer and its folder as JSON, and "
        "prints a reward from 0 to 1.",
    )  # fmt: skip

    # Further models, which are the reflector by default
    judge: Any = option(
        None, "SPEC",
        "The model that grades answers. It implies `--score judge`. Default: --reflector.",
    )  # fmt: skip
    judge_settings: Mapping[str, Any] | None = role_settings("judge")
    labels: Any = option(
        None, "FILE", "A file of answers that you have labelled, to correct the judge by.",
        path=True,
    )  # fmt: skip
    label_count: int = DEFAULT_LABELS  # how many are asked for, if `labels` is a function
    teacher: Any = option(
        None, "SPEC", "The model that a learner learns from. Default: --reflector.", resume=True
    )
    teacher_settings: Mapping[str, Any] | None = role_settings("teacher")
    trainer_settings: Mapping[str, Any] | None = option(
        None, "NAME=VALUE",
        "A setting of a learner's training, such as processes, fsdp or checkpointing.",
        flag="trainer_setting", parse=parse_assignments, repeatable=True, resume=True,
    )  # fmt: skip

    # An agent with tools
    env: str | None = option(
        None,
        "NAME|FILE|URL",
        "An agent's environment: FILE.py, an OpenEnv server's URL, shop, crafting, website, "
        "bfcl, textworld, reasoning-gym:NAME or gym:ID.",
        resume=True,
    )
    mcp: Sequence[str] = option(
        (), "CMD|URL", "An MCP server whose tools the agent may use.", repeatable=True, resume=True
    )
    max_steps: int | None = option(
        None,
        "N",
        "The most model calls of an agent for one task. Default: the environment's, or 20.",
    )
    tool_calls: str | None = option(
        None, "HOW", "How the agent calls tools: native or text. Default: native, if the model can."
    )
    context: str | None = option(
        None, "NAME",
        "What the agent is shown of its earlier steps: linear, thinking, clipping or memory. "
        "Default: linear.",
    )  # fmt: skip
    window: int | None = option(None, "N", "The most tokens in one of the agent's requests.")
    evolve_descriptions: bool = option(
        False, "", "Evolve the descriptions of the agent's tools and their parameters too."
    )
    user_turns: str | None = option(
        None, "COL", "The column of the user's later messages in a conversation."
    )
    user_scenario: str | None = option(
        None, "COL", "The column that tells a model how to play the user. The agent never sees it."
    )
    user: Any = option(None, "SPEC", "The model that plays the user. Default: --reflector.")
    user_settings: Mapping[str, Any] | None = role_settings("user")

    # Limits
    rounds: int | None = option(
        None, "N", "Stop after N rounds, each of as many proposals as there are --workers.",
        span=_COUNT, resume=True,
    )  # fmt: skip
    target_reward: float | None = option(
        None, "X", "Stop once the score on unsealed tasks reaches this.", span=(0, 1), resume=True
    )
    n_workers: int | None = option(
        None, "N",
        "How many calls to make at once. Default: 8, or 16 for a local model and 64 for vllm.",
        flag="workers", span=(1, MAX_WORKERS), resume=True,
    )  # fmt: skip
    max_concurrency: int | None = option(
        None, "N", "The most calls in flight, if not as many as --workers.",
        span=(1, MAX_WORKERS), resume=True,
    )  # fmt: skip

    start_file: str | None = internal(None)  # where `start` was read from
    is_folder: bool = internal(False)  # `start` is then its path
    run_base: str = internal(".")  # the folder that paths in `run_cmd` are relative to
    score_base: str = internal(".")  # the same for `score_cmd`
    is_audit: bool = internal(False)  # the run only grades `labels`
    answer_column: str | None = internal(None)  # of those
    label_column: str | None = internal(None)
    measures_only: bool = internal(False)  # it is one variant of an eval, so nothing is split

    @property
    def needs_tool_agent(self) -> bool:
        return bool(self.env or self.mcp or self.user_turns or self.user_scenario)


@dataclass(frozen=True, kw_only=True)
class EvalRunConfig(TaskRunConfig):
    """The options of `evaluate` and `evograft eval`. Those that only steer a search are hidden."""

    start: PathLike | None = option(
        None, "TEXT|FILE|FOLDER", f'What to measure. Default: "{DEFAULT_START}"'
    )
    against: PathLike | None = option(
        None, "TEXT|FILE|FOLDER", "A second version, to compare with --start."
    )
    model: Any = option((), "SPEC", _MODEL_HELP, repeatable=True)
    price: Any = option(
        (), "IN,OUT",
        "What each --model costs, in order, in US dollars per million input and output tokens.",
        repeatable=True,
    )  # fmt: skip
    reflector: Any = option(
        None, "SPEC",
        "The model that judges or plays the user, unless another is named. Default: --model.",
        resume=True,
    )  # fmt: skip
    fail_under: float | None = option(
        None, "X",
        "Exit with 1 if a score is below this. With --against, that version's score counts.",
        span=(0, 1),
    )  # fmt: skip

    per_model: Sequence[Mapping[str, Any]] = internal(())  # each model's own options
    starts: Sequence[Mapping[str, Any]] = internal(())  # what a resumed run had inferred for each

    @classmethod
    def options(cls) -> Iterator[tuple[Field[Any], Option]]:
        return (pair for pair in super().options() if pair[0].name in _EVAL_OPTIONS)


_EVAL_OPTIONS = {
    "tasks", "reward", "start", "against", "fail_under", "goal", "frozen", "seed", "asynchronous",
    "prompt", "gold", "send", "withhold", "gold_is", "group", "weight", "slices", "sheet",
    "template", "prompt_role", "solver", "run_cmd", "replace_model", "choices", "score_cmd",
    "model", "model_settings", "reflector", "reflector_settings", "judge", "judge_settings",
    "api_base", "reply_tokens", "price", "env", "mcp", "max_steps", "tool_calls", "context",
    "window", "max_calls", "max_tokens", "max_cost", "max_seconds", "call_timeout", "n_workers",
    "max_concurrency", "sandbox", "timeout", "memory", "allow_read", "allow_write",
    "allow_network", "pass_env", "executor", "pool", "ship", "user_turns", "user_scenario", "user",
    "user_settings",
}  # fmt: skip


@dataclass(frozen=True)
class ProgramRunConfig(RunConfig):
    """The options of `evolve_program`, and of `evograft program`, `ml` and `quant`."""

    start: PathLike | Program = option(
        MISSING, "INITIAL", "A file or a folder.", flag="initial", parse=user_path,
        positional=True, path=True,
    )  # fmt: skip
    evaluate: Any = option(
        (), "EVALUATOR", "A Python file or a command.", flag="evaluator", positional=True
    )
    _: KW_ONLY

    # A repository's own commands, in place of an evaluator
    test: str | None = option(
        None, "CMD",
        "The command that runs a repository's tests, which every candidate has to pass.",
    )  # fmt: skip
    bench: str | None = option(
        None, "CMD", "The command to make faster. What it prints has to stay the same."
    )
    check_cmd: str | None = option(
        None, "CMD", "A command that checks what --bench prints, if that may change.", flag="check"
    )
    held_out_bench: str | None = option(
        None, "CMD", "A benchmark with other inputs, which only the final evaluation runs."
    )
    editable: Sequence[str] = option(
        (), "FILE", "Allow edits to an untracked file, or one frozen by --bench.", repeatable=True
    )

    objectives: Mapping[str, Direction] | None = option(
        None, "max:NAME|min:NAME",
        "A metric to maximise or minimise. The first decides the winner.",
        flag="objective", parse=_parse_objectives, repeatable=True,
    )  # fmt: skip
    private: Iterable[str] = option(
        (), "NAME",
        "A metric, an artifact or a pattern of frozen files that no model is shown.",
        repeatable=True,
    )  # fmt: skip
    thresholds: Sequence[float] = option(
        DEFAULT_THRESHOLDS, "X",
        "The score that passes a stage of an evaluator. Default: 0.5, 0.75 and 0.9.",
        flag="threshold", repeatable=True,
    )  # fmt: skip
    repeats: int = option(
        3, "N", "How often a new best program is evaluated again, in case its score was luck.",
        span=(0, 1_000), identity="repeats",
    )  # fmt: skip
    cases: PathLike | Iterable[Any] | None = option(
        None, "FILE",
        "A file of rows on which the evaluator scores a program, one by one. Some are sealed.",
        path=True,
    )  # fmt: skip
    allow_shortcuts: Iterable[str] = option(
        (), "KIND", "Turn off one check for cheating: caching, inputs, nan or tolerance.",
        flag="allow_shortcut", repeatable=True,
    )  # fmt: skip
    repair_start: bool = option(
        False, "", "If the start fails its evaluation, have the model repair it."
    )
    notes: PathLike | Iterable[PathLike] = option(
        (), "PATH", "Notes, papers or an earlier run, for a method that has a memory.",
        repeatable=True, path=True,
    )  # fmt: skip
    embedder: str | Callable[[list[str]], Any] | None = option(
        "auto", "MODEL",
        "The model that searches the notes: a Hugging Face id, a folder, or none for keywords.",
        parse=lambda name: None if name.lower() == "none" else name,
    )  # fmt: skip
    evolve_prompts: bool = option(
        False, "", "Also evolve the guidance in the prompts that ask for programs.",
        identity="evolve_prompts",
    )  # fmt: skip

    # Limits
    iterations: int | None = option(
        None, "N",
        f"How many programs to ask the model for. Default: {DEFAULT_ITERATIONS} if there is no "
        "other limit, and fewer with an agent.",
        flag="iterations -i", span=(0, UNBOUNDED), resume=True,
    )  # fmt: skip
    target_score: float | None = option(
        None, "X", "Stop once the best program reaches this score.",
        flag="target_score -t", resume=True,
    )  # fmt: skip
    n_workers: int = option(
        4, "N", "How many calls to make at once.",
        flag="workers", span=(1, MAX_WORKERS // 2), resume=True,
    )  # fmt: skip
    evaluators: int | None = option(
        None, "N",
        "How many evaluations to run at once. Use 1 if they measure time. Default: --workers, up "
        "to the number of cores.",
        span=(1, MAX_WORKERS // 2), resume=True,
    )  # fmt: skip

    base: str = internal(".")  # the folder that paths in `evaluate` are relative to
    hidden: Sequence[Path] = internal(())  # files that no candidate may read
    # What an OpenEvolve project can set besides
    metrics: MetricsConfig | None = internal(None)
    population: PopulationConfig | None = internal(None)
    program_options: Mapping[str, Any] | None = internal(None)
    judges: Any = internal(None)
    review: CodeJudgeConfig | None = internal(None)
    file_suffix: str = internal("")
    make_writer: Callable[..., Any] | None = internal(None)
