"""The base class of models whose weights can be read here, and so can be given an adapter."""

from __future__ import annotations

import copy
import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from evograft.core.artifact import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError, missing_extra, unknown_name
from evograft.core.paths import FileDependency, user_path
from evograft.core.secrets import quote_error
from evograft.dataloader import read_text
from evograft.models.base import Model
from evograft.models.chat_template import ChatTemplate

PRECISIONS = "fp32", "bf16", "4bit"
TEMPLATE_CALLS_MARK = {"tool_calls": "template"}  # in the metadata of an adapter's weights
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
loading_lock = threading.RLock()  # `transformers` changes global state while it loads


@dataclass(frozen=True)
class Checkpoint:
    """A base model's name on the Hub or its folder, with how and where to load it."""

    source: str | Path
    device: str | None = None
    precision: str | None = None

    def choose_device(self) -> str:
        import torch

        try:
            torch.device(self.device or "cpu")
        except (RuntimeError, TypeError):
            problem = f"device must be like cpu, cuda, cuda:1 or mps, not {self.device!r:.60}."
            raise InputError(problem) from None
        gpus = {"cuda": torch.cuda, "mps": torch.backends.mps}
        return self.device or next((name for name in gpus if gpus[name].is_available()), "cpu")

    def load_template(self) -> ChatTemplate:
        with loading_lock:
            return _load_template(str(self.source))

    def build_empty_network(self) -> Any:
        """Return the network with the shapes of its weights, but no memory for them."""
        import torch
        from transformers import AutoModelForCausalLM

        config = self.load_template().config
        with explain_loading(self.source), torch.device("meta"):
            return AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]

    def load_network(self, device: str) -> Any:
        """Load the weights for `device`. They are left on the CPU, unless they are quantised."""
        import torch
        from transformers import AutoModelForCausalLM, BitsAndBytesConfig

        # Few CPUs have fast half-precision arithmetic, so there it has to be asked for.
        usual = torch.float32 if torch.device(device).type == "cpu" else "auto"
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}.get(str(self.precision), usual)
        options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": False}
        if self.precision == "4bit":
            quantised = BitsAndBytesConfig(  # type: ignore[no-untyped-call]
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
            )
            options |= {"quantization_config": quantised, "device_map": {"": device}}
        with explain_loading(self.source, device):
            load = partial(AutoModelForCausalLM.from_pretrained, str(self.source), **options)
            try:
                network: Any = load(local_files_only=True)  # so the Hub is asked only if need be
            except OSError:
                network = load()
        for layer in network.modules():
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False  # that kernel's weights have no gradient
        return network.requires_grad_(False)


