"""Asked for test cases, the model writes as many as it is asked for."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

from tests.docs import model


def answer(prompt):
    if asked := re.match(r"Write (\d+) test cases", prompt):
        cases = [*model.LABELS.items()][: int(asked[1])]
        return "\n".join(json.dumps({"input": text, "answer": label}) for text, label in cases)
    return "OK" if "the word OK" in prompt else model.answer(prompt)


@contextmanager
def set_up(session):
    session.server.answer = answer
    yield
    drafts = [*map(json.loads, Path("cases.jsonl").read_text().splitlines())]
    assert len(drafts) == 20 and all("model-labelled" in each["origin"] for each in drafts)
    assert "max_calls = 600" in Path("evograft.toml").read_text()
    assert len(session.server.requests) == 2  # one of `doctor`, and one for the 20 cases
