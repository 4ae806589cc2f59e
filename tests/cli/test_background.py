import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from evograft.engine.result import read_run
from evograft.storage.folder import is_running
from tests import servers, toy
from tests.programs import toy as programs

EVOGRAFT = (sys.executable, "-m", "evograft")
EVOLVE = ("evolve", "rows.csv", "--model", "openai:toy", "--start", "start.md", "--no-examples")
RUN = (*EVOLVE, "--lockstep", "--max-calls", "200", "--run-dir", "run")
PROGRAM = ("program", "project/start.py", "project/evaluator.py", "--model", "openai:toy")

pytestmark = pytest.mark.filterwarnings("ignore:subprocess .* is still running")


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Held:
    """The toy model, which keeps its answers back while `when(request count)` holds."""

    def __init__(self, server, when):
        self.reached, self._free = threading.Event(), threading.Event()
        self._server, self._when = server, when
        server.answer = self

    def __call__(self, prompt):
        if not self._free.is_set() and self._when(len(self._server.requests)):
            self.reached.set()
            self._free.wait(60)
        return toy.answer(prompt)

    def free(self):
        self._free.set()


@pytest.fixture
def server(server):
    rows = "".join(f"{task.prompt},{task.gold}\n" for task in toy.tasks())
    Path("rows.csv").write_text(f"question,answer\n{rows}")
    Path("start.md").write_text("Be safe.\n")
    programs.project(start_py="x = 0\n", evaluator_py=programs.EVALUATOR)
    return server


def ended(run_dir="run"):
    log = Path(run_dir, "log.txt")
    until(lambda: not is_running(Path(run_dir)))
    until(lambda: any(last in log.read_text() for last in ("Next ", "To go on")))
    return read_run(Path(run_dir))


def cancel(cli, held):
    """Lets the calls in flight end once the run has heard, as a real model's would."""
    assert held.reached.wait(60)
    threading.Timer(0.4, held.free).start()
    return cli("cancel", "run").out


@pytest.mark.slow
def test_a_detached_run_outlives_its_terminal_and_logs_its_result(cli, server):
    held = Held(server, lambda requests: requests > 30)
    Path("evograft.toml").write_text("detach = true\n")
    shell = subprocess.Popen(
        ["sh", "-c", '"$@" >out 2>err; kill -HUP 0', "sh", *EVOGRAFT, *RUN], start_new_session=True
    )
    assert shell.wait(60) == -signal.SIGHUP
    assert Path("err").read_text().count("Using the settings") == 1
    for expected in ("running in the background", "evograft status run", "evograft cancel run"):
        assert expected in Path("out").read_text()
    assert held.reached.wait(60)
    status = cli("status", "run").out
    for expected in ("running", "% of --max-calls 200", "run/log.txt", "evograft cancel run"):
        assert expected in status
    held.free()
    assert ended().result.verdict == "improved"
    log = Path("run/log.txt").read_text()
    assert all(said in log for said in ("60 rows", "+Handle red.", "evograft apply run"))


@pytest.mark.thorough
def test_after_two_accepted_edits_a_cancelled_run_is_shown_and_applied_unconfirmed(cli, server):
    held = Held(server, lambda _: read_run(Path("run")).dev["prompt"].count("Handle") >= 2)
    cli(*RUN, "--detach", "--workers", 2)
    said = cancel(cli, held)
    accepted = read_run(Path("run")).dev["prompt"].count("Handle")  # one review may commit several
    assert accepted >= 2
    assert all(
        x in said for x in ("cancelled", f"{accepted} accepted edits", "evograft resume run")
    )
    shown = cli("show", "run")
    assert (shown.out.count("Handle"), "unconfirmed" in shown.err) == (accepted, True)
    assert json.loads(cli("diff", "run", "--json").out)["confirmed"] is False
    assert "unconfirmed" in cli("apply", "run", "--force").err
    assert Path("start.md").read_text().strip() == shown.out.strip()
    assert "nothing to cancel" in cli("cancel", "run").out


@pytest.mark.slow
def test_usage_counts_every_request_over_a_cancel_and_a_resume(cli, server):
    held = Held(server, lambda requests: requests > 10)
    foreground = subprocess.Popen([*EVOGRAFT, *RUN, "--max-calls", "40", "--workers", "1"])
    cancel(cli, held)
    assert foreground.wait(60) == 130
    assert read_run(Path("run")).usage.calls == len(server.requests) == 11
    Path("run/stop").touch()  # a request that came too late must not stop the next attempt
    started = json.loads(cli("resume", "run", "--detach", "--json").out)
    run = ended(started["run_dir"])
    assert run.state == "finished"
    assert 11 < run.usage.calls == len(server.requests) <= 40
    assert run.usage.tokens == server.tokens
    assert json.loads(cli("cancel", "run", "--json").out)["cancelled"] is False


