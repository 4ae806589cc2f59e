"""Stand-ins for what a user does in a shell, for the tests and the manual's set-ups."""

import os
import shlex
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import pytest

from evograft.cli.app import run


def install_method(monkeypatch, name, target, source):
    """Does what pip would for a package of one module, which has the entry point `target`."""
    site, module = Path("site").resolve(), target.partition(":")[0]
    (info := site / f"{module}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[evograft.methods]\n{name} = {target}\n")
    (site / f"{module}.py").write_text(source)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


def run_in_this_process(line):
    """Runs a command of evograft's here, where torch and the tiny models are loaded only once."""
    with (
        patch.object(sys, "argv", shlex.split(line)),
        redirect_stdout(StringIO()) as printed,
        redirect_stderr(printed),
        pytest.raises(SystemExit) as leaving,
    ):
        run()
    assert leaving.value.code == 0, printed.getvalue()
    return printed.getvalue()
