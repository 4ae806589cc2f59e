"""Advances the requests that a local network is working on."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from evograft.models.local.prefixes import PrefixTree

CACHE_BYTES = 2 * 2**30
STEP_TOKENS = 512  # shared between the jobs, so that a long prompt cannot hold up short ones
CPU_WORKING_TOKENS = 4096  # every row is scored against all of these before it is masked


class Version(NamedTuple):
    """The network, with an adapter or without. `root` is below 0, and no other has it."""

    network: Any
    root: int = -1


@dataclass(eq=False)
class Job:
    """`tokens` grows from the prompt, up to `longest`. `path` holds their slots in the cache."""

    version: Version
    tokens: list[int]
    longest: int
    temperature: float
    generator: Any = None
    path: list[int] = field(default_factory=list)
    done: threading.Event = field(default_factory=threading.Event)
    error: str = ""


class Decoder(Protocol):
    def step(self, jobs: list[Job]) -> None:
        """Do some of the work, and set `done` on each job that it finishes."""

    def reset(self) -> None:
        """Forget whatever a failed step left behind."""


def can_pack(network: Any) -> bool:
    """Sliding windows, recurrent state and position biases all need a text's tokens in order."""
    from transformers import DynamicCache, DynamicLayer

    layers = DynamicCache(config=network.config).layers
    return bool(network.is_backend_compatible()) and all(type(x) is DynamicLayer for x in layers)


