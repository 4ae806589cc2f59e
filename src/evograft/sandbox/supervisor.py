"""The program inside a `SandboxProcess`. It runs as a script, without the rest of evograft.

It has three generations of processes. The reaper waits for its standard input to close, as it does
when the run ends or is killed, and then kills all that is left. The fork server imports libraries
once, and forks each job. Both adopt orphans, so no process escapes by detaching.

`run_and_reap` is such a reaper for a single command, which is how a coding agent is run.
"""

from __future__ import annotations

import errno
import fcntl
import gc
import io
import json
import math
import mmap
import os
import pickle
import resource
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
import traceback
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from . import landlock, seccomp
from .seccomp import ABSENT, ALLOW, NOTIFY, REFUSE, SeccompRule

POLL_SECONDS = 0.05  # between counts of a job's memory and processes
MAX_PROCESSES = 256
MAX_FILE_BYTES = 2**30
_SET_DUMPABLE, _SET_CHILD_SUBREAPER = 4, 36
_ISOLATED = os.getpid() == 1  # true only in a new PID namespace
MAX_MEMFDS = 512
SEND_SECONDS = 2.0  # for the fork server to take the copies that are waiting
# The ioctls of seccomp's user notifications.
_NOTIFY_RECEIVE, _NOTIFY_SEND, _NOTIFY_ADD_FD = 0xC0502100, 0xC0182101, 0x40182103
_OWN_TMPFS = "/dev/shm"  # among a job's folders only if the sandbox has mounted it
_SEGMENTS = "/proc/sysvipc/shm"


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    setup = connection.recv()
    sys.path[:] = setup["path"]
    if (port := setup["port"]) and setup["level"] == "bubblewrap":
        _send_listener(connection, port)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # to be killed before the run is
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _prctl(_SET_DUMPABLE, 0)  # a job's children cannot open our memory or files, nor the job's
    _adopt_orphans()
    reaper_end, server_end = socket.socketpair()
    if os.fork() == 0:
        reaper_end.close()
        with suppress(EOFError, ConnectionError):
            _divert_calls(server_end, _ISOLATED, bool(port) and setup["level"] == "landlock")
            if setup["level"] == "landlock":
                landlock.protect_parent()
            _serve(connection, server_end, setup["folders"], setup["shared memory"])
        os._exit(0)
    connection.close()
    server_end.close()
    _serve_calls(reaper_end, until=0)
    os.read(0, 1)
    _kill_descendants()
    for folder in setup["removed"]:
        shutil.rmtree(folder, ignore_errors=True)


def run_and_reap() -> None:
    """Run one command, such as a coding agent's, and then kill every process that it has started.

    The command is one line of JSON on the standard input. It is stopped early if that input has
    more to read or closes, as it does when the run dies. This process stays outside the
    confinement, where the command cannot kill it.
    """
    job = json.loads(io.FileIO(0, closefd=False).readline())  # a buffer would swallow the stop
    _adopt_orphans()
    with Path(job["stdin"]).open("rb") as stdin:
        child = subprocess.Popen(job["command"], stdin=stdin, cwd=job["folder"], env=job["env"])
    while child.poll() is None and not select.select([0], [], [], POLL_SECONDS)[0]:
        pass
    _kill_descendants()


def _send_listener(connection: Connection, port: int) -> None:
    """Listen in this network namespace, and hand the socket to the pool, which is outside it."""
    with (
        socket.create_server(("127.0.0.1", port)) as listener,
        socket.socket(fileno=os.dup(connection.fileno())) as raw,
    ):
        socket.send_fds(raw, [b"."], [listener.fileno()])


def _adopt_orphans() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        seccomp.prctl(option, value)


