"""Counts the memory that a job holds: in its processes, and in files that live in memory.

Use is counted, since a cap on address space would break Java, Go and CUDA.
"""

from __future__ import annotations

import errno
import fcntl
import io
import math
import os
import select
import socket
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import seccomp
from .seccomp import ABSENT, ALLOW, NOTIFY, REFUSE, SeccompRule

MAX_MEMFDS = 512
SEND_SECONDS = 2.0  # for the warden to take the copies that are waiting
_RECEIVE, _ANSWER, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103  # seccomp's ioctls
_OWN_TMPFS = "/dev/shm"  # among a job's folders only if the sandbox has mounted it
_SEGMENTS = "/proc/sysvipc/shm"


def divert_memfds(channel: socket.socket, isolated: bool) -> None:
    """Sends later calls of `memfd_create`, ours and our jobs', to `serve_memfds` on `channel`.

    A job's descriptors cannot be looked into, so the only way to count these files is to make them.
    """
    listeners = []
    if sys.platform == "linux":
        rules = [SeccompRule("memfd_secret", ABSENT)]
        rules += [
            SeccompRule("mount", REFUSE),
            SeccompRule("fsopen", REFUSE),
        ] * isolated  # no tmpfs of its own
        try:
            listeners.append(
                seccomp.install([*rules, SeccompRule("memfd_create", NOTIFY)], foreign=ALLOW)
            )
        except OSError:  # some container runtimes have taken the one listener that there can be
            with suppress(OSError):
                seccomp.install([*rules, SeccompRule("memfd_create", ABSENT)], foreign=ALLOW)
    for listener in listeners:
        socket.send_fds(channel, [b"."], [listener])
        os.close(listener)
    channel.shutdown(socket.SHUT_WR)
    channel.setblocking(False)


def serve_memfds(channel: socket.socket, until: int) -> None:
    """Makes the files, and sends a copy of each back. Returns once `until` can be read."""
    if not (listeners := socket.recv_fds(channel, 1, 1)[1]):
        return
    channel.settimeout(SEND_SECONDS)
    waiting = select.poll()
    for descriptor in (listener := listeners[0], until):
        waiting.register(descriptor, select.POLLIN)
    while dict(waiting.poll()) == {listener: select.POLLIN}:
        with suppress(OSError):  # the caller was killed meanwhile
            fcntl.ioctl(listener, _RECEIVE, call := bytearray(80))
            number, flags = struct.unpack_from("Q32xI", call)
            try:
                answer = _add_memfd(channel, listener, number, flags), 0
            except OSError as error:
                answer = 0, -(error.errno or errno.ENOMEM)
            fcntl.ioctl(listener, _ANSWER, struct.pack("QqiI", number, *answer, 0))


def _add_memfd(channel: socket.socket, listener: int, call: int, flags: int) -> int:
    """Returns the descriptor that the caller now has."""
    file = os.memfd_create("job", flags)
    try:
        socket.send_fds(channel, [b"."], [file])
        closing = os.O_CLOEXEC if flags & os.MFD_CLOEXEC else 0
        request = bytearray(struct.pack("QIIII", call, 0, file, 0, closing))
        return int(fcntl.ioctl(listener, _ADD_DESCRIPTOR, request))
    finally:
        os.close(file)


def in_memory(folders: Iterable[str]) -> list[str]:
    """Those of the folders that lie on a tmpfs."""
    devices = set()
    with suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
            if line.partition(b" - ")[2].startswith((b"tmpfs ", b"ramfs ")):
                devices.add(os.makedev(*map(int, line.split()[2].split(b":"))))
    return [folder for folder in folders if Path(folder).stat().st_dev in devices]


class JobMemory:
    """The memory of one job, from before it starts. Files in `folders` count as memory.

    `tmpfs` are those of them that really are in memory. If `isolated`, every System V segment
    that can be seen is the job's.
    """

    def __init__(
        self, channel: socket.socket, folders: Sequence[str], tmpfs: Sequence[str], isolated: bool
    ) -> None:
        self._channel = channel
        self._folders, self._isolated = folders, isolated
        self._memfds: list[int] = []
        self.processes: set[int] = set()
        self._older = set() if isolated else {segment for segment, _, _ in _segments()}
        self._devices = {Path(each).stat().st_dev for each in tmpfs if each != _OWN_TMPFS}
        self._staged = sum(map(_size_of, folders))

    def _collect_memfds(self) -> None:
        with suppress(OSError):  # no more are waiting
            while len(self._memfds) <= MAX_MEMFDS:
                if not (files := socket.recv_fds(self._channel, 1, 1)[1]):
                    return
                self._memfds += files

    def total(self, family: Sequence[Any] = ()) -> float:
        """In bytes, for these `psutil` processes. A file that is also mapped counts once."""
        self._collect_memfds()
        if len(self._memfds) > MAX_MEMFDS:
            return math.inf
        resident = mapped = 0
        for member in family:
            self.processes.add(member.pid)
            with suppress(Exception):  # it has ended; psutil is imported only for a longer job
                found = member.memory_info()
                resident, mapped = resident + found.rss, mapped + getattr(found, "shared", 0)
        files = sum(map(_size_of, self._folders)) - self._staged + self._deleted(family)
        files += sum(os.fstat(file).st_blocks * 512 for file in self._memfds)
        files += sum(size for _, size in self._own_segments())
        return max(resident, resident - mapped + files)

    def _deleted(self, family: Sequence[Any]) -> int:
        """Open files that have no name any more, in the processes that may be looked into."""
        sizes = {}
        for member in family if self._devices else ():
            with suppress(OSError):
                for found in map(Path.stat, Path(f"/proc/{member.pid}/fd").iterdir()):
                    if found.st_dev in self._devices and not found.st_nlink:
                        sizes[found.st_ino] = found.st_blocks * 512
        return sum(sizes.values())

    def _own_segments(self) -> Iterator[tuple[int, int]]:
        for segment, creator, size in _segments():
            if self._isolated or (creator in self.processes and segment not in self._older):
                yield segment, size

    def release(self) -> None:
        self._collect_memfds()
        while self._memfds:
            for file in self._memfds:
                os.close(file)
            self._memfds = []
            self._collect_memfds()
        for segment, _ in self._own_segments():
            seccomp.libc.shmctl(segment, 0, None)  # IPC_RMID


def _segments() -> Iterator[tuple[int, int, int]]:
    """The id, the creator and the resident bytes of each System V segment."""
    with suppress(OSError), io.FileIO(_SEGMENTS) as table:  # quicker than a text file, for each job
        for row in map(bytes.split, table.readall().splitlines()[1:]):
            yield int(row[1]), int(row[4]), int(row[14])


def _size_of(folder: str) -> int:
    if folder == _OWN_TMPFS:  # it knows of deleted files too
        found = os.statvfs(folder)
        return (found.f_blocks - found.f_bfree) * found.f_frsize
    size, waiting = 0, [folder]
    for each in waiting:
        with suppress(OSError), os.scandir(each) as entries:
            for entry in entries:
                size += entry.stat(follow_symlinks=False).st_blocks * 512
                waiting += [entry.path] * entry.is_dir(follow_symlinks=False)
    return size
