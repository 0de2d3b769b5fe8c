"""Asking torch for kernels that repeat themselves, in the cheapest way that is strict."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._inductor.config as inductor

from seedbank._base.exactness import Exactness

_VARIABLES = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "FLASH_ATTENTION_DETERMINISTIC": "1"}
_OPERATION = re.compile(r"(.*?) does not have a deterministic implementation")


@contextlib.contextmanager
def repeating(exactness: Exactness) -> Iterator[None]:
    """Around a pass or an update. Evaluation and logging are free to use any kernel."""
    if not exactness.is_required:
        yield
        return
    with contextlib.ExitStack() as stack:
        for owner, name, value in [
            (torch.backends.cudnn, "benchmark", False),
            # That costs a write of every new tensor, and changes no bit of a correct kernel.
            (torch.utils.deterministic, "fill_uninitialized_memory", False),
            # Its autotuning would pick kernels by their speed in this run.
            (inductor, "deterministic", True),
        ]:
            if hasattr(owner, name):
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        before = torch.are_deterministic_algorithms_enabled()
        only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, before, warn_only=only_warned)
        # With a mere warning, attention keeps its unordered backward pass.
        torch.use_deterministic_algorithms(True)
        for variable in _VARIABLES.keys() - os.environ.keys():
            os.environ[variable] = _VARIABLES[variable]
            stack.callback(os.environ.pop, variable, None)
        yield


@contextlib.contextmanager
def naming_refusals(exactness: Exactness) -> Iterator[None]:
    """torch's own error advises a switch that the user has never set."""
    try:
        yield
    except RuntimeError as error:
        if exactness.is_required and (operation := _OPERATION.search(str(error))):
            exactness.breach(
                f"{operation[1]} has no form that repeats itself on this device, so two runs would "
                "differ; use another operation, or run that one on the CPU"
            )
        raise


@contextlib.contextmanager
def naming_refusals_in(model: Any, exactness: Exactness) -> Iterator[None]:
    """For the body of a `for` loop, whose errors do not reach the generator."""

    def guarded(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def call(*arguments: Any, **keywords: Any) -> Any:
            with naming_refusals(exactness):
                return stock(*arguments, **keywords)

        return call

    backward = torch.autograd.backward
    torch.autograd.backward = guarded(backward)
    # The compiler looks past this one, where it would trace a `forward`.
    vars(model)["_call_impl"] = guarded(model._call_impl)
    try:
        yield
    finally:
        vars(model).pop("_call_impl", None)
        torch.autograd.backward = backward


def describe() -> dict[str, object]:
    return {
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        "CUBLAS_WORKSPACE_CONFIG": os.environ.get("CUBLAS_WORKSPACE_CONFIG", "unset"),
    }
