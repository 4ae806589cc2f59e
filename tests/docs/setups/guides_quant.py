"""A simulated model that writes the page's own strategy, with another window each time."""

import json
from contextlib import contextmanager

from tests.docs.pages import read_python
from tests.programs.toy import fenced

(TREND,) = (each for each in read_python("docs/guides/quant.md") if "def weights" in each)


@contextmanager
def set_up(session):
    programs = (TREND.replace("120", window) for window in ("120", "20"))
    session.server.answer = lambda _: f"Hold what has risen.\n{fenced(next(programs))}"
    yield
    assert "for 5 basis points" in session.server.requests[0].prompt  # the flag beats the config
    resumed = session.shell("evograft resume runs/stocks --iterations 2 --json 2> /dev/null")
    assert json.loads(resumed)["final"]["metrics"]["trials"] == 3
    assert json.loads(resumed)["sealed_part"] == "1,663 sealed days"
    assert "up to 20 columns" in session.server.requests[0].prompt
    assert len(resumed) < 50_000
