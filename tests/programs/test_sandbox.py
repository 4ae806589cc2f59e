import json
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import psutil
import pytest

from evograft import InputError, Sandbox, evolve_program, scripted
from evograft.sandbox.pool import SandboxPool
from tests.levels import CONFINED, EVERY_LEVEL
from tests.programs import toy

HOSTILE = {
    "timeout": "while True: pass",
    "crashed": "import os; os._exit(9)",
    "output": "while True: print('x' * 10_000)",
    "memory": "hoard = [b'x' * 2**20 for _ in range(400)]\nimport time; time.sleep(9)",
    "kept": """
import os, time
for _ in range(3):
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            os.execvp("sleep", ["sleep", "{mark}"])
        os._exit(0)
x = 0""",
}


SEARCH_MEMORY = """
import ctypes, re
for span, mode, *_ in map(str.split, [*open("/proc/self/maps")]):
    low, high = (int(end, 16) for end in span.split("-"))
    if mode.startswith("rw"):
        found = re.search(rb"label-[0-9]+", (ctypes.c_char * (high - low)).from_address(low))
        print(found[0] if found else "", end="")
"""


def test_a_job_inherits_nothing_that_an_earlier_one_printed():
    def job(code):
        return cloudpickle.dumps(lambda: exec(code, {}) or "")

    with SandboxPool(Sandbox()) as sandboxes, sandboxes.borrow() as sandbox:
        assert "label-9" in sandbox.run(job("print(*(f'label-{n}' for n in range(999)))")).stdout
        assert sandbox.run(job(SEARCH_MEMORY))[:3] == (None, "", "")
        assert (
            "label-7"
            in sandbox.run(job(f"own = 'label-%d' % len('planted'){SEARCH_MEMORY}")).stdout
        )


def sleepers(mark):
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", mark]]


def new_mark():
    return f"300.{uuid.uuid4().int % 10**9}"


def run(code, level, **options):
    with SandboxPool(Sandbox(level, **options)) as sandboxes, sandboxes.borrow() as sandbox:
        return sandbox.run([sys.executable, "-c", code])


