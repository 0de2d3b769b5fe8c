"""The checkpoints in a job's folder: saving one whole or not at all, and finding the job's last."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import pickle
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from seedbank import _native
from seedbank._base.log import tell
from seedbank._base.verdict import listed
from seedbank._base.warning import warn
from seedbank._trainers.saved import (
    WITHOUT_OUR_PART,
    Draft,
    NewerFormatError,
    Saved,
    history_named_in,
)
from seedbank.errors import CheckpointError

_OURS = "seedbank.json"
_OUR_TENSORS = "seedbank.pt"
_LOADED = re.compile(r"(?!training_args).*\.(safetensors|bin|pt|pth|distcp|metadata|index\.json)")
"""A resume loads such files. The others, like a model card, are free to change."""
_WRITTEN_LAST = "trainer_state.json"
_ASIDE = ".replaced"
_SUPERSEDED = "_seedbank-superseded.json"
"""It lists the steps of the checkpoints that an earlier job has left. `push_to_hub` skips such a name."""
_MOST_BYTES = 1 << 30


def read(checkpoint: str | Path) -> Any:
    """Returns our part of a checkpoint as it is stored, or None if there is none."""
    file = Path(checkpoint, _OURS)
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise ValueError("it is larger than 1 GiB")
        return json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError) as cause:
        raise CheckpointError(f"{file} is damaged ({cause}); {WITHOUT_OUR_PART}") from None


def read_tensors(checkpoint: str | Path) -> Sequence[Any]:
    """Returns none from a file that is lost or damaged, so that the verifier names their values."""
    with contextlib.suppress(OSError, RuntimeError, pickle.UnpicklingError):
        tensors: list[Any] = torch.load(
            Path(checkpoint, _OUR_TENSORS), weights_only=True, mmap=True
        )
        return tensors
    return []


def damaged_files(checkpoint: str | Path, saved: Saved | None) -> list[str]:
    """Names the files that are not as they were saved."""
    digests = (saved and saved.digests) or {}
    return [name for name, it in digests.items() if _digest_of(Path(checkpoint, name)) != it]


def recover(output: Path) -> None:
    """Finishes or takes back a save of the same step that a crash has cut short."""
    for aside in output.glob(f"checkpoint-*{_ASIDE}"):
        if _is_whole(folder := aside.with_suffix("")) or not _is_whole(aside):
            shutil.rmtree(aside)
        else:
            shutil.rmtree(folder, ignore_errors=True)
            aside.rename(folder)


def begin(folder: Path) -> None:
    """A whole checkpoint of the same step waits beside it until the new one is whole."""
    if _is_whole(folder):
        shutil.rmtree(aside := folder.with_suffix(_ASIDE), ignore_errors=True)
        folder.rename(aside)


def take_back(folder: Path) -> None:
    """Undoes a save that has begun and will not finish."""
    shutil.rmtree(folder, ignore_errors=True)
    recover(folder.parent)


def finish(folder: Path, ours: Draft | None, write_state: Callable[[str], None]) -> None:
    """Adds our part. The trainer's state makes a checkpoint count as whole, so it comes last."""
    write_state(str(draft := folder / f"{_WRITTEN_LAST}.draft"))
    if ours:
        if ours.tensors:
            torch.save(ours.tensors, folder / _OUR_TENSORS)
        files = sorted(
            it for it in folder.rglob("*") if _LOADED.fullmatch(it.name) and it.is_file()
        )
        digests = {str(it.relative_to(folder)): _native.digest_file(it) for it in files}
        digests[_WRITTEN_LAST] = _native.digest_file(draft)
        (folder / _OURS).write_text(json.dumps(ours.sealed(digests)))
    _sync(*folder.rglob("*"), folder)
    draft.rename(folder / _WRITTEN_LAST)
    _sync(folder, folder.parent)
    if (step := _step_of(folder)) in (superseded := _superseded(folder.parent)):
        _list_superseded(folder.parent, superseded - {step})
    shutil.rmtree(folder.with_suffix(_ASIDE), ignore_errors=True)


def last_intact(output: Path) -> str | None:
    """Finds the last checkpoint of the job that last trained in a folder, and checks its files.

    It passes over one that is damaged, and raises `CheckpointError` if that leaves none.
    """
    found, superseded, problems = by_step(output), _superseded(output), []
    for step in sorted(found.keys() - superseded, reverse=True):
        if not _is_whole(found[step]):
            continue
        if problem := _why_damaged(found[step]):
            problems.append(problem)
            continue
        if problems:
            tell(f"{listed(problems, '; ')}. So training resumes from {found[step]}")
        return str(found[step])
    if problems:
        raise CheckpointError(
            f"{listed(problems, '; ')}. The job has no earlier checkpoint there, so put back a copy, "
            "or start from the beginning without resume_from_checkpoint"
        )
    if found.keys() - superseded:
        warn(f"no checkpoint in {output} was saved whole, so training starts from the beginning")
    else:
        others = ", since those there are an earlier job's" if found else ""
        tell(f"{output} has no checkpoint to resume{others}. Training starts from the beginning")
    return None


def whole_ones(output: Path) -> dict[int, tuple[Path, str | None]]:
    """Returns each whole checkpoint with its history, by step."""
    whole = {step: it for step, it in by_step(output).items() if _is_whole(it)}
    return {step: (it, _history_of(it)) for step, it in whole.items()}


def keep_only(output: Path, is_own: Callable[[int, str | None], bool]) -> None:
    """Makes a resume pass over the other checkpoints, until their steps are saved again."""
    superseded = _superseded(output)
    own = {step for step, (_, history) in whole_ones(output).items() if is_own(step, history)}
    if (others := by_step(output).keys() - own) != superseded:
        _list_superseded(output, others)


def by_step(output: Path) -> dict[int, Path]:
    found = (it for it in output.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", it.name))
    return {_step_of(it): it for it in found}


def _step_of(folder: Path) -> int:
    return int(folder.name.partition("-")[2])


def _is_whole(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        return isinstance(json.loads((folder / _WRITTEN_LAST).read_bytes()), dict)
    return False


def _why_damaged(folder: Path) -> str | None:
    try:
        stored = read(folder)
        damaged = damaged_files(folder, None if stored is None else Saved.of(stored))
    except NewerFormatError:
        raise
    except CheckpointError:
        damaged = [_OURS]
    return f"{listed(damaged)} in {folder} is not as it was saved" if damaged else None


def _digest_of(file: Path) -> str | None:
    return _native.digest_file(file) if file.is_file() else None


def _history_of(folder: Path) -> str | None:
    with contextlib.suppress(CheckpointError):
        return history_named_in(read(folder))
    return None


def _superseded(output: Path) -> set[int]:
    try:
        return {int(it) for it in json.loads((output / _SUPERSEDED).read_bytes())}
    except FileNotFoundError:
        return set()
    except (ValueError, TypeError, RecursionError) as cause:
        raise CheckpointError(
            f"{output / _SUPERSEDED} is damaged ({cause}); delete it, and name the checkpoint to resume"
        ) from None


def _list_superseded(output: Path, steps: set[int]) -> None:
    if steps:
        (draft := output / f"{_SUPERSEDED}.draft").write_text(json.dumps(sorted(steps)))
        _sync(draft)
        draft.replace(output / _SUPERSEDED)
    else:
        (output / _SUPERSEDED).unlink(missing_ok=True)
    _sync(output)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as cause:
            # File systems over an object store have nothing to sync.
            if cause.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
                raise
        finally:
            os.close(descriptor)
