"""A step whose gradients and buffers depend on the slots alone."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from seedbank.errors import InvalidArgumentError
from seedbank.torch._data.layout import Layout
from seedbank.torch._data.step import Pass, Step
from seedbank.torch._shards import fsdp_modules
from seedbank.torch._sum import ddp, metrics, norm
from seedbank.torch._sum.bits import is_laid_out_like, is_lent
from seedbank.torch._sum.buffers import Buffers
from seedbank.torch._sum.exchange import add_across_ranks
from seedbank.torch._sum.models import why_not_summable
from seedbank.torch._sum.parameters import SteadyParameters
from seedbank.torch._sum.partial_sums import PartialSum, Room, new_tree
from seedbank.torch._sum.ranks import Ranks
from seedbank.torch._sum.sharded import ShardedSum

_DENSE = 1
"""A rank reports this for a gradient, 0 for none, and for a sparse one this plus its dimensions."""


class FixedSum:
    """Adds the gradients of a step's passes in a fixed order, and keeps their buffers apart.

    A `Stepper` puts each pass inside `isolating`, and its backward pass inside `summing`.
    """

    def __init__(self, model: Any, group: Any = None, *, compares_passes: bool = True) -> None:
        if reason := why_not_summable(model):
            raise InvalidArgumentError(f"the gradients cannot be added in a fixed order: {reason}")
        self._model = model
        self._sharded = sharded = ShardedSum(model) if fsdp_modules(model) else None
        group = sharded.mesh.get_group() if sharded else group
        self.ranks = ranks = Ranks(model, group, sharded and sharded.mesh.device_type)
        self.layout = Layout(0, ranks.own, ranks.count, is_dealt_round=self.is_sharded)
        self.buffers = Buffers(model, ranks, ddp.ignored_in(model) if ranks.count > 1 else ())
        self.parameters = None if sharded else SteadyParameters(model, ranks, compares_passes)
        self._wrappers = ddp.wrappers_in(model)
        self._tree = new_tree()
        """Its partial sums are by parameter, and leave out one that is frozen or unused."""
        self._room = Room(model)
        self._sparse_dimensions: dict[Any, int] = {}
        self._passes: list[Pass] = []
        if ranks.count > 1 and (name := ddp.ignored_parameter(model)):
            raise _left_to_ddp(f"DDP is told to ignore {name}, so each rank would train its own")
        if ranks.count > 1 and not (self._wrappers or sharded):
            for parameter in model.parameters():
                ranks.copy_first(parameter)
            self.buffers.begin(ranks.count)

    @property
    def is_sharded(self) -> bool:
        return self._sharded is not None

    @contextlib.contextmanager
    def isolating(self, step: Step, current: Pass) -> Iterator[None]:
        """Keeps the passes from seeing each other. After the last, all ranks have slot 0's buffers."""
        if current.is_first:
            self.buffers.begin(step.slots)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.buffers.isolated(None if current.is_spare else current.slot))
            if self.parameters:
                stack.enter_context(self.parameters.during_pass(current.is_first))
            if current.is_spare:
                stack.enter_context(self.uncounted())
            yield
        if current.is_last:
            self.buffers.finish()

    @contextlib.contextmanager
    def summing(self, step: Step, current: Pass) -> Iterator[None]:
        """Takes a pass's gradients. After the last, every rank has the sum over the whole step."""
        if current.is_first:
            self._begin()
        if self._sharded:
            self._sharded.reshard()
        self._model.zero_grad(set_to_none=True)
        self._make_room(current)
        with contextlib.ExitStack() as stack:
            stack.enter_context(ddp.set_aside(self._wrappers))
            if self._sharded:
                stack.enter_context(self._sharded.passing(len(self._passes), step.slots))
            yield
        if self.parameters:
            self.parameters.end_pass(current.is_last, step.slots)
        self._passes.append(current)
        if not current.is_spare and not self._sharded:
            self._tree.push(range(current.slot, current.slot + 1), self._take_all(current))
        if current.is_last:
            self._finish(step.number, step.slots)

    def uncounted(self) -> contextlib.AbstractContextManager[None]:
        """Keeps a spare pass out of the model's torchmetrics."""
        return metrics.uncounted(self._model)

    def clip(self, parameters: Iterable[Any], max_norm: float) -> Any:
        """Clips by a norm that is the same to the bit on any sharding, and returns that."""
        if self._sharded:
            self._sharded.reshard()
        gradients = [it.grad for it in parameters if it.grad is not None]
        return norm.clip(gradients, max_norm, self._sharded and self._sharded.mesh)

    def _begin(self) -> None:
        self._tree, self._passes = new_tree(), []
        if name := ddp.communication_hook(self._wrappers):
            raise _left_to_ddp(f"DDP has the communication hook {name}, which would not be called")

    def _make_room(self, current: Pass) -> None:
        if current.is_first:
            self._room.begin_step(has_more_passes=not current.is_last)
        elif self._sharded:
            # FSDP keeps a gradient of its own beside ours.
            self._room.make(self._sharded.trees(), keeps_latest=False)
        else:
            self._room.make([self._tree], keeps_latest=True)

    def _finish(self, step: int, slots: int) -> None:
        taken = [it.slot for it in self._passes if not it.is_spare]
        if taken != list(self.layout.share(slots)):
            raise InvalidArgumentError(
                f"step {step} ran slots {taken} on rank {self.ranks.own}, which is not each of its "
                "own once; an optimizer that repeats part of a step needs fixed_sum=False"
            )
        if self._sharded:
            self._agree_on_used(step, slots, ())
        else:
            self._model.zero_grad(set_to_none=True)
            is_alone = self.ranks.count == 1
            totals = self._tree.total().tensors if is_alone else self._exchange(step, slots)
            for parameter, total in totals.items():
                dimensions = self._sparse_dimensions.pop(parameter, None)
                parameter.grad = total if dimensions is None else total.to_sparse(dimensions)
        self._tree, self._passes = new_tree(), []

    def _exchange(self, step: int, slots: int) -> dict[Any, Any]:
        self._room.make([self._tree], keeps_latest=True)
        partial_sums = [it.tensors for _, it in self._tree.subtrees]
        used = self._agree_on_used(step, slots, collections.ChainMap(*partial_sums))
        # That one is never on the host.
        latest = partial_sums[-1] if partial_sums else {}
        totals = {it: latest[it] if it in latest else torch.empty_like(it) for it in used}
        alike = collections.defaultdict(list)
        for parameter, total in totals.items():
            alike[total.device, total.dtype].append(parameter)
        for parameters in alike.values():
            rows = [[gradients.get(it) for it in parameters] for gradients in partial_sums]
            add_across_ranks(rows, [totals[it] for it in parameters], slots, self.ranks.group)
        return totals

    def _agree_on_used(self, step: int, slots: int, own: Any) -> list[Any]:
        """Returns the parameters that have a gradient on any rank. The others keep none."""
        parameters = list(self._model.parameters())
        kinds = [(it in own) * _DENSE + self._sparse_dimensions.get(it, 0) for it in parameters]
        report = self.ranks.largest([step, -step, slots, -slots, *kinds])
        latest, earliest, most, fewest, *kinds = map(abs, report)
        if (earliest, fewest) != (latest, most):
            raise InvalidArgumentError(
                f"the ranks are at steps {earliest} to {latest}, of {fewest} to {most} slots; "
                "every rank must load the same state into its loader, and take every step"
            )
        by_kind = list(zip(parameters, kinds))
        self._sparse_dimensions = {it: kind - _DENSE for it, kind in by_kind if kind > _DENSE}
        return [it for it, kind in by_kind if kind]

    def _take_all(self, current: Pass) -> PartialSum:
        used = (it for it in self._model.parameters() if it.grad is not None)
        return PartialSum({it: self._take(it, is_kept=not current.is_last) for it in used})

    def _take(self, parameter: Any, *, is_kept: bool) -> Any:
        """Returns its gradient as `empty_like` lays it out, since ranks match elements by address."""
        is_in_danger = is_kept and is_lent(parameter.grad)
        gradient = parameter.grad.detach()
        if gradient.is_sparse:
            self._sparse_dimensions[parameter] = gradient.sparse_dim()
            gradient = gradient.to_dense()
        if is_laid_out_like(gradient, parameter) and not is_in_danger:
            return gradient
        return torch.empty_like(parameter).copy_(gradient)


def _left_to_ddp(cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{cause}; go without that, or leave the sum to DDP, whose weights depend on the number "
        "of ranks: a trainer does so with fixed_sum=False, and a loop without GradientSum"
    )
