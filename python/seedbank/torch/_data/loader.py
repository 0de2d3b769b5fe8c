"""The loader of a plain loop: a reader and a position."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from seedbank._base import checked
from seedbank.errors import CheckpointError
from seedbank.torch._data.layout import why_not_resumable
from seedbank.torch._data.reader import Reader
from seedbank.torch._data.step import Position, Recorder, Scopes, Step
from seedbank.torch._records.schedule import Schedule

_FORMAT_VERSION = 1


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
        for step in self._reader.read(self._position, self._scopes, recorded):
            if recorder := self._recorder():
                contents = {it.slot: it.contents for it in step.passes if not it.is_spare}
                recorder.loaded(step.loader, step.number, contents)
            self._position = self._position.after_step()
            yield dataclasses.replace(step, recorder=recorder)
        self._position = self._position.after_epoch()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last step that was yielded."""
        return self._reader.describe() | {
            "format_version": _FORMAT_VERSION,
            "seed": str(self._reader.seed.value),
            **dataclasses.asdict(self._position),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Goes on from there, on any number of ranks. Another layout or seed is refused."""
        is_mapping = isinstance(state_dict, Mapping)
        if is_mapping and state_dict.get("format_version", 1) != _FORMAT_VERSION:
            raise CheckpointError("the loader's state is of a newer format; upgrade seedbank")
        if not is_mapping or self.state_dict().keys() - state_dict.keys():
            raise CheckpointError(f"expected a loader's state_dict, not {state_dict!r:.80}")
        position = [
            checked.integer(it, state_dict[it]) for it in ("epoch", "step_in_epoch", "step")
        ]
        if problem := why_not_resumable(state_dict, self._reader.describe()):
            self._depart(problem)
        self._saved_seed = int(state_dict["seed"])
        self._position = Position(*position)

    def _check_start(self) -> None:
        if not self._has_started:
            self._reader.check_ranks_agree()
            self._has_started = True
        # Only now, since the run may have been restored after this loader was.
        saved, seed, self._saved_seed = self._saved_seed, self._reader.seed.value, None
        if saved not in (None, seed):
            self._depart(
                f"the loader was saved with the seed {saved} and now has {seed}, so this epoch "
                "will repeat some samples and miss others; resume with the same seed"
            )

    def _depart(self, problem: str) -> None:
        self._reader.exactness.breach_on_resume(problem, speaks=self._reader.layout.member == 0)
