"""Looking into a checkpoint before Lightning loads it, and telling whose it is."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seedbank._base.log import tell
from seedbank._trainers.saved import history_named_in
from seedbank.torch._records.checksum import checksums_of

KEY = "seedbank"
"""Our part of a checkpoint is under this key."""
_UNDIGESTED = re.compile(
    rf"{KEY}|state_dict|optimizer_states|.*(hyper_parameters|hparams_.*|_version)"
)
"""The weights and the optimizers have fingerprints, and a resume loads none of the others."""
_SUPERSEDED = "_seedbank-superseded"
"""This file beside the checkpoints has the histories of the jobs that a later one has started over."""


def peek(trainer: Any, checkpoint: str | Path, **options: Any) -> dict[str, Any]:
    """Loads all but the tensors' contents. A sharded checkpoint is a folder with that in one file."""
    if Path(checkpoint).is_dir():
        checkpoint = Path(checkpoint, "meta.pt")
        if not checkpoint.exists():
            return {}
    found: dict[str, Any] = trainer.strategy.checkpoint_io.load_checkpoint(
        checkpoint, map_location="meta", **options
    )
    return found


def digests_of(checkpoint: Mapping[Any, Any]) -> dict[str, str]:
    """Returns one for each entry that a resume loads, such as the loops' and the schedulers'."""
    entries = {
        str(key): it for key, it in checkpoint.items() if not _UNDIGESTED.fullmatch(str(key))
    }
    return dict(zip(entries, map(str, checksums_of(entries.values()))))


def supersede_last(trainer: Any) -> None:
    """Marks the last checkpoints as an earlier job's, since this one may crash before it saves."""
    for saver in trainer.checkpoint_callbacks:
        folder, name = getattr(saver, "dirpath", None), getattr(saver, "CHECKPOINT_NAME_LAST", None)
        files = Path(folder).glob(f"{name}*.ckpt") if folder and name else ()
        if histories := [*filter(None, (_history_of(trainer, it) for it in files))]:
            Path(str(folder), _SUPERSEDED).write_text("\n".join(histories))


def reinstate(trainer: Any, history: str) -> None:
    """Takes that mark back for a job that was resumed by its checkpoint's name."""
    for saver in trainer.checkpoint_callbacks:
        listed = Path(str(getattr(saver, "dirpath", None)), _SUPERSEDED)
        if listed.exists() and history in (histories := listed.read_text().split()):
            listed.write_text("\n".join(it for it in histories if it != history))


def is_superseded(trainer: Any, checkpoint: str) -> bool:
    listed = Path(checkpoint).with_name(_SUPERSEDED)
    if not (listed.exists() and _history_of(trainer, checkpoint) in listed.read_text().split()):
        return False
    if trainer.is_global_zero:
        tell(f"{checkpoint} is an earlier job's, so training starts from the beginning")
    return True


def _history_of(trainer: Any, checkpoint: str | Path) -> str | None:
    # Whatever keeps it from loading is for Lightning to report, if it is ever resumed.
    with contextlib.suppress(Exception):
        return history_named_in(peek(trainer, checkpoint).get(KEY))
    return None
