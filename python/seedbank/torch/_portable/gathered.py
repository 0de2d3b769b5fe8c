"""Keeps what is written to a part of a `DTensor`, as in `weight[padding_idx].zero_()`.

Where an index cuts a sharded dimension, torch returns a gathered copy in place of a view. A write
to it would be kept on one rank, and lost on more.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from seedbank.torch._shards import is_dtensor, local


class GatheredViews:
    """Tracks the copies that torch returned in place of views, and passes their writes back."""

    def __init__(self) -> None:
        self._sources = WeakIdKeyDictionary()
        """Maps each copy to the tensor that it should be a view of, and how to take that view."""

    def take(self, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls an operation that returns one view of `tensor`, or several."""
        result = func(tensor, *args, **kwargs)
        base, outer = self._sources.get(tensor, (tensor, lambda whole: whole))

        def view(number: int, whole: Any) -> Any:
            return _each(func(outer(whole), *args, **kwargs))[number]

        for number, part in enumerate(_each(result)):
            if base is not tensor or _storage(part) is not _storage(tensor):
                self._sources[part] = base, functools.partial(view, number)
        return result

    @contextlib.contextmanager
    def writing(self, arguments: list[Any]) -> Iterator[None]:
        """Wraps an operation that writes to `arguments`, which are tensors or lists of tensors.

        Copies among them are refreshed before it, and written back to their sources after it.
        """
        written = (it for argument in arguments for it in _each(argument))
        copies = [it for it in written if is_dtensor(it) and it in self._sources]
        for copy in copies:
            base, view = self._sources[copy]
            _assign(copy, view(base.full_tensor()))
        yield
        for copy in copies:
            base, view = self._sources[copy]
            view(whole := base.full_tensor()).copy_(copy.full_tensor())
            _assign(base, whole)


def _assign(tensor: Any, whole: Any) -> None:
    from torch.distributed.tensor import distribute_tensor

    layout = tensor.device_mesh, tensor.placements
    local(tensor).copy_(local(distribute_tensor(whole.detach(), *layout, src_data_rank=None)))


def _storage(tensor: Any) -> Any:
    return local(tensor).untyped_storage()


def _each(tensors: Any) -> Any:
    return tensors if isinstance(tensors, (list, tuple)) else [tensors]
