"""Noticing, in whichever process loads them, that samples get draws which they have had before."""

import sys
import zlib

from seedbank._base.exactness import Exactness
from seedbank._base.shared import SharedNumbers
from seedbank._base.warning import warn

_MOST_WATCHED = 1 << 14
_TAG_BITS = 40
_MOST_EARLY_LOOKS = 64
_PASS, _REPEATS, _EARLY_LOOKS, _DREW_EARLY, _HAS_WARNED, _FIRST_PLACE = range(6)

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
        cells = self._shared.cells
        tag = key % (1 << _TAG_BITS) if isinstance(key, int) else zlib.crc32(key.encode())
        place, current = _FIRST_PLACE + tag % self._places, cells[_PASS] % (1 << 24)
        kept, entry = cells[place], current << _TAG_BITS | tag
        if kept >> _TAG_BITS != current:
            cells[place] = entry
        return bool(kept == entry)

    def count_repeat(self, epoch: int) -> None:
        """Of a sample that drew. A few are a look at the data, or the padding of a last batch."""
        self._shared.cells[_REPEATS] += 1
        if self._shared.cells[_REPEATS] >= min(max(self._length // 8, 2), 64):
            self._refuse(
                f"is loading samples again in epoch {epoch}, with the very draws that they had "
                "before, because set_epoch was not called or the sampler repeats indices"
            )

    def wants_early_load(self) -> bool:
        """Whether to look if a sample that a loader takes has drawn, as no epoch has been set."""
        cells = self._shared.cells
        return bool(cells[_PASS] == 1 and cells[_EARLY_LOOKS] < _MOST_EARLY_LOOKS)

    def note_early_load(self, has_drawn: bool) -> None:
        self._shared.cells[_EARLY_LOOKS] += 1
        self._shared.cells[_DREW_EARLY] |= has_drawn

    def note_private_generator(self) -> None:
        self._refuse(
            "loaded one sample twice and got two results, so it has a generator that seedbank does "
            "not know, whose draws depend on the loader's workers",
            "give that generator, or the function that seeds it, to reseed=",
        )

    def start_epoch(self, epoch: int, members: int) -> None:
        cells = self._shared.cells
        if cells[_PASS] == 1 and cells[_DREW_EARLY] and epoch > 0:
            # A job may well leave the first epoch unset, and call this after each.
            loaded = sum(map(bool, cells[_FIRST_PLACE:]))
            if epoch > 1 or loaded < 0.6 * min(self._length / members, self._places):
                self._warn(
                    f"gave a loader samples with the draws of epoch 0 before it was told of epoch "
                    f"{epoch}, as happens when a trainer resumes or prefetches"
                )
        cells[_PASS], cells[_REPEATS] = cells[_PASS] + 1, 0

    def _refuse(self, problem: str, remedy: str = _REMEDY) -> None:
        """For what is proven."""
        self._exactness.breach(f"dataset {self._name!r} {problem}; {remedy}", speaks=False)
        self._warn(problem, remedy)

    def _warn(self, problem: str, remedy: str = _REMEDY) -> None:
        if not self._shared.cells[_HAS_WARNED]:
            self._shared.cells[_HAS_WARNED] = 1
            warn(f"dataset {self._name!r} {problem}; {remedy}")


class StaleStream:
    """Notices a persistent loader worker that opens last epoch's scopes again in its stream."""

    _first: object = None
    _has_moved_on = False
    _has_warned = False

    def note(self, path: tuple[str | int, ...]) -> None:
        data = sys.modules.get("torch.utils.data")
        worker = data and data.get_worker_info()
        if not (data and worker and hasattr(worker.dataset, "set_epoch")):
            return
        if self._has_warned or not isinstance(worker.dataset, data.IterableDataset):
            return
        self._first = self._first or path
        if path != self._first:
            self._has_moved_on = True
        elif self._has_moved_on and any(isinstance(it, int) for it in path) and worker.id == 0:
            self._has_warned = True
            warn(
                f"a loader worker has come back to the scope {path}, so this epoch repeats the "
                "draws of the last: set_epoch does not reach persistent workers; use a loader from "
                "Streams.loader, or persistent_workers=False"
            )
