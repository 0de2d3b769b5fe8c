"""Asking torch for deterministic kernels, in the cheapest way that is strict."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo.config as dynamo
import torch._inductor.config as inductor
import torch.fx.experimental._config as shapes

from seedbank._base.exactness import Exactness

_FLASH_ATTENTION = "FLASH_ATTENTION_DETERMINISTIC"
_OWN_SWITCH = "deterministic_flash_attn"
_OPERATION = re.compile(r"(.*?) does not have a deterministic implementation")
_REMEDIES = {
    "nll_loss2d": "flatten the loss's logits to [tokens, classes] and its targets to [tokens], in "
    "place of transposing them"
}


@contextlib.contextmanager
def deterministic(exactness: Exactness, switched: Sequence[Any] = ()) -> Iterator[None]:
    """Makes a pass or an update use deterministic kernels. Evaluation and logging may use any.

    `switched` has the modules that `with_own_switch` has found.

    `CUBLAS_WORKSPACE_CONFIG` must stay as it is, since torch sizes its workspace by that only once.
    From torch 2.10 on, deterministic algorithms do not need it.
    """
    if not exactness.is_required:
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(compiled_for_any_shape(exactness))
        settings = [
            *((it, _OWN_SWITCH, True) for it in switched),
            (torch.backends.cudnn, "benchmark", False),
            # That costs a write of every new tensor, and changes no bit of a correct kernel.
            (torch.utils.deterministic, "fill_uninitialized_memory", False),
            # Its autotuning would pick kernels by their speed in this run.
            (inductor, "deterministic", True),
        ]
        stack.enter_context(_set(*(it for it in settings if hasattr(it[0], it[1]))))
        before = torch.are_deterministic_algorithms_enabled()
        only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, before, warn_only=only_warned)
        # With a mere warning, attention keeps its unordered backward pass.
        torch.use_deterministic_algorithms(True)
        if _FLASH_ATTENTION not in os.environ:
            os.environ[_FLASH_ATTENTION] = "1"
            stack.callback(os.environ.pop, _FLASH_ATTENTION, None)
        yield


def with_own_switch(model: Any) -> list[Any]:
    """Finds the modules that overrule flash attention's variable, as ModernBERT's do."""
    return [it for it in model.modules() if vars(it).get(_OWN_SWITCH) is False]


def compiled_for_any_shape(exactness: Exactness) -> contextlib.AbstractContextManager[None]:
    """Keeps the code that a batch runs from depending on the shapes that came before it.

    Dynamo would compile the first shape that a process sees apart from all later ones, and take two
    sizes that happen to be equal in it for one. `torch.compile(dynamic=False)` overrules this.
    """
    if not exactness.is_required:
        return contextlib.nullcontext()
    return _set((dynamo, "assume_static_by_default", False), (shapes, "use_duck_shape", False))


@contextlib.contextmanager
def naming_refusals(exactness: Exactness) -> Iterator[None]:
    """Replaces torch's error for a nondeterministic operation, which advises a switch of ours."""
    try:
        yield
    except RuntimeError as error:
        if exactness.is_required and (operation := _OPERATION.search(str(error))):
            known = (it for name, it in _REMEDIES.items() if name in operation[1])
            exactness.breach(
                f"{operation[1]} is nondeterministic on this device, so two runs would differ; "
                + next(known, "use another operation, or run that one on the CPU")
            )
        raise


@contextlib.contextmanager
def naming_refusals_in(model: Any, exactness: Exactness) -> Iterator[None]:
    """Does the same for the body of a `for` loop, whose errors do not reach its generator."""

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
    """Returns the settings that decide which kernels run."""
    return {
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        "CUBLAS_WORKSPACE_CONFIG": os.environ.get("CUBLAS_WORKSPACE_CONFIG", "unset"),
    }


@contextlib.contextmanager
def _set(*settings: tuple[Any, str, object]) -> Iterator[None]:
    """Gives each owner's attribute a value within the block."""
    with contextlib.ExitStack() as stack:
        for owner, name, value in settings:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
