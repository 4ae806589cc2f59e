"""The commands that start or resume a run. Each turns its flags into a config for `build`."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

import evograft.evaluators
from evograft.build.common import BOUNDS, saved_bounds
from evograft.build.eval import pair_prices
from evograft.cli.background import detachable
from evograft.cli.execute import execute_config
from evograft.cli.export import export_flag
from evograft.cli.flags import (
    OPENEVOLVE,
    ROLE_FLAGS,
    Command,
    Flags,
    base_folder,
    config_flags,
    flag,
    inherit_flags,
    locate_paths,
    make_eval_config,
    make_task_config,
    override_file,
    override_saved,
    parse_options,
    run_dir_flag,
    settings_flag,
    task_flags,
)
from evograft.cli.output import PATH, json_flag, run_argument, say
from evograft.config import (
    DEFAULT_ITERATIONS,
    EvalRunConfig,
    ProgramRunConfig,
    TaskRunConfig,
    flag_name,
)
from evograft.core.errors import InputError
from evograft.engine.budget import CAPS
from evograft.engine.result import read_run

_LOG_LEVELS = click.Choice(["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"], case_sensitive=False)
_METRIC_HELP = (
    "What to improve: accuracy, balanced_accuracy, f1, f1_macro, roc_auc, log_loss, rmse, mae or "
    "r2. Default: inferred from the target."
)


def _example(line: str) -> str:
    """Write the end of a command's help. The control character keeps click from wrapping it."""
    return f"\b\nExample:\n  evograft {line} \\\n    --model openai:gpt-6.1-terra --max-cost 2"


def starts_a_run(command: Command) -> Any:
    dry_run = click.option(
        "--dry-run", is_flag=True, help="Show the plan and its cost, with no call."
    )
    return run_dir_flag(dry_run(json_flag(export_flag(detachable(command)))))


def _uses_our_evaluator(command: Command) -> Any:
    """Add the flags of `program`, but for those that describe the user's own evaluator."""
    own: tuple[str, ...] = ("start", "evaluate", "objectives", "private", "frozen", "thresholds")
    own += ("test", "bench", "check_cmd", "held_out_bench", "editable")
    own += ("cases", "allow_shortcuts")
    start = flag(
        "start", "FILE", "A program to start from. Default: a simple one of ours.", type=PATH
    )
    command = settings_flag()(starts_a_run(command))
    return start(config_flags(ProgramRunConfig, leave_out=own)(command))