class OpenWeightsModel(Model):
    """A causal language model that is sent tokens, and whose LoRA adapter a learner can train."""

    adapter: Path | None = None
    seed: int | None = None

    def __init__(
        self,
        name: str,
        *,
        device: str | None,
        precision: str | None,
        reasoning_effort: str | None,
        **settings: Any,
    ) -> None:
        super().__init__(name, **settings)
        source = _resolve_source(name)
        if isinstance(source, Path) and not (source / "config.json").is_file():
            self.adapter = check_adapter(source)
            source = _resolve_source(_read_base_model(self.adapter))
        if not (find_spec("torch") and find_spec("transformers")):
            raise missing_extra("This model", "local")
        if precision not in (None, *PRECISIONS):
            raise unknown_name("precision", precision, PRECISIONS)
        if precision == "4bit" and not (find_spec("bitsandbytes") and find_spec("accelerate")):
            raise missing_extra("A 4-bit model", "4bit")
        self.checkpoint = Checkpoint(source, device, precision)
        self.reasoning_effort = reasoning_effort

    @property
    def template(self) -> ChatTemplate:
        with fatal_on_input_error():
            return self.checkpoint.load_template()

    @property
    def calls_tools(self) -> bool:  # type: ignore[override]
        """An adapter's agent makes its calls in text, unless it was trained on the template's."""
        is_fit = self.checkpoint.load_template().calls_tools
        return is_fit and (self.adapter is None or has_learned_template_calls(self.adapter))

    def with_adapter(self, adapter: Path | None, seed: int | None = None) -> Self:
        """Return a copy with another adapter, if one is given. `seed` fixes its samples."""
        other = copy.copy(self)
        other.adapter, other.seed = adapter or self.adapter, seed
        return other

    def file_dependencies(self) -> list[FileDependency]:
        folders = self.checkpoint.source, self.adapter
        return [FileDependency(each) for each in folders if isinstance(each, Path)]

    def count_tokens(self, text: str) -> int:
        return len(self.template.tokenize(text))

    def encode(self, request: Request) -> tuple[str, list[int]]:
        """Return the prompt after the chat template, as text and as tokens."""
        return self.template.encode(request, self.reasoning_effort)

    def worst_case(self, request: Request) -> ReplyUsage:
        return ReplyUsage(len(self.encode(request)[1]), self._token_limit(request), 0.0)

    def cost(self, input_tokens: int, output_tokens: int) -> float:
        return 0.0

    def _complete(self, request: Request, write: Callable[[list[int], int], list[int]]) -> Reply:
        """Answer with the tokens of `write`, which is given the prompt's and the reply's limit."""
        template = self.template
        if request.tools and not template.calls_tools:
            raise ProviderError(
                f"{self.name} does not support tools: its chat template has no known format for "
                "them. Use another model, or describe the tools in the prompt.",
                "request",
            )
        prompt, tokens = self.encode(request)
        if not 0 < len(tokens) < template.window:
            raise ProviderError(
                f"The prompt has {len(tokens):,} tokens, and the context window of {self.name} "
                f"takes from 1 to {template.window - 1:,}.",
                "request",
            )
        written = write(tokens, min(self._token_limit(request), template.window - len(tokens)))
        reply = template.decode(request, prompt, tokens, written)
        if self.reasoning_effort and not template.switches_thinking:
            notice = f"The chat template of {self.name} ignores reasoning_effort."
            return replace(reply, notices=(notice,))
        return reply


@cache
def _load_template(source: str) -> ChatTemplate:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    def load(is_cached: bool) -> ChatTemplate:
        options = {"local_files_only": is_cached, "trust_remote_code": False}
        # The config is fetched last, so that finding it on disk means that the rest is there too.
        config = AutoConfig.from_pretrained(source, **options) if is_cached else None
        tokenizer, generation = AutoTokenizer.from_pretrained(source, **options), None
        with suppress(OSError):  # not every model has this file
            generation = GenerationConfig.from_pretrained(source, local_files_only=is_cached)
        config = config or AutoConfig.from_pretrained(source, **options)
        generation = generation or GenerationConfig.from_model_config(config)
        return ChatTemplate(tokenizer, config, generation)

    with explain_loading(source):
        with suppress(OSError, ValueError):
            if (template := load(is_cached=True)).tokenize("a"):
                return template
        return load(is_cached=False)


@contextmanager
def explain_loading(source: str | Path, device: str = "") -> Iterator[None]:
    """Keep `transformers` quiet, and turn its errors into an `InputError`."""
    try:
        with loading_lock, silence_transformers():
            yield
    except InputError:
        raise
    except Exception as error:  # the loaders share no error class
        place, to_check = (f" on {device}", "name and the device") if device else ("", "name")
        raise InputError(
            f"Could not load the model {str(source)!r}{place}. Check the {to_check}, and set "
            f"HF_TOKEN if the model is private. The cause: {quote_error(error, 400)}"
        ) from error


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


@contextmanager
def fatal_on_input_error() -> Iterator[None]:
    """Make files that cannot be loaded stop the run, rather than fail one task."""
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


def has_learned_template_calls(adapter: Path) -> bool:
    from safetensors import safe_open

    with explain_loading(adapter), safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
        return TEMPLATE_CALLS_MARK.items() <= (file.metadata() or {}).items()


def _read_base_model(adapter: Path) -> str:
    """Return the name of the model that an adapter was trained on."""
    try:
        return str(json.loads(read_text(adapter / ADAPTER_CONFIG))["base_model_name_or_path"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError(
            f"{adapter / ADAPTER_CONFIG} must be JSON that names base_model_name_or_path. "
            "Write the adapter again."
        ) from None
