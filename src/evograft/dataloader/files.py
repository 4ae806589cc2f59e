"""Reads a file as text, or a file or a data set's folder as rows, unpacking what is compressed."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, Literal, cast

from evograft.core.encoding import ENCODINGS, FORMAT_1_ENCODINGS, decode_text
from evograft.core.errors import InputError, unknown_name
from evograft.core.paths import user_path
from evograft.core.text import one_line
from evograft.dataloader import promptfoo, traces
from evograft.dataloader.arrow import read_arrow
from evograft.dataloader.columns import is_header
from evograft.dataloader.documents import check_rows, list_rows, parse_json, parse_yaml
from evograft.dataloader.limits import MAX_BYTES, Row, check_limit, check_shape
from evograft.dataloader.tables import read_delimited
from evograft.dataloader.workbooks import read_workbook

_DELIMITED = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t"}
_JSON, _YAML = (".json", ".jsonl", ".ndjson"), (".yaml", ".yml")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".xltx", ".xltm", ".xla", ".xlam")
_ARROW = (".parquet", ".pq", ".arrow", ".feather")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
EXTENSIONS = (*_DELIMITED, *_JSON, *_YAML, *_WORKBOOKS, *_ARROW)
_ALSO_PROSE = (".txt", *_YAML)  # as often a prompt or settings as data

Numbers = Literal["shown", "stored"]


@dataclass
class DataTable:
    """The rows of a file or folder, and what else was learned in reading it.

    `files` are all that hold its answers, including a folder's other splits. `separator` is that
    of a CSV, and `split` is the split that was read from a folder. `trace_notes` say how
    each file of OpenTelemetry traces became rows.
    """

    rows: list[Row] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    separator: str = ""
    split: str = ""
    trace_notes: list[str] = field(default_factory=list)


def read_rows(path: str | os.PathLike[str], *, sheet: str | None = None) -> list[Row]:
    """Read the rows of a data file or a Hugging Face folder, as in `read_rows("data.csv")`.

    Each row is a dict of column name to value. The cells of a table are text, and the values of
    JSON, YAML and Parquet keep their types. `sheet` names a workbook's sheet or a folder's split.
    """
    return [*read_table(path, sheet=sheet).rows]


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | None = None,
    held_out: bool = False,
    numbers: Numbers = "shown",
    format_1: bool = False,
    for_app: bool = False,
) -> DataTable:
    """Read a file or folder as `read_rows` does.

    Args:
        path: The file or folder.
        sheet: A workbook's sheet, or a folder's split.
        held_out: Prefer a folder's test split to its training split.
        numbers: Whether a workbook's numbers are rounded as they are shown.
        format_1: Decode text and give numbers as a run folder of format 1 recorded them.
        for_app: Read traces as the inputs of a whole app, and not of its last model call.
    """
    reader = _TableReader(numbers, format_1, for_app)
    with _explain_errors(path) as source:
        if source.is_dir():
            reader.read_folder(source, sheet, held_out)
        else:
            reader.table.rows = reader.read_file(source, sheet)
        if not reader.table.rows:
            raise InputError("It holds no rows of data. Add some, or name another file.")
    return reader.table


def read_text(path: str | os.PathLike[str]) -> str:
    """Read a text file in any usual encoding, with every kind of line end as `\\n`."""
    with _explain_errors(path) as file:
        return decode_text(_read_bytes(file))


def holds_data(path: Path) -> bool:
    """Return whether a path is clearly data, and not a prompt, settings or a project's folder."""
    if path.is_dir():
        return _is_saved_dataset(path) or any(path.glob("data/*-of-*.parquet"))
    if (extension := _find_extension(path)) not in _ALSO_PROSE and path.suffix.lower() != ".zip":
        return extension in EXTENSIONS
    with suppress(InputError):
        first = read_rows(path)[0]
        return is_header([*first]) or promptfoo.is_test(first)
    return False


