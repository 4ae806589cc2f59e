"""The package as users get it: built, and installed away from the checkout."""

import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = """
from evograft import AppendRules, Task, evolve

result = evolve(
    [Task(f"Item {n}", "yes") for n in range(40)],
    lambda task, output: float(output == task.gold),
    run=lambda rules, task: "yes" if "Agree." in rules else "no",
    propose=lambda *_: "Agree.",
    strategy=AppendRules(),
)
print(result.verdict)
"""


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_runs_plain_functions_with_no_dependency():
    pip = sys.executable, "-m", "pip", "--quiet"
    subprocess.run([*pip, "wheel", "--no-deps", ROOT], check=True)
    (wheel,) = Path().glob("*.whl")
    files = (each for each in ROOT.glob("src/**/*.*") if each.suffix != ".pyc")
    wanted = {"evograft/py.typed", *(str(each.relative_to(ROOT / "src")) for each in files)}
    assert wanted <= {*zipfile.ZipFile(wheel).namelist()}
    venv.create("bare", symlinks=True)
    subprocess.run([*pip, "--python", "bare/bin/python", "install", "--no-deps", wheel], check=True)
    assert subprocess.check_output(["bare/bin/python", "-I", "-c", SCRIPT]) == b"improved\n"
