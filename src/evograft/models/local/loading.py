"""Loads each network once, quietly, and chooses how to run it."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from evograft.core.errors import InputError
from evograft.core.secrets import redact
from evograft.core.text import one_line
from evograft.models.local.decoding import OneAtATime, Packed, can_pack
from evograft.models.local.worker import Worker


@dataclass(frozen=True)
class Loaded:
    network: Any
    tokenizer: Any
    worker: Worker
    window: int
    stop_tokens: frozenset[int]


_loading = threading.Lock()
_loaded: dict[tuple[str, str], Loaded] = {}


def load(source: str, device: str | None) -> Loaded:
    with _loading:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        import torch

        key = source, device or ("cuda" if torch.cuda.is_available() else "cpu")
        if key not in _loaded:
            try:
                with quietly():
                    _loaded[key] = _load(*key)
            except Exception as error:  # the loaders share no error class
                cause = one_line(redact(str(error)), 400)
                raise InputError(
                    f"Could not load the model {source!r} on {key[1]}. Check the name and the "
                    f"device, and set HF_TOKEN if the model is private. The cause: {cause}"
                ) from error
        return _loaded[key]


def _load(source: str, device: str) -> Loaded:
    import torch

    on_cpu = torch.device(device).type == "cpu"
    # Few CPUs have fast half-precision arithmetic.
    network, tokenizer = _pretrained(source, torch.float32 if on_cpu else "auto")
    network.to(device).requires_grad_(False)
    if on_cpu:
        _multiply_with_onednn(network)
    declared = network.generation_config.eos_token_id
    stops = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    stop_tokens = frozenset(token for token in stops if token is not None)
    decoder = (Packed if can_pack(network) else OneAtATime)(network, stop_tokens)
    window = getattr(network.config.get_text_config(), "max_position_embeddings", sys.maxsize)
    return Loaded(network, tokenizer, Worker(network, decoder), window, stop_tokens)


def _pretrained(source: str, dtype: Any) -> tuple[Any, Any]:
    """What is already on disk loads without a look-up on the Hub."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = partial(AutoTokenizer.from_pretrained, source, trust_remote_code=False)
    network = partial(AutoModelForCausalLM.from_pretrained, source, trust_remote_code=False)
    with suppress(OSError):
        return network(dtype=dtype, local_files_only=True), tokenizer(local_files_only=True)
    # The weights are fetched last, so that finding them means that the rest is there too.
    fetched = tokenizer()
    return network(dtype=dtype), fetched


def _multiply_with_onednn(network: Any) -> None:
    """Torch's default matrix product is slow on the few rows that one step has."""
    import torch

    def forward(layer: Any, inputs: Any) -> Any:
        return torch.nn.functional.linear(inputs.to_mkldnn(), layer.weight, layer.bias).to_dense()

    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        for layer in network.modules():
            if type(layer) is torch.nn.Linear:
                layer.forward = partial(forward, layer)  # type: ignore[method-assign]


@contextmanager
def quietly() -> Iterator[None]:
    """Silence `transformers`. The Hub client still shows a download's progress."""
    import transformers

    logging: Any = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)
