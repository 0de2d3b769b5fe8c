"""Noticing passes that change the parameters themselves, as one that updates a teacher does.

Under DDP that happens once in a step. Here it would happen once for each of a rank's slots, and
taking it back would need a copy of the model.
"""

from __future__ import annotations

from typing import Any

from seedbank.errors import InvalidArgumentError
from seedbank.torch._records.checksum import Checksum

_CHECKED_STEPS = 3
"""An average of equal weights moves only once an update has, and a warm-up may start from 0."""


class SteadyParameters:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._checked: set[int] = set()
        self._noted: dict[str, str] = {}

    def note(self, step: int, is_hidden: bool) -> None:
        """Before each pass. By a hidden one, any clamping and lazy setup are over."""
        self._noted = {}
        if is_hidden and step not in self._checked and len(self._checked) < _CHECKED_STEPS:
            self._checked.add(step)
            self._noted = self._checksums()

    def check(self) -> None:
        """After each pass."""
        before, self._noted = self._noted, {}
        for name, now in self._checksums().items() if before else ():
            if before.get(name, now) != now:
                raise InvalidArgumentError(
                    f"each pass changes the parameter {name}, so it would depend on how many slots "
                    "a rank has; change it once after the optimizer's step, as in "
                    "on_train_batch_end or on_step_end, or make it a buffer"
                )

    def _checksums(self) -> dict[str, str]:
        return {name: str(Checksum(it)) for name, it in self._model.named_parameters()}
