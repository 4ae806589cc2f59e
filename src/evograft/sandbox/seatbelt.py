"""Confinement by Seatbelt, on macOS: a profile for `sandbox-exec`."""

from __future__ import annotations

from pathlib import Path

from evograft.sandbox.access import AccessRules, ConfinedCommand, Mode

PROGRAM = "/usr/bin/sandbox-exec"
_BASE = """\
(version 1)
(deny default)
(allow process-exec process-fork)
(allow signal (target same-sandbox))
(deny process-info*)
(allow process-info* (target same-sandbox))
(allow process-info-listpids)
(allow sysctl-read (require-not (sysctl-name-prefix "kern.procargs")))
(allow ipc-posix-sem ipc-posix-shm)
(allow file-read-metadata)
(allow file-read* (literal "/") (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read* file-write-data (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
(allow system-socket (socket-domain AF_UNIX))
(allow mach-lookup
  (global-name "com.apple.system.opendirectoryd.libinfo")
  (global-name "com.apple.system.logger")
  (global-name "com.apple.logd"))"""
_NETWORK = """\
(allow system-socket)
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip "*:*"))
(allow mach-lookup
  (global-name "com.apple.SecurityServer")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration")
  (global-name "com.apple.SystemConfiguration.configd")
  (global-name "com.apple.networkd")
  (global-name "com.apple.ocspd")
  (global-name "com.apple.trustd.agent"))"""
_OPERATIONS = {"read": "file-read*", "write": "file-read* file-write* network*"}


def confine(access: AccessRules, home: Path, supervised: bool) -> ConfinedCommand:
    """Paths are parameters, so that no name of a file can be read as part of the profile."""
    own: dict[Path, Mode] = {home / "scratch": "write", home / "tmp": "write"}
    rules = access.rules | own
    within = {path: f'(subpath (param "P{n}"))' for n, path in enumerate(rules)}
    lines = [_BASE, *[_NETWORK] * access.network]
    for path, mode in rules.items():
        if mode != "hidden":  # exceptions in place of `deny`, so the order of rules cannot matter
            inner = [p for p, m in rules.items() if m not in (mode, "write") and path in p.parents]
            exceptions = "".join(f" (require-not {within[each]})" for each in inner)
            lines.append(f"(allow {_OPERATIONS[mode]} (require-all {within[path]}{exceptions}))")
    (profile := home / "profile.sb").write_text("\n".join(lines))
    paths = [f"-DP{n}={path}" for n, path in enumerate(rules)]
    return ConfinedCommand([PROGRAM, "-f", str(profile), *paths], home / "scratch", home / "tmp")
