"""A script that runs a command with no network, on Linux, inside a sandbox that has one."""

from __future__ import annotations

import os
import signal
import sys

from . import seccomp
from .landlock import OFFLINE_RULES


def main() -> None:
    seccomp.install(OFFLINE_RULES, foreign=seccomp.ABSENT)
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execvp(sys.argv[1], sys.argv[1:])