class Packed:
    """Runs the next tokens of every job as one sequence, in which a mask keeps the jobs apart.

    Prompt tokens and reply tokens share a pass, nothing is padded, jobs join and leave at any
    step, and a prefix is computed once however many jobs start with it.
    """

    def __init__(self, network: Any, stop_tokens: frozenset[int]) -> None:
        import torch

        self._network = network
        self._stop_tokens = stop_tokens
        with torch.inference_mode():
            probe = network(self._tensor([[0]]), use_cache=True).cache
        token_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in probe.layers)
        self._depth = len(probe.layers)
        self._capacity: int = CACHE_BYTES // token_bytes
        self.reset()

    def reset(self, room: int = 0) -> None:
        self._tree = PrefixTree(max(self._capacity, room))
        self._cache = _slotted_cache(self._depth, self._tree.capacity)

    def step(self, jobs: list[Job]) -> None:
        running = self._admit(jobs)
        for version in dict.fromkeys(job.version for job in running):
            self._advance(version.network, [job for job in running if job.version == version])

    def _advance(self, network: Any, running: list[Job]) -> None:
        share = max(STEP_TOKENS // len(running), 32)
        rows: dict[int, tuple[Job, int]] = {}  # slot to fill -> a job that has it, and where
        for job in running:
            self._schedule(job, share, rows)
        ready = [job for job in running if len(job.path) == len(job.tokens)]
        row_of = {slot: row for row, slot in enumerate(rows)}
        # The network wants at least one row to score, even when no prompt is complete yet.
        logits = self._forward(network, rows, [row_of[job.path[-1]] for job in ready] or [0])
        for job, scores in zip(ready, logits, strict=False):
            job.tokens.append(_choose(scores, job))
            if job.tokens[-1] in self._stop_tokens or len(job.tokens) == job.longest:
                self._tree.release(job.path)
                job.done.set()

    def _admit(self, jobs: list[Job]) -> list[Job]:
        """Start waiting jobs in order, while there is room for all that they may write."""
        running = [job for job in jobs if job.path]
        if not running and jobs[0].longest > self._tree.capacity:
            self.reset(room=jobs[0].longest)
        room = self._tree.capacity
        if self._network.device.type == "cpu":
            room = min(room, CPU_WORKING_TOKENS)
        promised = self._tree.held + sum(job.longest - len(job.path) for job in running)
        for job in jobs[len(running) :]:
            promised += job.longest - self._tree.held_prefix(job.tokens, job.version.root)
            if running and promised > room:
                break
            running.append(job)
        return running

    def _schedule(self, job: Job, share: int, rows: dict[int, tuple[Job, int]]) -> None:
        last = len(job.tokens) - 1
        for position in range(len(job.path), last + 1):
            # The last token runs even if it is cached, since its logits are not.
            new = self._tree.extend(job.path, job.tokens[position], job.version.root)
            if new or position == last:
                rows.setdefault(job.path[-1], (job, position))
                share -= 1
                if not share:
                    return

    def _forward(self, network: Any, rows: dict[int, tuple[Job, int]], wanted: list[int]) -> Any:
        import torch

        paths = {job: self._tensor(job.path) for job in {job for job, _ in rows.values()}}
        visible = torch.unique(torch.cat(list(paths.values())))
        columns = {job: torch.searchsorted(visible, path) for job, path in paths.items()}
        dtype = self._network.dtype
        mask = visible.new_full((len(rows), len(visible)), torch.finfo(dtype).min, dtype=dtype)
        for row, (job, position) in enumerate(rows.values()):
            mask[row, columns[job][: position + 1]] = 0
        filled = self._tensor(list(rows))
        for layer in self._cache.layers:
            layer.filled, layer.visible = filled, visible
        return network(
            input_ids=self._tensor([[job.tokens[position] for job, position in rows.values()]]),
            position_ids=self._tensor([[position for _, position in rows.values()]]),
            attention_mask=mask[None, None],
            cache=self._cache,
            use_cache=True,
            logits_to_keep=self._tensor(wanted),
        ).logits[0]

    def _tensor(self, values: list[int] | list[list[int]]) -> Any:
        import torch

        return torch.tensor(values, device=self._network.device)


class OneAtATime:
    """Plain `generate`, for networks that cannot be packed."""

    def __init__(self, network: Any, stop_tokens: frozenset[int]) -> None:
        from transformers import GenerationConfig

        self._network = network
        # Replaces the checkpoint's sampling defaults, which `Packed` does not apply either.
        network.generation_config = GenerationConfig(  # type: ignore[no-untyped-call]
            eos_token_id=sorted(stop_tokens) or None, pad_token_id=min(stop_tokens, default=0)
        )

    def reset(self) -> None:
        """Nothing is kept between steps."""

    def step(self, jobs: list[Job]) -> None:
        import torch

        job = jobs[0]
        prompt = torch.tensor([job.tokens], device=self._network.device)
        sampling = {"do_sample": True, "temperature": float(job.temperature), "top_k": 0}
        if job.generator:
            torch.manual_seed(job.generator.initial_seed())
        job.tokens = job.version.network.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=job.longest - len(job.tokens),
            **(sampling if job.temperature else {}),
        )[0].tolist()
        job.done.set()


def _choose(scores: Any, job: Job) -> int:
    if not job.temperature:
        return int(scores.argmax())
    chances = (scores.float() / job.temperature).softmax(-1)
    return int(chances.multinomial(1, generator=job.generator))


def _slotted_cache(depth: int, capacity: int) -> Any:
    """A cache that writes a pass's tokens to the `filled` slots and returns the `visible` ones."""
    from transformers import Cache, DynamicLayer

    class SlottedLayer(DynamicLayer):  # type: ignore[no-untyped-call]
        filled: Any
        visible: Any
        stores: tuple[Any, ...] = ()

        def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
            states = key_states[0].transpose(0, 1), value_states[0].transpose(0, 1)
            if not self.stores:
                self.stores = tuple(new.new_empty(capacity, *new.shape[1:]) for new in states)
            for store, new in zip(self.stores, states, strict=True):
                store.index_copy_(0, self.filled, new)
            return tuple(
                store.index_select(0, self.visible).transpose(0, 1)[None] for store in self.stores
            )

    return Cache(layers=[SlottedLayer() for _ in range(depth)])  # type: ignore[no-untyped-call]
