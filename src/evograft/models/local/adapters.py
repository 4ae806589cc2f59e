"""LoRA adapters on a loaded network. Each is put on a twin that shares the network's weights."""

from __future__ import annotations

import copy
import json
import os
import threading
from functools import lru_cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from evograft.core.artifact import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from evograft.core.errors import InputError, missing_extra
from evograft.core.text import one_line
from evograft.dataloader import read_text
from evograft.models.local.decoding import Version

HELD = 16  # adapters that stay loaded
_roots = count(-2, -1)
_loading = threading.Lock()


def adapter_at(given: str | os.PathLike[str]) -> Path:
    folder = Path(given).expanduser().resolve()
    if not all(os.path.isfile(folder / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)):
        raise InputError(
            f"There is no adapter in {folder}, which needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}. "
            "A run writes one with `evograft apply RUN --to FOLDER`."
        )
    if not find_spec("peft"):
        raise missing_extra("An adapter", "train")
    return folder


def base_of(adapter: Path) -> str:
    """The model that it was trained on."""
    try:
        return str(json.loads(read_text(adapter / ADAPTER_CONFIG))["base_model_name_or_path"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError(
            f"{adapter / ADAPTER_CONFIG} must be JSON that names base_model_name_or_path. "
            "Write the adapter again."
        ) from None


def twin(network: Any) -> Any:
    shared = (*network.parameters(), *network.buffers())
    return copy.deepcopy(network, {id(each): each for each in shared})


def adapted(network: Any, adapter: Path, trainable: bool = False) -> Any:
    """A `PeftModel` of its own."""
    from peft import PeftModel

    try:
        adapter_at(adapter)  # or peft would look for it on the Hub
        return PeftModel.from_pretrained(twin(network), str(adapter), is_trainable=trainable)
    except Exception as error:  # the loaders share no error class
        raise InputError(
            f"Could not put the adapter in {adapter} on {network.name_or_path}. It needs the model "
            f"that it was trained on. The cause: {one_line(str(error), 400)}"
        ) from error


def version_of(network: Any, adapter: Path | None) -> Version:
    if adapter is None:
        return Version(network)
    with _loading:
        return _version(network, adapter, (adapter_at(adapter) / ADAPTER_WEIGHTS).stat().st_mtime)


@lru_cache(maxsize=HELD)
def _version(network: Any, adapter: Path, _: float) -> Version:
    return Version(adapted(network, adapter).get_base_model(), next(_roots))
