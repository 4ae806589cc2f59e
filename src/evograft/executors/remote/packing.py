"""Pickles for another machine. What a worker was given at its start is not sent again."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from evograft.core.errors import InputError
from evograft.core.text import one_line
from evograft.core.travel import Luggage

MAX_BYTES = 2_000_000_000


class Parcel(NamedTuple):
    data: bytes
    luggage: tuple[Luggage, ...]


class Packer:
    """`standing` are objects that both ends hold, and refer to by their place in it."""

    def __init__(self, standing: Sequence[Any] = ()) -> None:
        self.standing = standing
        self._places = {id(each): place for place, each in enumerate(standing)}

    @classmethod
    def holding(cls, cargo: Mapping[str, Any]) -> Packer:
        """With all that the cargo is made of, since a call may refer to a part, such as a model."""
        met: dict[int, Any] = {}
        for name, each in cargo.items():
            met |= _pickled(each, {}, f"`{name}`").met
        return cls([*met.values()])

    def pack(self, value: Any, what: str) -> Parcel:
        pickler = _pickled(value, self._places, what)
        owners = (each for each in pickler.met.values() if hasattr(type(each), "travels_with"))
        luggage = dict.fromkeys(piece for each in owners for piece in each.travels_with())
        return Parcel(pickler.stream.getvalue(), tuple(luggage))

    def unpack(self, data: bytes, locate: Callable[[str], Path] = Path) -> Any:
        """`locate` says where a path of the other machine leads on this one."""
        meanings = {_standing.__name__: self.standing.__getitem__, _path.__name__: locate}
        return _Unpickler(data, meanings).load()


def _standing(place: int) -> NoReturn:
    """Only a name in a pickle, as `_path` is. `unpack` gives each its meaning."""
    raise pickle.UnpicklingError(place)


def _path(text: str) -> NoReturn:
    raise pickle.UnpicklingError(text)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, places: Mapping[int, int]) -> None:
        self.stream, self._places = BytesIO(), places
        self.met: dict[int, Any] = {}
        super().__init__(self.stream)

    def reducer_override(self, value: Any) -> Any:
        if (place := self._places.get(id(value))) is not None:
            return _standing, (place,)
        if isinstance(value, Path) and value.is_absolute():
            return _path, (str(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, type | FunctionType):
            if reduced is not NotImplemented:  # it is copied, and not just named
                self.met[id(value)] = value
        elif type(value).__module__ != "builtins":
            self.met[id(value)] = value
        return reduced


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, meanings: Mapping[str, Any]) -> None:
        super().__init__(BytesIO(data))
        self._meanings = meanings

    def find_class(self, module: str, name: str) -> Any:
        return self._meanings[name] if module == __name__ else super().find_class(module, name)


def _pickled(value: Any, places: Mapping[int, int], what: str) -> _Pickler:
    try:
        (pickler := _Pickler(places)).dump(value)
    except Exception as error:  # an object may raise anything
        raise InputError(
            f"{what} cannot be copied to another machine: {one_line(str(error), 200)}. It holds "
            "something such as a client, a lock or an open file. Make that inside the function, "
            "or at the top of a module that you import. Models of evograft are copied as they are."
        ) from None
    if pickler.stream.tell() > MAX_BYTES:
        raise InputError(
            f"{what} holds more than the limit of {MAX_BYTES:,} bytes. Have it read its data from "
            "a file that every node has."
        )
    return pickler
