"""Finishing the tree across the ranks.

An all-to-all hands each rank one piece of every partial sum. It adds those along the tree, and an
all-gather returns the result. This goes bucket by bucket, to bound the memory, and the next bucket
is on its way while one is added up.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from seedbank._base.tree import Tree, share, subtrees_of
from seedbank.torch import _devices

_BUCKET_BYTES = 8 << 20
_MOST_BUCKET_BYTES = 128 << 20
_TAG = 0x5EED
"""It keeps our messages apart from the job's own."""
_DEVICE_BUCKETS = 16
"""The number of buckets for each partial sum on a device.

A device prefers few calls, but half a gradient is then in flight.
"""


class _Span(NamedTuple):
    """Names consecutive elements of the tensor with that number."""

    number: int
    start: int
    length: int


class _Transfer(NamedTuple):
    """Holds one bucket's calls that are in flight, and their tensors."""

    spans: list[_Span]
    calls: list[Any]
    arriving: Any
    leaving: Any
    """The tensor that is sent, which must stay alive until the calls are over."""

    def wait(self) -> Any:
        for call in self.calls:
            call.wait()
        return self.arriving


def add_across_ranks(
    partial_sums: Sequence[Sequence[Any]], totals: Sequence[Any], slots: int, group: Any
) -> None:
    """Adds all ranks' partial sums into `totals`. Every rank of the group must call it.

    `totals` are of one type and on one device, and may be partial sums too. `partial_sums` has a
    list like `totals` for each of this rank's subtrees, with None for a gradient that it lacks. All
    but the last may be in the host's memory.
    """
    exchange = _Exchange(partial_sums, totals, slots, group)
    scattered = map(exchange.scatter, exchange.buckets())
    for transfer in _one_ahead(map(exchange.add_and_gather, _one_ahead(scattered))):
        exchange.unpack(transfer)


