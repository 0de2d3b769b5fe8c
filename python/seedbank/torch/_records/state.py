"""The checksums of a model's whole state, and of its optimizers'."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from seedbank.torch._records.checksum import checksums_of
from seedbank.torch._shards import fsdp_modules, is_dtensor, is_split_opaquely

State = dict[str, int]
"""It has a checksum for each name, with the model's tensors first."""

EXTRA = "_extra_state"
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


def state_of(model: Any, optimizers: Sequence[Any], *, is_wanted: bool) -> State:
    """Returns the whole state, where it `is_wanted`. Every rank calls it if the model is sharded."""
    if is_split_opaquely(model):
        return {}
    for module in fsdp_modules(model):
        # Evaluation leaves the root gathered, and the optimizer knows only the shards.
        module.reshard()
    parts = {
        plain_name(name): value
        for name, value in _parts(model, optimizers)
        if is_wanted or is_dtensor(value)
    }
    checksums = checksums_of(parts.values(), sees_whole=True)
    return dict(zip(parts, map(int, checksums))) if is_wanted else {}


def hyperparameters_of(optimizers: Sequence[Any]) -> State:
    """Returns the checksums of what the optimizers' groups hold, such as the learning rate."""
    values = {
        printable(f"{_owner(number)}: {key} of group {place}"): value
        for number, optimizer in enumerate(optimizers)
        for place, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key not in ("params", "param_names")
    }
    return dict(zip(values, map(int, checksums_of(values.values()))))


def outside_parameters(model: Any, optimizers: Sequence[Any]) -> dict[str, Any]:
    """Returns, by name, the parameters that an optimizer has and the model does not."""
    inside = set(model.parameters())
    return {
        f"{_owner(number)}: parameter {place}": parameter
        for number, optimizer in enumerate(optimizers)
        for place, parameter in enumerate(_held_by(optimizer))
        # A model that is gathered does not show the shards that its optimizer has.
        if parameter not in inside and not is_dtensor(parameter) and not is_split_opaquely(model)
    }


def persistent_buffers(module: Any) -> Iterator[tuple[str, Any]]:
    """Yields the buffers of one module, without its children's, that its `state_dict` has."""
    named = module.named_buffers(recurse=False)
    return ((name, it) for name, it in named if name not in module._non_persistent_buffers_set)


def plain_name(name: str) -> str:
    """Returns a tensor's name as it is without compiling or activation recompute."""
    return printable(_WRAPPERS.sub("", name))


def printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _parts(model: Any, optimizers: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yields the named values. `state_dict` has hooks that may gather, convert or drop tensors."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    yield from ((name, parameter) for parameter, name in names.items())
    for prefix, module in model.named_modules():
        for name, buffer in persistent_buffers(module):
            yield f"{prefix}.{name}".lstrip("."), buffer
        # torch's quantized layers keep their weights packed, and in no tensor.
        if hasattr(type(module), "_weight_bias"):
            yield f"{prefix}.packed".lstrip("."), module._weight_bias()
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            yield f"{prefix}.{EXTRA}".lstrip("."), module.get_extra_state()
    for number, optimizer in enumerate(optimizers):
        # ZeRO's own `state` is a stale copy of one rank's share.
        if hasattr(optimizer, "consolidate_state_dict"):
            continue
        owner = _owner(number)
        for place, parameter in enumerate(_held_by(optimizer)):
            if parameter not in names:
                yield f"{owner}: parameter {place}", parameter
            for key, value in (optimizer.state.get(parameter) or {}).items():
                yield f"{owner}: {key} of {names.get(parameter, f'parameter {place}')}", value


def _owner(number: int) -> str:
    return f"optimizer {number}" if number else "optimizer"


def _held_by(optimizer: Any) -> Iterator[Any]:
    return (it for group in optimizer.param_groups for it in group["params"])
