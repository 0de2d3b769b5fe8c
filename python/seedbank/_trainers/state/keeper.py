"""All that a job needs of this package, in the order in which it must happen."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from seedbank._base.verdict import Check, Outcome, not_checked
from seedbank._local.scope import Seed
from seedbank._trainers.state.generators import HeldGenerators
from seedbank._trainers.state.job_state import JobState, Moved
from seedbank._trainers.state.passes import AroundPasses
from seedbank._trainers.state.walk import DATA, Place
from seedbank.torch._watch.verifier import Verifier


class Keeper:
    """Saves what has moved, puts it back, and tells the verifier. Every rank calls each method."""

    def __init__(
        self, state: JobState, member: int, seed: Seed, is_registered: Callable[[Any], bool]
    ) -> None:
        self.state = state
        self.generators = HeldGenerators(seed, is_registered)
        self._member = member
        self._loaded: tuple[Moved, Any] | None = None
        """It has the checkpoint's values and the job's device, until the first pass."""
        self._pinned: Moved | None = None

    def begin(self, moved: Moved | None, device: Any, verifier: Verifier) -> None:
        """Takes the first walk, and then puts back a checkpoint's values, apart from the data's."""
        self.state.begin()
        verifier.suspect(self.state.suspects())
        if moved:
            self._loaded = moved, device
            self._put_back(lambda it: not _is_of_data(it), verifier.report)
            checks, suspects = verifier.agreed(
                lambda: self.state.check_still(moved, is_resized=verifier.is_resized)
            )
            verifier.suspect(suspects)
            for check in checks:
                verifier.report(check)
        elif verifier.is_resume:
            reason = "the checkpoint does not say"
            verifier.report(not_checked("what else training had moved", reason))
        self.generators.look(self.state.walk(), moved.described["keyed"] if moved else None)

    def put_back_data(self, verifier: Verifier) -> bool:
        """Puts back what a hook had set on the dataset or the collator, and says if there was any."""
        return self._put_back(_is_of_data, verifier.report)

    @contextlib.contextmanager
    def taking_back(self) -> Iterator[None]:
        """Takes back what the block moves, for hooks that a resume runs for a second time."""
        if not self._loaded:
            yield
            return
        with self.state.keeping_scalars(self._loaded[0].described["unsaved"]):
            yield
        self._put_back(lambda _: True, lambda _: None)

    def around_passes(self, breach: Callable[[str], None] | None) -> AroundPasses:
        return AroundPasses(self.state, self.generators, breach)

    def pin(self) -> None:
        """Makes later saves hold the present values, since a resume runs the next hooks again."""
        self._pinned = self.save(is_together=True)

    def unpin(self) -> None:
        self._pinned = None

    def note_update(self) -> None:
        self._loaded = self._pinned = None

    def save(self, *, is_together: bool) -> Moved:
        if self._pinned:
            return self._pinned
        described, tensors = self.state.save(is_together=is_together)
        return Moved(described | {"keyed": self.generators.names}, tensors)

    def _put_back(
        self, is_wanted: Callable[[Place], bool], report: Callable[[Check], None]
    ) -> bool:
        if not self._loaded:
            return False
        moved, device = self._loaded
        checks = self.state.put_back(moved, self._member, device, is_wanted)
        for check in checks:
            report(check)
        return any(it.outcome is Outcome.MATCHED for it in checks)


def _is_of_data(place: Place) -> bool:
    return any(map(place.is_within, DATA))
