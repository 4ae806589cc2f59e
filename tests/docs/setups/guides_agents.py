"""A model that pays in dollars until it is told of cents."""

import re
import sys
from contextlib import contextmanager
from pathlib import Path

from evograft import Task
from tests.docs.pages import ROOT

RULE = "Amounts are in cents."


def answer(prompt):
    if "<scenario>" in prompt:
        return "<end/>" if "<you>\nPay $3." in prompt else "Pay $3."
    if "<case>" in prompt or "already tidy" in prompt:
        return "<no_edit/>" if RULE in prompt else f"<add>{RULE}</add>"
    unpaid = re.findall(r"\$(\d+)", prompt)[prompt.count("Result: Paid.") :]
    return f"Call: pay({int(unpaid[0]) * (100 if RULE in prompt else 1)})" if unpaid else "Done."


@contextmanager
def set_up(session):
    session.server.answer = answer
    session.monkeypatch.setitem(sys.modules, "sentence_transformers", None)  # it is slow to import
    yield
    names = session.names
    assert Path("bank.py").read_text() == (ROOT / "examples/tool_agent/bank.py").read_text()
    assert names["episode"].score.reward == 1
    talker = names["ToolAgent"](names["model"], "bank.py", user=names["user"])
    assert talker.solve(names["task"], RULE).score.reward == 1
    names["agent"].solve(Task("Pay $5.", 500), Path("agent"))
    assert "In cents, not dollars." in str(session.server.requests[-1].body["tools"])
