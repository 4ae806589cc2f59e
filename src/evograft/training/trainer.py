"""Wraps an update as one call that an executor can send to another machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from evograft.core.errors import EvograftError, RunStopped
from evograft.core.paths import FileDependency
from evograft.core.text import one_line
from evograft.engine.gateway import describe_error
from evograft.models.providers.local import LocalModel
from evograft.training.updates import TrainExample, UpdateConfig


@dataclass(frozen=True)
class TrainBatch:
    """The input of one update."""

    config: UpdateConfig
    examples: Sequence[TrainExample]
    seed: int
    parent: Path | None = None  # the adapter to start from
    reference: Path | None = None  # the adapter that a policy gradient's KL penalty compares with

    def file_dependencies(self) -> list[FileDependency]:
        return [FileDependency(each) for each in (self.parent, self.reference) if each]


@dataclass(frozen=True)
class TrainedAdapter:
    """The output of one update: the new adapter's files by name, and the loss."""

    files: dict[str, bytes]
    loss: float

    def save(self, folder: Path) -> None:
        for name, data in self.files.items():
            (folder / name).write_bytes(data)


@dataclass(frozen=True)
class Trainer:
    """Turns a `TrainBatch` into a `TrainedAdapter`, on the model's own thread."""

    model: LocalModel
    replay_examples: Sequence[TrainExample] = ()

    def __call__(self, batch: TrainBatch) -> TrainedAdapter:
        """Raises `RunStopped` if torch fails, as it does when memory runs out."""
        try:
            return self.model.loaded().worker.submit(lambda: self._train(batch)).result()
        except EvograftError:
            raise
        except Exception as error:  # torch's errors have no common class
            raise RunStopped(f"An update failed. {one_line(describe_error(error), 600)}") from error

    def _train(self, batch: TrainBatch) -> TrainedAdapter:
        from evograft.training.lora import LoraAdapter

        adapter = LoraAdapter(self.model, batch.parent, batch.config, batch.seed)
        loss = adapter.train(batch.examples, self.replay_examples, batch.reference)
        with TemporaryDirectory(prefix="evograft-") as folder:
            adapter.save(Path(folder))
            files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        return TrainedAdapter(files, loss)