def _serve(
    connection: Connection, memfds: socket.socket, folders: list[str], shared: list[str]
) -> None:
    """Run the fork server: preload modules and run jobs, one at a time, as the pool asks."""
    tmpfs = _find_tmpfs([*folders, *shared])
    _adopt_orphans()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    wake, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if "preload" in (spec := connection.recv()):
            _preload(spec["preload"])
            connection.send_bytes(b"ready")
            continue
        # Unlike a pipe, a socket cannot be opened again through /proc to slip in a result.
        (out, out_end), (reply, reply_end) = (
            [end.detach() for end in socket.socketpair()] for _ in range(2)
        )
        err, err_end = os.pipe()
        memory = JobMemory(memfds, [*{*tmpfs, *shared}], tmpfs, _ISOLATED)
        if (job := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            connection.close()
            for descriptor in (out, err, reply, wake, alarm):
                os.close(descriptor)
            memfds.close()
            _run_job(spec, out_end, err_end, reply_end)
        memory.pids.add(job)
        for descriptor in (out_end, err_end, reply_end):
            os.close(descriptor)
        # Buffer outside the heap, from which a later job would inherit what this one printed.
        streams = {each: mmap.mmap(-1, int(spec["output"]) + 1) for each in (out, err, reply)}
        ended = _watch_job(job, spec, streams, wake, memory)
        memory.release()
        if not all(map(empty_folder, shared)):
            return  # the process is replaced, so that the next job finds nothing of this one
        connection.send_bytes(json.dumps(ended).encode())
        for descriptor, stream in streams.items():
            os.close(descriptor)
            with stream, socket.socket(fileno=os.dup(connection.fileno())) as raw:
                raw.sendall(struct.pack("!i", stream.tell()))  # as `send_bytes`, with no copy
                raw.sendall(memoryview(stream)[: stream.tell()])


def empty_folder(folder: str | Path, keep: Collection[str] = ()) -> bool:
    """Delete a folder's entries, except the names in `keep`. Return whether it can be reused."""
    try:
        for path in [path for path in Path(folder).iterdir() if path.name not in keep]:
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


def _run_job(spec: dict[str, Any], out: int, err: int, reply: int) -> NoReturn:
    """Run a command or a pickled function in this forked process, and exit."""
    status, job = 1, os.getpid()
    try:
        os.setsid()
        os.dup2(out, 1)
        os.dup2(err, 2)
        os.chdir(spec["folder"])
        os.environ.update(spec["environment"])
        if spec["stdin"]:
            _feed_stdin(spec["stdin"])
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for limit, maximum in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_FSIZE, MAX_FILE_BYTES)):
            with suppress(ValueError):  # it is lower already
                resource.setrlimit(limit, (maximum, maximum))
        if isinstance(work := spec["work"], list):
            landlock.restore_signals()
            os.execvp(work[0], work)
        if "numpy.random" in sys.modules:  # or every job would draw the same numbers
            sys.modules["numpy.random"].seed()
        answer = pickle.loads(work)()
        if os.getpid() == job:  # a fork of the job may return here too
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


def _feed_stdin(data: bytes) -> None:
    """Give the job a pipe to read. A file could be read again, by code that a scorer runs."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    if rest := data[os.write(writing, data) :]:
        os.set_blocking(writing, True)
        if (child := os.fork()) == 0:
            try:
                os.close(reading)
                if os.fork() == 0:  # an orphan, so that the job has no child that it did not start
                    with os.fdopen(writing, "wb") as pipe:
                        pipe.write(rest)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    os.dup2(reading, 0)
    for descriptor in (reading, writing):
        os.close(descriptor)


def _watch_job(
    job: int, spec: dict[str, Any], streams: dict[int, mmap.mmap], wake: int, memory: JobMemory
) -> Any:
    """Collect a job's output until it ends. Return the limit it passed, if any, and its status."""
    began, listening = time.monotonic(), [*streams]
    poll_at, deadline = began + POLL_SECONDS, began + spec["timeout"]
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

    def is_over_output_limit() -> bool:
        return bool(sum(each.tell() for each in streams.values()) > spec["output"])

    while limit is None and status is None:
        listen(min(poll_at, deadline) - time.monotonic())
        status, now = _reap().get(job), time.monotonic()
        if is_over_output_limit():
            limit = "output"
        elif status is None and now >= deadline:
            limit = "timeout"
        elif status is None and now >= poll_at:
            limit = _find_exceeded_limit(memory, spec["memory"])
            poll_at = time.monotonic() + POLL_SECONDS
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(job, signal.SIGKILL)
    _kill_descendants()
    while listen(0) and not is_over_output_limit():
        pass
    if not limit and memory.total() > spec["memory"]:  # the job's files outlast it
        limit = "memory"
    return limit or ("output" if is_over_output_limit() else None), status


