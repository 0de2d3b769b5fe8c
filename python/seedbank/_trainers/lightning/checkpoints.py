"""Looking into a checkpoint before Lightning loads it, or without."""

from __future__ import annotations

from pathlib import Path
from typing import Any

KEY = "seedbank"
"""Of our part."""


def peek(trainer: Any, checkpoint: str | Path, **options: Any) -> dict[str, Any]:
    """Without the tensors' contents. A sharded checkpoint is a folder, with the rest in one file."""
    if Path(checkpoint).is_dir():
        checkpoint = Path(checkpoint, "meta.pt")
        if not checkpoint.exists():
            return {}
    found: dict[str, Any] = trainer.strategy.checkpoint_io.load_checkpoint(
        checkpoint, map_location="meta", **options
    )
    return found
