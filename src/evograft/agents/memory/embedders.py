"""What turns texts into vectors: a model of sentence-transformers, or the user's function."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

from evograft.core.errors import InputError, missing_extra
from evograft.core.secrets import redact
from evograft.core.text import one_line, trimmed

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
Embed = Callable[[list[str]], Iterable[Iterable[float]]]
Choice = str | os.PathLike[str] | Embed | None
_one_at_a_time = threading.Lock()  # memories share a model, whose tokenizer is not thread-safe


@dataclass(frozen=True)
class Embedder:
    name: str
    embed: Embed
    get_ready: Callable[[], object] = lambda: None


def choose_embedder(choice: Choice) -> Embedder | None:
    if callable(choice):
        return Embedder(getattr(choice, "__name__", type(choice).__name__), choice)
    if choice is None or choice == "none":
        return None
    if not isinstance(choice, str | os.PathLike) or not choice:
        raise InputError(
            f'embedder must be "auto", None, a model\'s name or folder, or a function, '
            f"not {choice!r}."
        )
    if not find_spec("sentence_transformers"):
        if choice == "auto":
            return None
        raise missing_extra(f"The embedding model {choice}", "memory")
    name = DEFAULT_MODEL if choice == "auto" else os.path.expanduser(choice)  # noqa: PTH111
    return Embedder(name, partial(_embed, name), partial(_embed, name, ["ready"]))


def _embed(name: str, texts: list[str]) -> Any:
    with _one_at_a_time:
        model = _load(name)
        fitted = [_fitted(model, text) for text in texts]
        return model.encode(fitted, show_progress_bar=False).tolist()


def _fitted(model: Any, text: str) -> str:
    """Both ends of a text past the model's window, lest a traceback lose its last line."""
    window = model.max_seq_length
    if not window or len(text) <= window:
        return text
    tokens = model.tokenizer.tokenize(trimmed(text, 20 * window), verbose=False)
    half = window // 2 - 2  # the model adds tokens of its own
    if len(tokens) <= 2 * half:
        return text
    return str(model.tokenizer.convert_tokens_to_string(tokens[:half] + tokens[-half:]))


@cache
def _load(name: str) -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        from sentence_transformers import SentenceTransformer

        from evograft.models.local.loading import quietly

        load = partial(SentenceTransformer, name, device="cpu", trust_remote_code=False)
        with quietly():
            with suppress(Exception):  # what is already on disk needs no look-up on the Hub
                return load(local_files_only=True)
            return load()
    except Exception as error:  # the loaders share no error class
        raise InputError(
            f"Could not load the embedding model {name!r}. Check its name and the network, or "
            "search by keywords alone with `--embedder none` (in Python, `embedder=None`). "
            f"The cause: {one_line(redact(str(error)), 400)}"
        ) from error
