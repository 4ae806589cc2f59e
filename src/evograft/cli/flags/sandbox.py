"""The flags that set up the sandbox, as a run's folder keeps them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evograft.sandbox.settings import Sandbox


@dataclass(frozen=True, kw_only=True)
class SandboxFlags:
    sandbox: str | None = None
    timeout: float | None = None
    memory: float | None = None
    allow_read: Sequence[str] = ()
    allow_write: Sequence[str] = ()
    allow_network: bool = False
    pass_env: Sequence[str] = ()

    def applied_to(self, defaults: Sandbox) -> Sandbox:
        given: dict[str, Any] = {
            "level": self.sandbox,
            "timeout": self.timeout,
            "memory_mb": self.memory,
            "read": self.allow_read,
            "write": self.allow_write,
            "network": self.allow_network,
            "env": self.pass_env,
        }
        return replace(defaults, **{k: value for k, value in given.items() if value is not None})

    def opened_paths(self) -> dict[str, Any]:
        """Absolute, so that the run can be resumed from any folder."""
        return {
            name: [str(Path(path).expanduser().absolute()) for path in getattr(self, name)]
            for name in ("allow_read", "allow_write")
        }
