"""The package as users get it: built, and installed away from the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests import toy
from tests.training.classroom import as_file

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


@pytest.mark.slow
def test_installed_from_a_git_url_the_command_improves_a_prompt(server):
    """The dependencies are those of this environment, so that none is downloaded again."""
    shutil.copytree(ROOT / "src", "clone/src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, "clone")
    git = "git", "-C", "clone", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in (["init"], ["add", "."], ["commit", "--message", "All"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    venv.create("fresh", symlinks=True)
    pip = sys.executable, "-m", "pip", "--quiet", "--python", "fresh/bin/python"
    subprocess.run([*pip, "install", "--no-deps", f"git+{Path.cwd().as_uri()}/clone"], check=True)
    (packages,) = Path("fresh").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = "fresh/bin/python", "-I"
    found = subprocess.check_output([*python, "-c", "import evograft; print(evograft.__file__)"])
    assert Path(found.decode().strip()).is_relative_to(packages.resolve())
    command = *python, "fresh/bin/evograft"
    options = "--model", "openai:toy", "--run-dir", "run", "--json"
    printed = subprocess.check_output([*command, "evolve", as_file(toy.tasks(60)), *options])
    assert json.loads(printed)["verdict"] == "improved"
    subprocess.run([*command, "report", "run"], check=True)
    assert [*Path().rglob("report.html")]
