"""An update as one call, which can be made on another machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from evograft.core.errors import EvograftError, RunStopped
from evograft.core.text import one_line
from evograft.core.travel import Luggage
from evograft.engine.faults import describe
from evograft.models.local import LocalModel
from evograft.training.updates import Example, Update


@dataclass(frozen=True)
class Lesson:
    """It starts from the adapter `parent`, and a policy gradient is held near `reference`."""

    update: Update
    examples: Sequence[Example]
    seed: int
    parent: Path | None = None
    reference: Path | None = None

    def travels_with(self) -> list[Luggage]:
        return [Luggage(each) for each in (self.parent, self.reference) if each]


@dataclass(frozen=True)
class Trained:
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
    earlier: Sequence[Example] = ()

    def __call__(self, lesson: Lesson) -> Trained:
        """On the model's own thread. A fault of torch's, such as lack of memory, stops the run."""
        try:
            return self.model.loaded().worker.submit(lambda: self._train(lesson)).result()
        except EvograftError:
            raise
        except Exception as error:  # torch's share no class
            raise RunStopped(f"An update failed. {one_line(describe(error), 600)}") from error

    def _train(self, lesson: Lesson) -> Trained:
        from evograft.training.learner import Learner

        learner = Learner(self.model, lesson.parent, lesson.update, lesson.seed)
        loss = learner.learn(lesson.examples, self.earlier, lesson.reference)
        with TemporaryDirectory(prefix="evograft-") as folder:
            learner.save(Path(folder))
            return Trained({file.name: file.read_bytes() for file in Path(folder).iterdir()}, loss)
