"""Seeing the calls that the user's code makes to all ranks."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

GATHERS = {"allgather", "_allgather_base", "all_gather_single"}
"""These and the next are a process group's methods, in one version of torch or another."""
OF_ONE_SIZE = {"allreduce", "broadcast", "reduce", "scatter", "alltoall"}
OF_ONE_SIZE |= {"reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"}
_OTHERS = {"allreduce_coalesced", "allgather_coalesced", "gather", "gather_single", "recv"}
_OTHERS |= {"alltoall_base", "all_to_all_single"}

_FRONT = "torch.distributed.distributed_c10d", "torch.distributed.c10d_logger"
_HARMLESS = "seedbank.", "torch.distributed.fsdp", "torch.distributed.tensor", "torch.nn.parallel"
_GO_BETWEENS = {"torch", "accelerate", "torchmetrics", "lightning", "pytorch_lightning"}
_GO_BETWEENS |= {"lightning_fabric", "lightning_utilities"}
# One of these wraps each function that torch has deprecated.
_GO_BETWEENS |= {"typing_extensions", "warnings", "_py_warnings"}
_OUR_WRAPPERS = "_trainers.overriding", "huggingface.spare", "huggingface.evaluation", __name__
"""These modules of ours only pass on a call that the user's code has made."""


class Call(NamedTuple):
    """A call that is about to be made."""

    name: str
    """It has the function of torch.distributed, and the place in the code."""
    method: str
    group: Any
    arguments: Sequence[Any]
    """Each method writes to the first one."""


Handler = Callable[[Call], Any]
"""It returns None, or the `Work` of a call that it has made in that one's place."""

_handlers: list[Handler] = []


@contextlib.contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    """Shows a handler each call within the block, apart from a model's own plumbing."""
    _handlers.append(handler)
    for name, (_, ours) in _methods().items():
        setattr(dist.ProcessGroup, name, ours)
    try:
        yield
    finally:
        _handlers.remove(handler)
        for name, (stock, _) in () if _handlers else _methods().items():
            setattr(dist.ProcessGroup, name, stock)


@functools.cache
def _methods() -> dict[str, tuple[Any, Any]]:
    stock = vars(dist.ProcessGroup)
    return {it: (stock[it], _shown(it)) for it in GATHERS | OF_ONE_SIZE | _OTHERS if it in stock}


def _shown(method: str) -> Any:
    stock = getattr(dist.ProcessGroup, method)

    def show(group: Any, *arguments: Any, **keywords: Any) -> Any:
        name = _handlers and group.size() > 1 and _name_of_call()
        work = _handle(Call(name, method, group, arguments)) if name else None
        return work or stock(group, *arguments, **keywords)

    return torch.compiler.disable(show)


def _handle(call: Call) -> Any:
    # No handler is to see the calls that one of them makes.
    handlers, _handlers[:] = [*_handlers], []
    try:
        with torch._C.DisableTorchFunctionSubclass():
            return next(filter(None, [it(call) for it in handlers]), None)
    finally:
        _handlers[:] = handlers


def _name_of_call() -> str | None:
    """Names the function of torch.distributed and its caller, unless it is only a model's plumbing."""
    frame: Any = sys._getframe(2)
    function = "a collective"
    # On a GPU the backward pass has a thread of its own, so what has called it never counts.
    while frame and frame.f_code.co_name != "_engine_run_backward":
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if module in _FRONT:
            function = code.co_name if module == _FRONT[0] else function
        elif module.endswith(_OUR_WRAPPERS):
            pass
        elif module.startswith(_HARMLESS):
            return None
        elif module.partition(".")[0] not in _GO_BETWEENS:
            return f"{function} at {Path(code.co_filename).name}:{frame.f_lineno}"
        frame = frame.f_back
    return f"{function} in the backward pass"