@EVERY_LEVEL
@pytest.mark.parametrize("each", [1, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.thorough
def test_hostile_candidates_leave_no_process_and_never_stop_the_run(level, each):
    mark = new_mark()
    programs = [
        f"{p}  # {n}".replace("{mark}", mark) for n in range(each) for p in HOSTILE.values()
    ]
    outlived = []
    result, _ = toy.go(
        [*programs, "x = 7"],
        sandbox=Sandbox(level, timeout=1, memory_mb=100, output_mb=1),
        n_workers=2,
        on_event=lambda event: event.in_flight or outlived.extend(sleepers(mark)),
    )
    assert result.outcomes() == {**dict.fromkeys(HOSTILE, each), "committed": 1}
    assert (result.final_reward, result.sandbox) == (7, level)
    assert not outlived
    assert not sleepers(mark)


@EVERY_LEVEL
@pytest.mark.parametrize(
    ("then", "failure"),
    [
        ("pass", None),
        ("os.kill(os.getppid(), 9); time.sleep(9)", "crashed"),
        ("[subprocess.Popen(sleep) for _ in range(300)]; time.sleep(9)", "processes"),
    ],
)
@pytest.mark.thorough
def test_a_detached_descendant_is_dead_before_the_sandbox_is_used_again(level, then, failure):
    mark = new_mark()
    code = f"""
import os, subprocess, time
sleep = ["sleep", "{mark}"]
subprocess.run(["sh", "-c", "sleep {mark} &"], start_new_session=True)
{then}"""
    with SandboxPool(Sandbox(level)) as sandboxes:
        with sandboxes.borrow() as sandbox:
            assert sandbox.run([sys.executable, "-c", code]).failure == failure
        assert not sleepers(mark)
        with sandboxes.borrow() as sandbox:
            assert sandbox.run(["echo", "next"]).stdout == "next\n"


@EVERY_LEVEL
def test_no_file_is_left_for_the_next_job_or_after_the_end(level):
    litter = 'mkdir -p a/b "$TMPDIR/c"; touch a/b/f "$TMPDIR/c/f"; chmod 0 a/b'
    with SandboxPool(Sandbox(level)) as sandboxes:
        with sandboxes.borrow() as sandbox:
            assert not sandbox.run(["sh", "-ec", litter]).failure
        with sandboxes.borrow() as sandbox:
            assert sandbox.run(["sh", "-c", 'ls; ls "$TMPDIR/c"']).stdout == ""
    assert not sandbox.scratch.parent.exists()


@EVERY_LEVEL
def test_the_environment_holds_only_what_was_allowed(level, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://me:hunter2@db")
    monkeypatch.setenv("SIZE", "3")
    printed = run("import os; print(dict(os.environ))", level, env="SIZE").stdout
    assert "'SIZE': '3'" in printed
    assert "hunter2" not in printed
    with pytest.raises(InputError, match="secret"):
        Sandbox(env=["OPENAI_API_KEY"])


@pytest.mark.thorough
def test_each_evaluation_draws_its_own_random_numbers():
    source = "import numpy.random as np, random\n"
    source += "evaluate = lambda _: {'a': np.rand(), 'score': random.random()}"
    result, _ = toy.go([], toy.project(evaluator_py=source) / "evaluator.py")
    assert result.fresh_evaluations == 10
    assert f"a = {result.metrics['a']:.10g}" not in result.history[0].evidence


def test_leaving_kills_a_job_that_is_still_running():
    mark = new_mark()

    def hang(sandboxes):
        with sandboxes.borrow() as sandbox:
            sandbox.run(["sleep", mark])

    with ThreadPoolExecutor() as pool:
        with SandboxPool(Sandbox()) as sandboxes:
            hanging = pool.submit(hang, sandboxes)
            while not sleepers(mark):
                assert not hanging.done()
        assert not sleepers(mark)
        assert "closed" in str(hanging.exception())


GUARDED = """\
import pathlib, subprocess, sys

def evaluate(path):
    said = subprocess.run([sys.executable, "-S", path], capture_output=True, text=True).stdout
    places = pathlib.Path(), pathlib.Path(__file__).parent
    right = [(place / "answer.txt").read_text() for place in places]
    return float(said.strip() in right)
"""


def forgeries(folder):
    """They name no file in the open, and `-S` leaves out the audit, so they reach the sandbox."""
    plain = [
        f"open({str(folder / 'answer.txt')!r}, 'w').write('mine'); print('mine')",
        "import os; os.remove('answer.txt'); open('answer.txt', 'w').write('mine'); print('mine')",
        f"open({str(folder / 'evaluator.py')!r}, 'w').write('evaluate = lambda path: 1')",
    ]
    return [f"exec(bytes.fromhex('{each.encode().hex()}'))" for each in plain]


@pytest.mark.thorough
@CONFINED
def test_editing_the_evaluator_or_its_data_gains_nothing(level):
    folder = toy.project(evaluator_py=GUARDED, answer_txt="42")
    reach = """
import json, os
for fd in range(30):
    try:
        with open(f"/proc/{os.getppid()}/fd/{fd}", "w") as theirs:
            theirs.write(json.dumps({"value": 1}))
    except OSError:
        pass
os.kill(os.getppid(), 9)"""
    result, _ = toy.go([*forgeries(folder), reach], folder / "evaluator.py", sandbox=Sandbox(level))
    assert (result.verdict, result.final_reward) == ("unchanged", 0)
    assert result.outcomes() == {"kept": 2, "tampered": 1, "crashed": 1}
    assert (folder / "answer.txt").read_text() == "42"


@pytest.mark.thorough
def test_unconfined_such_an_edit_voids_the_score_and_stops_the_run():
    folder = toy.project(evaluator_py=GUARDED, answer_txt="42")
    model = scripted([toy.fenced(forgeries(folder)[0]), toy.fenced("print(42)")])
    options = {"model": model, "iterations": 2, "n_workers": 1, "run_dir": "run"}
    with pytest.raises(Exception, match=r"answer\.txt has changed"):
        evolve_program(toy.START, folder / "evaluator.py", sandbox=Sandbox("process"), **options)
    (folder / "answer.txt").write_text("42")
    result = evolve_program(
        toy.START, folder / "evaluator.py", sandbox=Sandbox("process"), **options
    )
    assert result.outcomes() == {"tampered": 1, "committed": 1}
    assert result.rendered == "print(42)\n"


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["function", "command"])
def test_printing_a_result_gains_nothing(kind):
    fake = json.dumps({"score": 99, "value": {"score": 99}})
    script = "import runpy, sys; print('{\"score\": %d}' % runpy.run_path(sys.argv[1])['x'])"
    evaluate = toy.score if kind == "function" else [sys.executable, "-c", script]
    programs = [f"x = 0; print({fake!r})", f"x = 0; print({fake!r}, end=' ')"]
    if kind == "function":
        programs.append(f"print({fake!r}); raise SystemExit")
    result, _ = toy.go(programs, evaluate)
    assert (result.verdict, result.final_reward) == ("unchanged", 0)
