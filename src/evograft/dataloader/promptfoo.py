"""Lists the tests of a promptfoo config as rows, with its defaults and linked files filled in."""

from __future__ import annotations

import glob
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from evograft.core.attachments import as_image_url
from evograft.core.encoding import decode_text
from evograft.core.errors import InputError
from evograft.core.secrets import is_secret_file
from evograft.core.text import one_line
from evograft.dataloader.limits import MAX_CELLS, MAX_ROWS, Row, check_limit

MAX_LINKS = 10  # in a chain of files or references that name each other
_PREFIX = "file://"
_SCRIPTS = (".py", ".js", ".cjs", ".mjs", ".ts")
_DOCUMENTS = (".json", ".yaml", ".yml")

LinkReader = Callable[[Path, bool], Any]
"""Returns a file's parsed content if the flag is set, and otherwise its bytes."""


def is_test(row: Any) -> bool:
    return isinstance(row, dict) and isinstance(row.get("vars"), dict)


def is_suite(document: Any) -> bool:
    """Return whether a parsed file is a promptfoo config, or a list of its tests."""
    if isinstance(document, list):
        return any(is_test(test) or _is_link(test) for test in document[:100])
    if not isinstance(document, dict) or "tests" not in document:
        return False
    tests = document["tests"]
    has_settings = not document.keys().isdisjoint(("defaultTest", "prompts", "providers"))
    return has_settings or isinstance(tests, str) or is_suite(tests)


def list_tests(document: Any, folder: Path, read: LinkReader) -> list[Row]:
    """Return a row for each test, with its `vars` and `assert`. A table's rows stay flat."""
    config = document if isinstance(document, dict) else {"tests": document}
    if config.get("scenarios"):
        raise InputError("It has `scenarios`, which are not read. List each case under `tests`.")
    suite = _SuiteReader(config, read)
    default = next(suite.expand(config.get("defaultTest") or {}, folder), {})
    rows, size = [], 0
    for test in suite.expand(config["tests"] or [], folder):
        rows.append(row := _apply_default(test, default))
        size += len(row) + len(default.get("vars", ())) + len(default.get("assert", ()))
        check_limit(len(rows), MAX_ROWS, "rows")
        check_limit(size, MAX_CELLS, "keys and values")
    return rows


def _is_link(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_PREFIX)


def _is_script(link: str) -> bool:
    return link.removeprefix(_PREFIX).partition(":")[0].endswith(_SCRIPTS)


def _apply_default(test: Row, default: Row) -> Row:
    options = test.get("options")
    is_exempt = isinstance(options, dict) and options.get("disableDefaultAsserts")
    row = {key: default[key] for key in ("threshold", "options") if key in default} | test
    if default.get("vars"):
        is_flat = test.keys().isdisjoint(("vars", "assert"))
        row = (
            default["vars"] | row
            if is_flat
            else row | {"vars": default["vars"] | row.get("vars", {})}
        )
    if default.get("assert") and not is_exempt:
        row["assert"] = [*default["assert"], *test.get("assert", ())]
    return row


class _SuiteReader:
    """Follows the `file://` links and `$ref` references of one config."""

    def __init__(self, config: Row, read: LinkReader) -> None:
        self._config, self._read = config, read
        self._values: dict[Path, Any] = {}

    def expand(self, tests: Any, folder: Path, depth: int = 0) -> Iterator[Row]:
        check_limit(depth, MAX_LINKS, "files that name each other", "Look for a loop.")
        for test in tests if isinstance(tests, list) else [tests]:
            if isinstance(test, str):
                for file in self._find_files(test, folder):
                    yield from self.expand(self._read(file, True), file.parent, depth + 1)
            elif isinstance(test := self._resolve(test), dict):
                yield self._fill_test(test, folder)
            else:
                raise InputError(
                    f"The test {test!r:.60} is not an object with `vars` and `assert`."
                )

    def _fill_test(self, test: Row, folder: Path) -> Row:
        row = {key: value for key, value in test.items() if value is not None}
        if "vars" in row:
            if isinstance(given := self._resolve(row["vars"]), str):
                given = self._read(self._find_files(given, folder)[0], True)
            if not isinstance(given, dict):
                raise InputError(f"The `vars` {given!r:.60} are not an object of names and values.")
            row["vars"] = {name: self._fill_value(value, folder) for name, value in given.items()}
        if "assert" in row:
            listed = self._resolve(row["assert"])
            listed = listed if isinstance(listed, list) else [listed]
            row["assert"] = [self._fill_assertion(self._resolve(each), folder) for each in listed]
        return row

    def _fill_assertion(self, assertion: Any, folder: Path) -> Any:
        value = assertion.get("value") if isinstance(assertion, dict) else None
        if not _is_link(value) or _is_script(str(value)):  # the scorer refuses a script by its type
            return assertion
        return assertion | {"value": self._fill_value(value, folder)}

    def _fill_value(self, value: Any, folder: Path) -> Any:
        if not _is_link(value):
            return value
        file, *others = self._find_files(value, folder)
        if others:
            raise InputError(f"{one_line(value)} matches several files. Write a test for each.")
        if file not in self._values:
            content = self._read(file, is_document := file.suffix.lower() in _DOCUMENTS)
            if not is_document:
                try:
                    content = as_image_url(content) or decode_text(content).strip()
                except InputError as error:
                    raise InputError(f"It names {file}. {error}") from None
            self._values[file] = content
        return self._values[file]

    def _find_files(self, link: str, folder: Path) -> list[Path]:
        name = link.removeprefix(_PREFIX)
        if "://" in name or _is_script(name):
            raise InputError(
                f"It takes tests or values from {one_line(link)}, but scripts are not run and "
                "addresses are not fetched. Save them to a file, and name that."
            )
        pattern = f"{name.rstrip('/')}/*" if (folder / name).is_dir() else name
        matches = sorted(glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207
        files = [folder / match for match in matches or [name]]
        for file in filter(is_secret_file, files):
            raise InputError(
                f"It names {file}, which holds a key or is named like a file that does. "
                "That would reach the model. Rename the file, or take it out."
            )
        return files

    def _resolve(self, value: Any) -> Any:
        """Replace a reference such as `{"$ref": "#/assertionTemplates/polite"}` by its target."""
        if not (isinstance(value, dict) and "$ref" in value):
            return value
        reference, target = str(value["$ref"]), self._config
        try:
            for key in reference.removeprefix("#/").split("/"):
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"The reference {one_line(reference)!r} names nothing in the config. Correct it."
            ) from None
        return target
