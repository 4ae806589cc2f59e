"""A model that extracts one fact. `tests/memory` has the real embedder, which is left out here."""

import sys
from contextlib import contextmanager

from evograft import Mem0


def answer(prompt):
    return "<fact>Moved to Porto</fact>" if "I moved to Porto" in prompt else "NONE"


@contextmanager
def set_up(session):
    session.server.answer = answer
    session.monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    yield
    with Mem0(answer, "users.sqlite") as facts:
        assert facts.search("Has she moved?", user="u1")[0].text == "Moved to Porto"
