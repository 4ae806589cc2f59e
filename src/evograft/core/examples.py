"""How a worked example is marked in a prompt."""

from __future__ import annotations

OPENING, _MIDDLE, _CLOSING = "<example>\nInput: ", "\nOutput: ", "\n</example>"


def marked(prompt: str, answer: str) -> str:
    return marked_exactly(prompt.strip(), answer.strip())


def marked_exactly(prompt: str, answer: str) -> str:
    return f"{OPENING}{prompt}{_MIDDLE}{answer}{_CLOSING}"


def apart(text: str) -> tuple[str, list[tuple[str, str]]]:
    """A prompt's instructions, and the input and output of each of its worked examples."""
    first, *rest = text.split(OPENING)
    instructions, examples = [first], []
    for piece in rest:
        body, closed, after = piece.partition(_CLOSING)
        prompt, whole, answer = body.rpartition(_MIDDLE)
        if closed and whole:
            examples.append((prompt, answer))
        instructions.append(after if closed and whole else OPENING + piece)
    return "\n".join(filter(None, (part.strip("\n") for part in instructions))), examples
