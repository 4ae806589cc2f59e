"""`evograft eval`, which measures prompts and models with no search."""

from pathlib import Path
from typing import Any

import click

from evograft.build.eval import pair_prices
from evograft.cli.execute import execute_config
from evograft.cli.flags import ROLE_FLAGS, config_flags, override_file, settings_flag
from evograft.cli.run import SETTINGS_HELP, locate_paths, make_eval_config, starts_a_run
from evograft.config import EvalRunConfig


@click.command("eval")
@config_flags(EvalRunConfig)
@settings_flag("config", SETTINGS_HELP)
@starts_a_run
def evaluate(run_dir: Path | None, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Measure a prompt, a folder or an app on every row, or compare two, with no search.

    DATA is a file of tasks, as for `evograft evolve`. Several models give a table of score
    against cost.
    """
    flags = locate_paths(flags)
    shared = {name: value for name, value in flags.items() if name not in ROLE_FLAGS}
    execute_config(
        make_eval_config(shared | {"per_model": _split_models(flags)}, run_dir), as_json, dry_run
    )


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
