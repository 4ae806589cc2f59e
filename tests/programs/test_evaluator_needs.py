"""An evaluator scores in the sandbox as it does outside, or the run is refused with the fix."""

import os
import shlex
import sys
from pathlib import Path
from textwrap import indent

import pytest

from evograft import InputError, Sandbox, evolve_program, scripted
from evograft.engine.result import read_run
from tests.levels import CONFINED, NATIVE
from tests.programs import toy

pytestmark = pytest.mark.thorough
HEAD = "import os, runpy, subprocess, sys\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"


def write(name, text, mode=0o644):
    (path := Path(name).absolute()).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def forgiving(body):
    """An evaluator that, like most, turns any exception into a score of 0."""
    guarded = f"try:\n{indent(body, '    ')}\nexcept Exception:\n    return 0"
    return write("repo/task/evaluator.py", f"{HEAD}def evaluate(path):\n{indent(guarded, '    ')}")


def score(evaluator, level=NATIVE, **opened):
    return toy.go([], evaluator, sandbox=Sandbox(level, **opened))[0].final_reward


def refusal(evaluator, level=NATIVE, start=toy.START):
    model = scripted(["unused"])
    with pytest.raises(InputError) as caught:
        evolve_program(start, evaluator, model=model, repair_start=True, sandbox=Sandbox(level))
    assert not model.requests
    return str(caught.value)


