"""A script that runs a command, and then kills every process that the command has started.

It reads the command as one line of JSON, and stops it early if its standard input has more to read
or closes, as it does when the run dies. It stays outside the confinement, where the command cannot
kill it.
"""

from __future__ import annotations

import io
import json
import select
import subprocess
from pathlib import Path

from .supervisor import POLL_SECONDS, adopt_orphans, kill_descendants


def main() -> None:
    job = json.loads(io.FileIO(0, closefd=False).readline())  # a buffer would swallow the stop
    adopt_orphans()
    with Path(job["stdin"]).open("rb") as stdin:
        child = subprocess.Popen(job["command"], stdin=stdin, cwd=job["folder"], env=job["env"])
    while child.poll() is None and not select.select([0], [], [], POLL_SECONDS)[0]:
        pass
    kill_descendants()
