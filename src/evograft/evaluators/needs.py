"""Finds what an evaluator's code names outside its folder: variables, modules and programs."""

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
from evograft.dataloader.source import is_too_broad
from evograft.sandbox.access import is_private, list_installation
from evograft.sandbox.settings import search_path

MAX_FILES, MAX_FILE_BYTES = 200, 2**20  # of the code that is searched
LEVELS_UP = 3  # from the evaluator's folder, in the search for a module
_SCRIPTS = (".py", ".sh", ".js", ".R", ".rb", ".pl", ".jl")
_WORD = re.compile(r"[\w+-]+", re.ASCII)
_IMPORT = re.compile(r"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)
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
        for name in sorted({*_IMPORT.findall(importing)} - sys.stdlib_module_names):
            if name == "openevolve" or PathFinder.find_spec(name, known):
                continue
            for place in places:
                if found := [
                    *place.glob(f"{name}.py"),
                    *islice(place.glob(f"{name}/*.py"), MAX_FILES),
                ]:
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
