"""A script that confines itself with Landlock and seccomp, on Linux, and then runs a command.

It needs no privilege and no namespace, so it works in containers. `run_offline` takes away only the
network, for the shell of a coding agent.
"""

from __future__ import annotations

import json
import os
import signal
import stat
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress

from . import seccomp
from .seccomp import ABSENT, ALLOW, REFUSE, SeccompRule, system_call

PORTS_SINCE, SIGNALS_SINCE, SOCKETS_SINCE = 4, 6, 9  # versions of Landlock that confine these
_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446
_EXECUTE, _WRITE, _READ, _LIST, _REMOVE_FOLDER, _REMOVE_FILE = (1 << bit for bit in range(6))
_MOVE, _TRUNCATE, _CONTROL_DEVICE, _CONNECT = (1 << bit for bit in range(13, 17))
_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 5: 16, SOCKETS_SINCE: 17}  # the number of rights
_FOR_FILES = _EXECUTE | _WRITE | _READ | _TRUNCATE | _CONTROL_DEVICE | _CONNECT
_GRANTED = {"read": _EXECUTE | _READ | _LIST, "write": -1}
# A right on a folder holds for all below it, so a folder with a hidden entry cannot have these.
_REVEALING = _EXECUTE | _READ | _CONNECT | _REMOVE_FOLDER | _REMOVE_FILE | _MOVE
_SCOPES = 0b11  # abstract Unix sockets, and signals
# What the user's other processes share through these is not a file, so Landlock cannot guard it.
_IPC_CALLS = (
    "add_key", "keyctl", "request_key", "mq_open", "msgctl", "msgget", "msgrcv", "msgsnd",
    "semctl", "semget", "semop", "semtimedop", "shmat", "shmctl", "shmget",
)  # fmt: skip
_AF_UNIX, _AF_INET, _CAPABILITIES_V3 = 1, 2, 0x20080522
_BIND_TCP, _CONNECT_TCP, _FAST_OPEN = 1, 2, 0x20000000
# Landlock's own rules for the network leave out most protocols.
_OFFLINE_RULES = (
    SeccompRule("io_uring_setup", ABSENT),
    SeccompRule("socket", ALLOW, 0, 0xFFFFFFFF, _AF_UNIX),
    SeccompRule("socket", REFUSE),
)
# Landlock limits the port but not the host, so the supervisor creates these sockets itself, and
# ties them to the loopback device. TCP Fast Open would connect without Landlock's check.
INTERNET_SOCKET = SeccompRule("socket", ALLOW, 0, 0xFFFFFFFF, _AF_INET)
_ONE_PORT_RULES = (
    INTERNET_SOCKET,
    *(
        SeccompRule(call, REFUSE, position, _FAST_OPEN, _FAST_OPEN)
        for call, position in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3))
    ),
)


def version() -> int:
    """Return the kernel's version of Landlock, or 0 if it has none or forbids it."""
    try:
        return system_call(_CREATE, None, 0, 1)
    except OSError:
        return 0


def run_confined() -> None:
    """Confine this process and exec. The arguments are a JSON file of rules, and the command."""
    with open(sys.argv[1], "rb") as file:  # noqa: PTH123 (pathlib is slow to import)
        config = json.load(file)
    try:
        port = 0 if config["network"] or version() < PORTS_SINCE else config["port"]
        _restrict(dict(_list_grants(config["rules"])), _get_known_rights(), port)
        seccomp.install(_list_seccomp_rules(config["network"], port), foreign=ABSENT)
        # Root's capabilities would let it read other processes, and load code into the kernel.
        if seccomp.libc.capset(struct.pack("Ii", _CAPABILITIES_V3, 0), bytes(24)):
            raise OSError("capabilities cannot be dropped")
        restore_signals()
        os.execv(sys.argv[2], sys.argv[2:])
    except OSError as error:
        sys.exit(f"landlock: {error}")


def run_offline() -> None:
    """Exec the command in the arguments with no network, inside a sandbox that has one."""
    seccomp.install(_OFFLINE_RULES, foreign=ABSENT)
    restore_signals()
    os.execvp(sys.argv[1], sys.argv[1:])


def restore_signals() -> None:
    """Stop ignoring the signals that Python ignores, since a command would inherit that."""
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)


def protect_parent() -> None:
    """Stop this process and its descendants from sending signals to their ancestors."""
    if version() >= SIGNALS_SINCE:
        _restrict({"/": _MOVE}, _MOVE)  # every layer forbids moving files unless it grants that


def _get_known_rights() -> int:
    if not (found := version()):
        raise OSError("this kernel has no Landlock, or it is switched off")
    return (1 << max(count for since, count in _RIGHTS_BY_VERSION.items() if since <= found)) - 1


def _list_grants(rules: Mapping[str, str]) -> Iterator[tuple[str, int]]:
    """Yield each path with its rights.

    Landlock can only allow, so a folder that holds a hidden path is opened entry by entry.
    """
    hidden = [path for path, mode in rules.items() if mode == "hidden"]
    above = {path[:end] or "/" for path in hidden for end, c in enumerate(path) if c == "/"}
    inodes = {_read_inode(path) for path in hidden}  # a right on a hard link would open the file
    waiting = [(path, _GRANTED[mode]) for path, mode in rules.items() if mode != "hidden"]
    for path, rights in waiting:
        if path not in above:
            yield path, rights
            continue
        yield path, rights & ~_REVEALING
        with suppress(OSError), os.scandir(path) as entries:
            plain = (each.path for each in entries if not each.is_symlink())
            waiting += [
                (p, rights) for p in plain if p not in rules and _read_inode(p) not in inodes
            ]


def _read_inode(path: str) -> tuple[int, int] | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _restrict(grants: Mapping[str, int], handled: int, port: int = 0) -> None:
    tcp = _BIND_TCP | _CONNECT_TCP if port else 0
    attributes = struct.pack("QQQ", handled, tcp, _SCOPES * (version() >= SIGNALS_SINCE))
    ruleset = system_call(_CREATE, attributes, len(attributes), 0)
    if port:
        system_call(_ADD_RULE, ruleset, 2, struct.pack("QQ", _CONNECT_TCP, port), 0)
    for path, rights in grants.items():
        try:
            opened = os.open(path, os.O_PATH)
        except OSError:  # it is gone, or closed to the user anyway
            continue
        possible = handled if stat.S_ISDIR(os.fstat(opened).st_mode) else handled & _FOR_FILES
        system_call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights & possible, opened), 0)
        os.close(opened)
    seccomp.forbid_new_privileges()
    system_call(_RESTRICT, ruleset, 0)
    os.close(ruleset)


def _list_seccomp_rules(network: bool, port: int) -> Iterator[SeccompRule]:
    yield from (SeccompRule(call, ABSENT) for call in _IPC_CALLS)
    yield SeccompRule("io_uring_setup", ABSENT)  # its requests do not pass this filter
    if port:
        yield from _ONE_PORT_RULES
    if not network:
        yield from _OFFLINE_RULES
    if not _get_known_rights() & _TRUNCATE:
        yield SeccompRule("truncate", REFUSE)
        yield SeccompRule("openat2", ABSENT)
        for call, position in (("open", 1), ("openat", 2)):
            for unwritable in (os.O_RDONLY, os.O_ACCMODE):
                mask = os.O_TRUNC | os.O_ACCMODE
                yield SeccompRule(call, REFUSE, position, mask, os.O_TRUNC | unwritable)