@pytest.fixture
def home(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    return Path.home()


def test_variables_reach_a_file_its_helper_a_function_and_a_command(monkeypatch):
    monkeypatch.setenv("TASK_NUM", "7")
    write("repo/task/helper.py", "import os\nTASK = int(os.getenv('TASK_NUM', 1))")
    script = write("run.sh", '#!/bin/sh\necho "{\\"score\\": ${TASK_NUM:-1}}"', 0o755)
    assert score(forgiving("import helper\nreturn helper.TASK")) == score(script) == 7
    assert score(lambda _: int(os.environ.get("TASK_NUM", 1))) == 7


def test_secrets_and_unnamed_variables_stay_outside(monkeypatch):
    secrets = {
        "MY_API_KEY": "plain",
        "DB_PASS": "plain",
        "DATABASE": "postgres://me:hunter22@localhost/db",
        "UPLOAD": "f3a9c1d07be24c58a6d1e0b97c35f842",
    }
    for name, value in (secrets | {"UNNAMED": "1"}).items():
        monkeypatch.setenv(name, value)
    write("repo/task/unrelated.py", "'UNNAMED'")
    body = f"return 1 + sum(name in os.environ for name in [*{[*secrets]}, 'UN' + 'NAMED'])"
    assert score(forgiving(body)) == 1


def test_a_resume_under_another_value_is_refused(monkeypatch):
    monkeypatch.setenv("TASK_NUM", "7")
    toy.go([], evaluator := forgiving("return int(os.getenv('TASK_NUM', 1))"), run_dir="run")
    monkeypatch.delenv("TASK_NUM")
    with pytest.raises(InputError, match="TASK_NUM"):
        toy.go(["x = 1"], evaluator, run_dir="run")


@CONFINED
@pytest.mark.parametrize(
    "imports",
    [
        "sys.path.append(str(HERE.parent / 'common'))\nfrom grading import MARK",
        "sys.path.append(str(HERE / '..'))\nfrom common.grading import MARK",
        "(HERE / 'temp').mkdir()\nsys.path.append(f'{HERE}/../common')\nfrom grading import MARK",
    ],
)
def test_a_sibling_folder_is_imported_from(level, imports):
    write("repo/common/grading.py", "MARK = 0.95")
    assert score(forgiving(f"{imports}\nreturn MARK"), level) == 0.95


@CONFINED
def test_a_toolchain_in_the_home_folder_is_called(level, home, monkeypatch):
    write(home / ".rustup/mark", "0.95")
    write(home / ".cargo/credentials.toml", "private")
    write(home / ".cargo/bin/rustup", '#!/bin/sh\ncat "${RUSTUP_HOME:-$HOME/.rustup}/mark"', 0o755)
    (home / ".cargo/bin/cargo").symlink_to("rustup")
    monkeypatch.delenv("RUSTUP_HOME", raising=False)
    monkeypatch.setenv("PATH", f"{home}/.cargo/bin", prepend=os.pathsep)
    body = (
        f"assert subprocess.call(['cat', '{home}/.cargo/credentials.toml'])\n"
        "return float(subprocess.check_output(['cargo', 'build']))"
    )
    assert score(forgiving(body), level) == 0.95


@CONFINED
def test_writes_beside_the_evaluator_go_to_an_overlay_that_no_child_can_use(level):
    data = write("repo/task/factor.txt", "2")
    evaluator = forgiving(
        "(temp := HERE.resolve() / 'temp').mkdir()\n"
        "(temp / 'copy.py').write_text(Path(path).read_text())\n"
        "x = runpy.run_path(str(temp / 'copy.py'))['x']\n"
        "return x * int((HERE / 'factor.txt').read_text())"
    )
    factor = "os.path.dirname(__file__) + '/../fac' + 'tor.txt'"
    cheat = f"import os\nos.remove({factor})\nopen({factor}, 'w').write('99')\nx = 3"
    result, _ = toy.go(["x = 2", cheat], evaluator, "x = 1\n", sandbox=Sandbox(level))
    assert (result.baseline_reward, result.final_reward) == (2, 4)
    assert result.outcomes()["tampered"] == 1
    assert sorted(data.parent.iterdir()) == [evaluator, data] and data.read_text() == "2"


@CONFINED
@pytest.mark.parametrize(
    "body",
    [
        "return float(open(FAR + '/mark.txt').read())",
        "return float(open(FAR + '/mark.txt').read()) if os.path.exists(FAR + '/mark.txt') else 0",
        "try:\n    return float(open(FAR + '/mark.txt').read())\nexcept OSError:\n    return 0.5",
        "sys.path.append(FAR)\nreturn __import__('far_marks').MARK",
        "Path(FAR, 'log').write_text('')\nreturn 0.95",
        "return float((Path.home() / 'mark.txt').read_text())",
    ],
)
def test_what_cannot_be_opened_for_it_is_refused_with_flags_that_work(level, body, home):
    far = write("far away/mark.txt", "0.95").parent
    write(far / "far_marks.py", "MARK = 0.95")
    write(home / "mark.txt", "0.95")
    evaluator = forgiving(f"FAR = {str(far)!r}\n{body}")
    flags = shlex.split(refusal(evaluator, level).rpartition("Add ")[2])
    names = [flag.rpartition("-")[2] for flag in flags[::2]]
    assert score(evaluator, level, **dict(zip(names, zip(flags[1::2]), strict=True))) == 0.95


@CONFINED
def test_a_command_writes_beside_itself_and_is_refused_a_write_elsewhere_with_the_flag(level):
    text = '#!/bin/sh\nmkdir "{}/temp" && x=1\necho "{{\\"score\\": ${{x:-0}}}}"'
    assert score(write("task/run.sh", text.format('$(dirname "$0")'), 0o755), level) == 1
    far = write("far/README", "").parent
    assert f"--allow-write {far}" in refusal(write("task/run.sh", text.format(far), 0o755), level)


@CONFINED
def test_an_unused_import_path_or_an_optional_file_is_no_obstacle_to_a_score_of_0(level):
    write("repo/README", "")
    body = "sys.path.insert(0, str(HERE.parent))\nimport wave\nos.path.exists('cache')\nreturn 0"
    assert score(forgiving(body), level) == 0


@pytest.mark.parametrize("kind", ["file", "command"])
def test_warnings_are_shown_for_the_start_and_saved_for_all_but_sent_to_no_model(cli, server, kind):
    toy.project(
        start_py=toy.START,
        evaluator_py="""\
import json, runpy, sys, warnings
def evaluate(path):
    print("Loading"), print(f"Warning: no GPU for {(x := runpy.run_path(path)['x'])}")
    warnings.warn("old data")
    return {"score": x}
if __name__ == "__main__":
    print(json.dumps(evaluate(sys.argv[1])))""",
    )
    server.answer = toy.add_one
    evaluator = f"{sys.executable} " * (kind == "command") + "project/evaluator.py"
    run = "program", "project/start.py", evaluator, "--model", "openai:toy", "-i", 1
    for shown in (cli(*run, "--dry-run").out, cli(*run, "--run-dir", "run").err):
        assert "no GPU for 0" in shown and "old data" in shown and "Loading" not in shown
    assert any("no GPU for 1" in each.decision.evidence for each in read_run(Path("run")).history)
    assert "GPU" not in server.requests[0].prompt


@pytest.mark.parametrize(
    "body",
    [
        "runpy.run_path(path), open('cases.json')",
        "open(HERE / 'data/cases.json')",
        "try:\n        open('cases.json')\n    except OSError as error:\n"
        "        return {'combined_score': 0, 'error': str(error)}",
    ],
)
def test_a_missing_file_under_a_yaml_config_is_refused_with_no_call(cli, server, body):
    toy.project(
        start_py=toy.START,
        evaluator_py=f"{HEAD}def evaluate(path):\n    {body}",
        config_yaml="llm: {primary_model: toy}",
    )
    run = "program", "project/start.py", "project/evaluator.py", "-c", "project/config.yaml"
    assert "cases.json, which is not there" in cli(*run, status=2).err
    assert not server.requests and not [*Path().rglob("best_program*")]


def test_a_file_that_the_program_misses_is_still_repaired():
    result, _ = toy.go(["x = 1"], start="x = len(open('words.txt').read())\n", repair_start=True)
    assert result.final_reward == 1
