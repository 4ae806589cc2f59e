"""The profile of an environment: who uses it, what is in it, and which tasks are wanted."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from evograft.core.errors import InputError
from evograft.core.text import one_line
from evograft.dataloader import read_text

MAX_CHARS = 100_000
_DIFFICULTIES = {
    1: "Each concerns one thing, or one of its attributes.",
    2: "Each concerns several things, whose operations do not depend on each other.",
    3: "In each, later operations should depend on what earlier ones found.",
}


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Operation(_Part):
    name: str
    description: str = ""


class Entity(Operation):
    attrs: dict[str, str] = {}
    opts: list[Operation] = []


class Preference(_Part):
    num_entities: int = Field(default=2, ge=1, le=100)
    num_opts: int = Field(default=3, ge=1, le=100)
    relation_difficulty: Literal[1, 2, 3] = 3

    def __str__(self) -> str:
        size = f"Aim for about {self.num_entities} things and {self.num_opts} operations in each."
        return f"{size} {_DIFFICULTIES[self.relation_difficulty]}"


class Profile(_Part):
    name: str = "someone who works with these tools"
    background: str = ""
    entities: list[Entity] = []
    task_preference: Preference = Preference()

    def __str__(self) -> str:
        lines = [f"The user is {self.name}. {self.background}".strip()]
        for entity in self.entities:
            lines.append(f"{entity.name}: {entity.description}")
            lines += [f"- has {name}: {about}" for name, about in entity.attrs.items()]
            lines += [f"- allows {each.name}: {each.description}" for each in entity.opts]
        return "\n".join(lines)


def read_profile(path: str) -> Profile:
    if not path:
        return Profile()
    if len(text := read_text(path)) > MAX_CHARS:
        raise InputError(f"{path} is past the limit of {MAX_CHARS:,} characters for a profile.")
    try:
        return Profile.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        cause = one_line(f"{where}: {fault['msg']}" if where else fault["msg"], 300)
        raise InputError(f"{path} is not a profile. {cause}. Mend it.") from None
