"""Runs the manual's examples on a result, in a process that cannot import evograft."""

import json
import subprocess
import sys

from tests.docs.pages import read_python


def evaluate_outside(page, words, expression):
    """Returns the value of `expression`, after the page's example that has these words."""
    (block,) = (each for each in read_python(page) if words in each)
    script = "import json, sys\nsys.modules['evograft'] = None\n"
    script += f"{block}\nprint(json.dumps({expression}))"
    return json.loads(subprocess.check_output([sys.executable, "-I", "-"], input=script, text=True))
