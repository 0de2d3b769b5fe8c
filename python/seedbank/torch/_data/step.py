"""A position, a step and a pass, for plain loops and for the trainers alike."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from seedbank._base.exactness import Exactness
from seedbank._local.scope import Scope
from seedbank.torch._records.contents import Contents
from seedbank.torch._records.schedule import Schedule


class Scopes(Protocol):
    """Makes the scope for a path."""

    def __call__(self, *path: str | int, audit: bool = True) -> Scope: ...


class Recorder(Protocol):
    """What a plain loop's loader and sum tell `Run.watch`."""

    schedule: Schedule

    def loaded(self, loader: str, step: int, contents: Mapping[int, Contents | None]) -> None: ...
    def begin_pass(self, step: Step, current: Pass, batch: Any) -> bool: ...
    def note_rank_dependence(self, reason: str) -> None: ...
    def at(self, step: int, slot: int | None = None) -> None: ...
    def gradients(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class Position:
    """The point in training just before a step. It is the same on every rank."""

    epoch: int = 0
    step_in_epoch: int = 0
    step: int = 0

    @property
    def epoch_began_at(self) -> int:
        return self.step - self.step_in_epoch

    def after_step(self) -> Position:
        return Position(self.epoch, self.step_in_epoch + 1, self.step + 1)

    def after_epoch(self) -> Position:
        return Position(self.epoch + 1, 0, self.step)


@dataclasses.dataclass(frozen=True)
class Pass:
    """One forward and backward pass of one rank."""

    slot: int
    batch: Any = None
    contents: Contents | None = None
    is_spare: bool = False
    """It only keeps this rank beside the others, and whatever it computes is dropped."""
    is_first: bool = False
    is_last: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """This rank's part of one global batch. The fields after `batches` are for seedbank's own use."""

    number: int
    """It counts from 0, and on through the epochs."""
    epoch: int
    slots: int
    """How many the step has over all ranks. The last step of an epoch may have fewer."""
    batches: dict[int, Any]
    """This rank's batches by slot, of which there may be none."""
    passes: Sequence[Pass] = dataclasses.field(repr=False)
    loader: str = dataclasses.field(repr=False)
    scopes: Scopes = dataclasses.field(repr=False)
    exactness: Exactness = dataclasses.field(repr=False)
    is_uneven: bool = dataclasses.field(default=False, repr=False)
    """Whether its batches differ in size, and are dealt to a process group of several ranks."""
    position: Position | None = dataclasses.field(default=None, repr=False)
    bookmark: Callable[[], str | None] = dataclasses.field(default=lambda: None, repr=False)
    """It returns what a resume after this step needs beside its position."""
    recorder: Recorder | None = dataclasses.field(default=None, repr=False)
    _updates: Iterator[int] = dataclasses.field(default_factory=itertools.count, repr=False)

    def scope(self, slot: int, *, audit: bool = True) -> Scope:
        """Returns the scope for the model's draws in a slot."""
        return self.scopes(f"{self.loader}/model", self.number, slot, audit=audit)

    def scope_of(self, stage: str, *path: int) -> Scope:
        """Returns the scope for another stage of the step, which is not recorded."""
        return self.scopes(f"{self.loader}/{stage}", self.number, *path, audit=False)

    def scope_of_next_update(self) -> Scope:
        """Returns another scope each time, as a step may have several optimizers or use one twice."""
        count = next(self._updates)
        return self.scope_of("optimizer", *[count] * (count > 0))
