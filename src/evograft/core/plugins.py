"""Loads the methods and providers that installed packages offer through entry points."""

from __future__ import annotations

from typing import Any

from evograft.core.errors import InputError
from evograft.core.secrets import quote_error


def find_plugins(group: str) -> dict[str, Any]:
    """Return the entry points of a group by name, without importing what they name."""
    from importlib.metadata import entry_points  # slow to import, and built-in names do without

    return {entry.name: entry for entry in entry_points(group=group)}


def load_plugin(entry: Any, kind: str) -> Any:
    """Import what an entry point names. `kind`, such as "method", is for the error message."""
    try:
        return entry.load()
    except Exception as error:  # an import may raise anything
        cause = quote_error(f"{type(error).__name__}: {error}").rstrip(".")
        problem = f"cannot be loaded: {cause}. Fix the package, or uninstall it."
        raise plugin_error(entry, kind, problem) from error


def plugin_error(entry: Any, kind: str, problem: str) -> InputError:
    """Return an error that names the plugin and its package, and then says `problem`."""
    return InputError(f"The {kind} {entry.name!r}, of the package {entry.dist.name}, {problem}")
