"""The checkpoints in a job's folder: saving one whole or not at all, and finding the job's last."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from seedbank._base.log import tell
from seedbank._base.warning import warn
from seedbank._trainers.saved import WITHOUT_OUR_PART, history_named_in
from seedbank.errors import CheckpointError

_OURS = "seedbank.json"
_WRITTEN_LAST = "trainer_state.json"
_ASIDE = ".replaced"
_SUPERSEDED = "_seedbank-superseded.json"
"""The steps of the checkpoints that an earlier job has left. `push_to_hub` skips such a name."""
_MOST_BYTES = 1 << 30


def read(checkpoint: str | Path) -> Any:
    file = Path(checkpoint, _OURS)
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise ValueError("it is larger than 1 GiB")
        return json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError) as cause:
        raise CheckpointError(f"{file} is damaged ({cause}); {WITHOUT_OUR_PART}") from None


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


def finish(folder: Path, saved: dict[str, Any] | None, write_state: Callable[[str], None]) -> None:
    """The trainer's state makes it count as whole, so all else is on the disk before."""
    if saved is not None:
        (folder / _OURS).write_text(json.dumps(saved))
    write_state(str(draft := folder / f"{_WRITTEN_LAST}.draft"))
    _sync(*folder.rglob("*"), folder)
    draft.rename(folder / _WRITTEN_LAST)
    _sync(folder, folder.parent)
    if (step := _step_of(folder)) in (superseded := _superseded(folder.parent)):
        _list_superseded(folder.parent, superseded - {step})
    shutil.rmtree(folder.with_suffix(_ASIDE), ignore_errors=True)


def last_whole(output: Path, *, is_rank_zero: bool) -> str | bool:
    """Of the job that last trained there. False means that it has none."""
    found, superseded = by_step(output), _superseded(output)
    for step in sorted(found.keys() - superseded, reverse=True):
        if _is_whole(found[step]):
            return str(found[step])
    if is_rank_zero and found.keys() - superseded:
        warn(f"no checkpoint in {output} was saved whole, so training starts from the beginning")
    elif is_rank_zero:
        others = ", since those there are an earlier job's" if found else ""
        tell(f"{output} has no checkpoint to resume{others}. Training starts from the beginning")
    return False


def whole_ones(output: Path) -> dict[int, tuple[Path, str | None]]:
    """By step, each with its history."""
    whole = {step: it for step, it in by_step(output).items() if _is_whole(it)}
    return {step: (it, _history_of(it)) for step, it in whole.items()}


def keep_only(output: Path, is_own: Callable[[int, str | None], bool]) -> None:
    """From now on, a resume passes over the others, until their steps are saved again."""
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
