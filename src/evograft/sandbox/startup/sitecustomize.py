"""Moves Python's semaphores and shared memory out of /dev/shm, into a folder of the job's own.

Landlock cannot open /dev/shm for new files without opening every other program's, and
`multiprocessing` needs it. Python imports this module at start-up, from PYTHONPATH.
"""

from __future__ import annotations

import _multiprocessing
import _posixshmem
import os
import sys
from importlib.machinery import PathFinder
from typing import Any

_FOLDER = os.environ.get("EVOGRAFT_SHARED_MEMORY", "/dev/shm")
_SEMAPHORE_BYTES = 256
_Native: Any = _multiprocessing.SemLock


def _path(name: str) -> str:
    return f"{_FOLDER}/{name.lstrip('/')}"


def _open(name: str, flags: int, mode: int = 0o600) -> int:
    return os.open(_path(name), flags, mode)


def _unlink(name: str) -> None:
    os.unlink(_path(name))  # noqa: PTH108 (pathlib is slow to import)


def _statvfs(path: Any, native: Any = os.statvfs) -> Any:
    """`multiprocessing.heap` and joblib use the temporary folder if /dev/shm has no room."""
    return os.statvfs_result([0] * 10) if path == "/dev/shm" else native(path)


class SemLock(_Native):  # type: ignore[misc]
    """The native lock, on a process-shared semaphore in a mapped file."""

    name: str | None = None

    def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
        lock = cls._mapped(kind, maxvalue, name, value)
        if unlink:
            _unlink(name)
            lock.name = None
        return lock

    @classmethod
    def _rebuild(cls, handle: int, kind: int, maxvalue: int, name: str | None) -> Any:
        if name is None:
            return super()._rebuild(handle, kind, maxvalue, None)
        return cls._mapped(kind, maxvalue, name, None)

    @classmethod
    def _mapped(cls, kind: int, maxvalue: int, name: str, first_value: int | None) -> Any:
        import ctypes
        import mmap

        libc, size = ctypes.CDLL(None), ctypes.c_size_t(_SEMAPHORE_BYTES)
        libc.mmap.restype = ctypes.c_ssize_t
        file = _open(name, os.O_RDWR | (0 if first_value is None else os.O_CREAT | os.O_EXCL))
        try:
            os.ftruncate(file, _SEMAPHORE_BYTES)
            usable = mmap.PROT_READ | mmap.PROT_WRITE
            address = libc.mmap(None, size, usable, mmap.MAP_SHARED, file, ctypes.c_long(0))
        finally:
            os.close(file)
        if address == -1:
            raise OSError("There is no room for another semaphore.")
        if first_value is not None:
            libc.sem_init(ctypes.c_void_p(address), 1, first_value)
        lock = super()._rebuild(address, kind, maxvalue, None)
        lock.name = name
        # Freeing the lock would call sem_close, which is undefined for a semaphore of this kind.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(lock))
        return lock


def _run_the_shadowed_module() -> None:
    others = [entry for entry in sys.path if entry != __file__.rpartition("/")[0]]
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


vars(_multiprocessing).update(SemLock=SemLock, sem_unlink=_unlink)
vars(os).update(statvfs=_statvfs)
vars(_posixshmem).update(shm_open=_open, shm_unlink=_unlink)
_run_the_shadowed_module()
