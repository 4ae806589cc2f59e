"""Runs inside the sandbox: times a shell command from its parent process."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_QUOTED = re.compile(r"""'[^']*'|"[^"$`\\]*\"""")
_SIMPLE = re.compile(r"""(?:\w+=[\w./:,-]* +)*([\w./-]+)(?: [^;&|()`"'\n]*)?""")


def _replace_shell(line: str, path: str | None) -> str:
    """Have a single program replace the shell, so that the child's counters are the program's."""
    found = _SIMPLE.fullmatch(_QUOTED.sub("?", line).strip())
    return f"exec env {line}" if found and shutil.which(found[1], path=path) else line


def time_command(line: str, variables: Mapping[str, str], paths: Mapping[str, str]) -> str:
    """Run a command, and return its status and seconds as JSON. `paths` go before their values.

    The time for which other programs kept the command from a processor is left out.
    """
    environment = {**os.environ, **variables}
    del environment["PYTHONDONTWRITEBYTECODE"]  # or every run would be timed compiling
    for name, first in paths.items():
        environment[name] = os.pathsep.join(filter(None, [first, environment.get(name)]))
    line = _replace_shell(line, environment.get("PATH"))
    began = time.perf_counter()
    child = subprocess.Popen(["/bin/sh", "-c", line], env=environment)
    running = waiting = 0.0
    if sys.platform == "linux":
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        with suppress(OSError, ValueError):
            counters = Path(f"/proc/{child.pid}/schedstat").read_text().split()
            running, waiting = (int(each) / 1e9 for each in counters[:2])
    _, status, usage = os.wait4(child.pid, 0)
    seconds, child.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
    # The command's other threads and processes may have caused as much waiting as they ran.
    others = usage.ru_utime + usage.ru_stime - running
    return json.dumps([child.returncode, seconds - max(0.0, waiting - max(0.0, others))])
