"""Finds the splits of a Hugging Face data set that was saved or cloned into a folder."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from evograft.core.errors import InputError, unknown_name
from evograft.core.text import one_line
from evograft.dataloader.limits import check_limit

MAX_LISTED_FILES = 20_000
MAX_LEVELS = 4  # of folders
_TO_MEASURE = ("test", "testing", "validation", "valid", "val", "dev", "eval")
_TO_LEARN = ("train", "training", *_TO_MEASURE)
_USUAL_CONFIGS = ("", "default", "main", "all")
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*")
_NOT_DATA = re.compile(r"dataset_(infos?|dict)\.json|state\.json|cache-\w+\.arrow|[._].*")


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote this folder."""
    names = ("dataset_dict.json",), ("state.json", "dataset_info.json")
    return any(all((folder / name).is_file() for name in each) for each in names)


def list_splits(folder: Path, is_table: Callable[[Path], bool]) -> dict[str, list[Path]]:
    """Map each split, as `test` or `CONFIG/test`, to its files. A lone split may have no name."""
    if (folder / "dataset_dict.json").is_file():
        names = _read_list(folder / "dataset_dict.json", "splits")
        return {name: _list_saved_files(folder / Path(name).name) for name in names}
    if is_saved_dataset(folder):
        return {"": _list_saved_files(folder)}
    splits = defaultdict(list)
    for file in filter(is_table, _list_files(folder)):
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


def choose_split(splits: dict[str, list[Path]], name: str | None, held_out: bool) -> str:
    """Return the split that is named, or else the usual one to learn from or to measure on."""
    if name is None and len(splits) == 1:
        return next(iter(splits))
    configs = {split.rpartition("/")[0] for split in splits}
    usual = [*configs] if len(configs) == 1 else [c for c in _USUAL_CONFIGS if c in configs][:1]
    wanted: tuple[str, ...] = _TO_MEASURE if held_out else _TO_LEARN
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
    if named := [part for part in folders if part.lower() in _TO_LEARN]:
        return "/".join([*folders[: folders.index(named[0])], named[0].lower()])
    if shard := _SHARD.fullmatch(file.name):
        return "/".join([*folders, shard[1]])
    words = re.findall("[a-z]+", file.name.lower())
    split = next((word for word in words if word in _TO_LEARN), None)
    return split and "/".join([*folders, split])
