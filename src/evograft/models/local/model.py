"""Turns messages into tokens for a local network, and its tokens into a reply."""

from __future__ import annotations

import copy
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from evograft.core.artifact import ADAPTER_CONFIG
from evograft.core.chat import Reply, ReplyUsage, Request
from evograft.core.errors import InputError, ProviderError, missing_extra
from evograft.core.reasoning import OPEN
from evograft.core.travel import Luggage
from evograft.models.base import Model
from evograft.models.local.adapters import adapter_at, base_of, version_of
from evograft.models.local.decoding import Job, Version
from evograft.models.local.loading import Loaded, load
from evograft.models.messages import encodable, prompt_of, text_of, tidied

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


class LocalModel(Model):
    calls_tools = False
    adapter: Path | None = None
    seed: int | None = None

    def __init__(self, name: str, max_tokens: int, temperature: float, device: str | None) -> None:
        super().__init__(name, max_tokens=max_tokens, temperature=temperature)
        self._source = _source_of(name)
        if isinstance(self._source, Path) and not (self._source / "config.json").is_file():
            self.adapter = adapter_at(self._source)
            self._source = _source_of(base_of(self.adapter))
        self.base_name = str(self._source)  # as an adapter names it, even one trained elsewhere
        if not (find_spec("torch") and find_spec("transformers")):
            raise missing_extra("A local model", "local")
        self.device = device

    def load(self) -> Self:
        """Load the weights now, rather than at the first request."""
        version_of(load(str(self._source), self.device).network, self.adapter)
        return self

    def steered(self, adapter: Path | None, seed: int | None = None) -> Self:
        """The same model with another adapter, if one is given. `seed` fixes its samples."""
        other = copy.copy(self)
        other.adapter, other.seed = adapter or self.adapter, seed
        return other

    def travels_with(self) -> list[Luggage]:
        return [Luggage(each) for each in (self._source, self.adapter) if isinstance(each, Path)]

    def count_tokens(self, text: str) -> int:
        return len(self.loaded().tokenizer.encode(encodable(text), add_special_tokens=False))

    def send(self, request: Request) -> Reply:
        loaded = self.loaded()
        prompt, tokens = self.encode(request)
        if not 0 < len(tokens) < loaded.window:
            raise ProviderError(
                f"The prompt has {len(tokens):,} tokens, and the context window of {self.name} "
                f"takes from 1 to {loaded.window - 1:,}.",
                "request",
            )
        longest = min(len(tokens) + self._token_limit(request), loaded.window)
        job = Job(self._version(), [*tokens], longest, self._temperature(request) or 0.0)
        if self.seed is not None:
            import torch

            job.generator = torch.Generator(loaded.network.device).manual_seed(self.seed)
        written = loaded.worker.generate(job)
        ended = written[-1] in loaded.stop_tokens
        text = loaded.tokenizer.decode(written[:-1] if ended else written, skip_special_tokens=True)
        if prompt.rstrip().endswith(OPEN):  # some templates open the reasoning for the model
            text = OPEN + text
        usage = ReplyUsage(len(tokens), len(written), 0.0)
        return tidied(Reply(text, "stop" if ended else "length", usage, tokens=tuple(written)))

    def worst_case(self, request: Request) -> ReplyUsage:
        _, tokens = self.encode(request)
        return ReplyUsage(len(tokens), self._token_limit(request), 0.0)

    def cost(self, input_tokens: int, output_tokens: int) -> float:
        return 0.0

    def loaded(self) -> Loaded:
        try:
            return load(str(self._source), self.device)
        except InputError as error:  # in mid-run, this must stop the run and not fail one task
            raise ProviderError(str(error), "fatal") from error

    def _version(self) -> Version:
        try:
            return version_of(self.loaded().network, self.adapter)
        except InputError as error:
            raise ProviderError(str(error), "fatal") from error

    def encode(self, request: Request) -> tuple[str, list[int]]:
        """The prompt as the network is given it, in text and in tokens."""
        from jinja2 import TemplateError

        if request.tools:
            raise ProviderError(
                "A local model cannot call tools. Serve it behind an OpenAI-compatible server, "
                "and use openai_compatible.",
                "request",
            )
        tokenizer, prompt = self.loaded().tokenizer, prompt_of(request)
        if tokenizer.chat_template:
            chat = [{**each, "content": text_of(each.get("content"))} for each in request.messages]
            try:
                prompt = tokenizer.apply_chat_template(
                    chat, add_generation_prompt=True, tokenize=False
                )
            except TemplateError as error:
                raise ProviderError(f"{self.name} refused the chat: {error}", "request") from error
        plain = not tokenizer.chat_template
        return prompt, tokenizer.encode(encodable(prompt), add_special_tokens=plain, verbose=False)


def local_model(
    name: str | os.PathLike[str],
    *,
    max_tokens: int = 256,
    temperature: float = 0.0,
    device: str | None = None,
) -> LocalModel:
    """A causal language model from the Hugging Face Hub or a folder, run in this process.

    The folder may be that of a LoRA adapter, which is put on the model that it was trained on.
    Concurrent requests are batched, and what a prompt shares with the start of a recent one is
    not computed again. `device` defaults to CUDA if there is one, and otherwise to the CPU.
    """
    return LocalModel(os.fspath(name), max_tokens, temperature, device)


def _source_of(name: str) -> str | Path:
    folder = Path(name).expanduser()
    if any(os.path.isfile(folder / each) for each in ("config.json", ADAPTER_CONFIG)):
        return folder.resolve()
    if folder.is_dir() or not _HUB_ID.fullmatch(name):
        raise InputError(
            f"There is no model at {name!r}. Give a folder that holds config.json and the "
            "weights, or a Hugging Face name such as HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    return name
