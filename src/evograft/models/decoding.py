"""Batches the requests to a local model, and caches their shared prefixes."""

from __future__ import annotations

import atexit
import queue
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from evograft.core.errors import ProviderError

CACHE_BYTES = 2 * 2**30
STEP_TOKENS = 512  # shared between the jobs, so that a long prompt cannot hold up short ones
CPU_WORKING_TOKENS = 4096  # every row is scored against all of these before it is masked

T = TypeVar("T")


class PrefixTree:
    """Assigns a KV cache slot to each distinct prefix, so that prompts share their first slots.

    A path is the list of slots of one text, and holds them until it is released. The slot that has
    been idle longest is reused first. It is always a leaf, because paths are released from the end.
    Each adapter has its own negative `root`, since adapters cannot share keys and values.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: dict[tuple[int, int], int] = {}
        self._edges: dict[int, tuple[int, int]] = {}
        self._ref_counts: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def held(self) -> int:
        return len(self._ref_counts)

    def count_held_prefix(self, tokens: list[int], root: int = -1) -> int:
        """Count the leading tokens whose slots some path holds already."""
        slot = root
        for count, token in enumerate(tokens):
            slot = self._slots.get((slot, token), root)
            if slot not in self._ref_counts:
                return count
        return len(tokens)

    def extend(self, path: list[int], token: int, root: int = -1) -> bool:
        """Add the token's slot to the path, and return whether the slot has yet to be filled."""
        edge = path[-1] if path else root, token
        new = edge not in self._slots
        if new:
            slot = self._free_slot()
            self._slots[edge], self._edges[slot] = slot, edge
        slot = self._slots[edge]
        self._idle.pop(slot, None)
        self._ref_counts[slot] = self._ref_counts.get(slot, 0) + 1
        path.append(slot)
        return new

    def release(self, path: list[int]) -> None:
        for slot in reversed(path):
            self._ref_counts[slot] -= 1
            if not self._ref_counts[slot]:
                del self._ref_counts[slot]
                self._idle[slot] = None

    def _free_slot(self) -> int:
        if len(self._edges) < self.capacity:
            return len(self._edges)
        slot, _ = self._idle.popitem(last=False)
        del self._slots[self._edges[slot]]
        return slot


class AdaptedNetwork(NamedTuple):
    """A network with or without an adapter, and its own root in the `PrefixTree`."""

    network: Any
    root: int = -1


@dataclass(eq=False)
class GenerationJob:
    """One request that is being decoded.

    `tokens` starts as the prompt, and grows up to `max_length`. `path` holds their cache slots.
    """

    adapted: AdaptedNetwork
    tokens: list[int]
    max_length: int
    temperature: float
    generator: Any = None
    path: list[int] = field(default_factory=list)
    done: threading.Event = field(default_factory=threading.Event)
    error: str = ""


def can_pack(network: Any) -> bool:
    """Return whether a network can run several texts as one packed sequence.

    It cannot if it has sliding windows, recurrent state or position biases, which all need a text's
    tokens in order.
    """
    from transformers import DynamicCache, DynamicLayer

    layers = DynamicCache(config=network.config).layers
    return bool(network.is_backend_compatible()) and all(type(x) is DynamicLayer for x in layers)


class PackedDecoder:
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
        """Empty the cache, as after a failed step. It will hold at least `room` tokens."""
        self._tree = PrefixTree(max(self._capacity, room))
        self._cache = _make_slotted_cache(self._depth, self._tree.capacity)

    def step(self, jobs: list[GenerationJob]) -> None:
        """Do some of the work, and set `done` on each job that this finishes."""
        running = self._admit(jobs)
        for adapted in dict.fromkeys(job.adapted for job in running):
            self._advance(adapted.network, [job for job in running if job.adapted == adapted])

    def _advance(self, network: Any, running: list[GenerationJob]) -> None:
        share = max(STEP_TOKENS // len(running), 32)
        # For each slot to fill: a job whose path has it, and its position there.
        rows: dict[int, tuple[GenerationJob, int]] = {}
        for job in running:
            self._schedule(job, share, rows)
        ready = [job for job in running if len(job.path) == len(job.tokens)]
        row_of = {slot: row for row, slot in enumerate(rows)}
        # The network needs at least one row to score, even when no prompt is complete yet.
        logits = self._forward(network, rows, [row_of[job.path[-1]] for job in ready] or [0])
        for job, scores in zip(ready, logits, strict=False):
            job.tokens.append(_sample_token(scores, job))
            if job.tokens[-1] in self._stop_tokens or len(job.tokens) == job.max_length:
                self._tree.release(job.path)
                job.done.set()

    def _admit(self, jobs: list[GenerationJob]) -> list[GenerationJob]:
        """Start waiting jobs in order, while there is room for all that they may write."""
        running = [job for job in jobs if job.path]
        if not running and jobs[0].max_length > self._tree.capacity:
            self.reset(room=jobs[0].max_length)
        room = self._tree.capacity
        if self._network.device.type == "cpu":
            room = min(room, CPU_WORKING_TOKENS)
        reserved = self._tree.held + sum(job.max_length - len(job.path) for job in running)
        for job in jobs[len(running) :]:
            reserved += job.max_length - self._tree.count_held_prefix(job.tokens, job.adapted.root)
            if running and reserved > room:
                break
            running.append(job)
        return running

    def _schedule(
        self, job: GenerationJob, share: int, rows: dict[int, tuple[GenerationJob, int]]
    ) -> None:
        last = len(job.tokens) - 1
        for position in range(len(job.path), last + 1):
            # The last token runs even if it is cached, since its logits are not.
            new = self._tree.extend(job.path, job.tokens[position], job.adapted.root)
            if new or position == last:
                rows.setdefault(job.path[-1], (job, position))
                share -= 1
                if not share:
                    return

    def _forward(
        self, network: Any, rows: dict[int, tuple[GenerationJob, int]], wanted: list[int]
    ) -> Any:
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


class SequentialDecoder:
    """Runs one job at a time with `generate`, for networks that cannot be packed."""

    def __init__(self, network: Any, stop_tokens: frozenset[int]) -> None:
        from transformers import GenerationConfig

        self._network = network
        # Replaces the checkpoint's sampling defaults, which `PackedDecoder` does not apply either.
        network.generation_config = GenerationConfig(  # type: ignore[no-untyped-call]
            eos_token_id=sorted(stop_tokens) or None, pad_token_id=min(stop_tokens, default=0)
        )

    def reset(self) -> None:
        """Do nothing, since no state is kept between steps."""

    def step(self, jobs: list[GenerationJob]) -> None:
        import torch

        job = jobs[0]
        prompt = torch.tensor([job.tokens], device=self._network.device)
        sampling = {"do_sample": True, "temperature": float(job.temperature), "top_k": 0}
        if job.generator:
            torch.manual_seed(job.generator.initial_seed())
        job.tokens = job.adapted.network.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=job.max_length - len(job.tokens),
            **(sampling if job.temperature else {}),
        )[0].tolist()
        job.done.set()


