"""Checks before a run that training fits the GPUs, and that a server applies adapters."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from evograft.core.artifact import ADAPTER_WEIGHTS
from evograft.core.chat import Request
from evograft.core.errors import InputError, ProviderError
from evograft.models.decoding import CACHE_BYTES
from evograft.models.open_weights import OpenWeightsModel
from evograft.models.providers.local import LocalModel
from evograft.training.trainer import Trainer
from evograft.training.updates import user_message

GB = 2**30
CONTEXT_BYTES = GB  # CUDA's own, and what the allocator holds but does not use
NF4_BYTES = 0.52  # for a weight, with its share of the scales
PROBE = Request(user_message("Count to five."), max_tokens=8, temperature=0.0)
PROBE_DEVIATION = 0.1  # of a random adapter's weights, which is enough to sway any model
ROUNDING = 0.02  # between the log-probabilities of two requests to one model


class MemoryEstimate(NamedTuple):
    """Bytes on the fullest GPU."""

    weights: float
    adapter: float  # with its gradient and the optimiser's state
    activations: float
    sampling: float  # a local model's cache, and its weights if the updates do not share them
    overhead: float = CONTEXT_BYTES

    def __str__(self) -> str:
        parts = (f"{name} {size / GB:.1f}" for name, size in self._asdict().items() if size)
        return f"{sum(self) / GB:.1f} GB ({', '.join(parts)})"


def estimate_memory(trainer: Trainer, rank: int, tokens: int, replies: int) -> MemoryEstimate:
    """Returns the peak of an update, from the model's config alone.

    The longest text has so many `tokens`, of which `replies` may be trained on.
    """
    import torch
    from transformers.pytorch_utils import Conv1D

    checkpoint, settings = trainer.model.checkpoint, trainer.settings
    network = checkpoint.build_empty_network()
    sizes, head = network.config.get_text_config(), network.get_output_embeddings()
    shapes = [
        layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
        for layer in network.modules()
        if isinstance(layer, torch.nn.Linear | Conv1D) and layer is not head
    ]
    own = {"fp32": 4, "bf16": 2}.get(str(checkpoint.precision), network.dtype.itemsize)
    quantised = sum(map(torch.Size.numel, shapes)) * (checkpoint.precision == "4bit")
    whole = (network.num_parameters() - quantised) * own + quantised * NF4_BYTES
    weights, adapter = whole, 16.0 * rank * sum(map(sum, shapes))
    if settings.fsdp:  # the embeddings, the head and two layers are gathered at a time
        gathered = 2 * head.weight.numel() * own + 2 * whole / sizes.num_hidden_layers
        weights, adapter = whole / settings.processes + gathered, adapter / settings.processes

    # For the gradient, a linear layer keeps its input in 32 bits, and about its output.
    tokens, scored = max(settings.pass_tokens, tokens), max(settings.pass_tokens, replies)
    kept = tokens * sum(4 * inputs + 1.5 * own * outputs for outputs, inputs in shapes)
    if settings.checkpointing is not False:
        layers = sizes.num_hidden_layers
        kept = 2 * kept / layers + layers * tokens * sizes.hidden_size * own
    activations = kept + scored * sizes.vocab_size * (own + 12) + tokens**2 * (own + 2)
    sampling = 0.0
    if isinstance(trainer.model, LocalModel):
        sampling = CACHE_BYTES + (0 if trainer.shares_weights else whole + CONTEXT_BYTES)
    return MemoryEstimate(weights, adapter, activations, sampling)


def check_memory(
    trainer: Trainer, rank: int, tokens: int, replies: int, *, trains_here: bool, is_dry: bool
) -> str:
    """Returns the plan's line on memory. Raises `InputError` if a real run's GPUs will not do."""
    estimate, given = estimate_memory(trainer, rank, tokens, replies), trainer.settings.gpu_memory
    device = trainer.model.checkpoint.choose_device()
    line = f"On a GPU, training takes about {estimate}, for texts of up to {tokens:,} tokens."
    try:
        is_elsewhere = not trains_here or (is_dry and given)
        free = None if is_elsewhere else _find_free_memory(device, trainer.settings.processes)
        if (room := GB * given if given else free) is None:
            return line
        if sum(estimate) > room:
            raise InputError(
                f"There is only {room / GB:.1f} GB. Try --model-setting precision=4bit, a lower "
                "--reply-tokens, or --trainer-setting with processes=N and fsdp=true. If there is "
                "more than that, give it as --trainer-setting gpu_memory=GB."
            )
    except InputError as error:
        if is_dry:
            return f"{line}\nA real run would be refused here. {error}"
        raise InputError(f"{line} {error}") from None
    return f"{line} There is {room / GB:.1f} GB."


def _find_free_memory(name: str, count: int) -> float | None:
    """Returns the least that any of so many GPUs has free, or None for another kind of device."""
    import torch

    device = torch.device(name)
    if device.type == "mps":
        if count > 1 or not torch.backends.mps.is_available():
            raise InputError("device=mps needs Apple's GPU and one process. Set device=cpu.")
        return float(torch.mps.recommended_max_memory())
    if device.type != "cuda":
        return None
    numbers = range(count) if count > 1 else [device.index or 0]
    if (found := torch.cuda.device_count()) <= numbers[-1]:
        raise InputError(
            f"Training needs GPU {numbers[-1]}, and {found} can be seen. Check the settings device "
            "and processes, and CUDA_VISIBLE_DEVICES."
        )
    # What this process holds already is most likely this very model.
    return min(torch.cuda.mem_get_info(n)[0] + torch.cuda.memory_reserved(n) for n in numbers)


@contextmanager
def check_server(model: OpenWeightsModel, rank: int, folder: Path) -> Iterator[None]:
    """On entering, has the server sample with and without a random adapter in `folder`.

    vLLM accepts an adapter none of whose layers it adapts, and then answers with the base model.
    """
    try:
        _write_random_adapter(model, rank, folder)
        plain, adapted = model.send(PROBE), model.with_adapter(folder).send(PROBE)
    except ProviderError as error:
        if error.kind == "fatal":
            raise InputError(str(error)) from None
        # The run's own requests retry any other failure, and report it.
    else:
        pairs = zip(plain.log_probs, adapted.log_probs, strict=True)
        if plain.tokens == adapted.tokens and all(abs(a - b) < ROUNDING for a, b in pairs):
            raise InputError(
                f"The server for {model.name} loads an adapter but ignores it, so nothing would "
                "be learned. Start it without --lora-target-modules, or use a local: model."
            )
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    yield


def _write_random_adapter(model: OpenWeightsModel, rank: int, folder: Path) -> None:
    import torch
    from peft import get_peft_model, get_peft_model_state_dict
    from safetensors.torch import save_file

    from evograft.training.lora import read_lora_config

    with torch.device("meta"):
        empty = model.checkpoint.build_empty_network()
        network = get_peft_model(empty, read_lora_config(model.adapter, rank))
    shapes = get_peft_model_state_dict(network, save_embedding_layers=False)
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: PROBE_DEVIATION * torch.randn(each.shape, generator=generator)
        for name, each in shapes.items()
    }
    network.peft_config["default"].save_pretrained(str(folder))
    save_file(weights, folder / ADAPTER_WEIGHTS)
