"""The model writes its label in the tags that DSPy asks for. DSPy is kept offline."""

from contextlib import contextmanager
from pathlib import Path

from tests.docs import model
from tests.docs.pages import ROOT

OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
    "OTEL_SDK_DISABLED": "true",
}


def answer(prompt):
    reply = model.answer(prompt)
    return f"<label>\n{reply}\n</label>" if reply in model.LABELS.values() else reply


@contextmanager
def set_up(session):
    for name, value in (OFFLINE | {"DSPY_CACHEDIR": str(session.scratch / "dspy")}).items():
        session.monkeypatch.setenv(name, value)
    session.server.answer = answer
    yield
    name = "sort_with_dspy.py"
    assert Path(name).read_text() == (ROOT / "examples" / name).read_text()
    assert any(rule in Path("sorter.json").read_text() for _, rule in model.MISTAKES.values())
