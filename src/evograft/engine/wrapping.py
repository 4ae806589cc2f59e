"""The base of a search that wraps another, and adds steps of its own."""

from __future__ import annotations

import json

from evograft.core.protocols import RecoverableSearch, Search
from evograft.core.steps import Step


class SearchWrapper:
    """Passes a recovery on to the wrapped search, whose state is saved under the key `search`.

    `_operator` names the wrapper's own steps.
    """

    _operator: str
    _search: Search | None

    def is_waiting_for(self, step: Step) -> bool:
        if step.operator != self._operator and isinstance(self._search, RecoverableSearch):
            return self._search.is_waiting_for(step)
        return True

    def prepare_recovery(self, state: str) -> None:
        if isinstance(self._search, RecoverableSearch):
            self._search.prepare_recovery(json.loads(state)["search"])
