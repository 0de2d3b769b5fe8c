"""The checksums of a model's whole state, and of its optimizers'."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from seedbank.torch._records.checksum import checksums_of
from seedbank.torch._shards import fsdp_modules, is_dtensor, is_split_opaquely

State = dict[str, int]
"""By name, with the model's tensors first."""

EXTRA = "_extra_state"
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


def state_of(model: Any, optimizers: Sequence[Any], *, is_wanted: bool) -> State:
    """Every rank calls it if the model is sharded. Those that do not want it get nothing."""
    if is_split_opaquely(model):
        return {}
    for module in fsdp_modules(model):
        # Evaluation leaves the root gathered, and the optimizer knows only the shards.
        module.reshard()
    parts = {
        printable(_WRAPPERS.sub("", name)): value
        for name, value in _parts(model, optimizers)
        if is_wanted or is_dtensor(value)
    }
    checksums = checksums_of(parts.values(), sees_whole=True)
    return dict(zip(parts, map(int, checksums))) if is_wanted else {}


def printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _parts(model: Any, optimizers: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Not through `state_dict`, whose hooks may gather, convert or leave out tensors."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    yield from ((name, parameter) for parameter, name in names.items())
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield f"{prefix}.{name}".lstrip("."), buffer
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            yield f"{prefix}.{EXTRA}".lstrip("."), module.get_extra_state()
    for number, optimizer in enumerate(optimizers):
        # ZeRO's own `state` is a stale copy of one rank's share.
        if hasattr(optimizer, "consolidate_state_dict"):
            continue
        owner = f"optimizer {number}" if number else "optimizer"
        held = (it for group in optimizer.param_groups for it in group["params"])
        for place, parameter in enumerate(held):
            if parameter not in names:
                yield f"{owner}: parameter {place}", parameter
            for key, value in (optimizer.state.get(parameter) or {}).items():
                yield f"{owner}: {key} of {names.get(parameter, f'parameter {place}')}", value
