"""What Lightning gets in place of the user's loader."""

import contextlib
from collections.abc import Iterator
from typing import Any

from seedbank._trainers.plan import Plan


class StandIn:
    """Has the length of our epoch, and otherwise looks like the user's loader to callbacks."""

    def __init__(self, plan: Plan, loader: Any) -> None:
        self._loader = loader
        self._length = None
        with contextlib.suppress(TypeError):
            self._length = plan.count(plan.batches_in)
        self.is_open = False
        """Until this is set it yields nothing, or Lightning's prefetch would start idle workers."""

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the training data has no length")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader if self.is_open else ())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    # With these, Lightning does not warn that a resume within an epoch is unreliable.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
