"""The adapters of a run: `weights/NAME` is a standard PEFT folder, with its optimiser's state."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from evograft.core.artifact import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHTS, Artifact
from evograft.core.errors import InputError, RunStopped

FOLDER, OPTIMISER = "weights", "optimiser.safetensors"


@dataclass(frozen=True)
class Weights:
    run_dir: Path

    def of(self, artifact: Artifact) -> Path | None:
        return self.named(artifact.get(WEIGHTS))

    def named(self, name: str | None) -> Path | None:
        if name is not None and not name.isalnum():  # a run's folder may be somebody else's
            raise InputError(f"{name!r:.60} is not the name of an adapter.")
        return None if name is None else self.run_dir.absolute() / FOLDER / name

    def add(self, write: Callable[[Path], None]) -> str:
        """It appears whole or not at all, and is on the disk before the journal names it."""
        draft = self.run_dir.absolute() / FOLDER / "draft"
        try:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            write(draft)
            for file in draft.iterdir():
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            name = name_of(draft)
            if not (final := draft.with_name(name)).exists():
                draft.rename(final)
        except OSError as error:
            raise RunStopped(f"{draft} cannot be written: {error.strerror}.") from error
        return name

    def forget(self, discarded: Iterable[str], retired: Iterable[str]) -> None:
        """Of those that are `retired`, only the optimiser's state goes."""
        for folder in filter(None, map(self.named, discarded)):
            shutil.rmtree(folder, ignore_errors=True)
        for folder in filter(None, map(self.named, retired)):
            (folder / OPTIMISER).unlink(missing_ok=True)


def name_of(adapter: Path) -> str:
    with (adapter / ADAPTER_WEIGHTS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def copy_adapter(adapter: Path, target: Path) -> None:
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        shutil.copyfile(adapter / name, target / name)
