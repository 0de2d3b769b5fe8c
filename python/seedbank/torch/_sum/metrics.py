"""Keeping a spare pass out of the model's metrics."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def uncounted(model: Any) -> Iterator[None]:
    """Within the block, each of its torchmetrics works on a copy of its state."""
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    before = [(it, dict(vars(it))) for it in model.modules() if isinstance(it, kind)]
    for metric, _ in before:
        for name, state in metric.metric_state.items():
            setattr(metric, name, list(state) if isinstance(state, list) else state.clone())
    try:
        yield
    finally:
        for metric, attributes in before:
            vars(metric).update(attributes)
