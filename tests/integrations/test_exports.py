"""`evograft export`, against MLflow's SQLite store and an OTLP receiver on loopback."""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest

from evograft import EvograftError, InputError, Task
from evograft.engine.result import read_run
from evograft.integrations import otel
from evograft.integrations.mlflow import log_run
from evograft.integrations.otel import send_spans
from tests import toy
from tests.otlp_receiver import Receiver
from tests.programs import toy as programs
from tests.promises.test_folders import unpack
from tests.report.runs import stopped
from tests.servers import rate_limit

slow = pytest.mark.slow
SECRET = "sk-9f8e7d6c5b4a3210fedc"
OLD_RUNS = [
    Path(__file__).parents[1] / f"promises/format-1/{name}.tar.xz"
    for name in ("prompt", "killed-sealed", "killed-program", "routine", "quant", "agent")
]


@pytest.fixture(autouse=True)
def without_telemetry(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """Making its tables takes seconds, so the tests share it, with an experiment each."""
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def store(database, monkeypatch, tmp_path):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", str(tmp_path))
    return mlflow.MlflowClient()


@pytest.fixture
def receiver(monkeypatch):
    with Receiver() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        yield receiver


@pytest.fixture
def evolve(cli, server):
    rows = [{"question": task.prompt, "answer": task.gold} for task in toy.tasks()]
    Path("tasks.json").write_text(json.dumps(rows))
    flags = "--model openai:toy --price 1,2 --max-calls 160 --lockstep --run-dir run --json"
    return lambda *more, **options: cli("evolve", "tasks.json", *flags.split(), *more, **options)


def points(store, run_id):
    return {
        name: sorted((each.step, each.value) for each in store.get_metric_history(run_id, name))
        for name in store.get_run(run_id).data.metrics
    }


def artifact(store, run_id, name):
    return Path(store.download_artifacts(run_id, name, ".")).read_text()


def attributes(span):
    return {e.key: getattr(e.value, e.value.WhichOneof("value")) for e in span.attributes}


def total(spans, name):
    return sum(attributes(span).get(name, 0) for span in spans)


@slow
def test_mlflow_gets_the_settings_the_curves_the_result_and_the_report(evolve, cli, server, store):
    result = json.loads(evolve().out)
    run_id = json.loads(cli("export", "run", "--to", "mlflow", "--json").out)["mlflow_run_id"]
    logged, history = store.get_run(run_id), points(store, run_id)
    assert (logged.info.status, logged.info.run_name) == ("FINISHED", "run")
    expected = {"method": "default", "max_calls": "160", "data": "tasks.json", "model.run": "toy"}
    assert expected.items() <= logged.data.params.items()
    assert logged.data.tags["evograft.verdict"] == "improved"
    metrics = logged.data.metrics
    assert (metrics["calls"], metrics["tokens"]) == (server.answered, server.tokens)
    assert metrics["cost"] == pytest.approx(result["usage"]["cost"])
    assert [metrics["gain_low"], metrics["gain_high"]] == result["gain_interval"]
    assert (metrics["baseline_reward"], metrics["final_reward"], metrics["gain"]) == (0, 1, 1)
    tokens = [value for _, value in history["tokens"]]
    assert len(tokens) > 5 and tokens == sorted({*tokens})
    assert history["search.reward"][0][1] < history["search.reward"][-1][1]
    assert metrics["search.accepted_edits"] == 3
    assert "<h1>Improved</h1>" in artifact(store, run_id, "report.html")
    assert json.loads(artifact(store, run_id, "result.json"))["rendered"] == result["rendered"]

    shutil.move("run", "moved")
    assert log_run("moved") == run_id and points(store, run_id) == history
    assert len(store.search_runs([logged.info.experiment_id])) == 1


@slow
def test_mlflow_follows_a_run_that_is_resumed_with_another_cap(store):
    run_id = log_run(stopped(45))
    logged, early = store.get_run(run_id), points(store, run_id)
    assert logged.info.status == "KILLED" and "final_reward" not in early
    assert "cost" not in early  # it is unknown, which is not zero
    result = toy.go(run_dir="stopped", max_calls=300)
    assert log_run("stopped") == run_id
    logged, late = store.get_run(run_id), points(store, run_id)
    assert logged.info.status == "FINISHED" and logged.data.metrics["calls"] == result.usage.calls
    assert (logged.data.params["max_calls"], logged.data.tags["max_calls"]) == ("200", "300")
    assert late["search.reward"][:2] == early["search.reward"]
    assert len(dict(late["search.reward"])) == len(late["search.reward"]) > 2


@slow
def test_mlflow_gets_a_programs_scores_under_names_that_it_accepts(store):
    def evaluate(path):
        with open(path) as file:  # noqa: PTH123
            return {"score": len(file.read()), "p99 (ms) / ../x": 2.0}

    result, _ = programs.go([f"x = {'1' * 200}"], evaluate)
    metrics = store.get_run(log_run(result.run_dir)).data.metrics
    assert metrics["search.best_score"] == metrics["final_reward"] == result.final_reward
    assert [value for name, value in metrics.items() if "p99" in name] == [2.0]


@slow
@pytest.mark.parametrize("archive", OLD_RUNS, ids=lambda path: path.name)
def test_an_old_run_is_exported_and_left_as_it_was(archive, store, receiver):
    unpack(archive)
    run, before = read_run(Path("run")), Path("run/journal.sqlite").read_bytes()
    assert store.get_run(log_run("run")).data.metrics["calls"] == run.usage.calls
    assert send_spans("run", content=True) == len(receiver.spans) > 0
    if run.state == "finished":
        assert total(receiver.spans, "evograft.tokens") == (run.usage.tokens or 0)
    assert Path("run/journal.sqlite").read_bytes() == before


@slow
def test_spans_follow_the_conventions_and_hold_no_text(evolve, server, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=search")
    server.inject(None, rate_limit())
    printed = evolve("--export", "otel")
    result, spans = json.loads(printed.out), receiver.spans
    assert f"Sent {len(spans)} spans." in printed.err and receiver.headers[0]["x-team"] == "search"
    chats = [span for span in spans if span.name == "chat toy"]
    assert len(chats) == len(server.requests)
    assert {span.kind for span in chats} == {chats[0].SPAN_KIND_CLIENT}
    required = {"operation.name": "chat", "provider.name": "openai", "request.model": "toy"}
    assert all(attributes(e)[f"gen_ai.{k}"] == v for e in chats for k, v in required.items())
    used = (total(chats, f"gen_ai.usage.{side}_tokens") for side in ("input", "output"))
    assert sum(used) == server.tokens
    assert total(spans, "evograft.cost") == pytest.approx(result["usage"]["cost"])
    [failed] = [span for span in spans if span.status.code]
    assert attributes(failed)["error.type"] == "refused"

    by_id = {span.span_id: span for span in spans}
    assert len(by_id) == len(spans)
    for span in chats:
        parent = by_id[span.parent_span_id]
        assert parent.trace_id == span.trace_id
        assert parent.start_time_unix_nano <= span.start_time_unix_nano < span.end_time_unix_nano
        assert span.end_time_unix_nano <= parent.end_time_unix_nano
    assert Counter(span.name for span in spans)["sealed"] == 2 * result["sealed_tasks"]
    assert attributes(spans[-1])["evograft.verdict"] == "improved"
    resource = attributes(receiver.requests[0].resource_spans[0].resource)
    assert resource["service.name"] == "evograft"
    for text in (b"item", b"Handle", b"yes", b"Too many", b"helpful"):
        assert text not in b"".join(receiver.bodies)


@slow
def test_content_is_sent_if_asked_for_and_a_repeat_sends_nothing(evolve, cli, receiver):
    evolve()
    cli("export", "run", "--to", "otel")
    ids = [span.span_id for span in receiver.spans]
    assert "No span is new" in cli("export", "run", "--to", "otel").out
    assert len(receiver.spans) == len(ids)
    receiver.bodies.clear()
    cli("export", "run", "--to", "otel", "--content", "--again")
    assert [span.span_id for span in receiver.spans] == ids
    found = [*map(attributes, receiver.spans)]
    replies = [
        json.loads(e["gen_ai.output.messages"]) for e in found if "gen_ai.request.model" in e
    ]
    parts = [{"type": "text", "content": "yes"}]
    assert [{"role": "assistant", "parts": parts, "finish_reason": "stop"}] in replies
    prompts = {
        e["evograft.task.row"]: e["evograft.task.prompt"] for e in found if "evograft.reward" in e
    }
    assert prompts and all(text == toy.tasks()[row - 1].prompt for row, text in prompts.items())


@slow
def test_each_span_is_sent_once_across_a_refusal_and_a_resume(receiver, monkeypatch):
    monkeypatch.setattr(otel, "BATCH_SPANS", 50)

    def stop_while_sealing(event):
        if event.sealing and event.usage.calls >= first.setdefault("calls", event.usage.calls) + 8:
            raise KeyboardInterrupt

    first, receiver.capacity = {}, 1
    with pytest.raises(KeyboardInterrupt):
        toy.go(run_dir="run", on_event=stop_while_sealing)
    with pytest.raises(EvograftError, match=r"could not be sent to http://127.0.0.1:\d+: .*401"):
        send_spans("run")
    receiver.capacity = 1_000
    send_spans("run")
    assert "sealed" not in {span.name for span in receiver.spans}
    toy.go(run_dir="run")
    send_spans("run")
    in_parts = sorted(span.span_id for span in receiver.spans)
    receiver.bodies.clear()
    send_spans("run", again=True)
    assert in_parts == sorted(span.span_id for span in receiver.spans)


@slow
def test_a_secret_that_the_run_did_not_know_stays_here(store, receiver, monkeypatch):
    tasks = [Task(f"{each.prompt} {SECRET}", each.gold) for each in toy.tasks()]
    folder = toy.go(tasks=tasks).run_dir
    monkeypatch.setenv("SHOP_API_KEY", SECRET)
    send_spans(folder, content=True)
    for text in (
        b"".join(receiver.bodies),
        artifact(store, log_run(folder), "report.html").encode(),
    ):
        assert b"[redacted]" in text and SECRET.encode() not in text


@slow
def test_a_failed_export_is_a_warning_with_no_password(evolve, cli, receiver, monkeypatch):
    receiver.capacity, address = 0, receiver.url.replace("//", "//ann:hunter2pass@")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", address)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    printed = evolve("--export", "mlflow", "--export", "otel")
    assert json.loads(printed.out)["verdict"] == "improved"
    for target in ("mlflow", "otel"):
        assert f"To try again: evograft export run --to {target}" in printed.err
        said = cli("export", "run", "--to", target, status=1).err
        assert "[redacted]@127.0.0.1" in said and "hunter2pass" not in said + printed.err


@slow
def test_a_header_that_cannot_be_sent_is_not_shown(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", f"authorization=Bearer%20x{SECRET[::-1]}%0Az")
    with pytest.raises(EvograftError, match="could not be sent") as raised:
        send_spans(stopped(5))
    assert SECRET[::-1] not in str(raised.value)


@slow
def test_mlflow_neither_reports_usage_nor_prints_its_address(store, monkeypatch):
    from mlflow import environment_variables as settings

    names = settings.MLFLOW_DISABLE_TELEMETRY, settings.MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT
    seen = []
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")  # MLflow sends none from pytest in any case
    monkeypatch.setattr(
        type(store), "set_terminated", lambda *_: seen.extend(e.get() for e in names)
    )
    log_run(stopped(5))
    assert seen == [True, True] and not any(each.get() for each in names)


def test_a_missing_extra_or_address_is_refused_before_any_call(evolve, server, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert 'pip install ".[mlflow]"' in evolve("--export", "mlflow", status=2).err
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http", None)
    assert 'pip install ".[otel]"' in evolve("--export", "otel", status=2).err
    assert not server.requests


@slow
def test_spans_need_an_address_for_http(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(InputError, match="OTLP/HTTP"):
        otel.check_setup()
    for name in ("PROTOCOL", "ENDPOINT"):
        monkeypatch.delenv(f"OTEL_EXPORTER_OTLP_{name}")
    with pytest.raises(InputError, match="Set OTEL_EXPORTER_OTLP_ENDPOINT"):
        otel.check_setup()


@slow
def test_an_eval_of_two_models_is_exported_with_the_score_of_each(store):
    from evograft import Task, evaluate, scripted

    models = [scripted("no"), scripted("yes")]
    result = evaluate([Task(f"item {n}", "yes") for n in range(20)], "exact", model=models)
    logged = store.get_run(log_run(result.run_dir)).data
    assert sorted(v for k, v in logged.metrics.items() if k.startswith("score.")) == [0, 1]
    assert "gain" not in logged.metrics
    assert logged.tags["evograft.verdict"].endswith(": improved")
