"""The provider for models that run in this process, on `transformers`, with LoRA adapters."""

from __future__ import annotations

import copy
import os
import threading
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any, Self

from evograft.core.artifact import ADAPTER_WEIGHTS
from evograft.core.chat import Reply, Request
from evograft.core.errors import InputError
from evograft.core.text import one_line
from evograft.models.decoding import (
    AdaptedNetwork,
    GenerationJob,
    InferenceThread,
    PackedDecoder,
    SequentialDecoder,
    can_pack,
)
from evograft.models.open_weights import (
    Checkpoint,
    OpenWeightsModel,
    check_adapter,
    explain_loading,
    fatal_on_input_error,
    loading_lock,
)

MAX_LOADED_ADAPTERS = 16
_cache_roots = count(-2, -1)
_adapter_lock = threading.Lock()


def local_model(
    name: str | os.PathLike[str],
    *,
    max_tokens: int = 256,
    temperature: float = 0.0,
    device: str | None = None,
    precision: str | None = None,
    reasoning_effort: str | None = None,
) -> LocalModel:
    """Create a causal language model that runs in this process. It needs the `local` extra.

    Concurrent requests are batched, and a prefix that a prompt shares with a recent one is not
    computed again.

    Args:
        name: A name on the Hugging Face Hub, a model's folder, or a LoRA adapter's folder.
            An adapter is applied to the model that it was trained on.
        max_tokens: The limit on a reply.
        temperature: At 0, decoding is greedy.
        device: By default CUDA or Apple's GPU if there is one, and otherwise the CPU.
        precision: "fp32", "bf16" or "4bit". By default, fp32 on a CPU and the model's own on a GPU.
        reasoning_effort: "none" switches thinking off, and a level such as "low" switches it on.
            None leaves it to the model's chat template.

    Example:
        model = local_model("HuggingFaceTB/SmolLM2-360M-Instruct")
    """
    return LocalModel(
        os.fspath(name),
        max_tokens=max_tokens,
        temperature=temperature,
        device=device,
        precision=precision,
        reasoning_effort=reasoning_effort,
    )


class LocalModel(OpenWeightsModel):
    """A causal language model in this process. Its weights load at the first request."""

    def load(self) -> Self:
        """Load the weights now, rather than at the first request."""
        apply_adapter(_load_model(self.checkpoint).network, self.adapter)
        return self

    def loaded(self) -> LoadedModel:
        with fatal_on_input_error():
            return _load_model(self.checkpoint)

    def send(self, request: Request) -> Reply:
        return self._complete(request, partial(self._write, self._temperature(request) or 0.0))

    def _write(self, temperature: float, prompt: list[int], limit: int) -> list[int]:
        loaded = self.loaded()
        with fatal_on_input_error():
            network = apply_adapter(loaded.network, self.adapter)
        job = GenerationJob(network, [*prompt], len(prompt) + limit, temperature)
        if self.seed is not None:
            import torch

            job.generator = torch.Generator(loaded.network.device).manual_seed(self.seed)
        return loaded.worker.generate(job)


@dataclass(frozen=True)
class LoadedModel:
    """A network in memory, and the thread that runs it."""

    network: Any
    worker: InferenceThread


def _load_model(checkpoint: Checkpoint) -> LoadedModel:
    """Load a model once for each source, device and precision."""
    with loading_lock:
        return _load_once(replace(checkpoint, device=checkpoint.choose_device()))


@cache
def _load_once(checkpoint: Checkpoint) -> LoadedModel:
    stop_tokens, device = checkpoint.load_template().stop_tokens, checkpoint.choose_device()
    with explain_loading(checkpoint.source, device):
        network = checkpoint.load_network(device).to(device)
        if network.device.type == "cpu" and checkpoint.precision in (None, "fp32"):
            _use_onednn(network)
        decoder = (PackedDecoder if can_pack(network) else SequentialDecoder)(network, stop_tokens)
    return LoadedModel(network, InferenceThread(network, decoder))


def _use_onednn(network: Any) -> None:
    """Run linear layers on oneDNN, since torch's default is slow on the few rows of a step."""
    import torch

    def forward(layer: Any, inputs: Any) -> Any:
        return torch.nn.functional.linear(inputs.to_mkldnn(), layer.weight, layer.bias).to_dense()

    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        for layer in network.modules():
            if type(layer) is torch.nn.Linear:
                layer.forward = partial(forward, layer)  # type: ignore[method-assign]


def copy_sharing_weights(network: Any) -> Any:
    """Copy a network's modules but not its tensors, so that the copy can take an adapter."""
    shared = (*network.parameters(), *network.buffers())
    return copy.deepcopy(network, {id(each): each for each in shared})


def apply_adapter(network: Any, adapter: Path | None) -> AdaptedNetwork:
    """Return the network with this adapter, which stays loaded until its file changes."""
    if adapter is None:
        return AdaptedNetwork(network)
    with _adapter_lock:
        weights = check_adapter(adapter) / ADAPTER_WEIGHTS  # or peft would look on the Hub
        return _load_adapter(network, adapter, weights.stat().st_mtime)


@lru_cache(maxsize=MAX_LOADED_ADAPTERS)
def _load_adapter(network: Any, adapter: Path, _modified: float) -> AdaptedNetwork:
    """Put the adapter on a copy of the network that shares its weights."""
    from peft import PeftModel

    try:
        adapted = PeftModel.from_pretrained(copy_sharing_weights(network), str(adapter))
    except Exception as error:  # the loaders share no error class
        raise InputError(
            f"Could not put the adapter in {adapter} on {network.name_or_path}. It needs the model "
            f"that it was trained on. The cause: {one_line(str(error), 400)}"
        ) from error
    return AdaptedNetwork(adapted.get_base_model(), next(_cache_roots))
