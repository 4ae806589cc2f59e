"""A repository's test and benchmark commands, and the files that they need or freeze."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from evograft.core.errors import InputError
from evograft.core.paths import matches_patterns
from evograft.core.secrets import redact
from evograft.dataloader.source import is_too_broad
from evograft.sandbox.access import list_installation
from evograft.sandbox.settings import search_path

USUALLY_FROZEN = (
    "test", "tests", "__tests__", "testdata", "test_*", "test.*", "tests.*", "*_test.*", "*.test.*",
    "*.spec.*", "bench", "benches", "benchmark", "benchmarks", "bench.*", "benchmark.*", "bench_*",
    "*_bench.*", "*.bench.*", "conftest.py", "pytest.ini", "pytest.toml", "tox.ini", "noxfile.py",
    "setup.cfg", "pyproject.toml", "sitecustomize*", "usercustomize*", "*.dist-info", "*.egg-info",
    "package.json", "jest.config.*", "vitest.config.*", "Makefile", "CMakeLists.txt", "Cargo.toml",
)  # fmt: skip
VENVS = ".venv", "venv"
_WORD = re.compile(r"""'[^']*'|"[^"$`\\]*"|[^\s"';&|<>()=]+""")
_PROJECT_FILES = "pyproject.toml", "setup.py", "setup.cfg"
MAX_WRAPPER_BYTES = 2**20
# A file that a line runs: the command itself, or the first argument of an interpreter.
_PROGRAM = re.compile(r"(?m)(?:^|[;&|(]|\b(?:exec|time|then|do) )[ \t@]*(?:\w+=\S* +)*([\w./-]+)")
_SCRIPT = re.compile(
    r"(?i)(?<![\w.-])(?:(?:python|pypy)[\d.]*|node|deno|bun|tsx|ts-node|(?:ba|z)?sh|ruby|perl|php"
    r"""|lua|julia|rscript)[)}"]*(?: +(?:run\b|-\S+))* +["']?(?:\$[^/\n]*/)?([\w./-]+)"""
)
_TASK_RUNNER = re.compile(r"\b(npm|pnpm|yarn|bun|make|just)\b([^;&|\n]*)")
_RECIPE_FILES = "GNUmakefile", "Makefile", "makefile", "justfile", "Justfile"


class RepositoryCommand:
    """A shell command that runs at the root of a copy of the repository.

    A file that it names is looked for from the root, and then from `base`. `inside` has those of
    the repository, which come to mean the copy's, and `outside` has the others.
    """

    def __init__(self, flag: str, line: str, root: Path, base: Path) -> None:
        if not line.strip():
            raise InputError(f'{flag} is empty. Give a command, such as "python run.py".')
        if redact(line) != line:
            raise InputError(f"{flag} holds a secret key, which candidates could read.")
        self.flag, self._root, self._base = flag, root, base
        self.inside: list[str] = []
        self.outside: list[Path] = []
        self.tools: list[Path] = []
        self.line = _WORD.sub(self._resolve_word, line)
        self.inside += _list_wrapped_scripts(self.line, root)

    def _resolve_word(self, found: re.Match[str]) -> str:
        (word, *test_id), root = found[0].strip("'\"").partition("::"), self._root
        if found.string[: found.start()].rstrip().endswith(">"):  # an output
            return found[0]
        if found.string[: found.start()].endswith("-m "):
            self.inside += [name for name in _module_files(word) if os.path.isfile(root / name)]
            return found[0]
        if "/" not in word and (program := shutil.which(word, path=search_path())):
            self.tools += list_installation(Path(program))
            return found[0]
        paths = (Path(os.path.normpath(each / word)) for each in (root, self._base))
        exists = (p for p in paths if os.path.isfile(p) or ("/" in word and _is_folder_in(p, root)))
        path = next(exists, None)
        if path is None or not word:
            return found[0]
        if not (real := path.parent.resolve() / path.name).is_relative_to(root):
            self.outside.append(path)
            self.tools += list_installation(path) if path.parent.name == "bin" else ()
            return shlex.quote("".join([str(path), *test_id]))
        name = real.relative_to(root).as_posix()
        if path.is_file() and not name.startswith(tuple(f"{each}/" for each in VENVS)):
            self.inside.append(name)
        is_relative = not word.startswith(("/", "..")) and os.path.exists(root / word)
        return found[0] if is_relative else shlex.quote("".join([f"./{name}", *test_id]))

    @property
    def readable(self) -> list[Path]:
        """The files outside the repository, with their folders, whose modules they may import."""
        return [*self.outside, *(f.parent for f in self.outside if not is_too_broad(f.parent))]


