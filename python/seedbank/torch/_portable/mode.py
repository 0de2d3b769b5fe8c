"""Random tensors whose elements follow from their index, whatever the sharding or the device."""

from __future__ import annotations

import contextlib
import itertools
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from seedbank import _native
from seedbank._base.order import Order
from seedbank._local.libraries.local import memory_at
from seedbank._local.scope import Scope
from seedbank.errors import ScopeError
from seedbank.torch import _shards
from seedbank.torch._portable.gathered import GatheredViews
from seedbank.torch._records.words import is_wrapper

_DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}

_Values = tuple[str, float, float]
"""Names a distribution and gives its two parameters."""
_UNIT: _Values = "uniform", 0, 1
_STANDARD: _Values = "normal", 0, 1


@contextlib.contextmanager
def portable(scope: Scope, root_seed: int, path: Sequence[str | int]) -> Iterator[None]:
    """Opens `scope`, and replaces torch's random operations within it by portable ones."""
    with scope, _Mode(root_seed, path):
        yield


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    """Replaces torch's random operations by portable ones.

    It sees an operation on a `DTensor` whole, before torch turns it into one on the shard.
    """

    def __init__(self, root_seed: int, path: Sequence[str | int]) -> None:
        super().__init__()
        self._root_seed, self._path = root_seed, path
        self._places = itertools.count()
        self._views = GatheredViews()
        self._recompute_depth = _recompute_depth()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view and _shards.is_dtensor(args[0]) and not _may_copy(func):
            return self._views.take(func, *args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if not (is_random or func._schema.is_mutable):
            return func(*args, **kwargs)
        parameters = func._schema.arguments
        given = {it.name: it.default_value for it in parameters}
        given |= {it.name: value for it, value in zip(parameters, args)} | kwargs
        written = [given[it.name] for it in parameters if it.alias_info and it.alias_info.is_write]
        with self._views.writing(written):
            if not is_random or _draws_nothing(given):
                return func(*args, **kwargs)
            return self._draw(func, given, {k: v for k, v in kwargs.items() if k != "generator"})

    def _draw(self, func: Any, given: dict[str, Any], options: dict[str, Any]) -> Any:
        if given.get("generator") is not None:
            raise ScopeError(
                f"{func} was given a generator, which a portable scope would not use; leave it out, "
                "or draw outside the scope"
            )
        if _recompute_depth() > self._recompute_depth:
            raise ScopeError(
                f"torch.utils.checkpoint would recompute {func} with other values; open the "
                "portable scope inside the checkpointed function, or use an ordinary scope"
            )
        name, tensor, p = func.overloadpacket.__name__, given.get("self"), given.get("p")
        match name:
            case "uniform_":
                return self._fill(tensor, ("uniform", given["from"], given["to"]))
            case "normal_":
                return self._fill(tensor, ("normal", given["mean"], given["std"]))
            case "rand" | "randn":
                values = _UNIT if name == "rand" else _STANDARD
                return self._fill(_new(given["size"], options), values)
            case "rand_like" | "randn_like" if "out" not in options:
                values = _UNIT if name == "rand_like" else _STANDARD
                return self._fill(torch.empty_like(tensor, **options), values)
            case "normal" if "size" in given:
                values = "normal", given["mean"], given["std"]
                return self._fill(_new(given["size"], options), values)
            case "bernoulli_":
                return self._bernoulli(tensor, p)
            case "bernoulli" if "out" not in options:
                return self._bernoulli(torch.empty_like(tensor), tensor if p is None else p)
            case "randperm":
                place, n = next(self._places), given["n"]
                order = Order(self._root_seed, n, ("portable", place, *self._path))
                numbers = torch.from_numpy(np.asarray(order))
                out = _new([n], options if "out" in options else {"dtype": torch.int64} | options)
                if not torch.equal(numbers.to(out.dtype).to(numbers.dtype), numbers):
                    raise ScopeError(f"{out.dtype} cannot hold a permutation of {n} numbers")
                return out.copy_(numbers)
        raise ScopeError(f"a portable scope does not cover {func}; call it outside the scope")

    def _bernoulli(self, out: Any, p: Any) -> Any:
        if not torch.is_tensor(p) and out.dtype in _DTYPES:
            return self._fill(out, ("bernoulli", p, 0))
        if not torch.is_tensor(p):
            return out.copy_(self._bernoulli(torch.empty_like(out, dtype=torch.float32), p))
        held = _shards.local(p)
        if not ((held >= 0) & (held <= 1)).all():
            raise ScopeError("bernoulli was given a probability that is not from 0 to 1")
        return out.copy_(self._fill(torch.empty_like(out, dtype=torch.float32), _UNIT) < p)

    def _fill(self, tensor: Any, values: _Values) -> Any:
        held = _shards.local(tensor)
        if tensor.dtype not in _DTYPES or is_wrapper(held) or held.layout != torch.strided:
            raise ScopeError(
                f"a portable scope fills dense tensors and DTensors of {', '.join(_DTYPES.values())}"
                f", not a {held.layout} {type(held).__name__} of {tensor.dtype}"
            )
        if held.is_meta:
            return tensor
        path, place = _native.Path(self._path), next(self._places)
        fill = _native.PortableFill(self._root_seed, path, place, values)
        for start, box in _shards.boxes(tensor):
            if box.numel():
                write(fill, [tensor.shape, start, box.shape], box)
        return tensor


def write(fill: _native.PortableFill, bounds: list[Sequence[int]], box: Any) -> None:
    """Fills one box of a tensor. `bounds` has the whole shape, and the box's start and shape."""
    is_nvidia = box.is_cuda and not torch.version.hip
    if not (box.is_contiguous() and (box.is_cpu or is_nvidia)):
        device = box.device if is_nvidia else "cpu"
        write(fill, bounds, aside := torch.empty(box.shape, dtype=box.dtype, device=device))
        box.copy_(aside)
    elif box.is_cpu:
        # `Tensor.numpy` would forbid resizing the storage for good, which offloading relies on.
        memory = memory_at(box.data_ptr(), box.nbytes)
        fill.on_cpu(bounds, _DTYPES[box.dtype], np.frombuffer(memory, np.uint8))
    else:
        stream = torch.cuda.current_stream(box.device).cuda_stream
        fill.on_gpu(bounds, _DTYPES[box.dtype], (box.device.index, box.data_ptr(), stream))


def _draws_nothing(given: dict[str, Any]) -> bool:
    """Detects attention and recurrent layers with dropout off, which torch still tags as random."""
    return any(given.get(it) == 0 for it in ("dropout_p", "dropout", "train", "training"))


def _may_copy(func: Any) -> bool:
    """Detects operations like `reshape` and `to`, which arrive undecomposed in inference mode."""
    return bool(func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd))


def _recompute_depth() -> int:
    callers = traceback.walk_stack(sys._getframe())
    return sum(it.f_globals.get("__name__") == "torch.utils.checkpoint" for it, _ in callers)


def _new(size: Sequence[int], options: dict[str, Any]) -> Any:
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), 8)
    if any(frame.f_code.co_name == "_dtensor_init_helper" for frame, _ in callers):
        raise ScopeError(
            "torch.distributed.tensor's rand and randn show a portable scope only the shard; call "
            "its empty, and then uniform_ or normal_"
        )
    return torch.empty(size, **options)
