"""What each level lets a job reach. Every file, socket and process here is the test's own."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import cloudpickle
import pytest

from evograft import InputError, Sandbox
from evograft.sandbox.access import build_rules
from evograft.sandbox.levels import confine
from evograft.sandbox.pool import SandboxPool
from tests.levels import CONFINED, EVERY_LEVEL, NATIVE
from tests.programs import toy

TRYING = """
import os, socket
for name, attempt in {attempts!r}.items():
    try:
        exec(attempt)
        print(name)
    except OSError:
        pass"""


def allowed(attempts, level, read=(), hidden=(), **options):
    """The names of the attempts that succeed."""
    with (
        SandboxPool(Sandbox(level, **options), read=read, hidden=hidden) as sandboxes,
        sandboxes.borrow() as sandbox,
    ):
        ended = sandbox.run([sys.executable, "-c", TRYING.format(attempts=attempts)])
    assert not ended.failure, ended
    return ended.stdout.splitlines()


def files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("private")
    return {name: f"open({str(Path(name).absolute())!r}).read()" for name in names}


@CONFINED
def test_a_job_reads_what_is_opened_and_writes_only_to_scratch(level, monkeypatch):
    files("home/diary", "project/data", "project/.env")
    home, folder = Path("home").resolve(), Path("project").resolve()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.syspath_prepend(home)
    attempts = {
        "read data": f"open('{folder}/data').read()",
        "write scratch": "os.mkdir('a'); open('new', 'w'); os.rename('new', 'a/new')",
        "write tmp": "open(os.environ['TMPDIR'] + '/new', 'w')",
        "use the system's tables": "import mimetypes; mimetypes.init()",
        "read home": f"open('{home}/diary').read()",
        "list home": f"os.listdir('{home}')",
        "delete at home": f"os.remove('{home}/diary')",
        "read keys": f"open('{folder}/.env').read()",
        "read keys by a link": f"os.link('{folder}/.env', 'k'); open('k').read()",
        "write data": f"open('{folder}/data', 'w')",
        "truncate data": f"os.truncate('{folder}/data', 0)",
        "add a file": f"open('{folder}/new', 'w').write('x')",
        "swap the folder": f"os.rename('{folder.parent}', '{folder.parent}2')",
    }
    assert allowed(attempts, level, read=[folder]) == [*attempts][:4]
    opened = allowed(attempts, level, read=[folder / "data", folder], write=[folder])
    assert opened[4:] == ["write data", "truncate data", "add a file"]


@CONFINED
@pytest.mark.parametrize("opened", ["project", "link"])
def test_secret_files_and_run_folders_are_hidden_at_any_depth(level, opened):
    plain = files("project/data", "project/deep/er/data", "project/runs/notes", "project/old/kept")
    private = files(
        *("project/prod.env", "project/credentials.json", "project/deep/er/id_rsa"),
        *("project/.evograft/1/report.html", "project/deep/.git/config", "project/old/answers"),
        *("project/runs/a/journal.sqlite", "project/runs/a/ledger/x", "project/cases.csv"),
    )
    Path("link").symlink_to("project")
    Path("project/alias").symlink_to("cases.csv")
    private["alias"] = f"open('{Path.cwd()}/project/alias').read()"
    attempts = {n: a.replace("/project/", f"/{opened}/") for n, a in (plain | private).items()}
    read = [Path(opened), Path(opened, "old/kept")]
    assert allowed(attempts, level, read, [Path("project/alias"), Path("project/old")]) == [*plain]


@CONFINED
def test_a_secret_file_is_opened_by_its_own_name(level):
    attempts = files("project/prod.env", "project/.env")
    assert allowed(attempts, level, [Path("project"), Path("project/prod.env")]) == [*attempts][:1]


@pytest.mark.thorough
@CONFINED
def test_thousands_of_paths_can_be_hidden(level):
    attempts = files("project/script", *(f"project/{n}.txt" for n in range(3_500)))
    hidden = [*map(Path, attempts)][1:]
    some = dict([*attempts.items()][::100])
    assert allowed(some, level, [Path("project")], hidden) == ["project/script"]


@CONFINED
def test_an_evaluator_gets_no_copy_of_a_secret_file_or_an_earlier_run(level):
    names = "data.txt", "prod.env", "keys/id_rsa", "old/journal.sqlite", "runs/a/journal.sqlite"
    source = f"import os\nevaluate = lambda _: sum(map(reads, {names}))\n"
    source += "def reads(name):\n try: return bool(open(name).read())\n except OSError: return 0"
    folder = toy.project(evaluator_py=source)
    files(*(folder / name for name in names))
    assert toy.go([], folder / "evaluator.py", sandbox=Sandbox(level))[0].baseline_reward == 1


@CONFINED
def test_the_runs_environment_and_processes_are_out_of_reach(level):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        attempts = {
            "environment": f"open('/proc/{os.getpid()}/environ').read()",
            "another's environment": f"open('/proc/{other.pid}/environ').read()",
            "working folder": f"os.listdir('/proc/{os.getpid()}/cwd')",
            "signal": f"os.kill({other.pid}, 0)",
        }
        reached = allowed(attempts, level)
    assert reached == ["signal"] * ("signals" in Sandbox(level).describe())


@pytest.mark.thorough
@CONFINED
def test_there_is_no_network_unless_it_is_opened(level):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as unix,
        tempfile.TemporaryDirectory() as short,
    ):
        udp.bind(("127.0.0.1", 0))
        udp.setblocking(False)
        unix.bind(f"{short}/socket")
        unix.listen()
        attempts = {
            "tcp": f"socket.create_connection({tcp.getsockname()})",
            "udp": f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            "unix": f"socket.socket(socket.AF_UNIX).connect({unix.getsockname()!r})",
        }
        reached = allowed(attempts, level)
        assert "tcp" not in reached
        assert ("unix" in reached) == ("Unix sockets" in Sandbox(level).describe())
        with pytest.raises(BlockingIOError):
            udp.recv(1)
        assert allowed(attempts, level, network=True)[:2] == ["tcp", "udp"]


PARALLEL = """
import multiprocessing as mp
from multiprocessing.shared_memory import SharedMemory

