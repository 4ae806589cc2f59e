"""A receiver on a free loopback port stands in for the reader's OpenTelemetry collector."""

from contextlib import contextmanager

from tests.otlp_receiver import Receiver


@contextmanager
def set_up(session):
    session.monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    with Receiver() as receiver:
        session.handlers["^export OTEL_"] = lambda line: session.shell(
            line.replace("http://localhost:4318", receiver.url)
        )
        yield
    names = {span.name for span in receiver.spans}
    assert names >= {"measure", "chat gpt-6.1-terra", "run"}
