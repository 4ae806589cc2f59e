"""Makes the updates of a LoRA adapter, alone or as one process of a group. This loads torch.

Every loss is a sum over texts. So the texts of a step can be split between processes and forward
passes in any way, and the update is the same. TRL's trainers are not used, since they take no
advantage per step of an episode, and would load the model again for each update.
"""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from evograft.core.artifact import ADAPTER_WEIGHTS
from evograft.core.errors import InputError, Rejected, RunStopped
from evograft.models.decoding import can_pack
from evograft.storage.folder import OPTIMISER
from evograft.training.losses import importance_weights, log_probs, split_passes, token_losses
from evograft.training.updates import TokenizedExample, TrainedAdapter, TrainerSettings, UpdateJob

MAX_GRADIENT_NORM = 1.0
MAX_SAMPLER_GAP = 1.0  # in nats per token. Rounding and a 4-bit base give a small part of this.
_FILLER = TokenizedExample((0,), (0,))

Texts = Sequence[TokenizedExample]
TextLoss = Callable[[int, torch.Tensor], torch.Tensor]
"""Gives a text's part of the loss, from its number and its `log_probs`."""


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


class LoraTrainer:
    """Turns each `UpdateJob` into an adapter. `load_base` returns a network that it may change."""

    def __init__(
        self, load_base: Callable[[], Any], settings: TrainerSettings, accelerator: Any = None
    ) -> None:
        self._load_base, self._settings, self._accelerator = load_base, settings, accelerator
        self._built: tuple[Any, TrainableAdapter] | None = None

    def __call__(self, job: UpdateJob) -> TrainedAdapter:
        adapter = self._get_adapter(job)
        update = _Update(job, adapter, self._settings.pass_tokens, self._accelerator)
        loss = update.run()
        files = adapter.gather(update.optimiser)
        tensors = (each for file in files.values() for each in file.values())
        if not (math.isfinite(loss) and all(each.isfinite().all() for each in tensors)):
            raise Rejected("diverged", "the weights are no longer numbers: lower learning_rate")
        if self._accelerator and not self._accelerator.is_main_process:
            return TrainedAdapter({}, loss)
        with TemporaryDirectory(prefix="evograft-") as folder:
            adapter.save(files, job, Path(folder))
            return TrainedAdapter({f.name: f.read_bytes() for f in Path(folder).iterdir()}, loss)

    def _get_adapter(self, job: UpdateJob) -> TrainableAdapter:
        config = read_lora_config(job.start, job.config.rank)
        shape = config.r, config.lora_alpha
        if not self._built or self._built[0] != shape:
            self._built = None  # frees the memory first
            base, wanted = self._load_base(), self._settings.checkpointing
            device = self._accelerator.device if self._accelerator else base.device
            checkpointing = device.type != "cpu" if wanted is None else wanted
            self._built = shape, TrainableAdapter(base, config, checkpointing, self._accelerator)
        return self._built[1]