class _Exchange:
    """Takes each bucket through its three stages: `scatter`, `add_and_gather` and `unpack`."""

    def __init__(
        self, partial_sums: Sequence[Sequence[Any]], totals: Sequence[Any], slots: int, group: Any
    ) -> None:
        self._partial_sums, self._totals, self._group = partial_sums, totals, group
        ranks: int = dist.get_world_size(group)
        self._ranks = ranks
        self._subtrees = [subtrees_of(share(slots, rank, ranks)) for rank in range(ranks)]
        self._like = totals[0]

    def buckets(self) -> Iterator[list[_Span]]:
        sizes, ranks = [it.numel() for it in self._totals], self._ranks
        is_on_host, itemsize = _devices.is_on_host(self._like), self._like.itemsize
        count = _DEVICE_BUCKETS * max(map(len, self._subtrees))
        wanted = 0 if is_on_host else sum(sizes) * itemsize // count
        size = min(max(wanted, _BUCKET_BYTES), _MOST_BUCKET_BYTES)
        capacity = -(-size // itemsize // ranks) * ranks
        # A copy costs the host more than a call does, and a device less.
        return _buckets(sizes, capacity, capacity // 8 if is_on_host else capacity // 2, ranks)

    def scatter(self, spans: list[_Span]) -> _Transfer:
        ranks, own, width = self._ranks, len(self._partial_sums), self._width(spans)
        if own == 1:
            sent = self._packed(self._partial_sums[0], spans)
        else:
            sent = self._like.new_empty(ranks, own, width)
            for row, partial_sum in enumerate(self._partial_sums):
                sent[:, row].copy_(self._packed(partial_sum, spans).view(ranks, width), True)
        counts = [len(it) for it in self._subtrees]
        received = self._like.new_empty(sum(counts), width)
        calls = _all_to_all(received, counts, sent.view(ranks, own, width), self._group)
        return _Transfer(spans, calls, received, sent)

    def add_and_gather(self, scattered: _Transfer) -> _Transfer:
        spans, tree = scattered.spans, Tree[Any](torch.Tensor.add_)
        for subtree, piece in zip((it for rank in self._subtrees for it in rank), scattered.wait()):
            tree.push(subtree, piece)
        total, whole = tree.total(), self._in_place(self._totals, spans)
        whole = total.new_empty(self._ranks * len(total)) if whole is None else whole
        return _Transfer(spans, _all_gather(whole, total, self._group), whole, total)

    def unpack(self, gathered: _Transfer) -> None:
        spans, whole = gathered.spans, gathered.wait()
        if self._in_place(self._totals, spans) is None:
            targets = [_elements(self._totals, it) for it in spans]
            torch._foreach_copy_(targets, _places(whole, spans))

    def _width(self, spans: list[_Span]) -> int:
        return -(-sum(it.length for it in spans) // self._ranks)

    def _in_place(self, tensors: Sequence[Any], spans: list[_Span]) -> Any:
        """Returns a view of the bucket if it lies in one tensor and needs no padding, or None."""
        is_whole = len(spans) == 1 and spans[0].length % self._ranks == 0
        return _elements(tensors, spans[0]) if is_whole else None

    def _packed(self, gradients: Sequence[Any], spans: list[_Span]) -> Any:
        if (packed := self._in_place(gradients, spans)) is not None:
            return packed
        packed = self._like.new_empty(self._ranks * self._width(spans))
        pairs = zip(_places(packed, spans), (_elements(gradients, it) for it in spans))
        present = [it for it in pairs if it[1] is not None]
        if len(present) < len(spans):
            # Adding this changes no bit, where adding +0 would turn -0 into +0.
            packed.zero_().neg_()
        if present:
            torch._foreach_copy_(*zip(*present), non_blocking=True)
        return packed


def _one_ahead(transfers: Iterator[_Transfer]) -> Iterator[_Transfer]:
    """Yields each transfer only once the next has been started."""
    current = next(transfers, None)
    while current:
        following = next(transfers, None)
        yield current
        current = following


def _buckets(sizes: Sequence[int], capacity: int, least: int, ranks: int) -> Iterator[list[_Span]]:
    """Yields the buckets. A tensor of over `least` elements gets its own, which need no copying."""
    shared: list[_Span] = []
    filled = 0
    for number, size in enumerate(sizes):
        start = 0
        while (count := min(size - start, capacity) // ranks * ranks) > least:
            yield [_Span(number, start, count)]
            start += count
        if shared and filled + size - start > capacity:
            yield shared
            shared, filled = [], 0
        if start < size:
            shared.append(_Span(number, start, size - start))
            filled += size - start
    if shared:
        yield shared


def _elements(tensors: Sequence[Any], span: _Span) -> Any:
    """Returns a flat view of a span's elements in storage order, or None for a missing tensor."""
    if (tensor := tensors[span.number]) is None:
        return None
    return tensor.as_strided([span.length], [1], tensor.storage_offset() + span.start)


def _places(bucket: Any, spans: list[_Span]) -> list[Any]:
    lengths = [it.length for it in spans]
    return list(bucket.split([*lengths, len(bucket) - sum(lengths)])[:-1])


def _all_to_all(received: Any, counts: list[int], sent: Any, group: Any) -> list[Any]:
    if _devices.is_on_host(sent):
        return _swap(received.split(counts), list(sent), group)
    rows, each = _bytes(sent.flatten(0, 1)), [sent.shape[1]] * len(sent)
    return [dist.all_to_all_single(_bytes(received), rows, counts, each, group, async_op=True)]


def _all_gather(whole: Any, own_piece: Any, group: Any) -> list[Any]:
    if _devices.is_on_host(whole):
        pieces = whole.split(len(own_piece))
        return _swap(pieces, [own_piece] * len(pieces), group)
    return [dist.all_gather_into_tensor(_bytes(whole), _bytes(own_piece), group, async_op=True)]


def _swap(arriving: Sequence[Any], leaving: Sequence[Any], group: Any) -> list[Any]:
    """Starts to exchange one tensor with each rank, and returns the calls. Both lists are by rank.

    Gloo sends only once the receiver has said that it is ready. Its own collective calls queue that
    word behind their data, so with them the two directions would take turns.
    """
    own, names = dist.get_rank(group), dist.get_process_group_ranks(group or dist.group.WORLD)
    others = [*range(own + 1, len(names)), *range(own)]
    calls = [dist.irecv(_bytes(arriving[it]), names[it], group, _TAG) for it in others]
    calls += [dist.isend(_bytes(leaving[it]), names[it], group, _TAG) for it in others]
    arriving[own].copy_(leaving[own])
    return calls


def _bytes(tensor: Any) -> Any:
    """Views a tensor as bytes, since not every backend moves every type."""
    return tensor.view(torch.uint8)
