"""Finds out, before any sample is paid for, whether a server will apply a run's adapters."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evograft.core.artifact import ADAPTER_WEIGHTS
from evograft.core.chat import Request
from evograft.core.errors import InputError, ProviderError
from evograft.models.open_weights import OpenWeightsModel
from evograft.training.updates import user_message

PROBE = Request(user_message("Count to five."), max_tokens=8, temperature=0.0)
PROBE_DEVIATION = 0.1  # of a random adapter's weights, which is enough to sway any model
ROUNDING = 0.02  # between the log-probabilities of two requests to one model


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

    from evograft.training.adapter import read_lora_config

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
