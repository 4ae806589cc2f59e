"""What the flags that name a model mean."""

from __future__ import annotations

from evograft.core.errors import InputError
from evograft.models import Price

DEFAULT_MODEL = "local:HuggingFaceTB/SmolLM2-360M-Instruct"


def price_of(text: str | None) -> Price | None:
    if text is None:
        return None
    try:
        per_input, per_output = map(float, text.split(","))
    except ValueError:
        raise InputError(
            f"--price takes dollars per million input and output tokens, like 0.5,2, not {text!r}."
        ) from None
    return Price(per_input, per_output)
