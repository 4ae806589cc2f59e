"""Filters the system calls of this process and its descendants, on Linux."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

ALLOW, NOTIFY = 0x7FFF0000, 0x7FC00000
REFUSE, ABSENT = 0x50000 | errno.EACCES, 0x50000 | errno.ENOSYS
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # a column, the kernel's tag
_NUMBERS = {
    "add_key": (248, 217), "fsopen": (430, 430), "io_uring_setup": (425, 425),
    "keyctl": (250, 219), "memfd_create": (319, 279), "memfd_secret": (447, 447),
    "mount": (165, 40), "mq_open": (240, 180), "msgctl": (71, 187), "msgget": (68, 186),
    "msgrcv": (70, 188), "msgsnd": (69, 189), "open": (2, None), "openat": (257, 56),
    "openat2": (437, 437), "request_key": (249, 218), "seccomp": (317, 277), "semctl": (66, 191),
    "semget": (64, 190), "semop": (65, 193), "semtimedop": (220, 192), "shmat": (30, 196),
    "shmctl": (31, 195), "shmget": (29, 194), "socket": (41, 198), "truncate": (76, 45),
    "sendto": (44, 206), "sendmsg": (46, 211), "sendmmsg": (307, 269),
}  # fmt: skip
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NO_NEW_PRIVILEGES, _SET_FILTER, _KEEP_SPEED, _NEW_LISTENER = 38, 1, 4, 8
_X32 = 0x40000000  # calls of this other interface have numbers of their own

libc = ctypes.CDLL(None, use_errno=True)


class SeccompRule(NamedTuple):
    """Takes `action` on a call whose argument at `position`, under `mask`, is `value`."""

    call: str
    action: int
    position: int = 0
    mask: int = 0
    value: int = 0


def system_call(number: int, *arguments: int | bytes | None) -> int:
    given = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := libc.syscall(ctypes.c_long(number), *given)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def is_call(number: int, name: str) -> bool:
    return number == _NUMBERS[name][_MACHINES[os.uname().machine][0]]


def prctl(option: int, value: int) -> None:
    libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def forbid_new_privileges() -> None:
    prctl(_NO_NEW_PRIVILEGES, 1)


def install(rules: Iterable[SeccompRule], foreign: int) -> int:
    """Install a filter in which the first matching rule decides.

    `foreign` is the action on the calls of 32-bit programs. If a rule has `NOTIFY`, the result is
    the descriptor on which those calls arrive.
    """
    if (machine := os.uname().machine) not in _MACHINES:
        raise OSError(errno.ENOSYS, f"system calls cannot be filtered on {machine}")
    (column, tag), flags = _MACHINES[machine], _KEEP_SPEED
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, tag), (_RETURN, 0, 0, foreign)]
    steps += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32), (_RETURN, 0, 0, foreign)]
    for rule in rules:
        if (number := _NUMBERS[rule.call][column]) is not None:
            steps += [(_LOAD, 0, 0, 0), (_IF_EQUAL, 0, 4, number)]
            steps += [(_LOAD, 0, 0, 16 + 8 * rule.position), (_AND, 0, 0, rule.mask)]
            steps += [(_IF_EQUAL, 0, 1, rule.value), (_RETURN, 0, 0, rule.action)]
        flags |= _NEW_LISTENER * (rule.action == NOTIFY)
    steps.append((_RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    forbid_new_privileges()
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    return system_call(_NUMBERS["seccomp"][column] or 0, _SET_FILTER, flags, program)