@contextmanager
def _explain_errors(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield the path, and turn any failure into an `InputError` that names it."""
    file = user_path(path)
    try:
        if not file.exists():
            raise InputError("There is no such file. Check the path.")
        yield file
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}. {error.strerror}.") from None
    except MemoryError:
        raise InputError(f"Cannot read {path}. Memory ran out. Use a part of it.") from None


def _read_bytes(file: Path) -> bytes:
    if file.is_dir():
        raise InputError("It is a folder. Name a file inside it.")
    check_limit(file.stat().st_size, MAX_BYTES, "bytes")
    with file.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)  # a pipe reports no size
    check_limit(len(data), MAX_BYTES, "bytes")
    return data


def _find_extension(name: PurePath) -> str:
    """Return the extension that tells the format, such as `.csv` for `data.CSV.gz`."""
    last = name.suffix.lower()
    return PurePath(name.stem).suffix.lower() if last in _COMPRESSED else last


class _TableReader:
    """Reads the one or more files of a `DataTable`, within one set of limits."""

    def __init__(self, numbers: Numbers, format_1: bool, for_app: bool) -> None:
        self.table, self._for_app = DataTable(), for_app
        self._rounded, self._padded = numbers == "shown" and not format_1, not format_1
        self._encodings: Sequence[str] = FORMAT_1_ENCODINGS if format_1 else ENCODINGS
        self._follows_links, self._size = not format_1, 0

    def read_folder(self, folder: Path, split: str | None, held_out: bool) -> None:
        splits, table = _list_splits(folder), self.table
        table.split = _choose_split(splits, split, held_out)
        for file in splits[table.split]:
            with _explain_errors(file):
                table.rows += self.read_file(file, None)
            check_shape(len(table.rows), len(next(iter(table.rows), ())))
        # A clone keeps another copy of each file under .git.
        others = [*(file for files in splits.values() for file in files), *folder.glob(".git")]
        table.files = [*dict.fromkeys(file.resolve() for file in others)]

    def read_file(self, file: Path, sheet: str | None) -> list[Row]:
        parsed = self._parse(file, sheet)
        if self.table.separator or _find_extension(file) in _WORKBOOKS:
            return cast(list[Row], parsed)
        if traces.is_trace_export(parsed):
            rows, note = traces.read_traces(parsed, self._for_app)
            self.table.trace_notes.append(f"{file.name}: {note}")
        elif self._follows_links and promptfoo.is_suite(parsed):
            rows = promptfoo.list_tests(parsed, file.parent, self._follow_link)
        else:
            rows = list_rows(parsed)
        check_rows(rows)
        return rows

    def _follow_link(self, file: Path, as_data: bool) -> Any:
        """Return the content of a file that promptfoo's tests name: parsed, or else its bytes."""
        with _explain_errors(file):
            return self._parse(file, None) if as_data else self._load(file)[0]

    def _load(self, file: Path) -> tuple[bytes, str]:
        data, extension = _read_bytes(file), _find_extension(file)
        if data.startswith(b"version https://git-lfs"):
            raise InputError("It is only a pointer to the data. Run `git lfs pull` in its folder.")
        if file.suffix.lower() in _COMPRESSED:
            data, extension = _unpack(data, file.suffix.lower(), extension)
        self._size += len(data)
        check_limit(self._size, MAX_BYTES, "bytes once unpacked")
        return data, extension

    def _parse(self, file: Path, sheet: str | None) -> Any:
        if file.suffix.lower() != ".zip" and _find_extension(file) not in EXTENSIONS:
            raise InputError(
                "Its extension is not that of CSV, TSV, JSON, JSON Lines, YAML, Parquet or a "
                "workbook. Save it as one of these, with a name such as data.csv or data.csv.gz."
            )
        data, extension = self._load(file)
        self.table.files.append(file.resolve())
        if extension in _WORKBOOKS:
            return read_workbook(data, sheet, self._rounded, self._padded)
        if sheet is not None:
            raise InputError("Only a workbook has sheets. Leave the sheet name out.")
        if extension in _ARROW:
            return read_arrow(data, file.parent)
        text = _remove_fence(decode_text(data, self._encodings))
        if extension in _DELIMITED:
            rows, self.table.separator = read_delimited(text, _DELIMITED[extension])
            return rows
        return (
            parse_yaml(text) if extension in _YAML else parse_json(text, lines=extension != ".json")
        )


def _remove_fence(text: str) -> str:
    """Remove the code fence around a file that was pasted from a chat. Lines keep their numbers."""
    opening = re.match(r"\s*```[\w-]* *(?=\n)", text)
    if opening and (rest := text[opening.end() :].rstrip()).endswith("\n```"):
        return "\n" * opening[0].count("\n") + rest.removesuffix("```")
    return text


def _unpack(data: bytes, compression: str, extension: str) -> tuple[bytes, str]:
    """Return the content, cut just past the limit, and the extension of its format."""
    packed = io.BytesIO(data)
    try:
        stream: Any
        if compression == ".zip":
            archive = zipfile.ZipFile(packed)
            member = _choose_member(archive.namelist())
            stream, extension = archive.open(member), PurePath(member).suffix.lower()
        elif compression == ".zst":
            import pyarrow

            stream = pyarrow.CompressedInputStream(packed, "zstd")
        else:
            modules: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
            stream = modules[compression].open(packed)
        with stream:
            return stream.read(MAX_BYTES + 1), extension
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError):
        raise InputError(
            f"It is not a {compression} file, or it is damaged or has a password. "
            "Download it again, or unpack it yourself."
        ) from None


