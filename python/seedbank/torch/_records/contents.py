"""What a slot holds, for its record."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from seedbank import _native
from seedbank.torch._records.checksum import Checksum, checksums_of

_NAMED_SAMPLES = 256


class Contents:
    """Holds a slot's indices and the checksums of its batch and samples, for the slot's record.

    Only the indices and the batch are compared, since a collator may drop part of a sample.
    """

    def __init__(
        self, batch: Any, indices: Sequence[Any] = (), samples: Sequence[Any] = ()
    ) -> None:
        self._indices = [_as_word(it) for it in indices]
        self._samples = samples
        self.checksum = Checksum([self._indices, batch])

    @classmethod
    def collating(
        cls, collate: Callable[[Any], Any], indices: Sequence[Any], samples: Any
    ) -> tuple[Any, Contents]:
        """Collates the samples, and returns the batch and its contents.

        The samples' checksums are taken first, since a collator may change them.
        """
        is_list = isinstance(samples, list | tuple) and len(samples) == len(indices)
        each = samples if is_list else [None] * len(indices)
        checksums = checksums_of(each[:_NAMED_SAMPLES])
        batch = collate(samples)
        return batch, cls(batch, indices, checksums)

    def add_to(self, place: tuple[str, int, int, int], record: _native.StepRecord) -> None:
        """Adds these contents to a step's record, as the data of the slot at `place`."""
        are_numbers = all(it.isdecimal() and len(it) < 20 for it in self._indices)
        samples = ([*map(int, self._indices)], []) if are_numbers else ([], self._indices)
        record.add_data(place, int(self.checksum), samples, [*map(int, self._samples)])

    def of_samples(self) -> int:
        """Returns a checksum of the indices and samples, which the collator has no effect on."""
        return int(Checksum([self._indices, [*map(int, self._samples)]]))


def _as_word(index: Any) -> str:
    try:
        return str(operator.index(index))
    except TypeError:
        is_key = isinstance(index, str | tuple | list)
        return re.sub(r"\s", "", repr(index)) if is_key else "?"
