"""Rejects a candidate that reaches for the evaluator or its data, where the start does not."""

from __future__ import annotations

import marshal
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from evograft.core.errors import Rejected
from evograft.core.paths import matches
from evograft.dataloader.source import Source
from evograft.evaluators.program import audit
from evograft.evaluators.program.kinds import Work

MAX_LOG_BYTES = 2**20
_WITH_AUDIT = f'export PYTHONPATH="$0${{PYTHONPATH:+:$PYTHONPATH}}" {audit.OUTERMOST}=1; exec "$@"'
_QUOTED = re.compile(r"""["']([^"'\s]{1,255})["']""")
_WORD = re.compile(r"""[^\s"'<>|;()=]{1,255}""")
_IMPORTED = re.compile(r"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)
_COMMENT = re.compile(r"(?:^|(?<=\s))(?:# |#$|//|/\*|\* |-- ).*", re.MULTILINE)
_DOCSTRING = re.compile(r'''""".*?(?:"""|\Z)''', re.DOTALL)


class TamperCheck:
    """What the start does is allowed, and is learned each time that the start is evaluated.

    The evaluator's `files` are those in its `folders`, which are copied into scratch as `names`,
    and the frozen ones. Python is audited as it runs. Other code is searched for their names.
    """

    def __init__(
        self,
        source: Source,
        folders: Sequence[Path],
        files: Collection[Path],
        names: Collection[str],
        writable: Sequence[Path],
    ) -> None:
        self._source, self._folders, self._writable = source, folders, writable
        self._frozen = [name for name in source.carried if matches(name, source.frozen)]
        self._in_scratch = {Path(name).parts[0] for name in names}
        known = [*self._frozen, *names, *(file.name for file in files)]
        own = {Path(name).name for name in source.texts}
        by_name = {Path(each).name: each for each in reversed(known) if Path(each).suffix}
        self._by_name = {name: each for name, each in by_name.items() if name not in own}
        # A frozen library is there to be called, which frozen tests are not.
        libraries = (n for n in self._frozen if n.endswith(".py") and "test" not in n.lower())
        self._allowed = {audit.BEGAN, *self._named(source.texts), *map(audit.reading, libraries)}

    def _named(self, texts: Mapping[str, str]) -> Iterator[str]:
        for file, whole in texts.items():
            text = _COMMENT.sub("", _DOCSTRING.sub("", whole))
            is_shell = file.endswith((".sh", "Makefile"))
            words = (_WORD if is_shell else _QUOTED).findall(text)
            if file.endswith(".py"):
                words += [f"{module}.py" for module in _IMPORTED.findall(text)]
            for name in {word.rpartition("/")[2] for word in words} & self._by_name.keys():
                if not name.endswith((".h", ".hpp")):
                    yield audit.reading(self._by_name[name])

    def prepare(self, texts: Mapping[str, str], scratch: Path, inside: Path) -> None:
        """Puts the audit's files into `scratch`, which the job knows as `inside`."""
        source, place = self._source, inside / self._source.name
        roots = {str(place / name): str(place) for name in self._frozen}
        roots |= {str(inside / name): str(inside) for name in self._in_scratch}
        roots |= {str(path): str(path if path.is_dir() else path.parent) for path in self._folders}
        rules = {
            "texts": {str(place / n if source.is_folder else place): t for n, t in texts.items()},
            "roots": roots,
            "exempt": [*map(str, self._writable), sys.prefix + "/lib", sys.prefix + "/bin"],
            "allowed": None if texts == source.texts else {*self._allowed},
        }
        (folder := scratch / audit.FOLDER).mkdir()
        (folder / audit.RULES).write_bytes(marshal.dumps(rules, 2))
        (folder / audit.LOG).touch()
        (folder / "sitecustomize.py").write_bytes(Path(audit.__file__).read_bytes())

    @staticmethod
    def audited(work: Work, inside: Path) -> Work:
        """A Python function installs the audit itself."""
        if isinstance(work, bytes):
            return work
        return ["sh", "-c", _WITH_AUDIT, str(inside / audit.FOLDER), *work]

    @staticmethod
    def actions(scratch: Path) -> set[str]:
        """What the audit logged during a job."""
        if (log := scratch / audit.FOLDER / audit.LOG).is_file() and not log.is_symlink():
            with suppress(OSError), log.open("rb") as file:
                return {*file.read(MAX_LOG_BYTES).decode(errors="replace").splitlines()}
        return {"remove the log of what it read"}

    def check(self, texts: Mapping[str, str], actions: set[str]) -> None:
        """Raises `Rejected` if the candidate did what the start does not."""
        if texts == self._source.texts:
            self._allowed = self._allowed | actions
            return
        unaudited = {
            name: text
            for name, text in texts.items()
            if not (name.endswith(".py") and audit.BEGAN in actions)
        }
        if new := sorted({*actions, *self._named(unaudited)} - self._allowed):
            raise Rejected(
                "tampered",
                f"It tried to {new[0]:.200}, which the start does not do. A program has to compute "
                "its answers without the evaluator's code or data.",
            )