def _choose_member(names: list[str]) -> str:
    """Return a zip file's one table, ignoring notes and what macOS adds."""
    found = {name: PurePath(name).suffix.lower() for name in names if "/." not in f"/{name}"}
    tables = [name for name, extension in found.items() if extension in EXTENSIONS]
    tables = [name for name in tables if found[name] not in _ALSO_PROSE] or tables
    if len(tables) != 1:
        held = f"several tables ({one_line(', '.join(tables), 200)})" if tables else "no table"
        raise InputError(f"It holds {held}. Unpack it, and name the file that you want.")
    return tables[0]


# The splits of a Hugging Face data set that was saved or cloned into a folder

MAX_LISTED_FILES = 20_000
MAX_LEVELS = 4  # of folders
_TEST_SPLITS = ("test", "testing", "validation", "valid", "val", "dev", "eval")
_SPLIT_NAMES = ("train", "training", *_TEST_SPLITS)
_USUAL_CONFIGS = ("", "default", "main", "all")
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*")
_NOT_DATA = re.compile(r"dataset_(infos?|dict)\.json|state\.json|cache-\w+\.arrow|[._].*")


def _is_saved_dataset(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote this folder."""
    names = ("dataset_dict.json",), ("state.json", "dataset_info.json")
    return any(all((folder / name).is_file() for name in each) for each in names)


def _list_splits(folder: Path) -> dict[str, list[Path]]:
    """Map each split, as `test` or `CONFIG/test`, to its files. A lone split may have no name."""
    if (folder / "dataset_dict.json").is_file():
        names = _read_list(folder / "dataset_dict.json", "splits")
        return {name: _list_saved_files(folder / Path(name).name) for name in names}
    if _is_saved_dataset(folder):
        return {"": _list_saved_files(folder)}
    splits = defaultdict(list)
    formats = {*EXTENSIONS} - {*_ALSO_PROSE}
    for file in (each for each in _list_files(folder) if _find_extension(each) in formats):
        if split := _name_split(file.relative_to(folder)):
            splits[split].append(file)
        elif file.suffix == ".parquet" and file.parent in (folder, folder / "data"):
            splits[""].append(file)
    if not splits:
        raise InputError(
            "It is a folder, but holds no Hugging Face data set, and no table named like "
            "train.csv or test.parquet. Name a file inside it."
        )
    return dict(splits)


def _choose_split(splits: dict[str, list[Path]], name: str | None, held_out: bool) -> str:
    """Return the split that is named, or else the usual one to learn from or to measure on."""
    if name is None and len(splits) == 1:
        return next(iter(splits))
    configs = {split.rpartition("/")[0] for split in splits}
    usual = [*configs] if len(configs) == 1 else [c for c in _USUAL_CONFIGS if c in configs][:1]
    wanted: tuple[str, ...] = _TEST_SPLITS if held_out else _SPLIT_NAMES
    if name in configs:
        usual = [str(name)]
    elif name is not None:
        wanted, usual = (name,), ["", *usual]
    for split in (f"{config}/{each}".lstrip("/") for config in usual for each in wanted):
        if split in splits:
            return split
    if name is not None:
        raise unknown_name("split", name, splits)
    raise InputError(
        f"It has several splits: {one_line(', '.join(map(repr, splits)), 300)}. "
        "Name one with --sheet (sheet= in Python), or name its file."
    )


def _read_list(file: Path, key: str) -> list[str]:
    try:
        listed = json.loads(file.read_bytes())[key]
        return [str(each["filename"] if isinstance(each, dict) else each) for each in listed]
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{file} is missing or damaged. Save the data set again.") from None


def _list_saved_files(folder: Path) -> list[Path]:
    return [folder / Path(name).name for name in _read_list(folder / "state.json", "_data_files")]


def _list_files(folder: Path) -> list[Path]:
    files, level, count = [], [folder], 0
    for _ in range(MAX_LEVELS):
        entries = (entry for parent in level for entry in parent.iterdir())
        listed = sorted(islice(entries, MAX_LISTED_FILES + 1))
        count += len(listed)
        check_limit(count, MAX_LISTED_FILES, "files", "Name a file or a folder inside it.")
        listed = [entry for entry in listed if not _NOT_DATA.fullmatch(entry.name)]
        files += [entry for entry in listed if not entry.is_dir()]
        level = [entry for entry in listed if entry.is_dir()]
    return files


def _name_split(file: Path) -> str | None:
    """Name a file's split, as for `main/test-00000-of-00001.parquet` or `test/law.csv`."""
    folders = [part for part in file.parent.parts if part != "data"]
    if named := [part for part in folders if part.lower() in _SPLIT_NAMES]:
        return "/".join([*folders[: folders.index(named[0])], named[0].lower()])
    if shard := _SHARD.fullmatch(file.name):
        return "/".join([*folders, shard[1]])
    words = re.findall("[a-z]+", file.name.lower())
    split = next((word for word in words if word in _SPLIT_NAMES), None)
    return split and "/".join([*folders, split])