@click.command(epilog=_example("evolve tickets.csv --start prompt.md"))
@config_flags(TaskRunConfig)
@settings_flag()
@starts_a_run
def evolve(run_dir: Path | None, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Improve a prompt, a folder or an agent on tasks.

    DATA is a file of tasks, such as CSV, JSON Lines or a workbook: each row has an input and its
    right answer, the gold. Without it, the tasks are those of --env. Some tasks are sealed: they
    are kept from the search, and give the final score.
    """
    flags = inherit_flags(locate_paths(flags), run_dir)
    execute_config(make_task_config(flags, run_dir), as_json, dry_run)


@click.command("eval", epilog=_example("eval tickets.csv --start old.md --against new.md"))
@config_flags(EvalRunConfig)
@settings_flag()
@starts_a_run
def evaluate(run_dir: Path | None, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Score a prompt, a folder or an app, or compare two.

    DATA is a file of tasks, as for `evograft evolve`. Every row is used, and nothing is changed.
    Several models give a table of score against cost.
    """
    flags = locate_paths(flags)
    shared = {name: value for name, value in flags.items() if name not in ROLE_FLAGS}
    config = make_eval_config(shared | {"per_model": _split_models(flags)}, run_dir)
    execute_config(config, as_json, dry_run)


def _split_models(flags: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each model's flags. A price or a setting in the file is for the file's own model."""
    context = click.get_current_context()
    in_file = dict(context.default_map or {})
    listed = dict(pair_prices(in_file.get("model", ()), in_file.get("price", ())))
    is_typed = context.get_parameter_source("price") is click.core.ParameterSource.COMMANDLINE
    prices, found = flags["price"] if is_typed or None in listed else (), []
    for model, price in pair_prices(flags["model"], prices):
        own = model if model in listed else next(iter(listed))
        defaults = in_file | {"model": own, "price": listed[own]}
        merged = override_file(flags | {"model": model, "price": price}, defaults)
        found.append({name: merged.get(name) for name in sorted(ROLE_FLAGS)})
    return found


@click.command(epilog=_example("program solver.py evaluator.py"))
@config_flags(ProgramRunConfig)
@settings_flag("config -c", "The file of settings, or an OpenEvolve config.yaml.")
@flag("output -o", "DIR", "Write the best program to DIR/best, as OpenEvolve does.", type=PATH)
@flag("checkpoint", "DIR", "Go on with this run, for --iterations more.", type=PATH)
@flag("primary-model", "NAME", "A model to use in place of those in OpenEvolve's config.yaml.")
@flag("secondary-model", "NAME", "A second model, asked a fifth as often as --primary-model.")
@flag("log-level -l", "LEVEL", "WARNING or above hides the progress.", type=_LOG_LEVELS)
@starts_a_run
def program(
    run_dir: Path | None, checkpoint: Path | None, dry_run: bool, as_json: bool, **flags: Any
) -> None:
    """Improve a program against an evaluator.

    INITIAL is a file or a folder. EVALUATOR is a Python file with evaluate(path), or a command
    that is given the path and prints a JSON object. For a repository, give --test and --bench in
    its place.
    """
    from evograft.integrations import openevolve

    if checkpoint and run_dir:
        raise InputError("--checkpoint and --run-dir both name the run's folder. Give one.")
    flags["base"] = str(base_folder("bench" if flags["bench"] else "evaluator"))
    flags["yaml"] = click.get_current_context().meta.get(OPENEVOLVE)
    if flags["output"] is None and (flags["yaml"] or flags["primary_model"] or checkpoint):
        flags["output"] = openevolve.default_output(flags["initial"])
    if checkpoint:
        run_dir = openevolve.find_run(checkpoint)
    elif flags["output"] and not run_dir:
        run_dir = openevolve.new_run_folder(flags["output"])
    _run_program(
        flags, run_dir, as_json, dry_run, resumed=bool(checkpoint), extend=bool(checkpoint)
    )


@click.command(epilog=_example("ml train.csv --target price"))
@click.argument("table", type=PATH)
@flag("target", "COL", "The column to predict.", required=True)
@flag("metric", "NAME", _METRIC_HELP)
@flag("predict", "FILE", "Rows with no target, for which to write predictions.", type=PATH)
@flag("id", "COL", "The column that names each row of the predictions. Candidates do not see it.")
@task_flags("group")
@flag(
    "time", "COL", "Seal the rows that are latest by this column, unless `none`. Default: inferred."
)
@task_flags("sheet")
@_uses_our_evaluator
def ml(**flags: Any) -> None:
    """Improve a pipeline that predicts a column of a table.

    TABLE is a file such as CSV, Parquet or a workbook. --seed also draws the split.
    """
    _run_with_our_evaluator("ml_evaluator", **flags, arguments={"seed": flags["seed"]})


@click.command(epilog=_example("quant prices.csv"))
@click.argument("prices", type=PATH)
@flag("cost", "BPS", "The cost of a trade, in basis points. Default: 10.", type=float)
@flag("borrow", "BPS", "The cost of shorts, in basis points a year. Default: 50.", type=float)
@flag("risk-free", "BPS", "What cash earns, in basis points a year. Default: 0.", type=float)
@flag("leverage", "X", "The cap on the sum of absolute weights. Default: 1.", type=float)
@flag("delay", "ROWS", "The rows from a decision to its trade. Default: 1.", type=int)
@flag("folds", "N", "The number of walk-forward folds. Default: 5.", type=int)
@flag("gap", "ROWS", "The rows between what fit() sees and its fold. Default: 5.", type=int)
@flag("date-format", "FORMAT", "How the dates are written, such as %d/%m/%Y. Default: inferred.")
@task_flags("sheet")
@_uses_our_evaluator
def quant(**flags: Any) -> None:
    """Evolve a trading strategy on a file of prices.

    PRICES has a date and a column for each asset, or the columns date, ticker and close, or one
    asset's open, high, low and close. Its last fifth is sealed, and scored once at the end.
    """
    _run_with_our_evaluator("quant_evaluator", **flags, arguments={})


@click.command()
@run_argument
@config_flags(TaskRunConfig, ProgramRunConfig, only_resumable=True)
@json_flag
@export_flag
@detachable
def resume(run_dir: Path, as_json: bool, **flags: Any) -> None:
    """Go on with a stopped run, or extend a finished one.

    RUN is the run's folder. A flag that is left out keeps its value. To extend a run, raise a
    limit: each is a total over all resumes.
    """
    if (command := read_run(run_dir).command) is None:
        raise InputError(
            f"{run_dir} was not started from the command line, so its functions are not here. "
            "To resume it, make the same Python call again with that run_dir."
        )
    changed = {name: value for name, value in flags.items() if value not in (None, ())}
    on_tasks = EvalRunConfig if "per_model" in command else TaskRunConfig
    config = ProgramRunConfig if "initial" in command else on_tasks
    if foreign := sorted(changed.keys() - {flag_name(each) for each, _ in config.options()}):
        raise InputError(f"--{foreign[0].replace('_', '-')} does not apply to this kind of run.")
    flags = override_saved(command, changed)
    if config is ProgramRunConfig:
        _run_program(flags, run_dir, as_json, resumed=True)
    elif config is EvalRunConfig:
        roles = {name: flags.pop(name) for name in changed if name in ROLE_FLAGS}
        if "price" in roles:
            pair_prices(flags["per_model"], [roles["price"]])
        flags["per_model"] = [override_saved(each, roles) for each in flags["per_model"]]
        execute_config(make_eval_config(flags | {"resumed": True}, run_dir), as_json)
    else:
        execute_config(make_task_config(flags | {"resumed": True}, run_dir), as_json)


@click.command()
@task_flags("method", "lockstep")
@run_dir_flag
@json_flag
def demo(method: str | None, lockstep: bool | None, run_dir: Path | None, as_json: bool) -> None:
    """Try a method offline, with a simulated or tiny model.

    A learner first builds its tiny model, which takes about a minute, in .evograft/demo-models.
    """
    from evograft.demos import demo_config

    options = {"asynchronous": False} if lockstep else {}
    config = demo_config("default" if method is None else method, run_dir=run_dir, **options)
    say(config.demo_caveat)
    execute_config(config, as_json)


def _run_with_our_evaluator(
    evaluator: str,
    arguments: Flags,
    start: Path | None,
    run_dir: Path | None,
    dry_run: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """The flags that are no options of a run are arguments of the function `evaluator`."""
    options = {flag_name(each) for each, _ in ProgramRunConfig.options()}
    arguments |= {name: flags.pop(name) for name in [*flags] if name not in options}
    given = {name: value for name, value in arguments.items() if value is not None}
    flags |= {"initial": start or "", "evaluator": evaluator, "exam": given}
    _run_program(flags, run_dir, as_json, dry_run)


def _run_program(
    flags: Flags,
    run_dir: Path | None,
    as_json: bool,
    dry_run: bool = False,
    *,
    resumed: bool = False,
    extend: bool = False,
) -> None:
    """With `extend`, the iterations that are asked for add to those that the run has done."""
    from evograft.integrations import openevolve

    if os.path.isdir(flags.get("embedder") or ""):
        flags["embedder"] = os.path.abspath(flags["embedder"])  # noqa: PTH100
    options = parse_options(ProgramRunConfig, flags | {"start_file": flags["initial"] or None})
    options |= {"run_dir": run_dir, "resumed": resumed}
    if (arguments := flags.get("exam")) is not None:
        options["evaluate"] = getattr(evograft.evaluators, flags["evaluator"])(**arguments)
        options["start"] = options["start"] if flags["initial"] else options["evaluate"].start
    if output := flags.get("output"):
        options["hidden"] = [Path(output)]
    project = openevolve.OpenEvolveConfig.read(Path(flags["yaml"])) if flags.get("yaml") else None
    names = flags.get("primary_model"), flags.get("secondary_model")
    if not options.keys() & {"model", "reflector"} and (project or names[0]):
        url, tokens, price = (
            options.pop(name, None) for name in ("api_base", "reply_tokens", "price")
        )
        options["model"] = openevolve.project_models(
            project or openevolve.OpenEvolveConfig({}), url, *names, max_tokens=tokens, price=price
        )
    elif any(names):
        raise InputError("Give either --model, or --primary-model and --secondary-model.")
    if (project or extend) and run_dir and not options.keys() & BOUNDS:
        # The project's own iterations, or those of an extension, must not lift the run's caps.
        saved = {k: v for k, v in saved_bounds(run_dir).items() if k in CAPS or not extend}
        options |= saved | {"command": options["command"] | saved}
    if project:
        config = openevolve.project_config(project, flags.get("api_base"), **options)
    else:
        config = ProgramRunConfig(**options)
    if extend and run_dir:
        more = DEFAULT_ITERATIONS if config.iterations is None else config.iterations
        config = replace(config, iterations=openevolve.count_iterations(read_run(run_dir)) + more)
    level = project.get("log_level", "INFO") if project else "INFO"
    quiet = (flags.get("log_level") or level).upper() not in ("DEBUG", "INFO")
    if project and (warning := project.warning()):
        say(warning)
    export = partial(openevolve.write_best, Path(output), project) if output else None
    execute_config(config, as_json, dry_run, quiet=quiet, export=export)
