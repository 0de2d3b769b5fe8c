"""The rule for buffers: every slot starts from the step's, and slot 0's become the model's.

Changes are found by comparing with a copy, since BatchNorm and writes through `.data` leave no
other trace. A buffer that stays as it is gets copied once, and is never written to or sent again.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from seedbank.errors import InvalidArgumentError
from seedbank.torch._sum.bits import copies_of, differ, is_dense, write
from seedbank.torch._sum.ranks import Ranks

_PLAIN = type(None), bool, int, float, torch.dtype, torch.device

_Key = tuple[str, str]
"""Identifies a buffer by its module's name and its own."""


class _Baseline(NamedTuple):
    """Holds a module's buffers and attributes as each slot must find them."""

    module: Any
    buffers: dict[str, Any]
    attributes: dict[str, Any]


class _Change(NamedTuple):
    """Holds a buffer's new value, and whether it was replaced or written in place."""

    value: Any
    is_replaced: bool
    is_persistent: bool
    attributes: dict[str, Any]
    """The attributes set beside a replaced buffer, which may describe it, like a cache's length."""


class Buffers:
    """Gives every slot of a step the same buffers, and keeps only slot 0's changes to them."""

    def __init__(self, model: Any, ranks: Ranks, unshared: Container[Any]) -> None:
        """`unshared` has the modules and names of the buffers that the user keeps from DDP."""
        self._model = model
        self._ranks = ranks
        self._unshared = unshared
        self._baselines: dict[str, _Baseline] = {}
        self._copies: dict[Any, Any] = {}
        """Maps each buffer tensor in the baselines to a copy of its value."""
        self._of_first_slot: dict[_Key, _Change] = {}
        """Holds slot 0's changes back until the other slots have run."""
        self._unsent: dict[_Key, _Change] = {}
        """Holds what has changed in the baselines since the ranks last took rank 0's buffers."""

    def begin(self, slots: int) -> None:
        """Copies rank 0's buffers to the other ranks, as DDP's forward pass does.

        Every rank calls it before a step's first pass.
        """
        self._of_first_slot = {}
        if slots == self._ranks.count == 1:
            self._baselines, self._copies = {}, {}
            return
        if self._baselines:
            changed = self._changed()
        else:
            self._take_baselines(())
            changed = [it for it in self._keys() if self._ranks.count > 1 and self._is_copied(it)]
        shared = [it for it in changed if self._is_shared(it)]
        if self._ranks.own:
            self._undo(shared)
        elif self._ranks.count > 1:
            self._unsent = self._read(shared)
        self._take_baselines(changed)
        self._follow_first_rank()

    @contextlib.contextmanager
    def isolated(self, slot: int | None) -> Iterator[None]:
        """Undoes what the block does to the buffers. `slot` is None for a spare pass.

        Slot 0's changes are kept for `finish`. It raises `InvalidArgumentError` if the block
        changes a buffer that DDP is told to ignore.
        """
        self._note_attributes()
        try:
            yield
        finally:
            changed = self._changed()
            if slot == 0:
                self._of_first_slot = self._read(changed)
            self._undo(changed)
        if ignored := next((it for it in changed if not self._is_shared(it)), None):
            raise InvalidArgumentError(
                f"DDP is told to ignore the buffer {'.'.join(ignored)}, and training changes it, so "
                "it would depend on the number of ranks; let DDP have it"
            )

    def accept(self, only: Container[int] | None = None) -> None:
        """Keeps changes that no slot made, so that all slots see them. `only` has tensors' ids."""
        self._keep(self._read(self._changed(only)))
        self._note_attributes()

    def finish(self) -> None:
        """Applies slot 0's changes on all ranks. Every rank calls it after its last pass."""
        if self._baselines:
            self._apply(self._of_first_slot)
            self._keep(self._of_first_slot)
            self._follow_first_rank()

    def _follow_first_rank(self) -> None:
        if self._ranks.count > 1:
            changes = self._ranks.broadcast(self._unsent or None)
            if changes and self._ranks.own:
                self._apply(changes)
                self._keep(changes)
        self._unsent = {}

    def _keep(self, changes: dict[_Key, _Change]) -> None:
        """Updates the baselines with these changes, which the model already has."""
        self._unsent |= changes
        held = []
        for (path, name), change in changes.items():
            baseline = self._baselines[path]
            baseline.buffers[name] = now = _buffer(baseline.module, name)
            baseline.attributes.update(change.attributes)
            held.append(now)
        self._copies |= copies_of(filter(is_dense, held))

    def _take_baselines(self, changed: Iterable[_Key]) -> None:
        stale = {_buffer(self._baselines[path].module, name) for path, name in changed}
        self._baselines = {
            path: _Baseline(it, dict(it._buffers.items()), dict(vars(it)))
            for path, it in self._model.named_modules()
        }
        held = (it for baseline in self._baselines.values() for it in baseline.buffers.values())
        dense = [it for it in held if is_dense(it)]
        kept = {it: self._copies[it] for it in dense if it in self._copies and it not in stale}
        self._copies = kept | copies_of(it for it in dense if it not in kept)

    def _note_attributes(self) -> None:
        for baseline in self._baselines.values():
            baseline.attributes.update(vars(baseline.module))

    def _keys(self) -> Iterator[_Key]:
        for path, baseline in self._baselines.items():
            if baseline.buffers or baseline.module._buffers:
                yield from (
                    (path, name)
                    for name in baseline.buffers | dict(baseline.module._buffers.items())
                )

    def _changed(self, only: Container[int] | None = None) -> list[_Key]:
        now = {key: _buffer(self._baselines[key[0]].module, key[1]) for key in self._keys()}
        now = {key: it for key, it in now.items() if only is None or id(it) in only}
        kept = {key for key, it in now.items() if it is self._baselines[key[0]].buffers.get(key[1])}
        pairs = {
            key: (now[key], self._copies[now[key]]) for key in kept if now[key] in self._copies
        }
        written = set(itertools.compress(pairs, differ([*pairs.values()])))
        return [key for key in now if key not in kept or key in written]

    def _is_copied(self, key: _Key) -> bool:
        return self._baselines[key[0]].buffers[key[1]] in self._copies

    def _is_shared(self, key: _Key) -> bool:
        return (self._baselines[key[0]].module, key[1]) not in self._unshared

    def _read(self, keys: Iterable[_Key]) -> dict[_Key, _Change]:
        held = {key: _buffer(self._baselines[key[0]].module, key[1]) for key in keys}
        changes, copies = {}, copies_of(filter(is_dense, held.values()))
        for (path, name), now in held.items():
            baseline = self._baselines[path]
            is_replaced = now is not baseline.buffers.get(name)
            changes[path, name] = _Change(
                copies[now] if is_dense(now) else now,
                is_replaced,
                name not in baseline.module._non_persistent_buffers_set,
                _rebound(baseline) if is_replaced else {},
            )
        return changes

    def _undo(self, keys: Iterable[_Key]) -> None:
        originals = []
        for path, name in keys:
            module, buffers, attributes = baseline = self._baselines[path]
            if (before := buffers.get(name)) is not _buffer(module, name):
                _put_back(module._buffers, buffers, [name])
                _put_back(vars(module), attributes, _rebound(baseline))
            originals.append(before)
        write((it, self._copies[it]) for it in originals if it in self._copies)

    def _apply(self, changes: dict[_Key, _Change]) -> None:
        in_place = []
        for (path, name), change in changes.items():
            module = self._baselines[path].module
            held, value = _buffer(module, name), change.value
            if is_dense(held) and not change.is_replaced:
                in_place.append((held, value))
                continue
            if is_dense(held) and is_dense(value) and held.device.type == value.device.type:
                value = value.to(held.device)
            module.register_buffer(name, value, persistent=change.is_persistent)
            vars(module).update(change.attributes)
        write(in_place)


def _buffer(module: Any, name: str) -> Any:
    """Returns a buffer or None. A TorchScript module's are not in a dict, and have no `get`."""
    return module._buffers[name] if name in module._buffers else None  # noqa: SIM401


def _rebound(baseline: _Baseline) -> dict[str, Any]:
    now = vars(baseline.module).items()
    return {
        name: it
        for name, it in now
        if it is not baseline.attributes.get(name, ...) and _is_data(it)
    }


def _is_data(value: Any) -> bool:
    if type(value) in (tuple, list, torch.Size):
        return all(map(_is_data, value))
    return type(value) in _PLAIN or is_dense(value)


def _put_back(now: dict[str, Any], before: dict[str, Any], names: Iterable[str]) -> None:
    for name in names:
        if name in before:
            now[name] = before[name]
        else:
            del now[name]
