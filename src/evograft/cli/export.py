"""`evograft export` and the flag `--export`, which send a run to MLflow or OpenTelemetry."""

from pathlib import Path

import click

from evograft.cli.output import (
    command_line,
    json_flag,
    put_either,
    run_argument,
    say,
)
from evograft.core.errors import EvograftError, InputError
from evograft.core.text import format_count

_EXPORTS = "evograft.exports"  # a key of the context's `meta`
_TARGETS = click.Choice(["mlflow", "otel"], case_sensitive=False)


@click.command()
@run_argument
@click.option("--to", "target", type=_TARGETS, required=True, help="Where to send the run.")
@click.option("--content", is_flag=True, help="For otel: add the text of tasks and replies.")
@click.option("--again", is_flag=True, help="For otel: also send the spans that were sent before.")
@json_flag
def export(run_dir: Path, target: str, content: bool, again: bool, as_json: bool) -> None:
    """Log a run to MLflow, or send it as OpenTelemetry spans.

    MLFLOW_TRACKING_URI or OTEL_EXPORTER_OTLP_ENDPOINT says where. A second export adds only what
    is new.
    """
    if target != "otel" and (content or again):
        raise InputError("--content and --again are for --to otel. Leave them out.")
    fields, message = _export_run(run_dir, target, content, again)
    put_either(as_json, {"run_dir": str(run_dir), **fields}, message)


def _export_run(
    run_dir: Path, target: str, content: bool = False, again: bool = False
) -> tuple[dict[str, object], str]:
    """Return what was done, as JSON fields and as a sentence."""
    from evograft.integrations import mlflow, otel

    if target == "mlflow":
        run_id = mlflow.log_run(run_dir)
        return {"mlflow_run_id": run_id}, f"Logged as the MLflow run {run_id}."
    count = otel.send_spans(run_dir, content=content, again=again)
    nothing = "No span is new. --again sends the earlier ones once more."
    return {"spans": count}, f"Sent {format_count(count, 'span')}." if count else nothing


def _note_exports(context: click.Context, _: click.Parameter, targets: tuple[str, ...]) -> None:
    """Check each export's set-up now, before the run spends anything."""
    for target in targets:
        from evograft.integrations import mlflow, otel

        (mlflow.check_setup if target == "mlflow" else otel.check_setup)()
    context.meta[_EXPORTS] = targets


export_flag = click.option(
    "--export", type=_TARGETS, multiple=True, expose_value=False,
    callback=_note_exports, help="Export the finished run. Repeatable.",
)  # fmt: skip


def export_finished_run(run_dir: Path) -> None:
    """Make the exports that `--export` asked for. One that fails is only a warning."""
    for target in dict.fromkeys(click.get_current_context().meta.get(_EXPORTS, ())):
        try:
            say(_export_run(run_dir, target)[1])
        except EvograftError as error:
            retry = command_line("export", run_dir, "--to", target)
            say(f"Warning: {error}\nThe run is saved. To try again: {retry}")
