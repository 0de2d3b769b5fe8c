"""Noticing, in whichever process loads them, that samples get draws which they have had before."""

import zlib

from seedbank._base.exactness import Exactness
from seedbank._base.shared import SharedNumbers
from seedbank._base.warning import warn

_MOST_WATCHED = 1 << 14
_TAG_BITS = 40
_EPOCHS_BEGUN, _REPEATS, _HAS_WARNED, _FIRST_PLACE = range(4)

_REMEDY = (
    "use a loader from Streams.loader or one of seedbank's trainers, which need no set_epoch, or "
    "for an evaluation set give repeats=True"
)


class Repeats:
    """Remembers the first samples that are loaded after each `set_epoch`.

    Workers update it without a lock, which at worst loses a count.
    """

    def __init__(self, name: str, length: int, exactness: Exactness) -> None:
        self._exactness = exactness
        self._name = name
        self._length = length
        self._places = min(max(length, 1), _MOST_WATCHED)
        self._shared = SharedNumbers([1, *[0] * (_FIRST_PLACE - 1 + self._places)])

    def has_seen(self, key: int | str) -> bool:
        """Notes a sample, and returns whether it is known to have been loaded since `set_epoch`."""
        cells = self._shared.cells
        tag = key % (1 << _TAG_BITS) if isinstance(key, int) else zlib.crc32(key.encode())
        place, current = _FIRST_PLACE + tag % self._places, cells[_EPOCHS_BEGUN] % (1 << 24)
        kept, entry = cells[place], current << _TAG_BITS | tag
        if kept >> _TAG_BITS != current:
            cells[place] = entry
        return bool(kept == entry)

    def count_repeat(self, epoch: int) -> None:
        """Counts a repeated sample that drew, and refuses or warns once there are many.

        A few repeats may be only a look at the data, or the padding of a last batch.
        """
        self._shared.cells[_REPEATS] += 1
        if self._shared.cells[_REPEATS] >= min(max(self._length // 8, 2), 64):
            self._refuse(
                f"is loading samples again in epoch {epoch}, with the very draws that they had "
                "before, because set_epoch was not called or the sampler repeats indices"
            )

    def note_private_generator(self) -> None:
        """Refuses or warns, because loading one sample twice gave two results."""
        self._refuse(
            "loaded one sample twice and got two results, so it has a generator that seedbank does "
            "not know, whose draws depend on the loader's workers",
            "give that generator, or the function that seeds it, to reseed=",
        )

    def start_epoch(self) -> None:
        cells = self._shared.cells
        cells[_EPOCHS_BEGUN], cells[_REPEATS] = cells[_EPOCHS_BEGUN] + 1, 0

    def _refuse(self, problem: str, remedy: str = _REMEDY) -> None:
        self._exactness.breach(f"dataset {self._name!r} {problem}; {remedy}", is_rank_zero=False)
        # Once, among all of the loader's workers.
        if not self._shared.cells[_HAS_WARNED]:
            self._shared.cells[_HAS_WARNED] = 1
            warn(f"dataset {self._name!r} {problem}; {remedy}")
