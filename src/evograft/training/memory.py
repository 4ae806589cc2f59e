"""Estimates the GPU memory that training takes, from a model's config alone."""

from __future__ import annotations

from typing import NamedTuple

from evograft.core.errors import InputError
from evograft.models.decoding import CACHE_BYTES
from evograft.models.open_weights import explain_loading
from evograft.models.providers.local import LocalModel
from evograft.training.trainer import Trainer

GB = 2**30
CONTEXT_BYTES = GB  # CUDA's own, and what the allocator holds but does not use
NF4_BYTES = 0.52  # for a weight, with its share of the scales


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


def estimate_memory(trainer: Trainer, rank: int, longest: int) -> MemoryEstimate:
    """Returns the peak of an update whose longest text has so many tokens."""
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.pytorch_utils import Conv1D

    checkpoint, settings = trainer.model.checkpoint, trainer.settings
    config = checkpoint.load_template().config
    with explain_loading(checkpoint.source), torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    sizes, head = config.get_text_config(), network.get_output_embeddings()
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
    tokens = max(settings.pass_tokens, min(longest, trainer.model.template.window))
    kept = tokens * sum(4 * inputs + 1.5 * own * outputs for outputs, inputs in shapes)
    if settings.checkpointing is not False:
        layers = sizes.num_hidden_layers
        kept = 2 * kept / layers + layers * tokens * sizes.hidden_size * own
    scored = min(tokens, max(settings.pass_tokens, trainer.model.max_tokens))  # only replies are
    activations = kept + scored * sizes.vocab_size * (own + 12) + tokens**2 * (own + 2)
    sampling = 0.0
    if isinstance(trainer.model, LocalModel):
        sampling = CACHE_BYTES + (0 if trainer.shares_weights else whole + CONTEXT_BYTES)
    return MemoryEstimate(weights, adapter, activations, sampling)


def check_memory(trainer: Trainer, rank: int, longest: int, trains_here: bool) -> str:
    """Returns the plan's line on memory, or raises `InputError` if the GPUs have too little."""
    estimate, settings = estimate_memory(trainer, rank, longest), trainer.settings
    line = f"On a GPU, training takes about {estimate}, for texts of up to {longest:,} tokens"
    room = GB * settings.gpu_memory if settings.gpu_memory else None
    if trains_here and (free := _find_free_memory(trainer)):
        room = room or free
    if room is None:
        return f"{line}."
    if sum(estimate) <= room:
        return f"{line}. There is {room / GB:.1f} GB."
    raise InputError(
        f"{line}, and there is {room / GB:.1f} GB. Try --model-setting precision=4bit, a lower "
        "--reply-tokens, or --trainer-setting with processes=N and fsdp=true. If there is more "
        "than that, give it as --trainer-setting gpu_memory=GB."
    )


def _find_free_memory(trainer: Trainer) -> float | None:
    """Returns the least that any of the GPUs has free, or None if training uses none."""
    import torch

    device, count = (
        torch.device(trainer.model.checkpoint.choose_device()),
        trainer.settings.processes,
    )
    if device.type == "mps" and count > 1:
        raise InputError("Apple's GPU takes one process. Leave processes out, or set device=cpu.")
    if device.type == "mps" and torch.backends.mps.is_available():
        return float(torch.mps.recommended_max_memory())
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    if (found := torch.cuda.device_count()) < count:
        raise InputError(f"processes={count} needs as many GPUs, and {found} can be seen.")
    numbers = range(count) if count > 1 else [device.index or 0]
    # What this process holds already is most likely this very model.
    return float(
        min(torch.cuda.mem_get_info(n)[0] + torch.cuda.memory_reserved(n) for n in numbers)
    )
