"""Finding out whether training depends on a call that a pass makes to all the ranks.

Many losses gather their metrics, which does no harm. So the result of a call is followed through the
operations on it, and counts only if it gets into the backward pass or into the model's own tensors.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

from seedbank.torch._records.checksum import is_readable

_METHODS = [
    "allreduce",
    "allreduce_coalesced",
    "allgather",
    "allgather_coalesced",
    "_allgather_base",
    "all_gather_single",
    "broadcast",
    "reduce",
    "reduce_scatter",
    "_reduce_scatter_base",
    "reduce_scatter_single",
    "alltoall",
    "alltoall_base",
    "all_to_all_single",
    "gather",
    "gather_single",
    "scatter",
    "recv",
]
"""These are a process group's, in one version of torch or another. Each writes to its first argument."""
_FRONT = "torch.distributed.distributed_c10d", "torch.distributed.c10d_logger"
_HARMLESS = "seedbank.", "torch.distributed.fsdp", "torch.distributed.tensor", "torch.nn.parallel"
_GO_BETWEENS = {"torch", "accelerate", "torchmetrics", "lightning", "pytorch_lightning"}
_GO_BETWEENS |= {"lightning_fabric", "lightning_utilities"}
_OUR_WRAPPERS = "_trainers.overriding", "huggingface.spare", "huggingface.evaluation", __name__
"""These modules of ours only pass on a call that the user's code has made."""
_FOLLOWED_PASSES = 3
"""The result of each call in the code is followed in this many passes."""

_following: list[Collectives] = []
"""It has the one whose pass is running, if any."""


class Collectives:
    """Notes the calls that the passes make, and follows their results."""

    def __init__(self, model: Any, *, can_follow: bool) -> None:
        """It cannot follow in a compiled model, whose code would be compiled anew for our types."""
        self.calls: collections.Counter[str] = collections.Counter()
        """It counts the passes that have made each call, which is named with its place in the code."""
        self.decisive: set[str] = set()
        """The results of these calls have reached a gradient or one of the model's tensors."""
        self._model = model
        self._can_follow = can_follow
        self._in_this_pass: set[str] = set()
        self._results: dict[int, tuple[Any, str]] = {}
        """By id, it has each tensor that comes from a call, and that call."""
        self._hooks = contextlib.ExitStack()
        stock = {it: vars(dist.ProcessGroup).get(it) for it in _METHODS}
        self._methods = {
            name: (it, self._noting(getattr(dist.ProcessGroup, name)))
            for name, it in stock.items()
            if it
        }

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Goes around one forward and backward pass."""
        for name, (_, ours) in self._methods.items():
            setattr(dist.ProcessGroup, name, ours)
        _following.append(self)
        try:
            with self._hooks:
                yield
        finally:
            _following.remove(self)
            for name, (stock, _) in self._methods.items():
                setattr(dist.ProcessGroup, name, stock)
            self._end_pass()

    def can_follow(self, call: str) -> bool:
        """Whether it can follow the result of a call, as it cannot where that is unpickled."""
        return self._can_follow and "object" not in call.partition(" ")[0]

    def mark(self, value: Any, call: str) -> None:
        """Notes that the tensors in `value` come from `call`."""
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(value)):
            if tensor.requires_grad and tensor.grad_fn:
                hook = tensor.register_hook(lambda _: self.decisive.add(call))
                self._hooks.enter_context(hook)
                continue
            self._results[id(tensor)] = tensor, call
            if type(tensor) is torch.Tensor:
                tensor.__class__ = _Result

    def call_behind(self, values: list[Any]) -> str | None:
        """Names the call that any of `values` comes from."""
        numbers = (it.call for it in values if isinstance(it, _Number))
        tensors = (self._results[id(it)][1] for it in values if id(it) in self._results)
        return next(itertools.chain(numbers, tensors), None)

    def _noting(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def method(group: Any, *arguments: Any, **keywords: Any) -> Any:
            if group.size() > 1 and (call := _name_of_call()):
                self._in_this_pass.add(call)
                if self.can_follow(call) and self.calls[call] < _FOLLOWED_PASSES:
                    with torch._C.DisableTorchFunctionSubclass():
                        self.mark(arguments[:1], call)
            return stock(group, *arguments, **keywords)

        return torch.compiler.disable(method)  # type: ignore[no-any-return]

    def _end_pass(self) -> None:
        self.calls.update(self._in_this_pass)
        self._in_this_pass, results, self._results = set(), self._results.values(), {}
        for tensor, _ in results:
            if type(tensor) is _Result:
                tensor.__class__ = torch.Tensor
        if written := {_memory_of(it): call for it, call in results}:
            own = map(_memory_of, itertools.chain(self._model.parameters(), self._model.buffers()))
            self.decisive.update(written[it] for it in own if it and it in written)


class _Result(torch.Tensor):  # type: ignore[misc]
    """A tensor has this class until its pass ends, if it comes from a call to all ranks."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _followed(func, args, kwargs or {})


class _Number:
    """What `item` gives for such a tensor. It passes for a plain number."""

    call: str
    plain: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _followed(func, args, kwargs or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.plain), (self.plain,)


class _Float(_Number, float):
    pass


class _Int(_Number, int):
    pass


def _followed(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `func`, and passes on to its result the call that an argument comes from."""
    given = pytree.tree_leaves([args, kwargs])
    if any(isinstance(it, _Number) for it in given):
        args, kwargs = pytree.tree_map_only(_Number, lambda it: it.plain, [args, kwargs])
    with torch._C.DisableTorchFunctionSubclass():
        result = func(*args, **kwargs)
        if not (_following and (call := _following[-1].call_behind(given))):
            return result
        name = getattr(func, "__name__", "")
        _following[-1].mark(args[0] if name == "__setitem__" else result, call)
    is_of_values = name in ("item", "tolist") or not any(map(torch.is_tensor, given))
    return pytree.tree_map(functools.partial(_as_number, call), result) if is_of_values else result


def _as_number(call: str, value: Any) -> Any:
    if not (kind := {float: _Float, int: _Int}.get(type(value))):
        return value
    number = kind(value)
    number.call, number.plain = call, value
    return number


def _follow_arithmetic() -> None:
    def forward(apply: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *operands: _followed(apply, operands, {})

    def reflected(apply: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *operands: _followed(apply, operands[::-1], {})

    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]:
        setattr(_Number, f"__{name}__", forward(getattr(operator, name)))
        setattr(_Number, f"__r{name}__", reflected(getattr(operator, name)))
    for name in "neg", "abs":
        setattr(_Number, f"__{name}__", forward(getattr(operator, name)))


_follow_arithmetic()


def _name_of_call() -> str | None:
    """Names the function of torch.distributed and its caller, unless it is only a model's plumbing."""
    frame: Any = sys._getframe(2)
    function = None
    while frame:
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if module in _FRONT:
            function = code.co_name if module == _FRONT[0] else function
        elif module.endswith(_OUR_WRAPPERS):
            pass
        elif module.startswith(_HARMLESS):
            return None
        elif module.partition(".")[0] not in _GO_BETWEENS:
            return f"{function or 'a collective'} at {Path(code.co_filename).name}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def _memory_of(tensor: Any) -> int:
    is_plain = is_readable(tensor) and tensor.layout == torch.strided
    return int(tensor.untyped_storage().data_ptr()) if is_plain else 0
