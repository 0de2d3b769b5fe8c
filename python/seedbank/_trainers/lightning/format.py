"""The entries of a Lightning checkpoint, which is a file, or a folder for a sharded model."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seedbank._trainers.folder.format import Found
from seedbank._trainers.saved import history_named_in
from seedbank.errors import CheckpointError
from seedbank.torch._records.checksum import checksums_of

KEY = "seedbank"
"""Our part of a checkpoint is under this key."""
_UNDIGESTED = re.compile(
    rf"{KEY}|state_dict|optimizer_states|.*(hyper_parameters|hparams_.*|_version)"
)
"""The weights and the optimizers have fingerprints, and a resume loads none of the others."""


_REST = "meta.pt"
"""A sharded checkpoint has all but its tensors in this file."""


class Files:
    """The `Format` of Lightning."""

    def __init__(self, pl: Any, trainer: Any, options: Mapping[str, Any]) -> None:
        """`options` are those with which the trainer loads a checkpoint."""
        self._trainer, self._options = trainer, options
        savers = [it for it in trainer.callbacks if isinstance(it, pl.callbacks.Checkpoint)]
        self._suffixes = ".ckpt", *(getattr(it, "FILE_EXTENSION", ".ckpt") for it in savers)
        stems = (
            getattr(it, "CHECKPOINT_NAME_LAST", None) or getattr(it, "filename", None)
            for it in savers
        )
        self._last_stems = "last", "hpc_ckpt_", *filter(None, stems)

    def is_named(self, name: str) -> bool:
        return name.endswith(self._suffixes)

    def is_unfinished(self, path: Path) -> bool:
        """A save has another name until it is whole."""
        return False

    def describe(self, path: Path) -> Found:
        try:
            found = peek(self._trainer, path, **self._options)
        except pickle.UnpicklingError:
            # It may hold what `weights_only` refuses, which is for Lightning to report.
            self.check(path)
            return Found(0, None)
        except Exception as cause:  # A plugin may raise anything.
            raise CheckpointError(f"{path} is damaged ({type(cause).__name__})") from cause
        if not isinstance(found, Mapping) or not isinstance(step := found.get("global_step"), int):
            return Found(0, None, is_resumable=path.is_dir())
        ours = found.get(KEY)
        is_torn = isinstance(ours, Mapping) and ours.get("is_torn")
        has_optimizers = "optimizer_states" in found or "lr_schedulers" in found
        # A search must not take one that the user has put there, such as a pretrained model.
        is_savers = path.name.startswith(self._last_stems) or path.name in _names_in(found)
        return Found(step, history_named_in(ours), has_optimizers and is_savers and not is_torn)

    def check(self, path: Path) -> None:
        """torch's files are zip archives, with a CRC for each tensor unless that is turned off."""
        file = path / _REST if path.is_dir() else path
        is_torchs = type(self._trainer.strategy.checkpoint_io).__name__ == "TorchCheckpointIO"
        if not (is_torchs and file.exists()):
            return
        try:
            with zipfile.ZipFile(file) as archive:
                is_intact = not (any(it.CRC for it in archive.infolist()) and archive.testzip())
        except Exception:  # noqa: BLE001, as a damaged header raises errors of many kinds
            is_intact = False
        if not is_intact:
            raise CheckpointError(f"{path} is damaged")


def peek(trainer: Any, checkpoint: str | Path, **options: Any) -> dict[str, Any]:
    """Loads all but the tensors' contents."""
    if Path(checkpoint).is_dir():
        checkpoint = Path(checkpoint, _REST)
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


def _names_in(checkpoint: Mapping[Any, Any]) -> set[str]:
    """Names the files that a checkpoint's savers knew of, which include the one they were saving."""
    states = [it for it in (checkpoint.get("callbacks") or {}).values() if isinstance(it, Mapping)]
    paths = (
        path for it in states for path in [it.get("best_model_path"), *it.get("best_k_models", ())]
    )
    return {Path(it).name for it in paths if isinstance(it, str)}
