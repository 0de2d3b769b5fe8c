"""What an adapter says about its library's checkpoints."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Protocol


class Found(NamedTuple):
    """What can be told of a checkpoint without reading its tensors."""

    step: int
    history: str | None
    is_resumable: bool = True


class Format(Protocol):
    """Names a library's checkpoints, and reads them."""

    def is_named(self, name: str) -> bool:
        """Whether the library gives its checkpoints such names."""

    def is_unfinished(self, path: Path) -> bool:
        """Whether a save has begun there and not ended."""

    def describe(self, path: Path) -> Found:
        """Raises `CheckpointError` if that cannot be read."""

    def check(self, path: Path) -> None:
        """Reads all of a checkpoint, and raises `CheckpointError` if it is damaged."""
