"""`make run` improves the bundled prompt with the real default model, and writes the report."""

import shlex
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.docs.pages import ROOT


@contextmanager
def set_up(session):
    shutil.copy(ROOT / "Makefile", ".")

    def make_run(line):
        """Uses this environment, which `.ci/run` set up by the same Makefile."""
        bin_folder = shlex.quote(str(Path(sys.executable).parent))
        printed = session.shell(f"make run --old-file .venv/local BIN={bin_folder}")
        assert "No --model was given" in printed
        assert "Verdict    improved" in printed
        assert "sort messages" in Path(".evograft/example/report.html").read_text()
        shutil.rmtree(".evograft")  # or the next run's verdict would mention this one
        return printed

    session.handlers["^make run"] = make_run
    session.handlers["^make test"] = lambda line: None  # the first step of `.ci/run`
    yield
