"""What peft's own files would change or lose of a job."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from seedbank._trainers.overriding import with_keyword, wrapped
from seedbank._trainers.state import classes


def lost_parameters(model: Any) -> list[Any]:
    """Lists those of a prompt's encoder, of which peft saves only what it has computed."""
    return [it for encoder in _encoders(model) for it in encoder.parameters()]


@contextlib.contextmanager
def loading_as_trained(model: Any) -> Iterator[None]:
    """Keeps peft from changing the adapters that it loads within the block.

    It would cast them to float32, where TRL has made them bfloat16. And it would take an encoder's
    output for its input.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(with_keyword(model, "load_adapter", "autocast_adapter_dtype", False))
        for encoder in _encoders(model):
            stack.enter_context(wrapped(encoder.embedding, load_state_dict=lambda *_, **__: None))
        yield


def _encoders(model: Any) -> list[Any]:
    """Lists the prompts that are computed, as in p-tuning, and are not just a table."""
    is_peft = classes.package_of(type(model)) == "peft"
    found = model._modules.get("prompt_encoder") if is_peft else None
    return [it for it in (found or {}).values() if len([*it.parameters()]) > 1]