class _Update:
    """One update. A process computes its own share of each step's texts."""

    def __init__(
        self, job: UpdateJob, adapter: TrainableAdapter, pass_tokens: int, accelerator: Any
    ) -> None:
        self._job, self._config, self._adapter = job, job.config, adapter
        self._accelerator, self._limit = accelerator, pass_tokens * adapter.can_pack
        self._rank = accelerator.process_index if accelerator else 0
        self._processes = accelerator.num_processes if accelerator else 1
        self._random, self._seed = Random(job.seed), job.seed % 2**32
        self._replay = self._shuffle_for_ever(job.replay)
        config = job.config
        self.optimiser = adapter.make_optimiser(config.optimiser, config.learning_rate, job.parent)

    def run(self) -> float:
        """Returns the loss: that of the last epoch for a policy gradient, and else the mean."""
        if self._config.loss == "policy":
            return self._train_policy_gradient()
        self._adapter.load(self._job.start, self._seed)
        texts, size = self._job.examples, self._config.batch
        step = self._supervised_step
        if self._config.loss == "preference":  # the reference is the adapter before the update
            step = partial(self._preference_step, self._compute_margins(range(len(texts))))
        losses = []
        for _ in range(self._config.epochs):
            order = self._random.sample(range(len(texts)), len(texts))
            losses += [step(order[at : at + size]) for at in range(0, len(order), size)]
        return sum(losses) / len(losses)

    def _supervised_step(self, numbers: Sequence[int]) -> float:
        texts = [self._job.examples[number] for number in numbers]
        return self._step(texts, partial(_mean_surprisal, _count_tokens(texts)), len(texts))

    def _preference_step(self, reference: dict[int, float], numbers: Sequence[int]) -> float:
        """Takes a step of DPO, whose gradient is that of the pairs' margins, with weights."""
        beta, now = self._config.beta, self._compute_margins(numbers)
        gains = beta * torch.tensor([now[number] - reference[number] for number in numbers])
        weights = (beta * (-gains).sigmoid() / len(numbers)).tolist()
        signed = [*(-each for each in weights), *weights]
        self._step(self._list_sides(numbers), lambda n, logs: signed[n] * logs.sum(), len(numbers))
        return -torch.nn.functional.logsigmoid(gains).mean().item()

    def _list_sides(self, numbers: Sequence[int]) -> Texts:
        chosen = [self._job.examples[number] for number in numbers]
        return [*chosen, *(TokenizedExample(each.prompt, each.worse) for each in chosen)]

    def _compute_margins(self, numbers: Sequence[int]) -> dict[int, float]:
        """Returns how much likelier each example's reply is than its worse one, in nats."""
        own = self._score(self._list_sides(numbers), 1.0)
        count = len(numbers)
        totals = self._sum([own[n].sum().item() if n in own else 0.0 for n in range(2 * count)])
        return {number: totals[n] - totals[n + count] for n, number in enumerate(numbers)}

    def _train_policy_gradient(self) -> float:
        """The loss is a mean over all the tokens of the replies."""
        job, config = self._job, self._config
        texts = [each for each in job.examples if each.advantage or config.beta]
        anchors: dict[int, torch.Tensor] = {}
        if config.beta and job.reference != job.start:
            self._adapter.load(job.reference, self._seed)
            anchors = self._score(texts, config.temperature)
        self._adapter.load(job.start, self._seed)
        token_count, before = _count_tokens(job.examples), dict[int, torch.Tensor]()
        gaps: dict[int, torch.Tensor] = {}

        def compute_loss(number: int, logs: torch.Tensor) -> torch.Tensor:
            text, (old, *plain) = texts[number], before.setdefault(number, logs.detach())
            weights: torch.Tensor | float = 1.0
            if text.log_probs:
                gaps[number] = plain[0] - old.new_tensor(text.log_probs)
                weights = importance_weights(gaps[number], config.temperature)
            anchor = anchors.get(number, old) if config.beta else None
            return token_losses(logs[0], old, anchor, text, config, weights).sum() / token_count

        is_served = any(each.log_probs for each in texts)
        temperatures = (config.temperature, 1.0)[: 1 + is_served]
        for _ in range(config.epochs):
            loss = self._step(texts, compute_loss, len(job.examples), temperatures)
        if is_served and not job.parent:
            self._check_sampler([*gaps.values()])
        return loss

    def _check_sampler(self, gaps: Sequence[torch.Tensor]) -> None:
        """Before the first update, the server and this network have to be the same model."""
        total, count = self._sum([sum(g.abs().sum().item() for g in gaps), sum(map(len, gaps))])
        if total > MAX_SAMPLER_GAP * count:
            raise RunStopped(
                f"The server's log-probabilities are {total / count:.1f} nats a token away from "
                f"those of {self._job.base_name}. Have it serve that model, and start a new run."
            )

    # One step of the optimiser

    def _step(
        self, texts: Texts, loss: TextLoss, batch: int, temperatures: Sequence[float] = (1.0,)
    ) -> float:
        """Returns the loss of `texts`. Replay is mixed in, in proportion to `batch`."""
        share = self._config.replay if self._job.replay else 0.0
        # A token's part of a mean would underflow in a float16 model. A power of 2 loses nothing.
        scale = 2 ** (batch * _count_tokens(texts) // max(1, len(texts))).bit_length()
        value = self._add_gradient(texts, loss, scale * (1 - share), temperatures)
        if share:
            count = min(len(self._job.replay), math.ceil(batch * share / (1 - share)))
            old = [next(self._replay) for _ in range(count)]
            surprisal = partial(_mean_surprisal, _count_tokens(old))
            self._add_gradient(old, surprisal, scale * share, (1.0,))
        for parameter in self._adapter.parameters.values():
            if parameter.grad is not None:
                parameter.grad /= scale
        torch.nn.utils.clip_grad_norm_(self._adapter.parameters.values(), MAX_GRADIENT_NORM)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return value

    def _add_gradient(
        self, texts: Texts, loss: TextLoss, weight: float, temperatures: Sequence[float]
    ) -> float:
        total = 0.0
        for numbers, logs in self._run_passes(texts, temperatures):
            parts = [*map(loss, numbers, logs)] or [0 * logs[0].sum()]
            value = torch.stack(parts).sum()
            # The processes' gradients are averaged, and their sum is wanted.
            torch.autograd.backward(weight * self._processes * value)
            total += value.item()
        return self._sum([total])[0]

    def _score(self, texts: Texts, temperature: float) -> dict[int, torch.Tensor]:
        """Returns the log-probabilities of this process's share of the texts, by number."""
        with torch.no_grad():
            passes = self._run_passes(texts, (temperature,))
            return {n: each[0] for it in passes for n, each in zip(*it, strict=False)}

    def _run_passes(
        self, texts: Texts, temperatures: Sequence[float]
    ) -> Iterator[tuple[list[int], list[torch.Tensor]]]:
        """Every process makes as many passes as the busiest, since each pass waits for all."""
        order, count = sorted(range(len(texts)), key=lambda n: texts[n].tokens), self._processes
        bounds = [len(order) * rank // count for rank in range(count + 1)]
        shares = [
            [*split_passes(texts, order[bounds[rank] : bounds[rank + 1]], self._limit)]
            for rank in range(count)
        ]
        own = shares[self._rank]
        for numbers in own + [[]] * (max(map(len, shares)) - len(own)):
            batch = [texts[number] for number in numbers] or [_FILLER]
            yield numbers, log_probs(self._adapter.network, batch, temperatures)

    def _sum(self, values: list[float]) -> list[float]:
        """Adds up each value over the processes."""
        if not self._accelerator:
            return values
        own = torch.tensor(values, dtype=torch.float32, device=self._accelerator.device)
        return [*self._accelerator.reduce(own, "sum").tolist()]

    def _shuffle_for_ever(self, texts: Texts) -> Iterator[TokenizedExample]:
        while True:
            yield from self._random.sample(texts, len(texts))


def _count_tokens(texts: Texts) -> int:
    return sum(len(each.reply) for each in texts)


def _mean_surprisal(token_count: int, _: int, logs: torch.Tensor) -> torch.Tensor:
    return -logs.sum() / token_count
