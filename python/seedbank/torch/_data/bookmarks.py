"""A reader's place in its data, as text for a checkpoint."""

from __future__ import annotations

import base64
import contextlib
import copy
import io
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from seedbank._base.fingerprint import fingerprint_of_object
from seedbank.errors import CheckpointError

_OF_NUMPY = [np.ndarray, np.dtype, np.zeros(1).__reduce__()[0], np.int64().__reduce__()[0]]
_OF_NUMPY += {type(np.dtype(it)) for it in "?bhilqBHILQefdSU"}


def is_stateful(value: Any) -> bool:
    """Returns whether it has `state_dict` and `load_state_dict`, as torchdata's convention asks."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def states_of(holders: Iterable[Any]) -> list[Any]:
    """Returns a copy of each holder's state, or None for a holder that is not stateful."""
    return [copy.deepcopy(it.state_dict()) if is_stateful(it) else None for it in holders]


def first_state_of(dataset: Any) -> Any:
    """Returns a dataset's state or None. Some datasets have no state until they are iterated."""
    with contextlib.suppress(AttributeError):
        return states_of([dataset])[0]
    return None


def load_states(holders: Iterable[Any], states: list[Any] | None) -> None:
    for holder, state in zip(holders, states or ()):
        if state is not None and is_stateful(holder):
            holder.load_state_dict(copy.deepcopy(state))


def merged(base: Any, changed: Any, other: Any) -> Any:
    """Returns `other`, except for the values that `changed` has changed from `base`."""
    if all(type(it) is dict for it in (base, changed, other)):
        return {name: merged(base.get(name), changed.get(name), it) for name, it in other.items()}
    return other if fingerprint_of_object(base) == fingerprint_of_object(changed) else changed


def to_text(bookmark: dict[str, Any]) -> str | None:
    """Encodes a bookmark for a checkpoint, or returns None if it is empty or cannot be encoded.

    States that only running their code could load are left out, so a resume reads from the epoch's
    start.
    """
    if not bookmark:
        return None
    for attempt in bookmark, bookmark | {"states": None}:
        try:
            torch.save(attempt, file := io.BytesIO())
            from_text(text := base64.b64encode(file.getvalue()).decode())
        except (CheckpointError, pickle.PicklingError, AttributeError, TypeError):
            continue
        return text
    return None


def from_text(text: str) -> dict[str, Any]:
    """Decodes a bookmark without running any code. It raises `CheckpointError` if it is damaged."""
    allowed = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([it for it in _OF_NUMPY if it not in allowed]):
            return dict(torch.load(io.BytesIO(base64.b64decode(text)), "cpu", weights_only=True))
    except Exception as cause:  # Damage may come out of the unpickler as any error.
        raise CheckpointError(
            "the checkpoint's place in the data is damaged; resume from an earlier checkpoint"
        ) from cause