def test_cancel_leaves_a_python_program_alone(cli):
    reached, free, results = threading.Event(), threading.Event(), []

    def run(rendered, task):
        reached.set()
        free.wait(60)
        return toy.run(rendered, task)

    host = threading.Thread(target=lambda: results.append(toy.go(run=run, run_dir="run")))
    host.start()
    assert reached.wait(60)
    assert "inside another program" in cli("cancel", "run", status=1).err
    free.set()
    host.join()
    assert results[0].verdict == "improved"
    assert "no run in" in cli("cancel", "nowhere", status=2).err


@pytest.mark.thorough
def test_a_folder_of_other_files_is_refused_in_the_foreground(cli, server):
    assert "holds other files" in cli(*EVOLVE, "--run-dir", "project", "--detach", status=2).err
    assert sorted(os.listdir("project")) == ["evaluator.py", "start.py"]  # noqa: PTH208


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "said"), [(("--gold", "anser"), "Did you mean"), (("--max-tokens", 5), "max_tokens")]
)
def test_bad_input_exits_2_in_the_foreground(cli, server, flags, said):
    printed = cli(*EVOLVE, *flags, "--detach", "--json", status=2)
    assert (said in printed.err, printed.out, server.requests) == (True, "", [])


@pytest.mark.slow
def test_a_later_fault_is_in_the_log_and_the_status_without_the_key(cli, server):
    held = Held(server, lambda requests: requests > 30)
    cli(*RUN, "--detach")
    key = server.environment["OPENAI_API_KEY"]
    server.inject(servers.error(401, f"The key {key} is revoked."))
    held.free()
    assert ended().state == "stopped"
    assert "[redacted] is revoked" in Path("run/log.txt").read_text()
    assert "is revoked" in cli("status", "run").out
    files = [file for file in Path("run").rglob("*") if file.is_file()]
    assert not any(key.encode() in file.read_bytes() for file in files)


@pytest.mark.slow
def test_a_bad_key_is_reported_in_the_foreground(cli, server):
    server.answer = lambda _: servers.BAD_KEY
    assert "Incorrect API key" in cli(*RUN, "--detach", status=1).err


@pytest.mark.slow
def test_a_model_that_never_answers_holds_up_neither_detach_nor_cancel(cli, server):
    server.answer = lambda _: servers.STALL
    assert json.loads(cli(*RUN, "--detach", "--json").out)["state"] == "running"
    assert "being run already" in cli("resume", "run", "--detach", status=2).err
    stopped = json.loads(cli("cancel", "run", "--json").out)
    assert (stopped["cancelled"], stopped["usage"]["calls"]) == (True, len(server.requests))


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_nobody_was_told_of_stops(server, ending):
    """The launcher stays for as long as the start is being evaluated, which waits for a file."""
    waiting = "import os, time\nwhile not os.path.exists({!r}):\n    time.sleep(0.02)\n"
    Path("project/start.py").write_text(waiting.format(f"{Path.cwd()}/project/go") + "x = 0\n")
    held = Held(server, lambda _: True)
    launcher = subprocess.Popen([*EVOGRAFT, *PROGRAM, "--run-dir", "run", "--detach"])
    until(lambda: Path("run/ledger").exists())
    launcher.send_signal(ending)
    assert launcher.wait(60) == (130 if ending == signal.SIGINT else -ending)
    Path("project/go").touch()
    until(lambda: not is_running(Path("run")))
    assert read_run(Path("run")).state == "stopped"
    held.free()


@pytest.mark.slow
def test_a_failing_start_exits_2_and_leaves_no_folder(cli, server):
    Path("project/start.py").write_text("x = 1 / 0\n")
    printed = cli(*PROGRAM, "--run-dir", "run", "--detach", status=2)
    assert "ZeroDivisionError" in printed.err
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_quiet_openevolve_project_detaches_into_its_own_folder(cli, server):
    server.answer = programs.add_one
    flags = ("-i", 2, "--output", "out", "--log-level", "ERROR", "--detach", "--json")
    run_dir = Path(json.loads(cli(*PROGRAM, *flags).out)["run_dir"])
    assert run_dir.parent == Path("out").absolute()
    assert ended(run_dir).result.final_reward >= 1
    assert Path("out/best/best_program.py").read_text() != "x = 0\n"


@pytest.mark.slow
def test_a_folder_run_detaches_and_its_log_ends_with_the_next_command(cli, server):
    Path("skill").mkdir()
    Path("skill/rules.md").write_text("Be safe.\n")
    Path("skill/run.sh").write_text("grep -q Handle rules.md && echo yes || echo no\n")
    server.answer = lambda _: "<add>Handle it.</add>"
    folder = ("--start", "skill", "--run-cmd", "sh run.sh", "--frozen", "run.sh")
    cli(*RUN, *folder, "--max-calls", 80, "--workers", 2, "--detach")
    assert ended().result.verdict == "improved"
    assert Path("run/log.txt").read_text().endswith("evograft apply run\n")
    assert "one prompt" in cli("show", "run", "--messages", status=2).err


def test_a_dry_run_stays_in_the_foreground(cli, server):
    assert "estimate" in json.loads(cli(*RUN, "--detach", "--dry-run", "--json").out)
    assert not Path("run").exists()