def _reap() -> dict[int, int]:
    """Return the exit status of each child that has ended, by its process id."""
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def _find_exceeded_limit(memory: JobMemory, maximum: float) -> str | None:
    import psutil

    if len(processes := psutil.Process().children(recursive=True)) > MAX_PROCESSES:
        return "processes"
    return "memory" if memory.total(processes) > maximum else None


def _kill_descendants() -> None:
    """Kill every descendant. Orphans become our children, so with no child there is none left."""
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            if _ISOLATED:
                with suppress(ProcessLookupError):
                    os.kill(-1, signal.SIGKILL)
            else:
                import psutil

                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()
            time.sleep(0.001)


def _divert_calls(channel: socket.socket, isolated: bool, sockets: bool) -> None:
    """Send later calls of `memfd_create`, ours and our jobs', to `_serve_calls` on `channel`.

    A job's descriptors cannot be inspected, so the only way to count these files is to create them.
    With `sockets`, the calls that create an IPv4 socket go there too.
    """
    listeners = []
    if sys.platform == "linux":
        rules = [SeccompRule("memfd_secret", ABSENT)]
        if isolated:  # a job must not mount a tmpfs of its own
            rules += [SeccompRule("mount", REFUSE), SeccompRule("fsopen", REFUSE)]
        diverted = [SeccompRule("memfd_create", NOTIFY), *[landlock.INTERNET_SOCKET] * sockets]

        def install(action: int) -> int:
            chosen = (each._replace(action=action) for each in diverted)
            return seccomp.install([*rules, *chosen], foreign=ALLOW)

        try:
            listeners.append(install(NOTIFY))
        except OSError:  # some container runtimes have taken the one listener that there can be
            with nullcontext() if sockets else suppress(OSError):
                install(ABSENT)
    for listener in listeners:
        socket.send_fds(channel, [b"."], [listener])
        os.close(listener)
    channel.shutdown(socket.SHUT_WR)
    channel.setblocking(False)


def _serve_calls(channel: socket.socket, until: int) -> None:
    """Create each memfd or socket that a job asks for, until `until` is readable."""
    if not (listeners := socket.recv_fds(channel, 1, 1)[1]):
        return
    channel.settimeout(SEND_SECONDS)
    waiting = select.poll()
    for descriptor in (listener := listeners[0], until):
        waiting.register(descriptor, select.POLLIN)
    while dict(waiting.poll()) == {listener: select.POLLIN}:
        with suppress(OSError):  # the caller was killed meanwhile
            fcntl.ioctl(listener, _NOTIFY_RECEIVE, call := bytearray(80))
            number, kind, flags = struct.unpack_from("Q8xi20xI", call)
            try:
                if seccomp.is_call(kind, "socket"):
                    answer = _add_loopback_socket(listener, number, flags), 0
                else:
                    answer = _add_memfd(channel, listener, number, flags), 0
            except OSError as error:
                answer = 0, -(error.errno or errno.ENOMEM)
            fcntl.ioctl(listener, _NOTIFY_SEND, struct.pack("QqiI", number, *answer, 0))


def _add_memfd(channel: socket.socket, listener: int, call: int, flags: int) -> int:
    """Create a memfd in the calling process, and send a copy to the fork server."""
    file = os.memfd_create("job", flags)
    try:
        socket.send_fds(channel, [b"."], [file])
        return _add_descriptor(listener, call, file, closes=bool(flags & os.MFD_CLOEXEC))
    finally:
        os.close(file)


def _add_loopback_socket(listener: int, call: int, kind: int) -> int:
    """Create a TCP socket in the calling process. Only a capability could untie it from `lo`."""
    if kind & ~(socket.SOCK_NONBLOCK | socket.SOCK_CLOEXEC) != socket.SOCK_STREAM:
        raise PermissionError(errno.EACCES, "not a TCP socket")
    with socket.socket(socket.AF_INET, kind) as made:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        closes = bool(kind & socket.SOCK_CLOEXEC)
        return _add_descriptor(listener, call, made.fileno(), closes=closes)


def _add_descriptor(listener: int, call: int, file: int, *, closes: bool) -> int:
    """Copy a descriptor into the calling process, and return its number there."""
    request = bytearray(struct.pack("QIIII", call, 0, file, 0, os.O_CLOEXEC * closes))
    return int(fcntl.ioctl(listener, _NOTIFY_ADD_FD, request))


