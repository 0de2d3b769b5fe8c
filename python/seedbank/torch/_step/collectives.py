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
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from seedbank.torch._records.checksum import is_readable
from seedbank.torch._step import calls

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

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Goes around one forward and backward pass."""
        _following.append(self)
        try:
            with calls.handled_by(self._note), self._hooks:
                yield
        finally:
            _following.remove(self)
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

    def _note(self, call: calls.Call) -> None:
        self._in_this_pass.add(call.name)
        if self.can_follow(call.name) and self.calls[call.name] < _FOLLOWED_PASSES:
            self.mark(call.arguments[:1], call.name)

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


def _memory_of(tensor: Any) -> int:
    is_plain = is_readable(tensor) and tensor.layout == torch.strided
    return int(tensor.untyped_storage().data_ptr()) if is_plain else 0