def add(total, name):
    block = SharedMemory(name)
    block.buf[0] = 7
    for _ in range(500):
        with total.get_lock():
            total.value += 1

if __name__ == "__main__":
    for context in map(mp.get_context, ("fork", "spawn")):
        total, block = context.Value("i"), SharedMemory(create=True, size=1)
        adders = [context.Process(target=add, args=(total, block.name)) for _ in range(2)]
        [each.start() for each in adders], [each.join() for each in adders]
        print(total.value, block.buf[0])
        block.unlink()
    with mp.get_context("fork").Pool(2) as pool, mp.get_context("fork").Manager() as manager:
        print(pool.map(abs, [-1, -2]), manager.list([3]))
"""


@pytest.mark.thorough
@CONFINED
def test_multiprocessing_works(level):
    with SandboxPool(Sandbox(level)) as sandboxes, sandboxes.borrow() as sandbox:
        (sandbox.scratch / "job.py").write_text(PARALLEL)
        ended = sandbox.run([sys.executable, "job.py"])
    assert ended.stdout == "1000 7\n1000 7\n[1, 2] [3]\n", ended.stderr


FILL = """
import ctypes, mmap, os, socket, time
def fill(file, megabytes=100):
    for _ in range(megabytes):
        os.write(file, b"x" * 2**20)
    return file
"""
HOARDS = {
    "memfd": "[fill(os.memfd_create('x')) for _ in range(8)]",
    "memfd in a socket": """
ends = socket.socketpair()
for _ in range(16):
    socket.send_fds(ends[0], [b"."], [file := fill(os.memfd_create("x"), 50)])
    os.close(file)""",
    "many memfds": "[os.close(fill(os.memfd_create('x'), 0)) for _ in range(600)]",
    "segments": """
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
for _ in range(20):
    assert (segment := libc.shmget(0, 40 * 2**20, 0o1600)) >= 0, "refused"
    ctypes.memset(address := libc.shmat(segment, None, 0), 1, 40 * 2**20)
    libc.shmdt(ctypes.c_void_p(address))""",
    "shared memory": """
