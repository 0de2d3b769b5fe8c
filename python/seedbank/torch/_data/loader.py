"""The loader of a plain loop: a reader and a position."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from seedbank._base import checked
from seedbank._base.exactness import asked_branch
from seedbank._base.verdict import Check, differed, judge
from seedbank.errors import CheckpointError
from seedbank.torch._data.layout import why_not_resumable
from seedbank.torch._data.reader import Reader
from seedbank.torch._data.step import Position, Recorder, Scopes, Step
from seedbank.torch._records.schedule import Schedule


class Loader:
    """What `Streams.loader` returns.

    Iterating over it yields a `Step` for what is left of the current epoch, and then moves it on to
    the next epoch. Its state is its position, which is the same on every rank.
    """

    def __init__(
        self, reader: Reader, scopes: Scopes, recorder: Callable[[], Recorder | None]
    ) -> None:
        self._reader = reader
        self._scopes = scopes
        self._recorder = recorder
        self._position = Position()
        self._saved_seed: int | None = None
        self._has_started = False
        self._bookmark: Callable[[], str | None] = lambda: None
        self._loaded_bookmark: str | None = None

    @property
    def dataset(self) -> Any:
        return self._reader.source.dataset

    @property
    def epoch(self) -> int:
        """The epoch that the next step belongs to, or that has yet to be finished."""
        return self._position.epoch

    @property
    def step(self) -> int:
        """How many steps it has yielded, which is the number of the next."""
        return self._position.step

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        if (count := self._reader.count_slots()) is None:
            raise TypeError("the dataset or the sampler has no length")
        return len(range(0, count, self._reader.layout.slots))

    def __iter__(self) -> Iterator[Step]:
        self._check_start()
        recorder = self._recorder()
        recorded = recorder.schedule if recorder else Schedule()
        # A loop that was left within an epoch goes on there as a resume would.
        is_within = self._position.step_in_epoch > 0
        bookmark = self._loaded_bookmark or (self._bookmark() if is_within else None)
        self._loaded_bookmark = None
        for step in self._reader.read(
            self._position, self._scopes, recorded, bookmark, self._report
        ):
            if recorder := self._recorder():
                contents = {it.slot: it.contents for it in step.passes if not it.is_spare}
                recorder.loaded(step.loader, step.number, contents)
            self._position, self._bookmark = self._position.after_step(), step.bookmark
            yield dataclasses.replace(step, recorder=recorder)
        self._position = self._position.after_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last step that was yielded."""
        state = self._reader.describe() | dataclasses.asdict(self._position)
        state |= {"format_version": 1, "seed": str(self._reader.seed.value)}
        # `torch.distributed.checkpoint` loads the keys that it finds here, so they never vary.
        if self._reader.has_bookmarks:
            state |= {"format_version": 3, "bookmark": self._loaded_bookmark or self._bookmark()}
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Goes on from there, on any number of ranks. Another layout or seed is refused."""
        is_mapping = isinstance(state_dict, Mapping)
        bookmark = _bookmark_in(state_dict) if is_mapping else None
        if not is_mapping or self.state_dict().keys() - {"bookmark", *state_dict}:
            raise CheckpointError(f"expected a loader's state_dict, not {state_dict!r:.80}")
        position = [
            checked.integer(it, state_dict[it]) for it in ("epoch", "step_in_epoch", "step")
        ]
        if problem := why_not_resumable(state_dict, self._reader.describe()):
            self._report(differed(problem))
            bookmark = None
        self._reader.restore(bookmark)
        self._loaded_bookmark, self._bookmark = bookmark, lambda: bookmark
        self._saved_seed = int(state_dict["seed"])
        self._position = Position(*position)

    def _check_start(self) -> None:
        if not self._has_started:
            self._reader.check_ranks_agree()
            self._has_started = True
        # Only now, since the run may have been restored after this loader was.
        saved, seed, self._saved_seed = self._saved_seed, self._reader.seed.value, None
        if saved not in (None, seed):
            problem = (
                f"the loader was saved with the seed {saved} and now has {seed}, so this epoch "
                "will repeat some samples and miss others; resume with the same seed"
            )
            self._report(differed(problem))

    def _report(self, check: Check) -> None:
        """A loader has no history, so under any name of a branch it accepts the difference."""
        if not asked_branch():
            judge([check], self._reader.exactness, is_rank_zero=self._reader.layout.member == 0)


def _bookmark_in(state: Mapping[str, Any]) -> str | None:
    """Version 1 has none, and version 2 has it beside its number."""
    match state.get("format_version", 1):
        case 1:
            return None
        case (2, str() as bookmark):
            return bookmark
        case 3:
            return state.get("bookmark")
    raise CheckpointError("the loader's state is of a newer format; upgrade seedbank")
