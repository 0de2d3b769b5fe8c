"""Noticing parameters that change between the slots of a step, as a teacher's may.

Under DDP every slot sees the same ones. Here a rank's later slots would see the change, and taking
it back would need a copy of the model. So the first steps are checked, and such a job is refused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from seedbank._base.tree import share
from seedbank.errors import InvalidArgumentError
from seedbank.torch._hook import Hook
from seedbank.torch._records.checksum import checksums_of
from seedbank.torch._sum.ranks import Ranks

_BEHIND, _DRIFTED = 1, 2
_CHECKED_STEPS = 3
"""An average of equal weights moves only once an update has, and a warm-up may start from 0."""


class SteadyParameters:
    """Compares the parameters between the passes, and between the ranks, in the first steps."""

    def __init__(self, model: Any, ranks: Ranks, compares_passes: bool) -> None:
        self._model = model
        self._ranks = ranks
        self._compares_passes = compares_passes
        self._steps = 0
        self._last_seen: dict[str, str] = {}
        self._moved: set[str] = set()
        """These have changed since the step's first slot, and by no slot's doing."""
        self._is_first_pass = True
        self._traps = contextlib.ExitStack()

    @contextlib.contextmanager
    def during_pass(self, is_first: bool) -> Iterator[None]:
        self._is_first_pass = is_first
        with self._traps:
            if is_first:
                self._steps, self._last_seen, self._moved = self._steps + 1, {}, set()
            else:
                self._set_traps(self._moved)
                self.look(was_for_slot=False)
            yield

    def look(self, *, was_for_slot: bool) -> None:
        """Checks what has run since the last look. A step's first slot may clamp, or set up lazily.

        What is not for a slot may change any parameter that no later slot uses, such as an average.
        """
        if self._steps > _CHECKED_STEPS or not self._compares_passes:
            return
        before, self._last_seen = self._last_seen, self._checksums()
        changed = [name for name, now in self._last_seen.items() if before.get(name, now) != now]
        if was_for_slot and changed and not self._is_first_pass:
            raise _refusal(f"each pass changes the parameter {changed[0]}")
        if not was_for_slot:
            self._moved.update(changed)
            self._set_traps(() if self._is_first_pass else changed)

    def end_pass(self, is_last: bool, slots: int) -> None:
        """Checks a pass before the ranks meet for the sum, so that all can say why they stop."""
        if not (self._is_first_pass and is_last):
            self.look(was_for_slot=True)
        is_due = self._steps <= _CHECKED_STEPS or slots < self._ranks.count
        if is_last and is_due and self._ranks.count > 1:
            self._compare_ranks(has_slot=bool(share(slots, self._ranks.own, self._ranks.count)))

    def _compare_ranks(self, has_slot: bool) -> None:
        """A rank with no slot has missed what a pass does, such as clamping, and catches up."""
        own = self._checksums()
        first = self._ranks.broadcast(own)
        difference = _DRIFTED if has_slot else _BEHIND
        found = self._ranks.largest([difference * (own.get(it) != first[it]) for it in first])
        for name, worst in zip(first, found):
            if worst == _DRIFTED:
                raise _refusal(f"the ranks have come to hold different values of {name}")
            if worst == _BEHIND:
                self._ranks.copy_first(self._model.get_parameter(name))

    def _set_traps(self, names: Iterable[str]) -> None:
        for name in names:
            owner = self._model.get_submodule(name.rpartition(".")[0])
            self._traps.enter_context(owner.register_forward_pre_hook(Hook(_refuse_use, name)))

    def _checksums(self) -> dict[str, str]:
        named = dict(self._model.named_parameters())
        return dict(zip(named, map(str, checksums_of(named.values()))))


def _refuse_use(name: str, *_: Any) -> None:
    raise _refusal(f"a hook changes the parameter {name} between two slots of a step")


def _refusal(cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{cause}, so the weights would depend on the number of ranks; change it once in a step, "
        "after the optimizer's, or make it a buffer. A layer that sets itself up from its first "
        "batch needs one forward pass before training"
    )
