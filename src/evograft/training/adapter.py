"""Holds a network with a trainable LoRA adapter, which may be copied or sharded over processes.

Importing this module loads torch.
"""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from evograft.core.artifact import ADAPTER_WEIGHTS
from evograft.core.errors import InputError
from evograft.models.decoding import can_pack
from evograft.storage.folder import OPTIMISER
from evograft.training.updates import UpdateJob


def read_lora_config(folder: Path | None, rank: int) -> Any:
    """Returns the config of the adapter in `folder`, or else that of a new one."""
    if folder:
        config = PeftConfig.from_pretrained(str(folder))
        config.inference_mode = False
        return config
    return LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )


class TrainableAdapter:
    """A network whose adapter's weights are replaced for each update, so that it is built once.

    With an `accelerator`, every process of its group has to make the same calls.
    """

    def __init__(
        self, base: Any, config: Any, checkpointing: bool, accelerator: Any = None
    ) -> None:
        self.can_pack = can_pack(base)
        with warnings.catch_warnings(action="ignore"):  # peft warns of settings that it corrects
            network = get_peft_model(base, copy.deepcopy(config))
        network.eval()  # with dropout, it would differ from the policy that was sampled
        for layer in network.modules():  # the model's own checkpointing needs training mode
            if checkpointing and isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self._config = copy.deepcopy(network.peft_config["default"])
        named = {name: each for name, each in network.named_parameters() if each.requires_grad}
        # With save_embedding_layers unset, peft asks the Hub whether the vocabulary has changed.
        saved = get_peft_model_state_dict(network, named, save_embedding_layers=False)
        keys = {id(each): key for key, each in saved.items()}
        self._keys = {name: keys[id(each)] for name, each in named.items()}  # those of the file
        self.network = _distribute(network, accelerator) if accelerator else network
        self.parameters = {name: each for name, each in network.named_parameters() if name in named}

    def load(self, folder: Path | None, seed: int) -> None:
        """Takes the weights in `folder`, or else those of a new adapter, which changes nothing."""
        saved = load_file(folder / ADAPTER_WEIGHTS) if folder else {}
        generator = torch.Generator().manual_seed(seed)
        if hasattr(self.network, "reshard"):
            self.network.reshard()  # FSDP may still hold a gathered copy
        for name, parameter in self.parameters.items():
            value = saved.get(self._keys[name]) if folder else torch.zeros(parameter.shape)
            if value is None or value.shape != parameter.shape:
                raise InputError(
                    f"The adapter in {folder} does not fit the model, at {self._keys[name]}. It "
                    "needs the model that it was trained on."
                )
            if not folder and "lora_A" in name:  # as peft does
                torch.nn.init.kaiming_uniform_(value, math.sqrt(5), generator=generator)
            with torch.no_grad():
                parameter.copy_(_shard_like(parameter, value))
            parameter.grad = None

    def make_optimiser(self, kind: str, rate: float, parent: Path | None) -> torch.optim.Optimizer:
        """Returns an optimiser with the state that is saved in `parent`, if there is any."""
        optimiser: torch.optim.Optimizer = getattr(torch.optim, kind)(
            self.parameters.values(), lr=rate, weight_decay=0
        )
        saved = load_file(parent / OPTIMISER) if parent and (parent / OPTIMISER).exists() else {}
        for key, value in saved.items():
            name, _, part = key.partition(":")
            parameter = self.parameters[name]
            optimiser.state[parameter][part] = (
                _shard_like(parameter, value) if value.ndim else value
            )
        return optimiser

    def gather(self, optimiser: torch.optim.Optimizer) -> dict[str, dict[str, torch.Tensor]]:
        """Returns the whole tensors of each of the two files, by its name."""
        named = self.parameters.items()
        return {
            ADAPTER_WEIGHTS: {self._keys[name]: _gather(each) for name, each in named},
            OPTIMISER: {
                f"{name}:{part}": _gather(value)
                for name, each in named
                for part, value in sorted(optimiser.state[each].items())
            },
        }

    def save(
        self, files: Mapping[str, dict[str, torch.Tensor]], job: UpdateJob, folder: Path
    ) -> None:
        """Writes a PEFT folder, with the optimiser's state beside the weights."""
        self._config.base_model_name_or_path, self._config.inference_mode = job.base_name, True
        self._config.save_pretrained(str(folder))
        for name, tensors in files.items():
            save_file(tensors, folder / name, {"format": "pt", **job.metadata})


def _distribute(network: Any, accelerator: Any) -> Any:
    from accelerate.utils import fsdp2_prepare_model

    if getattr(accelerator.state, "fsdp_plugin", None):
        # `prepare` would insist on one optimiser for ever, and would not shard on CPUs.
        return fsdp2_prepare_model(accelerator, network)
    return accelerator.prepare_model(network)


def _shard_like(parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    value = value.to(parameter.device, parameter.dtype, copy=True)  # or it would map the file
    if not isinstance(parameter, DTensor):
        return value
    return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)


def _gather(value: torch.Tensor) -> torch.Tensor:
    whole = value.full_tensor() if isinstance(value, DTensor) else value
    return whole.detach().cpu().contiguous()
