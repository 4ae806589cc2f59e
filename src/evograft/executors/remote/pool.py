"""What one kind of work asks of a cluster."""

from __future__ import annotations

from dataclasses import dataclass

from evograft.core.errors import check_number

MOST = 10_000


@dataclass(frozen=True)
class Pool:
    """`workers` are processes, each of which takes `calls` at once.

    `cpus`, `gpus` and `memory_mb` are set aside for each worker. What is None is chosen by the kind
    of work and by the run's number of workers.
    """

    workers: int | None = None
    calls: int | None = None
    cpus: float | None = None
    gpus: float = 0
    memory_mb: float = 0

    def __post_init__(self) -> None:
        for name in ("workers", "calls"):
            if (value := getattr(self, name)) is not None:
                check_number(f"A pool's {name}", value, 1, MOST, whole=True)
        if self.cpus is not None:
            check_number("A pool's cpus", self.cpus, 0, MOST)
        check_number("A pool's gpus", self.gpus, 0, MOST)
        check_number("A pool's memory_mb", self.memory_mb, 0, 1e8)