def _module_files(module: str) -> tuple[str, str]:
    """Return the files that `python -m module` may run."""
    path = module.replace(".", "/")
    return f"{path}.py", f"src/{path}.py"


def _is_folder_in(path: Path, root: Path) -> bool:
    return os.path.isdir(path) and path.resolve().is_relative_to(root)


def _list_wrapped_scripts(line: str, root: Path) -> list[str]:
    """Return the files that a line runs, also through shell scripts, npm scripts and make rules.

    Files that those only name, such as the sources that they compile, stay editable.
    """
    found: dict[str, None] = {}
    texts = [line]
    for text in texts:
        inner = [*_list_task_lines(text, root)]
        for word in (*_PROGRAM.findall(text), *_SCRIPT.findall(text)):
            for name in map(os.path.normpath, (word, *_module_files(word))):
                if not name.startswith(("/", "..", *VENVS)) and os.path.isfile(root / name):
                    found[name] = None
                    body = _read_wrapper(root / name)
                    inner += [body] * bool(name.endswith(".sh") or re.match(r"#!.*sh\b", body))
        texts += [each for each in dict.fromkeys(inner) if each not in texts]
    return [*found]


def _list_task_lines(text: str, root: Path) -> Iterator[str]:
    """Yield the commands of each script of package.json, or rule of make, that `text` calls."""
    for runner, arguments in _TASK_RUNNER.findall(text):
        for task in arguments.split():
            if runner in ("make", "just"):
                rule = rf"(?m)^{re.escape(task)} *:(.*)((?:\n[ \t].*)*)"
                for file in _RECIPE_FILES:
                    for needed, recipe in re.findall(rule, _read_wrapper(root / file)):
                        yield from (f"make {needed}", recipe)
                continue
            with suppress(ValueError, LookupError, TypeError):
                scripts = json.loads(_read_wrapper(root / "package.json"))["scripts"]
                names = task, f"pre{task}", f"post{task}"
                yield from (str(scripts[name]) for name in names if name in scripts)


def _read_wrapper(file: Path) -> str:
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(MAX_WRAPPER_BYTES).decode("utf-8-sig", "replace")
    return ""


def list_default_frozen(
    commands: Iterable[RepositoryCommand], editable: Sequence[str]
) -> list[str]:
    """Return the patterns of tests, benchmarks and their settings, but for those of `editable`."""
    patterns = dict.fromkeys([*(name for c in commands for name in c.inside), *USUALLY_FROZEN])
    return [each for each in patterns if not any(matches_patterns(n, [each]) for n in editable)]


def find_import_roots(names: Iterable[str]) -> list[str]:
    """Return the folders from which a repository's Python modules are imported, once installed."""
    files = {*map(PurePosixPath, names)}
    if PurePosixPath("__init__.py") in files:  # the repository is itself a package
        return [".."]
    projects = {PurePosixPath(), *(file.parent for file in files if file.name in _PROJECT_FILES)}
    used = {folder for file in files if file.suffix == ".py" for folder in file.parents}
    roots = (
        project / name for project in sorted(projects) for name in ("src", "lib", "python", "")
    )
    return [
        str(root)
        for root in roots
        if root in used
        and root / "__init__.py" not in files
        and not matches_patterns(str(root), USUALLY_FROZEN)
    ]
