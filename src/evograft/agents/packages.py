"""Installs the packages of a model-written tool into a folder of their own, with the user's pip.

Only wheels are installed, and nothing imports them outside the sandbox.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from evograft.core.artifact import digest
from evograft.core.errors import Rejected
from evograft.core.paths import cache_folder
from evograft.core.secrets import redact
from evograft.core.text import one_line

MAX_NAMED, MAX_INSTALLED = 5, 40  # packages for one tool, without and with their dependencies
MAX_MB, MAX_SECONDS = 1_000, 300  # for one install, downloads included
_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
_PIN = re.compile(rf"{_NAME.pattern}==[0-9][a-z0-9.!]*(\+[a-z0-9]+)?")
_UNREACHABLE = re.compile(r"Retrying \(|Connection\w*Error|ProxyError|SSLError|[Tt]imed out")
_NO_BUILD = "evograft builds no package"
# With --only-binary, pip still builds a dependency that a wheel names by its URL. It starts builds
# and checkouts with an environment of their own, as it otherwise does only for a keyring.
_PIP = f"""
import runpy, sys
def refuse_builds(event, given):
    if event == "subprocess.Popen" and given[3] is not None and "keyring" not in str(given[0]):
        raise SystemExit({_NO_BUILD!r})
sys.addaudithook(refuse_builds)
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""
_OPTIONS = "--only-binary=:all:", "--no-user", "--no-input", "--retries=1", "--timeout=30"


def normalise_name(name: str) -> str:
    """Return a package's name as an index writes it. Raise `Rejected` if it is not a plain name."""
    plain = re.sub(r"[-_.]+", "-", name).lower()
    if len(plain) > 100 or not _NAME.fullmatch(plain):
        detail = f"{one_line(name)!r} is not a package's plain name, with no version, URL or option"
        raise Rejected("bad_package", detail)
    return plain


def resolve_packages(names: Sequence[str], constraints: str = "") -> str:
    """Install packages, and return a line `name==version` for each and for its dependencies.

    `constraints` are such lines, which the versions must agree with. A failure is `Rejected`.
    """
    if len(names) > MAX_NAMED:
        raise Rejected("bad_package", f"a tool may name at most {MAX_NAMED} packages")
    with _work_folder() as work:
        (work / "constraints").write_text("\n".join(_parse_pins(constraints, sys.maxsize)))
        options = f"--constraint={work / 'constraints'}", f"--report={work / 'report'}"
        _run_pip(work, options, map(normalise_name, names))
        installed = json.loads((work / "report").read_bytes())["install"]
        if any(each["is_direct"] for each in installed):
            raise _explain(_NO_BUILD)
        found = (each["metadata"] for each in installed)
        lines = sorted(f"{normalise_name(e['name'])}=={e['version']}\n" for e in found)
        _keep(work, _folder_for(pins := "".join(lines)))
    return pins


def install_pins(pins: str) -> Path:
    """Return the folder that holds exactly these versions, which are installed if it is absent."""
    if not (folder := _folder_for(pins)).exists():
        with _work_folder() as work:
            _run_pip(work, ["--no-deps"], _parse_pins(pins))
            _keep(work, folder)
    return folder


def _parse_pins(text: str, most: int = MAX_INSTALLED) -> list[str]:
    pins = sorted({*text.lower().split()})
    if wrong := [each for each in pins if not _PIN.fullmatch(each)]:
        raise Rejected("bad_package", f"{one_line(wrong[0])!r} is not like name==1.2")
    if len(pins) > most:
        raise Rejected("bad_package", f"it needs {len(pins)} packages, and the limit is {most}")
    return pins


def _folder_for(pins: str) -> Path:
    interpreter = sys.implementation.cache_tag, sysconfig.get_platform()
    return cache_folder("packages", digest([*interpreter, *_parse_pins(pins)]))


@contextmanager
def _work_folder() -> Iterator[Path]:
    try:
        (cache := cache_folder("packages")).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as work:
            yield Path(work)
    except OSError as error:
        detail = f"{error.strerror}: set XDG_CACHE_HOME to a folder that has room for packages"
        raise Rejected("install_failed", detail) from None


def _keep(work: Path, folder: Path) -> None:
    """Move a finished install into the cache in one step, unless another has got there first."""
    try:
        (work / "site").rename(folder)
    except OSError:
        if not folder.exists():
            raise


def _run_pip(work: Path, options: Iterable[str], wanted: Iterable[str]) -> None:
    """Install into `work`/site. Downloads go to `work` too, so that its size bounds both."""
    command = [sys.executable, "-P", "-c", _PIP, "install", f"--target={work / 'site'}"]
    command += [*_OPTIONS, "--no-cache-dir", "--disable-pip-version-check", *options, *wanted]
    deadline, environment = time.monotonic() + MAX_SECONDS, {**os.environ, "TMPDIR": str(work)}
    with (
        (work / "log").open("wb") as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        ) as pip,
    ):
        try:
            while pip.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    pip.wait(min(0.5, MAX_SECONDS))
                if _count_bytes(work) > MAX_MB * 2**20:
                    raise Rejected("install_failed", f"the packages take over {MAX_MB:,} MB")
                if pip.returncode is None and time.monotonic() > deadline:
                    raise Rejected("install_failed", f"pip took over {MAX_SECONDS} s")
        finally:
            pip.kill()
    if pip.returncode:
        raise _explain((work / "log").read_text(errors="replace"))


def _count_bytes(folder: Path) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for file in files:
            with suppress(OSError):  # pip has moved it
                total += Path(parent, file).lstat().st_size
    return total


def _explain(log: str) -> Rejected:
    """Say why pip failed. No address is quoted, since that of a private index may hold a key."""
    if _NO_BUILD in log:
        return Rejected("bad_package", "a dependency is named by its URL, and not by the index")
    if _UNREACHABLE.search(log):
        return Rejected("offline", "pip's index cannot be reached, so no package can be installed")
    if missing := re.search(r"No matching distribution found for ([\w.=<>!~,-]+)", log):
        return Rejected("bad_package", f"pip's index has no wheel of {missing[1]} for this machine")
    if "ResolutionImpossible" in log:
        return Rejected("bad_package", "the versions conflict with each other, or another tool's")
    last = re.sub(r"\S+://\S+", "URL", redact(log.strip().rpartition("\n")[2]))
    return Rejected("install_failed", f"pip failed: {one_line(last, 300)}")
