"""Finishing the tree across the ranks.

An all-to-all hands each rank one piece of every partial sum. It adds those along the tree, and an
all-gather returns the result. This goes bucket by bucket, to bound the memory.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from seedbank.torch._data.layout import share
from seedbank.torch._sum.tree import Tree, subtrees_of

_BUCKET_BYTES = 8 << 20

_Span = tuple[int, slice, slice]
"""A tensor's number, some of its elements, and their place in the bucket."""


def add_across_ranks(
    partial_sums: Sequence[Sequence[Any]], totals: Sequence[Any], slots: int, group: Any
) -> None:
    """Writes `totals`, which are of one type and on one device, and may be partial sums too.

    `partial_sums` has a list like `totals` for each of this rank's subtrees, with None for a
    gradient that it lacks.
    """
    ranks = dist.get_world_size(group)
    subtrees = [subtrees_of(share(slots, rank, ranks)) for rank in range(ranks)]
    counts = [len(it) for it in subtrees]
    sizes, like = [it.numel() for it in totals], totals[0]
    if not any(sizes):
        return
    capacity = -(-min(_BUCKET_BYTES // like.element_size(), sum(sizes)) // ranks) * ranks
    scratch, incoming = like.new_empty(capacity), like.new_empty(sum(counts) * capacity // ranks)

    for spans in _buckets(sizes, capacity, ranks):
        width = -(-spans[-1][2].stop // ranks)
        packed = scratch[: ranks * width]
        if len(partial_sums) == 1:
            sent = _flat(partial_sums[0], spans, packed)
        else:
            sent = like.new_empty(ranks, len(partial_sums), width)
            for row, partial_sum in enumerate(partial_sums):
                sent[:, row] = _flat(partial_sum, spans, packed).view(ranks, width)
        received = incoming[: sum(counts) * width].view(-1, width)
        sent, each = sent.view(ranks * len(partial_sums), width), [len(partial_sums)] * ranks
        dist.all_to_all_single(_bytes(received), _bytes(sent), counts, each, group=group)

        tree: Tree[Any] = Tree(torch.Tensor.add_)
        for subtree, piece in zip((it for rank in subtrees for it in rank), received):
            tree.push(subtree, piece)
        direct = _view(totals, spans, len(packed))
        _all_gather((packed if direct is None else direct).view(ranks, width), tree.total(), group)
        for number, elements, place in spans if direct is None else ():
            _as_stored(totals[number])[elements] = packed[place]


def _buckets(sizes: Sequence[int], capacity: int, ranks: int) -> Iterator[list[_Span]]:
    """A large tensor has buckets of its own, which need no copying. The rest share theirs."""
    shared: list[_Span] = []
    filled = 0
    for number, size in enumerate(sizes):
        start = 0
        while (count := min(size - start, capacity) // ranks * ranks) > capacity // 8:
            yield [(number, slice(start, start + count), slice(0, count))]
            start += count
        if filled + size - start > capacity:
            yield shared
            shared, filled = [], 0
        if start < size:
            shared.append((number, slice(start, size), slice(filled, filled + size - start)))
            filled += size - start
    if shared:
        yield shared


def _view(tensors: Sequence[Any], spans: list[_Span], length: int) -> Any:
    """The whole bucket, if it lies in one tensor."""
    number, elements, place = spans[0]
    is_whole = place.stop == length and tensors[number] is not None
    return _as_stored(tensors[number])[elements] if is_whole else None


def _flat(gradients: Sequence[Any], spans: list[_Span], scratch: Any) -> Any:
    if (view := _view(gradients, spans, len(scratch))) is not None:
        return view
    for number, elements, place in spans:
        if gradients[number] is None:
            # Adding this changes no bit, where adding +0 would turn -0 into +0.
            scratch[place].zero_().neg_()
        else:
            scratch[place] = _as_stored(gradients[number])[elements]
    return scratch


def _all_gather(rows: Any, own_row: Any, group: Any) -> None:
    if not rows.is_cpu:
        dist.all_gather(list(_bytes(rows)), _bytes(own_row), group=group)
        return
    # Gloo's own all-gather goes through a copy, and takes half as long again.
    rows[dist.get_rank(group)] = own_row
    sources = dist.get_process_group_ranks(group or dist.group.WORLD)
    calls = [dist.broadcast(*it, group, async_op=True) for it in zip(_bytes(rows), sources)]
    for call in calls:
        call.wait()


def _as_stored(tensor: Any) -> Any:
    return tensor.as_strided([tensor.numel()], [1])


def _bytes(tensor: Any) -> Any:
    """Not every backend moves every type."""
    return tensor.view(torch.uint8)
