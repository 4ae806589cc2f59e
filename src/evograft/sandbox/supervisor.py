"""The program inside a cell. It runs as a script, so that it starts without the rest of evograft.

It is three generations. The *keeper* waits for its standard input to close, as it does when the run
ends or is killed, and then kills all that is left. The *warden* imports libraries once, and forks
a *job* for each order. Both adopt orphans, so no process escapes by detaching.
"""

from __future__ import annotations

import gc
import json
import mmap
import os
import pickle
import resource
import select
import shutil
import signal
import socket
import struct
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from . import landlock, memory, seccomp

LOOK_EVERY = 0.05  # seconds between counts of a job's memory and processes
MAX_PROCESSES = 256
MAX_FILE_BYTES = 2**30
_SET_DUMPABLE, _SET_CHILD_SUBREAPER = 4, 36
_WALLED = os.getpid() == 1  # only the first process of a new namespace is


def main() -> None:
    line = Connection(int(sys.argv[1]))
    setup = line.recv()
    sys.path[:] = setup["path"]
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # the kernel takes us before the run
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _prctl(_SET_DUMPABLE, 0)  # what a job starts cannot open our memory or files, nor the job's
    _prctl(_SET_CHILD_SUBREAPER, 1)
    keepers, wardens = socket.socketpair()
    if os.fork() == 0:
        keepers.close()
        with suppress(EOFError, ConnectionError):
            memory.divert_memfds(wardens, _WALLED)
            if setup["level"] == "landlock":
                landlock.protect_parent()
            _serve(line, wardens, setup["folders"], setup["shared memory"])
        os._exit(0)
    line.close()
    wardens.close()
    memory.serve_memfds(keepers, until=0)
    os.read(0, 1)
    _sweep()
    for folder in setup["removed"]:
        shutil.rmtree(folder, ignore_errors=True)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        seccomp.prctl(option, value)


def _serve(line: Connection, memfds: socket.socket, folders: list[str], shared: list[str]) -> None:
    tmpfs = memory.in_memory([*folders, *shared])
    _prctl(_SET_CHILD_SUBREAPER, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    wake, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if "preload" in (order := line.recv()):
            _preload(order["preload"])
            line.send_bytes(b"ready")
            continue
        # Unlike a pipe, a socket cannot be opened again through /proc to slip in a result.
        (out, out_end), (reply, reply_end) = (
            [end.detach() for end in socket.socketpair()] for _ in range(2)
        )
        err, err_end = os.pipe()
        usage = memory.JobMemory(memfds, [*{*tmpfs, *shared}], tmpfs, _WALLED)
        if (job := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            line.close()
            for descriptor in (out, err, reply, wake, alarm):
                os.close(descriptor)
            memfds.close()
            _work(order, out_end, err_end, reply_end)
        usage.processes.add(job)
        for descriptor in (out_end, err_end, reply_end):
            os.close(descriptor)
        # Off the heap, where a later job would inherit what this one printed.
        streams = {each: mmap.mmap(-1, int(order["output"]) + 1) for each in (out, err, reply)}
        ended = _watch(job, order, streams, wake, usage)
        usage.release()
        if not all(map(_emptied, shared)):
            return  # the cell is replaced, so that the next job finds nothing of this one
        line.send_bytes(json.dumps(ended).encode())
        for descriptor, stream in streams.items():
            os.close(descriptor)
            with stream, socket.socket(fileno=os.dup(line.fileno())) as raw:
                raw.sendall(struct.pack("!i", stream.tell()))  # `send_bytes`, less its copy
                raw.sendall(memoryview(stream)[: stream.tell()])


def _emptied(folder: str) -> bool:
    try:
        for path in Path(folder).iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    except (OSError, RecursionError):
        return False
    return os.access(folder, os.W_OK | os.X_OK)


def _preload(modules: list[str]) -> None:
    for name in modules:
        with suppress(Exception):  # the job will meet the same error, and report it
            import_module(name)
    gc.freeze()  # or each fork would copy the pages that the collector walks


def _work(order: dict[str, Any], out: int, err: int, reply: int) -> NoReturn:
    status, job = 1, os.getpid()
    try:
        os.setsid()
        os.dup2(out, 1)
        os.dup2(err, 2)
        os.chdir(order["folder"])
        if order["stdin"]:  # from a file, since a pipe would fill up if the job did not read it
            with tempfile.TemporaryFile() as given:
                given.write(order["stdin"])
                given.seek(0)
                os.dup2(given.fileno(), 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_FSIZE, MAX_FILE_BYTES)):
            with suppress(ValueError):  # it is lower already
                resource.setrlimit(limit, (most, most))
        if isinstance(work := order["work"], list):
            for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored, signal.SIG_DFL)
            os.execvp(work[0], work)
        if "numpy.random" in sys.modules:  # or every job would draw the same numbers
            sys.modules["numpy.random"].seed()
        answer = pickle.loads(work)()
        if os.getpid() == job:  # a copy that the work forked may come this way too
            with socket.socket(fileno=reply) as channel:
                channel.sendall(answer.encode())
        status = 0
    except BaseException as error:
        print(*traceback.format_exception_only(error), end="", file=sys.stderr)
    finally:
        with suppress(BaseException):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _watch(
    job: int,
    order: dict[str, Any],
    streams: dict[int, mmap.mmap],
    wake: int,
    usage: memory.JobMemory,
) -> Any:
    """Returns the limit that the job passed, if any, and its exit status."""
    began, listening = time.monotonic(), [*streams]
    look_at, deadline = began + LOOK_EVERY, began + order["timeout"]
    limit = status = None

    def listen(wait: float) -> bool:
        ready = select.select([wake, *listening], [], [], max(0, wait))[0]
        for descriptor in ready:
            if (stream := streams.get(descriptor)) is None:
                os.read(wake, 2**12)
            elif size := os.readv(descriptor, [memoryview(stream)[stream.tell() :]]):
                stream.seek(size, os.SEEK_CUR)
            else:
                listening.remove(descriptor)
        return bool(ready)

    def flooded() -> bool:
        return bool(sum(each.tell() for each in streams.values()) > order["output"])

    while limit is None and status is None:
        listen(min(look_at, deadline) - time.monotonic())
        status, now = _reap().get(job), time.monotonic()
        if flooded():
            limit = "output"
        elif status is None and now >= deadline:
            limit = "timeout"
        elif status is None and now >= look_at:
            limit, look_at = _excess(usage, order["memory"]), time.monotonic() + LOOK_EVERY
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(job, signal.SIGKILL)
    _sweep()
    while listen(0) and not flooded():
        pass
    if not limit and usage.total() > order["memory"]:  # its files outlast it
        limit = "memory"
    return limit or ("output" if flooded() else None), status


def _reap() -> dict[int, int]:
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def _excess(usage: memory.JobMemory, most: float) -> str | None:
    import psutil

    if len(family := psutil.Process().children(recursive=True)) > MAX_PROCESSES:
        return "processes"
    return "memory" if usage.total(family) > most else None


def _sweep() -> None:
    """Kills every descendant. Orphans come to us, so when we have no child there is none."""
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            if _WALLED:
                with suppress(ProcessLookupError):
                    os.kill(-1, signal.SIGKILL)
            else:
                import psutil

                for member in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        member.kill()
            time.sleep(0.001)
