"""A server has the invented API. The package is put on the path, with its entry point."""

import os
import tomllib
from contextlib import contextmanager
from pathlib import Path

from tests.docs import model
from tests.models.test_providers import KEY, AcmeServer


@contextmanager
def set_up(session):
    def install(line):
        folder = Path(line.split()[-1]).absolute()
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        ((group, entries),) = project["entry-points"].items()
        (info := folder / f"{project['name']}-{project['version']}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
        lines = [f"[{group}]", *map(" = ".join, entries.items())]
        (info / "entry_points.txt").write_text("\n".join(lines))
        session.monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    session.handlers[r"^pip install"] = install
    with AcmeServer(model.answer) as server:
        session.monkeypatch.setenv("ACME_BASE_URL", server.anthropic_url)
        session.monkeypatch.setenv("ACME_API_KEY", KEY)
        yield
    assert server.answered > 20
