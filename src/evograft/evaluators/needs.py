"""Gives an evaluator what it needs in the sandbox: its own files, and what its code names."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from importlib.machinery import PathFinder
from itertools import islice
from pathlib import Path

from evograft.core.secrets import PROVIDER_KEY, WEB_TOKEN, is_secret_name, redact, redact_url
from evograft.dataloader.source import HOUR, is_too_broad, write_file
from evograft.evaluators.job import OVERLAY
from evograft.sandbox.access import is_private, list_installation
from evograft.sandbox.settings import search_path

MAX_FILES, MAX_FILE_BYTES = 200, 2**20  # of the code that is searched
MAX_ENTRIES, MAX_COPIED_BYTES = 200, 2**22  # of the evaluator's folder, staged for each job
MAX_LINKS = 2_000
LEVELS_UP = 3  # from the evaluator's folder, in the search for a module
_SCRIPTS = (".py", ".sh", ".js", ".R", ".rb", ".pl", ".jl")
_WORD = re.compile(r"[\w+-]+", re.ASCII)
IMPORTED_MODULE = re.compile(r"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)
# The start of a string literal, in source code or in a pickle.
_LITERAL = r"""(?:["']|\x8c[\s\S])"""
_VARIABLE = re.compile(rf"""{_LITERAL}(\w+)(?=["'\x94])|(?:\$[{{(]?|\benv\.)(\w+)""", re.ASCII)
_COMMAND = re.compile(rf"""(?:{_LITERAL}|&& )([\w+-]+)(?=["' \x94])""", re.ASCII)
# These describe the user's session, and would point a job at places that it cannot reach.
_SESSION = re.compile(r"HOME|PATH|(OLD)?PWD|TE?MP(DIR)?|SHLVL|_|(PYTHON|XDG_|SSH_|EVOGRAFT_).*")
_CREDENTIAL = re.compile(
    r"(^|_)(PASS(WD|PHRASE)?|PWD?|AUTH|CREDENTIALS?|DSN|COOKIE|WEBHOOK|PAT)($|_)", re.IGNORECASE
)
_GENERATED = re.compile(rf"{PROVIDER_KEY}|{WEB_TOKEN}|(?=[A-Za-z]{{0,23}}\d)[A-Za-z\d]{{24}}")
_OWN_PATH = re.compile(r"__file__|__dirname|BASH_SOURCE|dirname \W?\$0")
_WRITES = re.compile(
    r"""mkdir|makedirs|\bdir ?=|write_(text|bytes)|\.to_csv|\.save|FileHandler|shutil\.copy"""
    r"""|["']([wax][bt+]*|-o)["']"""
)


class EvaluatorNeeds:
    """What the code of an evaluator in the folder `home` names, so that the sandbox can open it.

    The code is `files` and `inline`, with the scripts and modules that they name in turn. `folders`
    hold the modules that it or the `start` imports from outside `home`.
    """

    def __init__(
        self, home: Path, files: Iterable[Path], inline: bytes, start: Collection[str]
    ) -> None:
        self._home, self._code = home, {Path(): inline.decode("latin-1")}
        self.folders: list[Path] = []
        waiting = [*files, *self._find_scripts(self._code[Path()])]
        for file in waiting:
            if file not in self._code and len(self._code) < MAX_FILES:
                text = self._code[file] = _read_code(file)
                waiting += self._find_scripts(text)
                if "sys.path" in text or "PYTHONPATH" in text:
                    waiting += self._find_modules(text, "\n".join([text, *start]))
        named = {a or b for text in self._code.values() for a, b in _VARIABLE.findall(text)}
        present = sorted(name for name in named & {*os.environ} if not _SESSION.fullmatch(name))
        self.withheld = [name for name in present if _is_secret(name, os.environ[name])]
        self.variables = {name: os.environ[name] for name in present if name not in self.withheld}
        self.programs = dict(self._find_programs())

    @cached_property
    def _scripts(self) -> list[Path]:
        return [] if is_too_broad(self._home) else sorted(self._home.iterdir())

    def _find_scripts(self, text: str) -> Iterator[Path]:
        """Yield the scripts and packages beside the evaluator that `text` names."""
        words = {*_WORD.findall(text)}
        for entry in self._scripts:
            if entry.stem in words and (entry.suffix in _SCRIPTS or entry.name == "Makefile"):
                yield entry
            elif entry.name in words and os.path.isfile(entry / "__init__.py"):
                yield from islice(entry.rglob("*.py"), MAX_FILES)

    def _find_modules(self, text: str, importing: str) -> Iterator[Path]:
        """Find imports in the folders above `home`, and in their subfolders that `text` names."""
        words = {*_WORD.findall(text)}
        above = [each for each in self._home.parents[:LEVELS_UP] if not is_too_broad(each)]
        places = [*above]
        for folder in places:
            with suppress(OSError):
                named = (each for each in folder.iterdir() if each.name in words)
                places += [each for each in named if each.is_dir() and not each.is_symlink()]
        known = [str(self._home), *sys.path]
        for name in sorted({*IMPORTED_MODULE.findall(importing)} - sys.stdlib_module_names):
            if name == "openevolve" or PathFinder.find_spec(name, known):
                continue
            for place in places:
                package = islice(place.glob(f"{name}/*.py"), MAX_FILES)
                if found := [*place.glob(f"{name}.py"), *package]:
                    is_new = place not in self.folders and not place.is_relative_to(self._home)
                    self.folders += [place] * (is_new and not is_private(place))
                    yield from found
                    break

    def _find_programs(self) -> Iterator[tuple[str, Path]]:
        """Yield the programs on the PATH, under the home folder, that the code may call."""
        words: set[str] = set()
        for file, text in self._code.items():
            words.update((_COMMAND if file.suffix in (".py", "") else _WORD).findall(text))
        path = search_path()
        own = [Path(each) for each in path.split(os.pathsep)[1:]]
        for folder in (each for each in own if each.is_relative_to(Path.home())):
            with suppress(OSError):
                for name in sorted(words & {each.name for each in folder.iterdir()}):
                    if shutil.which(name, path=path) == str(folder / name):
                        yield name, folder / name

    @property
    def toolchain_variables(self) -> dict[str, str]:
        """Tell rustup where its toolchains are, since a job has a home folder of its own."""
        if not any(each.with_name("rustup").exists() for each in self.programs.values()):
            return {}
        named = {name: value for name, value in os.environ.items() if name == "RUSTUP_TOOLCHAIN"}
        home = os.environ.get("RUSTUP_HOME") or str(Path.home() / ".rustup")
        return {"RUSTUP_HOME": home, **named}

    @property
    def tools(self) -> list[Path]:
        """The installations of `programs`. Rust's programs call one another, so all are opened."""
        found = [path for each in self.programs.values() for path in list_installation(each)]
        if rustup := self.toolchain_variables.get("RUSTUP_HOME"):
            rust = (each for each in self.programs.values() if each.with_name("rustup").exists())
            found += [Path(rustup), *(each.parent for each in rust)]
        return found

    @property
    def may_write_beside_itself(self) -> bool:
        code = "\n".join(self._code.values())
        return bool(_OWN_PATH.search(code) and _WRITES.search(code))

    def describe(self) -> list[str]:
        given = [*self.variables, *map(str, [*self.folders, *self.programs.values()])]
        lines = [f"The evaluator is given what it names: {', '.join(given)}."] * bool(given)
        withheld = f"The evaluator is not given what looks secret: {', '.join(self.withheld)}."
        return lines + [withheld] * bool(self.withheld)


def _read_code(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES)
    except OSError:
        return ""
    return "" if b"\0" in data else data.decode("latin-1")


def _is_secret(name: str, value: str) -> bool:
    """Judge more strictly than for `--pass-env`, since the user did not ask for this variable."""
    if is_secret_name(name) or _CREDENTIAL.search(name) or redact(redact_url(value)) != value:
        return True
    return bool(_GENERATED.search(value)) and not os.path.exists(value)


class EvaluatorFiles:
    """The files beside the evaluator, staged in each job's folder so that relative paths work.

    Small files are copied, so the evaluator may overwrite them. Large ones are linked.
    """

    def __init__(
        self, folder: Path | None, excluded: Collection[Path], writable: Collection[Path]
    ) -> None:
        self._links: dict[str, Path] = {}
        self.folders: list[str] = []
        self._files: dict[str, tuple[bytes, int]] = {}
        self._bytes_left = MAX_COPIED_BYTES
        entries = sorted(folder.iterdir(), key=Path.is_dir) if folder else []
        wanted = (
            e for e in entries if e.name[0] != "." and e.name != "__pycache__" and e not in excluded
        )
        for entry in islice(wanted, MAX_ENTRIES):
            special = any(path.is_relative_to(entry) for path in (*excluded, *writable))
            if special or not self._copy(entry):
                self._links[entry.name] = entry

    def _copy(self, entry: Path) -> bool:
        """Read a file or folder into memory, unless it has to be linked. Return whether it was."""
        with suppress(OSError):
            room = MAX_ENTRIES - len(self._files) - len(self.folders)
            tree = [entry, *islice(entry.rglob("*"), room)]
            named = {str(path.relative_to(entry.parent)): path for path in tree}
            files = {name: path for name, path in named.items() if path.is_file()}
            size = sum(path.stat().st_size for path in files.values())
            if len(tree) > room or size > self._bytes_left or any(map(Path.is_symlink, tree)):
                return False
            if any(map(is_private, tree)):  # link it instead, so that the sandbox still hides it
                return False
            self._files |= {
                n: (path.read_bytes(), path.stat().st_mode) for n, path in files.items()
            }
            self.folders += [name for name, path in named.items() if path.is_dir()]
            self._bytes_left -= size
            return True
        return False

    @property
    def names(self) -> list[str]:
        return [*self._links, *self._files]

    @property
    def modules(self) -> Iterator[bytes]:
        return (data for name, (data, _) in self._files.items() if name.endswith((".py", "js")))

    def stage(self, scratch: Path) -> None:
        for name in self.folders:
            (scratch / name).mkdir(parents=True, exist_ok=True)
        for name, (data, mode) in self._files.items():
            write_file(scratch / name, data, mode, age=HOUR)
        for name, target in self._links.items():
            (scratch / name).symlink_to(target)


class FolderOverlay:
    """A writable stand-in for the evaluator's folder, at its own path under `OVERLAY` in scratch.

    What is not copied is linked. So are the `opened` paths around the folder, so that `..` works.
    """

    def __init__(
        self,
        home: Path,
        hidden: Collection[Path],
        writable: Collection[Path],
        opened: Collection[Path],
    ) -> None:
        self._files = EvaluatorFiles(home, hidden, writable)
        self._home, self.folder = home, f"{OVERLAY}{home}"
        around = {*home.iterdir()}
        for folder in home.parents:
            inside = (each for each in opened if folder in each.parents)
            around.update(folder / each.relative_to(folder).parts[0] for each in inside)
            if any(map(folder.is_relative_to, opened)):
                around.update(islice(folder.iterdir(), MAX_LINKS + 1))
        staged = {home / Path(name).parts[0] for name in self._files.names}
        staged.update(home / name for name in self._files.folders)
        linked = sorted(around - staged - {home, *home.parents})
        self._links = {f"{OVERLAY}{path}": path for path in linked}

    @property
    def is_too_large(self) -> bool:
        return len(self._links) > MAX_LINKS

    @property
    def names(self) -> list[str]:
        return [*(f"{self.folder}/{name}" for name in self._files.names), *self._links]

    def locate(self, word: str, inside: Path) -> str:
        """Return a word of a command, or its place in the overlay if it is a file in the folder."""
        is_own = word.startswith("/") and Path(word).parent.resolve() == self._home
        return str(inside / self.folder / Path(word).name) if is_own else word

    def stage(self, scratch: Path) -> None:
        (scratch / self.folder).mkdir(parents=True)
        self._files.stage(scratch / self.folder)
        for name, target in self._links.items():
            (scratch / name).symlink_to(target)