def _find_tmpfs(folders: Iterable[str]) -> list[str]:
    """Return those of the folders that lie on a tmpfs."""
    devices = set()
    with suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
            if line.partition(b" - ")[2].startswith((b"tmpfs ", b"ramfs ")):
                devices.add(os.makedev(*map(int, line.split()[2].split(b":"))))
    return [folder for folder in folders if Path(folder).stat().st_dev in devices]


class JobMemory:
    """Counts the memory that one job holds, in its processes and in files.

    Use is counted, because a cap on address space would break Java, Go and CUDA. Create the object
    before the job starts. Files in `folders` count as memory, and `tmpfs` are those folders that
    really are in memory. If `isolated`, every visible System V segment is the job's.
    """

    def __init__(
        self, channel: socket.socket, folders: Sequence[str], tmpfs: Sequence[str], isolated: bool
    ) -> None:
        self._channel = channel
        self._folders, self._isolated = folders, isolated
        self._memfds: list[int] = []
        self.pids: set[int] = set()
        self._older = set() if isolated else {segment for segment, _, _ in _list_segments()}
        self._devices = {Path(each).stat().st_dev for each in tmpfs if each != _OWN_TMPFS}
        self._staged = sum(map(_measure_folder, folders))

    def _collect_memfds(self) -> None:
        with suppress(OSError):  # no more are waiting
            while len(self._memfds) <= MAX_MEMFDS:
                if not (files := socket.recv_fds(self._channel, 1, 1)[1]):
                    return
                self._memfds += files

    def total(self, processes: Sequence[Any] = ()) -> float:
        """Return the bytes held, given the job's `psutil` processes. A mapped file counts once."""
        self._collect_memfds()
        if len(self._memfds) > MAX_MEMFDS:
            return math.inf
        resident = mapped = 0
        for process in processes:
            self.pids.add(process.pid)
            with suppress(Exception):  # it has ended; psutil is not imported here
                found = process.memory_info()
                resident, mapped = resident + found.rss, mapped + getattr(found, "shared", 0)
        files = (
            sum(map(_measure_folder, self._folders))
            - self._staged
            + self._measure_deleted(processes)
        )
        files += sum(os.fstat(file).st_blocks * 512 for file in self._memfds)
        files += sum(size for _, size in self._list_own_segments())
        return max(resident, resident - mapped + files)

    def _measure_deleted(self, processes: Sequence[Any]) -> int:
        """Return the size of open but deleted files, in the processes that may be inspected."""
        sizes = {}
        for process in processes if self._devices else ():
            with suppress(OSError):
                for found in map(Path.stat, Path(f"/proc/{process.pid}/fd").iterdir()):
                    if found.st_dev in self._devices and not found.st_nlink:
                        sizes[found.st_ino] = found.st_blocks * 512
        return sum(sizes.values())

    def _list_own_segments(self) -> Iterator[tuple[int, int]]:
        for segment, creator, size in _list_segments():
            if self._isolated or (creator in self.pids and segment not in self._older):
                yield segment, size

    def release(self) -> None:
        self._collect_memfds()
        while self._memfds:
            for file in self._memfds:
                os.close(file)
            self._memfds = []
            self._collect_memfds()
        for segment, _ in self._list_own_segments():
            seccomp.libc.shmctl(segment, 0, None)  # IPC_RMID


def _list_segments() -> Iterator[tuple[int, int, int]]:
    """Yield the id, the creator and the resident bytes of each System V segment."""
    with suppress(OSError), io.FileIO(_SEGMENTS) as table:  # quicker than a text file, for each job
        for row in map(bytes.split, table.readall().splitlines()[1:]):
            yield int(row[1]), int(row[4]), int(row[14])


def _measure_folder(folder: str) -> int:
    if folder == _OWN_TMPFS:  # statvfs counts deleted files too
        found = os.statvfs(folder)
        return (found.f_blocks - found.f_bfree) * found.f_frsize
    size, waiting = 0, [folder]
    for each in waiting:
        with suppress(OSError), os.scandir(each) as entries:
            for entry in entries:
                size += entry.stat(follow_symlinks=False).st_blocks * 512
                waiting += [entry.path] * entry.is_dir(follow_symlinks=False)
    return size