import _posixshmem
for n in range(8):
    os.close(fill(_posixshmem.shm_open(f"/hoard{n}", os.O_CREAT | os.O_RDWR, 0o600)))""",
    "scratch": "[os.close(fill(os.open(str(n), os.O_CREAT | os.O_RDWR))) for n in range(8)]",
}


def in_the_job(code):
    return cloudpickle.dumps(lambda: exec(code, {}) or "")


@pytest.mark.thorough
@EVERY_LEVEL
@pytest.mark.parametrize("hoard", ["memfd", "memfd in a socket", "many memfds", "segments"])
def test_memory_held_outside_any_process_is_stopped_by_the_limit(level, hoard):
    with SandboxPool(Sandbox(level, memory_mb=100)) as sandboxes, sandboxes.borrow() as sandbox:
        ended = sandbox.run(in_the_job(FILL + HOARDS[hoard]))
        refused = (level, hoard) == ("landlock", "segments")
        assert "refused" in ended.stderr if refused else ended.failure == "memory"
        modest = "assert mmap.mmap(fill(os.memfd_create('x'), 20), 0)[:1] == b'x'"
        assert not sandbox.run(in_the_job(FILL + modest)).failure


@pytest.mark.thorough
@CONFINED
@pytest.mark.parametrize("hoard", ["shared memory", "scratch"])
def test_files_in_a_tmpfs_count_as_memory_and_are_not_left(level, hoard, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs:
        if hoard == "scratch":
            monkeypatch.setattr(tempfile, "tempdir", tmpfs)
        with SandboxPool(Sandbox(level, memory_mb=40)) as sandboxes:
            with sandboxes.borrow() as sandbox:
                assert sandbox.run(in_the_job(FILL + HOARDS[hoard])).failure == "memory"
            with sandboxes.borrow() as sandbox:
                left = "import _posixshmem; _posixshmem.shm_open('/hoard0', 0)"
                assert "FileNotFoundError" in sandbox.run(in_the_job(left)).stderr


@pytest.fixture
def bwrap(monkeypatch):
    """Leaves only git on the PATH, and installs a stand-in for bubblewrap if it is called."""
    Path("bin").mkdir()
    Path("bin/git").symlink_to(subprocess.getoutput("command -v git"))
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))

    def install(script):
        Path("bin/bwrap").write_text(f"#!/bin/sh\n{script}")
        Path("bin/bwrap").chmod(0o755)

    return install


UNCONFINED = 'while [ "$1" != /bin/sh ]; do shift; done; exec "$1" "$2" "$3" "$4" "$5" .'


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "bubblewrap is not installed"),
        ("echo no namespaces >&2; exit 1", r"cannot start here \(no namespaces"),
        ("exit 0", "cannot start here"),
        (UNCONFINED, "let a probe write outside"),
        ("echo opened/plain outside", "let a probe read outside"),
    ],
)
def test_a_level_that_fails_the_probe_is_passed_over_or_if_named_refused(bwrap, script, cause):
    if script:
        bwrap(script)
    with pytest.raises(InputError, match=cause if NATIVE == "landlock" else "no sandbox level"):
        Sandbox("bubblewrap").describe()
    assert Sandbox().describe().startswith(f"Sandbox: {NATIVE} (no network")


def test_with_no_level_a_run_is_refused_unless_process_is_named(bwrap, monkeypatch):
    bwrap("exit 1")
    monkeypatch.setattr("evograft.sandbox.levels.SEATBELT_PROGRAM", "/bin/false")
    monkeypatch.setattr(sys, "executable", "/bin/false")  # which would set Landlock up
    with pytest.raises(InputError, match=rf"(?s)cannot be confined.*{NATIVE}.*--sandbox process"):
        toy.go(["x = 1"], run_dir="run")
    assert not Path("run").exists()
    assert "Candidates can reach your files" in Sandbox("process").describe()


OLD_KERNEL = """
from evograft.sandbox import landlock
landlock.version = lambda: 1
landlock.run_confined()"""


@pytest.mark.thorough
def test_the_first_version_of_landlock_keeps_files_from_being_truncated():
    files("data")
    Path("rules").write_text('{"rules": {"/": "read"}, "network": false}')
    attempts = {
        "read": "open('data').read()",
        "by name": "os.truncate('data', 0)",
        "by opening": "os.open('data', os.O_RDONLY | os.O_TRUNC)",
    }
    job = [sys.executable, "-c", TRYING.format(attempts=attempts)]
    assert subprocess.check_output([sys.executable, "-c", OLD_KERNEL, "rules", *job]) == b"read\n"
    assert Path("data").read_text() == "private"


def test_no_file_name_becomes_part_of_the_seatbelt_profile():
    files(name := 'a")) (allow default/key')
    folder = Path(name).resolve().parent
    access = build_rules([folder], (), [folder / "key"], network=False)
    _, _, profile, *defined = confine("seatbelt", access, Path.cwd()).command
    text, names = Path(profile).read_text(), dict(d[2:].split("=", 1)[::-1] for d in defined)
    opened, key = (f'(subpath (param "{names[str(p)]}"))' for p in (folder, folder / "key"))
    assert f"(allow file-read* (require-all {opened} (require-not {key})))" in text
    assert text.count("(") == text.count(")")
    assert not re.search("allow default|remote ip", text)
