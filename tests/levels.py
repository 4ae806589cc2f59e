"""The sandbox's levels, as tests' parameters. Only the thorough tests may need bubblewrap."""

import sys

import pytest

NATIVE = "seatbelt" if sys.platform == "darwin" else "landlock"
BUBBLEWRAP = pytest.param("bubblewrap", marks=pytest.mark.thorough)
CONFINED = pytest.mark.parametrize("level", [NATIVE, BUBBLEWRAP])
EVERY_LEVEL = pytest.mark.parametrize("level", [NATIVE, BUBBLEWRAP, "process"])
