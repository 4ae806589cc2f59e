"""An update as one call, which can be made on another machine."""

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
    """It starts from the adapter `parent`, and a policy gradient is held near `reference`."""

    update: UpdateConfig
    examples: Sequence[TrainExample]
    seed: int
    parent: Path | None = None
    reference: Path | None = None

    def file_dependencies(self) -> list[FileDependency]:
        return [FileDependency(each) for each in (self.parent, self.reference) if each]


@dataclass(frozen=True)
class TrainedAdapter:
    """`files` are those of the new adapter."""

    files: dict[str, bytes]
    loss: float

    def save(self, folder: Path) -> None:
        for name, data in self.files.items():
            (folder / name).write_bytes(data)


@dataclass(frozen=True)
class Trainer:
    """`earlier` are the examples for replay."""

    model: LocalModel
    earlier: Sequence[TrainExample] = ()

    def __call__(self, lesson: TrainBatch) -> TrainedAdapter:
        """On the model's own thread. A fault of torch's, such as lack of memory, stops the run."""
        try:
            return self.model.loaded().worker.submit(lambda: self._train(lesson)).result()
        except EvograftError:
            raise
        except Exception as error:  # torch's share no class
            raise RunStopped(f"An update failed. {one_line(describe_error(error), 600)}") from error

    def _train(self, lesson: TrainBatch) -> TrainedAdapter:
        from evograft.training.lora import LoraAdapter

        learner = LoraAdapter(self.model, lesson.parent, lesson.update, lesson.seed)
        loss = learner.learn(lesson.examples, self.earlier, lesson.reference)
        with TemporaryDirectory(prefix="evograft-") as folder:
            learner.save(Path(folder))
            return TrainedAdapter(
                {file.name: file.read_bytes() for file in Path(folder).iterdir()}, loss
            )
