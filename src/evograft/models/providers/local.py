"""The provider for models that run in this process, on `transformers`, with LoRA adapters."""

from __future__ import annotations

import copy
import json
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, Self

from evograft.core.artifact import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from evograft.core.attachments import join_as_text, message_text
from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError, missing_extra
from evograft.core.parsing import THINK_OPEN
from evograft.core.paths import FileDependency, user_path
from evograft.core.secrets import redact
from evograft.core.text import one_line
from evograft.dataloader import read_text
from evograft.models.base import Model, clean_reply, replace_surrogates
from evograft.models.decoding import (
    AdaptedNetwork,
    GenerationJob,
    InferenceThread,
    PackedDecoder,
    SequentialDecoder,
    can_pack,
)

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_THINKING_SWITCH = re.compile(r"thinking|reasoning_effort")

MAX_LOADED_ADAPTERS = 16
_cache_roots = count(-2, -1)
_adapter_lock, _model_lock = threading.Lock(), threading.Lock()
_loaded_models: dict[tuple[str, str], LoadedModel] = {}


def local_model(
    name: str | os.PathLike[str],
    *,
    max_tokens: int = 256,
    temperature: float = 0.0,
    device: str | None = None,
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
        reasoning_effort: "none" switches thinking off, and a level such as "low" switches it on.
            None leaves it to the model's chat template.

    Example:
        model = local_model("HuggingFaceTB/SmolLM2-360M-Instruct")
    """
    return LocalModel(os.fspath(name), max_tokens, temperature, device, reasoning_effort)


class LocalModel(Model):
    """A causal language model in this process. Its weights load at the first request."""

    calls_tools = False
    adapter: Path | None = None
    seed: int | None = None

    def __init__(
        self,
        name: str,
        max_tokens: int,
        temperature: float,
        device: str | None,
        reasoning_effort: str | None,
    ) -> None:
        super().__init__(name, max_tokens=max_tokens, temperature=temperature)
        self._source = _resolve_source(name)
        if isinstance(self._source, Path) and not (self._source / "config.json").is_file():
            self.adapter = check_adapter(self._source)
            self._source = _resolve_source(_read_base_model(self.adapter))
        self.base_name = str(self._source)  # the base model's name in an adapter's config
        if not (find_spec("torch") and find_spec("transformers")):
            raise missing_extra("A local model", "local")
        self.device, self.reasoning_effort = device, reasoning_effort

    def load(self) -> Self:
        """Load the weights now, rather than at the first request."""
        apply_adapter(_load_model(str(self._source), self.device).network, self.adapter)
        return self

    def with_adapter(self, adapter: Path | None, seed: int | None = None) -> Self:
        """Return a copy with another adapter, if one is given. `seed` fixes its samples."""
        other = copy.copy(self)
        other.adapter, other.seed = adapter or self.adapter, seed
        return other

    def file_dependencies(self) -> list[FileDependency]:
        return [
            FileDependency(each) for each in (self._source, self.adapter) if isinstance(each, Path)
        ]

    def count_tokens(self, text: str) -> int:
        return len(
            self.loaded().tokenizer.encode(replace_surrogates(text), add_special_tokens=False)
        )

    def send(self, request: Request) -> Reply:
        loaded = self.loaded()
        prompt, tokens = self.encode(request)
        if not 0 < len(tokens) < loaded.window:
            raise ProviderError(
                f"The prompt has {len(tokens):,} tokens, and the context window of {self.name} "
                f"takes from 1 to {loaded.window - 1:,}.",
                "request",
            )
        with _fatal_on_input_error():
            network = apply_adapter(loaded.network, self.adapter)
        max_length = min(len(tokens) + self._token_limit(request), loaded.window)
        job = GenerationJob(network, [*tokens], max_length, self._temperature(request) or 0.0)
        if self.seed is not None:
            import torch

            job.generator = torch.Generator(loaded.network.device).manual_seed(self.seed)
        written = loaded.worker.generate(job)
        ended = written[-1] in loaded.stop_tokens
        text, reasoning = _decode_reply(loaded.tokenizer, prompt, tokens, written, ended)
        usage = ReplyUsage(len(tokens), len(written), 0.0)
        reply = Reply(text, "stop" if ended else "length", usage, reasoning, tokens=tuple(written))
        if self.reasoning_effort and not _THINKING_SWITCH.search(
            str(loaded.tokenizer.chat_template)
        ):
            notice = f"The chat template of {self.name} ignores reasoning_effort."
            reply = replace(reply, notices=(notice,))
        return clean_reply(reply)

    def worst_case(self, request: Request) -> ReplyUsage:
        _, tokens = self.encode(request)
        return ReplyUsage(len(tokens), self._token_limit(request), 0.0)

    def cost(self, input_tokens: int, output_tokens: int) -> float:
        return 0.0

    def loaded(self) -> LoadedModel:
        with _fatal_on_input_error():
            return _load_model(str(self._source), self.device)

    def encode(self, request: Request) -> tuple[str, list[int]]:
        """Return the prompt after the chat template, as text and as tokens."""
        from jinja2 import TemplateError

        if request.tools:
            raise ProviderError(
                "A local model cannot call tools. Serve it behind an OpenAI-compatible server, "
                "and use openai_compatible.",
                "request",
            )
        tokenizer, prompt = self.loaded().tokenizer, join_as_text(request.messages)
        if tokenizer.chat_template:
            chat = [{**each, "content": message_text(each)} for each in request.messages]
            switches: dict[str, Any] = {}
            if effort := self.reasoning_effort:  # model families name the switch differently
                on = effort != "none"
                switches = {"enable_thinking": on, "thinking": on, "reasoning_effort": effort}
            try:
                prompt = tokenizer.apply_chat_template(
                    chat, add_generation_prompt=True, tokenize=False, **switches
                )
            except TemplateError as error:
                raise ProviderError(f"{self.name} refused the chat: {error}", "request") from error
        plain = not tokenizer.chat_template
        return prompt, tokenizer.encode(
            replace_surrogates(prompt), add_special_tokens=plain, verbose=False
        )


def _decode_reply(
    tokenizer: Any, prompt: str, given: list[int], written: list[int], ended: bool
) -> tuple[str, str]:
    """Return a reply's text, and the reasoning that the tokenizer's response template finds."""
    text = tokenizer.decode(written[:-1] if ended else written, skip_special_tokens=True)
    if tokenizer.response_template:
        try:
            message = tokenizer.parse_response(written, prefix=given)
        except (KeyError, ValueError):  # a required field is missing, or a tool call is malformed
            return "", text
        reasoning = message.get("reasoning_content") or message.get("thinking") or ""
        return message.get("content") or "", reasoning
    # Some chat templates open the reasoning for the model.
    return (THINK_OPEN + text if prompt.rstrip().endswith(THINK_OPEN) else text), ""


@contextmanager
def _fatal_on_input_error() -> Iterator[None]:
    """Make weights that cannot be loaded stop the run, rather than fail one task."""
    try:
        yield
    except InputError as error:
        raise ProviderError(str(error), "fatal") from error


def _resolve_source(name: str) -> str | Path:
    folder = user_path(name)
    if any(os.path.isfile(folder / each) for each in ("config.json", ADAPTER_CONFIG)):
        return folder.resolve()
    if folder.is_dir() or not _HUB_ID.fullmatch(name):
        raise InputError(
            f"There is no model at {name!r}. Give a folder that holds config.json and the "
            "weights, or a Hugging Face name such as HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    return name


@dataclass(frozen=True)
class LoadedModel:
    """A network in memory, with its tokenizer, its thread and its context window in tokens."""

    network: Any
    tokenizer: Any
    worker: InferenceThread
    window: int
    stop_tokens: frozenset[int]


def _load_model(source: str, device: str | None) -> LoadedModel:
    """Load a model once for each source and device."""
    with _model_lock:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        import torch

        gpus = {"cuda": torch.cuda, "mps": torch.backends.mps}
        key = source, device or next((name for name in gpus if gpus[name].is_available()), "cpu")
        if key not in _loaded_models:
            try:
                with silence_transformers():
                    _loaded_models[key] = _load_from_source(*key)
            except Exception as error:  # the loaders share no error class
                cause = one_line(redact(str(error)), 400)
                raise InputError(
                    f"Could not load the model {source!r} on {key[1]}. Check the name and the "
                    f"device, and set HF_TOKEN if the model is private. The cause: {cause}"
                ) from error
        return _loaded_models[key]


def _load_from_source(source: str, device: str) -> LoadedModel:
    import torch

    on_cpu = torch.device(device).type == "cpu"
    # Few CPUs have fast half-precision arithmetic.
    network, tokenizer = _load_pretrained(source, torch.float32 if on_cpu else "auto")
    network.to(device).requires_grad_(False)
    if on_cpu:
        _use_onednn(network)
    declared = network.generation_config.eos_token_id
    stops = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    stop_tokens = frozenset(token for token in stops if token is not None)
    decoder = (PackedDecoder if can_pack(network) else SequentialDecoder)(network, stop_tokens)
    window = getattr(network.config.get_text_config(), "max_position_embeddings", sys.maxsize)
    return LoadedModel(network, tokenizer, InferenceThread(network, decoder), window, stop_tokens)


def _load_pretrained(source: str, dtype: Any) -> tuple[Any, Any]:
    """Load a network and its tokenizer, with no look-up on the Hub if they are on disk."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = partial(AutoTokenizer.from_pretrained, source, trust_remote_code=False)
    network = partial(AutoModelForCausalLM.from_pretrained, source, trust_remote_code=False)
    with suppress(OSError):
        return network(dtype=dtype, local_files_only=True), tokenizer(local_files_only=True)
    # The weights are fetched last, so that finding them means that the rest is there too.
    fetched = tokenizer()
    return network(dtype=dtype), fetched


def _use_onednn(network: Any) -> None:
    """Run linear layers on oneDNN, since torch's default is slow on the few rows of a step."""
    import torch

    def forward(layer: Any, inputs: Any) -> Any:
        return torch.nn.functional.linear(inputs.to_mkldnn(), layer.weight, layer.bias).to_dense()

    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        for layer in network.modules():
            if type(layer) is torch.nn.Linear:
                layer.forward = partial(forward, layer)  # type: ignore[method-assign]


@contextmanager
def silence_transformers() -> Iterator[None]:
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


def check_adapter(given: str | os.PathLike[str]) -> Path:
    """Return the absolute path of an adapter's folder, or raise `InputError` if it is none."""
    folder = user_path(given).resolve()
    if not all(os.path.isfile(folder / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)):
        raise InputError(
            f"There is no adapter in {folder}, which needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}. "
            "A run writes one with `evograft apply RUN --to FOLDER`."
        )
    if not find_spec("peft"):
        raise missing_extra("An adapter", "train")
    return folder


def _read_base_model(adapter: Path) -> str:
    """Return the name of the model that an adapter was trained on."""
    try:
        return str(json.loads(read_text(adapter / ADAPTER_CONFIG))["base_model_name_or_path"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError(
            f"{adapter / ADAPTER_CONFIG} must be JSON that names base_model_name_or_path. "
            "Write the adapter again."
        ) from None


def copy_sharing_weights(network: Any) -> Any:
    """Copy a network's modules but not its tensors, so that the copy can take an adapter."""
    shared = (*network.parameters(), *network.buffers())
    return copy.deepcopy(network, {id(each): each for each in shared})


def load_adapter(network: Any, adapter: Path, trainable: bool = False) -> Any:
    """Return a new `PeftModel`: the adapter on a copy of the network that shares its weights."""
    from peft import PeftModel

    try:
        check_adapter(adapter)  # or peft would look for it on the Hub
        return PeftModel.from_pretrained(
            copy_sharing_weights(network), str(adapter), is_trainable=trainable
        )
    except Exception as error:  # the loaders share no error class
        raise InputError(
            f"Could not put the adapter in {adapter} on {network.name_or_path}. It needs the model "
            f"that it was trained on. The cause: {one_line(str(error), 400)}"
        ) from error


def apply_adapter(network: Any, adapter: Path | None) -> AdaptedNetwork:
    """Return the network with this adapter, which stays loaded until its file changes."""
    if adapter is None:
        return AdaptedNetwork(network)
    with _adapter_lock:
        return _cached_adapter(
            network, adapter, (check_adapter(adapter) / ADAPTER_WEIGHTS).stat().st_mtime
        )


@lru_cache(maxsize=MAX_LOADED_ADAPTERS)
def _cached_adapter(network: Any, adapter: Path, _modified: float) -> AdaptedNetwork:
    return AdaptedNetwork(load_adapter(network, adapter).get_base_model(), next(_cache_roots))
