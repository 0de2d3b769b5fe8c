"""Setting `DistributedDataParallel` aside, since seedbank adds the gradients in its place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def wrappers_in(model: Any) -> list[Any]:
    return [it for it in model.modules() if isinstance(it, DistributedDataParallel)]


@contextlib.contextmanager
def set_aside(wrappers: list[Any]) -> Iterator[None]:
    """Keeps DDP from adding gradients, copying buffers or shaping a compiled graph in the block."""
    with contextlib.ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(wrapper.no_sync())
            wrapper.require_forward_param_sync = False
        if wrappers:
            # Dynamo would split the graph at DDP's buckets, which changes the rounding.
            stack.enter_context(torch._dynamo.config.patch(optimize_ddp=False))
        yield


def ignored_in(model: Any) -> set[tuple[Any, str]]:
    """Returns the module and the name of each parameter or buffer that DDP is told to ignore."""
    ignored = set()
    for owner in model.modules():
        if listed := vars(owner).get("_ddp_params_and_buffers_to_ignore"):
            modules = dict(owner.named_modules())
            places = (it.rpartition(".") for it in listed)
            ignored |= {(modules[path], name) for path, _, name in places if path in modules}
    return ignored


def ignored_parameter(model: Any) -> str | None:
    """Names a trained parameter that DDP ignores, which each rank would train by itself."""
    ignored = {getattr(module, name, None) for module, name in ignored_in(model)}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and (parameter in ignored or _is_marked(parameter)):
            return str(name)
    return None


def communication_hook(wrappers: list[Any]) -> str | None:
    """Names a communication hook of DDP's, if any. Only DDP's log knows of those written in C++."""
    for wrapper in wrappers:
        if name := wrapper._get_ddp_logging_data().get("comm_hook"):
            return str(name)
        if hasattr(wrapper, "buffer_hook"):
            return "for buffers"
    return None


def _is_marked(parameter: Any) -> bool:
    return bool(getattr(parameter, "_ddp_ignored", False))
