"""What a slot holds, for its record."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from seedbank.torch._records.checksum import Checksum

_NAMED_SAMPLES = 256
_DETAIL_BYTES = 4096


class Contents:
    """Only the indices and the batch are compared, since a collator may drop part of a sample."""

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
        """The samples are read first, since a collator may change them."""
        is_list = isinstance(samples, list | tuple) and len(samples) == len(indices)
        each = samples if is_list else [None] * len(indices)
        checksums = [Checksum(it) for it in each[:_NAMED_SAMPLES]]
        batch = collate(samples)
        return batch, cls(batch, indices, checksums)

    def __str__(self) -> str:
        """The record's detail, from which a diff names the sample."""
        text = " ".join(f"{index}={it!s:.6}" for index, it in zip(self._indices, self._samples))
        return text.encode()[:_DETAIL_BYTES].decode(errors="ignore")


def _as_word(index: Any) -> str:
    try:
        return str(operator.index(index))
    except TypeError:
        is_key = isinstance(index, str | tuple | list)
        return re.sub(r"\s", "", repr(index)) if is_key else "?"
