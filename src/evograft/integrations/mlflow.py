"""Logs a run to MLflow, from its journal. It only reads the run folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from evograft.core.errors import EvograftError, missing_extra
from evograft.core.paths import user_path
from evograft.core.secrets import (
    quote_error,
    redact,
    redact_url,
    remember_env_secrets,
)
from evograft.core.serialization import dumps
from evograft.core.text import one_line
from evograft.engine.result import SavedRun, escape_controls, read_run
from evograft.report import render_page
from evograft.report.metrics import (
    MetricPoint,
    describe_verdict,
    identify_run,
    list_points,
    list_settings,
)
from evograft.storage.folder import open_journal

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Run

__all__ = ["log_run"]

ID_TAG = "evograft.run_id"
MAX_NAME_CHARS, MAX_VALUE_CHARS = 240, 500  # within the limits of every MLflow server
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # its own default waits minutes for a dead server
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # with any password, and into --json
}


def log_run(run_dir: str | os.PathLike[str]) -> str:
    """Log a finished, stopped or running run to MLflow, and return the id of MLflow's run.

    MLflow's own settings say where: `MLFLOW_TRACKING_URI`, and `MLFLOW_EXPERIMENT_NAME` or
    `MLFLOW_EXPERIMENT_ID`. Logging a run again brings the same MLflow run up to date.

    Example:
        run_id = log_run(result.run_dir)
    """
    check_setup()
    remember_env_secrets(os.environ)
    run = read_run(folder := user_path(run_dir))
    with open_journal(folder) as journal, journal.parsing("a record that the export holds"):
        identity, created = identify_run(journal), journal.fact("created")
        settings, points = list_settings(run, journal), [*list_points(run, journal)]
    files = {"report.html": render_page(folder)}
    if run.result:
        files["result.json"] = dumps(vars(run.result) | {"run_dir": str(folder)})
    with _open_client() as client:
        logged = _find_run(client, identity, folder.resolve().name, created)
        run_id: str = logged.info.run_id
        _log_values(client, logged, run, settings, points)
        for name, text in files.items():
            client.log_text(run_id, redact(text), name)
        if run.state == "running":
            client.update_run(run_id, "RUNNING")
        else:
            status = "FINISHED" if run.state == "finished" else "FAILED" if run.fault else "KILLED"
            client.set_terminated(run_id, status, round(1_000 * (created + run.usage.seconds)))
    return run_id


def check_setup() -> None:
    if find_spec("mlflow") is None:
        raise missing_extra("Logging to MLflow", "mlflow")


@contextmanager
def _open_client() -> Iterator[MlflowClient]:
    """Yield a client, and turn whatever its stores raise into an error that holds no secret."""
    added = {name: value for name, value in _DEFAULTS.items() if name not in os.environ}
    os.environ.update(added)
    where = "its store"
    try:
        import mlflow

        where = redact_url(mlflow.get_tracking_uri())
        yield mlflow.MlflowClient()
    except Exception as error:
        cause = quote_error(error, 400).rstrip(".")
        raise EvograftError(
            f"The run was not logged to MLflow at {where}: {cause}. Check MLFLOW_TRACKING_URI."
        ) from None
    finally:
        for name in added:
            os.environ.pop(name, None)


def _find_run(client: MlflowClient, identity: str, name: str, created: float) -> Run:
    """Return the MLflow run of an earlier export, or else a new one."""
    if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "evograft"
        known = client.get_experiment_by_name(title)
        experiment = known.experiment_id if known else client.create_experiment(title)
    if found := client.search_runs([experiment], f"tags.`{ID_TAG}` = '{identity}'"):
        return found[0]
    return client.create_run(experiment, round(1_000 * created), {ID_TAG: identity}, _text(name))


def _log_values(
    client: MlflowClient, logged: Run, run: SavedRun, settings: dict[str, Any],
    points: list[MetricPoint],
) -> None:  # fmt: skip
    """MLflow refuses to change a parameter, so one that a resume has changed becomes a tag."""
    from mlflow.entities import Param, RunTag

    params, old = {_name(k): _text(v) for k, v in settings.items()}, logged.data.params
    tags = {k: v for k, v in params.items() if old.get(k, v) != v or k in logged.data.tags}
    tags |= {"evograft.state": run.state, "evograft.run_dir": _text(run.run_dir.resolve())}
    if result := run.result:
        tags["evograft.verdict"] = _text(describe_verdict(result))
        tags["evograft.stop_reason"] = result.stop_reason
    client.log_batch(
        logged.info.run_id,
        [*_list_new_metrics(client, logged, points)],
        [Param(k, v) for k, v in params.items() if k not in old],
        [RunTag(k, v) for k, v in tags.items()],
        synchronous=True,
    )


def _list_new_metrics(
    client: MlflowClient, logged: Run, points: list[MetricPoint]
) -> Iterator[Metric]:
    """Yield the last point at each step, if it is later than what MLflow has or replaces that."""
    from mlflow.entities import Metric

    latest = {
        name: max((each.step, each.timestamp, each.value) for each in history)
        for name in logged.data.metrics
        if (history := client.get_metric_history(logged.info.run_id, name))
    }
    for (name, step), point in {(_name(each.name), each.calls): each for each in points}.items():
        last_step, last_time, last_value = latest.get(name, (-1, 0, None))
        if step > last_step or (step == last_step and point.value != last_value):
            yield Metric(name, point.value, max(round(1_000 * point.time), last_time + 1), step)


def _name(name: str) -> str:
    return re.sub(r"[^\w.]+", "_", redact(name))[:MAX_NAME_CHARS]


def _text(value: Any) -> str:
    text = dumps(value) if isinstance(value, dict | list) else str(value)
    return one_line(escape_controls(text), MAX_VALUE_CHARS)
