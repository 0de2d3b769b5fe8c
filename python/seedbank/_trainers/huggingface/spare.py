"""Keeping a spare pass out of what the stock loop and its subclasses count."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from seedbank._trainers.huggingface.library import accelerate
from seedbank._trainers.overriding import wrapped


def without_spare_ranks(
    accelerator: Any, working: list[bool]
) -> contextlib.AbstractContextManager[None]:
    """Leaves the ranks that are not `working` out of the metrics that a subclass gathers."""
    if all(working):
        return contextlib.nullcontext()
    return wrapped(accelerator, gather_for_metrics=functools.partial(_gather_from, working))


def empty(inputs: Any) -> None:
    """Cuts a batch down to no samples, since the stock loop goes on to count its tokens."""
    for name, value in list(inputs.items()) if hasattr(inputs, "items") else ():
        if torch.is_tensor(value) and value.dim():
            inputs[name] = value[:0]


def _gather_from(
    working: list[bool], stock: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    def of_working_ranks(rows: Any) -> Any:
        by_rank = rows.tensor_split(len(working))
        return torch.cat([*itertools.compress(by_rank, working)])

    return accelerate.utils.recursively_apply(of_working_ranks, stock(*arguments, **keywords))