def _sample_token(scores: Any, job: GenerationJob) -> int:
    if not job.temperature:
        return int(scores.argmax())
    probabilities = (scores.float() / job.temperature).softmax(-1)
    return int(probabilities.multinomial(1, generator=job.generator))


def _make_slotted_cache(depth: int, capacity: int) -> Any:
    """Make a cache that writes a pass's tokens to `filled` slots, and returns `visible` ones."""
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


class _QueuedWork(NamedTuple):
    """A function, such as a training step, that waits for the inference thread."""

    work: Callable[[], Any]
    future: Future[Any]


class InferenceThread:
    """The one thread that runs a network, for every caller's requests and for training."""

    def __init__(self, network: Any, decoder: PackedDecoder | SequentialDecoder) -> None:
        import torch

        self._decoder = decoder
        self._inbox: queue.SimpleQueue[GenerationJob | _QueuedWork | None] = queue.SimpleQueue()
        self._closing = False
        self._current: _QueuedWork | None = None
        for module in network.modules():
            if isinstance(module, torch.nn.ModuleList):
                for block in module:
                    # Unlike a method, a lambda is not duplicated by a copy of the network.
                    block.register_forward_pre_hook(lambda *_: self._stop_if_cancelled())
        self._thread = threading.Thread(target=self._serve, name="evograft-local", daemon=True)
        self._thread.start()
        atexit.register(self._close)

    def generate(self, job: GenerationJob) -> list[int]:
        given = len(job.tokens)
        self._inbox.put(job)
        job.done.wait()
        if job.error:
            raise ProviderError(f"The local model failed: {job.error}", "request")
        return job.tokens[given:]

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Run `work` when no request is waiting. Cancelling the future stops it at any time."""
        self._inbox.put(item := _QueuedWork(work, Future()))
        return item.future

    def _serve(self) -> None:
        jobs: list[GenerationJob] = []
        queued: deque[_QueuedWork] = deque()
        while not self._closing:
            while not (jobs or queued) or not self._inbox.empty():
                if (arrival := self._inbox.get()) is None:
                    return
                if isinstance(arrival, GenerationJob):
                    jobs.append(arrival)
                else:
                    queued.append(arrival)
            if jobs:
                jobs = self._step(jobs)
            else:
                self._run(queued.popleft())

    def _step(self, jobs: list[GenerationJob]) -> list[GenerationJob]:
        import torch

        try:
            with torch.inference_mode():
                self._decoder.step(jobs)
        except Exception as error:  # such as out of memory; callers must not wait for ever
            self._decoder.reset()
            for job in (job for job in jobs if not job.done.is_set()):
                job.error = f"{type(error).__name__}: {error}"
                job.done.set()
        return [job for job in jobs if not job.done.is_set()]

    def _run(self, item: _QueuedWork) -> None:
        self._current, value, failure = item, None, None
        try:
            self._stop_if_cancelled()
            value = item.work()
        except Exception as error:
            failure = error
        self._current = None
        if not item.future.set_running_or_notify_cancel():
            return
        if failure:
            item.future.set_exception(failure)
        else:
            item.future.set_result(value)

    def _stop_if_cancelled(self) -> None:
        if self._closing:
            raise SystemExit  # ends only this thread, and prints nothing
        if self._current and self._current.future.cancelled():
            raise InterruptedError

    def _close(self) -> None:
        """Stop the thread: one that is inside torch when Python shuts down aborts the process."""
        self._closing = True
        self._inbox.put(None)
        self._thread.join()
