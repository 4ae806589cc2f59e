"""Starts a module of this folder as a program, without the time that importing evograft takes."""

from __future__ import annotations

import sys
from pathlib import Path

_START = """\
import importlib, sys, types
package = sys.modules["_evograft_sandbox"] = types.ModuleType("_evograft_sandbox")
package.__path__ = [sys.argv.pop(1)]
importlib.import_module("_evograft_sandbox." + sys.argv.pop(1)).main()"""


def script_command(module: str, *options: str) -> list[str]:
    """The module may import only the standard library and, relatively, modules like itself."""
    return [sys.executable, *options, "-c", _START, str(Path(__file__).parent), module]
