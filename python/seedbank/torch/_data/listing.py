"""One epoch of a sampler's steps, and finding the same place in it after a resume."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from seedbank._base.fingerprint import fingerprint_of_object
from seedbank.torch._data.bookmarks import load_states, states_of
from seedbank.torch._data.layout import Layout
from seedbank.torch._data.sampling import Items, Sampler
from seedbank.torch._data.sources import Epoch


@dataclasses.dataclass
class Listed:
    """Holds the indices of one step's slots, and links to the next step once that is listed."""

    step: int
    batches: list[tuple[int, Sequence[Any]]]
    """Gives each slot's indices, after the position of its first sample in the epoch."""
    following: Listed | None = None


class Listing:
    """Groups a sampler's items into the steps of one epoch, and makes bookmarks among them."""

    def __init__(
        self, sampler: Sampler, epoch: Epoch, layout: Layout, on_other_state: Callable[[], None]
    ) -> None:
        self._sampler = sampler
        self._epoch = epoch
        self._layout = layout
        self._on_other_state = on_other_state
        self._items = Items(sampler, epoch)
        self._last = Listed(-1, [])
        self._at_top = states_of(sampler.layers)
        self._at_end: list[Any] | None = None
        self._trial: dict[str, Any] | None = None
        """Holds a step and the states around it, to test if a state has the sampler's place."""

    def close(self) -> None:
        """Keeps the sampler's present states for this listing's bookmarks.

        Call it before the sampler goes on to another listing, which these bookmarks must not see.
        """
        self._at_end = states_of(self._sampler.layers)

    def steps(self, start: int, bookmark: dict[str, Any] | None) -> Iterator[Listed]:
        """Yields the steps from `start` on, after using the bookmark to put the sampler back."""
        listed = []
        if bookmark and bookmark["epoch"] < self._epoch.number:
            self._finish_earlier(bookmark)
        elif bookmark and bookmark["epoch"] == self._epoch.number and bookmark["step"] <= start:
            listed = self._seek(bookmark)
        return (it for it in itertools.chain(listed, iter(self._list, None)) if it.step >= start)

    def bookmark(self, trained: Listed) -> dict[str, Any]:
        """Returns the bookmark for a resume after the step `trained`.

        It includes the steps that were listed ahead, as a hook may have steered the sampler since.
        """
        listed, later = [trained.batches], trained.following
        while later:
            listed, later = [*listed, later.batches], later.following
        now, is_stateful = (
            self._at_end or states_of(self._sampler.layers),
            self._sampler.is_stateful,
        )
        return {
            "epoch": self._epoch.number,
            "step": trained.step,
            "listed": listed,
            "place": self._items.place(),
            "is_over": self._items.is_over,
            "is_lazy": self._sampler.is_lazy,
            "states": {"top": self._at_top, "trial": self._trial, "now": now}
            if is_stateful
            else None,
            "digest": fingerprint_of_object(now) if is_stateful else None,
        }

    def _list(self) -> Listed | None:
        source, step = self._sampler.source, self._last.step + 1
        # Seldom, since a state may be large.
        is_trial = self._sampler.is_stateful and step.bit_count() == 1
        before = is_trial and {
            "place": self._items.place(),
            "before": states_of(self._sampler.layers),
        }
        count = min(left := self._left(step), self._layout.slots) * (source.batch_size or 1)
        items = self._items.take(count)
        if before and items:
            self._trial = before | {"items": items, "after": states_of(self._sampler.layers)}
        if 0 < left <= self._layout.slots:
            # Many a sampler gets ready for the next epoch once it is asked for more than it has.
            self._items.take(1)
        if not (batches := list(source.in_batches(iter(items))) if source.batch_size else items):
            return None
        first = sum(it + len(indices) for it, indices in self._last.batches[-1:])
        positions = itertools.accumulate(map(len, batches), initial=first)
        self._last.following = Listed(step, list(zip(positions, batches)))
        self._last = self._last.following
        return self._last

    def _left(self, step: int) -> int:
        """Returns the slots left from that step on, or without a limit, more than a step has."""
        layout = self._layout
        return layout.slots + 1 if layout.limit is None else layout.limit - step * layout.slots

    def _finish_earlier(self, bookmark: dict[str, Any]) -> None:
        """Lists the rest of the bookmark's epoch, which is an earlier one than this.

        Otherwise a state that was loaded may wait for the next `__iter__`, and skip samples there.
        """
        is_steered = bookmark["states"] and _differ(bookmark["states"]["now"], self._at_top)
        if bookmark["digest"] and not is_steered:
            epoch = self._epoch._replace(number=bookmark["epoch"])
            earlier = Listing(self._sampler, epoch, self._layout, self._on_other_state)
            collections.deque(earlier.steps(bookmark["step"], bookmark), maxlen=0)
            self._at_top = states_of(self._sampler.layers)

    def _seek(self, bookmark: dict[str, Any]) -> list[Listed]:
        """Leaves the sampler as it was after the last step that the bookmark lists."""
        listed = [Listed(*it) for it in enumerate(bookmark["listed"], bookmark["step"])]
        for earlier, later in itertools.pairwise(listed):
            earlier.following = later
        states, layers, place = bookmark["states"] or {}, self._sampler.layers, bookmark["place"]
        self._last, self._trial = listed[-1], states.get("trial")
        self._at_top = states.get("top", self._at_top)
        if not self._passes_trial():
            self._items = Items(self._sampler, self._epoch)
            load_states(layers, self._at_top)
        elif not bookmark["is_over"] and self._left(self._last.step + 1) > 0:
            load_states(layers, states["now"])
            self._items.go_to(place)
            # Its `__iter__` may count a whole epoch from wherever it starts.
            limit = self._layout.limit or self._sampler.count_slots()
            self._layout = dataclasses.replace(self._layout, limit=limit)
            return listed
        self._items.skip(place["count"] - self._items.place()["count"])
        self._items.take(int(bookmark["is_over"]))
        if bookmark["digest"] and bookmark["digest"] != fingerprint_of_object(states_of(layers)):
            load_states(layers, states["now"]) if states else self._on_other_state()
        return listed

    def _passes_trial(self) -> bool:
        """Returns whether loading the trial's state makes the sampler repeat the trial's items."""
        trial = self._trial
        if not (trial and self._sampler.is_lazy and _differ(trial["before"], trial["after"])):
            return False
        self._items.tell()
        load_states(self._sampler.layers, trial["before"])
        self._items.go_to(trial["place"])
        return not _differ(self._items.take(len(trial["items"])), trial["items"])


def _differ(a: Any, b: Any) -> bool:
    return fingerprint_of_object(a) != fingerprint_of_object(b)
